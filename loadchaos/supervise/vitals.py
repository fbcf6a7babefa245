"""Is the server alive? If not, what became of it?"""

import re
from math import ceil, log

import trio

from loadchaos.check.reply.envelope import KEY_STATUSES, gist
from loadchaos.check.server.ledger import Hit
from loadchaos.data.codes import Code
from loadchaos.data.errors import InconclusiveError
from loadchaos.data.exchange import clip
from loadchaos.data.finding import Symptom
from loadchaos.plan import probes
from loadchaos.supervise.prober import Result
from loadchaos.supervise.session import Session
from loadchaos.target.log_reader import sounds_fatal

_RETRY_S, _MIN_TRIES = 0.25, 6
_FAILING_S, _RATE_WINDOW_S = 2.5, 70.0
_TOO_MANY_AT_ONCE = re.compile(r"(?i)concurren|parallel|in.flight|simultaneous|overload|queue|slot|busy")
_ALLOTMENT = re.compile(r"(?i)billing|budget|credit|per (hour|day)|hourly|daily|insufficient")
_LIVES = "The server lives through valid requests and clients that leave."


class Down(Exception):
    """The server can no longer be tested as it is."""

    def __init__(self, hit: Hit) -> None:
        self.hit = hit


def tries_to_reach_all(session: Session) -> int:
    """How many probes reach a given replica behind a random balancer, 19 times out of 20."""
    replicas = session.profile.target.replicas
    return 1 if replicas == 1 else ceil(log(0.05) / log(1 - 1 / replicas))


async def serves(session: Session) -> bool:
    """One quick look, with no verdict."""
    within_s = max(3, 10 * session.baseline.ttft_s)
    return (await session.prober.ask(probes.ping(session.baseline), within_s)).answered


def raise_if_known_dead(session: Session) -> None:
    """The signs that need no probe."""
    if session.server.exit:
        raise _crash(session, f"the process {session.server.exit}")
    if restart := session.monitor.restart:
        raise _crash(session, f"it restarted: {restart[1]}", not_before=restart[0])


async def confirm_alive(session: Session) -> None:
    """With the load stopped, the server answers a small request, or `Down` says why not."""
    began, tries, refused = session.now(), 0, False
    while True:
        raise_if_known_dead(session)
        result = await session.ask(probes.ping(session.baseline))
        tries += 1
        if result.answered:
            await _rule_out_restart(session, refused=refused)
            session.server.note_processes()
            session.ledger.release(before=result.exchange.row.sent)
            return
        exchange = result.exchange
        if session.recorder.in_flight and (result.timed_out or exchange.row.outcome == "shed"):
            return  # Our own open requests may fill it. Their silence is judged by itself.
        refused |= exchange.ending == "refused"
        if exchange.row.status in KEY_STATUSES:
            raise InconclusiveError(f"the server began to refuse the key during the run ({_words(result)})")
        if result.timed_out and tries >= min(3, tries_to_reach_all(session)):
            raise await _silent(session, session.now() - began)
        enough = tries >= _MIN_TRIES * tries_to_reach_all(session)
        if enough and session.now() - began > _patience_s(session, result):
            raise await _failing(session, result, began)
        with trio.move_on_after(max(_RETRY_S, min(exchange.retry_after, 10), (session.now() - began) / 8)):
            while not session.server.exit:
                await trio.sleep(0.02)


def _patience_s(session: Session, result: Result) -> float:
    """A refusal for overload may be right for a while: the server drains, or a rate limit's window passes."""
    exchange = result.exchange
    if exchange.row.outcome != "shed":
        return _FAILING_S
    error = exchange.reply.error
    is_rate = exchange.retry_after > 5 or (error and error.code == 429 and not _TOO_MANY_AT_ONCE.search(error.message))
    return session.profile.patience.drain or (_RATE_WINDOW_S if is_rate else session.allowance().release_s + 4)


async def _rule_out_restart(session: Session, *, refused: bool) -> None:
    """A server that answers now may have died and come back."""
    if held := session.ledger.held:
        await session.monitor.scrape()
        cut = any(hit.symptom.code == "stream-cut" for hit in held)
        refused |= any(hit.symptom.cause == "connect" for hit in held)
        if cut and refused and session.profile.target.replicas == 1:
            session.monitor.restart = session.monitor.restart or (
                0,
                "it cut its clients off, refused others, and came back",
            )
    raise_if_known_dead(session)


def _words(result: Result) -> str:
    exchange = result.exchange
    if error := exchange.reply.error:
        return f"HTTP {error.code or exchange.row.status}: {clip(error.message, 300)}"
    return exchange.trouble or (result.symptom.seen if result.symptom else "no output")


async def _failing(session: Session, result: Result, began: float) -> Exception:
    exchange, words = result.exchange, _words(result)
    if exchange.ending == "local":
        return InconclusiveError(f"the tester cannot connect: {words}")
    if not exchange.row.status:
        return _crash(session, f"it stopped answering: {words}")
    health = await session.monitor.health()
    code, lasted = (
        exchange.reply.error.code if exchange.reply.error else 0,
        f"{session.now() - began:.0f} s after the load stopped",
    )
    if exchange.row.outcome == "shed" and session.baseline.shared:
        return InconclusiveError(f"other clients keep the server too busy to answer ({words})")
    if code == 429:
        if _ALLOTMENT.search(words) or exchange.retry_after > _RATE_WINDOW_S:
            return InconclusiveError(f"the key's allotment is used up ({words})")
        promise, title = "An idle server has room for one request.", "An idle server still refuses for overload"
        return _outage(session, "leak", "quota", title, promise, f"{words}, {lasted}")
    held = session.ledger.held
    broke_streams = any(hit.visit and hit.visit.row.chunks for hit in held if hit.at >= _onset(session))
    unhealthy = session.baseline.enforces("health") and health != 200
    is_dead = broke_streams or unhealthy or code == 502 or session.server.lost_a_process() or sounds_fatal(words)
    if is_dead or session.logbook.account(_onset(session) - 2):
        return _crash(session, f"every request fails ({words}); /health {_health_words(health)}")
    title = (
        "An outage: the idle server refuses every request"
        if code == 503
        else "Every request now fails, even a small one"
    )
    return _outage(
        session, "poisoned", gist(words), title, "A request that worked at the start still works.", f"{words}, {lasted}"
    )


def _health_words(status: int) -> str:
    return f"says {status}" if status else "does not answer"


async def _silent(session: Session, waited_s: float) -> Down:
    if session.server.lost_a_process() or session.logbook.account(session.recorder.pulse.last_output - 2):
        return _crash(session, f"its engine is gone, and /health {_health_words(await session.monitor.health(2))}")
    health, before, after = await session.monitor.health(2), None, None
    with trio.move_on_after(3):
        before = await session.monitor.scrape()
        await trio.sleep(0.5)
        after = await session.monitor.scrape()
    seen = f"no output for {waited_s:.0f} s with no other client; /health {_health_words(health)}"
    seen += f"; it reports {after.running:.0f} running" if after and after.running is not None else ""
    if before and after and (after.generated or 0) > (before.generated or 0) and after.running:
        if not session.baseline.shared:
            title, promise = (
                "The server is so busy for clients that left that it serves nobody",
                "A cancel frees its slot.",
            )
            return _outage(session, "orphan", "idle", title, promise, f"{seen}, and keeps generating")
        raise InconclusiveError(f"other clients keep the server too busy to answer ({seen})")
    if (known := session.ledger.cases.get(("orphan", "idle"))) and known.finding.last_at > session.ledger.healthy_since:
        # The orphans that were just found have taken every slot: one cause, one finding.
        return _outage(session, "orphan", "idle", known.finding.title, known.finding.promised, seen)
    title, promise = "The server accepts requests and finishes none", "An idle server answers a small request."
    return _outage(session, "hang", "hang", title, promise, seen, at=session.recorder.pulse.last_output)


def _onset(session: Session, not_before: float = 0.0) -> float:
    """When the failures began that nothing has been served since."""
    failures = [hit.at for hit in session.ledger.held if hit.visit and hit.at >= not_before]
    served = not_before or session.recorder.traffic.newest_served
    refusing = session.recorder.pulse.unanswered_since
    moments = [at for at in failures if at >= served] or ([] if session.server.exit else failures)
    moments += [refusing] if refusing is not None and not moments else []
    exited = [session.now() - (trio.current_time() - session.server.exited_at)] if session.server.exit else []
    return min(moments + exited, default=session.now())


def _outage(session: Session, code: Code, cause: str, title: str, promise: str, seen: str, at: float = 0) -> Down:
    return Down(Hit(Symptom(code, cause, title, promise, seen), at or _onset(session), log=session.logbook.tail()))


def _crash(session: Session, seen: str, not_before: float = 0.0) -> Down:
    at, how, log = _onset(session, not_before), session.server.exit, session.logbook.tail()
    cause, title = how or "gone", f"The server {how}" if how else "The server or its engine died"
    if seen.startswith("it restarted"):
        cause, title = "restarted", "The server restarted"
    if account := session.logbook.account(min(at, session.recorder.pulse.last_output) - 2):
        logged_at, entry, log = account
        at, cause, title = min(at, logged_at), entry.signature, f"The server crashed: {clip(entry.line.strip(), 140)}"
    return Down(Hit(Symptom("crash", cause, title, _LIVES, seen), at, log=log))
