"""Converts the body of a Responses request to the body of a chat request."""

from typing import Any

from loadchaos.sim.request import Json, Refusal, list_of, ranged, typed
from loadchaos.sim.traits import Traits

_SHARED = ("model", "stream", "temperature", "top_p", "parallel_tool_calls")
_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text")


def to_chat(body: Json, conversation: list[Json], traits: Traits) -> Json:
    """`conversation` is the chat messages of the earlier responses and of this request's input."""
    chat = {key: body[key] for key in (*_SHARED, *traits.responses_extensions) if key in body}
    chat[traits.limit_field] = ranged(body, "max_output_tokens", int, None, 1)
    instructions = typed(body, "instructions", str, "")
    chat["messages"] = ([{"role": "system", "content": instructions}] if instructions else []) + conversation
    chat["tools"] = [_tool(tool) for tool in typed(body, "tools", list, [])]
    choice = body.get("tool_choice")
    if isinstance(choice, dict):
        chat["tool_choice"] = {"type": "function", "function": {"name": choice.get("name")}}
    elif choice != "auto":  # This is the default, also with no tools.
        chat["tool_choice"] = choice
    chat["reasoning_effort"] = typed(typed(body, "reasoning", dict, {}), "effort", str, None)
    if form := typed(typed(body, "text", dict, {}), "format", dict, {}):
        chat["response_format"] = {"type": form.get("type"), "json_schema": form}
    if "message.output_text.logprobs" in list_of(body, "include", str):
        chat |= {"logprobs": True, "top_logprobs": body.get("top_logprobs")}
    return chat


def to_messages(items: Any) -> list[Json]:
    """The chat messages for an `input` or an `output`. Adjacent items of the model make one assistant message."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    if not isinstance(items, list):
        raise Refusal(400, "`input` must be a string or a list of items.")
    messages: list[Json] = []

    def assistant() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": [], "reasoning": "", "tool_calls": []})
        return messages[-1]

    for item in items:
        kind = typed(item, "type", str, "message")
        if kind.startswith("function_call") and not typed(item, "call_id", str, ""):
            raise Refusal(400, f"A `{kind}` item needs a `call_id`.")
        if kind == "message" and item.get("role") == "assistant":
            assistant()["content"] += _parts(item, "content")
        elif kind == "message" and item.get("role") in ("user", "system", "developer"):
            messages.append({"role": item["role"], "content": _parts(item, "content")})
        elif kind == "reasoning":
            parts = _parts(item, "content") or _parts(item, "summary")
            assistant()["reasoning"] += "".join(part.get("text", "") for part in parts)
        elif kind == "function_call":
            assistant()["tool_calls"].append({"id": item["call_id"], "function": item})
        elif kind == "function_call_output":
            messages.append({"role": "tool", "content": _parts(item, "output")})
        else:
            raise Refusal(400, f"Unknown input item of type {kind!r} and role {item.get('role')!r}.")
    return messages


def _parts(item: Json, key: str) -> list[Json]:
    if isinstance(item.get(key), str):
        return [{"type": "text", "text": item[key]}]
    parts: list[Json] = []
    for part in list_of(item, key, dict):
        kind = part.get("type")
        if kind in _TEXT_PARTS or kind == "refusal":
            parts.append({"type": "text", "text": typed(part, "refusal" if kind == "refusal" else "text", str, "")})
        elif kind == "input_image":
            parts.append({"type": "image_url", "image_url": {"url": part.get("image_url")}})
        else:
            raise Refusal(400, f"Unknown content part of type {kind!r}.")
    return parts


def _tool(tool: Any) -> Json:
    if typed(tool, "type", str, None) != "function":
        raise Refusal(400, "Only tools of type `function` are supported.")
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
