"""When requests start: the level of a closed loop, and the arrivals of an open one."""

import itertools
from collections.abc import Iterator
from math import ceil, inf, sqrt
from random import Random

from loadchaos.data.profile import DEFAULT_CONCURRENCY, DEFAULT_DURATION_S, Load

Stretch = tuple[float, float, float]
"""Seconds, the level at its start, and the level at its end."""


def is_open(load: Load) -> bool:
    return load.rate is not None or any(stage.rate is not None for stage in load.stages)


def stretches(load: Load) -> list[Stretch]:
    if not load.stages:
        level = load.rate or load.concurrency or DEFAULT_CONCURRENCY
        return [(load.duration or (inf if load.requests else DEFAULT_DURATION_S), level, level)]
    scale = load.duration / sum(stage.duration for stage in load.stages) if load.duration else 1
    result: list[Stretch] = []
    for stage in load.stages:
        level = stage.rate or stage.concurrency or DEFAULT_CONCURRENCY
        before = result[-1][2] if result else 0
        result.append((stage.duration * scale, before if stage.ramp else level, level))
    return result


def duration_s(load: Load) -> float:
    """Infinite when only the request count ends the load."""
    return sum(seconds for seconds, _, _ in stretches(load))


def peak(load: Load) -> float:
    return max(level for _, _, level in stretches(load))


def level_at(plan: list[Stretch], elapsed: float) -> float:
    """Above 0 until the load is over, also at the start of a ramp."""
    for seconds, start, end in plan:
        if elapsed < seconds:
            return max(1e-9, start + (end - start) * elapsed / seconds)
        elapsed -= seconds
    return 0


def clients_at(plan: list[Stretch], elapsed: float) -> int:
    return ceil(level_at(plan, elapsed))


def arrivals(load: Load, seed: int) -> Iterator[float]:
    """The planned start of each group, in seconds from the round's start."""
    plan = iter(stretches(load))
    seconds, start, end = next(plan)
    began = used = 0.0
    for due in _unit_arrivals(load, Random(seed)):
        while due - used >= (capacity := seconds * (start + end) / 2):
            began, used = began + seconds, used + capacity
            if (following := next(plan, None)) is None:
                return
            seconds, start, end = following
        # Solve start * t + growth * t^2 / 2 = due - used.
        growth = (end - start) / seconds
        yield began + (
            (sqrt(start**2 + 2 * growth * (due - used)) - start) / growth if growth else (due - used) / start
        )


def _unit_arrivals(load: Load, rng: Random) -> Iterator[float]:
    if load.arrivals == "poisson":
        return itertools.accumulate((rng.expovariate(1) for _ in itertools.count()), initial=0.0)
    burst = load.burst if load.arrivals == "bursts" else 1
    return (index // burst * burst for index in itertools.count())
