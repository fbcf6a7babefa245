"""The server's side of the Chat Completions API: a scripted answer as bytes on the wire."""

from typing import Literal

import msgspec
from msgspec import Struct

from loadchaos.apis import chat
from loadchaos.data.exchange import Call, Choice, Logprob, Reply, Usage
from loadchaos.data.units import Json
from loadchaos.data.upstream import Answer, Delta, Failure

PATH = "/chat/completions"
FAILURE_MESSAGE = "A scripted failure."
_PROMPT_TOKENS, _CACHED_TOKENS = 137, 64
_SPLIT_S = 0.002
"""The halves of a split event are written this far apart, so that they arrive in two reads."""
_READ_S = 0.05
"""A reset discards what the peer has not read, so the gateway gets this long to read the output before a failure."""
_DONE = b"data: [DONE]\n\n"
_ERROR_TYPES = {400: "invalid_request_error", 429: "rate_limit_error"}


class Write(Struct, frozen=True):
    wait_s: float
    data: bytes
    deltas: int = 0
    """How many of the answer's deltas it completes."""
    is_output: bool = False
    """It completes an event that holds text."""


class Response(Struct, frozen=True):
    """Each write follows its wait, and the ending follows them all. The headers go with the first write."""

    status: int
    headers: dict[str, str]
    writes: list[Write]
    ending: Literal["end", "reset", "drop", "silence"] = "end"


def said(answer: Answer, choices: int = 1, *, with_logprobs: bool = False) -> Reply:
    """The reply that the answer amounts to. Its token counts are made up, so a gateway's own count shows."""
    made = {index: Choice(finish=answer.finish) for index in range(choices)}
    for number, delta in enumerate(answer.deltas):
        if (choice := made.get(delta.choice)) is None:
            continue
        choice.content += delta.content
        choice.reasoning += delta.reasoning
        choice.refusal += delta.refusal
        if delta.content and with_logprobs:
            choice.logprobs.append(_logprob(delta.content, number))
        if delta.call is not None:
            choice.calls += [Call(_call_id(index)) for index in range(len(choice.calls), delta.call + 1)]
            choice.calls[delta.call].name += delta.name
            choice.calls[delta.call].arguments += delta.arguments
    tokens = 3 * len(answer.deltas) + 11
    return Reply(choices=made, usage=Usage(_PROMPT_TOKENS, tokens, _PROMPT_TOKENS + tokens, None, _CACHED_TOKENS))


def response(answer: Answer, body: Json, failure: Failure | None, id: str) -> Response:
    """What to send for a request with this body. `failure` is the answer's, unless this try is to succeed."""
    if failure and failure.how == "status":
        wait = {"Retry-After": str(failure.retry_after)} if failure.retry_after else {}
        error = _encode(error_body(failure.status))
        return Response(failure.status, {"Content-Type": "application/json"} | wait, [Write(answer.first, error)])
    ending: Literal["end", "reset", "drop", "silence"] = "end"
    if failure and (failure.how == "reset" or failure.how == "drop" or failure.how == "silence"):
        ending = failure.how
        if failure.after is None:
            return Response(0, {}, [], ending)
    envelope = {"id": f"chatcmpl-{id}", "created": 1_700_000_000, "model": str(body.get("model", ""))}
    if chat.promises(body).streamed:
        headers = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache"}
        return Response(200, headers, _framed(_events(answer, body, failure, envelope), answer.framing), ending)
    data = _encode(envelope | _whole(answer, body, failure))
    headers, wait_s = {"Content-Type": "application/json"}, answer.first + answer.gap * len(answer.deltas[1:])
    if failure is None:
        return Response(200, headers, [Write(wait_s, data, len(answer.deltas))])
    if failure.how == "error-frame":
        data = _encode(error_body(500))
    elif not failure.how.startswith("finish"):
        data = data[: len(data) // 2]
    return Response(200, headers, [Write(answer.first, data), Write(_READ_S, b"")], ending)


def error_body(status: int) -> Json:
    kind = _ERROR_TYPES.get(status, "server_error")
    return {"error": {"message": FAILURE_MESSAGE, "type": kind, "param": None, "code": status}}


def page(path: str, model: str) -> Json | None:
    """The pages that gateways ask an engine for before they route to it."""
    if path.endswith("/models"):
        return {"object": "list", "data": [{"id": model, "object": "model", "created": 0, "owned_by": "loadchaos"}]}
    if path.rpartition("/")[2] in ("", "health", "healthz", "health_generate", "ready", "ping"):
        return {"status": "ok"}
    return None


def _encode(value: Json) -> bytes:
    return msgspec.json.encode(value)


def _call_id(index: int) -> str:
    return f"call_{index:024}"


def _logprob(text: str, number: int) -> Logprob:
    """A large delta lists only its start, since no real token is that long and readers cut it."""
    return Logprob(text[:32], -0.125 * (1 + number % 16))


def _listed(logprobs: list[Logprob]) -> Json:
    entries = [{"token": each.token, "logprob": each.logprob, "bytes": list(each.token.encode())} for each in logprobs]
    return {"content": [entry | {"top_logprobs": [entry]} for entry in entries]}


def _usage(answer: Answer) -> Json:
    usage = said(answer, 0).usage or Usage()
    counts = {f"{part}_tokens": getattr(usage, f"{part}_tokens") for part in ("prompt", "completion", "total")}
    return counts | {"prompt_tokens_details": {"cached_tokens": usage.cached_tokens}}


def _finish(answer: Answer, failure: Failure | None) -> str:
    return failure.how.removeprefix("finish-") if failure and failure.how.startswith("finish-") else answer.finish


def _texts(part: Choice | Delta) -> Json:
    texts = {"reasoning_content": part.reasoning, "refusal": part.refusal}
    return {name: text for name, text in texts.items() if text}


def _whole(answer: Answer, body: Json, failure: Failure | None) -> Json:
    choices = []
    for index, choice in said(answer, chat.promises(body).choices, with_logprobs=True).choices.items():
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in choice.calls
        ]
        message: Json = {"role": "assistant", "content": choice.content or (None if calls or choice.refusal else "")}
        message |= _texts(choice) | ({"tool_calls": calls} if calls else {})
        logprobs = _listed(choice.logprobs) if body.get("logprobs") else None
        finish = _finish(answer, failure)
        choices.append({"index": index, "message": message, "logprobs": logprobs, "finish_reason": finish})
    return {"object": "chat.completion", "choices": choices, "usage": _usage(answer)}


def _delta(delta: Delta) -> Json:
    if delta.call is None:
        return _texts(delta) | ({"content": delta.content} if delta.content or not _texts(delta) else {})
    call: Json = {"index": delta.call, "function": {"arguments": delta.arguments}}
    if delta.name:
        call |= {"id": _call_id(delta.call), "type": "function", "function": {"name": delta.name} | call["function"]}
    return {"tool_calls": [call]} | ({"content": delta.content} if delta.content else {})


def _events(answer: Answer, body: Json, failure: Failure | None, envelope: Json) -> list[Write]:
    promises = chat.promises(body)

    def event(**fields: object) -> bytes:
        return b"data: " + _encode(envelope | {"object": "chat.completion.chunk"} | fields) + b"\n\n"

    def part(index: int, delta: Json, finish: str | None = None, logprobs: Json | None = None) -> bytes:
        return event(choices=[{"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish}])

    unfinished = list(range(promises.choices))
    writes = [Write(0, part(index, {"role": "assistant", "content": ""})) for index in unfinished]
    deltas = answer.deltas[: failure.after or 0] if failure else answer.deltas
    for number, delta in enumerate(deltas):
        if delta.choice >= promises.choices:
            continue
        ends = answer.framing == "finish-with-text" and not failure and number == len(deltas) - 1
        unfinished = [index for index in unfinished if not (ends and index == delta.choice)]
        logprobs = [_logprob(delta.content, number)] if delta.content and body.get("logprobs") else []
        data = part(
            delta.choice, _delta(delta), answer.finish if ends else None, _listed(logprobs) if logprobs else None
        )
        has_text = delta != Delta(choice=delta.choice)
        writes.append(Write(answer.gap if number else answer.first, data, 1, has_text))
    if failure and failure.how == "error-frame":
        return [*writes, Write(_READ_S, b"data: " + _encode(error_body(500)) + b"\n\n" + _DONE)]
    if failure and not failure.how.startswith("finish"):
        return [*writes, Write(_READ_S, b"")]
    last = [part(index, {}, _finish(answer, failure)) for index in unfinished]
    last += [event(choices=[], usage=_usage(answer))] if promises.wants_usage else []
    return [*writes, *(Write(0, data) for data in (*last, _DONE))]


def _framed(events: list[Write], framing: str) -> list[Write]:
    """The events in one of the ways that the standard for server-sent events allows."""
    if framing == "one-write":
        data = b"".join(each.data for each in events)
        return [Write(sum(each.wait_s for each in events), data, sum(each.deltas for each in events), True)]
    writes = []
    for each in events:
        data = each.data.replace(b"\n", b"\r\n") if framing == "crlf" else each.data
        data = b": keep-alive\n\n" + data if framing == "comments" and data else data
        # The cut is inside the first character that has several bytes, if there is one.
        cut = next((at + 1 for at, byte in enumerate(data) if byte >= 0xC0), len(data) - 1) if framing == "split" else 0
        writes += [Write(each.wait_s, data[:cut])] if cut > 0 else []
        writes.append(Write(_SPLIT_S if cut > 0 else each.wait_s, data[max(cut, 0) :], each.deltas, each.is_output))
    return writes
