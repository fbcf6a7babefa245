"""Telling a fault from the noise of batching. Neither has a fixed size, so both are measured on each server."""

from collections.abc import Sequence
from statistics import median
from typing import Literal

from loadchaos.data.stats import at_least

_EXACT = 1e-7
_MARGIN = 3
"""The limit is this many times the largest usual shift under gentle load."""
_USUAL = 4
"""A shift is usual up to this many times the median. Larger ones may be a fault that gentle load already triggers."""
LEAST_LIMIT = 0.02
"""Twice the largest shift that was measured on a healthy engine in float32."""
_LIMIT_WITHOUT_NOISE = 0.5
"""A server that showed no noise may yet show it with other batch shapes. In bfloat16 and Q8_0 that was up to 0.4."""
MOST_LIMIT = 2.0
"""No healthy engine usually changes a likely token's chance sevenfold, so a higher limit would excuse a fault."""
TAIL = ((1, 0.015), (2, 0.003), (4, 0.0006))
"""Noise has rare large jumps. Of healthy witnesses, these shares may pass these multiples of the limit."""
_CHANCE_MARGIN = 1.5
"""The count of shifts just below a size is itself a matter of chance, so it is raised by this factor."""
_CAPPED_TAIL = 10
"""Where the noise is so large that the limit is capped, this many times as many may pass it."""
_CHANCE = 1e-4
"""The accepted chance that one look at healthy witnesses finds too many deviations. A run takes many looks."""
LARGE = MOST_LIMIT / _MARGIN
"""One usual shift of this size caps the limit. On a GPU, none of 18,013 healthy replies in bfloat16 reached it."""
NEAR_TIES = tuple((words, 1 - 0.97**words) for words in (2, 8, 32))
"""Noise may flip a near tie at three words in a hundred. So these shares of replies may part within so many words."""

Spread = Literal["sure", "unsure", "reasoning"]
"""What sets how far noise moves a reply's logprobs: it has only sure tokens, it has others, or it reasons at length."""


class Floor:
    """The shifts under gentle load, and the limit that follows from them for each spread.

    A capable model is sure of a fact and unsure of a story, so their shifts differ a thousandfold. Under one limit,
    every story would count as a deviation.
    """

    def __init__(self) -> None:
        self._shifts: dict[Spread, list[float]] = {"sure": [], "unsure": [], "reasoning": []}
        self.limits = dict.fromkeys(self._shifts, limit_for([]))

    @property
    def has_short_replies(self) -> bool:
        return bool(self._shifts["sure"] or self._shifts["unsure"])

    @property
    def usual_shifts(self) -> list[float]:
        """Those of the short replies, if there are any."""
        return [*self._shifts["sure"], *self._shifts["unsure"]] or self._shifts["reasoning"]

    def add(self, spread: Spread, shift: float) -> None:
        self._shifts[spread].append(shift)
        least = limit_for(self.usual_shifts)
        self.limits["sure"] = least
        for wider in ("unsure", "reasoning"):
            self.limits[wider] = max(least, limit_for(self._shifts[wider]))

    @property
    def limit(self) -> float:
        """The highest limit among the spreads that were met."""
        return max((self.limits[spread] for spread, shifts in self._shifts.items() if shifts), default=limit_for([]))


def limit_for(gentle: Sequence[float]) -> float:
    """The largest shift that batching explains on a server that showed these shifts under gentle load."""
    noisy = [shift for shift in gentle if shift > _EXACT]
    if len(noisy) < max(2, len(gentle) / 4):
        return _LIMIT_WITHOUT_NOISE
    usual = max(shift for shift in noisy if shift <= _USUAL * median(noisy))
    return min(MOST_LIMIT, max(LEAST_LIMIT, _MARGIN * usual))


def is_too_many(count: int, out_of: int, share: float, windows: float = 1) -> bool:
    """Whether so many deviations are beyond chance, if healthy witnesses deviate at this share.

    A long run looks at many windows of witnesses. Each later one must be less likely, so that the chances add up to
    little however long the run is.
    """
    if share >= 1 or count <= share * out_of:
        return False
    return at_least(count, out_of, share) * count < _CHANCE / max(1, windows) ** 3


def tolerated_share(ratios: Sequence[float], multiple: float, share: float, *, is_capped: bool) -> float:
    """The share of these shifts, each given as a multiple of its limit, that noise may put past this multiple.

    However heavy its tail, noise thins out: it has no more shifts past a size than between half that size and it.
    A fault stands apart from the noise.
    """
    just_below = sum(multiple / 2 < ratio <= multiple for ratio in ratios)
    return max(share * (_CAPPED_TAIL if is_capped else 1), _CHANCE_MARGIN * just_below / len(ratios))
