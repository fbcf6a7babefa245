"""The verdict on one exchange whose answer was scripted. No model is involved, so every difference is the gateway's."""

import re
from collections.abc import Iterable, Iterator

import msgspec
from msgspec.structs import replace

from loadchaos.apis import promises_of
from loadchaos.apis.meaning import settings_of
from loadchaos.apis.promises import Promises
from loadchaos.checks.reply import envelope
from loadchaos.data.coverage import Check
from loadchaos.data.exchange import Exchange, Outcome
from loadchaos.data.finding import Judgement, Symptom
from loadchaos.data.op import Op
from loadchaos.data.upstream import UNSCRIPTED_TEXT, Answer, Transit
from loadchaos.data.wording import failure_cause, in_brief
from loadchaos.gateway import reply, request, work
from loadchaos.judge.check import Excused
from loadchaos.traffic.marker import markers_in

_UNREACHED = "no such request reached the upstream"
ANSWERED = Check("Requests that the upstream would answer are answered", "server-error", _UNREACHED)
WELL_FORMED = Check("Responses keep to the API's wire format", "protocol", _UNREACHED)
REQUESTS = Check("Requests reach the upstream with their meaning", "altered", _UNREACHED)
REPLIES = Check("Replies reach the client with their meaning", "altered", _UNREACHED)
FAILURES = Check("Clients learn of the upstream's failures", "altered", "no request was failed by the upstream")
APART = Check("No request or reply holds another's text", "cross-talk", _UNREACHED)
ONCE = Check("Work is not sent upstream twice", "duplicated", _UNREACHED)
CANCELS = Check("A cancel reaches the upstream", "orphan", "no client left an open request; that needs chaos.cancel")
STREAMS = Check("Streams are passed on as they come", "slowdown", "no stream lasted long enough")
CHECKS = [ANSWERED, WELL_FORMED, REQUESTS, REPLIES, FAILURES, APART, ONCE, CANCELS, STREAMS]

_AT_ONCE = re.compile(r"(?i)concurren|parallel|in.flight|simultaneous|overload|queue|slot|busy")
Results = dict[Check, Iterable[Symptom | Excused] | None]
"""None says that a check could not have failed."""


def judge(exchange: Exchange, answer: Answer) -> Judgement:
    promises, attempts = promises_of(exchange.op), exchange.attempts
    outcome, results = _ending(exchange, answer, promises)
    crossed = _crossed(exchange)
    if attempts:
        received = [Op(each.body) for each in attempts if each.body is not None]
        repeated = list(work.duplicates(attempts, answer, promises))
        results |= {
            REQUESTS: [symptom for each in received for symptom in request.differences(exchange.op, each)],
            ONCE: repeated,
            CANCELS: work.orphans(exchange, answer.patience),
        }
        if any(each.cause == work.AFTER_OUTPUT for each in repeated):
            results |= {REPLIES: None, WELL_FORMED: None}  # Two tries that were joined explain any reply.
    if attempts or crossed:
        results = {APART: crossed} if crossed else results | {APART: []}
    ran = {check: list(found) for check, found in results.items() if found is not None}
    narrow = {cause: f"{check.name}: {cause}" for check, cause in _narrow_causes(exchange, answer) if check in ran}
    symptoms = {
        (symptom.code, symptom.cause): replace(symptom, check=narrow.get(symptom.cause, check.name))
        for check, found in ran.items()
        for symptom in found
        if isinstance(symptom, Symptom)
    }
    excused = tuple(said.rule for found in ran.values() for said in found if isinstance(said, Excused))
    if outcome == "shed":
        excused += envelope.excuses_for_failure(exchange, outcome)
    is_judged = outcome == "completed" and bool(attempts)
    checked = (*(check.name for check in ran), *narrow.values())
    return Judgement(outcome, list(symptoms.values()), is_judged, checked, excused)


def _narrow_causes(exchange: Exchange, answer: Answer) -> Iterator[tuple[Check, str]]:
    """The causes that only some requests can show, if this one can. Only a request with a stop string can lose it."""
    for name in settings_of(exchange.op):
        yield REQUESTS, f"{request.REQUEST} {name}"
    parts = {
        "reasoning": any(delta.reasoning for delta in answer.deltas),
        "refusal": any(delta.refusal for delta in answer.deltas),
        "tool_calls": any(delta.call is not None for delta in answer.deltas),
        "logprobs": promises_of(exchange.op).logprobs,
        f"finish {answer.finish}": True,
    }
    for part, is_sent in parts.items():
        if is_sent:
            yield REPLIES, f"{reply.REPLY} {part}"
    if answer.failure:
        yield FAILURES, f"{reply.HIDDEN} {answer.failure.how}"
    if answer.failure and answer.failure.how == "status":
        yield FAILURES, f"{reply.STATUS} {answer.failure.status}"
    if exchange.row.left:
        yield CANCELS, f"upstream {exchange.row.left}"


def _ending(exchange: Exchange, answer: Answer, promises: Promises) -> tuple[Outcome, Results]:
    """How to count the exchange, and the checks of what its client got."""
    attempts, got = exchange.attempts, exchange.reply
    outcome, failure = envelope.outcome(exchange, promises)
    if outcome == "cancelled" or exchange.ending == "local":
        return outcome, {REPLIES: reply.early_differences(exchange, answer) if got.first.content else None}
    if answer.failure and attempts and (attempts[-1].fails or outcome != "completed" or got.error):
        hidden = list(reply.hidden_failure(exchange, answer, answer.failure, promises)) if attempts[-1].fails else []
        return "completed", {FAILURES: hidden, REPLIES: None if hidden else reply.early_differences(exchange, answer)}
    if not attempts and answer.amid_failures and exchange.row.status >= 500:
        return "shed", {}
    if attempts and got.error and outcome != "failed":
        # The upstream took this request, so its failure is neither a refusal nor a sign of overload.
        return "failed", {ANSWERED: [_spoilt(exchange)]}
    if failure and outcome == "failed":
        return outcome, {ANSWERED: [replace(failure, confidence="certain") if got.error else failure]}
    if outcome != "completed" or got.error:
        return outcome, {}
    if not attempts:
        return outcome, {REQUESTS: [_unmarked()] if got.first.content == UNSCRIPTED_TEXT else None}
    asked = promises_of(Op(next(each.body for each in reversed(attempts) if each.body is not None)))
    return outcome, {
        ANSWERED: [],
        WELL_FORMED: [*filter(None, [failure]), *envelope.flaws(exchange, promises)],
        REPLIES: reply.differences(exchange, answer, promises, asked),
        STREAMS: work.buffering(exchange, attempts[-1]),
    }


def _spoilt(exchange: Exchange) -> Symptom:
    message = in_brief(exchange.reply.error.message) if exchange.reply.error else ""
    title, promise = "A request failed although the upstream answered it", "A reply of the upstream reaches the client."
    seen = f"HTTP {exchange.row.status}: {message}"
    return Symptom("server-error", f"answered {failure_cause(exchange)}", title, promise, seen)


def _unmarked() -> Symptom:
    title, promise = "The gateway drops or changes the last message", "The upstream gets what the client sent."
    seen = "the upstream got the request without the marker that the client had put in that message"
    return Symptom("altered", f"{request.REQUEST} unmarked", title, promise, seen)


def _crossed(exchange: Exchange) -> list[Symptom]:
    own = markers_in(str(exchange.op.body))
    sides = {"reply": exchange.reply, "request": [each.body for each in exchange.attempts]}
    for side, value in sides.items():
        if foreign := [each for each in markers_in(msgspec.json.encode(value).decode()) if each not in own]:
            title = f"The gateway puts text of another client into a {side}"
            seen = f"the {side} of {own[0]} holds {foreign[0]}"
            promise = "No client's text reaches another."
            return [Symptom("cross-talk", f"{side} marker", title, promise, seen, mark=foreign[0])]
    return []


def transit(exchange: Exchange, answer: Answer) -> Transit:
    row, attempts, error = exchange.row, exchange.attempts, exchange.reply.error
    made = Transit(len(attempts), waited=work.waited(attempts, answer))
    made.rate_limited = not attempts and error is not None and error.code == 429 and not _AT_ONCE.search(error.message)
    made.is_bypassed = not attempts and row.outcome == "completed" and error is None
    made.beside = max((each.beside for each in attempts if answer.waits_for), default=0)
    if len(attempts) == 1 and row.judged and not answer.failure and row.first and (first := attempts[0].first):
        attempt, gaps = attempts[0], max(1, attempts[0].deltas - 1)
        made.added_s = (
            round(row.first - row.sent - (first - attempt.at), 6),
            round(((row.end or 0) - row.first - (attempt.end - first)) / gaps, 6),
            round(exchange.longest_gap - attempt.longest_gap, 6),
        )
    return made
