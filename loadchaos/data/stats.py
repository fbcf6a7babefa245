"""The few statistics that verdicts rest on."""

from collections.abc import Sequence
from itertools import combinations
from math import erfc, sqrt
from statistics import median

_Z95 = 1.96


def wilson(count: int, out_of: int) -> tuple[float, float]:
    """The 95% interval of a rate."""
    if out_of <= 0:
        return 0.0, 1.0
    rate, z2 = min(count / out_of, 1.0), _Z95**2 / out_of
    centre, half = rate + z2 / 2, sqrt(z2 * rate * (1 - rate) + z2**2 / 4)
    return max(0.0, (centre - half) / (1 + z2)), min(1.0, (centre + half) / (1 + z2))


def slope(points: Sequence[tuple[float, float]]) -> float:
    """Theil-Sen: the median of all pairwise slopes, which a few outliers do not move."""
    slopes = [(y2 - y1) / (x2 - x1) for (x1, y1), (x2, y2) in combinations(points, 2) if x2 != x1]
    return median(slopes) if slopes else 0.0


def chance_of_rise(values: Sequence[float]) -> float:
    """Mann-Kendall, one-sided: how often values in random order would rise this steadily."""
    n = len(values)
    score = sum((later > earlier) - (later < earlier) for earlier, later in combinations(values, 2))
    return erfc((score - 1) / sqrt(n * (n - 1) * (2 * n + 5) / 18) / sqrt(2)) / 2 if n > 2 else 1.0
