"""Two computations of a reply disagree. Which of them do further ones on the idle server bear out?

They all run alone, since a batch is what a fault of concurrency can reach. Scorings are cut and padded, so that they
take other kernels and chunks, and a position that is unstable can show it.
"""

from collections.abc import Callable

from loadchaos import apis
from loadchaos.apis.sampling import sampling_of
from loadchaos.checks.computation.recompute_trials import Recomputer
from loadchaos.checks.repeats import send_in_turn
from loadchaos.data.events import RepeatedAlone
from loadchaos.data.exchange import Exchange
from loadchaos.data.op import Op
from loadchaos.data.questions import WhichIsRight
from loadchaos.judge.history import History
from loadchaos.target.target import Target

_LEAST = 3
_PADDINGS = (0, 1, 17, 50)
_PAST_THE_FIRST = 40
"""Of a long reply, only so many tokens after the worst one are generated again."""


async def settle(
    target: Target, history: History, recomputer: Recomputer, question: WhichIsRight, within_s: float
) -> None:
    deadline, exchange, deviation = history.now() + within_s, question.exchange, question.deviation

    def has_time(sent: int) -> bool:
        return history.now() < deadline

    def shortened(op: Op) -> Op:
        limit = max(deviation.position + _PAST_THE_FIRST, target.baseline.dialect_on(op.api).least_limit)
        is_longer = (apis.promises_of(op).max_tokens or limit + 1) > limit
        return apis.with_limit(op, limit) if deviation.sizes and is_longer else op

    async def repeat(make_op: Callable[[int], Op | None], least: int, most: int) -> list[Exchange]:
        async def send(number: int) -> Exchange | None:
            op = make_op(number)
            return await recomputer.send(op, is_idle=True) if op else None

        sent = await send_in_turn(send, range(most), least=least, most=most, goes_on=has_time)
        return [each for each in sent if each]

    def scoring_op(number: int) -> Op | None:
        if not deviation.sizes:
            return recomputer.scoring_op(exchange)
        return recomputer.scoring_op(exchange, max(deviation.sizes) + 1 + _PADDINGS[number % len(_PADDINGS)])

    # A cold run may overwrite what is wrong in the cache, so the cache is asked first.
    warm, can_resend = None, recomputer.can_resend(exchange) or question.again is exchange
    is_repeatable = can_resend and sampling_of(exchange.op).is_repeatable
    if deviation.sizes and can_resend and recomputer.means.cold_field:
        warm = await recomputer.send(shortened(recomputer.resend_op(exchange, cache={})), is_idle=True)
    is_scored, repeats = bool(question.again.op.scores_from), list[Exchange]()
    if is_scored:
        repeats += await repeat(scoring_op, _LEAST, question.repeats if deviation.sizes else _LEAST)
    if is_scored and deviation.sizes:
        repeats += await repeat(lambda _: shortened(recomputer.resend_op(exchange)), 1, int(is_repeatable))
    elif can_resend:
        streams = [apis.promises_of(each.op).streamed for each in (exchange, question.again)]
        # A witness's reference was sent the same way, and a scoring has no way of its own.
        ways = 2 if streams[0] != streams[1] and not is_scored and not deviation.sizes else 1

        def resend_op(number: int) -> Op:
            return shortened(recomputer.resend_op(exchange, other_way=number % ways == 1))

        repeats += await repeat(resend_op, ways * _LEAST, max(ways * _LEAST, question.repeats))
    history.append(RepeatedAlone(history.now(), question.subject, repeats, warm))
