"""run.db: appended to as the run goes, and readable at any moment."""

import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from loadchaos.data.errors import LoadchaosError, UsageError
from loadchaos.data.exchange import Exchange, Row
from loadchaos.data.finding import Finding
from loadchaos.data.record import FORMAT, Incident, Record, Round, Run, Window
from loadchaos.data.redact import Redactor

T = TypeVar("T")
Document = Run | Round | Window | Incident | Finding | Exchange

FILE_NAME = "run.db"
_SCHEMA = f"""
PRAGMA user_version = {FORMAT};
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE requests ({", ".join(Row.__struct_fields__)});
CREATE TABLE documents (kind TEXT, number INTEGER, json BLOB, PRIMARY KEY (kind, number));
"""
_INSERT_ROW = f"INSERT INTO requests VALUES ({', '.join('?' * len(Row.__struct_fields__))})"


class Database:
    """The writing side. Nothing reaches the disk before `commit`, and no secret does at all."""

    def __init__(self, folder: Path, redactor: Redactor, *, create: bool = True) -> None:
        self._path, self._redactor = folder / FILE_NAME, redactor
        with self._writing():
            self._connection = sqlite3.connect(self._path)
            if create:
                self._connection.executescript(_SCHEMA)

    def add_rows(self, rows: list[Row]) -> None:
        for row in rows:
            row.request_id = self._redactor.text(row.request_id)
        with self._writing():
            self._connection.executemany(_INSERT_ROW, map(msgspec.structs.astuple, rows))

    def put(self, number: int, document: Document) -> None:
        """Add a document, or replace the one of its kind with this number."""
        safe = document if isinstance(document, Window) else self._redactor.data(document)
        with self._writing():
            self._connection.execute(
                "INSERT OR REPLACE INTO documents VALUES (?, ?, ?)",
                (type(document).__name__.lower(), number, zlib.compress(msgspec.json.encode(safe), 1)),
            )

    def commit(self) -> None:
        with self._writing():
            self._connection.commit()

    def close(self) -> None:
        with closing(self._connection):
            try:
                # One plain file, which opens from read-only storage too.
                self._connection.execute("PRAGMA journal_mode = DELETE")
            except sqlite3.OperationalError:
                return  # A reader has it open, or the disk is full; the write-ahead log keeps the data.

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise LoadchaosError(f"cannot write {self._path}: {error}. What was recorded before is kept.") from error


def read_record(folder: Path) -> Record:
    """Everything but the request rows, as of the last commit."""
    path = folder / FILE_NAME
    if not path.is_file():
        raise UsageError(f"{folder} is not a run folder: it has no {FILE_NAME}")
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as connection:
            connection.execute("BEGIN")
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            if version > FORMAT:
                raise UsageError(f"{path} has format {version}, and this loadchaos reads up to {FORMAT}: upgrade it")

            def all_of(kind: type[T]) -> list[T]:
                query = "SELECT json FROM documents WHERE kind = ? ORDER BY number"
                found: Iterable[tuple[bytes]] = connection.execute(query, (kind.__name__.lower(),))
                return [msgspec.json.decode(zlib.decompress(blob), type=kind) for (blob,) in found]

            if not (runs := all_of(Run)):
                raise UsageError(f"{path} holds no run: it was stopped before anything was recorded")
            return Record(runs[0], all_of(Round), all_of(Window), all_of(Incident), all_of(Finding))
    except (sqlite3.Error, zlib.error, msgspec.DecodeError) as error:
        raise UsageError(f"{path} is damaged or is not loadchaos's: {error}") from error
