"""Anthropic's Messages API."""

import json
from collections.abc import Callable
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from loadchaos.apis import chat
from loadchaos.apis.api import ApiSpec
from loadchaos.apis.fields import all_text, as_list, as_object, only_text, put, put_format, put_sampling, with_text
from loadchaos.apis.messages_reply import MessagesDecoder
from loadchaos.apis.promises import Promises, Tool
from loadchaos.apis.request import Request, Turn
from loadchaos.data.exchange import Call
from loadchaos.data.json_values import leading_value
from loadchaos.data.redact import map_strings
from loadchaos.data.units import Json

_CHOICES: dict[str, Any] = {"auto": "auto", "none": "none", "any": "required", "tool": "named"}
_NO_INPUT = {"type": "object"}
"""This API requires a schema, also of a tool that takes nothing."""
_CHOICE_TYPES = {ours: theirs for theirs, ours in _CHOICES.items()}


def encode(request: Request, base: Json) -> Json:
    body = dict(base)
    if request.turns is not None:
        body["messages"] = _messages([turn for turn in request.turns if not _is_system(turn)])
        if (system := [turn for turn in request.turns if _is_system(turn)]) or body.get("system"):
            put(body, "system", _system(system))
    for field, value in ("model", request.model), ("max_tokens", request.max_tokens), ("stream", request.streamed):
        if value is not None:
            put(body, field, value)
    if request.tools is not None:
        put(body, "tools", [_offer(tool) for tool in request.tools])
    if (choice := request.tool_choice) is not None:
        name = {"name": request.named_tool} if choice == "named" else {}
        put(body, "tool_choice", choice and {"type": _CHOICE_TYPES[choice]} | name)
    if request.json is not None:
        wanted = {"type": "json_schema", "schema": request.schema or {"type": "object"}}
        put_format(body, "output_config", wanted if request.json else None)
    put_sampling(request, body, "stop_sequences")
    return body


def _is_system(turn: Turn) -> bool:
    """A system message that a user's body has among its messages stays there."""
    return turn.role == "system" and "role" not in as_object(turn.original)


def _system(turns: list[Turn]) -> Any:
    def content(turn: Turn) -> Any:
        if turn.original is UNSET:
            return [_text(turn.text or "")]
        return turn.original if turn.text is None else with_text(turn.original, turn.text)

    contents = [content(turn) for turn in turns]
    if len(contents) == 1:
        return contents[0]
    return [block for each in contents for block in (each if isinstance(each, list) else [_text(each)])]


def _messages(turns: list[Turn]) -> list[Any]:
    messages, after_result = list[Any](), False
    for turn in turns:
        is_result = bool(turn.result_of)
        if is_result and after_result:
            # The results of one turn's calls must all be in the next message.
            messages[-1]["content"] += _message(turn)["content"]
        else:
            messages.append(_message(turn))
        after_result = is_result
    return messages


def _message(turn: Turn) -> Any:
    if turn.text is None:
        return turn.original
    if turn.image:
        return {"role": "user", "content": [_text(turn.text), _image(turn.image)]}
    if turn.original is not UNSET:
        return turn.original | {"content": with_text(turn.original["content"], turn.text)}
    if turn.result_of:
        result = {"type": "tool_result", "tool_use_id": turn.result_of, "content": turn.text}
        return {"role": "user", "content": [result]}
    calls = [
        {"type": "tool_use", "id": call.id, "name": call.name, "input": _input(call.arguments)} for call in turn.calls
    ]
    # The API refuses a text block that is blank.
    said = [_text(turn.text)] if turn.text.strip() else []
    thought = list(turn.sealed)
    if turn.reasoning_field:
        # The engines do not read the signature. A server that does refuses this one, and gets only its own blocks.
        thought = [{"type": "thinking", "thinking": turn.reasoning, "signature": ""}]
    return {"role": turn.role, "content": thought + said + calls if calls or thought else turn.text}


def _input(arguments: str) -> Any:
    found = leading_value(arguments)
    return found[0] if found else {}


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _image(url: str) -> Json:
    if not url.startswith("data:"):
        return {"type": "image", "source": {"type": "url", "url": url}}
    media_type, _, data = url.removeprefix("data:").partition(";base64,")
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}


def _offer(tool: Tool) -> Json:
    offer = {"name": tool.name, "description": tool.description, "input_schema": tool.parameters or _NO_INPUT}
    return offer | ({"strict": True} if tool.strict else {})


def turns(body: Json) -> list[Turn]:
    def turn(message: Any) -> Turn:
        role, content = as_object(message).get("role"), as_object(message).get("content")
        is_result = any(as_object(block).get("type") == "tool_result" for block in as_list(content))
        return Turn("tool" if is_result else str(role), only_text(content) if role else None, original=message)

    system = [Turn("system", only_text(body["system"]), original=body["system"])] if body.get("system") else []
    return system + [turn(message) for message in as_list(body.get("messages"))]


def conversation(body: Json) -> list[Turn]:
    found = [Turn("system", all_text(body.get("system")))]
    for message in map(as_object, as_list(body.get("messages"))):
        role, content = str(message.get("role")), message.get("content")
        found += [Turn(role, content)] if isinstance(content, str) else []
        for block in map(as_object, as_list(content)):
            source = as_object(block.get("source"))
            if block.get("type") == "tool_use":
                call = Call(str(block.get("id")), str(block.get("name")), json.dumps(block.get("input")))
                found.append(Turn(role, "", (call,)))
            elif block.get("type") == "tool_result":
                found.append(Turn("tool", all_text(block.get("content")), result_of=str(block.get("tool_use_id"))))
            else:
                image = f"data:{source.get('media_type')};base64,{source['data']}" if "data" in source else ""
                found.append(Turn(role, all_text([block]), image=image))
    return found


def promises(body: Json) -> Promises:
    choice, wanted = as_object(body.get("tool_choice")), as_object(as_object(body.get("output_config")).get("format"))
    common, has_schema = chat.promises(body), wanted.get("type") == "json_schema"
    return replace(
        common,
        choices=1,
        wants_usage=True,
        stops=tuple(each for each in as_list(body.get("stop_sequences")) if isinstance(each, str) and each),
        json="json_schema" if has_schema else "",
        schema=as_object(wanted.get("schema")),
        shaped=common.shaped or has_schema,
        tools=tuple(
            Tool(
                str(tool.get("name")),
                as_object(tool.get("input_schema")),
                str(tool.get("description", "")),
                bool(tool.get("strict")),
            )
            for tool in map(as_object, as_list(body.get("tools")))
        ),
        tool_choice=_CHOICES.get(str(choice.get("type")), "auto"),
        named_tool=str(choice.get("name", "")),
        parses_arguments=True,
    )


def anonymized(body: Json, reword: Callable[[str], str], image: str) -> Json:
    def mend(block: Json) -> Json | None:
        if block.get("type") == "image":
            return _image(image)
        if block.get("type") == "document":
            return _text(reword("A document."))
        if block.get("type") == "redacted_thinking" or (block.get("type") == "thinking" and block.get("signature")):
            return _text(reword("A thought."))  # The server can read the reasoning out of a signature.
        if block.get("type") == "tool_use":
            return block | {"input": map_strings(block.get("input"), lambda text: "river")}
        return None

    return chat.reworded(body, reword, mend)


SPEC = ApiSpec(
    title="Messages",
    path="/v1/messages",
    input_field="messages",
    encode=encode,
    promises=promises,
    decoder=MessagesDecoder,
    turns=turns,
    conversation=conversation,
    anonymized=anonymized,
    essential_fields=("messages", "max_tokens", "model"),
    limit_fields=("max_tokens",),
    stream_fields=("stream",),
    list_fields=("messages", "tools"),
    schema_fields=("output_config", "tools"),
    system_field="system",
    reasoning_fields=("thinking",),
    seals_reasoning=True,
    lacks=frozenset(
        {"json_object", "n", "logprobs", "logit_bias", "penalties", "seed", "stop_token_ids", "no-limit"}
        | {"regex", "choice", "grammar"}
    ),
    headers={"anthropic-version": "2023-06-01"},
    key_header="x-api-key",
)
