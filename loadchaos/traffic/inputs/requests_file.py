"""Users' own requests, read from their file one at a time."""

import re
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice, takewhile
from math import inf
from pathlib import Path

import msgspec

from loadchaos.data.errors import UsageError
from loadchaos.data.units import Json
from loadchaos.traffic.inputs.entries import Entry, read_entry, traced_body
from loadchaos.traffic.inputs.log_lines import Log, are_mostly_requests, has_time_stamps, mentions_a_request
from loadchaos.traffic.inputs.spans import Fingerprint, Span, SpanFile
from loadchaos.traffic.inputs.table import SUFFIXES, Table, find_table, looks_like_a_table, table_without_header

_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines")
_OTHER_FORMATS = (".yaml", ".yml", ".toml", ".xml", ".html", ".htm", ".xls", ".rtf")
"""These may be text, whose markup would be sent as prompts."""
_HEAD_BYTES = 4096
"""This much of the file's start tells whether it is JSON."""
_SAMPLE_LINES, _SAMPLE_BYTES = 100, 1 << 20
"""These lines tell a table or a log from plain text. A table's header must be among them."""
_BLANKS, _COMMENTS = "\ufeff \t\r\n\x1a", (b"#", b"//", b"```")
_BEFORE_FIRST_ITEM, _BEFORE_NEXT_ITEM = re.compile(rb"\s*\[?\s*"), re.compile(rb"\s*,\s*")
_PROGRESS_EVERY = 2000
_KIND_CHARS = 24
"""Notes that start alike are of one kind, and only the first of each kind is shown."""
_NO_REQUEST = "holds no request; write a request body or a prompt on each line"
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
    fingerprint: Fingerprint = Fingerprint(0, 0)


class RequestsFile:
    """JSON (one entry or an array), JSON Lines, a table, a log, or text with a prompt a line.

    Nothing is read until it is first used, and then only the entries' offsets are kept. Mistakes raise UsageError.
    """

    def __init__(self, path: str | Path, checked: Fingerprint | None = None) -> None:
        """With `checked`, the file must still hold the entries that `check` saw, and only those are used."""
        self._path, self._checked = Path(path), checked

    def __len__(self) -> int:
        return len(self._opened[0])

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
        found = Checked(count=len(self), fingerprint=self._opened[0].fingerprint())
        notes: dict[str, tuple[int, str]] = {}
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
            if entry.trace:
                found.is_trace = True
            if entry.at is None:
                untimed += 1
            else:
                first, latest = entry.at if first is None else first, max(latest, entry.at)
        found.span_s = latest - first if first is not None and not untimed else None
        found.warnings = [f"{self._where(index)}: {note}" for index, note in notes.values()]
        found.warnings += [f"{self._path}:{warning}" for warning in self._opened[1].warnings]
        if skipped == len(self):
            found.problems.append(f"{self._path}: {_NO_REQUEST}")
        elif skipped:
            where = self._where(first_skipped)
            found.warnings.append(
                f"{where}: entries with nothing to answer, such as no user turn, are skipped ({skipped})"
            )
        return found

    def _where(self, index: int) -> str:
        file, reader = self._opened
        where = f"{self._path}:{file.line_of(index)}"
        return f"{where}: entry {index + 1}" if isinstance(reader, _Json) and reader.is_one_document else where

    def _entry(self, index: int) -> Entry | None:
        file, reader = self._opened
        try:
            return reader.read(file.read(index))
        except UnicodeDecodeError:
            problem = "this is not UTF-8 text; save the file as UTF-8"
        except (msgspec.DecodeError, RecursionError) as error:
            problem = f"{error}; {_STRICT}, and JSON Lines has a whole request on each line"
        except ValueError as error:
            problem = str(error)
        raise UsageError(f"{self._where(index)}: {problem}")

    @cached_property
    def _opened(self) -> tuple[SpanFile, "_Reader"]:
        try:
            file = SpanFile(self._path)
            reader = _indexed(file, self._path)
        except OSError as error:
            raise UsageError(f"{self._path}: cannot be read: {error.strerror}") from None
        except UnicodeError as error:
            raise UsageError(f"{self._path}: {error}; save the file as UTF-8") from None
        except ValueError as error:
            raise UsageError(f"{self._path}:{error}") from None
        if self._checked is not None:
            file.keep_to(self._checked)
        if not len(file):
            raise UsageError(f"{self._path}: {_NO_REQUEST}")
        return file, reader


def _notes(entry: Entry, latest: float) -> Iterator[str]:
    if entry.note:
        yield entry.note
    if entry.at is not None and entry.at < latest:
        yield "its time is before that of an earlier entry; on the file's own clock, such entries go out late"
    for name in _NUMERIC_FIELDS:
        if type(entry.body.get(name)) is str:
            yield f"{name} is text, not a number, and is sent as it is"


class _Json:
    """An entry on each line, or one document that is an entry or an array of them."""

    def __init__(self, *, is_one_document: bool) -> None:
        self.is_one_document = is_one_document
        self.warnings: list[str] = []

    def spans(self, lines: Iterator[Span]) -> Iterator[Span]:
        return (line for line in _not_blank(lines) if not line[1].lstrip().startswith(_COMMENTS))

    def read(self, data: bytes) -> Entry | None:
        # Files joined with cat keep their byte order marks.
        return read_entry(msgspec.json.decode(data.decode().strip(_BLANKS)))


class _Text:
    """A prompt on each line."""

    def __init__(self, *warnings: str) -> None:
        self.warnings = list(warnings)

    def spans(self, lines: Iterator[Span]) -> Iterator[Span]:
        return _not_blank(lines)

    def read(self, data: bytes) -> Entry | None:
        prompt = data.decode().strip(_BLANKS)
        entry = read_entry(prompt)
        if entry and mentions_a_request(prompt):
            entry.note = "this line seems to hold a request's JSON, and is sent as a prompt like every other line"
        return entry


_Reader = _Json | _Text | Table | Log
"""Each finds its entries among the lines, and reads one. Its warnings start with the number of a line."""


def _not_blank(lines: Iterator[Span]) -> Iterator[Span]:
    for start, line in lines:
        if line.strip(b" \t\x1a\r\n"):
            yield start, line.rstrip(b"\r\n")


def _indexed(file: SpanFile, path: Path) -> _Reader:
    """Tell the file's format, and find its entries. A ValueError starts with the number of a line."""
    start, suffix = file.head(_HEAD_BYTES).lstrip(_BLANKS), path.suffix.lower()
    if "\0" in start or suffix in (".gz", ".zip", ".zst", ".parquet", ".xlsx"):
        raise UsageError(f"{path}: not a text file; unpack it, or save it as JSON Lines or text in UTF-8")
    if start.startswith("{\\rtf"):
        suffix = ".rtf"  # TextEdit saves this under any name.
    if suffix in _OTHER_FORMATS:
        raise UsageError(f"{path}: {suffix[1:].upper()} is not read; save it as JSON Lines, CSV or plain text")
    if suffix == ".json" and start.startswith(("#", "//", "/*", "```")):
        raise ValueError("1: JSON has no comments or code fences; start the file at its [ or {")
    is_json = suffix in (".json", *_JSON_LINES_SUFFIXES) or bool(re.match(r'(\[\s*)?\{\s*"', start))
    if is_json and start.startswith(("[", "{")):
        try:
            file.index(_items_of_document(*file.whole(), is_array=start.startswith("[")))
            return _Json(is_one_document=True)
        except (msgspec.DecodeError, RecursionError) as error:
            # A file that starts like one document is a broken document. Any other is read by its lines.
            if re.match(r"[\[{]\s*[\r\n]|\[\s*\{(?!.*\]\s*[\r\n]+\[)", start):
                offset = re.search(r"\(byte (\d+)\)", str(error))
                origin, data = file.whole()
                line = file.line_at(origin + (int(offset[1]) if offset else len(data)))
                raise ValueError(f"{line}: {error}; {_STRICT}") from None
    sample = _first_lines(file)
    reader = _json_lines_or_log(sample, suffix) if is_json else _table_log_or_text(file, sample, suffix)
    file.index(reader.spans(file.lines()))
    return reader


def _items_of_document(origin: int, data: memoryview, *, is_array: bool) -> Iterator[Span]:
    # A Raw points into the mapped file, so a large array is scanned but not copied.
    if is_array:
        items = msgspec.json.decode(data, type=list[msgspec.Raw])
    else:
        items = [msgspec.json.decode(data, type=msgspec.Raw)]
    end, gap = 0, _BEFORE_FIRST_ITEM
    for item in items:
        found = gap.match(data, end)
        assert found
        end, gap = found.end() + len(item), _BEFORE_NEXT_ITEM
        yield origin + found.end(), bytes(item)


def _first_lines(file: SpanFile) -> list[str]:
    lines = takewhile(lambda line: line[0] < _SAMPLE_BYTES, islice(file.lines(), _SAMPLE_LINES))
    return [data.decode(errors="replace") for _, data in lines]


def _json_lines_or_log(sample: list[str], suffix: str) -> _Json | Log:
    lines = [line.strip(_BLANKS) for line in sample if mentions_a_request(line)]
    lines = [line for line in lines if not line.encode().startswith(_COMMENTS)]
    wrapped = [line for line in lines if not (re.match(r'\[?\s*[{"]', line) and line.endswith(("}", "]", '"')))]
    if 2 * len(wrapped) > len(lines) or (lines and suffix == ".log"):
        return Log()
    return _Json(is_one_document=False)


def _table_log_or_text(file: SpanFile, sample: list[str], suffix: str) -> Table | Log | _Text:
    if table := find_table(sample, has_suffix=suffix in SUFFIXES):
        return table
    lines = [line for line in sample if line.strip(_BLANKS)]
    if are_mostly_requests(lines):
        return Log()
    # Most lines of a log may be about other things, and its first request may come late.
    seems_a_log = suffix == ".log" or has_time_stamps(lines)
    if seems_a_log and any(mentions_a_request(data.decode("latin-1")) for _, data in file.lines()):
        return Log()
    if suffix in SUFFIXES:
        reader = table_without_header(sample) or _Text()
        reader.warnings.append("1: no header names a prompt column, so each row is sent as a prompt, this one too")
        return reader
    if seems_a_log or looks_like_a_table(lines):
        return _Text("1: this looks like a log or a table with no known header, and each line is sent as a prompt")
    return _Text()
