"""Is the server alive?"""

import trio

from loadchaos.checks.liveness.alive import UNANSWERED_S, Liveness
from loadchaos.checks.liveness.silence import SNAPSHOT_S
from loadchaos.data.errors import InconclusiveError, ServerDownError
from loadchaos.data.events import Examined, Pinged
from loadchaos.data.exchange import Exchange, answered, timed_out
from loadchaos.drive.pool.pool import WorkerPool
from loadchaos.judge.history import History
from loadchaos.judge.view import HOLD_S
from loadchaos.target.target import Target
from loadchaos.traffic import probes

_RETRY_S, _LONGEST_RETRY_S = 0.25, 10.0
_QUICK_LOOK_S = 3.0


def raise_if_down(history: History) -> None:
    if history.judge.is_down:
        raise ServerDownError
    if obstacle := history.judge.find_check(Liveness).obstacle:
        raise InconclusiveError(obstacle)


async def confirm_alive(target: Target, history: History) -> None:
    """With the load stopped, ping until the judge knows. Raises ServerDownError if the server is down."""
    check, since, attempt = history.judge.find_check(Liveness), history.now(), 1
    while True:
        raise_if_down(history)
        exchange = await target.ask(probes.ping(target.baseline))
        if answered(exchange):
            target.process.note_processes()
            if history.judge.has_held_failures:
                await target.monitor.scrape()  # A server that answers now may have died and come back.
        history.append(pinged := Pinged(history.now(), exchange, attempt, since))
        step = check.next_step(pinged)
        if step == "examine":
            history.append(await _examine(target, history, exchange))
        raise_if_down(history)
        if step in ("done", "examine") and not check.waits_for_breaker:
            return
        attempt += 1
        if step == "start again":
            since, attempt = history.now(), 1
        with trio.move_on_after(
            max(_RETRY_S, min(exchange.retry_after, _LONGEST_RETRY_S), (history.now() - since) / 8)
        ):
            while not history.view.exit:
                await trio.sleep(0.02)


async def _examine(target: Target, history: History, ping: Exchange) -> Examined:
    is_silent, is_shed = timed_out(ping), ping.row.outcome == "shed"
    health, before, after = await (target.monitor.health(2) if is_silent else target.monitor.health()), None, None
    with trio.move_on_after(_QUICK_LOOK_S if is_silent or is_shed else 0):
        before = await target.monitor.scrape()
        await trio.sleep(0.5)
        after = await target.monitor.scrape()
    await target.log.catch_up()
    return Examined(history.now(), health, target.process.lost_a_process(), before, after)


async def confirm_alive_under_load(target: Target, history: History, pool: WorkerPool) -> None:
    """The load is paused only if a ping fails too, and still nothing has output."""
    exchange = await target.prober.ask(probes.ping(target.baseline), HOLD_S)
    if (
        not (answered(exchange) or timed_out(exchange))
        and history.now() - history.view.round.last_output > UNANSWERED_S
    ):
        with pool.paused():
            await trio.sleep(SNAPSHOT_S / 2)  # The workers need this long to report what is still open.
            await confirm_alive(target, history)
