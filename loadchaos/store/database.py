"""run.db: appended to as the run goes, and readable at any moment."""

import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar, get_args

import msgspec

from loadchaos.data.errors import UsageError, WriteError
from loadchaos.data.events import Ended, Event
from loadchaos.data.exchange import Exchange, Row
from loadchaos.data.finding import Finding
from loadchaos.data.record import FORMAT, Incident, Record, Regression, Round, Run, Window
from loadchaos.data.redact import Redactor
from loadchaos.data.upgrade import Upgrade
from loadchaos.store import damage, event_log

T = TypeVar("T")
Document = Run | Round | Window | Incident | Finding | Exchange

FILE_NAME = "run.db"
LOST_WRITE_MARK = "run.db-incomplete"
"""This file says that the run stopped at a write that failed. It is empty, so it can be made on a full disk."""
_LOST_WRITE = f"the run stopped because {FILE_NAME} could not be written, as when the disk is full or a quota is spent"
_SCHEMA = f"""
PRAGMA user_version = {FORMAT};
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA cache_size = 32;  -- A run only appends, so a larger cache would hold pages that are never read.
CREATE TABLE requests ({", ".join(Row.__struct_fields__)});
CREATE TABLE documents (kind TEXT, number INTEGER, json BLOB, PRIMARY KEY (kind, number));
{event_log.SCHEMA}
{damage.SCHEMA}
"""
_INSERT_ROW = f"INSERT INTO requests VALUES ({', '.join('?' * len(Row.__struct_fields__))})"


class Database:
    """The writing side. Nothing reaches the disk before `commit`, and no secret does at all.

    Once a write has failed, every later one is refused, so the record is always the start of the run with no gap.
    """

    def __init__(self, folder: Path, redactor: Redactor, *, create: bool = True, exchange_bytes: int = 0) -> None:
        self._path, self._redactor = folder / FILE_NAME, redactor
        self._is_recording_a_run, self._failure = create, ""
        with self._writing():
            self._connection = sqlite3.connect(self._path)
            if create:
                self._connection.executescript(_SCHEMA)
        self._events = event_log.EventWriter(self._connection, redactor, exchange_bytes)

    @property
    def keeps_exchanges(self) -> bool:
        """Whether `record.exchanges` still has room."""
        return self._events.keeps_exchanges

    @property
    def has_failed(self) -> bool:
        return bool(self._failure)

    def upgrade_format(self) -> None:
        """Make a record that has a history one of today's format, so that it may hold today's findings."""
        with self._writing():
            self._connection.executescript(f"{damage.SCHEMA} PRAGMA user_version = {FORMAT};")

    def redact_again(self) -> None:
        """Pass all that is stored through this redactor, and leave no trace of what it replaces."""
        with self._writing():
            for kind in get_args(Document):
                query = "SELECT number, json FROM documents WHERE kind = ?"
                for number, blob in self._connection.execute(query, (kind.__name__.lower(),)).fetchall():
                    self.put(number, msgspec.json.decode(damage.unpack(blob), type=kind))
            if self._connection.execute("PRAGMA user_version").fetchone()[0] > 1:
                self._events.redact_again()
            self._connection.commit()
            self._connection.execute("VACUUM")

    def add_events(self, events: list[Event]) -> None:
        rows = [event.row for event in events if isinstance(event, Ended)]
        for row in rows:
            row.request_id = self._redactor.text(row.request_id)
        with self._writing():
            self._connection.executemany(_INSERT_ROW, map(msgspec.structs.astuple, rows))
            self._events.write(events)

    def replace_findings(self, findings: list[Finding]) -> None:
        with self._writing():
            self._connection.execute("DELETE FROM documents WHERE kind = 'finding'")
        for finding in findings:
            self.put(int(finding.id[1:]), finding)

    def drop_findings(self, numbers: Iterable[int]) -> None:
        with self._writing():
            rows = ((number,) for number in numbers)
            self._connection.executemany("DELETE FROM documents WHERE kind = 'finding' AND number = ?", rows)

    def update_rows(self, rows: list[Row]) -> None:
        """Enter what a new judge made of these requests."""
        with self._writing():
            self._connection.execute("CREATE INDEX IF NOT EXISTS requests_by_key ON requests (key)")
            changes = ((row.judged, row.flagged, row.key) for row in rows)
            self._connection.executemany("UPDATE requests SET judged = ?, flagged = ? WHERE key = ?", changes)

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
                self._connection.rollback()
                # One plain file, which opens from read-only storage too.
                self._connection.execute("PRAGMA journal_mode = DELETE")
            except sqlite3.OperationalError:
                return  # A reader has it open, or the disk is full; the write-ahead log keeps the data.

    @contextmanager
    def _writing(self) -> Iterator[None]:
        if self._failure:
            raise WriteError(self._failure)
        try:
            yield
        except sqlite3.OperationalError as error:
            self._failure = f"cannot write {self._path}: {_in_words(error)}. What was recorded before is kept."
            if self._is_recording_a_run:
                with suppress(OSError):
                    self._path.with_name(LOST_WRITE_MARK).touch()
            raise WriteError(self._failure) from error


def _in_words(error: sqlite3.Error) -> str:
    """SQLite knows a full disk only from some of its writes, and a quota or a limit on a file's size from none."""
    if getattr(error, "sqlite_errorname", "").startswith("SQLITE_IOERR"):
        return f"{error}, as when the disk is full or a quota is spent"
    return str(error)


def has_lost_a_write(folder: Path) -> bool:
    """Whether the run stopped at a write that failed, in whichever format it was recorded."""
    return _LOST_WRITE in read_record(folder).run.doubts


def _has_mark(folder: Path) -> bool:
    return (folder / LOST_WRITE_MARK).exists()


@contextmanager
def _reading(folder: Path) -> Iterator[tuple[sqlite3.Connection, int]]:
    """Yields a connection that sees the last commit, and the format."""
    path = folder / FILE_NAME
    if not path.is_file():
        raise UsageError(f"{folder} is not a run folder: it has no {FILE_NAME}")
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as connection:
            connection.execute("BEGIN")
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            if version > FORMAT:
                raise UsageError(f"{path} has format {version}, and this loadchaos reads up to {FORMAT}: upgrade it")
            if version > 1:
                damage.check_size(connection, version)
            yield connection, version
    except (sqlite3.Error, zlib.error, UnicodeError, msgspec.DecodeError, damage.DamagedError) as error:
        if _has_mark(folder):
            raise UsageError(f"{path} cannot be read ({error}): {_LOST_WRITE}") from error
        raise UsageError(f"{path} is damaged or is not loadchaos's: {error}") from error


def _documents(connection: sqlite3.Connection, kind: type[T]) -> list[T]:
    query = "SELECT json FROM documents WHERE kind = ? ORDER BY number"
    found: Iterable[tuple[object]] = connection.execute(query, (kind.__name__.lower(),))
    return [msgspec.json.decode(damage.unpack(blob), type=kind) for (blob,) in found]


def read_format(folder: Path) -> int:
    with _reading(folder) as (_, version):
        return version


def read_record(folder: Path) -> Record:
    """Everything but the history and the request rows."""
    with _reading(folder) as (connection, version):
        runs = _documents(connection, Run)
        if not runs:
            why = _LOST_WRITE if _has_mark(folder) else "it was stopped before anything was recorded"
            raise UsageError(f"{folder / FILE_NAME} holds no run: {why}")
        record = Record(
            runs[0],
            _documents(connection, Round),
            _documents(connection, Window),
            _documents(connection, Incident),
            _documents(connection, Finding),
        )
        # Format 2 left no mark, so only a gap tells that a run which did not finish had lost a write.
        has_gap = version == 2 and record.run.state != "finished" and damage.has_gap(connection)
    if (has_gap or _has_mark(folder)) and _LOST_WRITE not in record.run.doubts:
        record.run.state, record.run.doubts = "interrupted", [_LOST_WRITE, *record.run.doubts]
    for finding in record.findings if version == 1 else ():
        # Format 1 has no field for this, and gave a crash this title exactly when its cause came from the log.
        finding.cause_is_logged = finding.title.startswith("The server crashed")
    return record


def store_regressions(folder: Path, regressions: list[Regression], upgrade: Upgrade | None = None) -> None:
    """Add them to a run that has ended. They are made from stored runs, which hold no secrets."""
    run = msgspec.structs.replace(read_record(folder).run, regressions=regressions, against=upgrade)
    with closing(Database(folder, Redactor({}), create=False)) as database:
        database.put(0, run)
        database.commit()


def check_history(folder: Path) -> None:
    """Raises UsageError unless the history is whole, as far as the run got."""
    with _reading(folder) as (connection, _):
        has_ended = any(run.state != "running" for run in _documents(connection, Run))
        damage.check_events(connection, has_ended=has_ended and not _has_mark(folder))


def read_history(folder: Path) -> Iterator[Event]:
    """The events of a run, in order. A format 1 run has none."""
    with _reading(folder) as (connection, version):
        if version > 1:
            yield from event_log.read_events(connection)
