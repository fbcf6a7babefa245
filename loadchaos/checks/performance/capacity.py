"""The verdict on each stage of a search for capacity, and on the search as a whole.

A stage misses, holds or has no verdict. It holds only if it was long enough to show that the server keeps up, so the
capacity is always a rate that the server was seen to serve. A search with no such stage is inconclusive.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from math import ceil
from statistics import fmean

from loadchaos.checks.load.tester import is_overloaded
from loadchaos.checks.performance.backlog import Backlog
from loadchaos.checks.performance.slo import Threshold
from loadchaos.checks.performance.stages import Stages
from loadchaos.data import events, histogram
from loadchaos.data.coverage import Check, Coverage
from loadchaos.data.events import Event
from loadchaos.data.finding import Symptom
from loadchaos.data.profile import Limits, Slo
from loadchaos.data.record import Capacity, StageUse
from loadchaos.data.stats import chance_of_split
from loadchaos.data.tally import total
from loadchaos.judge.check import ErrorOf, Measurements, Occurrence, Said, Standing, covered
from loadchaos.judge.view import View
from loadchaos.traffic import capacity as plan

FOUND = Check("Some load keeps to the thresholds", "slo", "no stage of the search was long enough for a verdict")
RECOVERS = Check("The server recovers from overload", "slowdown", "no capacity was found to overload it from")

_IDLE_TIMES, _LEAST_THRESHOLD_S = 5, 0.05
"""Without an `slo`, 95% of first tokens must come within this many times the idle server's mean. A threshold below
the least would measure the jitter of the machines."""
_MOST_LOST = 0.01
"""Unless an `slo` allows more, a level holds with at most this share of requests failed, shed or faulty."""
_CHANCE_OF_MORE_FAULTS = 0.05
"""Faults limit the capacity only if they are more frequent than under lighter load, beyond this chance. One that does
not depend on load would otherwise end the search wherever it happened to show."""
_LEAST_SENT = 0.9
"""A stage that sent a smaller share of its planned requests did not try its rate."""
_ROUGH = 1.25
"""A capacity is only rough if the lowest rate that failed is more than this many times as high."""


@dataclass
class _Trial:
    """A stage, with what the record does not keep of it."""

    stage: StageUse
    backlog: Backlog
    faulty: int = 0
    most_open: int = 0
    thresholds: list[Threshold] = field(default_factory=list)

    @property
    def rate(self) -> float:
        return self.stage.rate or 0

    @property
    def missed_limits(self) -> list[str]:
        """A least throughput is missed by every light load, so it is held against the capacity alone."""
        return [threshold.words for threshold in self.thresholds if threshold.is_missed and not threshold.is_floor]


def _was_sent(stage: StageUse) -> bool:
    return stage.tally.sent >= _LEAST_SENT * (stage.rate or 0) * stage.seconds


class CapacitySearch(Stages):
    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._trials: list[_Trial] = []
        self._fell_since: float | None = None
        """If the server went down in the overload or after it, the start of that stage."""

    @property
    def capacity(self) -> Capacity:
        return plan.found(self.stages, fell_under_overload=self._fell_since is not None)

    def measure(self, into: Measurements) -> None:
        into.stages, into.capacity = self.stages, self.capacity

    def take(self, event: Event) -> Iterable[Said]:
        super().take(event)
        match event:
            case events.RoundBegan() if self._open:
                stage = self._open[0]
                self._trials.append(_Trial(stage, Backlog(stage.start, stage.seconds)))
            case events.Finished():
                return [self._occurrence(symptom, event.at) for symptom in self._symptoms(is_complete=event.complete)]
        return ()

    def _occurrence(self, symptom: Symptom, at: float) -> Occurrence:
        occurrence = Occurrence(symptom, at, traffic=[])
        if is_overloaded(self.view.tester):
            occurrence.excuse = "tester-overloaded"
        if symptom.code == "slowdown" and self._fell_since is not None:
            # A crash or a hang is a finding already, and says all that there is to say.
            occurrence.explained_by = ErrorOf(("crash", "hang"), since=self._fell_since)
        return occurrence

    def _count(self, event: events.Ended) -> None:
        super()._count(event)
        trial, row = self._trials[-1], event.row
        trial.backlog.count(row)
        if row.outcome == "completed" and any(symptom.confidence == "certain" for symptom in event.symptoms):
            trial.faulty += 1
        trial.most_open = max(trial.most_open, self.view.traffic.in_flight + 1)

    def _verdict(self, stage: StageUse) -> list[str] | None:
        trial, outage = self._trials[-1], self.view.round.went_down
        if stage.label == plan.IDLE:
            self._set_default_threshold(stage)
        trial.thresholds = list(self._thresholds(stage))
        if outage and stage.label in (plan.OVERLOAD, plan.RECOVERY):
            self._fell_since = stage.start
        if self.view.windows.resumed_at > stage.start and not outage:
            return None  # The tester's own pause is in the stage's figures.
        missed = [*trial.missed_limits, *self._losses(trial)]
        if outage:
            missed.append("the server went down")
        if stage.label == plan.IDLE:
            return missed
        if self._was_held_back(trial):
            missed.append(f"{trial.most_open:,} requests were open, and load.max_in_flight held the others back")
        if not self._shows_queue(stage):
            return missed or None
        if self._queue_grew(trial):
            first, _, last = trial.backlog.open
            missed.append(f"the queue kept growing, from {first:,.0f} to {last:,.0f} open requests")
        return missed

    def _set_default_threshold(self, idle: StageUse) -> None:
        waits = idle.tally.ttft
        if self.slos or not waits:
            return
        mean_s = fmean(map(histogram.midpoint_s, waits), weights=waits.values())
        # A few long prompts may put the idle server's own percentile far above its mean.
        own_s = histogram.percentile_s(waits, 95) or 0
        self.slos = [Slo(ttft=Limits(p95=max(_IDLE_TIMES * mean_s, 2 * own_s, _LEAST_THRESHOLD_S)))]
        for earlier in self._trials[:-1]:
            earlier.thresholds = list(self._thresholds(earlier.stage))
            earlier.stage.missed = [*earlier.missed_limits, *(earlier.stage.missed or [])] or None

    def _shows_queue(self, stage: StageUse) -> bool:
        """Whether a queue would have shown, had the server fallen behind. A closed loop waits for the server."""
        if not stage.rate or not _was_sent(stage):
            return False
        return stage.seconds >= plan.least_seconds(self.stages, stage.rate, self.view.profile.load, stage.label)

    def _was_held_back(self, trial: _Trial) -> bool:
        # The limit is shared out among the workers, and rounded down for each.
        return not _was_sent(trial.stage) and trial.most_open >= _LEAST_SENT * self.view.profile.load.max_in_flight

    def _queue_grew(self, trial: _Trial) -> bool:
        """A rise is chance if it stays below the queue that the server kept steady at a higher rate."""
        steady = [held.backlog.open[-1] for held in self._held() if held.rate > trial.rate]
        return trial.backlog.keeps_growing and trial.backlog.open[-1] > max(steady, default=0)

    def _held(self) -> list[_Trial]:
        return [trial for trial in self._trials if trial.stage.missed == []]

    def _losses(self, trial: _Trial) -> Iterator[str]:
        """The requests that were not served, where no `slo` has a threshold of its own for them."""
        stage, failed, shed = trial.stage, 0, 0
        for workload, tally in stage.by_workload.items():
            slos = [slo for slo in self.slos if slo.workload in ("", workload)]
            if all(slo.max_error_rate is None for slo in slos):
                failed += tally.failed
            if all(slo.max_shed_rate is None for slo in slos):
                shed += tally.shed
        faulty = trial.faulty if self._has_more_faults(trial) else 0
        for words, count in ("failed", failed), ("were refused as overloaded", shed), ("were faulty", faulty):
            if count > _MOST_LOST * stage.tally.sent:
                yield f"{count:,} of {stage.tally.sent:,} requests {words}"

    def _has_more_faults(self, trial: _Trial) -> bool:
        lighter = [held for held in self._held() if held.rate <= trial.rate]
        sent, sent_lighter = trial.stage.tally.sent, total(held.stage.tally for held in lighter).sent
        share = sent / max(1, sent + sent_lighter)
        return chance_of_split(trial.faulty, sum(held.faulty for held in lighter), share) < _CHANCE_OF_MORE_FAULTS

    def _decided(self, label: str) -> list[_Trial]:
        return [trial for trial in self._trials if trial.stage.label == label and trial.stage.missed is not None]

    def _thresholds_at_capacity(self) -> list[Threshold]:
        rate = self.capacity.rate
        return next((trial.thresholds for trial in self._held() if trial.rate and trial.rate == rate), [])

    def _no_load_holds(self) -> bool:
        """Whether the profile's thresholds were missed even by requests that did not overlap."""
        if self.capacity.rate or not self._decided(plan.SEARCH) or not self.view.profile.slo:
            return False
        missed_alone = any(trial.missed_limits for trial in self._decided(plan.IDLE))
        return missed_alone or plan.next_rate(self.stages) is None

    def _is_out_of_reach(self, floor: Threshold) -> bool:
        """Whether the search has ruled out the rates at which a least throughput would be met."""
        low, high = self.capacity.interval
        return high is not None and (high <= plan.CLOSE * low or (floor.value or 0) * high / low < floor.limit)

    def _symptoms(self, *, is_complete: bool) -> Iterator[Symptom]:
        if is_complete and self._no_load_holds():
            lightest = min(self._decided(plan.SEARCH), key=lambda trial: trial.rate)
            seen = f"at {lightest.rate:.3g} requests a second, {'; '.join(lightest.stage.missed or [])}"
            yield Symptom("slo", "capacity", "No load keeps to the thresholds", "Some load is served in time.", seen)
        for threshold in self._thresholds_at_capacity() if is_complete else ():
            if threshold.is_missed and self._is_out_of_reach(threshold):
                yield threshold.symptom()
        if self.capacity.recovered is False:
            promise = "After an overload, the server holds a load that it held before."
            title = "The server does not recover from overload"
            yield Symptom("slowdown", "no recovery", title, promise, self._why_no_recovery())

    def _why_no_recovery(self) -> str:
        if self._fell_since is not None:
            return "it stopped serving"
        last = self._decided(plan.RECOVERY)[-1]
        held = f"though it had held {self.capacity.rate:.3g}"
        return f"at {last.rate:.3g} requests a second, {held}: {'; '.join(last.stage.missed or [])}"

    def coverage(self) -> Iterator[Coverage]:
        found = self.capacity
        yield covered(FOUND, len(self._decided(plan.SEARCH)))
        why_not = "no stage after the overload had a verdict at about half of the capacity" if found.rate else ""
        yield covered(RECOVERS, int(found.recovered is not None), why_not)

    def doubts(self, standing: Standing) -> Iterator[str]:
        finished, (low, high) = self.view.finished, self.capacity.interval
        if not (finished and finished.complete) or self._no_load_holds():
            return
        if not low and high is None:
            yield f"no capacity was found: no stage was long enough to show a growing queue; {self._advice()}"
        elif not low:
            yield f"no capacity was found: at {high:.3g} requests a second, {self.capacity.limit}; {self._advice()}"
        elif high is None:
            yield f"the server held every load up to {low:.3g} requests a second; {self._advice()}"
        for threshold in self._thresholds_at_capacity() if self.view.profile.slo else ():
            if threshold.value is None:
                yield f"the threshold on {threshold.name} could not be checked: no request measured it"
            elif threshold.is_missed and not self._is_out_of_reach(threshold):
                yield f"{threshold.words}, but the search did not rule out a higher rate; {self._advice()}"

    def caveats(self) -> Iterator[str]:
        low, high = self.capacity.interval
        if low and high and high > _ROUGH * low:
            between = f"between {low:.3g} and {high:.3g} requests a second"
            yield f"The capacity lies {between}. To narrow that, {self._advice()}."

    def _advice(self) -> str:
        load, rate = self.view.profile.load, plan.next_rate(self.stages)
        if load.requests and total(stage.tally for stage in self.stages).sent >= load.requests:
            return f"the search ran out of its {load.requests:,} requests; give a --duration instead"
        if rate is None:
            return "set an slo that says what is acceptable"
        seconds = plan.STAGES * plan.least_seconds(self.stages, rate, load)
        if seconds > (load.duration or 0):
            return f"give a --duration of {ceil(seconds)}s or more"
        return "give a longer --duration"
