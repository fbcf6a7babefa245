"""A mergeable histogram of durations: sparse buckets, each 1% wider than the last."""

from collections.abc import Iterable
from math import exp, log

Histogram = dict[int, int]

_PER_E = 100
_SMALLEST_S = 1e-6


def record(histogram: Histogram, durations_s: Iterable[float]) -> None:
    for seconds in durations_s:
        bucket = int(log(seconds / _SMALLEST_S) * _PER_E) if seconds > _SMALLEST_S else 0
        histogram[bucket] = histogram.get(bucket, 0) + 1


def merge(into: Histogram, other: Histogram) -> None:
    for bucket, count in other.items():
        into[bucket] = into.get(bucket, 0) + count


def midpoint_s(bucket: int) -> float:
    return _SMALLEST_S * exp((bucket + 0.5) / _PER_E)


def percentile_s(histogram: Histogram, percent: float) -> float | None:
    """The nearest-rank percentile, or None of an empty histogram."""
    rank, seen = sum(histogram.values()) * percent / 100, 0
    for bucket in sorted(histogram):
        seen += histogram[bucket]
        if seen >= rank:
            return midpoint_s(bucket)
    return None


def percentile_ms(histogram: Histogram, percent: float) -> float | None:
    seconds = percentile_s(histogram, percent)
    return None if seconds is None else round(seconds * 1000, 3)
