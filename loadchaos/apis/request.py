"""A request in terms that no API owns."""

from typing import Any, Literal

from msgspec import UNSET, Struct

from loadchaos.apis.promises import Tool
from loadchaos.data.exchange import Call
from loadchaos.data.units import Json


class Turn(Struct, frozen=True):
    """One message of a conversation."""

    role: str
    """`system`, `user`, `assistant` or `tool`."""
    text: str | None
    """None for a message of a literal body whose content is not one string."""
    calls: tuple[Call, ...] = ()
    result_of: str = ""
    """The id of the call that a `tool` turn answers."""
    image: str = ""
    """A data URL."""
    reasoning: str = ""
    """What the assistant thought before this turn."""
    reasoning_field: str = ""
    """Which of its API's `reasoning_fields` carries that; empty when it is left out."""
    sealed: tuple[Json, ...] = ()
    """The reasoning as the server signed or encrypted it, which is sent unchanged."""
    original: Any = UNSET
    """The message of a literal body that this was read from. Whatever else it holds is sent unchanged."""


class Request(Struct, kw_only=True):
    """A whole request, or changes to a literal body.

    A field that is None is not written, so a literal body keeps its own value.
    """

    turns: list[Turn] | None = None
    model: str | None = None
    """An empty name removes the model."""
    max_tokens: int | None = None
    """0 removes the limit."""
    streamed: bool | None = None
    wants_usage: bool = True
    """Whether a stream is asked to end with its usage. It is read only when `streamed` is set."""
    tools: list[Tool] | None = None
    tool_choice: Literal["", "auto", "none", "required", "named"] | None = None
    """An empty string removes the choice."""
    named_tool: str = ""
    json: Literal["", "json_object", "json_schema"] | None = None
    """An empty string removes the format."""
    schema: Json = {}
    temperature: float | str | None = None
    """A string makes the request invalid on purpose."""
    top_p: float | None = None
    penalty: float | None = None
    """Both the presence and the frequency penalty."""
    seed: int | None = None
    choices: int | None = None
    logprobs: int | None = None
    """How many alternatives to list for each token."""
    logit_bias: dict[str, float] | None = None
    stops: list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    stored: bool | None = None
    """Whether the server is to keep the conversation, so that a later request can continue it."""
    previous: str | None = None
    """The id of the stored reply that this request continues. An empty one removes it."""
    encoding: Literal["float", "base64"] | None = None
    """How vectors are to be written."""
    extra: Json = {}
    """A vendor's own fields, such as a regex constraint, which are written as they are."""


def user(text: str) -> Turn:
    return Turn("user", text)


def assistant(text: str) -> Turn:
    return Turn("assistant", text)


def result_for(call: Call) -> Turn:
    return Turn("tool", '{"ok": true}', result_of=call.id)


def answered_calls(calls: list[Call], text: str = "") -> list[Turn]:
    """The assistant's turn that makes these calls, and a result for each."""
    return [Turn("assistant", text, tuple(calls)), *map(result_for, calls)]
