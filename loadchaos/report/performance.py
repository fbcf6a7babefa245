"""Whether two runs differ in speed or in failure rate by more than their noise."""

from collections.abc import Callable
from dataclasses import dataclass
from math import sqrt
from statistics import variance
from typing import Literal

from msgspec import Struct

from loadchaos.data.record import Record, RoundKind, Window
from loadchaos.data.tally import Tally, total
from loadchaos.report.summary import percentile_ms

Unit = Literal["/s", "ms", "share"]
Judgement = Literal["worse", "better", "within tolerance", "no clear change", "too little data", "not judged"]

_PERIODS = 10
_FEWEST_PERIODS = 3
# Student's t at 95%, by degrees of freedom from 2.
_T = (4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20, 2.18, 2.16, 2.14, 2.13, 2.12, 2.11, 2.10)


class Change(Struct):
    name: str
    unit: Unit
    old: float
    new: float
    interval: tuple[float, float] | None
    """95%, of new minus old."""
    judgement: Judgement


@dataclass(frozen=True)
class Period:
    """Neighbouring requests share a queue, so only stretches of time count as independent samples."""

    tally: Tally
    seconds: float


@dataclass(frozen=True)
class _Metric:
    name: str
    unit: Unit
    value: Callable[[Period], float | None]
    least_share: float
    least: float = 0.0
    """The smallest change that counts is the larger of these two: runs vary more between than within themselves."""
    samples: Callable[[Tally], int] = lambda tally: 1
    fewest_samples: int = 1


def _latency(name: str, field: str, rank: int, least_share: float, least_ms: float) -> _Metric:
    return _Metric(
        f"{name} p{rank}",
        "ms",
        lambda period: percentile_ms(getattr(period.tally, field), rank),
        least_share,
        least_ms,
        samples=lambda tally: sum(getattr(tally, field).values()),
        fewest_samples=100 // (100 - rank),
    )


def _share(name: str, field: str) -> _Metric:
    return _Metric(name, "share", lambda b: getattr(b.tally, field) / b.tally.sent if b.tally.sent else None, 0.1, 0.01)


_METRICS = (
    _Metric("Output tokens/s", "/s", lambda period: period.tally.tokens / period.seconds, 0.1),
    _Metric("Completed requests/s", "/s", lambda period: period.tally.completed / period.seconds, 0.1),
    _latency("First token", "ttft", 50, 0.15, 10),
    _latency("First token", "ttft", 99, 0.3, 50),
    _latency("Token gap", "itl", 50, 0.15, 2),
    _latency("Token gap", "itl", 99, 0.3, 20),
    _latency("End to end", "e2e", 50, 0.15, 20),
    _share("Failed", "failed"),
    _share("Shed", "shed"),
)


def steady_windows(record: Record, kinds: tuple[RoundKind, ...]) -> list[Window]:
    """The windows inside the load of these kinds of round, without each round's ramp and drain."""
    spans = [(round.start, round.load_end) for round in record.rounds if round.kind in kinds]
    chosen: list[Window] = []
    for start, end in spans:
        inside = [w for w in record.windows if start <= w.start < w.end <= end]
        edge = (len(inside) + 5) // 10
        chosen += inside[edge : len(inside) - edge]
    return chosen


def periods(windows: list[Window], most: int = _PERIODS) -> list[Period]:
    count = min(most, len(windows))
    groups = [windows[i * len(windows) // count : (i + 1) * len(windows) // count] for i in range(count)]
    return [
        Period(total(t for w in group for t in w.tallies.values()), sum(w.end - w.start for w in group))
        for group in groups
    ]


def changes(old: list[Period], new: list[Period], *, judge: bool) -> list[Change]:
    if not old or not new:
        return []
    wholes = [Period(total(b.tally for b in side), sum(b.seconds for b in side)) for side in (old, new)]
    found = []
    for metric in _METRICS:
        before, after = map(metric.value, wholes)
        if before is None or after is None:
            continue
        margin = _margin(_values(metric, old), _values(metric, new))
        # No figure can fall below zero, however wide the scatter.
        interval = None if margin is None else (max(after - margin, 0) - before, after - before + margin)
        judgement = _judge(metric, before, interval) if judge else "not judged"
        found.append(Change(metric.name, metric.unit, before, after, interval, judgement))
    return found


def _values(metric: _Metric, side: list[Period]) -> list[float]:
    values = [metric.value(period) for period in side if metric.samples(period.tally) >= metric.fewest_samples]
    return [value for value in values if value is not None]


def _margin(old: list[float], new: list[float]) -> float | None:
    """Half of Welch's interval for a difference of means."""
    if min(len(old), len(new)) < _FEWEST_PERIODS:
        return None
    a, b = variance(old) / len(old), variance(new) / len(new)
    if a + b == 0:
        return 0.0
    freedom = int((a + b) ** 2 / (a**2 / (len(old) - 1) + b**2 / (len(new) - 1)))
    return _T[min(max(freedom - 2, 0), len(_T) - 1)] * sqrt(a + b)


def _judge(metric: _Metric, before: float, interval: tuple[float, float] | None) -> Judgement:
    if interval is None:
        return "too little data"
    least = max(metric.least, metric.least_share * before)
    rose, fell = interval[0] > least, interval[1] < -least
    if not rose and not fell:
        return "no clear change" if interval[0] <= 0 <= interval[1] else "within tolerance"
    return "better" if rose == (metric.unit == "/s") else "worse"
