"""When each of `chaos.actions` is due, in seconds from the start of the load."""

from collections.abc import Iterator
from random import Random

from loadchaos.data.action import Action

_JITTER = 0.5
"""A gap is up to this share shorter or longer than `every`, so that an action does not keep step with the load."""


def due_times(action: Action, seed: int, place: int) -> Iterator[float]:
    """`place` is the action's index in the profile, which gives each action a jitter of its own."""
    rng = Random(f"{seed}.{place}")
    if action.at is not None:
        yield action.at
    due = action.at or 0.0
    while action.every:
        due += action.every * rng.uniform(1 - _JITTER, 1 + _JITTER)
        yield due
