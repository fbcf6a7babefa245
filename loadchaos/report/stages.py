"""The stages of a load and the capacity, in plain words, and latency against throughput as points to draw."""

from dataclasses import dataclass

from loadchaos.data.record import Capacity
from loadchaos.data.text import counted, milliseconds, number
from loadchaos.report.summary import StageFigures, Summary

_RECOVERY = {
    True: " It recovered from overload.",
    False: " It did not recover from overload.",
    None: " Its recovery from overload was not tested.",
}


@dataclass(frozen=True)
class Point:
    """Positions are in percent of the plot."""

    x: float
    y: float
    is_missed: bool
    title: str


@dataclass(frozen=True)
class Plot:
    title: str
    points: list[Point]
    x_end: str
    y_end: str


def capacity_words(capacity: Capacity | None) -> str:
    if capacity is None or not capacity.rate:
        return ""
    text, high = f"Capacity: {number(capacity.rate)} requests a second", capacity.interval[1]
    text += f". At {number(high)}, {capacity.limit}." if high else " or more."
    return text + _RECOVERY[capacity.recovered]


def _name(stage: StageFigures) -> str:
    level = f"{number(stage.rate)}/s" if stage.rate else counted(stage.concurrency or 0, "client")
    return level if stage.label == "load" else f"{stage.label}, {level}"


def table(summary: Summary, *, wide: bool = False) -> list[list[str]]:
    heading = ["Stage", "requests/s", "goodput/s", "tokens/s", "first token p95", "holds"]
    rows = [
        [
            _name(each),
            *map(number, (each.requests_per_s, each.goodput_per_s, each.output_tokens_per_s)),
            milliseconds(each.ttft_ms.p95),
            "" if each.missed is None else "no" if each.missed else "yes",
            *([milliseconds(each.itl_ms.p50), milliseconds(each.e2e_ms.p95), "; ".join(each.missed or [])] * wide),
        ]
        for each in summary.stages
    ]
    return [heading + ["gap p50", "end to end p95", "why not"] * wide, *rows] if rows else []


def plots(summary: Summary) -> list[Plot]:
    made = []
    for title, field in ("First token, p95", "ttft_ms"), ("End to end, p95", "e2e_ms"):
        known = [(each, ms) for each in summary.stages if (ms := getattr(each, field).p95)]
        widest = max((each.requests_per_s for each, _ in known), default=0)
        if len(known) > 1 and widest:
            highest = max(ms for _, ms in known)
            points = [
                Point(
                    round(100 * each.requests_per_s / widest, 1),
                    round(100 * ms / highest, 1),
                    bool(each.missed),
                    f"{_name(each)}: {number(each.requests_per_s)} requests/s, {milliseconds(ms)}",
                )
                for each, ms in known
            ]
            made.append(Plot(title, points, f"{number(widest)} completed requests/s", milliseconds(highest)))
    return made
