"""Upgrading what older formats stored, as it is read. No code outside `store/` knows that they exist.

The readers in `database.py` pass each stored document and each chunk of events through this module, so everything above
them sees today's types. There is one file for each older format, which turns that format's JSON into the next one's.
A record of format 1 therefore passes through both files.

An older run sometimes holds less than today's would. The upgrade then says so in a field of today's data, such as
`Finding.partial_cause`, and invents nothing.

To change the format: raise `FORMAT`, add a file for the format that was current, and call it from here.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import msgspec

from loadchaos.data.events import Event
from loadchaos.data.finding import Finding
from loadchaos.data.record import FORMAT
from loadchaos.store.damage import DamagedError
from loadchaos.store.upgrades import format1, format2, format2_witnesses

FIRST_WITH_HISTORY = 2


def document(kind: str, stored: bytes, version: int) -> bytes:
    """A document's JSON in today's format. `kind` is its name in the `documents` table."""
    if version == FORMAT or kind not in ("run", "finding"):
        return stored
    value = msgspec.json.decode(stored)
    with _wrong_shapes_as_damage():
        if version <= 1:
            format1.upgrade_document(kind, value)
        if version <= 2:
            format2.upgrade_document(kind, value)
    return msgspec.json.encode(value)


def chunk(stored: bytes, version: int) -> bytes:
    """A list of events as JSON, with today's fields."""
    if version > 2:
        return stored
    with _wrong_shapes_as_damage():
        return format2.upgrade_chunk(stored)


def history(events: Iterable[Event], version: int, read_findings: Callable[[], list[Finding]]) -> Iterable[Event]:
    """The upgrades of events that need the rest of the run. The events have passed through `chunk`."""
    if version > 2:
        return events
    events = format2_witnesses.converted(format2.with_costs(events))
    events = format2.with_todays_causes(events, read_findings())
    return format2.with_missed_replies(events)


@contextmanager
def _wrong_shapes_as_damage() -> Iterator[None]:
    """An upgrade works on JSON that no type has checked yet."""
    try:
        yield
    except (KeyError, TypeError, AttributeError) as error:
        raise DamagedError(f"an entry has an unknown shape ({type(error).__name__}: {error})") from error
