"""The Chat Completions API."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from msgspec import UNSET

from loadchaos.apis.api import ApiSpec
from loadchaos.apis.chat_reply import ChatDecoder
from loadchaos.apis.constraints import constraint_in
from loadchaos.apis.promises import Promises, Tool
from loadchaos.apis.request import Request, Turn
from loadchaos.data.units import Json

_SHAPING = re.compile("response_format|tools|structured_outputs|grammar|regex|ebnf|min_tokens|guided_.*|.*_penalty")
_REASONING_SWITCH = re.compile(".*(reasoning|thinking|chat_template_kwargs).*")
_PROSE_KEYS = ("content", "text", "prompt", "description", "reasoning", "reasoning_content", "user", "title", "suffix")
_STRING_OR_KEY = re.compile(r'"(?:[^"\\]|\\.)*"(\s*:)?')


def encode(request: Request, base: Json) -> Json:
    body = {} if request.turns is None else {"messages": [_message(turn) for turn in request.turns]}
    return with_options(request, base | body)


def with_options(request: Request, body: Json) -> Json:
    """Writes all but the conversation into `body`, and returns it. The Completions API has the same fields."""

    def put(field: str, value: object) -> None:
        if value:
            body[field] = value
        else:
            body.pop(field, None)

    if request.model is not None:
        put("model", request.model)
    if request.max_tokens is not None:
        body.pop("max_completion_tokens", None)
        put("max_tokens", request.max_tokens)
    if request.streamed is not None:
        put("stream", request.streamed)
        put("stream_options", request.streamed and request.wants_usage and {"include_usage": True})
    if request.tools is not None:
        put("tools", [_offer(tool) for tool in request.tools])
    if request.tool_choice == "named":
        put("tool_choice", {"type": "function", "function": {"name": request.named_tool}})
    elif request.tool_choice is not None:
        put("tool_choice", request.tool_choice)
    if request.json == "json_schema":
        schema = {"name": "answer", "strict": True, "schema": request.schema}
        put("response_format", {"type": "json_schema", "json_schema": schema})
    elif request.json is not None:
        put("response_format", request.json and {"type": request.json})
    if request.logprobs is not None:
        body.update(logprobs=True, top_logprobs=request.logprobs)
    for field, value in (
        ("temperature", request.temperature),
        ("top_p", request.top_p),
        ("presence_penalty", request.penalty),
        ("frequency_penalty", request.penalty),
        ("seed", request.seed),
        ("n", request.choices),
        ("logit_bias", request.logit_bias),
        ("stop", request.stops),
        ("stop_token_ids", request.stop_token_ids),
        ("ignore_eos", request.ignore_eos),
    ):
        if value is not None:
            body[field] = value
    body.update(request.extra)
    return body


def _message(turn: Turn) -> Any:
    if turn.text is None:
        return turn.original
    content = [{"type": "text", "text": turn.text}, _image(turn.image)] if turn.image else turn.text
    if turn.original is not UNSET:
        return turn.original | {"content": content}
    message: Json = {"role": turn.role, "content": content}
    if turn.result_of:
        message["tool_call_id"] = turn.result_of
    if turn.calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in turn.calls
        ]
    return message


def _image(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def _offer(tool: Tool) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function | ({"strict": True} if tool.strict else {})}


def turns(body: Json) -> list[Turn]:
    def turn(message: Any) -> Turn:
        role, content = _object(message).get("role"), _object(message).get("content")
        return Turn(str(role), content if isinstance(content, str) else None, original=message)

    return [turn(message) for message in _list(body.get("messages"))]


def _object(value: Any) -> Json:
    """A user's body may hold anything, and a value of the wrong type promises nothing."""
    return value if isinstance(value, dict) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _positive(value: Any) -> int | None:
    return value if type(value) is int and value > 0 else None


def _tool(function: Json) -> Tool:
    return Tool(str(function.get("name")), _object(function.get("parameters")), strict=bool(function.get("strict")))


@lru_cache(maxsize=1024)
def _has_field(pattern: re.Pattern[str], fields: tuple[str, ...]) -> bool:
    """Cached, because a run's bodies have few different sets of fields."""
    return any(map(pattern.fullmatch, fields))


def promises(body: Json, *, templated: bool = True) -> Promises:
    fields = tuple(body)
    streamed, stop, choice = body.get("stream") is True, body.get("stop"), body.get("tool_choice")
    wanted, named = _object(body.get("response_format")), _object(_object(choice).get("function"))
    return Promises(
        streamed=streamed,
        max_tokens=_positive(body.get("max_tokens", body.get("max_completion_tokens"))),
        choices=_positive(body.get("n")) or 1,
        model=str(body.get("model", "")),
        templated=templated,
        wants_usage=not streamed or bool(_object(body.get("stream_options")).get("include_usage")),
        stops=tuple(each for each in _list(stop) or [stop] if isinstance(each, str) and each),
        stop_token_ids=tuple(_list(body.get("stop_token_ids"))),
        ignore_eos=bool(body.get("ignore_eos")),
        min_tokens=bool(body.get("min_tokens")),
        echo=bool(body.get("echo")),
        shows_special_tokens=body.get("skip_special_tokens") is False,
        json=wanted["type"] if wanted.get("type") in ("json_object", "json_schema") else "",
        schema=_object(_object(wanted.get("json_schema")).get("schema")),
        constraint=constraint_in(body),
        shaped=_has_field(_SHAPING, fields),
        tools=tuple(
            _tool(each) for tool in _list(body.get("tools")) if (each := _object(_object(tool).get("function")))
        ),
        tool_choice="named" if named else choice if choice in ("none", "required") else "auto",
        named_tool=str(named.get("name", "")),
        logit_bias=_object(body.get("logit_bias")),
        switches_reasoning=_has_field(_REASONING_SWITCH, fields),
    )


def anonymized(body: Json, reword: Callable[[str], str], image: str) -> Json:
    def walk(value: Any, key: str) -> Any:
        if isinstance(value, dict) and value.get("type") == "image_url":
            return _image(image)
        if isinstance(value, dict):
            is_person = value.get("role") in ("user", "system")
            return {name: walk(item, name) for name, item in value.items() if not (is_person and name == "name")}
        if isinstance(value, list):
            return [walk(item, key) for item in value]
        if isinstance(value, str) and key == "arguments":
            return _STRING_OR_KEY.sub(lambda found: found[0] if found[1] else '"river"', value)
        return reword(value) if isinstance(value, str) and value and key in _PROSE_KEYS else value

    return {key: walk(value, key) for key, value in body.items() if key != "metadata"}


SPEC = ApiSpec(
    path="/v1/chat/completions",
    input_field="messages",
    encode=encode,
    promises=promises,
    decoder=ChatDecoder,
    turns=turns,
    anonymized=anonymized,
    essential_fields=("messages", "prompt", "max_tokens", "max_completion_tokens", "model"),
    limit_fields=("max_tokens", "max_completion_tokens"),
    stream_fields=("stream", "stream_options"),
    list_fields=("messages", "tools"),
    schema_fields=("response_format", "tools"),
)
