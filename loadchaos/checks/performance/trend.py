"""Whether a series of readings shows slow decay or slow growth."""

from collections.abc import Sequence
from statistics import median, quantiles

from msgspec import Struct

from loadchaos.data import histogram, stats
from loadchaos.data.codes import Code
from loadchaos.data.finding import Symptom
from loadchaos.data.record import TimeSlice
from loadchaos.data.tally import total

MIN_POINTS = 10
"""With fewer readings, even a steady rise is not rare enough to reach `_CHANCE`."""
_MAX_POINTS = 24
"""Neighbouring readings share their noise, so more than this many are pooled."""
_WARM_UP = 0.2
"""This share of the readings is left out, while caches fill and kernels compile."""
_CHANCE = 0.002
"""The accepted chance that readings in random order rise as steadily."""
_LASTING = 0.25
"""A trend is under way in one half of the run if its slope there is at least this share of the overall one."""
_CROWDED, _GROWTH = 2, 1.5
"""A machine has grown crowded at this many tasks for each core, if that is this many times its earlier level."""
_QUEUE_SLACK = 4
"""The requests in flight have risen when they are `_GROWTH` times as many, and this many more."""
_PROMPT_GROWTH, _PROMPT_SLACK = 1.2, 64
"""Prompts that have become this many times as long, and this many tokens more, slow a healthy server down."""
_MORE_OTHERS = 0.2
"""Other clients that have grown by this share of our own requests take enough of the server to slow ours down."""
_MORE_SHED = 0.1
"""A rate limit that turns away this much more of the requests lowers the throughput of a healthy server."""


class Reading(Struct, frozen=True):
    """One stretch of the steady load."""

    at: float
    seconds: float
    values: dict[str, float]


class _Measure(Struct, frozen=True):
    code: Code
    title: str
    unit: str
    scale: float
    factor: float
    """A smaller change is within what a healthy server's figures wander by."""
    least: float = 0.0
    """The same in absolute terms, for figures that start near nothing."""
    noise: float = 0.0
    """A change must exceed this to count as a rise at all."""


SPEEDS = ("throughput", "itl", "ttft")
_MEASURES = {
    "throughput": _Measure("slowdown", "Throughput decays at a steady load", "tokens/s", 1, 1.25),
    "itl": _Measure("slowdown", "The gap between tokens grows at a steady load", "ms", 1e3, 1.3, 0.001),
    "ttft": _Measure("slowdown", "The time to first token grows at a steady load", "ms", 1e3, 1.6, 0.05),
    "memory": _Measure("leak", "Memory keeps growing", "MB", 1e-6, 1.1, 30e6, noise=10e6),
    "descriptors": _Measure("leak", "Open descriptors keep growing", "descriptors", 1, 1.25, 32),
    "kv": _Measure("leak", "The KV cache in use when idle keeps growing", "%", 100, 1.25, 0.02),
}


class Rise(Struct, frozen=True):
    """A measure that got worse more steadily than chance explains."""

    name: str
    since: float
    until: float
    early: float
    late: float
    """The medians of the first and the last quarter."""
    requests: float
    """Those of the whole load that ended between these two."""
    scatter: float
    """How far single readings stray: the width of a band along the trend that holds eight in ten of them."""
    began_early: bool
    goes_on: bool
    """Whether it was under way in the first half, and in the second. A cache that has filled levels off."""

    @property
    def is_large(self) -> bool:
        measure = _MEASURES[self.name]
        low, high = sorted((self.early, self.late))
        return high - low > measure.least and high >= low * measure.factor

    @property
    def per_request(self) -> float:
        return (self.late - self.early) / max(1, self.requests)

    def symptom(self) -> Symptom:
        measure = _MEASURES[self.name]
        seen = (
            f"from {self.early * measure.scale:,.1f} to {self.late * measure.scale:,.1f} {measure.unit} "
            f"between {self.since:,.0f} s and {self.until:,.0f} s, warm-up left out"
        )
        promise = "Speed and resource use stay level under a steady load."
        return Symptom(measure.code, self.name, measure.title, promise, seen)


def reading(time_slice: TimeSlice, requests: int, crowding: float) -> Reading:
    """`requests` is how many the run has had so far."""
    tally, seconds, gauges = total(time_slice.tallies.values()), time_slice.end - time_slice.start, time_slice.gauges
    values = {name: histogram.percentile_s(getattr(tally, name), 50) for name in ("itl", "ttft")}
    # An embedding model generates nothing, so its throughput is that of its inputs.
    values["throughput"] = (tally.tokens or tally.prompt_tokens) / seconds
    values |= {"in_flight": time_slice.in_flight, "requests": requests, "crowding": crowding}
    values |= {"memory": gauges.memory, "descriptors": gauges.descriptors}
    if tally.completed:
        values["prompt"] = tally.prompt_tokens / tally.completed
    if tally.sent:
        values["shed"] = tally.shed / tally.sent
    if gauges.busy is not None:
        values["others"] = max(0, gauges.busy - time_slice.in_flight)
    return Reading(time_slice.start, seconds, {name: value for name, value in values.items() if value is not None})


def pooled(series: Sequence[Reading]) -> Reading:
    """Several readings as one."""
    names, seconds = {name for point in series for name in point.values}, sum(point.seconds for point in series)
    values = {name: median(point.values[name] for point in series if name in point.values) for name in names}
    values["throughput"] = sum(point.values["throughput"] * point.seconds for point in series) / seconds
    return Reading(series[0].at, seconds, values)


def _thinned(series: Sequence[Reading]) -> list[Reading]:
    size = max(1, -(-len(series) // _MAX_POINTS))
    return [pooled(series[at : at + size]) for at in range(0, len(series), size)]


def queue_grew(series: Sequence[Reading]) -> bool:
    """Whether more arrived than the server could serve. A growing queue explains every other trend."""
    return _rose(_thinned(series), "in_flight")


def is_measured(series: Sequence[Reading], name: str) -> bool:
    """Whether a rise could show. A figure that is always zero was not reported."""
    reported = [point for point in _thinned(series) if point.values.get(name, 0) > 0]
    return len(reported) >= MIN_POINTS


def _early_and_late(series: Sequence[Reading], name: str) -> tuple[float, float]:
    """The medians of the first and the last third of a value's readings; zeros if it has too few."""
    values = [point.values[name] for point in series if name in point.values]
    third = len(values) // 3
    return (median(values[:third]), median(values[-third:])) if third else (0, 0)


def grew_crowded(series: Sequence[Reading]) -> bool:
    """Whether other work took the server's machine."""
    early, late = _early_and_late(series, "crowding")
    return late > max(_CROWDED, _GROWTH * early)


def prompts_grew(series: Sequence[Reading]) -> bool:
    """As they do in sessions, which start together and get longer with each turn."""
    early, late = _early_and_late(series, "prompt")
    return late > _PROMPT_GROWTH * early + _PROMPT_SLACK


def others_grew(series: Sequence[Reading]) -> bool:
    """Whether the server had ever more requests that were not ours."""
    early, late = _early_and_late(series, "others")
    _, ours = _early_and_late(series, "in_flight")
    return late - early > max(1, _MORE_OTHERS * ours)


def shedding_grew(series: Sequence[Reading]) -> bool:
    early, late = _early_and_late(series, "shed")
    return late > early + _MORE_SHED


def _rose(series: Sequence[Reading], name: str) -> bool:
    values = [point.values.get(name, 0) for point in series]
    return len(values) > 3 and median(values[-3:]) > _GROWTH * median(values[1:4]) + _QUEUE_SLACK


def rise(series: Sequence[Reading], name: str) -> Rise | None:
    """How a measure got worse after the warm-up, if it did."""
    readings = [point for point in series if name in point.values]
    series = [point for point in _thinned(series) if name in point.values]
    if len(series) < MIN_POINTS:
        return None
    series = series[round(len(series) * _WARM_UP) :]
    sign, quarter = -1 if name == "throughput" else 1, max(2, len(series) // 4)
    first, last = pooled(series[:quarter]).values, pooled(series[-quarter:]).values
    early, late = (median(point.values[name] for point in part) for part in (series[:quarter], series[-quarter:]))
    worsening = [(point.at, sign * point.values[name]) for point in series]
    if sign * (late - early) <= _MEASURES[name].noise:
        return None
    if stats.chance_of_rise([value for _, value in worsening]) > _CHANCE:
        return None
    slope = stats.slope(worsening)
    strays = [sign * point.values[name] - slope * point.at for point in readings if point.at >= series[0].at]
    deciles = quantiles(strays, n=10)
    middle, least_slope = len(series) // 2, _LASTING * slope
    return Rise(
        name,
        series[0].at,
        series[-1].at,
        early,
        late,
        last["requests"] - first["requests"],
        scatter=deciles[-1] - deciles[0],
        began_early=stats.slope(worsening[: middle + 1]) > least_slope,
        goes_on=stats.slope(worsening[middle - 1 :]) > least_slope,
    )
