"""Formats 1 and 2 stored some secrets, such as the keys in a requests file. Nothing made from them repeats one."""

from collections.abc import Iterable, Iterator
from itertools import chain

from loadchaos.data.events import Event, Sent
from loadchaos.data.record import Record
from loadchaos.data.redact import Redactor
from loadchaos.data.units import Json
from loadchaos.profile.recorded import recorded_redactor

_FIRST_CLEAN_FORMAT = 3


def left_in(record: Record, version: int, history: Iterable[Event] = ()) -> Redactor:
    """Hides the secrets that this record still holds.

    The requests files may be gone, so their secrets are learned from the stored requests.
    """
    if version >= _FIRST_CLEAN_FORMAT:
        return Redactor({})
    sent = (event.op.body for event in history if isinstance(event, Sent))
    return recorded_redactor(record.run.profile_yaml, bodies=chain(_bodies_in_findings(record), sent))


def _bodies_in_findings(record: Record) -> Iterator[Json]:
    for finding in record.findings:
        yield from (request.op.body for request in finding.traffic)
        yield from (example.exchange.op.body for example in finding.examples)
