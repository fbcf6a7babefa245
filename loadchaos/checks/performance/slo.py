"""The profile's service level objectives: the thresholds in `slo`, and the features in `require`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from loadchaos.checks.cache.figures import CacheFigures
from loadchaos.checks.load.tester import BUSY_CORE, LAG_WARNS_S, is_overloaded
from loadchaos.checks.performance.mismatches import Mismatches
from loadchaos.data import events, histogram
from loadchaos.data.coverage import Check, Coverage
from loadchaos.data.events import Event
from loadchaos.data.finding import Symptom
from loadchaos.data.profile import Limits, Slo
from loadchaos.data.tally import Tally, total
from loadchaos.judge.check import Occurrence, Said, ServerCheck, Standing, covered
from loadchaos.judge.view import View


@dataclass(frozen=True)
class Threshold:
    name: str
    limit: float
    value: float | None
    """None when no request measured it."""
    form: str
    is_floor: bool = False
    percent: float = 0
    """For a latency: its percentile, and the median of the same requests."""
    median: float | None = None
    is_of_logprobs: bool = False

    @property
    def is_missed(self) -> bool:
        if self.value is None:
            return False
        if self.is_floor:
            return self.value < self.limit
        return self.value > self.limit

    @property
    def why_unmeasured(self) -> str:
        if self.is_of_logprobs:
            return "no reply that has logprobs was scored again as a prompt"
        return "no request measured it"

    @property
    def words(self) -> str:
        return f"{self.name} is {self.form.format(self.value)}, against a threshold of {self.form.format(self.limit)}"

    def symptom(self) -> Symptom:
        promise = f"At {'least' if self.is_floor else 'most'} {self.form.format(self.limit)}."
        return Symptom("slo", self.name, self.words, promise, self.form.format(self.value))


def _scope(slo: Slo) -> str:
    return f" of {slo.workload}" if slo.workload else ""


def thresholds(slo: Slo, tally: Tally, seconds: float) -> Iterator[Threshold]:
    """Each threshold that is set, with the figure that it is held against."""
    scope = _scope(slo)
    for name in ("ttft", "itl", "tpot", "e2e"):
        for percentile in Limits.__struct_fields__:
            limit = getattr(getattr(slo, name), percentile)
            if limit is not None:
                times, percent = getattr(tally, name), float(percentile[1:])
                value, median = histogram.percentile_s(times, percent), histogram.percentile_s(times, 50)
                yield Threshold(f"{name} {percentile}{scope}", limit, value, "{:.4g} s", False, percent, median)
    for name, limit, part, whole, form, is_floor in (
        ("tokens/s", slo.min_tokens_per_s, tally.tokens, seconds, "{:,.1f}", True),
        ("requests/s", slo.min_requests_per_s, tally.completed, seconds, "{:,.2f}", True),
        ("error rate", slo.max_error_rate, tally.failed, tally.sent, "{:.2%}", False),
        ("shed rate", slo.max_shed_rate, tally.shed, tally.sent, "{:.2%}", False),
    ):
        if limit is not None:
            yield Threshold(name + scope, limit, part / whole if whole else None, form, is_floor)


class Slos(ServerCheck):
    reads = (
        events.BaselineEnded,
        events.Learned,
        events.FeatureTried,
        events.Measured,
        events.RoundEnded,
        events.Recomputed,
        events.Finished,
        *CacheFigures.reads,
    )

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._cache = CacheFigures(view)
        self._demands_cache_hits = any(slo.min_cache_hit_rate is not None for slo in view.profile.slo)
        self._mismatches = Mismatches(view)
        self._limits_logprobs = any(slo.max_logprob_diff or slo.max_kl for slo in view.profile.slo)
        self._by_workload: defaultdict[str, Tally] = defaultdict(Tally)
        self._load_seconds = self._held_s = 0.0
        self._final: list[Threshold] | None = None
        """The figures as the load left them. Requests that are then sent again for a trial would change them."""
        self._has_baseline = False
        self._unprobed = list(dict.fromkeys(view.profile.require))
        """The required features of which nothing is known yet. A hunt may probe one long after the baseline."""

    def take(self, event: Event) -> Iterable[Said]:
        if self._demands_cache_hits:
            self._cache.take(event)
        if self._limits_logprobs:
            self._mismatches.take(event)
        match event:
            case events.Sent() | events.Ended():
                pass
            case events.BaselineEnded():
                self._has_baseline = True
                return self._check_features(event.at)
            case events.Learned() | events.FeatureTried(is_in_doubt=False) if self._has_baseline:
                return self._check_features(event.at)
            case events.RoundBegan(kind="recheck") if self._final is None:
                self._final = list(self._thresholds())
            case events.Measured():
                self._held_s += event.held_s
                for name, tally in event.time_slice.tallies.items():
                    self._by_workload[name].add(tally)
            case events.RoundEnded():
                self._load_seconds += event.load_seconds
            case events.Finished() if event.complete:
                return [self._miss(threshold, event.at) for threshold in self._thresholds() if threshold.is_missed]
        return ()

    def _miss(self, threshold: Threshold, at: float) -> Occurrence:
        miss, own_cause = Occurrence(threshold.symptom(), at, traffic=[]), self._own_cause(threshold)
        if own_cause == "pause":
            miss.excuse = "tester-paused"
        elif own_cause:
            miss.excuse = "tester-overloaded"
        return miss

    def _tally(self, workload: str) -> Tally:
        """The figures of one workload, or of all. The losses that a window allowed are left out of them."""
        tally = total(tally for name, tally in self._by_workload.items() if workload in ("", name))
        for (name, outcome), count in self.view.windows.allowed_failures.items():
            if workload not in ("", name):
                continue
            if outcome == "failed":
                tally.failed = max(0, tally.failed - count)
            else:
                tally.shed = max(0, tally.shed - count)
        return tally

    def _own_cause(self, missed: Threshold) -> str:
        """What of the tester's own doing may explain a miss; empty if nothing does."""
        tester, value = self.view.tester, missed.value or 0
        if missed.is_of_logprobs:
            return ""
        if self.view.windows.paused_s:
            return "pause"
        if is_overloaded(tester):
            return "lag"
        if missed.percent:
            lag_s = histogram.percentile_s(tester.loop_lag, missed.percent) or 0
            usual_lag_s = histogram.percentile_s(tester.loop_lag, 50) or 0
            is_usually_met = (missed.median or 0) - usual_lag_s <= missed.limit
            if lag_s > LAG_WARNS_S and is_usually_met and value - lag_s <= missed.limit:
                return "lag"
        elif missed.name.startswith(("tokens/s", "requests/s")):
            held_share = self._held_s / max(1, tester.workers) / max(1, self._load_seconds)
            if tester.cpu > BUSY_CORE or value >= missed.limit * (1 - held_share):
                return "lack of CPU"
        return ""

    def _check_features(self, at: float) -> Iterator[Said]:
        baseline = self.view.baseline
        probed = [name for name in self._unprobed if name in baseline.features or name == baseline.api]
        for name in probed:
            self._unprobed.remove(name)
            if name != baseline.api and not baseline.enforces(name):
                found = baseline.features[name]
                title, seen = f"The required feature {name} is missing", f"{found.support}: {found.why}"
                symptom = Symptom("slo", f"require {name}", title, f"{name} is enforced.", seen)
                yield Occurrence(symptom, at, traffic=[])

    def _thresholds(self) -> Iterator[Threshold]:
        if self._final is not None:
            yield from self._final
            return
        for slo in self.view.profile.slo:
            # A search for capacity is meant to miss these, and holds each of its stages against them instead.
            if self.view.profile.mode != "capacity":
                yield from thresholds(slo, self._tally(slo.workload), self._load_seconds)
            if slo.min_cache_hit_rate is not None:
                name = f"cache hit rate{_scope(slo)}"
                rate = self._cache.load_hit_rate(slo.workload)
                # First-token times can only prove hits, so an estimate below the threshold shows nothing.
                if self._cache.source(slo.workload) == "times" and (rate or 0) < slo.min_cache_hit_rate:
                    rate = None
                yield Threshold(name, slo.min_cache_hit_rate, rate, "{:.1%}", is_floor=True)
            sums = self._mismatches.of(slo.workload)
            for name, limit, summed in (
                ("mean logprob difference", slo.max_logprob_diff, sums.absolute),
                ("KL divergence", slo.max_kl, sums.k3),
            ):
                if limit is not None:
                    mean = summed / sums.tokens if sums.tokens else None
                    yield Threshold(name + _scope(slo), limit, mean, "{:.3g}", is_of_logprobs=True)

    @property
    def _is_complete(self) -> bool:
        return self.view.finished is not None and self.view.finished.complete

    def coverage(self) -> Iterator[Coverage]:
        for name in dict.fromkeys(self.view.profile.require):
            why = "the run did not probe it" if self._has_baseline else "the baseline did not reach its end"
            yield covered(Check(f"The required feature {name} works", "slo", why), int(name not in self._unprobed))
        for name, threshold in {threshold.name: threshold for threshold in self._thresholds()}.items():
            why_not = threshold.why_unmeasured if self._is_complete else "the run did not reach its end"
            is_measured = self._is_complete and threshold.value is not None
            yield covered(Check(f"The threshold on {name} holds", "slo", why_not), int(is_measured))

    def doubts(self, standing: Standing) -> Iterator[str]:
        if self._has_baseline:
            for name in self._unprobed:
                yield f"the required feature {name} was never probed; that takes a run whose `require` names it"
        if not self._is_complete:
            return
        for threshold in self._thresholds():
            if threshold.value is None:
                yield f"the threshold on {threshold.name} could not be checked: {threshold.why_unmeasured}"
            elif threshold.is_missed and self._own_cause(threshold):
                cause = f"loadchaos's own {self._own_cause(threshold)}"
                yield f"the threshold on {threshold.name} was missed, but {cause} may be the cause"
