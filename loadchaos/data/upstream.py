"""The far side of a gateway: what the scripted upstream is to answer, and what it saw."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from loadchaos.data.units import Json, Seconds, Verbatim, about

Index = Annotated[int, Meta(ge=0)]
How = Literal["status", "reset", "drop", "close", "error-frame", "finish-error", "finish-abort", "silence"]

UNSCRIPTED_TEXT = "The scripted upstream of loadchaos."
"""The reply to a request that holds no known marker, such as a ping or a gateway's own health check."""
CANCEL_PATIENCE_S = 5.0
"""A gateway may poll for its clients' disconnects, and LiteLLM does so every second. This allows for a busy one."""


class Delta(Struct, frozen=True, omit_defaults=True):
    """One event of a scripted stream. A reply that is not streamed is the sum of them."""

    content: Verbatim = ""
    reasoning: Verbatim = ""
    refusal: Verbatim = ""
    call: Annotated[Index | None, about("The tool call that `name` and `arguments` belong to.")] = None
    name: str = ""
    arguments: Verbatim = ""
    choice: Index = 0


class Failure(Struct, frozen=True, omit_defaults=True):
    """How the upstream fails a request."""

    how: How = "status"
    after: Annotated[Index | None, about("The deltas that come first. Without it, not even the headers come.")] = None
    status: Annotated[int, Meta(ge=400, le=599)] = 500
    retry_after: Annotated[Index, about("The seconds for a Retry-After header.")] = 0
    times: Annotated[Index, about("Only so many tries fail, and the next is answered; 0 fails them all.")] = 0


class Answer(Struct, frozen=True, omit_defaults=True):
    """What the scripted upstream does with a request."""

    deltas: list[Delta] = []
    finish: str = "stop"
    first: Annotated[Seconds, about("The wait before the first delta.")] = 0.0
    gap: Annotated[Seconds, about("The wait before each further delta.")] = 0.0
    framing: Literal["plain", "split", "one-write", "crlf", "comments", "finish-with-text"] = "plain"
    failure: Failure | None = None
    waits_for: Annotated[Index, about("It starts once so many requests are open, or no more arrive.")] = 0
    patience: Annotated[Seconds, about("How long the gateway may take to pass a cancel on.")] = CANCEL_PATIENCE_S
    amid_failures: Annotated[bool, about("The gateway may turn it away, since other requests fail.")] = False


UNSCRIPTED = Answer([Delta(UNSCRIPTED_TEXT)])


class Attempt(Struct, omit_defaults=True):
    """One request that the gateway sent upstream. Times are on the run's clock. Its headers are never kept."""

    at: float
    replica: int = 0
    body: Json | None = None
    """All of it, without the gateway's keys; None if it is that of the attempt before."""
    fails: bool = False
    """The script had this one fail."""
    ending: Literal["open", "ended", "left"] = "open"
    """`left`: the gateway closed it. `open`: it was still open when the patience ran out."""
    end: float = 0.0
    deltas: int = 0
    """How many were written."""
    first: float | None = None
    """When the first output of a stream was written."""
    longest_gap: float = 0.0
    beside: int = 0
    """The requests that were open at the upstream when its answer began, with itself."""


class Transit(Struct, omit_defaults=True):
    """What the figures need of one request's way through a gateway. It is kept even where the exchange is not."""

    tries: int
    added_s: tuple[float, float, float] | None = None
    """Of a sound stream: what was added to its first token, to its mean gap and to its longest gap."""
    waited: bool | None = None
    """Whether the retries honoured Retry-After; None if that did not arise."""
    beside: int = 0
    is_bypassed: bool = False
    """It was answered without reaching the upstream."""
    rate_limited: bool = False
    """It was turned away by a limit on requests over time, as far as the refusal's words tell."""
