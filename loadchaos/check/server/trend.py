"""Whether a series of readings shows slow decay or slow growth."""

from collections.abc import Iterator, Sequence
from statistics import median

from msgspec import Struct

from loadchaos.data import histogram, stats
from loadchaos.data.codes import Code
from loadchaos.data.finding import Symptom
from loadchaos.data.record import Window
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
"""A leak or a decay is under way in both halves of the run, at no less than this share of its overall slope."""
_CROWDED, _GROWTH = 3, 1.5
"""A machine has grown crowded at this many tasks for each core, if that is this many times its earlier level."""
_QUEUE_SLACK = 4
"""The requests in flight have risen when they are `_GROWTH` times as many, and this many more."""
_PROMPT_GROWTH, _PROMPT_SLACK = 1.2, 64
"""Prompts that have become this many times as long, and this many tokens more, slow a healthy server down."""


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


_MEASURES = {
    "throughput": _Measure("slowdown", "Throughput decays at a steady load", "tokens/s", 1, 1.25),
    "itl": _Measure("slowdown", "The gap between tokens grows at a steady load", "ms", 1e3, 1.3, 0.001),
    "ttft": _Measure("slowdown", "The time to first token grows at a steady load", "ms", 1e3, 1.6, 0.05),
    "memory": _Measure("leak", "Memory keeps growing", "MB", 1e-6, 1.1, 30e6),
    "descriptors": _Measure("leak", "Open descriptors keep growing", "descriptors", 1, 1.25, 32),
    "kv": _Measure("leak", "The KV cache in use when idle keeps growing", "%", 100, 1.25, 0.02),
}


def reading(window: Window) -> Reading:
    tally, seconds = total(window.tallies.values()), window.end - window.start
    values = {name: histogram.percentile_s(getattr(tally, name), 50) for name in ("itl", "ttft")}
    values |= {"throughput": tally.tokens / seconds, "in_flight": window.in_flight}
    values["prompt"] = tally.prompt_tokens / tally.completed if tally.completed else None
    values |= {"memory": window.gauges.memory, "descriptors": window.gauges.descriptors}
    return Reading(window.start, seconds, {name: value for name, value in values.items() if value is not None})


def pooled(series: Sequence[Reading]) -> Reading:
    """Several readings as one."""
    names, seconds = {name for each in series for name in each.values}, sum(each.seconds for each in series)
    values = {name: median(each.values[name] for each in series if name in each.values) for name in names}
    values["throughput"] = sum(each.values["throughput"] * each.seconds for each in series) / seconds
    return Reading(series[0].at, seconds, values)


def _thinned(series: Sequence[Reading]) -> list[Reading]:
    size = max(1, -(-len(series) // _MAX_POINTS))
    return [pooled(series[at : at + size]) for at in range(0, len(series), size)]


def queue_grew(series: Sequence[Reading]) -> bool:
    """Whether more arrived than the server could serve. A growing queue explains every other trend."""
    return _rose(_thinned(series), "in_flight")


def check(series: Sequence[Reading]) -> Iterator[Symptom]:
    """At most one slowdown, as the three speeds share their causes, and a leak for each resource."""
    series, slow = _thinned(series), False
    for name, measure in _MEASURES.items():
        points = [(each.at, each.values[name]) for each in series if name in each.values]
        if len(points) < MIN_POINTS or (slow and measure.code == "slowdown"):
            continue
        if symptom := _judge(name, measure, points[round(len(points) * _WARM_UP) :]):
            slow |= measure.code == "slowdown"
            yield symptom


def _early_and_late(series: Sequence[Reading], name: str) -> tuple[float, float]:
    """The medians of the first and the last third of a value's readings; zeros if it has too few."""
    values = [each.values[name] for each in series if name in each.values]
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


def _rose(series: Sequence[Reading], name: str) -> bool:
    values = [each.values.get(name, 0) for each in series]
    return len(values) > 3 and median(values[-3:]) > _GROWTH * median(values[1:4]) + _QUEUE_SLACK


def _judge(name: str, measure: _Measure, points: list[tuple[float, float]]) -> Symptom | None:
    sign, quarter = -1 if name == "throughput" else 1, max(2, len(points) // 4)
    worsening = [(at, sign * value) for at, value in points]
    early, late = (median(value for _, value in part) for part in (points[:quarter], points[-quarter:]))
    low, high = sorted((early, late))
    if sign * (late - early) <= measure.least or high < low * measure.factor:
        return None
    if stats.chance_of_rise([value for _, value in worsening]) > _CHANCE:
        return None
    # A cache that has filled levels off, and noise comes back.
    halves = worsening[: len(points) // 2 + 1], worsening[len(points) // 2 - 1 :]
    lasting = min(map(stats.slope, halves)) > _LASTING * stats.slope(worsening)
    if not lasting and measure.code == "leak":
        return None
    seen = (
        f"from {early * measure.scale:,.1f} to {late * measure.scale:,.1f} {measure.unit} "
        f"between {points[0][0]:,.0f} s and {points[-1][0]:,.0f} s, warm-up left out"
    )
    promise = "Speed and resource use stay level under a steady load."
    return Symptom(measure.code, name, measure.title, promise, seen, "certain" if lasting else "hint")
