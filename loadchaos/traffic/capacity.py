"""The search for the highest rate of arrivals that a server holds."""

from collections import Counter
from math import sqrt

from loadchaos.data import histogram
from loadchaos.data.profile import Load
from loadchaos.data.record import Capacity, StageUse
from loadchaos.data.tally import total

IDLE, SATURATED, SEARCH, OVERLOAD, RECOVERY = "idle", "saturated", "search", "overload", "recovery"
STAGES = 13
"""A stage usually takes this part of the duration. Two go to the start, and about two and a half to the end."""
CLOSE = 1.04
"""The search is over when the rate that failed is at most this many times the one that held."""
_FIRST_SHARE = 0.85
"""It starts at this share of what the saturated server got through."""
_SMALL_STEP, _SMALL_STEPS, _STEP = 1.3, 2, 2.0
"""The capacity is usually near that rate, so the first steps from it are small."""
_SLOWER = 1.5
"""A server has room to spare until its replies take this many times as long as they do alone."""
_LEAST_ARRIVALS, _LEAST_BURSTS = 40, 9
"""With fewer in a stage, a queue that gains a tenth of them is lost in the noise."""
_LEAST_ARRIVALS_TO_RECOVER = 20
"""A recovery is tried at half of the capacity, where a healthy server has no queue and so little noise."""
_REPLIES_IN_A_STAGE = 5
"""A stage must last this many times as long as a slow reply. In a shorter one, the server is still filling up."""
_WELL_BELOW = 0.6
"""A server owes a recovery only at a rate of at most this share of its capacity."""


def least_seconds(stages: list[StageUse], rate: float, load: Load, label: str = SEARCH) -> float:
    """How long a stage must last to show whether the server keeps up with this rate."""
    arrivals = _LEAST_ARRIVALS_TO_RECOVER if label == RECOVERY else _LEAST_ARRIVALS
    if load.arrivals == "bursts":
        arrivals = max(arrivals, _LEAST_BURSTS * load.burst)
    idle = total(stage.tally for stage in stages if stage.label == IDLE)
    reply_s = histogram.percentile_s(idle.e2e, 95) or 0
    return max(arrivals / rate, _REPLIES_IN_A_STAGE * reply_s)


def _decided(stages: list[StageUse], label: str) -> list[StageUse]:
    return [stage for stage in stages if stage.label == label and stage.missed is not None]


def _bracket(stages: list[StageUse]) -> tuple[float, float | None]:
    """The highest rate that held below the lowest that never did. One miss of two is put down to a hiccup."""
    tried = _decided(stages, SEARCH)
    held = {stage.rate or 0 for stage in tried if not stage.missed}
    high = min({stage.rate or 0 for stage in tried} - held, default=None)
    return max((rate for rate in held if high is None or rate < high), default=0.0), high


def is_bracketed(stages: list[StageUse]) -> bool:
    """Whether the search has one rate that held and one that did not."""
    low, high = _bracket(stages)
    return bool(low and high)


def _throughput(stages: list[StageUse], *labels: str) -> float:
    """The most requests a second that one of these closed loops got through. Its last replies came after its end."""
    rates = [0.0]
    for stage in stages:
        if stage.label in labels:
            tally = stage.tally
            drain_s = histogram.percentile_s(tally.e2e, 50) or 0
            rates.append(max(1, tally.completed + tally.cancelled) / (stage.seconds + drain_s))
    return max(rates)


def is_saturated(stages: list[StageUse]) -> bool:
    """Whether the last closed loop had enough clients to slow the replies down, or to lose some."""
    busy = [stage.tally for stage in stages if stage.label == SATURATED][-1]
    idle = total(stage.tally for stage in stages if stage.label == IDLE)
    busy_s, idle_s = histogram.percentile_s(busy.e2e, 50), histogram.percentile_s(idle.e2e, 50)
    if busy.shed or busy.failed or not busy_s or not idle_s:
        return True
    return busy_s > _SLOWER * idle_s


def next_rate(stages: list[StageUse]) -> float | None:
    """None when the search is over."""
    tries = Counter(stage.rate for stage in _decided(stages, SEARCH))
    low, high = _bracket(stages)
    step = _SMALL_STEP if len(tries) <= _SMALL_STEPS else _STEP
    if high is None and not low:
        return _rounded(_FIRST_SHARE * _throughput(stages, SATURATED, IDLE)) or None
    if high is None:
        return _rounded(low * step)
    if not low:
        # Below a quarter of what one client gets through, requests no longer overlap.
        return _rounded(high / step) if high > _throughput(stages, IDLE) / 4 else None
    if high > CLOSE * low:
        return _rounded(sqrt(low * high))
    return high if tries[high] < 2 else None


def _rounded(rate: float) -> float:
    return float(f"{rate:.4g}")


def found(stages: list[StageUse], *, fell_under_overload: bool = False) -> Capacity:
    low, high = _bracket(stages)
    failed = [stage for stage in _decided(stages, SEARCH) if stage.rate == high and stage.missed]
    if low and not failed:
        # The search ran out of time while every rate held, so only the overload can show a limit.
        failed = [stage for stage in _decided(stages, OVERLOAD) if stage.missed]
    limit = ""
    if failed:
        high, limit = failed[-1].rate, "; ".join(failed[-1].missed or [])
    # With other thresholds, a stored run's capacity may lie below the rate at which its recovery was tried.
    after = [stage for stage in _decided(stages, RECOVERY) if (stage.rate or 0) <= _WELL_BELOW * low]
    recovered = None
    if fell_under_overload:
        recovered = False
    elif after:
        recovered = not after[-1].missed
    return Capacity(low, (low, high), limit, recovered)
