"""How far a reply is from a reference reply to the same request."""

from collections.abc import Iterator, Sequence
from math import remainder

from msgspec import Struct

from loadchaos.apis.logprobs import ALL_LOGPROBS, MAX_LOGPROBS
from loadchaos.data.exchange import Choice, Exchange, Logprob

_LIKELY = -3.0
"""Only tokens above this logprob, a chance of 5%, and the top one are compared. Rarer ones are far noisier."""
_COUNT_SLACK = 2
"""Servers differ on whether a token that ends a reply, or a cut character, is counted."""
_TIE = 0.05
"""A greedy token may be this far below the top one, since the listed logprobs are rounded apart from the sampling."""
_SURE = -0.05
"""A token above this logprob has a chance of 95%, so no other token of the same spelling can have taken its place."""
_SPELLED_SHARE = 0.5
"""Logprobs whose tokens spell less than this share of a reply's text are those of its answer alone."""


class Deviation(Struct, frozen=True):
    shift: float | None
    """The largest change of a likely token's logprob, through the first token that differs; None without logprobs."""
    position: int
    """Where that change is."""
    same_tokens: bool | None
    """None when the logprobs do not cover both replies."""
    same_text: bool
    same_reasoning: bool
    reaches_answer: bool
    """The logprobs were compared through the reasoning, and on until the answers part or end."""


def text_of(choice: Choice) -> tuple[str, str]:
    """The reasoning and the content. Servers trim blanks and a cut character differently in a stream."""
    reasoning, content = (text.strip().rstrip("\ufffd").rstrip() for text in (choice.reasoning, choice.content))
    return reasoning, content


def usable_logprobs(exchange: Exchange) -> list[Logprob]:
    """The logprobs, if there is one for each token. With some left out, two lists could not be lined up."""
    choice = exchange.reply.first
    if _is_capped(exchange):
        return choice.logprobs
    # A server may leave the reasoning out of its count as well as out of its logprobs.
    spelled = sum(len(entry.token) for entry in choice.logprobs)
    if choice.reasoning and spelled < _SPELLED_SHARE * len(choice.reasoning + choice.content):
        return []
    if exchange.reply.usage and len(choice.logprobs) < (exchange.reply.usage.reasoning_tokens or 0):
        return []
    unlisted_end = choice.finish == "stop"
    return choice.logprobs if len(choice.logprobs) >= exchange.row.tokens - unlisted_end else []


def _is_capped(exchange: Exchange) -> bool:
    """Whether the reply may go on past the last logprob that was kept."""
    return len(exchange.reply.first.logprobs) >= (ALL_LOGPROBS if exchange.op.all_logprobs else MAX_LOGPROBS)


def _is_sure(entry: Logprob) -> bool:
    return bool(entry.top) and entry.logprob is not None and entry.logprob > _SURE


def is_sure_throughout(exchange: Exchange) -> bool:
    """Whether the model had no real choice at any token. Noise in the logits barely moves such logprobs."""
    return all(_is_sure(entry) for entry in exchange.reply.first.logprobs if entry.top)


def _is_ambiguous(token: str) -> bool:
    """Different parts of characters, and different control tokens, are all spelled alike."""
    return not token or "\ufffd" in token


def _top(entry: Logprob) -> dict[str, float]:
    """Where two tokens have one spelling, the likelier is kept."""
    listed = [(each.logprob, each.token) for each in entry.top if each.logprob is not None]
    return {token: logprob for logprob, token in sorted(listed)}


def _changes(ours: dict[str, float], theirs: dict[str, float]) -> Iterator[float]:
    best, lowest = max(ours.values()), min(theirs.values())
    for token, logprob in ours.items():
        if logprob > _LIKELY or logprob == best:
            # A token that the other list lacks is at most as likely as that list's last.
            yield abs(logprob - theirs[token]) if token in theirs else max(0, logprob - lowest)


def _comparable(reference: Exchange, exchange: Exchange) -> Iterator[tuple[Logprob, Logprob]]:
    """After a token that differs, or that may differ though it is spelled alike, the two continue other texts."""
    for old, new in zip(usable_logprobs(reference), usable_logprobs(exchange), strict=False):
        yield old, new
        # The token that ends the reasoning often has no spelling, and the answer after it must still be compared.
        if old.token != new.token or (_is_ambiguous(old.token) and not (_is_sure(old) and _is_sure(new))):
            return


def shifts(reference: Exchange, exchange: Exchange) -> Iterator[tuple[int, float]]:
    """The change at each position that can be compared."""
    for position, (old, new) in enumerate(_comparable(reference, exchange)):
        # With speculative decoding, some servers list no alternatives for a drafted token.
        if (before := _top(old)) and (after := _top(new)):
            yield position, max(*_changes(before, after), *_changes(after, before))


def deviation(reference: Exchange, exchange: Exchange) -> Deviation:
    position, shift = max(shifts(reference, exchange), key=lambda each: each[1], default=(0, None))
    pair = reference, exchange
    old, new = ([entry.token for entry in usable_logprobs(each)] for each in pair)
    is_capped = any(map(_is_capped, pair))
    is_covered = old and new and not is_capped and not any(map(_is_ambiguous, old + new))
    (old_reasoning, old_answer), (new_reasoning, new_answer) = (text_of(each.reply.first) for each in pair)
    same_reasoning = old_reasoning == new_reasoning
    compared = "".join(entry.token for entry, _ in _comparable(reference, exchange))
    return Deviation(
        shift,
        position,
        same_tokens=old == new if is_covered else None,
        same_text=same_reasoning and old_answer == new_answer,
        same_reasoning=same_reasoning,
        reaches_answer=shift is not None and same_reasoning and len(compared.strip()) > len(old_reasoning),
    )


def common_length(one: Sequence[str], other: Sequence[str]) -> int:
    """Of the start that two texts, or two lists of words, share."""
    differing = (place for place, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return next(differing, min(len(one), len(other)))


def words_in_common(reference: Exchange, exchange: Exchange) -> int:
    """How many words agree before two replies part. Where the reasoning is the same, only the answer's are counted."""
    for old, new in zip(text_of(reference.reply.first), text_of(exchange.reply.first), strict=True):
        if old != new:
            return common_length(old.split(), new.split())
    return 0


def is_beyond_a_tie(reference: Exchange, exchange: Exchange, penalty: float, shift: float) -> bool:
    """Whether two greedy replies under one penalty part at tokens that noise of this size cannot have swapped.

    Engines differ on which tokens they count, and on whether they list logprobs before the penalty or after it. In each
    case, two tokens tie only if their listed logprobs are a whole number of penalties apart.
    """
    for old, new in zip(usable_logprobs(reference), usable_logprobs(exchange), strict=False):
        if _is_ambiguous(old.token) or old.logprob is None or new.logprob is None:
            break
        if old.token != new.token:
            # A rare token's logprob is noisier than the likely ones that `shift` was taken from.
            return abs(remainder(old.logprob - new.logprob, penalty)) > _TIE + 4 * shift
    return False


def length_gap(reference: Exchange, exchange: Exchange) -> int | None:
    """How many tokens apart two replies are that both ran to their one limit; None if that cannot be said."""
    if any(each.reply.first.finish != "length" or each.row.estimated for each in (reference, exchange)):
        return None
    gap = abs(reference.row.tokens - exchange.row.tokens)
    return gap if gap > _COUNT_SLACK else 0


def first_not_greedy(exchange: Exchange) -> Logprob | None:
    """The first token that was chosen though another was clearly likelier."""
    for entry in exchange.reply.first.logprobs:
        if entry.logprob is not None and max(_top(entry).values(), default=entry.logprob) - entry.logprob > _TIE:
            return entry
    return None
