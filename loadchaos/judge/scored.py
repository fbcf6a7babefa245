"""A finding's reply beside the scores that it got as a prompt."""

from typing import NamedTuple

from loadchaos.apis.sampling import sampling_of
from loadchaos.data.exchange import Exchange
from loadchaos.data.verification import TokenScores, WrongToken
from loadchaos.judge import rescoring
from loadchaos.judge.deviation import output_of, tokens_of
from loadchaos.judge.pair import Token
from loadchaos.judge.twins import lined_up

_BEFORE, _AFTER, _QUOTED_CHARS = 4, 7, 240


class Scored(NamedTuple):
    own: list[Token]
    scores: list[Token]
    sizes: dict[int, float]
    """By position, how far a logprob moved, or for another cause how far the token lay under the best."""


def scored(exchange: Exchange, scoring: Exchange, cause: str) -> Scored:
    scores = tokens_of(scoring.reply.prompt_scores)
    if exchange.op.scores_from:
        own = tokens_of(exchange.reply.prompt_scores)
        return Scored(own, scores, rescoring.shifts(own, scores))
    own, scores = lined_up(output_of(exchange), scores, by_ids=scoring.op.api != "chat")
    if cause != "logprobs":
        return Scored(own, scores, rescoring.margins(scores))
    shifts = rescoring.masked_shifts if sampling_of(exchange.op).is_masked else rescoring.shifts
    return Scored(own, scores, shifts(own, scores))


def worst_token(exchange: Exchange, scoring: Exchange, cause: str) -> WrongToken | None:
    """The token that is furthest off, with those around it."""
    own, scores, sizes = scored(exchange, scoring, cause)
    if not sizes:
        return None
    position = max(sizes, key=sizes.__getitem__)
    start, rows = max(0, position - _BEFORE), []
    for at, token in enumerate(scores[start : position + _AFTER + 1], start):
        best = max(token.top, key=token.top.__getitem__, default="")
        given = own[at].logprob if at < len(own) else None
        rows.append(TokenScores(token.text, given, token.logprob, best, token.top.get(best)))
    before = "".join(token.text for token in scores[:position])[-_QUOTED_CHARS:]
    return WrongToken(position, before, rows, position - start)
