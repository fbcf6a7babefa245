"""Telling a fault from the noise of batching. Neither has a fixed size, so both are measured on each server."""

from collections.abc import Sequence
from statistics import median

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


def tolerated_share(shifts: Sequence[float], limit: float, multiple: float, share: float) -> float:
    """The share of these shifts that noise may put past a multiple of the limit.

    However heavy its tail, noise thins out: it has no more shifts past a size than between half that size and it.
    A fault stands apart from the noise.
    """
    just_below = sum(multiple * limit / 2 < shift <= multiple * limit for shift in shifts)
    return max(share * (_CAPPED_TAIL if limit >= MOST_LIMIT else 1), _CHANCE_MARGIN * just_below / len(shifts))
