"""Requests files that are tables: CSV with any usual separator, and a header."""

import csv
import json
import re
from collections.abc import Iterator

from loadchaos.apis import encode
from loadchaos.apis.request import Request, user
from loadchaos.data.units import Json
from loadchaos.inputs.entries import INPUT_LENGTHS

SUFFIXES = (".csv", ".tsv")
_PROMPTS = ("prompt", "text", "question", "instruction", "input", "query")
_NUMBERS = ("max_tokens", "temperature", "top_p", "seed")


class Table:
    def __init__(self, header: str) -> None:
        self.separator = max(",;\t|", key=header.count)
        self.columns = [re.sub(r"\W+", "_", name.strip().lower()) for name in self._cells(header)]
        self.is_trace = any(name in self.columns for name in INPUT_LENGTHS)
        self.prompt = next((name for name in _PROMPTS if name in self.columns), "")

    @property
    def is_known(self) -> bool:
        return self.is_trace or bool(self.prompt) or "messages" in self.columns

    @property
    def unused(self) -> list[str]:
        used = (self.prompt, "messages", "model", "timestamp", *_NUMBERS)
        return [name for name in self.columns if name not in used] if self.prompt else []

    def _cells(self, line: str) -> list[str]:
        csv.field_size_limit(1 << 30)
        try:
            return next(csv.reader([line], delimiter=self.separator, skipinitialspace=True), [])
        except csv.Error:
            raise ValueError('this row has a lone quote; put its cell in quotes, and write the quote as ""') from None

    def row(self, line: str) -> Json:
        """The row as an entry of a JSON file would have it."""
        cells = self._cells(line)
        if len(cells) != len(self.columns):
            raise ValueError(f"this row has {len(cells)} cells, and the header has {len(self.columns)}")
        row: Json = dict(zip(self.columns, cells, strict=True))
        if not self.prompt and "messages" not in row:
            # Where the separator is a semicolon, the decimal mark is usually a comma.
            return {name: re.sub(r"^(\d+),(\d+)$", r"\1.\2", cell) for name, cell in row.items()}
        kept = {name: row[name] for name in ("model", "timestamp") if row.get(name)}
        body = encode(Request(turns=[user(row[self.prompt])])).body if self.prompt else _conversation(row)
        return {**body, **kept, **dict(_numbers(row))}


def _conversation(row: Json) -> Json:
    try:
        return {"messages": json.loads(row["messages"])}
    except ValueError:
        raise ValueError("messages must be a JSON list") from None


def _numbers(row: Json) -> Iterator[tuple[str, float]]:
    for name in (name for name in _NUMBERS if row.get(name)):
        try:
            number = float(row[name].replace(",", "."))
        except ValueError:
            raise ValueError(f"{name} must be a number") from None
        yield name, int(number) if number.is_integer() else number
