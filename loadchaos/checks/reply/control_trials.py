"""Does it happen with no other load?"""

import random

from msgspec.structs import replace

from loadchaos import apis
from loadchaos.apis.request import Request
from loadchaos.checks.repeats import send_in_turn
from loadchaos.data.events import ControlsBegan, ControlsEnded, SentAlone
from loadchaos.data.op import Cue, Op
from loadchaos.data.questions import DoesItHappenAlone
from loadchaos.judge.history import History
from loadchaos.target.target import Target


def alone(op: Op) -> Op:
    return replace(op, start=Cue(), leave=None, read="promptly", follows="", twin="")


def uncached(op: Op) -> Op:
    """The op with a new number before its first text or media, so that no prefix cache holds any block of it."""
    turns = apis.turns_of(op)
    if (first := next((at for at, turn in enumerate(turns) if turn.text or turn.media), None)) is None:
        return op
    turns[first] = turns[first].with_prefix(f"{random.randrange(10**6)}. ")
    return apis.changed(op, Request(turns=turns))


async def send_controls(target: Target, history: History, question: DoesItHappenAlone, deadline: float) -> None:
    began = history.now()
    history.append(ControlsBegan(began, question.code, question.cause, question.count, question.peers))

    def goes_on(sent: int) -> bool:
        (needed, all_or_none), now = history.judge.blame.controls.still_needed(), history.now()
        if not needed or now >= deadline:
            return False
        if sent and all_or_none:
            # A part of these controls would prove nothing, so they stop as soon as the rest cannot end in time.
            return now + needed * (now - began) / sent <= deadline
        return True

    async def send(op: Op) -> None:
        exchange = await target.ask(alone(uncached(op) if question.is_fresh else op), as_is=True)
        history.append(SentAlone(history.now(), exchange))

    await send_in_turn(send, question.ops, most=None, goes_on=goes_on)
    history.append(ControlsEnded(history.now()))
