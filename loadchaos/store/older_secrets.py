"""Formats 1 and 2 stored some secrets, such as the keys in a requests file. Nothing made from them repeats one."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path

from loadchaos.data.events import Sent
from loadchaos.data.record import Record
from loadchaos.data.redact import Redactor
from loadchaos.data.units import Json
from loadchaos.profile.recorded import recorded_redactor
from loadchaos.store.database import Database, read_format, read_history, read_record
from loadchaos.store.folder import LOG_NAME

_FIRST_CLEAN_FORMAT = 3


def read_to_show(folder: Path) -> Record:
    """A record for a report. Its requests may have lost their keys, so they are not for sending again."""
    record = read_record(folder)
    if read_format(folder) >= _FIRST_CLEAN_FORMAT:
        return record
    return _redactor(record, ()).data(record)


def remove_from(copy: Path) -> None:
    """Rewrite the record and the log in this copy of a run folder."""
    if read_format(copy) >= _FIRST_CLEAN_FORMAT:
        return
    sent = (event.op.body for event in read_history(copy) if isinstance(event, Sent))
    redactor = _redactor(read_record(copy), sent)
    if not redactor.placeholders:
        return
    with closing(Database(copy, redactor, create=False)) as database:
        database.redact_again()
    if (log := copy / LOG_NAME).exists():
        text = log.read_text(encoding="utf-8", errors="replace")
        log.write_text(redactor.text(text), encoding="utf-8")


def _redactor(record: Record, bodies: Iterable[Json]) -> Redactor:
    """The requests files may be gone, so their secrets are learned from the stored requests."""
    return recorded_redactor(record.run.profile_yaml, bodies=chain(_bodies_in_findings(record), bodies))


def _bodies_in_findings(record: Record) -> Iterator[Json]:
    for finding in record.findings:
        yield from (request.op.body for request in finding.traffic)
        yield from (example.exchange.op.body for example in finding.examples)
