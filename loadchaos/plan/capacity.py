"""The search for the highest rate of arrivals that a server holds."""

from collections import Counter
from math import sqrt

from loadchaos.data.record import Capacity, StageUse

IDLE, SATURATED, SEARCH, OVERLOAD, RECOVERY = "idle", "saturated", "search", "overload", "recovery"
_CLOSE = 1.04
"""The search is over when the rate that failed is at most this many times the one that held."""
_FIRST_SHARE, _FIRST_STEP, _STEP = 0.85, 1.3, 2.0
"""It starts at this share of what a closed loop got through. The first step from there is smaller than the others."""


def _bracket(stages: list[StageUse]) -> tuple[float, float | None]:
    """The highest rate that held below the lowest that never did. One miss of two is put down to a hiccup."""
    tried = [each for each in stages if each.label == SEARCH and each.rate and each.missed is not None]
    held = {each.rate or 0 for each in tried if not each.missed}
    high = min({each.rate or 0 for each in tried} - held, default=None)
    return max((rate for rate in held if high is None or rate < high), default=0.0), high


def next_rate(stages: list[StageUse]) -> float | None:
    """None when the search is over."""
    tries = Counter(each.rate for each in stages if each.label == SEARCH)
    (low, high), step = _bracket(stages), _FIRST_STEP if len(tries) == 1 else _STEP
    if high is None and not low:
        busy = next(each for each in reversed(stages) if each.label in (IDLE, SATURATED))
        return _rounded(_FIRST_SHARE * max(1, busy.tally.sent - (busy.concurrency or 0) / 2) / busy.seconds)
    if high is None:
        return _rounded(low * step)
    if not low:
        idle = next(each for each in stages if each.label == IDLE)
        # Below a quarter of what one client gets through, requests no longer overlap.
        return _rounded(high / step) if high > idle.tally.sent / idle.seconds / 4 else None
    if high > _CLOSE * low:
        return _rounded(sqrt(low * high))
    return high if tries[high] < 2 else None


def _rounded(rate: float) -> float:
    return float(f"{rate:.4g}")


def found(stages: list[StageUse]) -> Capacity:
    low, high = _bracket(stages)
    after = [each for each in stages if each.label == RECOVERY and each.missed is not None]
    limit = next(("; ".join(each.missed) for each in reversed(stages) if each.rate == high and each.missed), "")
    return Capacity(low, (low, high), limit, not after[-1].missed if after else None)
