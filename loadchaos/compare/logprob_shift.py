"""Do two servers compute the same logprobs, as far as their own batching lets one tell?"""

import random
from statistics import median

import trio

from loadchaos import apis
from loadchaos.data.exchange import Exchange
from loadchaos.data.op import Op
from loadchaos.data.upgrade import LogprobShift
from loadchaos.judge import noise
from loadchaos.judge.deviation import deviation
from loadchaos.target.target import Target
from loadchaos.traffic.witnesses import Family, Options

_PROMPTS, _AT_ONCE, _TOKENS = 8, 4, 6


async def measure(new: Target, old: Target) -> LogprobShift | None:
    """None if a server gives no logprobs, or cannot decode greedily."""
    if new.baseline.why_not_greedy or old.baseline.why_not_greedy:
        return None
    rng, caps = random.Random(new.profile.seed), new.profile.hunt
    families = (Family(-1, rng, new.baseline, caps) for _ in range(_PROMPTS))
    ops = [apis.with_limit(each.member(0, Options(cold_field=""), plain=True).op, _TOKENS) for each in families]
    alone, limits = list[list[Exchange]](), list[float]()
    for target in new, old:
        target.status.phase = "measuring logprobs, to compare them with the other server's"
        if not (first := await target.ask(ops[0])).reply.first.logprobs:
            return None
        alone.append([first, *[await target.ask(op) for op in ops[1:]]])
        batched = [each for at in range(0, _PROMPTS, _AT_ONCE) for each in await _together(target, ops[at:][:_AT_ONCE])]
        limits.append(noise.limit_for(_shifts(alone[-1], batched)))
    shifts, limit = _shifts(*alone), max(limits)
    return LogprobShift(len(shifts), sum(each > limit for each in shifts), median(shifts), limit) if shifts else None


def _shifts(ones: list[Exchange], others: list[Exchange]) -> list[float]:
    return [shift for pair in zip(ones, others, strict=True) if (shift := deviation(*pair).shift) is not None]


async def _together(target: Target, ops: list[Op]) -> list[Exchange]:
    answers: dict[int, Exchange] = {}

    async def ask(index: int) -> None:
        answers[index] = await target.ask(ops[index])

    async with trio.open_nursery() as nursery:
        for index in range(len(ops)):
            nursery.start_soon(ask, index)
    return [answers[index] for index in range(len(ops))]
