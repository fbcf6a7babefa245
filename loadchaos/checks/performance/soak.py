"""Which stretches of a run are steady enough to show a trend, and what may excuse one."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from loadchaos.checks.load.tester import BUSY_CORE
from loadchaos.checks.performance import trend
from loadchaos.checks.performance.memory import Memory
from loadchaos.data import events
from loadchaos.data.coverage import Check, Coverage
from loadchaos.data.events import Event
from loadchaos.data.exchange import Outcome
from loadchaos.data.excuses import Excuse
from loadchaos.data.questions import IsItALeak, Question
from loadchaos.judge.check import (
    Excused,
    Occurrence,
    Said,
    ServerCheck,
    Standing,
    covered,
)
from loadchaos.judge.view import View
from loadchaos.traffic import repeats

_LEAST_SLICES, _LEAST_REQUESTS = 20, 100
"""One round of load is judged by itself only with this many slices and completed requests."""
_MOST_LOST = 0.1
"""A round that lost more than this share of its requests did not put the usual load on the server."""
_OTHERS = "other clients use the server"
_AT_ITS_LIMIT = "the tester was at its limit"
_PAUSED = "the tester was paused"
_CROWDED = "its machine grew crowded"
_LONGER_PROMPTS = "the prompts grew longer"
_MORE_SHED = "it refused ever more requests as overloaded, as a rate limit does"
_BEGAN_LATE = "it began late, and may yet level off; a longer run would tell"
_IN_ONE_HALF = "in only one half of the run"
_RULES: dict[str, Excuse] = {
    _OTHERS: "other-clients",
    _AT_ITS_LIMIT: "tester-overloaded",
    _PAUSED: "tester-paused",
    _CROWDED: "tester-overloaded",
    _LONGER_PROMPTS: "load-changed",
    _MORE_SHED: "load-changed",
    _BEGAN_LATE: "not-lasting",
    _IN_ONE_HALF: "not-lasting",
}
"""Each reason why a trend is only a warning, with the rule under which blame counts it."""
_QUEUE_GREW = "the queue kept growing, so the load was not steady; lower the rate"
_NO_GAUGE = "the server's metrics do not give it; use target.launch"
_NO_TOKENS = "the load's replies held no tokens to count"
_TOO_SHORT = (
    f"it needs an even load of {_LEAST_SLICES} s and {_LEAST_REQUESTS} requests, "
    f"or {trend.MIN_POINTS} reference rounds of the nightly profile between restarts"
)
_CHECKS = {
    "throughput": Check("Speed holds under a steady load", "slowdown", _TOO_SHORT),
    "memory": Check("Memory does not keep growing", "leak", _TOO_SHORT),
    "descriptors": Check("Open file descriptors do not keep growing", "leak", _TOO_SHORT),
}
_MISSED_IF_BLIND = {"throughput": "a slowdown", "memory": "a memory leak", "descriptors": "a leak of file descriptors"}


class Soak(ServerCheck):
    reads = (events.RoundBegan, events.Measured, events.RoundEnded, events.Serving, events.Finished)

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._round: list[trend.Reading] = []
        self._references: list[trend.Reading] = []
        self._requests = self._most_references = self._spoilt_references = 0
        self._memory = Memory()
        self._judged: Counter[str] = Counter()
        self._series = 0
        """How many stretches were long and steady enough to be judged."""
        self._queue_grew = False
        self._doubts: list[str] = []

    @property
    def _is_night(self) -> bool:
        return self.view.profile.mode == "nightly"

    def questions(self, now: float) -> Iterator[Question]:
        """Repeated requests are to explain a growth of memory. Other clients would spoil that trial."""
        if self.view.round.load_ended and not self.view.baseline.shared:
            rise = self._memory_rise(self._references) or next(reversed(self._memory.rises), None)
            if rise:
                yield IsItALeak(rise.per_request)

    def take(self, event: Event) -> Iterator[Said]:
        match event:
            case events.RoundBegan():
                self._round = []
            case events.Measured():
                self._requests += sum(tally.sent for tally in event.time_slice.tallies.values())
                if event.steady and not self.view.windows.disturbing(event.time_slice.start, event.time_slice.end):
                    self._round.append(trend.reading(event.time_slice, self._requests, self.view.crowding))
            case events.RoundEnded():
                yield from self._end_round(event)
            case events.Serving():
                # A new process starts afresh, so its memory and speed do not continue the old one's.
                yield from self._judge(self._references)
                self._references, self._memory.readings = [], []
            case events.Finished():
                yield from self._judge(self._references)
                self._references = []
                for symptom, at in self._memory.symptoms():
                    yield Occurrence(symptom, at, traffic=[])

    def _end_round(self, event: events.RoundEnded) -> Iterator[Said]:
        view, profile = self.view, self.view.profile
        if view.round.began.label == repeats.LABEL and view.round.began.kind == "recheck":
            # A request that was turned away had no chance to leak.
            if event.gauges and event.gauges.memory and self._was_served("failed", "shed"):
                self._memory.readings.append((self._requests, event.gauges.memory))
        elif view.round.began.kind == "reference":
            self._add_reference(event)
        elif profile.mode == "load":
            varies = any(workload.sweep or workload.file for workload in profile.workloads)
            uneven = profile.load.stages or profile.scripts or varies
            is_long = view.round.outcomes["completed"] >= _LEAST_REQUESTS and len(self._round) >= _LEAST_SLICES
            if is_long and not uneven:
                yield from self._judge(self._round)

    def _was_served(self, *losses: Outcome) -> bool:
        outcomes = self.view.round.outcomes
        return sum(outcomes[name] for name in losses) <= _MOST_LOST * outcomes.total()

    def _add_reference(self, event: events.RoundEnded) -> None:
        if not self._round or not self._was_served("failed"):
            self._spoilt_references += 1
            return
        reading = trend.pooled(self._round)
        if event.gauges and event.gauges.kv is not None and self.view.gauges_show("kv-empties"):
            reading.values["kv"] = event.gauges.kv
        self._references.append(reading)
        self._most_references = max(self._most_references, len(self._references))

    def _judge(self, series: list[trend.Reading]) -> Iterator[Said]:
        if len(series) < trend.MIN_POINTS:
            return
        if trend.queue_grew(series):
            self._queue_grew = True
            return
        self._series += 1
        self._judged.update(name for name in _CHECKS if trend.is_measured(series, name))
        yield from self._judge_speed(series)
        yield from self._judge_resources(series)
        memory = self._memory_rise(series)
        if memory:
            self._memory.rises.append(memory)
        elif _has_levelled_off(trend.rise(series, "memory")):
            yield Excused("not-lasting")

    def _memory_rise(self, series: list[trend.Reading]) -> trend.Rise | None:
        """A night follows up a small rise too, since a short night gives a leak little time."""
        rise = trend.rise(series, "memory")
        return rise if rise and rise.goes_on and (rise.is_large or self._is_night) else None

    def _judge_resources(self, series: list[trend.Reading]) -> Iterator[Said]:
        for name in "descriptors", "kv":
            rise = trend.rise(series, name)
            if rise and rise.is_large and rise.goes_on:
                growth = Occurrence(rise.symptom(), rise.until, traffic=[])
                if self.view.baseline.shared or trend.others_grew(series):
                    _excuse(growth, _OTHERS)
                elif not rise.began_early:
                    _excuse(growth, _BEGAN_LATE)
                yield growth
            elif _has_levelled_off(rise):
                yield Excused("not-lasting")

    def _judge_speed(self, series: list[trend.Reading]) -> Iterator[Said]:
        """At most one finding, as the three speeds share their causes."""
        measured = (trend.rise(series, name) for name in trend.SPEEDS)
        rises = [rise for rise in measured if rise and rise.is_large]
        if not rises:
            return
        lasting = [rise for rise in rises if rise.began_early and rise.goes_on]
        slowdown = Occurrence((lasting or rises)[0].symptom(), series[-1].at, traffic=[])
        blur, cause = self._blur(series), self._other_cause(series)
        if blur or cause:
            _excuse(slowdown, blur or cause)
        elif not lasting:
            _excuse(slowdown, _IN_ONE_HALF)
        # A night is run for its trends. Any other run is in doubt only if nothing that it saw explains the slowdown.
        if lasting and (blur or cause) and (self._is_night or not cause):
            self._doubts.append(f"the server slowed down, but {blur or cause}; run it again without that")
        yield slowdown

    def _blur(self, series: list[trend.Reading]) -> str:
        """What kept the run from measuring the server's speed."""
        view = self.view
        if view.tester.cpu > BUSY_CORE:
            return _AT_ITS_LIMIT
        if view.windows.resumed_at > series[0].at and view.windows.paused_s > series[-1].seconds:
            return _PAUSED
        if trend.grew_crowded(series):
            return _CROWDED
        return ""

    def _other_cause(self, series: list[trend.Reading]) -> str:
        """What slows a healthy server down."""
        if self.view.baseline.shared or trend.others_grew(series):
            return _OTHERS
        if trend.prompts_grew(series):
            return _LONGER_PROMPTS
        if trend.shedding_grew(series):
            return _MORE_SHED
        return ""

    def _why_unjudged(self, name: str) -> str:
        if self._series:
            return _NO_TOKENS if name == "throughput" else _NO_GAUGE
        return _QUEUE_GREW if self._queue_grew else ""

    def coverage(self) -> Iterator[Coverage]:
        for name, check in _CHECKS.items():
            yield covered(check, self._judged[name], self._why_unjudged(name))

    def doubts(self, standing: Standing) -> Iterator[str]:
        yield from dict.fromkeys(self._doubts)
        finished = self.view.finished
        if not (finished and finished.complete):
            return
        yield from self._memory.doubts()
        if self._is_night and not (self._judged["throughput"] or self._judged["memory"]):
            yield f"the night showed no trend of speed or memory: {self._why_unjudged('throughput') or self._too_few()}"

    def _too_few(self) -> str:
        words = f"it takes {trend.MIN_POINTS} reference rounds between restarts, and had {self._most_references}"
        if self._spoilt_references:
            return f"{words}; in {self._spoilt_references} more, the requests failed"
        return f"{words}; give a longer --duration"

    def caveats(self) -> Iterator[str]:
        if self._is_night and (self._judged["throughput"] or self._judged["memory"]):
            for name, missed in _MISSED_IF_BLIND.items():
                if not self._judged[name]:
                    yield f"This night could not have found {missed}: {self._why_unjudged(name)}."


def _has_levelled_off(rise: trend.Rise | None) -> bool:
    return rise is not None and rise.is_large and not rise.goes_on


def _excuse(occurrence: Occurrence, why: str) -> None:
    occurrence.symptom = replace(occurrence.symptom, seen=f"{occurrence.symptom.seen}; but {why}")
    occurrence.excuse = _RULES[why]
