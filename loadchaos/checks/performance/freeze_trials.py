"""Does this request make a stream beside it stand still?"""

import trio

from loadchaos import apis
from loadchaos.checks.performance.freeze import CONFIRMATIONS, Freezes
from loadchaos.checks.reply.control_trials import alone, uncached
from loadchaos.data.events import SentBeside
from loadchaos.data.exchange import Exchange
from loadchaos.data.op import Op
from loadchaos.data.questions import DoesItFreezeOthers
from loadchaos.judge.history import History
from loadchaos.target.target import Target
from loadchaos.traffic import probes


async def send_beside_a_stream(target: Target, history: History, question: DoesItFreezeOthers) -> None:
    op, half_gap_s = apis.with_limit(alone(question.suspect.op), 4), None
    for _ in range(CONFIRMATIONS):
        suspect, bystander = await _send(target, op, question.standstill_s)
        trial = SentBeside(history.now(), suspect, bystander, question.suspect.size, question.standstill_s, half_gap_s)
        if half_gap_s is None and suspect.row.outcome == "completed" and history.judge.find_check(Freezes).froze(trial):
            half = apis.halved(op)
            trial.half_gap_s = half_gap_s = (await _send(target, half, question.standstill_s))[1].longest_gap
        history.append(trial)
        if not history.judge.find_check(Freezes).froze(trial):
            return


async def _send(target: Target, op: Op, standstill_s: float) -> tuple[Exchange, Exchange]:
    """The prompt is new each time, so that the outcome does not depend on what the cache holds."""
    stream = target.prober.start(probes.long_generation(target.baseline, 64 + int(1 / target.baseline.gap_s)))
    with trio.move_on_after(target.allowance().first_token_s):
        await stream.output.wait()
    suspect = await target.ask(uncached(op), as_is=True)
    with trio.move_on_after(target.allowance().token_gap_s + standstill_s):
        await stream.done.wait()
    return suspect, (await target.prober.leave(stream))[0]
