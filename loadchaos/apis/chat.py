"""The Chat Completions API."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from loadchaos.apis import content
from loadchaos.apis.api import ApiSpec
from loadchaos.apis.chat_reply import ChatDecoder
from loadchaos.apis.constraints import constraint_in
from loadchaos.apis.fields import as_list, as_object, positive, put, put_sampling
from loadchaos.apis.promises import Promises, Tool
from loadchaos.apis.request import Part, Request, Turn
from loadchaos.data.exchange import Call
from loadchaos.data.units import Json

_SHAPING = re.compile("response_format|tools|structured_outputs|grammar|regex|ebnf|min_tokens|guided_.*|.*_penalty")
_KNOWN_FIELD = re.compile(
    f"{_SHAPING.pattern}|messages|input|system|model|stop.*|bad_words|text|output_config|.*schema|structural_tag"
    "|tool_choice|chat_template"
)
"""In these fields, a text with spaces may be part of a schema, a grammar or a stop, and so of the fault."""
_REASONING_SWITCH = re.compile(".*(reasoning|think|chat_template_(kw)?args).*")
_PROSE_KEYS = (
    "content", "text", "prompt", "description", "reasoning", "reasoning_content", "user", "title", "suffix", "system",
    "thinking", "instructions", "input", "output", "refusal", "safety_identifier", "prompt_cache_key",
)  # fmt: skip
_NEUTRAL_FIELDS = (
    "messages", "model", "max_tokens", "max_completion_tokens", "stream", "stream_options", "tools", "tool_choice",
    "response_format", "stop", "logprobs", "top_logprobs",
)  # fmt: skip
"""`request_in` reads these. Any other field has the same name in every API that takes it."""
_STRING_OR_KEY = re.compile(r'"(?:[^"\\]|\\.)*"(\s*:)?')
_AUDIO_FORMATS = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/mp3": "mp3", "audio/mpeg": "mp3"}
"""The API takes audio inline in these formats. Engines take any other as a URL."""


def encode(request: Request, base: Json) -> Json:
    body = {} if request.turns is None else {"messages": [_message(turn) for turn in request.turns]}
    return with_options(request, base | body)


def with_options(request: Request, body: Json) -> Json:
    """Writes all but the conversation into `body`, and returns it. The Completions API has the same fields."""
    if request.model is not None:
        put(body, "model", request.model)
    if request.max_tokens is not None:
        body.pop("max_completion_tokens", None)
        put(body, "max_tokens", request.max_tokens)
    if request.streamed is not None:
        put(body, "stream", request.streamed)
        put(body, "stream_options", request.streamed and request.wants_usage and {"include_usage": True})
    if request.tools is not None:
        put(body, "tools", [_offer(tool) for tool in request.tools])
    if request.tool_choice == "named":
        put(body, "tool_choice", {"type": "function", "function": {"name": request.named_tool}})
    elif request.tool_choice is not None:
        put(body, "tool_choice", request.tool_choice)
    if request.json == "json_schema":
        schema = {"name": "answer", "strict": True, "schema": request.schema}
        put(body, "response_format", {"type": "json_schema", "json_schema": schema})
    elif request.json is not None:
        put(body, "response_format", request.json and {"type": request.json})
    if request.logprobs is not None:
        body.update(logprobs=True, top_logprobs=request.logprobs)
    put_sampling(request, body)
    return body


def _message(turn: Turn) -> Any:
    if turn.content is None:
        return turn.original
    written = content.write(turn.content, write_part)
    if isinstance(turn.original, dict):
        return turn.original | {"content": written}
    message: Json = {"role": turn.role, "content": written}
    if turn.result_of:
        message["tool_call_id"] = turn.result_of
    if turn.reasoning_field:
        message[turn.reasoning_field] = turn.reasoning
    if turn.calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in turn.calls
        ]
    return message


def write_part(part: Part) -> Json:
    if part.kind == "text":
        return {"type": "text", "text": part.value}
    inline = content.inline_data(part.value)
    if part.kind == "file" or part.file_id:
        return {"type": "file", "file": file_fields(part)}
    if part.kind == "audio" and inline and inline[0] in _AUDIO_FORMATS:
        return {"type": "input_audio", "input_audio": {"data": inline[1], "format": _AUDIO_FORMATS[inline[0]]}}
    location = {"url": part.value}
    put(location, "detail", part.detail)
    return {"type": f"{part.kind}_url", f"{part.kind}_url": location}


def file_fields(part: Part) -> Json:
    """The Responses API has the same fields for a file."""
    if part.file_id:
        return {"file_id": part.file_id}
    if part.value.startswith("data:"):
        return {"filename": part.name or "document.pdf", "file_data": part.value}
    return {"file_url": part.value}


def _offer(tool: Tool) -> Json:
    function = {
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.parameters,
        "strict": tool.strict,
    }
    return {"type": "function", "function": {key: value for key, value in function.items() if value not in ({}, False)}}


def turns(body: Json) -> list[Turn]:
    def turn(message: Any) -> Turn:
        fields = as_object(message)
        return Turn(str(fields.get("role")), content.read(fields.get("content")), original=message)

    return [turn(message) for message in as_list(body.get("messages"))]


def _tool(function: Json) -> Tool:
    name, description = str(function.get("name")), str(function.get("description", ""))
    return Tool(name, as_object(function.get("parameters")), description, bool(function.get("strict")))


@lru_cache(maxsize=1024)
def _has_field(pattern: re.Pattern[str], fields: tuple[str, ...]) -> bool:
    """Cached, because a run's bodies have few different sets of fields."""
    return any(map(pattern.fullmatch, fields))


def promises(body: Json, *, templated: bool = True) -> Promises:
    fields = tuple(body)
    streamed, stop, choice = body.get("stream") is True, body.get("stop"), body.get("tool_choice")
    wanted, named = as_object(body.get("response_format")), as_object(as_object(choice).get("function"))
    return Promises(
        streamed=streamed,
        max_tokens=positive(body.get("max_tokens")) or positive(body.get("max_completion_tokens")),
        choices=positive(body.get("n")) or 1,
        model=str(body.get("model", "")),
        templated=templated,
        wants_usage=not streamed or bool(as_object(body.get("stream_options")).get("include_usage")),
        stops=tuple(each for each in as_list(stop) or [stop] if isinstance(each, str) and each),
        stop_token_ids=tuple(as_list(body.get("stop_token_ids"))),
        ignore_eos=bool(body.get("ignore_eos")),
        min_tokens=bool(body.get("min_tokens")),
        echo=bool(body.get("echo")),
        shows_special_tokens=body.get("skip_special_tokens") is False,
        json=wanted["type"] if wanted.get("type") in ("json_object", "json_schema") else "",
        schema=as_object(as_object(wanted.get("json_schema")).get("schema")),
        constraint=constraint_in(body),
        shaped=_has_field(_SHAPING, fields),
        tools=tuple(
            _tool(each) for tool in as_list(body.get("tools")) if (each := as_object(as_object(tool).get("function")))
        ),
        tool_choice="named" if named else choice if choice in ("none", "required") else "auto",
        named_tool=str(named.get("name", "")),
        logprobs=bool(body.get("logprobs")),
        logit_bias=as_object(body.get("logit_bias")),
        switches_reasoning=_has_field(_REASONING_SWITCH, fields),
    )


def reasoning_switch(body: Json) -> Json:
    """The fields of a body that may turn reasoning on or off, or set its length."""
    return {field: value for field, value in body.items() if _REASONING_SWITCH.fullmatch(field)}


def request_in(body: Json) -> Request:
    """A body as a request that any API can write."""
    promised = promises(body)
    return Request(
        turns=[_simplified(turn) for turn in conversation(body)],
        model=promised.model,
        max_tokens=promised.max_tokens,
        streamed=promised.streamed,
        tools=list(promised.tools),
        tool_choice=promised.tool_choice if "tool_choice" in body else None,
        named_tool=promised.named_tool,
        json=promised.json,
        schema=promised.schema,
        stops=list(promised.stops) or None,
        logprobs=(positive(body.get("top_logprobs")) or 0) if body.get("logprobs") else None,
        extra={field: value for field, value in body.items() if field not in _NEUTRAL_FIELDS},
    )


def _simplified(turn: Turn) -> Turn:
    """Texts alone are joined, since every role of every server takes one string."""
    if all(part.kind == "text" for part in turn.parts):
        return replace(turn, content=turn.text or "")
    return turn


def conversation(body: Json) -> list[Turn]:
    return [_neutral_turn(as_object(message)) for message in as_list(body.get("messages"))]


def _neutral_turn(message: Json) -> Turn:
    said, calls = content.read_portable(message.get("content")), []
    for call in map(as_object, as_list(message.get("tool_calls"))):
        function = as_object(call.get("function"))
        calls.append(Call(str(call.get("id")), str(function.get("name")), str(function.get("arguments"))))
    return Turn(str(message.get("role")), said, tuple(calls), str(message.get("tool_call_id", "")))


def anonymized(body: Json, reword: Callable[[str], str], image: str) -> Json:
    return reworded(body, reword, lambda block: stand_in(block, reword, image, write_part))


def stand_in(block: Json, reword: Callable[[str], str], image: str, write: Callable[[Part], Json]) -> Json | None:
    """What takes the place of a block of media in a body without the user's data; None for any other object."""
    media_type = content.media_type_of(block)
    if not media_type:
        return None
    kind = content.MEDIA_TYPES[media_type]
    if kind == "image":
        return write(Part("image", image))
    if kind == "audio":
        return write(Part("audio", content.silence_url()))
    return write(Part("text", reword("A video." if kind == "video" else "A document.")))


def reworded(body: Json, reword: Callable[[str], str], mend: Callable[[Json], Json | None]) -> Json:
    """The body of any API with its prose reworded. `mend` gives what takes the place of an object, if anything does."""

    def walk(value: Any, key: str, is_vendors: bool) -> Any:
        # A schema's properties can have any name, such as that of a kind of media.
        if isinstance(value, dict) and key != "properties" and (mended := mend(value)):
            return mended
        if isinstance(value, dict):
            is_person = value.get("role") in ("user", "system")
            return {
                name: walk(item, name, is_vendors) for name, item in value.items() if not (is_person and name == "name")
            }
        if isinstance(value, list):
            return [walk(item, key, is_vendors) for item in value]
        if isinstance(value, str) and key == "arguments":
            return _STRING_OR_KEY.sub(lambda found: found[0] if found[1] else '"river"', value)
        if not isinstance(value, str) or not value:
            return value
        # A vendor's own field may hold prose under any name. Settings and names have no spaces, and are in ASCII.
        is_prose = key in _PROSE_KEYS or (is_vendors and (" " in value or not value.isascii()))
        return reword(value) if is_prose else value

    return {key: walk(value, key, not _KNOWN_FIELD.fullmatch(key)) for key, value in body.items() if key != "metadata"}


SPEC = ApiSpec(
    title="Chat Completions",
    path="/v1/chat/completions",
    input_field="messages",
    encode=encode,
    promises=promises,
    decoder=ChatDecoder,
    turns=turns,
    conversation=conversation,
    anonymized=anonymized,
    essential_fields=("messages", "prompt", "max_tokens", "max_completion_tokens", "model"),
    limit_fields=("max_tokens", "max_completion_tokens"),
    stream_fields=("stream", "stream_options"),
    list_fields=("messages", "tools"),
    schema_fields=("response_format", "tools"),
    reasoning_fields=("reasoning_content", "reasoning"),
)
