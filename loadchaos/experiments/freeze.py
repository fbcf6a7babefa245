"""Does this request make a stream beside it stand still?"""

import trio

from loadchaos import apis
from loadchaos.check.server.freeze import CONFIRMATIONS
from loadchaos.data.events import SentBeside
from loadchaos.data.questions import DoesItFreezeOthers
from loadchaos.experiments.controls import alone
from loadchaos.plan import probes
from loadchaos.store.history import History
from loadchaos.target.target import Target


async def send_beside_a_stream(target: Target, history: History, question: DoesItFreezeOthers) -> None:
    baseline = target.baseline
    for _ in range(CONFIRMATIONS):
        stream = target.prober.start(probes.long_generation(baseline, 64 + int(1 / baseline.gap_s)))
        with trio.move_on_after(target.allowance().first_token_s):
            await stream.output.wait()
        suspect = await target.ask(apis.with_limit(alone(question.suspect.op), 4), as_is=True)
        with trio.move_on_after(target.allowance().token_gap_s + question.standstill_s):
            await stream.done.wait()
        (bystander,) = await target.prober.leave(stream)
        history.append(
            trial := SentBeside(history.now(), suspect, bystander, question.suspect.size, question.standstill_s)
        )
        if not history.judge.freezes.froze(trial):
            return
