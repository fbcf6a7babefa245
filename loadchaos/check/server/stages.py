"""The figures of each stage of a load, and whether the server held at that level."""

from collections.abc import Iterator
from statistics import fmean, median

from msgspec.structs import replace

from loadchaos.check.server.ledger import Occurrence
from loadchaos.check.server.slo import thresholds
from loadchaos.check.server.state import ServerCheck, State, covered
from loadchaos.check.server.tester import is_overloaded
from loadchaos.data import events, histogram
from loadchaos.data.coverage import Check, Coverage
from loadchaos.data.events import Event
from loadchaos.data.exchange import Row
from loadchaos.data.finding import Symptom
from loadchaos.data.profile import Limits, Slo
from loadchaos.data.record import Capacity, StageUse
from loadchaos.data.stats import chance_of_split
from loadchaos.data.tally import total
from loadchaos.plan import capacity as plan

FOUND = Check("Some load keeps to the thresholds", "slo", "the search did not reach its end")
RECOVERS = Check("The server recovers from overload", "slowdown", "no capacity was found to overload it from")

_IDLE_TIMES = 5
"""Without an `slo`, 95% of first tokens must come within this many times the idle server's."""
_MOST_LOST = 0.01
"""Unless an `slo` allows more, a level holds with at most this share of requests failed, shed or faulty."""
_CHANCE_OF_MORE_FAULTS = 0.05
"""Faults limit the capacity only if they are more frequent than under lighter load, beyond this chance. One that does
not depend on load would otherwise end the search wherever it happened to show."""
_BACKLOG_SLOPE, _LEAST_WAITS, _MOST_WAITS = 0.04, 12, 20_000
"""First-token times that grow by this much in each second mean arrivals 4% above what the server can serve. A short
stage would meet any generous threshold, however long its queue became later."""


def is_good(row: Row, slos: list[Slo]) -> bool:
    """Whether a reply counts towards goodput: it is sound, and within the loosest percentile of each limit."""
    if row.outcome != "completed" or row.flagged or row.status != 200:
        return False
    end = row.end or row.sent
    times = {"e2e": end - row.sent}
    if row.first is not None:
        times |= {"ttft": row.first - row.sent, "tpot": (end - row.first) / max(1, row.tokens - 1)}
    for slo in (each for each in slos if each.workload in ("", row.workload)):
        for name, seconds in times.items():
            limits = [limit for rank in Limits.__struct_fields__ if (limit := getattr(getattr(slo, name), rank))]
            if limits and seconds > max(limits):
                return False
    return True


class Stages(ServerCheck):
    reads = (events.RoundBegan, events.Ended, events.Measured, events.RoundEnded, events.Finished)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self.stages: list[StageUse] = []
        self.slos = state.profile.slo
        self._open: list[StageUse] = []
        """Those of the round under way."""
        self._waits: list[tuple[float, float]] = []
        self._faulty = 0
        self._held: list[tuple[StageUse, int]] = []
        """The stages of a search that held, each with its count of faulty replies."""

    @property
    def capacity(self) -> Capacity | None:
        return plan.found(self.stages) if self.state.profile.mode == "capacity" else None

    def take(self, event: Event) -> None:
        match event:
            case events.RoundBegan():
                self._open, self._waits, self._faulty, start = [], [], 0, event.at
                for seconds, level in event.stages:
                    rate, clients = (level, None) if event.is_open else (None, round(level))
                    self._open.append(StageUse(event.label, start, seconds, rate, clients))
                    start += seconds
                self.stages += self._open
            case events.Ended() if self._open and not event.row.probe:
                self._count(event)
            case events.Measured() if self._open:
                stage, window = self._at((event.window.start + event.window.end) / 2), event.window
                histogram.merge(stage.tally.itl, total(window.tallies.values()).itl)
            case events.RoundEnded() if self._open:
                self._conclude(event.at)
            case events.Finished() if event.complete:
                for symptom in self._symptoms():
                    if is_overloaded(self.state.tester) or self.state.paused_s:
                        symptom = replace(symptom, confidence="hint")
                    self.state.ledger.add(Occurrence(symptom, event.at, traffic=[]))

    def _at(self, moment: float) -> StageUse:
        return next((each for each in reversed(self._open) if each.start <= moment), self._open[0])

    def _count(self, event: events.Ended) -> None:
        """Latency belongs to the stage that sent a request, and throughput to the stage in which it ended."""
        row, end = event.row, event.row.end or event.row.sent
        stage, ended_in = self._at(row.planned), self._at(end)
        for tally in stage.tally, stage.by_workload.setdefault(row.workload, total(())):
            tally.count(row)
            tally.tokens += row.tokens
        if end <= ended_in.start + ended_in.seconds:
            ended_in.served += row.outcome == "completed"
            ended_in.served_tokens += row.tokens
            ended_in.good += is_good(row, self.slos)
        self._faulty += row.outcome == "completed" and any(each.confidence == "certain" for each in event.symptoms)
        if row.first is not None and len(self._waits) < _MOST_WAITS:
            self._waits.append((row.planned, row.first - row.planned))

    def _conclude(self, at: float) -> None:
        for stage in self._open:
            stage.seconds = max(0, min(stage.seconds, at - stage.start))
        stage, is_search = self._open[0], self.state.profile.mode == "capacity"
        if stage.label == plan.IDLE and not self.slos and self._waits:
            self.slos = [Slo(ttft=Limits(p95=_IDLE_TIMES * fmean(wait for _, wait in self._waits)))]
        for each in self._open if self.slos or is_search else ():
            each.missed = [*self._missed_thresholds(each), *(self._other_misses(each) if is_search else ())]
        if is_search and (stage.label == plan.IDLE or (stage.rate and not stage.missed)):
            self._held.append((stage, self._faulty))
        for each in self._open:
            each.by_workload = {}
        self.stages = [each for each in self.stages if each.seconds]
        self._open = []

    def _missed_thresholds(self, stage: StageUse) -> Iterator[str]:
        for slo in self.slos:
            tally = stage.by_workload.get(slo.workload, total(())) if slo.workload else stage.tally
            for threshold in thresholds(slo, tally, stage.seconds or 1):
                # A least throughput is missed by every light load, so it is held against the capacity alone.
                if threshold.is_missed and not (threshold.is_floor and self.state.profile.mode == "capacity"):
                    yield threshold.symptom("hint").title

    def _other_misses(self, stage: StageUse) -> Iterator[str]:
        tally, slos = stage.tally, self.slos
        lost = {
            "failed": tally.failed * all(each.max_error_rate is None for each in slos),
            "were refused as overloaded": tally.shed * all(each.max_shed_rate is None for each in slos),
            "were faulty": self._faulty * self._has_more_faults(stage),
        }
        for words, count in lost.items():
            if count > _MOST_LOST * tally.sent:
                yield f"{count:,} of {tally.sent:,} requests {words}"
        if self.state.outage:
            yield "the server went down"
        if stage.rate and (slope := _growth(sorted(self._waits))) > _BACKLOG_SLOPE:
            yield f"the queue kept growing: first tokens came {slope:.2f} s later for each second"

    def _has_more_faults(self, stage: StageUse) -> bool:
        lighter = [(each, faulty) for each, faulty in self._held if (each.rate or 0) <= (stage.rate or 0)]
        sent, faulty = sum(each.tally.sent for each, _ in lighter), sum(faulty for _, faulty in lighter)
        share = stage.tally.sent / max(1, stage.tally.sent + sent)
        return chance_of_split(self._faulty, faulty, share) < _CHANCE_OF_MORE_FAULTS

    def _symptoms(self) -> Iterator[Symptom]:
        if (found := self.capacity) is None:
            return
        tried = [each for each in self.stages if each.label == plan.SEARCH]
        if not found.rate and tried:
            lightest = min(tried, key=lambda each: each.rate or 0)
            seen = f"at {lightest.rate:.3g} requests a second, {'; '.join(lightest.missed or [])}"
            yield Symptom("slo", "capacity", "No load keeps to the thresholds", "Some load is served in time.", seen)
        best = next((each for each in tried if each.rate == found.rate and not each.missed), None)
        if best:
            for slo in self.slos:
                floors = (each for each in thresholds(slo, best.tally, best.seconds) if each.is_floor)
                yield from (each.symptom("certain") for each in floors if each.is_missed and not slo.workload)
        if found.recovered is False:
            last = self.stages[-1]
            seen = f"at {last.rate:.3g} requests a second, half of what it held before, {'; '.join(last.missed or [])}"
            promise = "After an overload, the server holds a load that it held before."
            yield Symptom("slowdown", "no recovery", "The server does not recover from overload", promise, seen)

    def coverage(self) -> Iterator[Coverage]:
        if found := self.capacity:
            yield covered(FOUND, sum(each.label == plan.SEARCH for each in self.stages))
            yield covered(RECOVERS, int(found.recovered is not None))

    def doubts(self) -> Iterator[str]:
        found, finished = self.capacity, self.state.finished
        if found and found.rate and found.interval[1] is None and finished and finished.complete:
            yield f"the server held every load up to {found.rate:.3g} requests a second; give a longer --duration"


def _growth(waits: list[tuple[float, float]]) -> float:
    """The smaller of the two rises between the thirds of a stage. A queue that has settled rises only at first."""
    if len(waits) < _LEAST_WAITS:
        return 0.0
    thirds = (waits[part * len(waits) // 3 : (part + 1) * len(waits) // 3] for part in range(3))
    first, second, third = ([median(column) for column in zip(*each, strict=True)] for each in thirds)
    return float(min((b[1] - a[1]) / max(b[0] - a[0], 1e-6) for a, b in ((first, second), (second, third))))
