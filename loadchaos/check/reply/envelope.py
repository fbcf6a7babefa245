"""Everything around a reply's content: how it ended, its errors, and its framing."""

import re
from collections.abc import Iterator

from loadchaos.check.reply.structure import leading_value
from loadchaos.check.reply.text import repeated_tail
from loadchaos.data.baseline import Baseline
from loadchaos.data.codes import Code
from loadchaos.data.exchange import Exchange, Flaw, Outcome, Refusal, clip
from loadchaos.data.finding import Confidence, Symptom

KEY_STATUSES = (401, 403)
_SHED_STATUSES = (429, 503, 529)
_OVERLOAD = re.compile(r"(?i)overloaded|queue is full|too many requests")
_TOO_LONG = re.compile(
    r"(?i)context (length|size|window)|too long|maximum (model|context|input)|must (be <=|have less)"
)
_FAILED_FINISHES = {"error", "abort", "aborted", "cancelled", "canceled", "timeout", "server_interrupted"}
_GOOD_FINISHES = {
    "stop", "length", "tool_calls", "function_call", "content_filter", "repetition", "stop_sequence", "eos_token",
    "eos", "end_turn", "model_length",
}  # fmt: skip
_ANSWERED = "A valid request that nobody cancels is answered."
_FLAWS: dict[str, tuple[Code, Confidence, str]] = {
    "encoding": ("bad-encoding", "certain", "A reply is not valid UTF-8, or splits a character"),
    "not-json": ("protocol", "certain", "A reply or event is not JSON"),
    "too-deep": ("protocol", "certain", "A reply is nested too deeply to read"),
    "wrong-type": ("protocol", "certain", "A field has the wrong type"),
    "stray-line": ("protocol", "certain", "A stream holds a line that is no event"),
    "id-changed": ("protocol", "certain", "The id changed in the middle of a stream"),
    "after-end": ("protocol", "certain", "Output came after the finish reason"),
    "two-finishes": ("protocol", "certain", "One choice got two finish reasons"),
    "oversize": ("protocol", "certain", "A response grew far beyond what its tokens could need"),
    "endless": ("runaway", "certain", "A stream went on far past its token limit"),
    "not-a-stream": ("protocol", "hint", "A request for a stream got a whole reply"),
    "arguments-type": ("protocol", "hint", "Tool arguments came as an object, not as a string"),
}


def outcome(exchange: Exchange) -> tuple[Outcome, Symptom | None]:
    """How to count the exchange, and the symptom if the server failed it."""
    reply, ending = exchange.reply, exchange.ending
    if ending == "local":
        return "failed", None
    if ending == "flood" and not reply.error:
        return "failed", next(flaws(exchange, only=("endless", "oversize")))
    if ending == "left":
        return "cancelled", None
    if reply.error:
        return _refused(exchange, reply.error)
    if ending == "refused":
        return "failed", _failure("server-error", "connect", "A connection could not be made", exchange.trouble)
    finishes = [choice.finish for choice in reply.choices.values()]
    if failed := next((finish for finish in finishes if finish in _FAILED_FINISHES), None):
        return "failed", _failure("server-error", failed, "A request was aborted unasked", f"finish_reason `{failed}`")
    if finishes and all(finishes):
        return "completed", None
    if ending == "whole" and (flaw := next(flaws(exchange), None)):
        return "failed", flaw
    return _unfinished(exchange)


def is_too_long(refusal: Refusal) -> bool:
    return refusal.code < 500 and bool(_TOO_LONG.search(refusal.message))


def gist(message: str) -> str:
    """A message without the parts that change from one request to the next."""
    return clip(re.sub(r"\S*\d\S*|(?<!\w)(['\"`]).*?\1", "…", message.split("\n")[0]), 60)


def _failure(code: Code, cause: str, title: str, seen: str, confidence: Confidence = "certain") -> Symptom:
    return Symptom(code, cause, title, _ANSWERED, seen, confidence)


def _refused(exchange: Exchange, error: Refusal) -> tuple[Outcome, Symptom | None]:
    op, status = exchange.op, exchange.row.status
    if not exchange.row.chunks and (error.code in _SHED_STATUSES or _OVERLOAD.search(error.message)):
        return "shed", None
    if status in KEY_STATUSES:
        return "failed", None
    seen = f"HTTP {status}: {error.message}" if status != 200 else f"HTTP 200, then an error: {error.message}"
    is_refusal = 400 <= error.code < 500 and error.code not in (408, 424, 499) and not exchange.row.chunks
    if op.expect.invalid:
        if error.code < 500:
            return "completed", None
        promise = "An invalid request is refused with a 4xx."
        return "failed", Symptom("server-error", "invalid", "An invalid request got a 5xx", promise, seen, "hint")
    if is_refusal and is_too_long(error):
        if "context-edge" in op.tags:
            return "completed", None
        return "failed", _failure("server-error", "too-long", "Requests did not fit the context", seen, "hint")
    if is_refusal and "same-id" in op.tags:
        return "completed", None  # A server may insist on unique ids.
    summary = clip(error.message.split("\n")[0], 100) or f"HTTP {status}"
    if is_refusal or 300 <= status < 400:
        # Some servers report their own exceptions as a 400; the same request sent alone tells which it is.
        return "failed", _failure(
            "server-error", f"refused {gist(error.message)}", f"Refused: {summary}", seen, "control"
        )
    cause = "504" if status == 504 else gist(error.message)
    return "failed", _failure("server-error", cause, f"A valid request failed: {summary}", seen)


def _unfinished(exchange: Exchange) -> tuple[Outcome, Symptom]:
    reply, first = exchange.reply, exchange.reply.first
    ended = [index for index, choice in reply.choices.items() if choice.finish]
    promise = "Each choice ends with a finish reason."
    if exchange.ending == "whole" and ended:
        seen = f"of choices {list(reply.choices)}, only {ended} got one"
        return "completed", Symptom("protocol", "choice-unfinished", "A choice never ended", promise, seen)
    if exchange.ending == "whole" and not exchange.op.streamed and not reply.choices:
        seen = clip(exchange.raw, 200)
        return "failed", Symptom("protocol", "no-choices", "A reply has no choices", "HTTP 200 brings a choice.", seen)
    if reply.done and first.calls and all(leading_value(call.arguments) for call in first.calls):
        title = "A whole tool call ended without a finish reason"
        return "completed", Symptom(
            "protocol", "call-unfinished", title, promise, "[DONE] and no finish reason", "hint"
        )
    if exchange.ending == "whole" and repeated_tail(first.content, times=25):
        title = "A looping reply was cut with no finish reason"
        return "failed", Symptom("stream-cut", "loop", title, promise, f"it ends …{first.content[-60:]}", "hint")
    how = exchange.trouble or "the response ended"
    seen = f"{how} after {exchange.row.chunks} chunks" if exchange.row.status else f"{how} before any response"
    return "failed", Symptom("stream-cut", "cut", "A response ended with no finish reason", promise, seen)


def flaws(exchange: Exchange, only: tuple[str, ...] = ()) -> Iterator[Symptom]:
    for flaw in exchange.reply.flaws:
        # Some servers give each of n choices its own id.
        if (not only or flaw.kind in only) and not (flaw.kind == "id-changed" and exchange.op.choices > 1):
            yield _flaw(flaw)


def _flaw(flaw: Flaw) -> Symptom:
    code, confidence, title = _FLAWS[flaw.kind]
    return Symptom(code, flaw.kind, title, "A response keeps to the OpenAI wire format.", flaw.detail, confidence)


def endings(exchange: Exchange, baseline: Baseline) -> Iterator[Symptom]:
    """The protocol's rules for a reply that is complete."""
    op, reply = exchange.op, exchange.reply
    wanted = list(range(op.choices))
    if list(reply.choices) != wanted and (baseline.enforces("n") or op.choices == 1 or list(reply.choices) != [0]):
        seen = f"choices {list(reply.choices)[:10]}"
        yield Symptom("protocol", "index", "Choice indexes are wrong", f"Choices {wanted[:10]}.", seen)
    for choice in reply.choices.values():
        if choice.finish not in _GOOD_FINISHES:
            seen = clip(repr(choice.finish), 80)
            yield Symptom("protocol", "finish", "A finish reason is unknown", "`stop`, `length` or `tool_calls`.", seen)
    if op.streamed and "sends-done" in baseline.habits and not reply.done:
        promise = "A stream ends with [DONE], as this server's did at the start."
        yield Symptom("protocol", "no-done", "A stream ended without [DONE]", promise, exchange.trouble or "no [DONE]")
