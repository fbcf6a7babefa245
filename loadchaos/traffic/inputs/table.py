"""Requests files that are tables: CSV with any usual separator, and a header that may stand below a title."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from loadchaos.apis import encode
from loadchaos.apis.request import Request, user
from loadchaos.data.units import Json
from loadchaos.traffic.inputs import numbers, times
from loadchaos.traffic.inputs.entries import INPUT_LENGTHS, OUTPUT_LENGTHS, Entry, read_entry
from loadchaos.traffic.inputs.spans import Span

SUFFIXES = (".csv", ".tsv")
_SEPARATORS = ",;\t|"
_PROMPTS = ("prompt", "text", "question", "instruction", "input", "query")
_COUNTS, _SETTINGS = ("max_tokens", "seed"), ("temperature", "top_p")
_LENGTHS = (*INPUT_LENGTHS, *OUTPUT_LENGTHS)
_SOURCES = frozenset((*_PROMPTS, "messages", *INPUT_LENGTHS))
"""A request can be made from any of these columns."""
_KNOWN = _SOURCES.union(_COUNTS, _SETTINGS, _LENGTHS, ["model", "timestamp"])
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*', re.IGNORECASE | re.ASCII)
"""Excel's way to name the separator."""
_RULE = re.compile(r"[\s:+=-]*[-=]{2}[\s:+=-]*")
"""The cells of the line under the header of a Markdown table."""
_TOTALS = ("total", "totals", "grand total", "sum")
"""A spreadsheet's last row may add up the others."""
_QUOTE_ADVICE = 'put the whole cell in quotes, and write each quote inside it as ""'
_BLANKS = " \t\r\n\x1a\ufeff"

csv.field_size_limit(1 << 30)


class NoHeaderError(ValueError):
    def __init__(self, line: int) -> None:
        super().__init__(
            f"{line}: this is a table, and none of its columns is prompt, messages or input_length; "
            "name them in a header, or save it as .txt with a prompt on each line"
        )


def _rows(lines: Iterable[str], separator: str, *, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _trimmed(cells: list[str]) -> list[str]:
    """A spreadsheet pads its rows with empty cells."""
    while cells and not cells[-1].strip(_BLANKS):
        cells = cells[:-1]
    return cells


def _names(cells: list[str]) -> list[str]:
    return [re.sub(r"\W+", "_", cell.lower()).strip("_") for cell in cells]


class Table:
    def __init__(self, columns: list[str], separator: str, first_row: int) -> None:
        """`first_row` counts the lines above the rows."""
        self.warnings: list[str] = []
        self._columns, self._separator, self._first_row = columns, separator, first_row
        self._width = len(_trimmed(columns))
        self._prompt = next((name for name in _PROMPTS if name in columns), "")
        self._is_trace = not self._prompt and "messages" not in columns
        time_names = times.TIMES if self._is_trace else ("timestamp",)
        self._time = next((name for name in time_names if name in columns), "")
        self._has_serial_dates = False
        for name, count in Counter(columns).items():
            if count > 1 and name in _KNOWN:
                raise ValueError(f"{first_row}: two columns are named {name}; rename one")
        used = (self._prompt or "messages", "model", "timestamp", *_COUNTS, *_SETTINGS)
        unused = [name for name in columns if name and name not in used]
        if unused and not self._is_trace:
            self.warnings.append(f"{first_row}: these columns are not sent: {', '.join(unused)}")

    def spans(self, lines: Iterator[Span]) -> Iterator[Span]:
        """The rows that hold a request. A quoted cell may go over several lines."""
        taken: list[Span] = []

        def texts() -> Iterator[str]:
            for line in islice(lines, self._first_row, None):
                taken.append(line)
                yield line[1].decode(errors="replace")

        next_line, without_prompt = self._first_row + 1, list[int]()
        first_line, first_cells, last_cells = 0, list[str](), list[str]()
        for cells in _rows(texts(), self._separator):
            if self._is_a_row(cells):
                if self._lacks_its_prompt(cells):
                    without_prompt.append(next_line)
                else:
                    first_line, first_cells, last_cells = first_line or next_line, first_cells or cells, cells
                    yield taken[0][0], b"".join(data for _, data in taken)
            next_line += len(taken)
            taken.clear()
        if without_prompt:
            skipped = f"totals and rows with no prompt are skipped ({len(without_prompt)})"
            self.warnings.append(f"{without_prompt[0]}: {skipped}")
        # A time that cannot be read is refused when its row is.
        with suppress(ValueError, IndexError):
            self._settle_time_unit(first_line, first_cells, last_cells)

    def _settle_time_unit(self, line: int, first_cells: list[str], last_cells: list[str]) -> None:
        """No single cell tells a spreadsheet's dates from seconds, so this is decided for the whole column."""
        if not self._time or self._time.endswith("_ms"):
            return
        column = self._columns.index(self._time)
        first = numbers.any_number(self._time, first_cells[column], self._separator)
        last = numbers.any_number(self._time, last_cells[column], self._separator)
        self._has_serial_dates = times.are_serial_dates(first, last)
        if self._has_serial_dates:
            self.warnings.append(f"{line}: {self._time} is read as a spreadsheet's dates, which count days")
        elif times.may_be_serial_dates(first, last):
            self.warnings.append(
                f"{line}: {self._time} is not read as a spreadsheet's dates, though it could hold them; "
                "if it does, save them as in 2026-03-01 12:00:00"
            )

    def _is_a_row(self, cells: list[str]) -> bool:
        """Files that were joined repeat their header."""
        text = "".join(cells).strip(_BLANKS)
        if not text or text == "```" or (self._separator == "|" and _RULE.fullmatch(text)):
            return False
        may_be_header = self._columns[0][:1] == text[0].lower() or not self._columns[0]
        return not (may_be_header and self._width > 1 and _names(cells) == self._columns)

    def _lacks_its_prompt(self, cells: list[str]) -> bool:
        if not self._prompt or len(cells) < self._width:
            return False
        prompt = cells[self._columns.index(self._prompt)].strip(_BLANKS)
        return not prompt or (self._width > 1 and prompt.lower().rstrip(":") in _TOTALS)

    def read(self, data: bytes) -> Entry | None:
        cells, note = self._cells(data)
        row: Json = {name: cell for name, cell in zip(self._columns, cells, strict=False) if cell.strip(_BLANKS)}
        if self._is_trace:
            entry = read_entry(row | self._whole_numbers(row, _LENGTHS) | self._time_in(row))
        else:
            entry = read_entry(self._body(row))
        if entry:
            entry.note = note
            if not self._is_trace:
                entry.at = times.time_of(self._time_in(row))
        return entry

    def _body(self, row: Json) -> Json:
        body = encode(Request(turns=[user(row[self._prompt])])).body if self._prompt else _conversation(row)
        if "model" in row:
            body["model"] = row["model"].strip()
        body |= {name: numbers.small_number(name, row[name]) for name in _SETTINGS if name in row}
        return body | self._whole_numbers(row, _COUNTS)

    def _cells(self, data: bytes) -> tuple[list[str], str]:
        """A row's cells, and a note if its quotes leave a doubt about them."""
        lines, note = [line.decode() + "\n" for line in data.strip(b" \x1a\r\n").splitlines()], ""
        try:
            (cells,) = _rows(lines, self._separator, strict=True)
        except (csv.Error, ValueError):
            # A row goes over several lines only by a quoted cell, and a stray quote would join many rows in silence.
            if len(lines) > 1:
                raise ValueError(f"a quote opens a cell of this row and does not close it; {_QUOTE_ADVICE}") from None
            (cells,) = _rows(lines, self._separator)
            note = f"a cell starts with a quote and does not end with it, so it is sent without; {_QUOTE_ADVICE}"
        if len(cells) < self._width:
            raise ValueError(f"this row has only {len(cells)} of the header's {self._width} cells")
        if len(_trimmed(cells)) > len(self._columns):
            raise ValueError(
                f"this row has {len(cells)} cells, and the header has {len(self._columns)}; "
                f"a cell that holds {self._separator!r} needs quotes"
            )
        if self._separator == "|":
            cells = [cell.strip() for cell in cells]
        return cells, note

    def _whole_numbers(self, row: Json, names: tuple[str, ...]) -> Json:
        return {name: numbers.whole_number(name, cell, self._separator) for name, cell in row.items() if name in names}

    def _time_in(self, row: Json) -> Json:
        """The row's time, as an entry of a JSON file would have it."""
        if self._time not in row:
            return {}
        if not numbers.readings(row[self._time]):
            return {self._time: row[self._time]}
        number = numbers.any_number(self._time, row[self._time], self._separator)
        return {self._time: times.unix_time(number) if self._has_serial_dates else number}


def _conversation(row: Json) -> Json:
    try:
        return {"messages": json.loads(row.get("messages", ""))}
    except ValueError:
        raise ValueError("messages must be a JSON list") from None


def find_table(lines: list[str], *, has_suffix: bool) -> Table | None:
    """The table whose header is among a file's first lines. The line that names the most known columns is taken."""
    first = next((number for number, line in enumerate(lines) if line.strip(_BLANKS)), 0)
    stated = _SEPARATOR_LINE.fullmatch(lines[first].strip(" \r\n\ufeff")) if lines else None
    candidates = []
    for number, line in enumerate(lines):
        separator = stated[1] if stated else max(_SEPARATORS, key=line.count)
        columns = _names(next(_rows([line], separator), []))
        if _SOURCES.isdisjoint(columns) or "{" in line:
            continue
        if has_suffix or stated or _is_surely_a_header(columns, separator, lines[number:], is_first=number == first):
            candidates.append((len(_KNOWN.intersection(columns)), -number, columns, separator))
    if not candidates:
        if stated:
            raise NoHeaderError(first + 2)
        return None
    _, negative_number, columns, separator = max(candidates)
    table = Table(columns, separator, 1 - negative_number)
    titles = [line for line in lines[:-negative_number] if re.search(r"\w", line)]
    if len(titles) > (1 if stated else 0):
        table.warnings.insert(0, f"{1 - negative_number}: this is the header, and the lines above it are not sent")
    return table


def _is_surely_a_header(columns: list[str], separator: str, lines: list[str], *, is_first: bool) -> bool:
    """In a file that is not named as a table, a prompt such as `yes, text` must not be taken for one."""
    if len(columns) < 2 or len(lines[0].replace(separator, " ").split()) > 3 * len(columns):
        return False
    if is_first or len(_KNOWN.intersection(columns)) > 1:
        return True
    if separator in ",;" and f"{separator} " in lines[0]:
        return False  # It is spaced like a sentence.
    widths = [len(cells) for cells in _rows(lines[1:], separator) if cells]
    return widths[:1] == [len(columns)] and 2 * widths.count(len(columns)) > len(widths)


def looks_like_a_table(lines: list[str]) -> bool:
    """Whether most lines have the same number of separators. In a sentence, one space follows a comma."""
    counts = Counter(len(re.findall(r"\t|[,;|](?=\S)|(?<=\w) {2,}", line.strip())) for line in lines)
    return any(separators and count > 1 and 2 * count > len(lines) for separators, count in counts.items())


def table_without_header(lines: list[str]) -> Table | None:
    """For a file that is named as a table. None if its lines are free text; several columns raise NoHeaderError."""
    for separator in _SEPARATORS:
        widths = [len(_trimmed(cells)) for cells in _rows(lines, separator)]
        counts = Counter(filter(None, widths))
        for width, count in counts.most_common(1):
            if width > 1 and 2 * count > counts.total():
                raise NoHeaderError(widths.index(width) + 1)
    if all(len(cells) <= 1 for cells in _rows(lines, ",")):
        return Table(["prompt"], ",", 0)
    return None
