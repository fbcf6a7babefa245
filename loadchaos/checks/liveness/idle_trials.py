"""Does the server go idle once its clients are gone?"""

from math import inf

import trio
from msgspec.structs import replace

from loadchaos.checks.liveness import canary_trials, repeat_trials
from loadchaos.checks.liveness.release import KV_LEAK
from loadchaos.checks.liveness.suspicions import ORPHAN
from loadchaos.data.errors import ServerDownError
from loadchaos.data.events import Held, IdleWatched, KvWatched, StrangersSeen
from loadchaos.data.record import Gauges
from loadchaos.judge.gauges import KV_NOISE, shows_other_clients
from loadchaos.judge.history import History
from loadchaos.judge.view import can_watch
from loadchaos.target.metrics import LEASE_S, read_lease_s
from loadchaos.target.target import Target
from loadchaos.traffic import probes
from loadchaos.traffic.sizes import context_of

_FIRST_POLL_S, _LAST_POLL_S = 0.05, 2.0
"""Polls thin out, because some servers notice a disconnect only in a second with no other request."""
_SETTLED_POLL_S = 0.5
"""In the shorter polls at the start, our own last prompts may still be counted."""
_CANARIES_S = 1.0
_LEASE_MARGIN_S = 2.0
"""The lease of the last ping begins only when that is answered."""


async def watch_after_load(target: Target, history: History) -> bool:
    """Returns whether the server is idle, as far as can be seen."""
    view, within_s = history.view, target.allowance().release_s
    await target.log.catch_up()
    by_gauges = can_watch(view) or view.gauges_show("live-gauge")
    if not by_gauges and (view.baseline.shared or target.log.counts is None or target.profile.target.replicas > 1):
        return True
    watch: repeat_trials.Watch = wait_for_release if by_gauges else _wait_by_log
    held = await watch(target, history, within_s)
    if held:
        held = await with_evidence(target, history, held)
        # Ruling out another client takes half a minute, and far longer on a poisoned server, whose replies never end.
        try:
            await canary_trials.ask_alone(target, history, _CANARIES_S)
        except ServerDownError:
            history.append(IdleWatched(history.now(), replace(held, repeat="unseen")))
            raise
        held = await repeat_trials.with_repeat(
            target, history, held, watch, repeat_trials.suspects_of_the_load(target, history)
        )
    if view.baseline.shared or (by_gauges and held is None and target.monitor.latest is None):
        return True
    history.append(IdleWatched(history.now(), held))
    if held:
        is_idle_now = await repeat_trials.note_what_is_held(target, history)
        return is_idle_now and not history.judge.is_proven(ORPHAN)
    await _watch_kv(target, history, within_s)
    return True


async def wait_for_release(target: Target, history: History, within_s: float, *, others: float = 0) -> Held | None:
    """Wait until the server works on no more than `others` requests. None if it does, or cannot be seen."""
    view, monitor, began = history.view, target.monitor, history.now()
    by_gauge, by_counter = view.gauges_show("live-gauge"), view.gauges_show("live-counter") and not others
    lag_s = monitor.lag_s
    pause_s = _FIRST_POLL_S
    if lag_s or not by_gauge:
        pause_s = max(pause_s, 8 * target.baseline.gap_s)  # Some tokens must fit between two readings.
    readings: list[tuple[Gauges, Gauges]] = []

    def excess(gauges: Gauges) -> float:
        return (gauges.busy or 0) - view.gauges.stuck - others

    def is_released(gauges: Gauges, *, stands_still: bool = False) -> bool:
        if not by_gauge:
            return stands_still
        # A lagging gauge may not have counted the request yet. It is believed once it must have, or if nothing runs.
        is_fresh = view.gauges.last_at - began >= lag_s or stands_still
        return excess(gauges) <= 0 and is_fresh

    while True:
        before = await monitor.scrape()
        if before is None or is_released(before):
            break
        scraped_at = history.now()
        await trio.sleep(min(pause_s, max(0.5, began + within_s - scraped_at)))
        after = await monitor.scrape()
        if after is None:
            break
        speed = ((after.generated or 0) - (before.generated or 0)) / (history.now() - scraped_at)
        if is_released(after, stands_still=by_counter and speed == 0):
            break
        if pause_s > _SETTLED_POLL_S:
            readings.append((before, after))
        else:
            readings.append((before, replace(after, prompted=before.prompted)))
        pause_s = min(_LAST_POLL_S, 2 * pause_s)
        if by_gauge and not others and pause_s > 2 * _FIRST_POLL_S:
            # A gauge may be stale until one more request finishes.
            await target.prober.ask(probes.ping(target.baseline), within_s)
        if history.now() - began > within_s + lag_s:
            last = await monitor.scrape() if by_gauge else after
            if shows_other_clients(readings):
                history.append(StrangersSeen(history.now()))
                break
            if last and (excess(last) > 0 or not by_gauge):
                # A router without a token counter shows only that it keeps a place, and not that anything generates.
                unknown = 0 if view.gauges.of_router else None
                return Held(max(1, excess(last)), history.now() - began, speed if by_counter else unknown)
    return None


async def with_evidence(target: Target, history: History, held: Held) -> Held:
    """Where nothing is generated, the gauge may only be stale. It is not if it counts one more request of ours."""
    held, before = replace(held, log=target.log.tail()), history.view.gauges.last
    if held.tokens_per_s != 0 or before is None:
        return held
    lasts_s = 1 + target.monitor.lag_s + 2 * target.monitor.round_trip_s
    tokens = min(32 + int(lasts_s / target.baseline.gap_s), context_of(target.baseline) // 2)
    probe = target.prober.start(probes.long_generation(target.baseline, tokens))
    responds = False
    with trio.move_on_after(target.allowance().first_token_s + lasts_s):
        while not (responds or probe.done.is_set()):
            during = await target.monitor.scrape()
            responds = during is not None and (during.busy or 0) > (before.busy or 0)
            await trio.sleep(_FIRST_POLL_S)
    await target.prober.leave(probe)
    return replace(held, gauge_responds=responds)


async def _watch_kv(target: Target, history: History, release_s: float) -> None:
    """Only where the baseline saw the gauge go back, since elsewhere it counts the prefix cache too."""
    view, monitor = history.view, target.monitor
    # The profile's own patience is a promise, and a leak that is already proven needs no second long wait.
    is_proven = history.judge.is_proven(KV_LEAK)
    lease_s, within_s = 0.0, release_s
    if not (view.profile.patience.drain or is_proven):
        lease_s = read_lease_s(*monitor.pages)
    if lease_s:
        within_s += min(lease_s, LEASE_S) + _LEASE_MARGIN_S
    began = idle_at = history.now()
    own = 0.0
    while view.gauges_show("kv-empties") and monitor.latest and not view.gauges.stuck:
        gauges = monitor.latest
        in_use, waited_s = max(0, (gauges.kv or 0) - own), history.now() - began
        is_back = in_use - view.gauges.stuck_kv <= KV_NOISE
        if is_back or (waited_s > within_s and not gauges.busy):
            if lease_s and not is_back:
                # An engine may end its leases only when it next has work.
                own = await _ping(target, gauges)
                after = await monitor.scrape() or gauges
                in_use = min(in_use, max(0, (after.kv or 0) - own))
            history.append(KvWatched(history.now(), in_use, waited_s, lease_s))
            return
        if not gauges.busy:
            idle_at = history.now()
        elif history.now() - idle_at > release_s:
            return  # Another client has come, and the blocks are its own.
        if waited_s < release_s:  # A ping refreshes a stale gauge, but its own blocks may be leased anew.
            own = await _ping(target, gauges)
        await trio.sleep(min(1, 0.1 + history.now() - began))
        await monitor.scrape()


async def _ping(target: Target, gauges: Gauges) -> float:
    """Returns the share of the KV cache that the gauge may go on showing for this request."""
    baseline = target.baseline
    ping = (await target.ask(probes.ping(baseline))).row
    if not gauges.lag_steps:
        return 0.0
    # A gauge that lags is written during the ping, and so goes on showing the ping's blocks or Mamba state.
    if not baseline.kv_tokens:
        return target.monitor.kv_of_one_request
    tokens = ping.prompt_tokens + ping.tokens + baseline.block_tokens
    return max(target.monitor.kv_of_one_request, tokens / baseline.kv_tokens)


async def _wait_by_log(target: Target, history: History, within_s: float, *, others: float = 0) -> Held | None:
    """Status lines come every few seconds while a server is busy, and stop when it is idle."""
    log, began, least = target.log, history.now(), inf
    last = history.view.traffic.ended[-1].row
    left_at = (last.end or 0) if last.left else -inf
    while log.counts:
        at, busy = log.counts[0], log.counts[1].busy or 0
        if log.shows_strangers or (at > began and busy > least):
            history.append(StrangersSeen(history.now()))
            break
        if at > began:
            least = busy
        excess = busy - history.view.gauges.stuck - others
        # A line from before our last client left says nothing of its request.
        is_fresh = at > left_at or history.now() - left_at > log.period_s
        if is_fresh and (excess <= 0 or history.now() - at > log.period_s):
            break
        if at - began > within_s:
            return Held(excess, at - began)
        await trio.sleep(0.1)
    return None
