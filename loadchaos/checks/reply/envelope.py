"""How an exchange ended: answered, refused, shed, cut or abandoned, and whether its framing was sound."""

import re

from loadchaos.apis.promises import Promises
from loadchaos.checks.reply.case import NO_REPLY, Case, Checks, Result
from loadchaos.checks.reply.text import repeated_tail
from loadchaos.data.codes import Code
from loadchaos.data.exchange import KEY_STATUSES, Exchange, Flaw, Outcome, Refusal, clip
from loadchaos.data.excuses import Excuse
from loadchaos.data.finding import Confidence, Symptom
from loadchaos.data.json_values import leading_value
from loadchaos.data.wording import failure_cause, headline, in_brief, without_frames
from loadchaos.judge.causes import CONNECT, GATEWAY_TIMEOUT, HIDDEN_CUT
from loadchaos.traffic.features import is_deliberate

checks = Checks()

NO_CREDIT = 402
"""The account has run out of credit, which is no fault of the server's either."""

_SHED_STATUSES = (408, 429, 503, 529)
"""The statuses by which a busy server turns a request away. 408 is a queue's timeout, and 529 is Anthropic's."""
_NOT_REFUSALS = (408, 424, 499)
"""These 4xx report a timeout, a failed backend or an abort, and find no fault with the request."""
_CUT_LOOP_TIMES = 25
"""Ollama ends a reply with no finish reason after about 30 equal tokens. Such a cut is meant, so it only warns."""

_OVERLOAD = re.compile(r"(?i)overloaded|queue is full|too many requests")
_TOO_LONG = re.compile(
    r"(?i)context (length|size|window)|too long|maximum (model|context|input)|must (be <=|have less)"
    r"|max.model.len"
    r"|max_tokens must be at least 1, got 0"  # vLLM says this of a prompt that fills the context.
)
_FAILED_FINISHES = {"error", "abort", "aborted", "cancelled", "canceled", "timeout", "server_interrupted"}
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
    HIDDEN_CUT: ("stream-cut", "certain", "A reply that its token limit cut is reported as complete"),
    # The specs of Messages and Responses promise these.
    "event-name": ("protocol", "certain", "An event's name is not its type"),
    "order": ("protocol", "certain", "A stream's events are out of order"),
    "after-terminal": ("protocol", "certain", "An event came after the terminal one"),
    "no-terminal": ("protocol", "certain", "A stream ended without its terminal event"),
    "block-index": ("protocol", "certain", "A content block has the wrong index"),
    "usage-fell": ("protocol", "certain", "A stream's usage is not cumulative"),
    "unnumbered": ("protocol", "certain", "An event lacks its sequence number"),
    "cut-item": ("protocol", "certain", "A cut item does not end its response as incomplete"),
    "item-changed": ("protocol", "certain", "The final output differs from the items that were streamed"),
    "call-id": ("protocol", "certain", "A call has another call_id in the final output"),
    # These are only usual, though the official clients rely on them.
    "first-event": ("protocol", "hint", "A stream does not start with response.created"),
    "sequence": ("protocol", "hint", "Sequence numbers do not rise by 1 from 0"),
    "list-index": ("protocol", "hint", "An output_index or content_index is not a place in its list"),
    "delta-type": ("protocol", "hint", "A delta does not fit the type of its block or item"),
    "sum": ("protocol", "hint", "The deltas do not add up to the text that is stated later"),
    "item-id": ("protocol", "hint", "An item's id changed"),
    "response-id": ("protocol", "hint", "The response's id changed in the middle of its stream"),
    "terminal-status": ("protocol", "hint", "The terminal event does not match the response's status"),
}


# The symptoms of the next three checks come from `outcome` and `flaws`, which must look at the same facts to count the
# request. Their functions say only when the check has been passed.


@checks.define("Valid requests are answered without an error", "server-error", NO_REPLY, owns_failures=True)
def _answered(case: Case) -> Result:
    return []


@checks.define("Replies are not cut off", "stream-cut", NO_REPLY, owns_failures=True)
def _not_cut(case: Case) -> Result:
    return []


@checks.define("Responses keep to the API's wire format", "protocol", NO_REPLY, needs="part", owns_failures=True)
def _well_formed(case: Case) -> Result:
    return []


@checks.define(
    "Invalid requests get a 4xx, not a 5xx",
    "server-error",
    "No invalid request was answered. `hunt` sends them, and so does a workload with `expect: {invalid: true}`.",
    needs="nothing",
)
def _invalid_refused(case: Case) -> Result:
    exchange = case.exchange
    if not exchange.op.expect.invalid or exchange.row.status in (*KEY_STATUSES, NO_CREDIT):
        return None
    error = exchange.reply.error
    if error and case.outcome == "failed" and exchange.ending != "local":
        title, promise = "An invalid request got a 5xx", "An invalid request is refused with a 4xx."
        return [Symptom("server-error", "invalid", title, promise, _error_seen(exchange, error), "hint")]
    return [] if case.outcome == "completed" else None


def outcome(exchange: Exchange, promises: Promises) -> tuple[Outcome, Symptom | None]:
    """How to count the exchange, and the symptom if the server failed it."""
    reply, ending = exchange.reply, exchange.ending
    if ending == "left":
        return "cancelled", None
    if exchange.op.expect.status == exchange.row.status != 200:
        return "completed", None
    if ending == "local":
        return "failed", None
    if reply.error:
        return _refused(exchange, reply.error, promises)
    if ending == "flood":
        return "failed", next(_flaw(flaw) for flaw in reply.flaws if flaw.kind in ("endless", "oversize"))
    if ending == "refused":
        return "failed", _error(CONNECT, "A connection could not be made", exchange.trouble)
    finishes = [choice.finish for choice in reply.choices.values()]
    for finish in finishes:
        if finish in _FAILED_FINISHES:
            return "failed", _error(finish, "A request was aborted unasked", f"finish_reason `{finish}`")
    if (finishes and all(finishes)) or reply.vectors:
        return "completed", None
    if ending == "whole":
        for symptom in flaws(exchange, promises):
            if symptom.confidence != "hint":
                return "failed", symptom
    return _unfinished(exchange, promises)


def excuses_for_failure(exchange: Exchange, counted_as: Outcome) -> tuple[Excuse, ...]:
    """Why `outcome` gave no symptom for a request that got no answer. Empty if nobody wanted an answer."""
    expect, error = exchange.op.expect, exchange.reply.error
    if counted_as == "cancelled" or expect.status == exchange.row.status:
        return ()
    if exchange.ending == "local":
        return ("tester-overloaded",)
    if counted_as == "shed":
        return ("load-shedding",)
    if error is None or expect.invalid:
        return ()
    if counted_as == "completed":
        return ("may-be-refused",)
    return ("key-refused",)


def flaws(exchange: Exchange, promises: Promises) -> list[Symptom]:
    # Some servers give each of n choices its own id.
    return [_flaw(flaw) for flaw in exchange.reply.flaws if flaw.kind != "id-changed" or promises.choices == 1]


def _flaw(flaw: Flaw) -> Symptom:
    code, confidence, title = _FLAWS[flaw.kind]
    promise = "A cut reply says that it was cut." if code == "stream-cut" else "A response keeps to its API's format."
    return Symptom(code, flaw.kind, title, promise, flaw.detail, confidence)


def _error(cause: str, title: str, seen: str, confidence: Confidence = "certain") -> Symptom:
    return Symptom("server-error", cause, title, "A valid request that nobody cancels is answered.", seen, confidence)


def _error_seen(exchange: Exchange, error: Refusal) -> str:
    status, message = exchange.row.status, in_brief(error.message)
    return f"HTTP {status}: {message}" if status != 200 else f"HTTP 200, then an error: {message}"


def _refused(exchange: Exchange, error: Refusal, promises: Promises) -> tuple[Outcome, Symptom | None]:
    op, status, has_output = exchange.op, exchange.row.status, exchange.row.chunks > 0
    said = without_frames(error.message)
    if not has_output and (error.code in _SHED_STATUSES or _OVERLOAD.search(said)):
        return "shed", None
    if status in KEY_STATUSES or error.code == NO_CREDIT:
        return "failed", None
    if op.expect.invalid:
        return "completed" if error.code < 500 else "failed", None
    seen = _error_seen(exchange, error)
    is_refusal = 400 <= error.code < 500 and error.code not in _NOT_REFUSALS and not has_output
    if is_refusal and (op.expect.may_refuse == "any" or promises.may_be_refused):
        return "completed", None
    if is_refusal and _TOO_LONG.search(said):
        if op.expect.may_refuse == "too-long":
            return "completed", None
        return "failed", _error("too-long", "Requests did not fit the context", seen, "hint")
    summary = clip(headline(error.message), 100) or f"HTTP {status}"
    if is_refusal or 300 <= status < 400:
        # Some servers report their own exceptions as a 400. The same request, sent alone, tells which this is.
        return "failed", _error(f"refused {failure_cause(exchange)}", f"Refused: {summary}", seen, "control")
    if (op.expect.may_refuse == "any" or promises.may_be_refused) and is_deliberate(error) and not has_output:
        return "failed", _error(f"declined {failure_cause(exchange)}", f"Declined with a 5xx: {summary}", seen, "hint")
    cause = GATEWAY_TIMEOUT if status == 504 else failure_cause(exchange)
    return "failed", _error(cause, f"A valid request failed: {summary}", seen)


def _unfinished(exchange: Exchange, promises: Promises) -> tuple[Outcome, Symptom]:
    """Tells apart the ways in which a reply can end without an error and without a finish reason."""
    reply, first, is_whole = exchange.reply, exchange.reply.first, exchange.ending == "whole"
    ended = [index for index, choice in reply.choices.items() if choice.finish]
    promise = "Each choice ends with a finish reason."
    if is_whole and ended:
        seen = f"of choices {list(reply.choices)}, only {ended} got one"
        return "completed", Symptom("protocol", "choice-unfinished", "A choice never ended", promise, seen)
    if is_whole and not promises.streamed and not reply.choices:
        title, seen = f"A reply has no {'vectors' if promises.inputs else 'choices'}", clip(exchange.raw, 200) or "none"
        return "failed", Symptom("protocol", "no-choices", title, "HTTP 200 brings a reply.", seen)
    if reply.done and first.calls and all(leading_value(call.arguments) for call in first.calls):
        title, seen = "A whole tool call ended without a finish reason", "[DONE] and no finish reason"
        return "completed", Symptom("protocol", "call-unfinished", title, promise, seen, "hint")
    if is_whole and repeated_tail(first.content, times=_CUT_LOOP_TIMES):
        title = "A looping reply was cut with no finish reason"
        return "failed", Symptom("stream-cut", "loop", title, promise, f"it ends …{first.content[-60:]}", "hint")
    how = exchange.trouble or "the response ended"
    seen = f"{how} after {exchange.row.chunks} chunks" if exchange.row.status else f"{how} before any response"
    if exchange.op.expect.invalid and exchange.row.status == 200 and not exchange.row.chunks:
        # It is no graver than a 5xx for the same request, which only warns.
        title, promise = "An invalid request got a broken response", "An invalid request is refused with a 4xx."
        return "failed", Symptom("server-error", "invalid, cut", title, promise, seen, "hint")
    return "failed", Symptom("stream-cut", "cut", "A response ended with no finish reason", promise, seen)
