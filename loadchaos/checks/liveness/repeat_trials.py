"""Is the work that the server holds ours, or another client's?

A gauge does not say whose requests it counts, and one long request of somebody else's looks just like an orphan. So
the held work is given time to end, and then like requests are sent and left again: first a few, and then, for a rare
race, as many as fit in some seconds. The server is at fault if the count rises with them and stays up, or if the held
work generates more than any client could have asked for.
"""

from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import Literal, NamedTuple, Protocol

import trio
from msgspec.structs import replace

from loadchaos.apis import promises_of
from loadchaos.checks.liveness.suspicions import ORPHAN
from loadchaos.checks.reply.control_trials import alone, uncached
from loadchaos.data.events import Held, IdleWatched
from loadchaos.data.finding import SentOp
from loadchaos.data.op import UNBOUNDED_TOKENS, Cue, Op
from loadchaos.judge.history import History
from loadchaos.judge.patience import SAFETY, Allowance
from loadchaos.target.target import Target

_PROOF = 2
"""So many more requests must be held. One may be another client's that came at the same moment."""
_MOST_SUSPECTS = 32
_BURST_S, _MOST_CLIENTS = 5.0, 64
"""A burst is much shorter than the watch before it, in which another client's arrivals would have shown."""
_BURST_REQUESTS, _BURST_CHARS = 500, 4_000_000
"""Half of what the judge keeps of the traffic, so that the load's requests remain as the finding's evidence."""
_FEWEST_AT_ONCE, _MOST_AT_ONCE = 3, 8
"""One more than the proof, since an earlier orphan may end meanwhile."""
_LONGEST_DRAIN_S = 60.0
"""Held work is waited for while it shrinks, up to this long."""
_QUIET_S, _BETWEEN_LOOKS_S = 1.5, 0.25
"""The count before a try is the highest in this long, since it dips between two requests of another client."""
_LONG_QUIET_S = 20.0
"""When work is held again, the silence is this long, so that a client with a regular pause is seen to arrive."""
_TAKE_UP_S = 0.05
"""A server may need this long to count a request, beyond its prefill."""


class Watch(Protocol):
    """Waits until the server works on no more than `others` requests, and returns the rest if it does not."""

    async def __call__(
        self, target: Target, history: History, within_s: float, *, others: float = 0
    ) -> Held | None: ...


class _Wave(NamedTuple):
    ops: Iterator[Op]
    neighbour: Op | None
    clients: int
    lasts_s: float = 0.0
    """Each client sends one request, and then more for this long."""


async def with_repeat(
    target: Target, history: History, held: Held, watch: Watch, ops: Sequence[Op], neighbour: Op | None = None
) -> Held:
    """`ops` are like the requests that may be held, the likeliest first, and `neighbour` ran beside them."""
    view = history.view
    # Another client's request would generate tokens.
    is_nobodys = held.tokens_per_s == 0 and view.gauges_show("live-counter")
    if is_nobodys or view.is_replay or history.judge.is_proven(ORPHAN):
        return held
    target.status.phase = "checking whether the work that the server holds is another client's"
    outcome = await _repeat(target, history, held, watch, ops, neighbour)
    if outcome != "held" and await _outlives_any_request(target, history):
        outcome = "held"
    return replace(held, repeat=outcome)


async def note_what_is_held(target: Target, history: History) -> bool:
    """Tell the judge how much the server holds now, so that only more of it is news. True if it holds nothing."""
    unnoted = await _count(target, history)
    if unnoted is None:
        return False
    if unnoted > 0:
        history.append(IdleWatched(history.now(), Held(unnoted, 0), after_load=False))
    return not history.view.gauges.stuck


def suspects_of_the_load(target: Target, history: History) -> list[Op]:
    """The round's requests that had the most left to generate when they ended, those that were left first."""

    def tokens_left(request: SentOp) -> int:
        return (promises_of(request.op).max_tokens or UNBOUNDED_TOKENS) - request.row.tokens

    def likelihood(request: SentOp) -> tuple[bool, bool, int]:
        return bool(request.row.left), bool(promises_of(request.op).stops), tokens_left(request)

    def is_suspect(request: SentOp) -> bool:
        row = request.row
        return not row.probe and row.status in (0, 200) and row.left != "upload" and tokens_left(request) > 0

    suspects = filter(is_suspect, history.view.traffic.since(history.view.round.began.at))
    likeliest = sorted(suspects, key=likelihood, reverse=True)[:_MOST_SUSPECTS]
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
    view, within_s = history.view, Allowance(target.profile.patience, target.baseline).release_s
    # A token counter cannot show more requests beside one that is already running.
    only_by_counter = view.gauges_show("live-counter") and not view.gauges_show("live-gauge")
    wave = _Wave(cycle(ops), neighbour, clients=min(_MOST_AT_ONCE, max(_FEWEST_AT_ONCE, len(ops))))
    rest: Held | None = held
    proven = 0.0
    for is_first in True, False:
        if is_first or proven:
            rest = await _drain(target, history, held, watch, 2 * within_s)
        if view.baseline.shared or (rest and only_by_counter):
            return "unseen"
        if not ops:
            break
        highest = await _highest_count(target, history, _quiet_s(history) if is_first else _QUIET_S)
        floor = max(highest, rest.requests if rest else 0)
        if not (is_first or view.gauges.occupancy.has_seen_an_arrival):
            clients = min(_MOST_CLIENTS, max(wave.clients, view.round.began.clients))
            wave = wave._replace(clients=clients, lasts_s=_BURST_S)
        proven += await _count_those_that_stay(target, history, watch, wave, floor, within_s)
        if proven >= _PROOF:
            return "held"
    return "released"


def _quiet_s(history: History) -> float:
    view = history.view
    has_come_again = ORPHAN in history.judge.causes and not view.gauges.stuck
    if has_come_again and view.gauges_show("live-gauge") and not view.gauges.occupancy.has_seen_an_arrival:
        return _LONG_QUIET_S
    return _QUIET_S


async def _drain(
    target: Target, history: History, held: Held, watch: Watch, step_s: float, *, others: float = 0
) -> Held | None:
    """What is left of the held work once it no longer shrinks."""
    deadline = history.now() + _LONGEST_DRAIN_S
    while True:
        rest = await watch(target, history, step_s, others=others)
        if rest is None or rest.requests >= held.requests or history.now() > deadline:
            return rest
        held = rest


async def _outlives_any_request(target: Target, history: History) -> bool:
    """Whether each held request generates a whole context of tokens, while no prompt comes and no request ends.

    The watch is given up as soon as the speed shows that this would take too long.
    """
    view, context = history.view, target.baseline.context
    if not (context and view.gauges_show("live-gauge") and view.gauges_show("live-counter")):
        return False
    await trio.sleep(_QUIET_S)  # Our own last prompt may be counted late.
    first, began = await target.monitor.scrape(), history.now()
    if not (first and first.running and first.prompted and (first.busy or 0) > view.gauges.stuck):
        return False
    while True:
        await trio.sleep(_QUIET_S + target.monitor.lag_s)
        latest = await target.monitor.scrape()
        if latest is None or (latest.running, latest.prompted) != (first.running, first.prompted):
            return False
        share = ((latest.generated or 0) - (first.generated or 0)) / (first.running * context)
        if share > 1:
            return True
        if share * _LONGEST_DRAIN_S < history.now() - began:
            return False


async def _count(target: Target, history: History) -> float | None:
    """The requests that the gauge shows, beyond those that the server is known to hold for nobody."""
    gauges = await target.monitor.scrape() if history.view.gauges_show("live-gauge") else None
    return (gauges.busy or 0) - history.view.gauges.stuck if gauges else None


async def _highest_count(target: Target, history: History, quiet_s: float) -> float:
    highest, deadline = 0.0, history.now() + quiet_s
    while history.now() < deadline:
        await trio.sleep(_BETWEEN_LOOKS_S)
        highest = max(highest, await _count(target, history) or 0)
    return highest


async def _count_those_that_stay(
    target: Target, history: History, watch: Watch, wave: _Wave, floor: float, within_s: float
) -> float:
    """Send the wave, and count the requests that are there both when its clients have left and after the patience."""
    prober = target.prober
    neighbours = [prober.start(wave.neighbour, as_is=True)] if wave.neighbour else []
    with trio.move_on_after(target.allowance().first_token_s):
        for probe in neighbours:
            await probe.output.wait()
    sent = await _send(target, history, wave)
    prefill_s = target.baseline.ttft_s + target.allowance().backlog_s / SAFETY
    await trio.sleep(_TAKE_UP_S + prefill_s + target.monitor.lag_s)
    others, at_first = floor + len(neighbours), await _count(target, history)
    at_last = await watch(target, history, within_s, others=others)
    if at_last and wave.lasts_s:
        # A server that notices a client's absence only at its first token needs long to work off a burst.
        at_last = await _drain(target, history, at_last, watch, within_s, others=others)
    await prober.leave(*neighbours)
    if at_last is None:
        return 0
    if at_first is None:
        return at_last.requests
    if at_first - others > sum(promises_of(op).choices for op in sent):
        return 0  # More have come than we sent.
    return max(0, min(at_first - others, at_last.requests))


async def _send(target: Target, history: History, wave: _Wave) -> list[Op]:
    """Returns what was sent."""
    sent: list[Op] = []
    deadline, chars = history.now() + wave.lasts_s, 0

    async def run_a_client() -> None:
        nonlocal chars
        while True:
            op = uncached(next(wave.ops))
            sent.append(op)
            chars += len(str(op.body))
            await target.prober.ask(op, target.patience_s(op), as_is=True)
            if history.now() >= deadline or len(sent) >= _BURST_REQUESTS or chars >= _BURST_CHARS:
                return
            await trio.sleep(_TAKE_UP_S)

    async with trio.open_nursery() as nursery:
        for _ in range(wave.clients):
            nursery.start_soon(run_a_client)
    return sent
