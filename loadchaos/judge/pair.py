"""A reply beside a reference reply to the same request, and how far apart the two are.

The standalone script holds a copy of this, so only Python 3.9 and its standard library may be used. `Output` is
therefore a plain form of a reply, which both loadchaos (`deviation.py`) and the script fill from what they have read.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest
from typing import NamedTuple

LIKELY = -3.0
"""Only tokens above this logprob, a chance of 5%, and the top one are compared. Rarer ones are far noisier."""
_SURE = -0.05
"""A token above this logprob has a chance of 95%, so no other token of the same spelling can have taken its place."""
_SPELLED_SHARE = 0.5
"""Logprobs whose tokens spell less than this share of a reply's text are those of its answer alone."""


class Token(NamedTuple):
    text: str
    logprob: float | None
    top: dict[str, float]
    """The logprobs of the likeliest tokens at this position."""

    @property
    def is_sure(self) -> bool:
        return bool(self.top) and self.logprob is not None and self.logprob > _SURE

    @property
    def most_of_unlisted(self) -> float:
        """A token that is not listed has at most this logprob. The chosen one may be listed whatever its rank."""
        return min((logprob for text, logprob in self.top.items() if text != self.text), default=max(self.top.values()))

    @property
    def is_ambiguous(self) -> bool:
        """Different parts of characters, and different control tokens, are all spelled alike."""
        return not self.text or "\ufffd" in self.text


def token_of(text: str, logprob: float | None, top: list[tuple[str, float | None]]) -> Token:
    """Where two of the top tokens have one spelling, the likelier is kept."""
    scored = sorted((value, spelling) for spelling, value in top if value is not None)
    return Token(text, logprob, {spelling: value for value, spelling in scored})


def trimmed(text: str) -> str:
    """Servers trim blanks and a cut character differently in a stream."""
    return text.strip().rstrip("\ufffd").rstrip()


@dataclass(frozen=True)
class Output:
    """The first choice of a complete reply. An empty one stands for a reference that does not exist."""

    reasoning: str = ""
    content: str = ""
    refusal: str = ""
    calls: list[tuple[str, str]] = field(default_factory=list)
    """The name and the arguments of each tool call."""
    finish: str = ""
    prompt_tokens: int = 0
    tokens: int = 0
    is_estimated: bool = False
    """No usage came, so `tokens` is only the client's own count."""
    reasoning_tokens: int = 0
    logprobs: list[Token] = field(default_factory=list)
    is_capped: bool = False
    """The reply may go on past the last logprob that was kept."""
    is_answer_cut: bool = False
    """The reasoning left too little room for an answer."""
    token_ids: list[int] = field(default_factory=list)
    cached_tokens: int = 0

    @cached_property
    def parts(self) -> list[str]:
        """All that it says, in the order in which a model writes it."""
        calls = [text for name, arguments in self.calls for text in (name, arguments)]
        return [*self.texts, trimmed(self.refusal), *calls]

    @property
    def texts(self) -> tuple[str, str]:
        return trimmed(self.reasoning), trimmed(self.content)

    @cached_property
    def usable_logprobs(self) -> list[Token]:
        """The logprobs, if there is one for each token. With some left out, two lists could not be lined up."""
        if self.is_capped:
            return self.logprobs
        # A server may leave the reasoning out of its count as well as out of its logprobs.
        spelled = sum(len(token.text) for token in self.logprobs)
        if self.reasoning and spelled < _SPELLED_SHARE * len(self.reasoning + self.content):
            return []
        # The token that ends a reply is counted, but need not be listed.
        due = self.tokens - 1 if self.finish == "stop" else self.tokens
        if len(self.logprobs) < max(due, self.reasoning_tokens):
            return []
        return self.logprobs


@dataclass(frozen=True)
class Pair:
    """All that a relation is given: two outputs, and what is known of their request and of the server's noise."""

    reference: Output
    reply: Output
    within: float = 0.0
    """The largest shift of a logprob that batching explains."""
    penalty: float = 0.0
    """The request's frequency and presence penalty."""
    facts: tuple[str, ...] = ()
    """What the answer must repeat from the prompt."""
    blanks_count: bool = False
    """Whether texts that differ only in blanks or think tags are different. A stream may frame a text otherwise."""
    counts_cached: bool = True
    """Whether `prompt_tokens` is the same with a cache hit as without."""
    has_stops: bool = False
    """Whether the request has stops of its own, or a grammar, which may end a reply with no end token."""
    hides_tokens: bool = False
    """Whether tokens may be counted that no text shows."""

    def aligned(self) -> Iterator[tuple[Token, Token]]:
        """After a token that differs, or that may differ though it is spelled alike, the two continue other texts."""
        for old, new in zip(self.reference.usable_logprobs, self.reply.usable_logprobs):  # noqa: B905
            yield old, new
            if old.text != new.text:
                return
            # The token that ends the reasoning often has no spelling, and the answer after it must still be compared.
            if old.is_ambiguous and not (old.is_sure and new.is_sure):
                return

    @cached_property
    def shifts(self) -> dict[int, float]:
        """For each position that can be compared, the largest change of a likely token's logprob."""
        shifts = {}
        for position, (old, new) in enumerate(self.aligned()):
            # With speculative decoding, some servers list no alternatives for a drafted token.
            if old.top and new.top:
                shifts[position] = max(*_changes(old, new), *_changes(new, old))
            elif old.text == new.text and old.logprob and new.logprob and not old.is_ambiguous:
                shifts[position] = abs(old.logprob - new.logprob)
        return shifts

    @property
    def shift(self) -> float | None:
        """The largest of the shifts; None without logprobs."""
        return max(self.shifts.values(), default=None)

    @property
    def position(self) -> int:
        """Where the largest shift is."""
        return max(self.shifts, key=self.shifts.__getitem__, default=0)

    @property
    def same_tokens(self) -> bool | None:
        """None when neither ids nor logprobs spell out both replies."""
        if self.reference.token_ids and self.reply.token_ids:
            return self.reference.token_ids == self.reply.token_ids
        old, new = self.reference.usable_logprobs, self.reply.usable_logprobs
        if not old or not new or self.reference.is_capped or self.reply.is_capped:
            return None
        if [token.text for token in old] != [token.text for token in new]:
            return False
        # The token that ends a reply often has no spelling.
        unsure = [token for token in old[:-1] + new[:-1] if token.is_ambiguous and not token.is_sure]
        return None if unsure or "\ufffd" in old[-1].text else True

    @property
    def same_text(self) -> bool:
        return self.reference.parts == self.reply.parts

    @property
    def words_in_common(self) -> int:
        """How many agree before the two part. Where the reasoning is the same, only the answer's are counted."""
        for old, new in zip_longest(self.reference.parts, self.reply.parts, fillvalue=""):
            if old != new:
                return common_length(old.split(), new.split())
        return len(" ".join(self.reply.parts).split())

    @property
    def first_other_word(self) -> str:
        """The reply's first word that the reference lacks at that place; empty if the reply ends there."""
        for old, new in zip_longest(self.reference.parts, self.reply.parts, fillvalue=""):
            if old != new:
                return "".join(new.split()[self.words_in_common :][:1])
        return ""

    @cached_property
    def parting(self) -> tuple[int, float] | None:
        """The position at which the reply goes another way, and how far the reference's token leads the reply's.

        Only the reference needs logprobs. A token that it does not list is at most as likely as its last.
        """
        tokens = self.reference.usable_logprobs
        spelled, start = "".join(token.text for token in tokens), 0
        for old, new in zip_longest(self.reference.parts, self.reply.parts, fillvalue=""):
            if old == new:
                start = max(start, spelled.find(old, start) + len(old))
                continue
            start = spelled.find(old, start) if old else -1
            if start < 0:
                return None
            return _lead_at(tokens, spelled[:start] + new, start + common_length(old, new))
        return None

    @property
    def same_reasoning(self) -> bool:
        return trimmed(self.reference.reasoning) == trimmed(self.reply.reasoning)

    @property
    def reaches_answer(self) -> bool:
        """Whether the logprobs were compared through the reasoning, and on until the answers part or end."""
        if self.shift is None or not self.same_reasoning:
            return False
        compared = "".join(old.text for old, _ in self.aligned())
        return len(compared.strip()) > len(trimmed(self.reference.reasoning))


def common_length(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of the start that two texts, or two lists, share."""
    for place, (ours, theirs) in enumerate(zip(one, other)):  # noqa: B905
        if ours != theirs:
            return place
    return min(len(one), len(other))


def _lead_at(tokens: list[Token], other_text: str, offset: int) -> tuple[int, float] | None:
    """`other_text` is what these tokens spell, up to the offset."""
    start = 0
    for position, token in enumerate(tokens):
        if start + len(token.text) > offset:
            if token.is_ambiguous or token.logprob is None or not token.top:
                return None
            rest = other_text[start:]
            # Blanks may have been trimmed, and a part of a character or a control token may stand for anything.
            fitting = [
                logprob
                for text, logprob in token.top.items()
                if text != token.text
                and (rest.strip().startswith(text.strip()) or not rest.strip() or "\ufffd" in text or text[:1] in "<[")
            ]
            return position, max(0.0, token.logprob - max(fitting, default=token.most_of_unlisted))
        start += len(token.text)
    return None


def _changes(token: Token, other: Token) -> Iterator[float]:
    ours, theirs = token.top, other.top
    best, lowest = max(ours.values()), other.most_of_unlisted
    for text, logprob in ours.items():
        if logprob <= LIKELY and logprob != best:
            continue
        if text in theirs:
            yield abs(logprob - theirs[text])
        else:
            # A token that the other list lacks is at most as likely as that list's last.
            yield max(0, logprob - lowest)
