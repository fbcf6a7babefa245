"""Users' own requests, read from their file one at a time."""

import json
import mmap
import re
import shutil
import tempfile
from array import array
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import msgspec

from loadchaos.apis import api_of, as_sent_to, encode
from loadchaos.apis.request import Request, Turn, user
from loadchaos.data.errors import UsageError
from loadchaos.data.units import Json

_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines")
_HEAD_BYTES = 4096
"""The format is told from this much of the file's start."""
_LINE = re.compile(rb"[^\r\n]+")
_BOM = "\ufeff".encode()
_MOST_PROBLEMS = 10
_STRICT = "JSON allows no NaN, Infinity, single quotes or trailing commas"
_NUMERIC_FIELDS = (
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "n",
    "temperature",
    "top_p",
    "top_k",
    "seed",
)
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bing": "assistant", "bard": "assistant"}


class RequestsFile:
    """JSON (a body or an array), JSON Lines (bodies, OpenAI batch lines, ShareGPT) or text (a prompt a line).

    Nothing is read until it is first used, and then only the entries' offsets are kept. Mistakes raise UsageError.
    """

    def __init__(self, path: str | Path) -> None:
        self._path = Path(path)

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Json:
        """A new request body, with `messages`, `prompt` or `input`."""
        index = range(len(self))[index]
        # Public ShareGPT files hold conversations with no user turn; the next entry stands in for each.
        for step in range(len(self)):
            if body := self._body((index + step) % len(self)):
                return body
        raise UsageError(f"{self._path}: no conversation has a turn from the user")

    def check(self) -> tuple[list[str], list[str]]:
        """The mistakes and the warnings from reading every entry."""
        problems: list[str] = []
        warnings: list[str] = []
        skipped = 0
        for index in range(len(self)):
            try:
                body = self._body(index)
            except UsageError as error:
                if len(problems) == _MOST_PROBLEMS:
                    problems.append(f"{self._path}: more mistakes follow")
                    break
                problems.append(str(error))
                continue
            skipped += body is None
            if body and not warnings and (quoted := [name for name in _NUMERIC_FIELDS if type(body.get(name)) is str]):
                where = f"{self._path}:{self._entries.where(index)}"
                warnings.append(f"{where}: {quoted[0]} is text, not a number, and is sent as it is")
        if skipped == len(self):
            problems.append(f"{self._path}: holds no request; write a request body or a prompt on each line")
        elif skipped:
            warnings.append(f"{self._path}: conversations with no user turn are skipped ({skipped})")
        return problems, warnings

    def _body(self, index: int) -> Json | None:
        try:
            return _request(self._entries.read(index))
        except UnicodeDecodeError:
            problem = "this is not UTF-8 text; save the file as UTF-8"
        except (msgspec.DecodeError, RecursionError) as error:
            problem = f"{error}; {_STRICT}, and JSON Lines has a whole request on each line"
        except ValueError as error:
            problem = str(error)
        raise UsageError(f"{self._path}:{self._entries.where(index)}: {problem}")

    @cached_property
    def _entries(self) -> "_Lines | _Array":
        try:
            data = _map_as_utf8(self._path)
        except OSError as error:
            raise UsageError(f"{self._path}: cannot be read: {error.strerror}") from None
        except UnicodeError as error:
            raise UsageError(f"{self._path}: {error}; save the file as UTF-8") from None
        start = str(data[:_HEAD_BYTES], "utf-8", "replace").lstrip("\ufeff \t\r\n")
        suffix = self._path.suffix.lower()
        if "\0" in start or suffix in (".gz", ".zip", ".zst", ".parquet", ".xlsx"):
            raise UsageError(f"{self._path}: not a text file; unpack it, or save it as JSON Lines or text in UTF-8")
        if suffix == ".json" and start.startswith(("#", "//", "/*", "```")):
            raise UsageError(f"{self._path}:1: JSON has no comments or code fences; start the file at its [ or {{")
        is_json = suffix in (".json", *_JSON_LINES_SUFFIXES) or bool(re.match(r'(\[\s*)?\{\s*"', start))
        if is_json and start.startswith(("[", "{")):
            try:
                return _Array(data, is_array=start.startswith("["))
            except (msgspec.DecodeError, RecursionError) as error:
                # A file that starts like one document is a broken document. Any other is read as JSON Lines.
                if re.match(r"[\[{]\s*[\r\n]|\[\s*\{(?!.*\]\s*[\r\n]+\[)", start):
                    offset = re.search(r"\(byte (\d+)\)", str(error))
                    line = _line_at(data, int(offset[1]) if offset else len(data) - 1)
                    raise UsageError(f"{self._path}:{line}: {error}; {_STRICT}") from None
        return _Lines(data, is_json=is_json)


def _map_as_utf8(path: Path) -> memoryview:
    """Maps the file into memory. msgspec reads only UTF-8, so a file in another encoding is mapped through a copy."""
    with path.open("rb") as file:
        head = file.read(4)
        encoding = json.detect_encoding(head)
        if encoding.startswith("utf-8"):
            return _map(file)[len(_BOM) if head.startswith(_BOM) else 0 :]
    with path.open(encoding=encoding) as text, tempfile.TemporaryFile("w+", encoding="utf-8") as copy:
        shutil.copyfileobj(text, copy)
        copy.flush()
        return _map(copy)


def _map(file: IO[Any]) -> memoryview:
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.tell() else b"")


def _line_at(data: memoryview, offset: int) -> int:
    return sum(1 for _ in re.finditer(rb"\r\n?|\n", data[:offset])) + 1


class _Lines:
    """A file with an entry on each line."""

    def __init__(self, data: memoryview, *, is_json: bool) -> None:
        self._data, self._is_json = data, is_json
        self._starts, self._ends = array("Q"), array("Q")
        for line in _LINE.finditer(data):
            content = line[0].strip(b" \t\x1a")
            if content and not (is_json and content.startswith((b"#", b"//", b"```"))):
                self._starts.append(line.start())
                self._ends.append(line.end())

    def __len__(self) -> int:
        return len(self._starts)

    def read(self, index: int) -> Any:
        # Files joined with cat keep their byte order marks.
        line = str(self._data[self._starts[index] : self._ends[index]], "utf-8").strip("\ufeff \t\x1a")
        return msgspec.json.decode(line) if self._is_json else line

    def where(self, index: int) -> str:
        return str(_line_at(self._data, self._starts[index]))


class _Array:
    """A file that is one JSON document: an array of entries, or a single entry."""

    def __init__(self, data: memoryview, *, is_array: bool) -> None:
        self._data = data
        # A Raw points into the mapped file, so a large array is scanned but not copied.
        decode = msgspec.json.decode
        self._items = decode(data, type=list[msgspec.Raw]) if is_array else [decode(data, type=msgspec.Raw)]

    def __len__(self) -> int:
        return len(self._items)

    def read(self, index: int) -> Any:
        return msgspec.json.decode(self._items[index])

    def where(self, index: int) -> str:
        found = re.search(re.escape(bytes(self._items[index])[:_HEAD_BYTES]), self._data)
        return f"{_line_at(self._data, found.start() if found else 0)}: entry {index + 1}"


def _request(entry: Any) -> Json | None:
    if isinstance(entry, str):
        return encode(Request(turns=[user(entry)])).body
    if isinstance(entry, list):
        entry = {"messages": entry}
    if not isinstance(entry, dict):
        raise ValueError('not a request; write an object such as {"messages": [...]}')
    if isinstance(entry.get("body"), dict):
        entry = as_sent_to(entry["body"], str(entry.get("url")))
    if not api_of(entry):
        turns = entry.get("conversations", entry.get("conversation"))
        if not isinstance(turns, list):
            raise ValueError(
                "a request needs messages or prompt, or input, a batch line body, and ShareGPT conversations"
            )
        return _conversation(turns)
    if "messages" in entry:
        messages = entry["messages"]
        if not messages or not isinstance(messages, list) or not all(_is_message(item) for item in messages):
            raise ValueError('messages must be a list such as [{"role": "user", "content": "Hello"}]')
    for name in () if "messages" in entry else ("prompt", "input"):
        if not isinstance(entry.get(name, ""), str | list):
            raise ValueError(f"{name} must be text or a list")
    return dict(entry)


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and isinstance(item.get("role"), str)


def _conversation(turns: list[Any]) -> Json | None:
    """A ShareGPT conversation up to the user's last turn, so that the server has something to answer."""
    messages = []
    for turn in turns:
        members = turn if isinstance(turn, dict) else {}
        speaker, text = members.get("from", members.get("role")), members.get("value", members.get("content"))
        if not isinstance(speaker, str) or not isinstance(text, str):
            raise ValueError('each turn must be like {"from": "human", "value": "Hello"}')
        role = _ROLES.get(speaker.lower(), speaker.lower())
        messages.append(Turn(role if role in ("system", "user") else "assistant", text))
    while messages and messages[-1].role != "user":
        messages.pop()
    return encode(Request(turns=messages)).body if messages else None
