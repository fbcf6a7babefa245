"""How the standalone script reads the APIs beyond chat. It holds a copy of this, so only Python 3.9 may be used."""

from __future__ import annotations

import base64
import json
import struct
from typing import Any

FINISHES = {"end_turn": "stop", "stop_sequence": "stop", "max_tokens": "length", "tool_use": "tool_calls"}
FINISHES |= {"completed": "stop", "incomplete": "length", "model_context_window_exceeded": "length"}
FINISHES |= {"pause_turn": "stop", "refusal": "content_filter", "abort": "abort", "error": "error"}
EARLY_FINISHES = (
    "schema_enforcement_failed", "server_timeout", "compaction", "reasoning_deadline_exceeded", "max_messages",
    "steered",
)  # fmt: skip
"""With these, a server says that it ended a reply before the model did."""
FINISHES |= {reason: reason for reason in EARLY_FINISHES}
FLAWS = (
    "event-name", "order", "after-terminal", "no-terminal", "block-index", "delta-type", "sequence", "unnumbered",
    "list-index", "sum", "item-changed", "call-id", "item-id", "cut-item", "terminal-status", "after-end",
    "two-finishes",
)  # fmt: skip
"""The breaches of a stream's grammar that the script can tell."""


def add(reply: Any, place: Any, field: str, text: str | None) -> None:
    choice = reply.choices[0]
    if field in ("name", "arguments"):
        choice["calls"].setdefault(place, {"name": "", "arguments": ""})[field] += text or ""
        reply.chunks["tool"] += bool(text)
    else:
        choice[field] += text or ""
    reply.chunks["token"] += bool(text)


def note(reply: Any, **breaches: Any) -> None:
    reply.flaws |= {kind.replace("_", "-") for kind, is_there in breaches.items() if is_there}


def read_messages(name: str | None, event: dict[str, Any], reply: Any) -> None:
    """`name` is that of the server-sent event, and None for a whole body."""
    kind, index, state = event.get("type", ""), event.get("index"), reply.state
    message, delta = event.get("message") or event, event.get("delta") or {}
    blocks, opened = state.setdefault("blocks", {}), state.setdefault("open", set())
    if name is not None and kind.startswith(("message_", "content_block_")):
        note(reply, event_name=name != kind, after_terminal="ended" in state)
        note(reply, order=("begun" in state) == (kind == "message_start") or (kind == "message_delta" and opened))
        state["begun"] = True
    started = [(index, event["content_block"])] if kind == "content_block_start" else []
    for place, block in [*started, *enumerate(message.get("content") or [])]:
        note(reply, block_index=place != len(blocks))
        blocks[place] = block["type"]
        opened |= {place} if started else set()
        add(reply, place, "content", block.get("text"))
        add(reply, place, "reasoning", block.get("thinking"))
        if block["type"] == "tool_use":
            add(reply, place, "name", block.get("name"))
            add(reply, place, "arguments", json.dumps(block["input"]) if block.get("input") or not started else "")
    note(reply, order=kind in ("content_block_delta", "content_block_stop") and index not in opened)
    for key, block_type, field in (
        ("text", "text", "content"),
        ("thinking", "thinking", "reasoning"),
        ("partial_json", "tool_use", "arguments"),
    ):
        if key in delta:
            note(reply, delta_type=blocks.get(index) != block_type)
            add(reply, index, field, delta[key])
    if kind == "content_block_stop":
        opened.discard(index)
        if call := reply.choices[0]["calls"].get(index):
            call["arguments"] = call["arguments"] or "{}"
    if reason := delta.get("stop_reason") or message.get("stop_reason"):
        reply.choices[0]["finish"] = FINISHES.get(reason, f"stop_reason {reason}")
        note(reply, no_terminal=name is not None)
    if kind == "message_stop":
        state["ended"] = True
        reply.flaws.discard("no-terminal")
    if usage := message.get("usage"):
        prompt = sum(usage.get(f"{part}input_tokens") or 0 for part in ("", "cache_read_", "cache_creation_"))
        reply.usage = [prompt or reply.usage[0], usage.get("output_tokens"), None]


def text_of(item: dict[str, Any]) -> str:
    parts = item.get("content") or item.get("summary") or []
    return str(item.get("arguments") or "".join(part.get("text") or part.get("refusal") or "" for part in parts))


def squeezed(items: list[dict[str, Any]]) -> str:
    said = (item.get("name", "") + text_of(item) for item in items if item["type"] != "reasoning")
    return "".join("".join(said).split())


def read_responses(name: str | None, event: dict[str, Any], reply: Any) -> None:
    kind, state, item = event.get("type", "").removeprefix("response."), reply.state, event.get("item") or {}
    items, done = state.setdefault("items", []), state.setdefault("done", [])
    if name is not None:
        number, last = event.get("sequence_number"), state.get("number", -1)
        note(reply, event_name=name != event.get("type"), after_terminal="ended" in state)
        note(reply, unnumbered=(number is None) != (last is None) and last != -1)
        note(reply, sequence=number is not None and last is not None and number != last + 1)
        state["number"] = number
    if kind == "output_item.added":
        items.append(item | {"deltas": "", "parts": 0})
        add(reply, len(items) - 1, "name" if "name" in item else "content", item.get("name"))
    if kind.endswith((".added", ".delta", ".done")):
        read_part_of_item(kind, event, reply)
    if name is None or kind in ("completed", "incomplete", "failed"):
        response = event.get("response") or event
        status, output, usage = response.get("status"), response.get("output") or [], response.get("usage") or {}
        for place, whole in enumerate([] if items else output):
            add_item(reply, place, whole)
            add(reply, place, "name" if "name" in whole else "content", whole.get("name"))
        is_complete, pairs = status == "completed", list(zip(done, output))  # noqa: B905
        note(reply, terminal_status=name is not None and status != kind, order=is_complete and len(done) < len(items))
        note(reply, cut_item=is_complete and any(each.get("status") == "incomplete" for each in output + done))
        note(reply, **{"item_changed" if is_complete else "sum": done and squeezed(done) != squeezed(output)})
        note(reply, call_id=any(old.get("call_id") != new.get("call_id") for old, new in pairs))
        note(reply, item_id=any(old.get("id") != new.get("id") for old, new in pairs))
        state["ended"], reply.usage = True, [usage.get(f"{part}_tokens") for part in ("input", "output", "total")]
        finish = "tool_calls" if is_complete and reply.choices[0]["calls"] else FINISHES.get(status or kind, status)
        reason = (response.get("incomplete_details") or {}).get("reason")
        if finish == "length" and reason in ("content_filter", *EARLY_FINISHES):
            finish = reason
        reply.reasoning_tokens = (usage.get("output_tokens_details") or {}).get("reasoning_tokens") or 0
        reply.choices[0]["finish"] = finish or ""
        reply.error = reply.error or str((response.get("error") or {}).get("message") or "")
        if status == "failed" and not reply.error:
            reply.error = "the response has the status `failed`"


def add_item(reply: Any, place: int, item: dict[str, Any], text: str | None = None, is_refusal: bool = False) -> None:
    field = {"function_call": "arguments", "reasoning": "reasoning"}.get(item["type"], "content")
    if is_refusal or any(part.get("refusal") for part in item.get("content") or []):
        field = "refusal"
    add(reply, place, field, text_of(item) if text is None else text)


def read_part_of_item(kind: str, event: dict[str, Any], reply: Any) -> None:
    items, done, item = reply.state["items"], reply.state["done"], event.get("item") or {}
    name = event.get("item_id") or item.get("id") or item.get("call_id")
    named = [at for at, each in enumerate(items) if name in (each.get("id"), each.get("call_id"))]
    place = named[-1] if named else event.get("output_index", len(items))
    if not 0 <= place < len(items):
        return note(reply, order=True)
    own = items[place]
    own["parts"] += kind == "content_part.added"
    note(reply, order="is_done" in own or (kind == "output_text.delta" and not own["parts"]), item_id=not named)
    note(reply, list_index=event.get("output_index", place) != place)
    note(reply, list_index=own["parts"] and event.get("content_index", own["parts"] - 1) != own["parts"] - 1)
    if kind.endswith(".delta"):
        note(reply, delta_type=kind.startswith("reasoning") != (own["type"] == "reasoning"))
        own["deltas"] += event["delta"]
        add_item(reply, place, own, event["delta"], kind == "refusal.delta")
    elif kind == "output_item.done":
        note(reply, sum=own["deltas"] and squeezed([item | {"arguments": own["deltas"]}]) != squeezed([item]))
        add_item(reply, place, item, "" if own["deltas"] else None)
        own["is_done"] = True
        done.append(item)
    return None


def read_embeddings(name: str | None, document: dict[str, Any], reply: Any) -> None:
    for place, entry in enumerate(document.get("data") or []):
        values = entry["embedding"]
        if isinstance(values, str):
            packed = base64.b64decode(values)
            values = struct.unpack(f"<{len(packed) // 4}f", packed[: len(packed) // 4 * 4])
        reply.vectors.append((entry.get("index", place), [float("nan") if each is None else each for each in values]))
        reply.choices[0]["finish"] = "stop"


def read_generate(name: str | None, document: dict[str, Any], reply: Any) -> None:
    meta = document["meta_info"]
    add(reply, 0, "content", document.get("text"))
    reply.choices[0]["finish"] = (meta.get("finish_reason") or {}).get("type", "")
    reply.usage = [meta.get("prompt_tokens"), meta.get("completion_tokens"), None]


READERS = {
    "messages": read_messages,
    "responses": read_responses,
    "embeddings": read_embeddings,
    "generate": read_generate,
}
