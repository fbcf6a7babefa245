"""Does the client get the reply that the upstream gave, and learn of a failure?"""

import json
from collections.abc import Iterator

from loadchaos import apis
from loadchaos.apis.chat_upstream import FAILURE_MESSAGE, said
from loadchaos.apis.promises import Promises
from loadchaos.data.exchange import Call, Choice, Exchange, Usage
from loadchaos.data.finding import Confidence, Symptom
from loadchaos.data.upstream import Answer, Failure
from loadchaos.gateway.cases import FAILURE_WORDS
from loadchaos.gateway.request import from_first_difference, shown
from loadchaos.judge.check import Excused
from loadchaos.traffic.marker import markers_in

REPLY, HIDDEN, STATUS = "reply", "hidden", "status"
"""The first words of these symptoms' causes."""
FALLBACK, REPLACED = "fallback", "replaced"
"""The causes for a failed request that got another answer: one that shows that its prompt was read, or any other."""
GOOD_FINISHES = ("stop", "length", "tool_calls")
_OVERLOAD_STATUSES = (429, 503, 529)


def _altered(part: str, title: str, sides: tuple[str, str], confidence: Confidence = "certain") -> Symptom:
    promise = "The client gets what the upstream answered."
    seen = f"the upstream sent {sides[0]}; the client got {sides[1]}"
    where = part if part in ("content", "reasoning", "tool_calls") else ""
    return Symptom("altered", f"{REPLY} {part}", title, promise, seen, confidence, where)


def differences(exchange: Exchange, answer: Answer, promises: Promises, asked: Promises) -> Iterator[Symptom | Excused]:
    """For a reply that came whole. `asked` is what the request asked of the upstream."""
    is_chat = exchange.op.api == apis.DEFAULT
    given = said(answer, min(promises.choices, asked.choices), with_logprobs=is_chat and asked.logprobs)
    if exchange.reply.choices.keys() != given.choices.keys():
        sides = f"the choices {list(given.choices)}", str(list(exchange.reply.choices))
        yield _altered("choices", "The gateway loses or adds a choice", sides)
        return
    for index, choice in given.choices.items():
        yield from _choice(choice, exchange.reply.choices[index], promises, is_chat=is_chat)
    if promises.wants_usage and given.usage:
        yield from _usage(given.usage, exchange.reply.usage, was_given=asked.wants_usage)


def early_differences(exchange: Exchange, answer: Answer) -> Iterator[Symptom]:
    """For a reply that broke off, or whose client left."""
    given, got = said(answer).first.content, exchange.reply.first.content
    if not given.startswith(got):
        yield _altered("content", "The gateway changes a reply's text", from_first_difference(given, got))


def _choice(given: Choice, got: Choice, promises: Promises, *, is_chat: bool) -> Iterator[Symptom | Excused]:
    yield from _texts(given, got, is_chat=is_chat)
    yield from _calls(given, got, promises)
    if got.finish and got.finish != given.finish:
        title = f"The gateway turns the finish reason `{given.finish}` into `{got.finish}`"
        yield _altered(f"finish {given.finish}", title, (f"`{given.finish}`", f"`{got.finish}`"))
    ours = [[entry.token, entry.logprob] for entry in given.logprobs]
    theirs = [[entry.token, entry.logprob] for entry in got.logprobs]
    if ours and not (theirs and theirs == ours[: len(theirs)]):
        yield _altered("logprobs", "The gateway drops or changes logprobs", (shown(ours), shown(theirs)))


def _texts(given: Choice, got: Choice, *, is_chat: bool) -> Iterator[Symptom | Excused]:
    for part, noun in ("content", "text"), ("reasoning", "reasoning"), ("refusal", "refusal"):
        ours, theirs = getattr(given, part), getattr(got, part)
        if ours == theirs:
            continue
        if part == "reasoning" and not theirs and not is_chat:
            yield Excused("allowed-by-api")  # The other APIs show reasoning only to a client that asks for it.
        else:
            title = f"The gateway {'changes' if theirs else 'drops'} a reply's {noun}"
            yield _altered(part, title, from_first_difference(ours, theirs))


def _calls(given: Choice, got: Choice, promises: Promises) -> Iterator[Symptom | Excused]:
    ours, theirs = [_meaning(call) for call in given.calls], [_meaning(call) for call in got.calls]
    if ours == theirs:
        return
    if given.finish == "length" and promises.parses_arguments and ours:
        # Half of an object cannot be written in this API, so any form of the cut call will do, or none.
        ours, theirs = ours[:-1], theirs[: len(ours) - 1]
    if ours == theirs:
        yield Excused("cut-short")
    else:
        yield _altered("tool_calls", "The gateway changes a reply's tool calls", (shown(ours), shown(theirs)))


def _meaning(call: Call) -> list[object]:
    try:
        return [call.name, json.loads(call.arguments or "{}")]
    except (ValueError, RecursionError):
        return [call.name, call.arguments]


def _usage(given: Usage, got: Usage | None, *, was_given: bool) -> Iterator[Symptom]:
    """A gateway that did not ask the upstream for usage may count by itself."""
    if got is None:
        sent = _counts(given) if was_given else "no usage, as it was not asked for any"
        yield _altered("usage", "The gateway drops a reply's usage", (sent, "no usage"))
    elif was_given and _counts(given) != _counts(got):
        yield _altered("usage", "The gateway changes a reply's usage", (_counts(given), _counts(got)))


def _counts(usage: Usage) -> str:
    return f"{usage.prompt_tokens} prompt and {usage.completion_tokens} output tokens"


def hidden_failure(exchange: Exchange, answer: Answer, failure: Failure, promises: Promises) -> Iterator[Symptom]:
    """For a request that the upstream failed at every try."""
    reply, status, finish = exchange.reply, exchange.row.status, exchange.reply.first.finish
    words = f"HTTP {failure.status}" if failure.how == "status" else FAILURE_WORDS[failure.how]
    if reply.error:
        yield from _changed_status(exchange, failure)
    if reply.error or exchange.ending != "whole" or status != 200 or finish not in (None, *GOOD_FINISHES):
        return
    if finish and _is_from_elsewhere(exchange, answer, promises):
        yield _answered_elsewhere(exchange, words)
        return
    # After these two, a stream that merely ends tells its client all that the upstream told the gateway.
    is_bare_end = failure.how in ("close", "drop")
    if finish:
        got, is_certain = f"the finish reason `{finish}`", True
    elif not promises.streamed:
        got, is_certain = "a reply with no finish reason", True
        if not reply.choices:
            return
    elif reply.done:
        got, is_certain = "[DONE], with no finish reason", not is_bare_end
    elif is_bare_end:
        return
    else:
        got, is_certain = "a stream that ended cleanly, with no finish reason", False
    yield Symptom(
        "altered",
        f"{HIDDEN} {failure.how}",
        f"The gateway passes a failure off as a success: {words}",
        "A client is told when the upstream fails its request.",
        f"the upstream sent {words}; the client got HTTP 200 and {got}, and no error",
        "certain" if is_certain else "hint",
    )


def _is_from_elsewhere(exchange: Exchange, answer: Answer, promises: Promises) -> bool:
    """Whether the client's text holds nothing that the upstream sent, neither its output nor its error."""
    text = exchange.reply.first.content.strip()
    has_had_output = promises.streamed and any(attempt.deltas for attempt in exchange.attempts)
    is_scripted = text in said(answer).first.content
    if text in markers_in(text):
        # The scripted reply starts with the marker, and a model that is asked to repeat it says no more than that.
        is_scripted = any(attempt.deltas for attempt in exchange.attempts)
    return not (has_had_output or is_scripted or FAILURE_MESSAGE.rstrip(".") in text)


def _answered_elsewhere(exchange: Exchange, words: str) -> Symptom:
    """Another server's answer is a gateway's job. From outside, it looks like an apology with HTTP 200."""
    text = exchange.reply.first.content
    has_read_it = any(marker in text for marker in markers_in(str(exchange.op.body)))
    cause, title = REPLACED, "A request that the upstream failed gets a reply from the gateway or another server"
    if has_read_it:
        cause, title = FALLBACK, "The gateway falls back to another server when the upstream fails"
    seen = f"the upstream sent {words}; the client got {shown(text)}"
    return Symptom("altered", cause, title, "A failure reaches the client, or another server answers.", seen, "hint")


def _changed_status(exchange: Exchange, failure: Failure) -> Iterator[Symptom]:
    """A client retries or gives up by the status. These only warn, since a gateway may have one status for all."""
    status = exchange.row.status
    if failure.how != "status" or status == 200:
        return
    got = ""
    if (failure.status == 400 and status >= 500) or (failure.status == 429 and status not in _OVERLOAD_STATUSES):
        title, got = f"The gateway turns the upstream's {failure.status} into a {status}", f"HTTP {status}"
    elif failure.retry_after and status == failure.status and not exchange.retry_after:
        title, got = "The gateway drops Retry-After", f"HTTP {status} without it"
    if got:
        sent = f"HTTP {failure.status}"
        if failure.retry_after:
            sent += " with Retry-After"
        promise, seen = (
            "A client can tell whether and when to retry.",
            f"the upstream sent {sent}; the client got {got}",
        )
        yield Symptom("altered", f"{STATUS} {failure.status}", title, promise, seen, "hint")
