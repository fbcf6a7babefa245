"""Where one generated token stands in the parts of a reply: its reasoning, its content or a call.

A reply's tokens spell more than its parts hold, such as think tags and the markup around a call, and a server may trim
a part or write a call's arguments anew. So an offset cannot just be counted. Each place that has the token's text is
weighed by how much of the text around it is what the tokens before and after it spell.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from loadchaos.data.finding import Example
from loadchaos.data.verification import WrongToken

_SURE_CHARS = 24
"""So much text before a token tells its place, though the text before that is spelled otherwise."""


class Place(NamedTuple):
    part: int
    start: int
    end: int


def around(example: Example, token: WrongToken) -> tuple[str, str, str]:
    """What was generated before the token, its own text, and what the next few tokens spell."""
    text, *following = (scores.text for scores in token.scores[token.index :])
    replies = [example.exchange.reply, *([example.reference.exchange.reply] if example.reference else [])]
    # `before` is short, and a reply that loops has it many times. The logprobs still spell all of it.
    for reply in replies:
        for entries in (reply.first.logprobs, reply.prompt_scores):
            before = "".join(entry.token for entry in entries[: token.position])
            if len(entries) >= token.position and before.endswith(token.before):
                return before, text, "".join(following)
    return token.before, text, "".join(following)


def find(parts: Sequence[str], before: str, text: str, after: str) -> Place | None:
    """None if no part shows the token, as with a control token or half a character."""
    # A part may have lost the blank with which its first token starts.
    core = text.lstrip() or text
    blanks = text.removesuffix(core)
    before, rest = before + blanks, core + after
    best, best_weight = None, (0, False)
    unspent = before
    for index, part in enumerate(parts):
        # Where two parts start alike, the token is not in the one that was already spelled to its end.
        is_yet_to_end = part not in unspent
        if part and not is_yet_to_end:
            unspent = unspent.partition(part)[2]
        for start in _starts(part, core):
            behind = _common_end(part[:start], before)
            if behind < min(start, _SURE_CHARS):
                continue
            ahead = _common_end(part[start : start + len(rest)][::-1], rest[::-1])
            weight = (behind + ahead, is_yet_to_end)
            if weight > best_weight:
                best, best_weight = Place(index, start - min(behind, len(blanks)), start + len(core)), weight
    return best


def _starts(text: str, piece: str) -> Iterator[int]:
    start = text.find(piece) if piece else -1
    while start >= 0:
        yield start
        start = text.find(piece, start + 1)


def _common_end(one: str, other: str) -> int:
    """How many characters both end with. It bisects, since a loop has thousands of places with long matches."""
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect_left(lengths, True, key=lambda length: not one.endswith(other[-length:]))
