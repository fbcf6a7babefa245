"""Faults injected into the launched server's processes. They are ours; only the server's conduct is judged."""

import signal
from contextlib import suppress

import psutil
import trio

from loadchaos.check.server.ledger import Hit
from loadchaos.data.codes import Code
from loadchaos.data.finding import Confidence, Symptom
from loadchaos.data.record import Incident
from loadchaos.plan import probes
from loadchaos.plan.recipe import ASSUMED_CONTEXT
from loadchaos.supervise import recovery, vitals
from loadchaos.supervise.prober import Probe
from loadchaos.supervise.session import Session

_CLIENTS = 2


def _engine(session: Session) -> psutil.Process | None:
    """The hardest-working process that has no child of its own, leaving out Python's helpers."""
    candidates = []
    for process in session.server.family():
        with suppress(psutil.Error):
            if not process.children() and "resource_tracker" not in " ".join(process.cmdline()):
                candidates.append((sum(process.cpu_times()[:2]), process.pid, process))
    return max(candidates)[2] if candidates else None


async def inject(session: Session, fault: str) -> None:
    session.phase = f"process fault: {fault}"
    allowance, baseline = session.allowance(), session.baseline
    op = probes.long_generation(baseline, min(2000, (baseline.context or ASSUMED_CONTEXT) // 2))
    clients = [session.prober.start(op) for _ in range(_CLIENTS)]
    with trio.move_on_after(allowance.first_token_s):
        await clients[0].output.wait()
    if (victim := _engine(session)) is None:
        await session.prober.leave(*clients)
        session.untested(f"process fault {fault}: the launched server has no process left")
        return
    text = f"loadchaos {'killed' if fault == 'kill' else 'paused'} process {victim.pid} ({victim.name()})"
    session.recorder.append(Incident(session.now(), "fault", text))
    session.say(text)
    session.logbook.watching = False
    await (_kill if fault == "kill" else _pause)(session, victim, clients, allowance.token_gap_s)
    await session.prober.leave(*clients)
    session.tested(f"process fault: {fault}")
    await recovery.restart(session)
    session.recorder.append(Incident(session.now(), "restart", "Restarted after the injected fault"))


def _object(
    session: Session, code: Code, title: str, promise: str, seen: str, confidence: Confidence = "certain"
) -> None:
    symptom = Symptom(code, f"injected: {title}", title, promise, seen, confidence)
    session.ledger.add(Hit(symptom, session.now(), traffic=[], log=session.logbook.tail()))


async def _all_end(clients: list[Probe], within_s: float) -> bool:
    with trio.move_on_after(within_s):
        for client in clients:
            await client.done.wait()
    return all(client.done.is_set() for client in clients)


async def _is_green_over_nothing(session: Session) -> bool:
    return await session.monitor.health() == 200 and not await vitals.serves(session)


async def _kill(session: Session, victim: psutil.Process, clients: list[Probe], within_s: float) -> None:
    killed_at = session.now()
    with suppress(psutil.Error):
        victim.kill()
    ended = await _all_end(clients, within_s)
    green = await _is_green_over_nothing(session)
    while green and session.now() - killed_at < within_s:
        await trio.sleep(0.5)
        green = await _is_green_over_nothing(session)
    waited = f"{session.now() - killed_at:.0f} s after the kill"
    if green:
        seen = f"/health says 200 and nothing is generated, {waited}" + ("" if ended else "; open clients got no error")
        _object(
            session, "crash", "/health stays green over a dead engine", "/health fails when the engine is gone.", seen
        )
    elif not ended and not await vitals.serves(session):
        title, promise = "Open clients get no error when the engine dies", "Open requests fail when the engine is gone."
        _object(session, "hang", title, promise, f"they were still waiting {waited}")


async def _pause(session: Session, victim: psutil.Process, clients: list[Probe], within_s: float) -> None:
    try:
        victim.send_signal(signal.SIGSTOP)
        ended = await _all_end(clients, within_s)
        if await _is_green_over_nothing(session):
            seen = f"/health says 200 after {within_s:.0f} s" + ("" if ended else ", and open clients got no error")
            _object(session, "hang", "/health stays green over a frozen engine", "/health shows a hang.", seen, "hint")
    finally:
        with suppress(psutil.Error):
            victim.send_signal(signal.SIGCONT)
    await session.prober.leave(*clients)
    if (await session.ask(probes.ping(session.baseline))).timed_out and await session.monitor.health() == 200:
        title, promise = "The server does not recover from a pause", "It serves again, or /health says that it cannot."
        _object(session, "hang", title, promise, "no output after the process was resumed, and /health says 200")
