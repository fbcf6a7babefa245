"""Is a slot freed when its client leaves? Start a long generation, leave at one stage, and watch the server."""

import random
from typing import Any

import trio
from msgspec.structs import replace

from loadchaos.apis import converted, promises_of
from loadchaos.checks.liveness import repeat_trials
from loadchaos.checks.liveness.idle_trials import wait_for_release, with_evidence
from loadchaos.checks.liveness.release import DEPARTURES, describe
from loadchaos.data.events import CancelWatched, CapacityCounted, Departure, IdleWatched, Probed
from loadchaos.data.exchange import Exchange
from loadchaos.data.op import Api, Cue, Op
from loadchaos.judge.history import History
from loadchaos.judge.patience import Allowance
from loadchaos.judge.view import can_watch
from loadchaos.target.target import Target
from loadchaos.traffic import probes, schedule, text
from loadchaos.traffic.per_api import baseline_on
from loadchaos.traffic.sizes import context_of

_PREFILL_S = 0.25
"""A prompt is made long enough for its prefill to take this long, so that a client can leave during it."""
_LEAST_TOLERANCE_S = 2.5
"""SGLang takes up to 2 s to abort a stream whose socket has closed."""
_NEIGHBOUR_LINGERS_S = 3.0
"""The neighbour stays this much longer, so that a replay of the finding has it for longer than its own patience."""
_NEAR_S = 0.05
"""With a shorter round trip, a client that has seen no token yet may be taken to be in prefill."""
_LARGEST_WAVE = 16


async def probe_cancels(target: Target, history: History, departures: tuple[Departure, ...]) -> bool:
    """Returns False at the first request that is held, since it would distort the probes after it."""
    if target.baseline.shared:
        return False
    for departure in departures:
        # One count of capacity stands in for all of an API's departures.
        is_first = replace(departure, api=None) == DEPARTURES[0]
        if is_first and not can_watch(history.view) and not await _probe_by_capacity(target, history, departure.api):
            return False
        if can_watch(history.view, beside_others=departure.beside_neighbour):
            target.status.phase = f"checking that a cancel frees its slot ({describe(departure)})"
            if not await _probe(target, history, departure):
                return False
    return True


def _idle_allowance(target: Target) -> Allowance:
    """The server has answered since the load, so none of its prompts is still being prefilled."""
    return Allowance(target.profile.patience, target.baseline)


def _long_tokens(target: Target, seconds: float, prompt_tokens: int = 0) -> int:
    baseline = target.baseline
    room = context_of(baseline) - prompt_tokens - 200
    return max(16, min(room, int(seconds / baseline.gap_s), target.profile.hunt.max_tokens or room))


def _long_generation(target: Target, api: Api | None, tokens: int, **how: Any) -> Op:
    there = baseline_on(target.baseline, api or target.baseline.api)
    return converted(probes.long_generation(there, tokens, **how), there.api)


def _leaver(target: Target, departure: Departure, lasts_s: float) -> tuple[Op, float]:
    """The request, and the time that it should take to reach its first token."""
    baseline, words = target.baseline, 8
    if departure.early:
        words = min(int(_PREFILL_S / baseline.prefill_s), context_of(baseline) // 4)
    words = min(words, target.profile.hunt.max_prompt_tokens or words)
    first_s = baseline.ttft_s + words * baseline.prefill_s
    # Where the model thinks unseen, the wait for a first token is mostly generation.
    unseen_tokens, prefill_s = 0, first_s
    if "thinks-unseen" in baseline.habits and baseline.reasoning_tokens:
        unseen_tokens, prefill_s = baseline.reasoning_tokens, words * baseline.prefill_s
    if departure.early:
        cue = Cue("sent", delay=0.35 * prefill_s)
    elif departure.streamed:
        cue = Cue("token", count=3)
    else:
        cue = Cue("sent", delay=1.5 * first_s + 8 * baseline.gap_s + 0.05)
    tokens = _long_tokens(target, lasts_s + unseen_tokens * baseline.gap_s, words)
    prompt = text.filler(random.Random(), words)
    op = _long_generation(target, departure.api, tokens, streamed=departure.streamed, prompt=prompt, leave=cue)
    return op, first_s


def _prefill_s(target: Target, exchange: Exchange) -> float:
    """The server's own part of the wait for a first token. A request and its close take equally long to arrive."""
    row = exchange.row
    return max(0.0, (row.first or row.end or 0) - row.sent - target.monitor.round_trip_s)


async def _time_prefill(target: Target, departure: Departure) -> float:
    """From afar, a client that leaves too late has seen no token either, so a like prompt is timed first."""
    twin, _ = _leaver(target, replace(departure, streamed=True), 0)
    return _prefill_s(target, await target.ask(replace(twin, leave=None)))


async def _probe(target: Target, history: History, departure: Departure) -> bool:
    """Returns whether the server let go."""
    prober, baseline, allowance = target.prober, target.baseline, _idle_allowance(target)
    within_s, neighbours, monitor = allowance.release_s, [], target.monitor
    wanted_s = 2.5 * (within_s + monitor.lag_s)
    op, first_s = _leaver(target, departure, wanted_s)
    if departure.early and monitor.round_trip_s > _NEAR_S:
        op = replace(op, leave=Cue("sent", delay=await _time_prefill(target, departure) / 3))
    lasts_s = (promises_of(op).max_tokens or 0) * baseline.gap_s
    if departure.streamed and not departure.early:
        # A write to the closed socket fails at once, so here even a short generation tells.
        within_s = min(within_s, max(_LEAST_TOLERANCE_S, lasts_s / 2))
    if departure.beside_neighbour:
        neighbours.append(prober.start(probes.long_generation(baseline, _long_tokens(target, 2 * wanted_s))))
        with trio.move_on_after(allowance.first_token_s):
            await neighbours[0].output.wait()
    left = await prober.ask(op, allowance.first_token_s + 2 * first_s)
    if departure.early and left.row.chunks:
        # The prefill was quicker than the baseline promised. Now its length is known.
        sooner = Cue("sent", delay=_prefill_s(target, left) / 4)
        again = replace(_leaver(target, departure, wanted_s)[0], leave=sooner)
        left = await prober.ask(again, allowance.first_token_s + 2 * first_s)
    history.append(Probed(history.now(), left))
    # Until the server has taken the request up, its gauges say nothing of it.
    await trio.sleep(max(0.03, left.row.sent + 1.3 * first_s - history.now()))
    held = None
    if left.row.left:
        held = await wait_for_release(target, history, within_s + 3 * first_s, others=len(neighbours))
    if held and neighbours:
        await trio.sleep(_NEIGHBOUR_LINGERS_S)
    was_unseen = held is None and bool(left.row.left) and monitor.latest is None
    exchanges = [left, *await prober.leave(*neighbours)]
    if held:
        held, beside = await with_evidence(target, history, held), exchanges[1].op if neighbours else None
        held = await repeat_trials.with_repeat(target, history, held, wait_for_release, [left.op], beside)
    if target.baseline.shared or was_unseen:
        return False
    there = baseline_on(baseline, op.api)
    runs_to_limit = there.enforces("ignore_eos") or "runs-to-limit" in there.habits
    outlasts = lasts_s >= within_s + monitor.lag_s and runs_to_limit
    history.append(CancelWatched(history.now(), departure, exchanges, held, outlasts))
    if held:
        await repeat_trials.note_what_is_held(target, history)
        return False
    if not neighbours:
        return True
    still_held = await wait_for_release(target, history, allowance.release_s)
    if still_held:
        history.append(IdleWatched(history.now(), still_held, after_load=False))
    return still_held is None


async def _probe_by_capacity(target: Target, history: History, api: Api | None) -> bool:
    """Without gauges: as many streams must start after a wave of clients has left as did before. False if fewer did."""
    baseline, profile, within_s = target.baseline, target.profile, _idle_allowance(target).release_s
    wave = min(_LARGEST_WAVE, profile.hunt.max_concurrency, max(4, int(schedule.peak(profile.load))))
    window_s = 0.5 + 2 * wave * baseline.ttft_s
    # A server may notice that a queued request's client has left only when it has a first token to send.
    within_s += wave * baseline.prompt_tokens.get("chat", 0) * baseline.prefill_s
    tokens = _long_tokens(target, 4 * (within_s + window_s))
    target.status.phase = "checking that capacity comes back after cancels"
    stream = _long_generation(target, api, tokens)
    before, left = await _count_starts(target, wave, stream, wave, window_s)
    if before <= 0:
        return True
    for streamed in True, False:
        if not streamed:
            left = await _leave_whole_replies(target, api, tokens, wave)
        after, _ = await _count_starts(target, wave, stream, before, within_s + window_s)
        if 0 <= after < before:
            after, _ = await _count_starts(target, wave, stream, before, window_s)
        if after < 0:
            break
        counted = CapacityCounted(history.now(), streamed, before, after, within_s, left, api)
        if 0 < after < before:
            # Another client may have taken some slots. If they went to orphans, the next wave takes more.
            if not streamed:
                await _leave_whole_replies(target, api, tokens, wave)
            again, _ = await _count_starts(target, wave, stream, after, within_s + window_s)
            counted = replace(counted, at=history.now(), repeat="held" if 0 <= again < after else "released")
        history.append(counted)
        if after < before:
            return False
    return True


async def _leave_whole_replies(target: Target, api: Api | None, tokens: int, wave: int) -> list[Exchange]:
    leave = Cue("sent", delay=2 * target.baseline.ttft_s + 8 * target.baseline.gap_s + 0.1)
    op = _long_generation(target, api, tokens, streamed=False, leave=leave)
    return [await probe.result() for probe in [target.prober.start(op) for _ in range(wave)]]


async def _count_starts(
    target: Target, wave: int, stream: Op, enough: int, within_s: float
) -> tuple[int, list[Exchange]]:
    """Open long streams and leave them again. Returns how many generated at once, or -1 if that cannot be told."""
    started = [target.prober.start(stream) for _ in range(wave)]

    def generating() -> int:
        return len([probe for probe in started if probe.output.is_set()])

    with trio.move_on_after(within_s):
        while generating() < enough:
            await trio.sleep(0.02)
    count = generating()
    if any(probe.done.is_set() for probe in started):
        count = -1  # One that was refused, or ended by itself, made room for another.
    return count, await target.prober.leave(*started)
