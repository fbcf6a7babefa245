"""The loop of the trials that send requests again, one at a time, until they have their answer."""

from collections.abc import Awaitable, Callable, Iterable
from itertools import cycle, islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


async def send_in_turn(
    send: Callable[[Item], Awaitable[Result]],
    items: Iterable[Item],
    *,
    most: int | None,
    least: int = 0,
    goes_on: Callable[[int], bool] = lambda sent: True,
    settles: Callable[[Result], bool] = lambda result: False,
) -> list[Result]:
    """Sends the items in turn, up to `most` in all, and returns what came of each send.

    Each trial brings its own stopping rule. `goes_on` is asked before each send beyond the first `least`, and is given
    the count so far; it usually watches the clock. A result that `settles` the question ends the loop at once.
    """
    results: list[Result] = []
    for item in islice(cycle(items), most):
        if len(results) >= least and not goes_on(len(results)):
            break
        results.append(await send(item))
        if settles(results[-1]):
            break
    return results
