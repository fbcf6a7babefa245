"""How far a reply is from a reference reply to the same request."""

from collections.abc import Iterator
from math import remainder

from msgspec import Struct

from loadchaos.apis.logprobs import MAX_LOGPROBS
from loadchaos.data.exchange import Choice, Exchange, Logprob

_LIKELY = -3.0
"""Only tokens above this logprob, a chance of 5%, and the top one are compared. Rarer ones are far noisier."""
_COUNT_SLACK = 2
"""Servers differ on whether a token that ends a reply, or a cut character, is counted."""
_TIE = 0.05
"""A greedy token may be this far below the top one, since the listed logprobs are rounded apart from the sampling."""


class Deviation(Struct, frozen=True):
    shift: float | None
    """The largest change of a likely token's logprob, through the first token that differs; None without logprobs."""
    position: int
    """Where that change is."""
    same_tokens: bool | None
    """None when the logprobs do not cover both replies."""
    same_text: bool


def text_of(choice: Choice) -> tuple[str, str]:
    """The reasoning and the content. Servers trim blanks and a cut character differently in a stream."""
    reasoning, content = (text.strip().rstrip("\ufffd").rstrip() for text in (choice.reasoning, choice.content))
    return reasoning, content


def usable_logprobs(exchange: Exchange) -> list[Logprob]:
    """The logprobs, if there is one for each token. With some left out, two lists could not be lined up."""
    entries = exchange.reply.first.logprobs
    unlisted_end = exchange.reply.first.finish == "stop"
    return entries if len(entries) >= min(exchange.row.tokens - unlisted_end, MAX_LOGPROBS) else []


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


def shifts(reference: Exchange, exchange: Exchange) -> Iterator[tuple[int, float]]:
    """The change at each position that can be compared. After a token that differs, the two continue other texts."""
    for position, (old, new) in enumerate(zip(usable_logprobs(reference), usable_logprobs(exchange), strict=False)):
        # With speculative decoding, some servers list no alternatives for a drafted token.
        if (before := _top(old)) and (after := _top(new)):
            yield position, max(*_changes(before, after), *_changes(after, before))
        if old.token != new.token or _is_ambiguous(old.token):
            return


def deviation(reference: Exchange, exchange: Exchange) -> Deviation:
    position, shift = max(shifts(reference, exchange), key=lambda each: each[1], default=(0, None))
    old, new = ([entry.token for entry in usable_logprobs(each)] for each in (reference, exchange))
    is_covered = old and new and max(len(old), len(new)) < MAX_LOGPROBS and not any(map(_is_ambiguous, old + new))
    same_text = text_of(reference.reply.first) == text_of(exchange.reply.first)
    return Deviation(shift, position, old == new if is_covered else None, same_text)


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
