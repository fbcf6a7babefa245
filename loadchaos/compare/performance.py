"""Whether two runs differ in speed or in failure rate by more than their noise.

Each figure has one tolerance, in `_METRICS`. The noise is measured in one of two ways. Separate runs are each cut into
periods, and `changes` compares the two sets of periods. In `run --against` each round has a twin on the other server,
and `paired_changes` averages the change within those pairs, which cancels what drifts on both.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import exp, log, sqrt
from statistics import fmean, variance

from loadchaos.compare.actions import undisturbed
from loadchaos.data.histogram import percentile_ms
from loadchaos.data.record import Record, Round, RoundKind, TimeSlice
from loadchaos.data.tally import Tally, total
from loadchaos.data.upgrade import Change, Judgement, Unit

PAIRED_KINDS: tuple[RoundKind, ...] = ("load", "reference")
"""A hunt's own rounds are too unlike one another for their figures to be averaged."""
_PERIODS, _FEWEST_PERIODS = 10, 3
"""Shorter periods would share their queues, and fewer give no usable variance."""
_PAIRS_TO_SPARE_A_WARM_UP = 6
_WIDEN_TO_99 = 1.4
"""This widens a 95% interval to about 99%."""
_SURE_SHARE_OF_TOLERANCE = 1 / 3
"""A paired figure is worse if it moved by more than its tolerance, and that interval's near end by this share of it."""
_PAIRED_FLOOR_SHARE = 1 / 8
"""Paired rounds share a machine and a moment, so the tolerances in milliseconds shrink to this share."""
# Student's t at 95%, by degrees of freedom from 2.
_T = (4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20, 2.18, 2.16, 2.14, 2.13, 2.12, 2.11, 2.10)


@dataclass(frozen=True)
class Figures:
    basis: str
    """The rounds that the changes rest on."""
    changes: list[Change]
    why_not_judged: str = ""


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
    def value(period: Period) -> float | None:
        return getattr(period.tally, field) / period.tally.sent if period.tally.sent else None

    return _Metric(name, "share", value, 0.1, 0.01)


_TOKENS = _Metric("Output tokens/s", "/s", lambda period: period.tally.tokens / period.seconds, 0.1)
_GAP, _END_TO_END = _latency("Token gap", "itl", 50, 0.15, 2), _latency("End to end", "e2e", 50, 0.15, 20)
SPEED = (_TOKENS.name, _GAP.name, _END_TO_END.name)
"""The figures of which any one is enough to compare two servers' speed."""
_METRICS = (
    _TOKENS,
    _Metric("Completed requests/s", "/s", lambda period: period.tally.completed / period.seconds, 0.1),
    _latency("First token", "ttft", 50, 0.15, 10),
    _latency("First token", "ttft", 99, 0.3, 50),
    _GAP,
    _latency("Token gap", "itl", 99, 0.3, 20),
    _END_TO_END,
    _share("Failed", "failed"),
    _share("Shed", "shed"),
)


def steady_slices(record: Record, kinds: tuple[RoundKind, ...]) -> list[TimeSlice]:
    """The slices inside the load of these kinds of round, without ramps, drains, and what an action disturbed."""
    spans = [(round.start, round.load_end) for round in record.rounds if round.kind in kinds]
    chosen: list[TimeSlice] = []
    for start, end in spans:
        inside = [w for w in record.slices if start <= w.start < w.end <= end]
        edge = (len(inside) + 5) // 10
        chosen += inside[edge : len(inside) - edge]
    return undisturbed(record, chosen)


def periods(slices: list[TimeSlice]) -> list[Period]:
    count = min(_PERIODS, len(slices))
    groups = [slices[i * len(slices) // count : (i + 1) * len(slices) // count] for i in range(count)]
    return [Period(_tally_of(group), _seconds_of(group)) for group in groups]


def _tally_of(slices: list[TimeSlice]) -> Tally:
    return total(tally for time_slice in slices for tally in time_slice.tallies.values())


def _seconds_of(slices: list[TimeSlice]) -> float:
    return sum(time_slice.end - time_slice.start for time_slice in slices)


def changes(old: list[Period], new: list[Period], *, judge: bool) -> list[Change]:
    if not old or not new:
        return []
    wholes = _joined(old), _joined(new)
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


def _joined(periods: list[Period]) -> Period:
    return Period(total(period.tally for period in periods), sum(period.seconds for period in periods))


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


def paired_periods(old: Record, new: Record) -> list[tuple[Period, Period]]:
    """The steady rounds that both servers got and lived through. The first is a warm-up, if there are enough."""
    pairs = []
    for was, now in zip(old.rounds, new.rounds, strict=False):
        if now.kind not in PAIRED_KINDS or _had_outage(old, was) or _had_outage(new, now):
            continue
        pair = _period(old, was), _period(new, now)
        if all(period.seconds > 0 and period.tally.sent for period in pair):
            pairs.append(pair)
    return pairs[1:] if len(pairs) >= _PAIRS_TO_SPARE_A_WARM_UP else pairs


def _had_outage(record: Record, round: Round) -> bool:
    if record.run.stopped_early and round is record.rounds[-1]:
        return True
    restarts = [incident.at for incident in record.incidents if incident.kind == "restart"]
    return any(round.start < at < round.end + 1 for at in restarts)


def _period(record: Record, round: Round) -> Period:
    """Every request counts for the latencies. The rates are of the time in which the round was still sending."""
    whole = [time_slice for time_slice in record.slices if round.start <= _middle(time_slice) <= round.end]
    slices = undisturbed(record, whole)
    sending = [time_slice for time_slice in slices if _middle(time_slice) < round.sent_until]
    tally, tokens_while_sending = _tally_of(slices), _tally_of(sending).tokens
    if 2 * tokens_while_sending > tally.tokens:
        return Period(tally, _seconds_of(sending) * tally.tokens / tokens_while_sending)
    left_out_s = _seconds_of(_under_load(whole, round)) - _seconds_of(_under_load(slices, round))
    return Period(tally, round.load_end - round.start - left_out_s)


def _under_load(slices: list[TimeSlice], round: Round) -> list[TimeSlice]:
    return [time_slice for time_slice in slices if _middle(time_slice) < round.load_end]


def _middle(time_slice: TimeSlice) -> float:
    return (time_slice.start + time_slice.end) / 2


def paired_changes(pairs: list[tuple[Period, Period]]) -> list[Change]:
    """Each figure's change within a pair of rounds, so that what drifts on both servers cancels out."""
    if not pairs:
        return []
    wholes = _joined([old for old, _ in pairs]), _joined([new for _, new in pairs])
    found = []
    for metric in _METRICS:
        before, after = map(metric.value, wholes)
        if before is None or after is None:
            continue
        measured = [_values(metric, list(pair)) for pair in pairs]
        values = [both for both in measured if len(both) == 2]
        if metric.unit == "share":
            moves = [now - was for was, now in values]
        else:
            moves = [log(now / was) for was, now in values if was > 0 and now > 0]
        if len(moves) < _FEWEST_PERIODS:
            found.append(Change(metric.name, metric.unit, before, after, None, "too little data"))
        else:
            found.append(_paired_change(metric, before, after, moves))
    return found


def _paired_change(metric: _Metric, before: float, after: float, moves: list[float]) -> Change:
    mean, margin = fmean(moves), _T[min(len(moves) - 3, len(_T) - 1)] * sqrt(variance(moves) / len(moves))

    def moved(margins: float) -> float:
        move = mean + margins * margin
        return move if metric.unit == "share" else before * (exp(min(move, 50)) - 1)

    least = max(metric.least * (1 if metric.unit == "share" else _PAIRED_FLOOR_SHARE), metric.least_share * before)
    rose = moved(0) > least and moved(-_WIDEN_TO_99) > _SURE_SHARE_OF_TOLERANCE * least
    fell = moved(0) < -least and moved(_WIDEN_TO_99) < -_SURE_SHARE_OF_TOLERANCE * least
    judgement: Judgement = "no clear change" if moved(-1) <= 0 <= moved(1) else "within tolerance"
    if rose or fell:
        judgement = "better" if rose == (metric.unit == "/s") else "worse"
    return Change(metric.name, metric.unit, before, after, (moved(-1), moved(1)), judgement)
