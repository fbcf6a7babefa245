"""Is the work that the server holds ours, or another client's?

A gauge does not say whose requests it counts, and one long request of somebody else's looks just like an orphan. So
the held work is given time to end, and then like requests are sent and left again. Only if the count rises with them,
and stays up, is the server at fault.
"""

from collections.abc import Sequence
from itertools import cycle, islice
from typing import Literal, Protocol

import trio
from msgspec.structs import replace

from loadchaos.apis import promises_of
from loadchaos.check.server.patience import SAFETY, Allowance
from loadchaos.check.server.release import is_orphan_known
from loadchaos.data.events import Held, IdleWatched
from loadchaos.data.finding import SentOp
from loadchaos.data.op import UNBOUNDED_TOKENS, Cue, Op
from loadchaos.experiments.controls import alone, uncached
from loadchaos.store.history import History
from loadchaos.target.target import Target

_PROOF, _TRIES = 2, 2
"""So many requests must be held, over so many tries. One may be another client's that came at the same moment."""
_FEWEST_AT_ONCE, _MOST_AT_ONCE = 3, 8
"""One more than the proof, since an earlier orphan may end meanwhile."""
_LONGEST_DRAIN_S = 60.0
"""Held work is waited for while it shrinks, up to this long."""
_QUIET_S, _BETWEEN_LOOKS_S = 1.5, 0.25
"""The count before a try is the highest in this long, since it dips between two requests of another client."""
_TAKE_UP_S = 0.05
"""A server may need this long to count a request, beyond its prefill."""


class Watch(Protocol):
    """Waits until the server works on no more than `others` requests, and returns the rest if it does not."""

    async def __call__(
        self, target: Target, history: History, within_s: float, *, others: float = 0
    ) -> Held | None: ...


async def with_repeat(
    target: Target, history: History, held: Held, watch: Watch, ops: Sequence[Op], neighbour: Op | None = None
) -> Held:
    """`ops` are like the requests that may be held, the likeliest first, and `neighbour` ran beside them."""
    state = history.state
    # Another client's request would generate tokens.
    is_nobodys = held.tokens_per_s == 0 and state.gauges_show("live-counter")
    if is_nobodys or state.is_replay or is_orphan_known(state):
        return held
    target.status.phase = "checking whether the work that the server holds is another client's"
    return replace(held, repeat=await _repeat(target, history, held, watch, ops, neighbour))


async def note_what_is_held(target: Target, history: History) -> bool:
    """Tell the judge how much the server holds now, so that only more of it is news. True if it holds nothing."""
    unnoted = await _count(target, history)
    if unnoted is None:
        return False
    if unnoted > 0:
        history.append(IdleWatched(history.now(), Held(unnoted, 0), after_load=False))
    return not history.state.gauges.stuck


def suspects_of_the_load(target: Target, history: History) -> list[Op]:
    """The round's requests that had the most left to generate when they ended, those that were left first."""

    def tokens_left(request: SentOp) -> int:
        return (promises_of(request.op).max_tokens or UNBOUNDED_TOKENS) - request.row.tokens

    def likelihood(request: SentOp) -> tuple[bool, bool, int]:
        return bool(request.row.left), bool(promises_of(request.op).stops), tokens_left(request)

    def is_suspect(request: SentOp) -> bool:
        row = request.row
        return not row.probe and row.status in (0, 200) and row.left != "upload" and tokens_left(request) > 0

    suspects = filter(is_suspect, history.state.traffic.since(history.state.round.began.at))
    likeliest = sorted(suspects, key=likelihood, reverse=True)[: _TRIES * _MOST_AT_ONCE]
    return [replace(alone(request.op), leave=_leave_again(target, request)) for request in likeliest]


def _leave_again(target: Target, request: SentOp) -> Cue | None:
    row, baseline = request.row, target.baseline
    if not row.left:
        return None
    if row.chunks:
        return Cue("token", count=row.chunks)
    # The idle server is quicker than it was under the load, and must not get to the end of the reply.
    soon_s = baseline.ttft_s / 2 if row.left == "waiting" else 1.5 * baseline.ttft_s + 8 * baseline.gap_s
    return Cue("sent", delay=min(soon_s, (row.end or 0) - row.sent))


async def _repeat(
    target: Target, history: History, held: Held, watch: Watch, ops: Sequence[Op], neighbour: Op | None
) -> Literal["held", "released", "unseen"]:
    state, within_s = history.state, Allowance(target.profile.patience, target.baseline).release_s
    at_once, waiting = min(_MOST_AT_ONCE, max(_FEWEST_AT_ONCE, len(ops))), cycle(ops)
    proven = 0.0
    for _ in range(_TRIES):
        rest = await _drain(target, history, held, watch, 2 * within_s)
        # A token counter cannot show more requests beside one that is already running.
        only_by_counter = state.gauges_show("live-counter") and not state.gauges_show("live-gauge")
        if state.baseline.shared or (rest and only_by_counter):
            return "unseen"
        if not ops:
            break
        floor = max(rest.requests if rest else 0, await _highest_count(target, history))
        wave = [uncached(op) for op in islice(waiting, at_once)]
        stayed = await _count_those_that_stay(target, history, watch, wave, neighbour, floor, within_s)
        if not stayed and len(ops) <= at_once:
            break
        proven += stayed
        if proven >= _PROOF:
            return "held"
    return "released"


async def _drain(target: Target, history: History, held: Held, watch: Watch, step_s: float) -> Held | None:
    """What is left of the held work once it no longer shrinks."""
    deadline = history.now() + _LONGEST_DRAIN_S
    while True:
        rest = await watch(target, history, step_s)
        if rest is None or rest.requests >= held.requests or history.now() > deadline:
            return rest
        held = rest


async def _count(target: Target, history: History) -> float | None:
    """The requests that the gauge shows, beyond those that the server is known to hold for nobody."""
    gauges = await target.monitor.scrape() if history.state.gauges_show("live-gauge") else None
    return (gauges.busy or 0) - history.state.gauges.stuck if gauges else None


async def _highest_count(target: Target, history: History) -> float:
    highest, deadline = 0.0, history.now() + _QUIET_S
    while history.now() < deadline:
        await trio.sleep(_BETWEEN_LOOKS_S)
        highest = max(highest, await _count(target, history) or 0)
    return highest


async def _count_those_that_stay(
    target: Target, history: History, watch: Watch, wave: list[Op], neighbour: Op | None, floor: float, within_s: float
) -> float:
    """Send the wave, and count the requests that are there both when its clients have left and after the patience."""
    prober = target.prober
    neighbours = [prober.start(neighbour, as_is=True)] if neighbour else []
    with trio.move_on_after(target.allowance().first_token_s):
        for probe in neighbours:
            await probe.output.wait()
    probes = [prober.start(op, as_is=True) for op in wave]
    with trio.move_on_after(max(map(target.patience_s, wave))):
        for probe in probes:
            await probe.done.wait()
    await prober.leave(*probes)
    prefill_s = target.baseline.ttft_s + target.allowance().backlog_s / SAFETY
    await trio.sleep(_TAKE_UP_S + prefill_s + target.monitor.lag_s)
    others, at_first = floor + len(neighbours), await _count(target, history)
    at_last = await watch(target, history, within_s, others=others)
    await prober.leave(*neighbours)
    if at_last is None:
        return 0
    if at_first is None:
        return at_last.requests
    has_others_come = at_first - others > sum(promises_of(op).choices for op in wave)
    return 0 if has_others_come else max(0, min(at_first - others, at_last.requests))
