"""The numbers behind the report's charts."""

from collections import defaultdict
from dataclasses import dataclass
from math import ceil, inf

from msgspec import Struct
from msgspec.structs import replace

from loadchaos.data.action import Window
from loadchaos.data.histogram import Histogram, midpoint_s, percentile_ms
from loadchaos.data.record import Gauges, Incident, Record, TimeSlice
from loadchaos.data.tally import total
from loadchaos.data.text import line, milliseconds
from loadchaos.report.actions import signal_of

Values = list[float | None]
_MOST_POINTS = 2500
_SHORTEST_POINT_S = 0.5
_MOST_MARKS = 2000
_MOST_SHADES = 12_000
"""Each takes about 30 bytes of the page. Beyond this, neighbours of the most frequent kinds are joined."""
_SAME_MOMENT_S = 0.25
"""An incident is noted just after the end of the window that it tells of."""
_BARS = 40
_STALE_S = 0.5
"""For this long after a restart, the last reading may still be the old server's."""
_DASHES = ("solid", "dashed", "dotted", "dashdot")


class Series(Struct):
    name: str
    colour: str
    """The name of a CSS variable."""
    dash: str
    values: Values


class Chart(Struct):
    title: str
    unit: str
    series: list[Series]
    from_zero: bool
    """False where slow growth is the point, which an axis from zero would flatten."""


class Mark(Struct):
    at: float
    kind: str
    label: str


class Span(Struct):
    start: float
    load_end: float
    end: float
    label: str


class Shade(Struct, array_like=True):
    """A window of an action, a restart, an outage or a paused tester."""

    start: float
    end: float
    recovery_end: float
    count: int = 1
    """How many windows it joins."""


class Shades(Struct):
    """The windows that have one label, in the order of time."""

    label: str
    kind: str
    shades: list[Shade]


class Timeline(Struct):
    """Charts on one time axis. Each has a value for each of `times`."""

    end: float
    times: list[float]
    charts: list[Chart]
    marks: list[Mark]
    rounds: list[Span]
    windows: list[Shades]


@dataclass(frozen=True)
class Distribution:
    bars: list[tuple[int, str]]
    """The height in percent, and what the bar stands for."""
    ticks: list[str]


def timeline(record: Record, seconds: float) -> Timeline:
    groups = _grouped([time_slice for time_slice in _without_stale_gauges(record) if time_slice.end > time_slice.start])
    points = [_point(group) for group in groups]

    def chart(title: str, unit: str, *lines: tuple[str, str, str], from_zero: bool = True) -> Chart:
        columns = [(name, colour, [point[key] for point in points]) for key, name, colour in lines]
        series = [Series(n, c, dash, v) for (n, c, v), dash in zip(columns, _DASHES, strict=False)]
        return Chart(title, unit, [s for s in series if s.values.count(None) < len(points)], from_zero)

    def latency(title: str, key: str) -> Chart:
        return chart(title, "ms", (f"{key}50", "p50", "blue"), (f"{key}99", "p99", "orange"))

    outcomes = [
        ("completed", "completed", "green"),
        ("cancelled", "cancelled", "grey"),
        ("shed", "refused as overloaded", "orange"),
        ("failed", "failed", "red"),
    ]
    charts = [
        chart("Output", "tokens/s", ("tokens", "received", "blue")),
        chart("Requests by outcome", "a second", *outcomes),
        latency("Time to first token", "ttft"),
        latency("Gap between tokens", "itl"),
        latency("End to end", "e2e"),
        chart(
            "Open requests",
            "",
            ("in_flight", "ours in flight", "blue"),
            ("running", "server running", "green"),
            ("waiting", "server waiting", "orange"),
        ),
        chart("KV cache in use", "%", ("kv", "server", "blue")),
        chart("Server memory", "MiB", ("memory", "resident", "blue"), from_zero=False),
        chart("Server file descriptors", "", ("descriptors", "open", "blue"), from_zero=False),
    ]
    marks = [Mark(round(f.at, 3), f.severity, line(f.id, 8)) for f in record.findings]
    marks += [Mark(round(incident.at, 3), "incident", incident.kind) for incident in _not_shaded(record)]
    moments = [window.end or window.start for window in record.run.windows]
    end = max([seconds, 1.0, *moments, *(mark.at for mark in marks)])
    rounds = [
        Span(
            round(r.start, 2), round(r.load_end, 2), round(r.end, 2), line(f"round {r.number} ({r.kind}) {r.label}", 50)
        )
        for r in record.rounds[:_MOST_MARKS]
    ]
    return Timeline(
        end=end,
        times=[round((group[0].start + group[-1].end) / 2, 2) for group in groups],
        charts=[chart for chart in charts if any(any(series.values) for series in chart.series)],
        marks=marks[:_MOST_MARKS],
        rounds=rounds,
        windows=_shades(record.run.windows, end),
    )


def _not_shaded(record: Record) -> list[Incident]:
    """A restart gets no mark of its own where a window ends with it."""
    ends = [window.end for window in record.run.windows if window.end is not None]
    return [
        incident
        for incident in record.incidents
        if incident.kind != "restart" or not any(0 <= incident.at - end <= _SAME_MOMENT_S for end in ends)
    ]


def _shades(windows: list[Window], run_end: float) -> list[Shades]:
    """The rarest label comes first."""
    by_label: dict[tuple[str, str], list[Shade]] = defaultdict(list)
    for window in windows:
        label, kind = window.name, str(window.kind)
        if window.terms.server:
            label += f" of {window.terms.server}"
        if window.kind == "action" and window.end is not None and not window.took_effect:
            label, kind = f"{label} (no effect)", "no effect"
        end = run_end if window.end is None else window.end
        # The time to recover means something only where the window allows something.
        recovery_end = min(end + window.terms.recover_within, run_end) if window.terms.allows else end
        by_label[line(label, 40), kind].append(Shade(round(window.start, 2), round(end, 2), round(recovery_end, 2)))
    groups: list[Shades] = []
    room = _MOST_SHADES
    for (label, kind), shades in sorted(by_label.items(), key=lambda item: len(item[1])):
        fair_share = max(1, room // (len(by_label) - len(groups)))
        groups.append(Shades(label, kind, _joined(shades, fair_share)))
        room -= len(groups[-1].shades)
    return groups


def _joined(shades: list[Shade], most: int) -> list[Shade]:
    """At most this many, by closing the shortest gaps."""
    by_gap = sorted(range(1, len(shades)), key=lambda index: shades[index].start - shades[index - 1].end)
    to_join = set(by_gap[: max(0, len(shades) - most)])
    joined: list[Shade] = []
    for index, shade in enumerate(shades):
        if index in to_join:
            last = joined[-1]
            recovery_end = max(last.recovery_end, shade.recovery_end)
            joined[-1] = Shade(last.start, max(last.end, shade.end), recovery_end, last.count + 1)
        else:
            joined.append(shade)
    return joined


def _grouped(slices: list[TimeSlice]) -> list[list[TimeSlice]]:
    """The slices of each point. A rate over a very short one would be a spike, so that joins the point before."""
    step = ceil(len(slices) / _MOST_POINTS)
    groups: list[list[TimeSlice]] = []
    for time_slice in slices:
        if groups and (len(groups[-1]) < step or time_slice.end - time_slice.start < _SHORTEST_POINT_S):
            groups[-1].append(time_slice)
        else:
            groups.append([time_slice])
    return groups


def _without_stale_gauges(record: Record) -> list[TimeSlice]:
    """A time slice holds the last reading that was taken, also when the server that gave it has exited since."""
    outages = _outages(record) + _ended_on_purpose(record)
    return [
        replace(time_slice, gauges=Gauges())
        if any(
            down < (time_slice.start + time_slice.end) / 2 and time_slice.end < up + _STALE_S for down, up in outages
        )
        else time_slice
        for time_slice in record.slices
    ]


def _ended_on_purpose(record: Record) -> list[tuple[float, float]]:
    stretches = []
    for window in record.run.windows:
        signal = signal_of(window.name)
        if signal and signal.ends_server and not window.terms.server and not window.trouble:
            stretches.append((window.start, inf if window.end is None else window.end))
    return stretches


def _outages(record: Record) -> list[tuple[float, float]]:
    """From each crash until the server is known to serve again."""
    restarts = [incident.at for incident in record.incidents if incident.kind == "restart"]
    serving = restarts + [round.start for round in record.rounds]
    crashes = []
    for finding in (finding for finding in record.findings if finding.code == "crash"):
        crashes += [finding.at, max(finding.at, finding.last_at)]
        # Only the first and the last crash have a time. Each one between them ended a round's load.
        crashes += [
            round.load_end
            for round in record.rounds
            if finding.at < round.load_end < finding.last_at
            and min((at for at in serving if at > round.load_end), default=inf) in restarts
        ]
    return [(down, min((at for at in serving if at > down), default=inf)) for down in crashes]


def _point(slices: list[TimeSlice]) -> dict[str, float | None]:
    tally = total(tally for time_slice in slices for tally in time_slice.tallies.values())
    seconds, gauges = sum(time_slice.end - time_slice.start for time_slice in slices), slices[-1].gauges
    point: dict[str, float | None] = {
        **{
            key: max(getattr(tally, key), 0) / seconds for key in ("tokens", "completed", "cancelled", "shed", "failed")
        },
        **{f"{key}{p}": percentile_ms(getattr(tally, key), p) for key in ("ttft", "itl", "e2e") for p in (50, 99)},
        "in_flight": max(time_slice.in_flight for time_slice in slices),
        "running": gauges.running,
        "waiting": gauges.waiting,
        "kv": gauges.kv and gauges.kv * 100,
        "memory": gauges.memory and gauges.memory / 2**20,
        "descriptors": gauges.descriptors,
    }
    return {key: None if value is None else float(f"{value:.5g}") for key, value in point.items()}


def distribution(histogram: Histogram) -> Distribution:
    """Bars on a logarithmic axis. One that holds anything stays visible, because the tail is the point."""
    low, high = min(histogram), max(histogram)
    width = ceil((high - low + 1) / _BARS)
    low -= (width * _BARS - (high - low + 1)) // 2
    counts = [0] * _BARS
    for bucket, count in histogram.items():
        counts[(bucket - low) // width] += count
    edges = [milliseconds(midpoint_s(low + index * width) * 1000) for index in range(_BARS + 1)]
    bars = [
        (max(2, round(100 * count / max(counts))) if count else 0, f"{edges[index]} to {edges[index + 1]}: {count:,}")
        for index, count in enumerate(counts)
    ]
    return Distribution(bars, edges[:: _BARS // 2])
