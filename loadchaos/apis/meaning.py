"""What a request means, whichever API it is written in. A gateway must carry all of it upstream."""

from typing import Any, Literal

from msgspec import Struct

from loadchaos.apis import APIS
from loadchaos.apis.fields import as_object
from loadchaos.data.json_values import leading_value
from loadchaos.data.op import Op
from loadchaos.data.units import Json

_STANDARD = (
    "temperature", "top_p", "seed", "presence_penalty", "frequency_penalty", "logit_bias", "logprobs", "top_logprobs",
    "parallel_tool_calls", "reasoning_effort",
)  # fmt: skip
EXTENSIONS = ("top_k", "min_p", "repetition_penalty", "ignore_eos", "chat_template_kwargs")
"""Engines take these beyond the Chat Completions API, so a gateway may leave them out on purpose."""
_LIMITS = ("max_tokens", "max_completion_tokens")
_NO_PARAMETERS: tuple[Json, ...] = ({}, {"type": "object"})
_READ = {
    *_STANDARD, *EXTENSIONS, *_LIMITS, "messages", "model", "stream", "stream_options", "stop", "n", "tools",
    "tool_choice", "response_format",
}  # fmt: skip


class Item(Struct, frozen=True):
    """One part of a conversation."""

    role: str
    kind: Literal["text", "image", "call", "result"]
    value: Any
    """The text, the image's URL, or a call's name and arguments."""
    of_call: int | None = None
    """For a result, the place of its call among all calls. A gateway may give both a new id."""


def conversation_of(op: Op) -> list[Item]:
    items, call_ids = [], list[str]()
    for turn in APIS[op.api].conversation(op.body):
        role = "system" if turn.role == "developer" else turn.role
        if role == "tool":
            place = call_ids.index(turn.result_of) if turn.result_of in call_ids else None
            items.append(Item(role, "result", turn.text or "", place))
        elif turn.text:
            items.append(Item(role, "text", turn.text))
        items += [Item(role, "image", turn.image)] if turn.image else []
        for call in turn.calls:
            parsed = leading_value(call.arguments)
            items.append(Item(role, "call", [call.name, parsed[0] if parsed else call.arguments]))
            call_ids.append(call.id)
    return items


def settings_of(op: Op) -> Json:
    """Each setting that the request makes, under its name on the Chat Completions API."""
    body, promised = op.body, APIS[op.api].promises(op.body)
    of_schema = as_object(as_object(body.get("response_format")).get("json_schema"))
    where_set = {
        "max_tokens": promised.max_tokens,
        "stop": sorted(promised.stops),
        "n": promised.choices > 1 and promised.choices,
        "tools": [tool.name for tool in promised.tools],
        "tools.description": {tool.name: tool.description for tool in promised.tools if tool.description},
        "tools.parameters": {
            tool.name: tool.parameters for tool in promised.tools if tool.parameters not in _NO_PARAMETERS
        },
        "tools.strict": {tool.name: True for tool in promised.tools if tool.strict},
        "tool_choice": promised.tool_choice != "auto" and (promised.named_tool or promised.tool_choice),
        "response_format": promised.json,
        "response_format.schema": promised.schema,
        "response_format.strict": of_schema.get("strict"),
    }
    plain = {name: body[name] for name in (*_STANDARD, *EXTENSIONS) if body.get(name) is not None}
    return {name: value for name, value in where_set.items() if value} | plain


def fields_for(setting: str) -> tuple[str, ...]:
    """The fields of a chat body that hold a setting, or `messages`."""
    return _LIMITS if setting in _LIMITS else (setting.partition(".")[0],)


def meaningful_part(body: Json) -> Json:
    """A chat body without the fields that a gateway adds, which may hold its keys."""
    return {field: value for field, value in body.items() if field in _READ}
