"""Can this server score a reply as a prompt, and how far is that from decoding it, with no other load?"""

import random
from collections.abc import Callable

from msgspec.structs import replace

from loadchaos import apis
from loadchaos.apis import scoring
from loadchaos.apis.sampling import NO_REPETITION_PENALTY
from loadchaos.checks.computation.comparison import lined_up
from loadchaos.checks.computation.recompute_trials import Recomputer
from loadchaos.checks.computation.reference_trials import new_salt
from loadchaos.checks.repeats import send_in_turn
from loadchaos.data.exchange import Exchange
from loadchaos.data.op import Op
from loadchaos.data.units import Json
from loadchaos.data.verification import Means
from loadchaos.judge.deviation import deviation
from loadchaos.target.target import Target
from loadchaos.traffic import known, text

_TRIAL_TOKENS, _STORY_TOKENS = 8, 32
_LEAST_STORIES, _MOST_STORIES = 3, 10
_PENALTY_SHIFT = 0.1
"""The usual default penalty, 1.05, moves the logprob of a repeated token by about 1."""


def _story(target: Target, tokens: int, fields: Json, *, streamed: bool = False, temperature: float = 0) -> Op:
    """Its prompt is new, and its reply has tokens that the model is unsure of, which noise moves most."""
    rng = random.Random()
    prompt = f"Notes: {text.filler(rng, 12)}\nTell a story about {rng.choice(text.TOPICS)}."
    request = known.question(target.baseline, prompt, 0, streamed=streamed)
    limit = min(tokens, target.profile.hunt.max_tokens or tokens)
    extra = fields | NO_REPETITION_PENALTY
    return known.encoded(request, max_tokens=limit, temperature=temperature, logprobs=scoring.ALTERNATIVES, extra=extra)


def _has_ids(exchange: Exchange) -> bool:
    return exchange.row.outcome == "completed" and bool(exchange.reply.prompt_ids and exchange.reply.first.token_ids)


async def learn_scoring(target: Target, recomputer: Recomputer, means: Means) -> Means:
    """A field counts only if its effect is seen, since most servers ignore what they do not know."""
    if not means.logprobs or target.baseline.api != apis.DEFAULT:
        return means
    by_vllm, by_sglang = scoring.ID_FIELDS
    first = await target.ask(_story(target, _TRIAL_TOKENS, by_vllm))
    if not _has_ids(first):
        return means
    candidates = (
        replace(means, scoring="prompt_logprobs", id_fields=by_vllm),
        replace(means, scoring="logprob_start_len", id_fields=by_sglang, reported="tempered"),
    )
    for candidate in candidates:
        if await _scored(target, recomputer, first, candidate):
            break
    else:
        return means
    means = candidate
    if not _has_ids(await target.ask(_story(target, 2, means.id_fields, streamed=True))):
        means = replace(means, id_fields=by_vllm, streams_ids=False)
    if means.scoring == "prompt_logprobs":
        means = replace(means, scores_text=await _scores_text(target, first, means))
        if await _is_processed(target):
            means = replace(means, reported="truncated")
    if means.reported != "raw":
        means = replace(means, has_default_penalty=await _has_default_penalty(target, means))
    return means


async def _scored(target: Target, recomputer: Recomputer, exchange: Exchange, means: Means) -> Exchange | None:
    op = recomputer.scoring_op(exchange, means=means)
    again = await target.ask(op, as_is=True) if op else None
    return again if again and len(lined_up(exchange, again)) == len(exchange.reply.first.token_ids) else None


async def _scores_text(target: Target, exchange: Exchange, means: Means) -> bool:
    """The template must put a turn that is continued just where it asks for a new one."""
    op = scoring.of_text(exchange, exchange.reply.first.content or "Once", means, "")
    if op is None or exchange.reply.first.reasoning:
        return False
    again = await target.ask(apis.with_extra(op, {"cache_salt": None}), as_is=True)
    prompt = exchange.reply.prompt_ids
    return bool(again.reply.prompt_scores) and again.reply.prompt_ids[: len(prompt)] == prompt


async def _is_processed(target: Target) -> bool:
    """Under `top_k: 1` a processed logprob is always 0. A failure counts as that too, since less is then compared."""
    exchange = await target.ask(_story(target, _TRIAL_TOKENS, {"top_k": 1}, temperature=0.5))
    return all(entry.logprob == 0 for entry in exchange.reply.first.logprobs)


async def _has_default_penalty(target: Target, means: Means) -> bool:
    """The idle server repeats itself, so any change between two cold requests is the penalty's."""
    without = _story(target, 2 * _TRIAL_TOKENS, {})
    by_default = apis.with_extra(without, dict.fromkeys(NO_REPETITION_PENALTY))
    one, other = [
        await target.ask(apis.with_extra(op, scoring.cold_fields(means, new_salt()))) for op in (without, by_default)
    ]
    shift = deviation(one, other).shift
    return shift is None or shift > _PENALTY_SHIFT


async def measure_idle_noise(target: Target, recomputer: Recomputer, has_time: Callable[[], bool]) -> None:
    """No fault that needs load can reach these, so they may set the limit."""
    means = recomputer.means

    async def compare(temperature: float) -> None:
        exchange = await target.ask(_story(target, _STORY_TOKENS, means.id_fields, temperature=temperature))
        op = recomputer.scoring_op(exchange) if _has_ids(exchange) else None
        if op:
            await recomputer.score(replace(exchange, raw=""), op, is_idle=True)

    await send_in_turn(compare, (0, 1), least=_LEAST_STORIES, most=_MOST_STORIES, goes_on=lambda _: has_time())
