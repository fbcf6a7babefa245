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
from loadchaos.data.finding import Finding, Reproduction
from loadchaos.data.record import FORMAT, Incident, Record, Regression, Round, Run, TimeSlice
from loadchaos.data.redact import Redactor
from loadchaos.data.upgrade import Upgrade
from loadchaos.store import damage, event_log, upgrades
from loadchaos.store.upgrades import secrets

T = TypeVar("T")
Document = Run | Round | TimeSlice | Incident | Finding | Exchange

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

    def amend(self, kind: type[Document], number: int, **fields: object) -> None:
        """Set some fields of a stored document. The rest stays as it is, so the record keeps its format."""
        name = _name_of(kind)
        with self._writing():
            query = "SELECT json FROM documents WHERE kind = ? AND number = ?"
            for (blob,) in self._connection.execute(query, (name, number)).fetchall():
                stored = msgspec.json.decode(damage.unpack(blob))
                for field, value in fields.items():
                    stored[field] = self._redactor.data(value)
                self._put_json(name, number, stored)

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
        safe = document if isinstance(document, TimeSlice) else self._redactor.data(document)
        self._put_json(_name_of(type(document)), number, safe)

    def _put_json(self, kind: str, number: int, value: object) -> None:
        blob = zlib.compress(msgspec.json.encode(value), 1)
        with self._writing():
            self._connection.execute("INSERT OR REPLACE INTO documents VALUES (?, ?, ?)", (kind, number, blob))

    def take_over(self, source: sqlite3.Connection, version: int) -> None:
        """Fill this new record with all that another one holds, in today's format and through this redactor."""
        with self._writing():
            for kind in get_args(Document):
                for number, document in _numbered_documents(source, version, kind):
                    self.put(number, document)
            requests = source.execute("SELECT * FROM requests")
            columns = [column for column, *_ in requests.description]
            if not set(columns) <= set(Row.__struct_fields__):
                raise damage.DamagedError("its table of requests has unknown columns")
            insert = f"INSERT INTO requests ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"
            self._connection.executemany(insert, requests)
            self._events.write_as_stored(_history(source, version))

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


def tells_of_lost_write(reasons: list[str]) -> bool:
    """Whether one of a run's reasons against a pass is that it stopped at a write that failed."""
    return any(_LOST_WRITE in reason for reason in reasons)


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
            if version >= upgrades.FIRST_WITH_HISTORY:
                damage.check_size(connection, version)
            yield connection, version
    except (sqlite3.Error, zlib.error, UnicodeError, msgspec.DecodeError, damage.DamagedError) as error:
        if _has_mark(folder):
            raise UsageError(f"{path} cannot be read ({error}): {_LOST_WRITE}") from error
        raise UsageError(f"{path} is damaged or is not loadchaos's: {error}") from error


def _name_of(kind: type) -> str:
    """The table keeps the name under which the first release stored a time slice."""
    return "window" if kind is TimeSlice else kind.__name__.lower()


def _numbered_documents(connection: sqlite3.Connection, version: int, kind: type[T]) -> Iterator[tuple[int, T]]:
    name = _name_of(kind)
    query = "SELECT number, json FROM documents WHERE kind = ? ORDER BY number"
    for number, blob in connection.execute(query, (name,)):
        yield number, msgspec.json.decode(upgrades.document(name, damage.unpack(blob), version), type=kind)


def _documents(connection: sqlite3.Connection, version: int, kind: type[T]) -> list[T]:
    return [document for _, document in _numbered_documents(connection, version, kind)]


def _record(folder: Path, connection: sqlite3.Connection, version: int) -> Record:
    runs = _documents(connection, version, Run)
    if not runs:
        why = _LOST_WRITE if _has_mark(folder) else "it was stopped before anything was recorded"
        raise UsageError(f"{folder / FILE_NAME} holds no run: {why}")
    run = runs[0]
    # Format 2 left no mark, so only a gap tells that a run which did not finish had lost a write.
    has_gap = version == 2 and run.state != "finished" and damage.has_gap(connection)
    if (has_gap or _has_mark(folder)) and _LOST_WRITE not in run.doubts:
        run.state, run.doubts = "interrupted", [_LOST_WRITE, *run.doubts]
    return Record(
        run,
        _documents(connection, version, Round),
        _documents(connection, version, TimeSlice),
        _documents(connection, version, Incident),
        _documents(connection, version, Finding),
    )


def _history(connection: sqlite3.Connection, version: int) -> Iterable[Event]:
    if version < upgrades.FIRST_WITH_HISTORY:
        return []
    events = event_log.read_events(connection, version)
    return upgrades.history(events, version, lambda: _documents(connection, version, Finding))


def read_record(folder: Path) -> Record:
    """Everything but the history and the request rows."""
    with _reading(folder) as (connection, version):
        return _record(folder, connection, version)


def read_to_show(folder: Path) -> Record:
    """A record for a report. Its requests may have lost their keys, so they are not for sending again."""
    with _reading(folder) as (connection, version):
        record = _record(folder, connection, version)
    return secrets.left_in(record, version).data(record)


def read_history(folder: Path) -> Iterator[Event]:
    """The events of a run, in order."""
    with _reading(folder) as (connection, version):
        yield from _history(connection, version)


def check_history(folder: Path) -> None:
    """Raises UsageError unless the history is whole, as far as the run got."""
    with _reading(folder) as (connection, version):
        if version >= upgrades.FIRST_WITH_HISTORY:
            has_ended = any(run.state != "running" for run in _documents(connection, version, Run))
            damage.check_events(connection, has_ended=has_ended and not _has_mark(folder))


def make_writable(copy: Path) -> Redactor:
    """Make this copy of a run folder ready for any of today's documents, by rewriting a record of an older format.

    Returns what hides the secrets that the rewriting removed, since the run's log holds them too.
    """
    rewritten = copy / "rewritten"
    with _reading(copy) as (connection, version):
        if version == FORMAT:
            return Redactor({})
        redactor = secrets.left_in(_record(copy, connection, version), version, _history(connection, version))
        rewritten.mkdir()
        with closing(Database(rewritten, redactor)) as database:
            database.take_over(connection, version)
            database.commit()
    for suffix in ("-wal", "-shm"):
        (copy / f"{FILE_NAME}{suffix}").unlink(missing_ok=True)
    for new_file in rewritten.iterdir():
        new_file.replace(copy / new_file.name)
    return redactor


def store_regressions(folder: Path, regressions: list[Regression], upgrade: Upgrade | None = None) -> None:
    """Add them to a run that has ended. They are made from stored runs, which hold no secrets."""
    with closing(Database(folder, Redactor({}), create=False)) as database:
        database.amend(Run, 0, regressions=regressions, against=upgrade)
        database.commit()


def store_reproduction(folder: Path, finding_id: str, reproduction: Reproduction, redactor: Redactor) -> None:
    with closing(Database(folder, redactor, create=False)) as database:
        database.amend(Finding, int(finding_id[1:]), reproduction=reproduction)
        database.commit()
