"""One entry of a requests file as a request: a body, a batch line, a log's record, a conversation or a trace's row."""

import json
from functools import lru_cache
from random import Random
from typing import Any

from msgspec import Struct

from loadchaos import apis
from loadchaos.apis.fields import as_object
from loadchaos.apis.promises import Tool
from loadchaos.apis.request import Request, Turn, user
from loadchaos.data.exchange import Call
from loadchaos.data.op import Api
from loadchaos.data.units import Json
from loadchaos.traffic.inputs.times import time_of

_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bing": "assistant", "bard": "assistant"}
_CALLERS, _ANSWERERS = ("function_call", "tool_call"), ("observation", "tool", "function", "function_response")
_HOLDERS = ("body", "params", "request", "request_body", "proxy_server_request")
"""A batch line or a log keeps the request under one of these."""
_SETTINGS = ("model_parameters", "modelParameters", "optional_params")
_OF_A_LOG = frozenset(
    (
        *_SETTINGS,
        "response",
        "response_body",
        "call_type",
        "startTime",
        "start_time",
        "api_base",
        "request_id",
        "timestamp",
    )
)
INPUT_LENGTHS = (
    "input_length",
    "input_tokens",
    "prompt_tokens",
    "contexttokens",
    "request_tokens",
    "isl",
    "prompt_len",
)
OUTPUT_LENGTHS = (
    "output_length", "output_tokens", "completion_tokens", "generatedtokens", "response_tokens", "osl", "output_len",
)  # fmt: skip
_LONGEST_TRACED, _USUAL_BLOCK = 2_000_000, 512
_WORDS = "harbor lamp river stone market garden letter window bridge island winter copper valley engine paper forest"
"""Each is one token in common vocabularies."""


class Trace(Struct, frozen=True):
    """A request that is known only by its sizes."""

    prompt_tokens: int
    output_tokens: int
    blocks: list[int]


class Entry(Struct):
    body: Json
    api: Api | None = None
    """Where the file says; otherwise it is told from the body."""
    at: float | None = None
    """In seconds, from any origin."""
    trace: Trace | None = None
    note: str = ""
    """What could not be carried over."""


def read_entry(entry: Any) -> Entry | None:
    """None for a conversation with nothing to answer. Raises ValueError for what is no request."""
    if isinstance(entry, str):
        return Entry(apis.encode(Request(turns=[user(entry)])).body)
    if isinstance(entry, list):
        entry = {"messages": entry}
    if not isinstance(entry, dict):
        raise ValueError('not a request; write an object such as {"messages": [...]}')
    if not apis.api_of(entry) or "proxy_server_request" in entry:
        if held := _held_request(entry):
            return held
        if isinstance(turns := entry.get("conversations", entry.get("conversation")), list):
            return _conversation(turns, entry)
        if any(name in entry for name in INPUT_LENGTHS):
            return _traced(entry)
        if not apis.api_of(entry):
            raise ValueError(
                "a request needs messages or prompt, or input, a batch line body, and ShareGPT conversations"
            )
    return _logged(entry) if not _OF_A_LOG.isdisjoint(entry) else Entry(_checked(entry))


def _parsed(value: Any) -> Any:
    """Logs and data sets often hold JSON as a text."""
    try:
        return json.loads(value) if isinstance(value, str) and value.lstrip().startswith(("{", "[")) else value
    except ValueError:
        return value


def _checked(body: Json) -> Json:
    if "messages" in body:
        messages = body["messages"]
        if not messages or not isinstance(messages, list) or not all(map(_is_message, messages)):
            raise ValueError('messages must be a list such as [{"role": "user", "content": "Hello"}]')
    for name in () if "messages" in body else ("prompt", "input"):
        if not isinstance(body.get(name, ""), str | list):
            raise ValueError(f"{name} must be text or a list")
    return body


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and isinstance(item.get("role"), str)


def _held_request(entry: Json) -> Entry | None:
    for holder in _HOLDERS:
        if not isinstance(inner := _parsed(entry.get(holder)), dict):
            continue
        path = str(inner.get("url") or entry.get("url") or entry.get("path") or "").partition("?")[0].rstrip("/")
        body = inner if apis.api_of(inner) else _parsed(inner.get("body"))
        if isinstance(body, dict) and (apis.api_of(body) or holder == "body"):
            api = apis.api_at(path) or (apis.api_at("/v1/messages") if holder == "params" else None)
            if (path and not api) or not apis.api_of(body):
                raise ValueError(f"loadchaos does not test {path or 'this endpoint'}; remove the lines that go there")
            return Entry(_checked(body), api, time_of(entry))
    return None


def _logged(record: Json) -> Entry:
    """A log's record holds much that is not the request, such as its caller's address."""
    settings = next((found for name in _SETTINGS if isinstance(found := _parsed(record.get(name)), dict)), None)
    fields = {name: _parsed(record[name]) for name in ("messages", "prompt", "input") if name in record}
    if isinstance(turns := fields.get("input"), list) and turns and all(map(_is_message, turns)) and settings:
        fields = {"messages": turns}
    own = record if settings is None else {name: record[name] for name in ("model", "stream") if name in record}
    asked = own | apis.merged(settings or {}, as_object(_parsed((settings or {}).get("extra_body"))))
    body = {name: value for name, value in asked.items() if name in apis.REQUEST_FIELDS and value is not None} | fields
    left_out = ", ".join(name for name in {**record, **asked} if name not in body and name not in (*_SETTINGS, *fields))
    return Entry(
        _checked(body), at=time_of(record), note=f"it is read as a log's record, and these are not sent: {left_out}"
    )


def _conversation(turns: list[Any], record: Json) -> Entry | None:
    """A ShareGPT conversation up to the last turn of the user or a tool, so that the server has something to answer."""
    messages, unanswered = [Turn("system", str(record["system"]))] if record.get("system") else [], list[str]()
    for turn in turns:
        members = turn if isinstance(turn, dict) else {}
        speaker, text = members.get("from", members.get("role")), members.get("value", members.get("content"))
        if not isinstance(speaker, str) or not isinstance(text, str):
            raise ValueError('each turn must be like {"from": "human", "value": "Hello"}')
        role = _ROLES.get(speaker.lower(), speaker.lower())
        if role in _CALLERS:
            calls = tuple(_calls(text, len(messages)))
            messages.append(Turn("assistant", "", calls))
            unanswered = [call.id for call in calls]
        elif role in _ANSWERERS and unanswered:
            results = _parsed(text) if len(unanswered) > 1 else None
            is_split = isinstance(results, list) and len(results) == len(unanswered)
            texts = [json.dumps(each, ensure_ascii=False) for each in results or ()] if is_split else [text]
            messages += [Turn("tool", each, result_of=unanswered.pop(0)) for each in texts]
        else:
            messages.append(
                Turn(role if role in ("system", "user") else "user" if role in _ANSWERERS else "assistant", text)
            )
    while messages and messages[-1].role not in ("user", "tool"):
        messages.pop()
    if not messages:
        return None
    media = [name for name in ("images", "image", "videos", "video", "audios", "audio") if record.get(name)]
    note = f"its {' and '.join(media)} cannot be sent, and only its text is" if media else ""
    return Entry(apis.encode(Request(turns=messages, tools=_tools(record.get("tools")) or None)).body, note=note)


def _calls(text: str, place: int) -> list[Call]:
    given = _parsed(text)
    calls = given if isinstance(given, list) else [given]
    if not all(isinstance(each, dict) and isinstance(each.get("name"), str) for each in calls):
        raise ValueError('a function_call turn must hold JSON such as {"name": "f", "arguments": {}}')
    return [
        Call(f"c{place:05}{n:03}", each["name"], json.dumps(_parsed(each.get("arguments", {})), ensure_ascii=False))
        for n, each in enumerate(calls)
    ]


def _tools(given: Any) -> list[Tool]:
    listed = _parsed(given) or []
    listed = listed if isinstance(listed, list) else [listed]
    functions = [each.get("function", each) for each in listed if isinstance(each, dict)]
    if len(functions) != len(listed) or not all(isinstance(each, dict) and "name" in each for each in functions):
        raise ValueError('tools must be a list such as [{"name": "f", "parameters": {"type": "object"}}]')
    return [Tool(str(f["name"]), _parsed(f.get("parameters")) or {}, str(f.get("description", ""))) for f in functions]


def _traced(row: Json) -> Entry:
    prompt, output = (next((row[n] for n in names if n in row), None) for names in (INPUT_LENGTHS, OUTPUT_LENGTHS))
    try:
        sizes = int(float(prompt or 0)), int(float(output or 0))
        blocks = [int(each) for each in _parsed(row.get("hash_ids")) or []]
    except (ValueError, TypeError, OverflowError):
        raise ValueError("a trace's lengths must be numbers, and its hash_ids a list of numbers") from None
    if output is None or not 0 <= sizes[0] <= _LONGEST_TRACED or sizes[1] < 0:
        raise ValueError(f"a trace's row needs an input_length of at most {_LONGEST_TRACED:,}, and an output_length")
    return Entry({}, at=time_of(row), trace=Trace(max(1, sizes[0]), max(1, sizes[1]), blocks))


def traced_body(trace: Trace, index: int) -> Json:
    """A prompt of that many words. Rows that name the same blocks have the same words there."""
    size = _USUAL_BLOCK
    if trace.blocks:
        size = 1 << (-(-trace.prompt_tokens // len(trace.blocks)) - 1).bit_length()
    ids = list(map(str, trace.blocks)) or [f"row {index} {at}" for at in range(-(-trace.prompt_tokens // size))]
    words = [word for each in ids for word in _block(each, size)][: trace.prompt_tokens]
    return apis.encode(Request(turns=[user(" ".join(words))], max_tokens=trace.output_tokens, streamed=True)).body


@lru_cache(maxsize=256)
def _block(name: str, size: int) -> list[str]:
    return Random(name).choices(_WORDS.split(), k=size)
