"""Telling whether a stored history is whole. The judge would crash on one with a gap, or pass what was lost."""

import sqlite3
import zlib

import msgspec

SCHEMA = """
CREATE TABLE history_size AS SELECT 0 AS chunks, 0 AS parts;
"""
"""It is brought up to date in the same transaction as the two tables."""
_FIRST_COUNTED_FORMAT = 3


class DamagedError(Exception):
    pass


def unpack(blob: object) -> bytes:
    """SQLite lets a column hold a value of any type."""
    if not isinstance(blob, bytes):
        raise DamagedError("an entry is missing, or is not compressed JSON")
    return zlib.decompress(blob)


def check_size(connection: sqlite3.Connection, version: int) -> None:
    """This reads no events, so it is quick enough for every command."""
    chunks, last_number = connection.execute("SELECT count(*), coalesce(max(number), 0) FROM history").fetchone()
    (parts,) = connection.execute("SELECT count(*) FROM parts").fetchone()
    is_whole = chunks == last_number
    if version >= _FIRST_COUNTED_FORMAT:
        is_whole &= connection.execute("SELECT chunks, parts FROM history_size").fetchall() == [(chunks, parts)]
    if not is_whole:
        raise DamagedError("part of its history is missing")


class _Row(msgspec.Struct, array_like=True):
    key: str


class _Window(msgspec.Struct):
    start: float
    end: float


class _Outline(msgspec.Struct):
    """The few fields by which an event refers to others. Decoding only these is several times quicker."""

    type: str
    at: float
    row: _Row | None = None
    window: _Window | None = None
    sent: "_Outline | None" = None


def check_events(connection: sqlite3.Connection, *, has_ended: bool) -> None:
    """Format 2 went on after a lost write, and left no gap in its numbers. Only the events themselves show that."""
    decode = msgspec.json.Decoder(list[_Outline]).decode
    kinds, open_keys, ended, measured_until = set[str](), set[str](), 0, 0.0
    for (chunk,) in connection.execute("SELECT events FROM history ORDER BY number"):
        for stored in decode(unpack(chunk)):
            event, is_expected = stored.sent or stored, True
            kinds.add(event.type)
            if event.type == "Sent" and event.row:
                open_keys.add(event.row.key)
            elif event.type == "Ended" and event.row:
                is_expected = event.row.key in open_keys
                open_keys.discard(event.row.key)
                ended += 1
            elif event.type == "Measured" and event.window:
                is_expected = event.window.start == measured_until
                measured_until = event.window.end
            if not is_expected or "Began" not in kinds:
                raise DamagedError(
                    f"its history lost events before second {event.at:.0f} of the run, as when the disk is full"
                )
    (requests,) = connection.execute("SELECT count(*) FROM requests").fetchone()
    if ended != requests or "Began" not in kinds or (has_ended and "Finished" not in kinds):
        raise DamagedError("part of its history is missing")


def has_gap(connection: sqlite3.Connection) -> bool:
    try:
        check_events(connection, has_ended=False)
    except DamagedError:
        return True
    return False
