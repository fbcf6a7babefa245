"""What a request means, whichever API it is written in. A gateway must carry all of it upstream."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

from msgspec import Struct

from loadchaos.apis import APIS
from loadchaos.apis.fields import as_object
from loadchaos.apis.request import MediaKind, Part
from loadchaos.data.json_values import leading_value
from loadchaos.data.op import Op
from loadchaos.data.units import Json

_STANDARD = (
    "temperature", "top_p", "seed", "presence_penalty", "frequency_penalty", "logit_bias", "logprobs", "top_logprobs",
    "parallel_tool_calls", "reasoning_effort",
)  # fmt: skip
EXTENSIONS = (
    "top_k", "min_p", "repetition_penalty", "length_penalty", "use_beam_search", "allowed_token_ids", "bad_words",
    "custom_logit_processor", "ignore_eos", "min_tokens", "stop_token_ids", "stop_regex", "include_stop_str_in_output",
    "no_stop_trim", "skip_special_tokens", "echo", "truncate_prompt_tokens", "thinking_token_budget", "chat_template",
    "chat_template_kwargs", "continue_final_message", "structured_outputs", "regex", "ebnf", "grammar",
    "repeat_penalty", "typical_p", "mirostat",
)  # fmt: skip
"""Engines take these beyond the Chat Completions API, so a gateway may leave them out on purpose."""
WITHOUT_EFFECT: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("temperature", "top_p", "repetition_penalty", "length_penalty", "repeat_penalty"), (1,)),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "min_p", "min_tokens", "mirostat"), (0,)),
    **dict.fromkeys(("ignore_eos", "use_beam_search", "echo", "continue_final_message"), (False,)),
    **dict.fromkeys(("include_stop_str_in_output", "no_stop_trim"), (False,)),
    **dict.fromkeys(("parallel_tool_calls", "skip_special_tokens"), (True,)),
    "typical_p": (1,),
    "top_k": (0, -1),
}
"""The values that turn a setting off. Routers that parse a request into a struct write them out."""
_LIMITS = ("max_tokens", "max_completion_tokens")
_NO_PARAMETERS: tuple[Json, ...] = ({}, {"type": "object"})
_READ = {
    *_STANDARD, *EXTENSIONS, *_LIMITS, "messages", "model", "stream", "stream_options", "stop", "n", "tools",
    "tool_choice", "response_format",
}  # fmt: skip


class Item(Struct, frozen=True):
    """One part of a conversation."""

    role: str
    kind: Literal["text", "call", "result"] | MediaKind
    value: Any
    """The text, the media's URL or id, or a call's name and arguments."""
    of_call: int | None = None
    """For a result, the place of its call among all calls. A gateway may give both a new id."""


def conversation_of(op: Op) -> list[Item]:
    """Parts of unknown kinds are left out, since nothing says what they should become in another API."""
    items: list[Item] = []
    call_ids: list[str] = []
    # Chat Completions has no media in a tool's result, so gateways move it to a user's message after the results.
    results_media: list[Item] = []
    for turn in APIS[op.api].conversation(op.body):
        role = "system" if turn.role == "developer" else turn.role
        if role == "tool":
            place = call_ids.index(turn.result_of) if turn.result_of in call_ids else None
            items.append(Item(role, "result", turn.text or "", place))
            results_media += _items("user", turn.media)
        else:
            items += [*results_media, *_items(role, turn.parts)]
            results_media = []
        for call in turn.calls:
            parsed = leading_value(call.arguments)
            items.append(Item(role, "call", [call.name, parsed[0] if parsed else call.arguments]))
            call_ids.append(call.id)
    return items + results_media


def _items(role: str, parts: Iterable[Part]) -> Iterator[Item]:
    for part in parts:
        if part.kind != "other" and (part.value or part.file_id):
            yield Item(role, part.kind, part.value or part.file_id)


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
    """A chat body with only the fields that are compared."""
    return {field: value for field, value in body.items() if field in _READ}
