"""Users' own requests, read from their file one at a time."""

import json
import mmap
import re
import shutil
import tempfile
from array import array
from collections.abc import Callable, Iterator
from functools import cached_property
from math import inf
from pathlib import Path
from typing import IO, Any

import msgspec

from loadchaos.data.errors import UsageError
from loadchaos.data.units import Json
from loadchaos.inputs.entries import Entry, read_entry, traced_body
from loadchaos.inputs.table import SUFFIXES, Table

_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines")
_HEAD_BYTES = 4096
"""The format is told from this much of the file's start."""
_LINE_END = re.compile(rb"[\r\n]")
_BLOCK_BYTES, _PROGRESS_EVERY = 8 << 20, 2000
_KIND_CHARS = 24
"""Notes that start alike are of one kind, and only the first of each kind is shown."""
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


class Checked(msgspec.Struct):
    """What reading every entry showed."""

    problems: list[str] = []
    warnings: list[str] = []
    count: int = 0
    span_s: float | None = None
    """From the first entry's time to the last one's; None unless every entry has one."""
    is_trace: bool = False


class RequestsFile:
    """JSON (one entry or an array), JSON Lines, a table, or text with a prompt a line. entries.py reads an entry.

    Nothing is read until it is first used, and then only the entries' offsets are kept. Mistakes raise UsageError.
    """

    def __init__(self, path: str | Path) -> None:
        self._path = Path(path)

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Json:
        """A new request body, with `messages`, `prompt` or `input`."""
        return self.entry(index).body

    def entry(self, index: int) -> Entry:
        index = range(len(self))[index]
        # Public ShareGPT files hold conversations with no user turn; the next entry stands in for each.
        for step in range(len(self)):
            if entry := self._entry((index + step) % len(self)):
                entry.body = traced_body(entry.trace, index) if entry.trace else entry.body
                return entry
        raise UsageError(f"{self._path}: no conversation has a turn from the user")

    def times(self) -> Iterator[float]:
        """The seconds from the first entry to each. One that is out of order goes with the one before it."""
        first, latest = None, 0.0
        for index in range(len(self)):
            if (entry := self._entry(index)) and entry.at is not None:
                first = entry.at if first is None else first
                latest = max(latest, entry.at - first)
            yield latest

    def bodies(self) -> Iterator[Json]:
        """Each entry's body as it is written. A trace's rows have none."""
        return (entry.body for entry in map(self._entry, range(len(self))) if entry)

    def check(
        self,
        on_progress: Callable[[float], None] = lambda share: None,
        on_body: Callable[[Json], None] = lambda body: None,
    ) -> Checked:
        found, notes = Checked(count=len(self)), dict[str, tuple[int, str]]()
        first, latest, untimed, skipped, first_skipped = None, -inf, 0, 0, 0
        for index in range(len(self)):
            if index % _PROGRESS_EVERY == 0:
                on_progress(index / len(self))
            try:
                entry = self._entry(index)
            except UsageError as error:
                is_last = len(found.problems) == _MOST_PROBLEMS
                found.problems.append(f"{self._path}: more mistakes follow" if is_last else str(error))
                if is_last:
                    break
                continue
            if entry is None:
                skipped, first_skipped = skipped + 1, first_skipped if skipped else index
                continue
            on_body(entry.body)
            for note in _notes(entry, latest):
                notes.setdefault(note[:_KIND_CHARS], (index, note))
            untimed, found.is_trace = untimed + (entry.at is None), found.is_trace or bool(entry.trace)
            if entry.at is not None:
                first, latest = entry.at if first is None else first, max(latest, entry.at)
        found.span_s = latest - first if first is not None and not untimed else None
        found.warnings = [f"{self._where(index)}: {note}" for index, note in notes.values()] + self._entries.warnings
        if skipped == len(self):
            found.problems.append(f"{self._path}: holds no request; write a request body or a prompt on each line")
        elif skipped:
            where = self._where(first_skipped)
            found.warnings.append(f"{where}: conversations with no user turn are skipped ({skipped})")
        return found

    def _where(self, index: int) -> str:
        return f"{self._path}:{self._entries.where(index)}"

    def _entry(self, index: int) -> Entry | None:
        try:
            return read_entry(self._entries.read(index))
        except UnicodeDecodeError:
            problem = "this is not UTF-8 text; save the file as UTF-8"
        except (msgspec.DecodeError, RecursionError) as error:
            problem = f"{error}; {_STRICT}, and JSON Lines has a whole request on each line"
        except ValueError as error:
            problem = str(error)
        raise UsageError(f"{self._where(index)}: {problem}")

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
        return _Lines(data, is_json=is_json) if is_json else self._table_or_text(data, start, suffix)

    def _table_or_text(self, data: memoryview, start: str, suffix: str) -> "_Lines":
        header = re.split(r"[\r\n]", start, maxsplit=1)[0]
        table = Table(header)
        is_table = len(table.columns) > 1 and (
            suffix in SUFFIXES or (table.is_known and header.count(" ") < 2 * len(table.columns))
        )
        if (
            is_table
            and not table.is_known
            and re.fullmatch(r"[\w\s,;|\"'.()-]*", header)
            and len(header.split()) <= 2 * len(table.columns)
        ):
            raise UsageError(
                f"{self._path}:1: this is a table, and none of its columns is prompt, messages or input_length; "
                "rename one, or save it as .txt with a prompt on each line"
            )
        if not (table.is_known and (is_table or suffix in SUFFIXES)):
            return _Lines(data, is_json=False)
        lines = _Lines(data, is_json=False, table=table)
        if table.unused:
            lines.warnings.append(f"{self._path}:1: these columns are not sent: {', '.join(table.unused)}")
        return lines


def _notes(entry: Entry, latest: float) -> Iterator[str]:
    if entry.note:
        yield entry.note
    if entry.at is not None and entry.at < latest:
        yield "its time is before that of an earlier entry; on the file's own clock, such entries go out late"
    for name in _NUMERIC_FIELDS:
        if type(entry.body.get(name)) is str:
            yield f"{name} is text, not a number, and is sent as it is"


def _let_go(data: memoryview) -> None:
    """The pages that have been read would otherwise count as this process's memory."""
    if isinstance(data.obj, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        data.obj.madvise(mmap.MADV_DONTNEED)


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


def _line_blocks(data: memoryview) -> Iterator[tuple[int, int]]:
    """The file in pieces of whole lines."""
    start = 0
    while start < len(data):
        found = _LINE_END.search(data, start + _BLOCK_BYTES)
        yield start, (end := found.end() if found else len(data))
        start = end


class _Lines:
    """A file with an entry on each line. A table's quoted cell may span lines."""

    def __init__(self, data: memoryview, *, is_json: bool, table: Table | None = None) -> None:
        self._data, self._is_json, self._table, self._read_bytes = data, is_json, table, 0
        self.warnings: list[str] = []
        self._starts, self._ends = array("Q"), array("Q")
        for offset in _line_blocks(data):
            self._index(*offset)
            _let_go(data)
        if table:
            del self._starts[:1], self._ends[:1]

    def _index(self, start: int, end: int) -> None:
        for line in bytes(self._data[start:end]).splitlines(keepends=True):
            content, end = line.strip(b" \t\x1a\r\n"), start + len(line.rstrip(b"\r\n"))
            if self._table and self._starts and bytes(self._data[self._starts[-1] : self._ends[-1]]).count(b'"') % 2:
                self._ends[-1] = end
            elif content and not (self._is_json and content.startswith((b"#", b"//", b"```"))):
                self._starts.append(start)
                self._ends.append(end)
            start += len(line)

    def __len__(self) -> int:
        return len(self._starts)

    def read(self, index: int) -> Any:
        data = self._data[self._starts[index] : self._ends[index]]
        self._read_bytes += len(data)
        if self._read_bytes > _BLOCK_BYTES:
            self._read_bytes = 0
            _let_go(self._data)
        if self._is_json and data[0] == ord("{") and data[-1] == ord("}"):
            return msgspec.json.decode(data)
        # Files joined with cat keep their byte order marks.
        line = str(data, "utf-8").strip("\ufeff \x1a" if self._table else "\ufeff \t\x1a")
        if self._table:
            return self._table.row(line.replace("\r\n", "\n").replace("\r", "\n"))
        return msgspec.json.decode(line) if self._is_json else line

    def where(self, index: int) -> str:
        return str(_line_at(self._data, self._starts[index]))


class _Array:
    """A file that is one JSON document: an array of entries, or a single entry."""

    def __init__(self, data: memoryview, *, is_array: bool) -> None:
        self._data = data
        self.warnings: list[str] = []
        # A Raw points into the mapped file, so a large array is scanned but not copied.
        decode = msgspec.json.decode
        self._items = decode(data, type=list[msgspec.Raw]) if is_array else [decode(data, type=msgspec.Raw)]

    def __len__(self) -> int:
        return len(self._items)

    def read(self, index: int) -> Any:
        if index % _PROGRESS_EVERY == 0:
            _let_go(self._data)
        return msgspec.json.decode(self._items[index])

    def where(self, index: int) -> str:
        found = re.search(re.escape(bytes(self._items[index])[:_HEAD_BYTES]), self._data)
        return f"{_line_at(self._data, found.start() if found else 0)}: entry {index + 1}"
