"""The figures of a run: the workers' batches go into the history here, and their tallies are added up."""

from collections import Counter, defaultdict
from collections.abc import Callable

from msgspec.structs import replace

from loadchaos.apis import promises_of
from loadchaos.checks.own.feed import OwnChecks
from loadchaos.data import events, histogram
from loadchaos.data.exchange import Exchange, Row
from loadchaos.data.histogram import Histogram
from loadchaos.data.op import Op
from loadchaos.data.record import Gauges, Round, Run, TimeSlice
from loadchaos.data.redact import Redactor
from loadchaos.data.tally import Tally, total
from loadchaos.drive.messages import Batch
from loadchaos.judge.history import History
from loadchaos.traffic.hunt import Coverage

_SLICES_PER_E = 300
"""A time slice is 1 s wide, or the run so far divided by this. A night then has under 2,000."""
_MAX_REPLICAS = 64
_RECENT_S = 2.5


class Figures:
    def __init__(self, run: Run, history: History, redactor: Redactor) -> None:
        self.run, self._history, self._redactor = run, history, redactor
        self.total = Tally()
        self.own_checks: OwnChecks | None = None
        self.verify: Callable[[Exchange], None] = lambda exchange: None
        """It is given each finished reply that is to be computed again."""
        self.pairs = Coverage()
        self.round: Round | None = None
        self.samples: list[Exchange] = []
        """The healthy exchanges that have not been stored yet."""
        self.gauges = Gauges()
        self.log_lines = 0
        self._measured = events.Measured(0, TimeSlice(0, 0))
        self._log_lines_before = 0
        self._gaps: Histogram = {}
        self._cpu_s: defaultdict[str, float] = defaultdict(float)
        self._recent: list[tuple[float, Tally]] = [(0, Tally())]

    @property
    def time_slice(self) -> TimeSlice:
        """The one that is still open."""
        return self._measured.time_slice

    def take_probes(self, batch: Batch) -> None:
        for event in batch.events:
            self._append(event)
        for tally in batch.tallies.values():
            self.run.probes.add(tally)

    def take_load(self, batch: Batch, worker: str) -> None:
        history, measured, traffic = self._history, self._measured, self._history.view.traffic
        is_hunt = self.round is not None and self.round.kind == "hunt"
        for event in batch.events:
            self._append(event)
            if isinstance(event, events.Sent):
                measured.time_slice.in_flight = max(measured.time_slice.in_flight, traffic.in_flight)
            elif isinstance(event, events.Ended):
                self._count(event.row, traffic.ended[-1].op)
                if self.own_checks and event.response:
                    exchange = event.response.exchange(traffic.ended[-1].op, event.row)
                    exchange.raw = batch.raws.get(event.row.key, "")
                    self.own_checks.offer(exchange)
                if reply := batch.to_verify.get(event.row.key):
                    self.verify(Exchange(traffic.ended[-1].op, event.row, reply))
                if is_hunt:
                    self.pairs.end_of(traffic.ended[-1].op, event.row)
        for name, tally in batch.tallies.items():
            for into in (measured.time_slice.tallies.setdefault(name, Tally()), self.total, self._recent[-1][1]):
                into.add(tally)
            histogram.merge(self._gaps, tally.itl)
        served = [request.row.sent for each in batch.moving or () if (request := traffic.open.get(each.key))]
        if batch.moving is not None:
            history.append(
                events.Snapshot(batch.at, worker, batch.moving, histogram.percentile_s(self._gaps, 50) or 0, batch.done)
            )
        if served or batch.last_output > history.view.round.last_output:
            history.append(events.Flowed(batch.at, batch.last_output, max(served, default=0)))
        if self.round:
            self.round.load_end = max(self.round.load_end, batch.last_output)
        self._cpu_s[worker] += batch.cpu_s
        measured.troubles = dict(Counter(measured.troubles) + Counter(batch.troubles))
        measured.resent += batch.resent
        measured.held_s += batch.held_s
        histogram.merge(measured.loop_lag, batch.lag)
        self.samples += batch.samples

    def _append(self, event: events.Event) -> None:
        # A replica's name becomes a key in the record, and keys are not redacted.
        if isinstance(event, events.Sent | events.Ended) and event.row.replica:
            event.row.replica = self._redactor.text(event.row.replica)
        self._history.append(event)

    def _count(self, row: Row, op: Op) -> None:
        replicas = self.run.replicas
        if self.round:
            self.round.load_end = max(self.round.load_end, row.end or row.sent)
        if row.replica and (row.replica in replicas or len(replicas) < _MAX_REPLICAS):
            replicas.setdefault(row.replica, Tally()).count(row, promises_of(op).choices)
            replicas[row.replica].tokens += row.tokens

    def abandon_open_requests(self) -> None:
        """Count as cancelled the requests whose worker will not report on them."""
        now = self._history.now()
        for request in list(self._history.view.traffic.open.values()):
            row = replace(request.row, end=now, outcome="cancelled", estimated=True)
            (tally := Tally()).count(row)
            batch = Batch(now, [events.Ended(now, row)], {row.workload: tally})
            self.take_probes(batch) if row.probe else self.take_load(batch, "none")

    def recent(self) -> tuple[Tally, float]:
        """The load of the last few seconds, and how many those are."""
        now = self._history.now()
        if now - self._recent[-1][0] > _RECENT_S:
            self._recent = [self._recent[-1], (now, Tally())]
        return total(part for _, part in self._recent), now - self._recent[0][0]

    def begin_round(self, round: Round) -> None:
        self.close_slice()
        self.round, self._gaps, self._recent = round, {}, [(round.start, Tally())]
        self._cpu_s.clear()

    def busiest_worker(self, seconds: float) -> float:
        """Its share of one core in this round."""
        return max(self._cpu_s.values(), default=0) / max(1, seconds)

    def advance(self) -> None:
        """Bring the open time slice up to now, and close it if it is wide enough."""
        now = self._history.now()
        self.time_slice.end, self.time_slice.gauges = now, self.gauges
        if now - self.time_slice.start >= max(0.98, now / _SLICES_PER_E):
            self.close_slice()

    def close_slice(self) -> None:
        measured, now, view = self._measured, self._history.now(), self._history.view
        if now > measured.time_slice.start:
            measured.at = measured.time_slice.end = now
            measured.time_slice.gauges = self.gauges
            measured.steady = view.round.sending_ended is None and not view.round.load_ended
            measured.log_lines, self._log_lines_before = self.log_lines - self._log_lines_before, self.log_lines
            self._history.append(measured)
            self._measured = events.Measured(now, TimeSlice(now, now, in_flight=view.traffic.in_flight))
