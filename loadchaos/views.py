"""What a team's own check is given. These types are public, and keep their fields in every later release."""

import enum
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Message:
    role: str
    """`system`, `user`, `assistant` or `tool`."""
    text: str


@dataclass(frozen=True)
class Request:
    workload: str
    api: str
    model: str
    messages: tuple[Message, ...]
    """The texts of the conversation, whichever API it was written for."""
    streamed: bool
    body: dict[str, Any]
    """As it was sent."""


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str
    """JSON text, which a token limit may have cut."""


@dataclass(frozen=True)
class Logprob:
    token: str
    logprob: float | None
    """None when the server gave no finite number."""
    top: tuple[tuple[str, float | None], ...]
    """The likeliest tokens at this position, each with its logprob."""


@dataclass(frozen=True)
class Reply:
    """One choice of a reply that came whole."""

    text: str
    reasoning: str
    calls: tuple[Call, ...]
    finish_reason: str
    """With chat's names on every API: `stop`, `length` or `tool_calls`, or else the server's own."""
    prompt_tokens: int | None
    output_tokens: int | None
    first_token_s: float | None
    """None when it was not streamed."""
    seconds: float
    logprobs: tuple[Logprob, ...] = ()
    """Those of the first 128 tokens, or of 4,096 in a step with `all_logprobs`."""
    token_ids: tuple[int, ...] = ()
    raw: str | None = None
    """The response's body as it came, without the middle of a long one. None where a stored run did not keep it."""


class Skip(enum.Enum):
    SKIP = "skip"


SKIP = Skip.SKIP
"""A check returns this for a reply that it does not apply to, which then does not count as checked."""
