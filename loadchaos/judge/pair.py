"""A reply beside a reference reply to the same request, and how far apart the two are.

The standalone script holds a copy of this, so only Python 3.9 and its standard library may be used. `Output` is
therefore a plain form of a reply, which both loadchaos (`deviation.py`) and the script fill from what they have read.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

_LIKELY = -3.0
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
                shifts[position] = max(*_changes(old.top, new.top), *_changes(new.top, old.top))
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
        """None when the logprobs do not spell out both replies."""
        old, new = self.reference.usable_logprobs, self.reply.usable_logprobs
        if not old or not new or self.reference.is_capped or self.reply.is_capped:
            return None
        if any(token.is_ambiguous for token in old + new):
            return None
        return [token.text for token in old] == [token.text for token in new]

    @property
    def same_text(self) -> bool:
        return self.reference.texts == self.reply.texts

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


def _changes(ours: dict[str, float], theirs: dict[str, float]) -> Iterator[float]:
    best, lowest = max(ours.values()), min(theirs.values())
    for text, logprob in ours.items():
        if logprob <= _LIKELY and logprob != best:
            continue
        if text in theirs:
            yield abs(logprob - theirs[text])
        else:
            # A token that the other list lacks is at most as likely as that list's last.
            yield max(0, logprob - lowest)
