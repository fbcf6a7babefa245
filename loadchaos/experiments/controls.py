"""Does it happen with no other load?"""

from msgspec.structs import replace

from loadchaos.data.events import ControlsBegan, ControlsEnded, SentAlone
from loadchaos.data.op import Cue, Op
from loadchaos.data.questions import DoesItHappenAlone
from loadchaos.store.history import History
from loadchaos.target.target import Target


def alone(op: Op) -> Op:
    return replace(op, start=Cue(), leave=None, read="promptly", follows="", twin="")


async def send_controls(target: Target, history: History, question: DoesItHappenAlone, deadline: float) -> None:
    began = history.now()
    history.append(ControlsBegan(began, question.code, question.cause))
    for sent, op in enumerate(question.ops):
        now = history.now()
        # Past the first few, controls prove nothing unless there is time for all of them.
        rest_s = (len(question.ops) - sent) * (now - began) / sent if sent and sent >= question.at_least else 0
        if sent and now + rest_s > deadline:
            break
        exchange = await target.ask(alone(op), as_is=True)
        history.append(SentAlone(history.now(), exchange))
        if history.judge.controls.recurs(exchange) or exchange.row.outcome != "completed":
            break
    history.append(ControlsEnded(history.now()))
