"""Does the server let go of requests that nobody waits for?"""

from dataclasses import dataclass

import trio

from loadchaos.check.server.ledger import Hit
from loadchaos.data.finding import Confidence, Symptom
from loadchaos.data.record import Gauges
from loadchaos.plan import probes
from loadchaos.supervise.session import Session

RELEASE_PROMISE = "A request is dropped when its client leaves, and its slot is freed."
_FIRST_POLL_S, _LAST_POLL_S = 0.05, 2.0
"""Polls thin out, because some servers notice a disconnect only in a quiet second."""
_KV_NOISE, _KV_CERTAIN = 0.0005, 0.005


@dataclass
class Held:
    """What a server still has in hand, past all patience."""

    requests: float
    waited_s: float
    tokens_per_s: float | None
    """None when its counter cannot tell."""

    @property
    def words(self) -> str:
        speed = f", generating {self.tokens_per_s:.0f} tokens/s" if self.tokens_per_s else ""
        return f"{self.requests:.0f} still running{speed} {self.waited_s:.0f} s later"


def can_watch(session: Session, *, beside_others: bool = False) -> bool:
    habits = session.baseline.habits
    return "live-gauge" in habits or ("live-counter" in habits and not beside_others)


async def wait_for_release(session: Session, within_s: float, *, others: int = 0) -> Held | None:
    """Wait until the server works on nothing but our `others` open requests. None if it does, or cannot be seen."""
    monitor, habits, began = session.monitor, session.baseline.habits, session.now()
    by_gauge, strangers = "live-gauge" in habits, 0
    pause_s = max(_FIRST_POLL_S, 0 if by_gauge else 8 * session.baseline.gap_s)

    def excess(gauges: Gauges) -> float:
        return (gauges.busy or 0) - monitor.stuck - others

    while (before := await monitor.scrape()) and not (by_gauge and excess(before) <= 0):
        scraped_at = session.now()
        await trio.sleep(min(pause_s, max(0.5, began + within_s - scraped_at)))
        if (after := await monitor.scrape()) is None:
            break
        speed = ((after.generated or 0) - (before.generated or 0)) / (session.now() - scraped_at)
        if excess(after) <= 0 if by_gauge else speed == 0:
            break
        if not others and (strangers := strangers + _shows_strangers(before, after, pause_s)) >= 2:
            _yield_to_strangers(session)
            break
        pause_s = min(_LAST_POLL_S, 2 * pause_s)
        if by_gauge and not others and pause_s > 2 * _FIRST_POLL_S:
            # A gauge may be stale until one more request finishes.
            await session.prober.ask(probes.ping(session.baseline), within_s)
        if session.now() - began > within_s:
            last = await monitor.scrape() if by_gauge else after
            if last and (excess(last) > 0 or not by_gauge):
                can_tell = "live-counter" in habits and not others
                return Held(max(1, excess(last)), session.now() - began, speed if can_tell else None)
    return None


def _shows_strangers(before: Gauges, after: Gauges, apart_s: float) -> bool:
    """We sent nothing in between, so new requests and new prompts are somebody else's."""
    prompted = (after.prompted or 0) > (before.prompted or 0) and not before.waiting and apart_s > 0.5
    return prompted or (after.busy or 0) > (before.busy or 0)


async def objection(session: Session, held: Held, title: str, when: str, promise: str = RELEASE_PROMISE) -> Symptom:
    """An orphan if the server generates for it; a leak if it only keeps the slot."""
    if held.tokens_per_s != 0:
        return Symptom("orphan", "idle", title, promise, f"{when}; {held.words}")
    confidence: Confidence = "certain" if await _gauge_responds(session) else "hint"
    title = "Slots stay taken with no client and no generation"
    return Symptom("leak", "slots", title, RELEASE_PROMISE, f"{when}; {held.words}", confidence)


def _yield_to_strangers(session: Session) -> None:
    session.baseline.shared = True
    session.monitor.distrust()
    session.untested(f"orphans and leaks after {session.now():.0f} s: other clients began to use the server")


async def settle(session: Session) -> bool:
    """After a load, with no client left. Returns whether the server is idle."""
    since, allowance = session.recorder.pulse.last_output, session.allowance()
    at = max((visit.row.end or 0 for visit in session.recorder.traffic.ended if not visit.row.probe), default=since)
    held = await (wait_for_release if can_watch(session) else _wait_by_log)(session, allowance.release_s)
    if held is None:
        await _check_kv(session, at, allowance.release_s)
        return True
    cancelled = session.recorder.pulse.tally.cancelled
    title = "The server keeps generating after " + ("its clients are gone" if cancelled else "it has answered")
    promise = RELEASE_PROMISE if cancelled else "Generation ends with the reply."
    symptom = await objection(session, held, title, "no client is left", promise)
    session.ledger.add(Hit(symptom, at, log=session.logbook.tail()))
    session.monitor.stuck += held.requests
    return False


def finds_orphan_under_script(session: Session) -> bool:
    """A script has few clients, so the server's count can be held against ours while it runs."""
    monitor, traffic = session.monitor, session.recorder.traffic
    is_fresh = session.now() - session.recorder.pulse.last_output < 1 and not session.prober.busy
    if "live-gauge" not in session.baseline.habits or not monitor.last or not is_fresh:
        return False
    within_s = session.allowance().release_s
    clients = sum(visit.op.choices for visit in traffic.since(monitor.last_at - within_s) if not visit.row.probe)
    excess = (monitor.last.busy or 0) - monitor.stuck - clients
    left = next((each for each in traffic.ended if each.row.left and each.row.round == session.ledger.round), None)
    if excess <= 0 or left is None:
        return False
    seen = f"{excess:.0f} more running than there were clients in the last {within_s:.0f} s"
    symptom = Symptom("orphan", "idle", "The server keeps working for a client that left", RELEASE_PROMISE, seen)
    session.ledger.add(Hit(symptom, left.row.end or 0, left))
    return True


async def _gauge_responds(session: Session) -> bool:
    """A gauge that counts one more request of ours is not stale, so what else it counts is there."""
    monitor, before = session.monitor, session.monitor.last
    probe = session.prober.start(probes.long_generation(session.baseline, 32 + int(1 / session.baseline.gap_s)))
    with trio.move_on_after(session.allowance().first_token_s):
        while not probe.done.is_set():
            if (during := await monitor.scrape()) and before and (during.busy or 0) > (before.busy or 0):
                await session.prober.leave(probe)
                return True
            await trio.sleep(_FIRST_POLL_S)
    await session.prober.leave(probe)
    return False


async def _check_kv(session: Session, at: float, within_s: float) -> None:
    """Only where the baseline saw the gauge go back: elsewhere it counts the prefix cache too."""
    monitor, began = session.monitor, session.now()
    while "kv-empties" in session.baseline.habits and (gauges := monitor.last) and not monitor.stuck:
        if (excess := (gauges.kv or 0) - monitor.stuck_kv) <= _KV_NOISE:
            return
        if session.now() - began > within_s:
            seen = (
                f"{gauges.kv:.2%} in use {within_s:.0f} s after the last request, against {monitor.stuck_kv:.2%} before"
            )
            title, promise = "The KV cache is not given back", "An idle server holds no KV blocks, as at the start."
            confidence: Confidence = "certain" if (gauges.kv or 0) >= _KV_CERTAIN and excess > 0 else "hint"
            session.ledger.add(Hit(Symptom("leak", "kv", title, promise, seen, confidence), at))
            monitor.stuck_kv = gauges.kv or 0
            return
        await session.ask(probes.ping(session.baseline))
        await trio.sleep(min(1, 0.1 + session.now() - began))
        await monitor.scrape()


async def _wait_by_log(session: Session, within_s: float) -> Held | None:
    """Status lines come every few seconds while a server is busy, and stop when it is idle."""
    logbook, began = session.logbook, session.now()
    if session.baseline.shared or logbook.counts is None or session.profile.target.replicas > 1:
        return None
    least = float("inf")
    while True:
        at, counts = logbook.counts
        if logbook.shows_strangers or (at > began and (counts.busy or 0) > least):
            _yield_to_strangers(session)
            return None
        least = counts.busy or 0 if at > began else least
        if not counts.busy or counts.busy <= session.monitor.stuck or session.now() - at > logbook.period_s:
            return None
        if at - began > within_s:
            return Held(counts.busy - session.monitor.stuck, at - began, None)
        await trio.sleep(0.1)
