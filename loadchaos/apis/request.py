"""A request in terms that no API owns."""

from collections.abc import Callable
from typing import Any, Literal

from msgspec import UNSET, Struct
from msgspec.structs import replace

from loadchaos.apis.promises import Tool
from loadchaos.data.exchange import Call
from loadchaos.data.units import Json

MediaKind = Literal["image", "audio", "video", "file"]


class Part(Struct, frozen=True):
    """One piece of a message's content."""

    kind: Literal["text", "other"] | MediaKind
    """A part of a kind that loadchaos does not know is `other`, and has only its `original`."""
    value: str = ""
    """The text, or the URL of the media. Media that is sent inline has a data URL."""
    name: str = ""
    """A file's name."""
    file_id: str = ""
    """It takes the place of the URL for media that was uploaded earlier."""
    detail: str = ""
    """The resolution at which the model is to see an image."""
    original: Any = UNSET
    """The block of a literal body that this was read from. All of it but its text is sent unchanged."""

    @property
    def is_media(self) -> bool:
        return self.kind not in ("text", "other")


Content = str | tuple[Part, ...] | None


class Turn(Struct, frozen=True):
    """One message of a conversation."""

    role: str
    """`system`, `user`, `assistant` or `tool`."""
    content: Content
    """One text, or parts in their order. None for a message of a literal body that has neither."""
    calls: tuple[Call, ...] = ()
    result_of: str = ""
    """The id of the call that a `tool` turn answers."""
    reasoning: str = ""
    """What the assistant thought before this turn."""
    reasoning_field: str = ""
    """Which of its API's `reasoning_fields` carries that; empty when it is left out."""
    sealed: tuple[Json, ...] = ()
    """The reasoning as the server signed or encrypted it, which is sent unchanged."""
    original: Any = UNSET
    """The message of a literal body that this was read from. Whatever else it holds is sent unchanged."""

    @property
    def parts(self) -> tuple[Part, ...]:
        if isinstance(self.content, str):
            return (Part("text", self.content),)
        return self.content or ()

    @property
    def texts(self) -> list[str]:
        return [part.value for part in self.parts if part.kind == "text"]

    @property
    def text(self) -> str | None:
        """Its texts, each on a new line; None if it has none."""
        if isinstance(self.content, str):
            return self.content
        texts = self.texts
        return "\n".join(texts) if texts else None

    @property
    def media(self) -> list[Part]:
        if isinstance(self.content, str):
            return []
        return [part for part in self.parts if part.is_media]

    def map_texts(self, change: Callable[[str], str]) -> "Turn":
        if self.content is None:
            return self
        if isinstance(self.content, str):
            return replace(self, content=change(self.content))
        parts = [replace(part, value=change(part.value)) if part.kind == "text" else part for part in self.content]
        return replace(self, content=tuple(parts))

    def with_prefix(self, prefix: str) -> "Turn":
        """The turn with these words before all of its texts and media."""
        if isinstance(self.content, str):
            return replace(self, content=prefix + self.content)
        parts = list(self.parts)
        # Some parts of other kinds, such as a thought, must stay at the start.
        first = next((at for at, part in enumerate(parts) if part.kind != "other"), len(parts))
        if first < len(parts) and parts[first].kind == "text":
            parts[first] = replace(parts[first], value=prefix + parts[first].value)
        else:
            parts.insert(first, Part("text", prefix))
        return replace(self, content=tuple(parts))

    def with_suffix(self, suffix: str) -> "Turn":
        """The turn with these words at the end of its last text, or as a last part if it has no text."""
        if isinstance(self.content, str):
            return replace(self, content=self.content + suffix)
        parts = list(self.parts)
        last = max((at for at, part in enumerate(parts) if part.kind == "text"), default=None)
        if last is None:
            parts.append(Part("text", suffix))
        else:
            parts[last] = replace(parts[last], value=parts[last].value + suffix)
        return replace(self, content=tuple(parts))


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


def user(text: str, *media: Part) -> Turn:
    if media:
        return Turn("user", (Part("text", text), *media))
    return Turn("user", text)


def assistant(text: str) -> Turn:
    return Turn("assistant", text)


def result_for(call: Call) -> Turn:
    return Turn("tool", '{"ok": true}', result_of=call.id)


def answered_calls(calls: list[Call], text: str = "") -> list[Turn]:
    """The assistant's turn that makes these calls, and a result for each."""
    return [Turn("assistant", text, tuple(calls)), *map(result_for, calls)]
