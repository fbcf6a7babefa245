"""Writing a run to its folder as it goes, so that a kill loses about a second."""

from collections import Counter

from loadchaos.campaigns.figures import Figures
from loadchaos.data.events import Measured
from loadchaos.data.record import TimeSlice
from loadchaos.judge.history import History
from loadchaos.store.database import Database, Document

_VERDICT_EVERY_S = 1.0
"""Findings hold their evidence, and are too large to write more often."""


class Recorder:
    def __init__(self, history: History, figures: Figures, database: Database | None) -> None:
        """Without a database, nothing is written."""
        self._history, self._figures, self._database = history, figures, database
        self._counts: Counter[type] = Counter()
        self._verdict_at = 0.0
        self._finding_numbers: set[int] = set()

    @property
    def keeps_replies(self) -> bool:
        return self._database is not None and self._database.keeps_exchanges

    def write(self, *, everything: bool = False) -> None:
        """Write what is new. A kill after this loses none of it. Only the first write that fails raises."""
        history, figures, database, now = self._history, self._figures, self._database, self._history.now()
        figures.advance()
        (events, incidents), samples, figures.samples = history.take_new(), figures.samples, []
        if database is None or database.has_failed:
            return
        database.add_events(events)
        documents: list[Document] = [event.time_slice for event in events if isinstance(event, Measured)]
        for document in (*documents, *incidents, *samples):
            database.put(self._counts[type(document)], document)
            self._counts[type(document)] += 1
        if figures.time_slice.end > figures.time_slice.start:
            database.put(self._counts[TimeSlice], figures.time_slice)
        if figures.round:
            figures.round.end = now
            database.put(figures.round.number, figures.round)
        if everything or now - self._verdict_at >= _VERDICT_EVERY_S:
            self._verdict_at = figures.run.seconds = now
            self._write_verdict(database, everything=everything)
        database.commit()

    def _write_verdict(self, database: Database, *, everything: bool) -> None:
        run, judge = self._figures.run, self._history.judge
        findings, changed = judge.findings(), judge.blame.ledger.take_changed()
        for finding in findings if everything else changed:
            database.put(int(finding.id[1:]), finding)
        # Findings that turn out to be wordings of one message are joined, and their other ids fall away.
        numbers = {int(finding.id[1:]) for finding in findings}
        database.drop_findings(self._finding_numbers - numbers)
        self._finding_numbers = numbers
        run.pairs = sorted(self._figures.pairs.overlapped)
        judge.update_record(run)
        database.put(0, run)
