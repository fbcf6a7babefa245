"""A reply beside another computation of it: the scores that it got as a prompt, or a second reply to its request.

The result says what was measured, and not whether that is too much. `evidence.py` weighs it.
"""

import math
from dataclasses import replace as with_fields

from msgspec.structs import replace

from loadchaos.apis import promises_of
from loadchaos.apis.logprobs import ALL_LOGPROBS
from loadchaos.apis.sampling import Sampling, sampling_of
from loadchaos.checks.reply.spelling import misspelling
from loadchaos.data.exchange import Exchange, Logprob
from loadchaos.data.verification import Comparison, Deviation, Means, Mismatch
from loadchaos.judge import relations, rescoring, twins
from loadchaos.judge.deviation import output_of, tokens_of
from loadchaos.judge.pair import Pair, Token, common_length
from loadchaos.judge.relations import Relation

LOGPROBS, SAMPLING, PENALTIES = relations.same_logprobs, relations.same_sampling, relations.same_penalties
SEED, FACTS, TEXT, SPELLING = relations.same_draws, relations.same_facts, relations.same_text, relations.same_spelling
_EXACT_RELATIONS = (SPELLING, relations.same_ending, relations.same_usage, relations.same_length)
"""No noise breaks these."""
_MOST_SIZES = 48
_BAN = -100
_MOST_LOG_RATIO = 20.0
"""One token that was all but ruled out would otherwise overflow the K3 estimate."""
_LEAST_CHANCE = 1e-12
_FLIP_WITHOUT_NOISE, _FLIPS_PER_SHIFT = 0.01, 10
"""The chance that a seeded draw goes another way. It passes many tokens' shares, each of which noise may move."""


def compare(exchange: Exchange, again: Exchange, means: Means, least: float) -> Comparison:
    """Shifts below `least` are left out of the deviations."""
    if not again.op.scores_from:
        return with_repeat(exchange, again, means, least)
    if exchange.op.scores_from:
        comparison = Comparison(min(len(exchange.reply.prompt_scores), len(again.reply.prompt_scores)))
        shifts = rescoring.shifts(tokens_of(exchange.reply.prompt_scores), tokens_of(again.reply.prompt_scores))
        _add_shifts(comparison, shifts, least)
        return comparison
    return with_scores(exchange, again, means, least)


def lined_up(exchange: Exchange, scoring: Exchange) -> list[Logprob]:
    """The scores of as many of the reply's first tokens as the scoring request had too."""
    choice, scores = exchange.reply.first, scoring.reply.prompt_scores
    start = scoring.op.scores_from
    scored_ids = scoring.reply.prompt_ids or scoring.op.body.get("input_ids") or []
    if choice.token_ids and exchange.reply.prompt_ids:
        is_same_prompt = scored_ids[:start] == exchange.reply.prompt_ids
        return scores[: common_length(choice.token_ids, scored_ids[start:])] if is_same_prompt else []
    _, by_text = twins.lined_up(output_of(exchange), tokens_of(scores), by_ids=False)
    return scores[: len(by_text)]


def with_scores(exchange: Exchange, scoring: Exchange, means: Means, least: float) -> Comparison:
    choice, sampling, promises = exchange.reply.first, sampling_of(exchange.op), promises_of(exchange.op)
    scored = tokens_of(lined_up(exchange, scoring))
    # With some logprobs left out, the others could not be lined up.
    has_all = not choice.token_ids or len(choice.logprobs) == min(len(choice.token_ids), ALL_LOGPROBS)
    decoded = tokens_of(choice.logprobs[: len(scored)]) if has_all else []
    comparison = Comparison(len(scored), step=rescoring.step_of(scored), reached_answer=choice.reached_answer)

    # A ban only rules a token out, as a grammar does.
    is_biased = any(bias != _BAN for bias in promises.logit_bias.values())
    is_tempered = sampling.temperature not in (0, 1) or sampling.is_penalized or is_biased
    is_tempered |= sampling.has_repetition_penalty or (means.has_default_penalty and not sampling.has_no_hidden_penalty)
    if decoded and not (is_tempered and means.reported != "raw"):
        is_truncated = means.reported == "truncated" and not sampling.is_greedy
        if sampling.is_masked or is_truncated or (sampling.is_truncated and means.reported != "raw"):
            # Only a repeat can tell whether two tokens that are spelled alike were taken for one.
            listed = decoded if sampling.is_greedy else [token._replace(top={}) for token in decoded]
            _add_shifts(comparison, rescoring.masked_shifts(listed, scored), least)
        else:
            _add_shifts(comparison, rescoring.shifts(decoded, scored), least)
            comparison.mismatch = _mismatch(decoded, scored)
    if sampling.is_greedy and not sampling.is_masked:
        if any(token.top for token in decoded) and not sampling.is_penalized:
            _add_own_margin(comparison, decoded, promises.ignore_eos)
        else:
            penalties = sampling.presence_penalty, sampling.frequency_penalty
            margins = rescoring.margins(scored, *penalties, may_skip_end=promises.ignore_eos)
            _add_margins(comparison, PENALTIES if sampling.is_penalized else TEXT, margins, scored, least)
    if not comparison.tested:
        comparison.tokens = 0
    if choice.token_ids and len(scored) == len(choice.token_ids):
        seen = misspelling(choice, "".join(token.text for token in scored), promises)
        _add(comparison, SPELLING, seen, chance=SPELLING.tolerated)
        # A wrong id has a wrong score too, so its spelling comes first and explains that.
        comparison.deviations.sort(key=lambda deviation: deviation.cause != SPELLING.cause)
    return comparison


def with_repeat(
    exchange: Exchange, again: Exchange, means: Means, least: float, flip_chance: float | None = None
) -> Comparison:
    """`flip_chance` is how often noise changes a word. Without it, a text that merely differs tells nothing."""
    sampling, promises = sampling_of(exchange.op), promises_of(exchange.op)
    is_same_way = promises.streamed == promises_of(again.op).streamed
    hides_tokens = means.hides_tokens or promises.switches_reasoning or promises.ignore_eos or bool(promises.tools)
    pair = Pair(output_of(again), output_of(exchange), blanks_count=is_same_way, counts_cached=means.counts_cached)
    pair = with_fields(
        pair,
        has_stops=bool(promises.stops or promises.stop_token_ids) or sampling.is_masked,
        hides_tokens=hides_tokens and not pair.reply.token_ids,
    )
    is_same_limit = promises.max_tokens == promises_of(again.op).max_tokens
    comparison = Comparison(_tokens_compared(pair), step=rescoring.step_of(pair.reference.logprobs))
    comparison.reached_answer = exchange.reply.first.reached_answer and (
        pair.same_reasoning or not pair.reply.reasoning
    )
    _add_shifts(comparison, pair.shifts, least)
    if sampling.is_greedy and not (sampling.is_masked or sampling.is_penalized):
        _add_own_margin(comparison, pair.reply.logprobs, promises.ignore_eos)
    if is_same_limit:
        # A gateway may estimate the usage of a stream, which the check of such twins sees.
        for relation in _EXACT_RELATIONS if is_same_way else _EXACT_RELATIONS[:2]:
            seen = relation.compare(pair)
            if seen is not None:
                _add(comparison, relation, seen, chance=relation.tolerated)
    if any(deviation.cause == SPELLING.cause for deviation in comparison.deviations):
        return comparison
    if sampling.is_greedy:
        _add_parting(comparison, pair, sampling, least, flip_chance)
    elif sampling.is_seeded and pair.shifts:
        _add_lost_seed(comparison, pair)
    if not comparison.tested or not (sampling.is_repeatable or pair.shifts):
        comparison.tokens = 0
    return comparison


def with_facts(comparison: Comparison, seen: str | None) -> Comparison:
    if seen is not None:
        _add(comparison, FACTS, seen, chance=FACTS.tolerated)
        comparison.reached_answer = True
    return comparison


def _add(
    comparison: Comparison,
    relation: Relation,
    seen: str,
    position: int = 0,
    sizes: dict[int, float] | None = None,
    chance: float | None = None,
) -> None:
    """An empty `seen` says that the relation was tested, and holds."""
    comparison.tested += (relation.cause,)
    if seen:
        comparison.deviations.append(Deviation(relation.cause, seen, position, sizes or {}, chance or 1.0))


def _largest(values: dict[int, float], least: float) -> dict[int, float]:
    notable = sorted((position for position, value in values.items() if value > least), key=values.__getitem__)
    return {position: round(values[position], 4) for position in sorted(notable[-_MOST_SIZES:])}


def _add_shifts(comparison: Comparison, shifts: dict[int, float], least: float) -> None:
    if not shifts:
        return
    worst, sizes = max(shifts, key=shifts.__getitem__), _largest(shifts, least)
    comparison.largest_shift, comparison.mean_shift = shifts[worst], sum(shifts.values()) / len(shifts)
    seen = f"logprobs moved by up to {shifts[worst]:.3g}, the most at token {worst + 1}" if sizes else ""
    _add(comparison, LOGPROBS, seen, worst, sizes)


def _add_margins(
    comparison: Comparison, relation: Relation, margins: dict[int, float], tokens: list[Token], least: float
) -> None:
    if not margins:
        return
    worst, sizes = max(margins, key=margins.__getitem__), _largest(margins, least)
    seen = f"token {worst + 1}, {tokens[worst].text!r}, lies {margins[worst]:.3g} under the best" if sizes else ""
    _add(comparison, relation, seen, worst, sizes)


def _add_own_margin(comparison: Comparison, tokens: list[Token], may_skip_end: bool) -> None:
    """The token and its rivals are from one computation, so only their rounding can explain a margin."""
    margins = rescoring.margins(tokens, may_skip_end=may_skip_end)
    if not margins:
        return
    sizes = _largest(margins, relations.TIE)
    if not sizes:
        _add(comparison, SAMPLING, "")
        return
    first = min(sizes)
    seen = f"it chose {tokens[first].text!r} as token {first + 1}, though another was likelier by {sizes[first]:.3g}"
    chance = max(_LEAST_CHANCE, math.exp(-max(sizes.values()) / relations.TIE))
    _add(comparison, SAMPLING, seen, first, chance=chance)


def _mismatch(decoded: list[Token], scored: list[Token]) -> Mismatch:
    mismatch = Mismatch()
    for first, second in zip(decoded, scored, strict=False):
        if first.logprob is not None and second.logprob is not None and rescoring.is_reported(first):
            log_ratio = max(-_MOST_LOG_RATIO, min(_MOST_LOG_RATIO, second.logprob - first.logprob))
            mismatch.add(Mismatch(1, abs(log_ratio), math.expm1(log_ratio) - log_ratio))
    return mismatch


def _tokens_compared(pair: Pair) -> int:
    """Up to and including the one at which the two part."""
    if pair.same_text:
        return pair.reply.tokens
    if pair.shifts:
        return max(pair.shifts) + 1
    ours, theirs = "".join(pair.reply.parts), "".join(pair.reference.parts)
    return min(pair.reply.tokens, 1 + pair.reply.tokens * common_length(ours, theirs) // max(1, len(ours)))


def _add_parting(
    comparison: Comparison, pair: Pair, sampling: Sampling, least: float, flip_chance: float | None
) -> None:
    """Greedy replies may part only at a near tie."""
    if pair.shifts and not sampling.is_penalized:
        return  # The shifts and the reply's own margins have said all that there is.
    relation = PENALTIES if sampling.is_penalized else TEXT
    if any(token.top for token in pair.reference.usable_logprobs):
        position, lead = pair.parting or (0, 0.0)
        if sampling.is_penalized:
            # Engines differ on which tokens they count, but two tokens tie only a whole number of penalties apart.
            is_one_penalty = sampling.presence_penalty in (0, sampling.frequency_penalty) and pair.shifts
            lead = abs(math.remainder(_gap_at_parting(pair), sampling.frequency_penalty)) if is_one_penalty else 0.0
        seen = f"token {position + 1} lies {lead:.3g} or more under the best: {relations.both_texts(pair)}"
        _add(comparison, relation, seen if lead > least else "", position, {position: round(lead, 4)})
    elif flip_chance is not None:
        change = TEXT.compare(with_fields(pair, blanks_count=True))
        if change is not None:
            _add(comparison, TEXT, change, chance=1 - (1 - flip_chance) ** (pair.words_in_common + 1))


def _gap_at_parting(pair: Pair) -> float:
    """It is negative where a penalty had made the reference pass over the token that the reply took."""
    *_, (old, new) = pair.aligned()
    theirs = old.top.get(new.text, new.logprob)
    if old.text == new.text or old.is_ambiguous or new.is_ambiguous or old.logprob is None or theirs is None:
        return 0.0
    return old.logprob - theirs


def _add_lost_seed(comparison: Comparison, pair: Pair) -> None:
    chance = 0.0
    for position, (old, new) in enumerate(pair.aligned()):
        unsure = min(1.0, 2 * (1 - math.exp(max(old.top.values(), default=-math.inf))))
        chance += unsure * (_FLIP_WITHOUT_NOISE + _FLIPS_PER_SHIFT * pair.shifts.get(position, 0.0))
        if old.text != new.text:
            _add(
                comparison,
                SEED,
                relations.both_texts(pair),
                position,
                chance=min(1.0, max(chance, SEED.tolerated or 0)),
            )
            return
    _add(comparison, SEED, "")


def one_choice(exchange: Exchange, number: int) -> Exchange:
    """The exchange as if it had only one of its choices. Any number picks one."""
    choices = exchange.reply.choices
    if len(choices) < 2:
        return exchange
    choice = list(choices.values())[number % len(choices)]
    row = replace(exchange.row, tokens=len(choice.token_ids) or exchange.row.tokens // len(choices))
    return replace(exchange, row=row, reply=replace(exchange.reply, choices={0: choice}))
