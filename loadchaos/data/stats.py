"""The few statistics that verdicts rest on."""

from collections.abc import Sequence
from math import comb, erfc, sqrt
from statistics import median
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_Z95 = 1.96


def wilson(count: int, out_of: int, errors: float = _Z95) -> tuple[float, float]:
    """The interval of a rate, so many standard errors wide on each side. The default gives 95%."""
    if out_of <= 0:
        return 0.0, 1.0
    rate, z2 = min(count / out_of, 1.0), errors**2 / out_of
    centre, half = rate + z2 / 2, sqrt(z2 * rate * (1 - rate) + z2**2 / 4)
    return max(0.0, (centre - half) / (1 + z2)), min(1.0, (centre + half) / (1 + z2))


def at_least(count: int, out_of: int, share: float) -> float:
    """The chance of at least so many hits, when each try hits with this chance. Tiny chances come out exact."""
    return sum(comb(out_of, k) * share**k * (1 - share) ** (out_of - k) for k in range(count, out_of + 1))


def chance_of_split(here: int, there: int, share: float) -> float:
    """How often a fault of two sides alike would fall this much on one, which got this share of the load."""
    total = here + there
    scale = max(1, total / 500)  # Beyond this the answer is clear, and the sum would overflow.
    return at_least(round(here / scale), round(total / scale), share)


def _pairwise(values: Sequence[float]) -> "NDArray[np.float64]":
    """Each later value less each earlier one."""
    import numpy as np  # Only runs that are long enough for a trend pay for the import.

    earlier, later = np.triu_indices(len(values), 1)
    array = np.asarray(values, dtype=np.float64)
    return array[later] - array[earlier]


def slope(points: Sequence[tuple[float, float]]) -> float:
    """Theil-Sen: the median of all pairwise slopes, which a few outliers do not move."""
    runs, rises = _pairwise([x for x, _ in points]), _pairwise([y for _, y in points])
    slopes = rises[runs != 0] / runs[runs != 0]
    return float(median(slopes)) if slopes.size else 0.0


def chance_of_rise(values: Sequence[float]) -> float:
    """Mann-Kendall, one-sided: how often values in random order would rise this steadily."""
    n, changes = len(values), _pairwise(values)
    score = int((changes > 0).sum() - (changes < 0).sum())
    return erfc((score - 1) / sqrt(n * (n - 1) * (2 * n + 5) / 18) / sqrt(2)) / 2 if n > 2 else 1.0
