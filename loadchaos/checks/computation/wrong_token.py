"""What a finding shows of a wrong reply: its first wrong token, and the scores around it."""

from loadchaos.checks.computation.comparison import lined_up
from loadchaos.checks.computation.evidence import worst_stretch
from loadchaos.data.exchange import Exchange, Logprob
from loadchaos.data.verification import Deviation, TokenScores, WrongToken
from loadchaos.judge.deviation import deviation as pair_of
from loadchaos.judge.pair import common_length

_BEFORE, _AFTER = 4, 7
_QUOTED_CHARS = 240


def wrong_token(wrong: Exchange, right: Exchange, deviation: Deviation, limit: float) -> WrongToken | None:
    """None where no logprobs are at hand, or the deviation is not of one token."""
    if not deviation.sizes and not deviation.position and deviation.cause not in ("sampling", "seed"):
        return None
    position = worst_stretch(deviation.sizes, limit)[1] if deviation.sizes else deviation.position
    own, again = _lists(wrong, right)
    texts = [entry.token for entry in own] or [entry.token for entry in again]
    if not own and not right.op.scores_from:
        # A reply without logprobs shares the other's tokens only until the two part.
        texts = [*texts[:position], pair_of(right, wrong).first_other_word]
    if position >= len(texts):
        return None
    start = max(0, position - _BEFORE)
    scores = []
    for at, text in enumerate(texts[start : position + _AFTER + 1], start):
        logprob = own[at].logprob if own else None
        if at < len(again):
            scores.append(_scores(text, logprob, again[at], is_same_token=bool(right.op.scores_from)))
        else:
            scores.append(TokenScores(text, logprob, None))
    return WrongToken(position, "".join(texts[:position])[-_QUOTED_CHARS:], scores, position - start)


def _lists(wrong: Exchange, right: Exchange) -> tuple[list[Logprob], list[Logprob]]:
    """The reply's own logprobs, and those of the other computation for as long as it has the same tokens before."""
    if wrong.op.scores_from:
        return wrong.reply.prompt_scores, right.reply.prompt_scores
    choice = wrong.reply.first
    if right.op.scores_from:
        is_complete = not choice.token_ids or len(choice.logprobs) == len(choice.token_ids)
        return choice.logprobs if is_complete else [], lined_up(wrong, right)
    own, again = choice.logprobs, right.reply.first.logprobs
    if own:
        again = again[: common_length([entry.token for entry in own], [entry.token for entry in again]) + 1]
    return own, again


def _scores(text: str, logprob: float | None, again: Logprob, *, is_same_token: bool) -> TokenScores:
    listed = [entry for entry in (again, *again.top) if entry.logprob is not None]
    best = max(listed, key=lambda entry: entry.logprob or 0, default=again)
    same = again if is_same_token else next((entry for entry in listed if entry.token == text), None)
    return TokenScores(text, logprob, same.logprob if same else None, best.token, best.logprob)
