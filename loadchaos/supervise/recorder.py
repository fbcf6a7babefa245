"""Takes the workers' batches in, and keeps the record of the run."""

from collections import Counter, defaultdict
from collections.abc import Callable

from msgspec.structs import replace

from loadchaos.check.reply.envelope import KEY_STATUSES
from loadchaos.check.server import trend
from loadchaos.check.server.ledger import Hit, Ledger
from loadchaos.check.server.silence import FREEZE_S, Headway
from loadchaos.check.server.traffic import Traffic
from loadchaos.data import histogram
from loadchaos.data.exchange import Row
from loadchaos.data.profile import Rule
from loadchaos.data.record import Gauges, Round, Run, Window
from loadchaos.data.redact import Redactor
from loadchaos.data.tally import Tally
from loadchaos.drive.messages import Batch
from loadchaos.plan.hunt import Coverage
from loadchaos.store.database import Database, Document

_WINDOWS_PER_E = 300
"""A window is 1 s wide, or this fraction of the run so far: a night has under 2,000."""
_MAX_REPLICAS, _MAX_FREEZES = 64, 1000
_FINDING_REWRITE_S = 1.0


class Pulse:
    """The signs of life in the current round."""

    def __init__(self, now: float) -> None:
        self.tally = Tally()
        self.last_output = now
        self.moving: dict[str, dict[str, Headway]] = {}
        """By worker."""
        self.token_cost_s = 0.0
        self.unanswered_since: float | None = None
        """The first failure or refusal that no later request has been served after."""
        self.freezes: list[tuple[float, float]] = []
        """When no request had any output, and when one next did."""
        self.cpu_s: defaultdict[str, float] = defaultdict(float)
        self.readings: list[trend.Reading] = []

    def headway(self) -> dict[str, Headway]:
        return {key: headway for census in self.moving.values() for key, headway in census.items()}


class Recorder:
    def __init__(
        self, run: Run, rules: list[Rule], database: Database | None, redactor: Redactor, now: Callable[[], float]
    ) -> None:
        self.run, self._database, self._redactor, self._now = run, database, redactor, now
        self.traffic = Traffic()
        self.ledger = Ledger(self.traffic, rules)
        self.coverage = Coverage()
        self.pulse = Pulse(0)
        self.round: Round | None = None
        self.load_seconds = 0.0
        self.total = Tally()
        self.by_workload: dict[str, Tally] = {}
        self.troubles: Counter[str] = Counter()
        self.key_refusals = self.in_flight = self.resent = 0
        self.gauges = Gauges()
        self._window = Window(0, 0)
        self._numbers: Counter[type] = Counter()
        self._rows: list[Row] = []
        self._loading = False
        self._written_at = 0.0
        self._recent: list[tuple[float, Tally]] = [(0, Tally())]

    def take(self, batch: Batch, worker: str) -> None:
        for row in batch.ended:
            # It becomes a key, and keys are not redacted.
            row.replica = row.replica and self._redactor.text(row.replica)
        flags = {flag.key: flag for flag in batch.flags}
        events = [(visit.row.sent, 0, n) for n, visit in enumerate(batch.started)]
        events += [(max(row.sent, row.end or 0), 1, n) for n, row in enumerate(batch.ended)]
        hunting, hits = self.round is not None and self.round.kind == "hunt", []
        for _, is_end, n in sorted(events):
            if not is_end:
                self.traffic.start(visit := batch.started[n])
                self.in_flight += not visit.row.probe
                self._window.in_flight = max(self._window.in_flight, self.in_flight)
                if hunting:
                    self.coverage.start(visit.op.tags)
            elif not (visit := self.traffic.end(row := batch.ended[n])).row.probe:
                self._count(row)
                flag = flags.get(row.key)
                self.ledger.count(visit, flag.symptom if flag else None)
                hits += [Hit(flag.symptom, row.end or batch.at, visit, flag.exchange)] if flag else []
                if hunting:
                    self.coverage.end(visit.op.tags, completed=row.outcome == "completed")
        for hit in hits:
            self.ledger.add(hit)
        self._rows += batch.ended
        if worker:
            self._take_load(batch, worker)
        for tally in () if worker else batch.tallies.values():
            self.run.probes.add(tally)

    def _count(self, row: Row) -> None:
        pulse, end = self.pulse, row.end or row.sent
        self.in_flight -= 1
        self.key_refusals += row.status in KEY_STATUSES
        if row.outcome in ("failed", "shed") and pulse.unanswered_since is None:
            pulse.unanswered_since = end
        elif row.outcome == "completed" and row.tokens >= 16:
            pulse.token_cost_s = max(0.99 * pulse.token_cost_s, (end - row.sent) / row.tokens)
        if self.round:
            self.round.load_end = max(self.round.load_end, end)
        replicas = self.run.replicas
        if row.replica and (row.replica in replicas or len(replicas) < _MAX_REPLICAS):
            replicas.setdefault(row.replica, Tally()).count(row)
            replicas[row.replica].tokens += row.tokens

    def _take_load(self, batch: Batch, worker: str) -> None:
        pulse = self.pulse
        for name, tally in batch.tallies.items():
            own = self._window.tallies.setdefault(name, Tally()), self.by_workload.setdefault(name, Tally())
            for into in (*own, self.total, pulse.tally, self._recent[-1][1]):
                into.add(tally)
        if batch.moving is not None:
            pulse.moving[worker] = {headway.key: headway for headway in batch.moving}
            for headway in batch.moving:
                if visit := self.traffic.open.get(headway.key):
                    visit.row.first, visit.row.chunks = headway.first, headway.chunks
                    self.traffic.newest_served = max(self.traffic.newest_served, visit.row.sent)
        if pulse.unanswered_since is not None and self.traffic.newest_served > pulse.unanswered_since:
            pulse.unanswered_since = None
        if self.round:
            self.round.load_end = max(self.round.load_end, batch.last_output)
        if batch.last_output - pulse.last_output > FREEZE_S and len(pulse.freezes) < _MAX_FREEZES:
            pulse.freezes.append((pulse.last_output, batch.last_output))
        pulse.last_output = max(pulse.last_output, batch.last_output)
        pulse.cpu_s[worker] += batch.cpu_s
        self.troubles.update(batch.troubles)
        self.resent += batch.resent
        histogram.merge(self.run.tester.loop_lag, batch.lag)
        for sample in batch.samples:
            self.append(sample)

    def abandon_open_requests(self) -> None:
        """Count as cancelled the requests whose worker will not report on them."""
        batch = Batch(self._now())
        for visit in self.traffic.open.values():
            batch.ended.append(row := replace(visit.row, end=batch.at, outcome="cancelled", estimated=True))
            if not row.probe:
                batch.tallies.setdefault(row.workload, Tally()).count(row)
        self.take(batch, "none")

    def recent(self) -> tuple[Tally, float]:
        """The load of the last few seconds, and how many those are."""
        now = self._now()
        if now - self._recent[-1][0] > 2.5:
            self._recent = [self._recent[-1], (now, Tally())]
        tally = Tally()
        for _, part in self._recent:
            tally.add(part)
        return tally, now - self._recent[0][0]

    def begin_round(self, round: Round) -> None:
        self._close_window()
        self.round, self.pulse, self._loading = round, Pulse(round.start), True
        self.ledger.round, self._recent = round.number, [(round.start, Tally())]

    def end_sending(self) -> None:
        """The load is no longer steady."""
        if self._loading:
            self._close_window()
            self._loading = False

    def end_round(self) -> None:
        if round := self.round:
            self.load_seconds += round.load_end - round.start
            busiest = max(self.pulse.cpu_s.values(), default=0) / max(1, round.load_end - round.start)
            self.run.tester.cpu = max(self.run.tester.cpu, busiest)
            self.flush(everything=True)
            self.round = None

    def append(self, document: Document) -> None:
        self._put(self._numbers[type(document)], document)
        self._numbers[type(document)] += 1

    def flush(self, *, everything: bool = False) -> None:
        """Write what is new. A kill after this loses none of it."""
        now, window = self._now(), self._window
        window.end, window.gauges, self.run.seconds = now, self.gauges, now
        if now - window.start >= max(0.98, now / _WINDOWS_PER_E):
            self._close_window()
        elif now > window.start:
            self._put(self._numbers[Window], window)
        if everything or now - self._written_at >= _FINDING_REWRITE_S:
            self._written_at, self.run.pairs = now, sorted(self.coverage.overlapped)
            for finding in self.ledger.refresh(everything=everything):
                self._put(int(finding.id[1:]), finding)
            self._put(0, self.run)
        if self.round:
            self.round.end = now
            self._put(self.round.number, self.round)
        rows, self._rows = self._rows, []
        if self._database:
            self._database.add_rows(rows)
            self._database.commit()

    def _close_window(self) -> None:
        window, now = self._window, self._now()
        if now > window.start:
            window.end, window.gauges = now, self.gauges
            self.append(window)
            if self._loading:
                self.pulse.readings.append(trend.reading(window))
            self._window = Window(now, now, in_flight=self.in_flight)

    def _put(self, number: int, document: Document) -> None:
        if self._database:
            self._database.put(number, document)
