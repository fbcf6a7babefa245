"""Telling a fault from the noise of batching. Neither has a fixed size, so noise is measured on each server.

A fault must not be able to teach the limit that it is then held to. So the limit is learned from the idle server, and
whatever else is let in is bounded by what a healthy number format explains.
"""

from collections import deque
from collections.abc import Sequence
from statistics import median, median_high

from loadchaos.data.verification import Comparison

_EXACT = 1e-7
_MARGIN = 3
"""The limit is this many times the largest usual shift."""
_USUAL = 4
"""A shift is usual up to this many times a typical one. Larger ones are the tail, which has a model of its own."""
_NOISY_PROMPTS = 0.2
"""A model is sure of most witnesses' facts, which noise then hardly moves. So the few others must set the limit."""
LEAST_LIMIT = 0.02
"""Twice the largest shift that was measured on a healthy engine in float32."""
COARSE_LIMIT = 0.5
"""The least limit of a server that is not shown to be fine-grained. In bfloat16 and Q8_0, batches moved 0.4."""
_MOST_FROM_BATCHES = 0.6
"""A fault may reach a batch, so batches raise the limit no further than bfloat16 went in 18,013 healthy replies."""
MOST_LIMIT = 2.0
"""No healthy engine usually changes a likely token's chance sevenfold, so a higher limit would excuse a fault."""
_MOST_MEAN_SHIFT, _MOST_SHIFT = 0.25, 5.0
"""Noise is small at most positions, and an FP8 cache moved one by 2.4. A difference beyond either teaches nothing."""
STEPS = 2
"""Two logits may each be rounded the other way."""
_NEARLY_ALL = 0.7
_KEPT = 200


class Floor:
    """The noise that a server has shown, and the limit that follows from it."""

    def __init__(self) -> None:
        self._idle: deque[float] = deque(maxlen=_KEPT)
        self._batched: deque[float] = deque(maxlen=_KEPT)
        self._steps: deque[float] = deque(maxlen=_KEPT)
        self._step = 0.0
        self.limit = limit_for([])

    def learn(self, comparison: Comparison, *, is_batched: bool = False) -> None:
        """From two computations with no other load, or from one of them and one in a small batch."""
        if comparison.largest_shift is not None:
            self._steps.append(comparison.step)
            self._step = median_high(self._steps)
        is_sound = all(deviation.sizes for deviation in comparison.deviations)
        if comparison.largest_shift is not None and is_sound and self.may_be_noise(comparison):
            shifts = self._batched if is_batched else self._idle
            shifts.append(comparison.largest_shift)
        limits = [limit_for(self._idle)] if _shows_noise(self._idle) else []
        if _shows_noise(self._batched):
            limits.append(min(_MOST_FROM_BATCHES, limit_for(self._batched, _NOISY_PROMPTS)))
        if not self._is_fine_grained:
            limits.append(COARSE_LIMIT)
        self.limit = max(*limits, STEPS * self._step)

    @property
    def _is_fine_grained(self) -> bool:
        """A fine number format moves nearly every reply a little. A coarse one moves few, and some of those far."""
        return not self._step and any(_shows_noise(shifts, _NEARLY_ALL) for shifts in (self._idle, self._batched))

    def may_be_noise(self, comparison: Comparison) -> bool:
        """Whether some healthy number format could explain this much."""
        step = max(self._step, comparison.step)
        is_mostly_small = comparison.mean_shift <= max(_MOST_MEAN_SHIFT, step)
        return is_mostly_small and (comparison.largest_shift or 0) <= max(_MOST_SHIFT, STEPS * step)


def _shows_noise(shifts: Sequence[float], share: float = 0.25) -> bool:
    return sum(shift > _EXACT for shift in shifts) >= max(2, share * len(shifts))


def limit_for(shifts: Sequence[float], noisier_share: float = 0.5) -> float:
    """The largest shift that batching explains on a server whose healthy replies showed these shifts.

    The typical one is that above which this share of them lie.
    """
    if not _shows_noise(shifts):
        return COARSE_LIMIT
    noisy = sorted((shift for shift in shifts if shift > _EXACT), reverse=True)
    typical = median(noisy[: max(1, round(2 * noisier_share * len(noisy)))])
    usual = max(shift for shift in noisy if shift <= _USUAL * typical)
    return min(MOST_LIMIT, max(LEAST_LIMIT, _MARGIN * usual))
