"""Converts the body of a Messages request to the body of a chat request."""

import json
from typing import Any

from loadchaos.sim.request import Json, Refusal, list_of, ranged, typed
from loadchaos.sim.traits import Traits

# As in vLLM, other fields of chat, such as `seed` and `ignore_eos`, are accepted and dropped.
_SHARED = ("model", "stream", "temperature", "top_p", "top_k", "cache_salt", "chat_template_kwargs")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def to_chat(body: Json, traits: Traits) -> Json:
    if (limit := ranged(body, "max_tokens", int, None, 1)) is None:
        raise Refusal(400, "`max_tokens` is required.")
    if not (messages := typed(body, "messages", list, [])):
        raise Refusal(400, "`messages` must be a non-empty list.")
    chat = {key: body[key] for key in _SHARED if key in body}
    chat[traits.limit_field] = limit
    chat["stop"] = list_of(body, "stop_sequences", str)
    system = [{"role": "system", "content": _parts(_blocks(body, "system"))}] if body.get("system") else []
    chat["messages"] = system + [each for message in messages for each in _messages(message)]
    chat["tools"] = [_tool(tool) for tool in typed(body, "tools", list, [])]
    if choice := typed(body, "tool_choice", dict, {}):
        chat["parallel_tool_calls"] = not typed(choice, "disable_parallel_tool_use", bool, False)
        chat["tool_choice"] = _tool_choice(choice, traits)
    if typed(body, "thinking", dict, {}).get("type") == "disabled":
        chat["reasoning_effort"] = "none"
    form = typed(typed(body, "output_config", dict, {}), "format", dict, {})
    if form and traits.family != "llama.cpp":
        chat["response_format"] = {"type": form.get("type"), "json_schema": {"schema": form.get("schema")}}
    return chat


def _blocks(holder: Any, key: str) -> list[Any]:
    """Content is a list of blocks, or a string that stands for one text block."""
    if isinstance(holder, dict) and isinstance(holder.get(key), str):
        return [{"type": "text", "text": holder[key]}]
    return list_of(holder, key, dict)


def _parts(blocks: list[Json]) -> list[Json]:
    parts = []
    for block in blocks:
        if block.get("type") == "text":
            parts.append(block)
        elif block.get("type") == "image":
            source = typed(block, "source", dict, {})
            parts.append({"type": "image_url", "image_url": {"url": source.get("url") or source.get("data")}})
        else:
            raise Refusal(400, f"Unexpected content block of type {block.get('type')!r}.")
    return parts


def _messages(message: Any) -> list[Json]:
    """Each tool result becomes a message of its own, ahead of what else the user says."""
    if (role := typed(message, "role", str, None)) not in ("user", "assistant", "system"):
        raise Refusal(400, f"Unknown role {role!r}.")
    results, calls, thoughts, rest = [], [], [], []
    for block in _blocks(message, "content"):
        match role, block.get("type"):
            case "user", "tool_result":
                if not typed(block, "tool_use_id", str, ""):
                    raise Refusal(400, "A `tool_result` block needs a `tool_use_id`.")
                results.append({"role": "tool", "content": _parts(_blocks(block, "content"))})
            case "assistant", "tool_use":
                arguments = json.dumps(typed(block, "input", dict, {}), ensure_ascii=False)
                calls.append({"id": block.get("id"), "function": {"name": block.get("name"), "arguments": arguments}})
            case "assistant", "thinking" | "redacted_thinking":
                thoughts.append(typed(block, "thinking", str, ""))
            case _:
                rest.append(block)
    if results and not rest:
        return results
    return [*results, {"role": role, "content": _parts(rest), "reasoning": "".join(thoughts), "tool_calls": calls}]


def _tool(tool: Any) -> Json:
    if typed(tool, "input_schema", dict, None) is None:
        raise Refusal(400, "Each tool needs an `input_schema`.")
    return {"type": "function", "function": {"parameters" if key == "input_schema" else key: tool[key] for key in tool}}


def _tool_choice(choice: Json, traits: Traits) -> str | Json:
    kind = typed(choice, "type", str, "")
    if traits.family == "llama.cpp":
        kind = {"tool": "any", "none": "auto"}.get(kind, kind)
    if kind == "tool":
        return {"type": "function", "function": {"name": choice.get("name")}}
    if kind not in _CHOICES:
        raise Refusal(400, '`tool_choice.type` must be "auto", "any", "tool" or "none".')
    return _CHOICES[kind]
