"""The history in run.db: events in compressed chunks, with the parts that many requests share stored once."""

import sqlite3
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from hashlib import blake2b
from itertools import islice
from typing import Any, Union

import msgspec
from msgspec.structs import replace

from loadchaos.data.events import Ended, Event, Sent
from loadchaos.data.redact import Redactor
from loadchaos.store import upgrades
from loadchaos.store.damage import unpack

SCHEMA = """
CREATE TABLE history (number INTEGER PRIMARY KEY, events BLOB);
CREATE TABLE parts (digest TEXT PRIMARY KEY, json BLOB);
"""
_SMALLEST_PART_BYTES = 512
"""A smaller message costs less where it stands, compressed with its neighbours, than as a row of its own."""
_PART_OVERHEAD_BYTES = 64
_CHUNK_EVENTS = 100
"""This bounds the memory that encoding takes when hundreds of replies end at once."""


class Shared(Event):
    """A `Sent` whose large messages and tools are in the `parts` table."""

    sent: Sent
    places: list[tuple[str, int, str]]
    """For each part: the body's field, the index in that list, and the part's digest."""


class EventWriter:
    def __init__(self, connection: sqlite3.Connection, redactor: Redactor, room_bytes: int) -> None:
        self._connection, self._redactor, self._room_bytes = connection, redactor, room_bytes

    @property
    def keeps_exchanges(self) -> bool:
        return self._room_bytes > 0

    def write(self, events: list[Event]) -> None:
        for start in range(0, len(events), _CHUNK_EVENTS):
            self._write_chunk(events[start : start + _CHUNK_EVENTS])

    def write_as_stored(self, history: Iterable[Event]) -> None:
        """Write the events of another record. They keep the texts that they have, whatever room is left."""
        events = iter(history)
        while batch := list(islice(events, _CHUNK_EVENTS)):
            parts: dict[str, bytes] = {}
            self._insert(self._compress([self._with_shared_parts(event, parts) for event in batch]), parts)

    def _write_chunk(self, events: list[Event]) -> None:
        parts: dict[str, bytes] = {}
        if self.keeps_exchanges:
            chunk = self._compress([self._whole(event, parts) for event in events])
            self._room_bytes -= len(chunk) + sum(len(part) + _PART_OVERHEAD_BYTES for part in parts.values())
        if not self.keeps_exchanges:
            chunk, parts = self._compress(list(map(_without_texts, events))), {}
        self._insert(chunk, parts)

    def _insert(self, chunk: bytes, parts: dict[str, bytes]) -> None:
        self._connection.executemany("INSERT INTO parts VALUES (?, ?)", parts.items())
        self._connection.execute("INSERT INTO history (events) VALUES (?)", (chunk,))
        self._connection.execute("UPDATE history_size SET chunks = chunks + 1, parts = parts + ?", (len(parts),))

    def _compress(self, value: object) -> bytes:
        return zlib.compress(self._redactor.encode(value), 1)

    def _whole(self, event: Event, new_parts: dict[str, bytes]) -> Event:
        if isinstance(event, Ended) and event.response:
            return Ended(event.at, event.row, event.response, transit=event.transit, gap=event.gap)
        return self._with_shared_parts(event, new_parts)

    def _with_shared_parts(self, event: Event, new_parts: dict[str, bytes]) -> Event:
        if not isinstance(event, Sent) or event.size < _SMALLEST_PART_BYTES:
            return event
        body, places = dict(event.op.body), []
        for field, items in event.op.body.items():
            if isinstance(items, list):
                digests = [self._share(item, new_parts) for item in items]
                body[field] = [None if digest else item for item, digest in zip(items, digests, strict=True)]
                places += [(field, index, digest) for index, digest in enumerate(digests) if digest]
        return Shared(event.at, replace(event, op=replace(event.op, body=body)), places) if places else event

    def _share(self, item: Any, new_parts: dict[str, bytes]) -> str:
        """The digest under which a large item is stored; empty for a small one."""
        if len(encoded := self._redactor.encode(item)) < _SMALLEST_PART_BYTES:
            return ""
        digest = blake2b(encoded, digest_size=12).hexdigest()
        query = "SELECT 1 FROM parts WHERE digest = ?"
        if digest not in new_parts and not self._connection.execute(query, (digest,)).fetchone():
            new_parts[digest] = zlib.compress(encoded, 1)
        return digest


def _without_texts(event: Event) -> Event:
    if isinstance(event, Ended) and event.response:
        return replace(event, response=None)
    if isinstance(event, Sent):
        settings = {field: value for field, value in event.op.body.items() if isinstance(value, int | float)}
        return replace(event, op=replace(event.op, body=settings, upstream=None), whole=False)
    return event


def _events_decoder() -> Callable[[bytes], Any]:
    return msgspec.json.Decoder(list[Union[*Event.__subclasses__()]]).decode  # type: ignore[misc]


def read_events(connection: sqlite3.Connection, version: int) -> Iterator[Event]:
    """The whole history, a chunk at a time."""
    decode = _events_decoder()

    @lru_cache(maxsize=256)
    def part(digest: str) -> Any:
        (blob,) = connection.execute("SELECT json FROM parts WHERE digest = ?", (digest,)).fetchone() or (None,)
        return msgspec.json.decode(unpack(blob))

    for (chunk,) in connection.execute("SELECT events FROM history ORDER BY number"):
        for event in decode(upgrades.chunk(unpack(chunk), version)):
            if isinstance(event, Shared):
                for field, index, digest in event.places:
                    event.sent.op.body[field][index] = part(digest)
            yield event.sent if isinstance(event, Shared) else event
