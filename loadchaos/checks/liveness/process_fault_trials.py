"""How does the server behave when its engine's process is killed or paused?"""

import signal
from contextlib import suppress

import psutil
import trio

from loadchaos.checks.liveness import shutdown_trials
from loadchaos.data.events import Disturbed, FaultWatched
from loadchaos.data.exchange import answered, timed_out
from loadchaos.data.record import Incident
from loadchaos.judge.history import History
from loadchaos.target import recovery
from loadchaos.target.prober import Probe
from loadchaos.target.target import Target
from loadchaos.traffic import probes
from loadchaos.traffic.sizes import context_of

_CLIENTS = 2


def _engine(target: Target) -> psutil.Process | None:
    """The hardest-working process that has no child of its own, leaving out Python's helpers."""
    candidates = []
    for process in target.process.family():
        with suppress(psutil.Error):
            if not process.children() and "resource_tracker" not in " ".join(process.cmdline()):
                candidates.append((sum(process.cpu_times()[:2]), process.pid, process))
    return max(candidates)[2] if candidates else None


async def inject(target: Target, history: History, fault: str) -> None:
    target.status.phase = f"process fault: {fault}"
    if fault == "terminate":
        await shutdown_trials.terminate(target, history)
        return
    allowance, baseline = target.allowance(), target.baseline
    op = probes.long_generation(baseline, min(2000, context_of(baseline) // 2))
    clients = [target.prober.start(op) for _ in range(_CLIENTS)]
    with trio.move_on_after(allowance.first_token_s):
        await clients[0].output.wait()
    if (engine := _engine(target)) is None:
        await target.prober.leave(*clients)
        return
    text = f"loadchaos {'killed' if fault == 'kill' else 'paused'} process {engine.pid} ({engine.name()})"
    history.note(Incident(history.now(), "fault", text))
    target.status.messages.append(text)
    history.append(Disturbed(history.now()))
    history.append(
        await (_kill if fault == "kill" else _pause)(target, history, engine, clients, allowance.token_gap_s)
    )
    await target.prober.leave(*clients)
    await recovery.restart(target, history)
    history.note(Incident(history.now(), "restart", "Restarted after the injected fault"))


async def _watch(
    target: Target, history: History, fault: str, clients: list[Probe], began: float, within_s: float
) -> FaultWatched:
    with trio.move_on_after(max(0, began + within_s - history.now())):
        for client in clients:
            await client.done.wait()
    ended = all(client.done.is_set() for client in clients)
    healthy, serves = await target.monitor.health() == 200, answered(await target.ping())
    return FaultWatched(history.now(), fault, history.now() - began, ended, healthy, serves, log=target.log.tail())


async def _kill(
    target: Target, history: History, engine: psutil.Process, clients: list[Probe], within_s: float
) -> FaultWatched:
    began = history.now()
    with suppress(psutil.Error):
        engine.kill()
    while True:
        seen = await _watch(target, history, "kill", clients, began, within_s)
        # The health page gets the whole patience to notice.
        if seen.serves or not seen.healthy or seen.waited_s > within_s:
            return seen
        await trio.sleep(0.5)


async def _pause(
    target: Target, history: History, engine: psutil.Process, clients: list[Probe], within_s: float
) -> FaultWatched:
    try:
        engine.send_signal(signal.SIGSTOP)
        seen = await _watch(target, history, "pause", clients, history.now(), within_s)
    finally:
        with suppress(psutil.Error):
            engine.send_signal(signal.SIGCONT)
    await target.prober.leave(*clients)
    is_silent = timed_out(await target.ask(probes.ping(target.baseline)))
    seen.hangs_after_resume = is_silent and await target.monitor.health() == 200
    return seen
