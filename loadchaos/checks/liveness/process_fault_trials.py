"""How does the server behave when its engine's process is killed or paused?"""

import trio

from loadchaos.actions.actions import Actions
from loadchaos.actions.open_action import OpenAction
from loadchaos.checks.liveness import shutdown_trials
from loadchaos.data.events import FaultWatched
from loadchaos.data.exchange import answered, timed_out
from loadchaos.data.record import Incident
from loadchaos.judge.history import History
from loadchaos.target.prober import Probe
from loadchaos.target.target import Target
from loadchaos.traffic import probes
from loadchaos.traffic.sizes import context_of

_CLIENTS = 2


async def inject(target: Target, history: History, actions: Actions, fault: str) -> None:
    target.status.phase = f"process fault: {fault}"
    if fault == "terminate":
        await shutdown_trials.terminate(target, history, actions)
        return
    allowance, baseline = target.allowance(), target.baseline
    op = probes.long_generation(baseline, min(2000, context_of(baseline) // 2))
    clients = [target.prober.start(op) for _ in range(_CLIENTS)]
    with trio.move_on_after(allowance.first_token_s):
        await clients[0].output.wait()
    if target.process.engine() is None:
        await target.prober.leave(*clients)
        return
    async with actions.injected("kill" if fault == "kill" else "freeze", to="engine") as action:
        if fault == "kill":
            history.append(await _after_kill(target, history, clients, allowance.token_gap_s))
        else:
            history.append(await _after_pause(target, history, action, clients, allowance.token_gap_s))
        await target.prober.leave(*clients)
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


async def _after_kill(target: Target, history: History, clients: list[Probe], within_s: float) -> FaultWatched:
    began = history.now()
    while True:
        seen = await _watch(target, history, "kill", clients, began, within_s)
        # The health page gets the whole patience to notice.
        if seen.serves or not seen.healthy or seen.waited_s > within_s:
            return seen
        await trio.sleep(0.5)


async def _after_pause(
    target: Target, history: History, freeze: OpenAction, clients: list[Probe], within_s: float
) -> FaultWatched:
    seen = await _watch(target, history, "pause", clients, history.now(), within_s)
    await freeze.undo()
    await target.prober.leave(*clients)
    is_silent = timed_out(await target.ask(probes.ping(target.baseline)))
    seen.hangs_after_resume = is_silent and await target.monitor.health() == 200
    return seen
