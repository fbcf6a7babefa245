"""Are the small requests that were right at the start still right?"""

import itertools
from math import inf

import trio

from loadchaos.apis import promises_of
from loadchaos.checks.liveness import alive_trials
from loadchaos.checks.liveness.canaries import CONFIRMATIONS, Canaries
from loadchaos.checks.repeats import send_in_turn
from loadchaos.data.events import CanariesEnded, CanaryAsked, CanaryRepeated
from loadchaos.data.exchange import Exchange, answered
from loadchaos.data.op import Op
from loadchaos.judge.history import History
from loadchaos.judge.patience import tries_to_reach_all
from loadchaos.target.target import Target

_EVERY_S = 5.0


async def ask_under_load(target: Target, history: History) -> None:
    """One now and then, until cancelled. They take at most a tenth of one client's time."""
    took_s = 0.0
    for op, _ in itertools.cycle(target.canaries):
        await trio.sleep(max(_EVERY_S, 10 * took_s))
        began, exchange = history.now(), await target.ask(op)
        history.append(CanaryAsked(history.now(), exchange))
        took_s = history.now() - began


async def ask_alone(target: Target, history: History, within_s: float = inf) -> None:
    """The first is always asked, and each of the others if it can end in time."""
    deadline = history.now() + within_s
    for number, (op, answer) in enumerate(target.canaries):
        if number and history.now() + (promises_of(op).max_tokens or 0) * target.baseline.gap_s > deadline:
            continue
        for _ in range(tries_to_reach_all(target.profile.target.replicas)):
            exchange = await target.ask(op)
            history.append(CanaryAsked(history.now(), exchange, answer))
            if history.judge.find_check(Canaries).objection(exchange, answer):
                await _repeat(target, history, op, answer)
                break
    history.append(CanariesEnded(history.now()))


async def _repeat(target: Target, history: History, op: Op, answer: str) -> None:
    replicas = target.profile.target.replicas

    def is_right_again(exchange: Exchange) -> bool:
        # With several replicas, a right answer may have come from another one.
        return replicas == 1 and not history.judge.find_check(Canaries).objection(exchange, answer)

    exchanges = await send_in_turn(target.ask, [op], most=CONFIRMATIONS * replicas, settles=is_right_again)
    if not any(map(answered, exchanges)):
        await alive_trials.confirm_alive(target, history)
    history.append(CanaryRepeated(history.now(), exchanges, answer))
    alive_trials.raise_if_down(history)
