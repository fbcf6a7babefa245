"""What a standalone script needs to hold both ends of a gateway: the upstream's bytes, and the assertion."""

import json
import re

from msgspec.structs import replace

from loadchaos.apis import chat_upstream, encode, promises_of
from loadchaos.apis.meaning import fields_for
from loadchaos.apis.request import Request
from loadchaos.data.baseline import Baseline
from loadchaos.data.exchange import Exchange
from loadchaos.data.finding import Finding
from loadchaos.data.op import Cue, Op
from loadchaos.data.profile import Upstream
from loadchaos.data.units import Json
from loadchaos.data.upstream import UNSCRIPTED, Answer
from loadchaos.gateway import reply, request, work
from loadchaos.gateway.cases import FAILURE_WORDS
from loadchaos.gateway.plan import with_fresh_marker, with_marker
from loadchaos.judge.causes import BREAKER
from loadchaos.judge.tolerances import BREAKER_S
from loadchaos.shrink import assertion
from loadchaos.shrink.assertion import Condition, Rule
from loadchaos.shrink.script_upstream import without_ids
from loadchaos.traffic import per_api
from loadchaos.traffic.marker import marker, markers_in
from loadchaos.traffic.script import requests_in

_EVERY_TRY = 10_000
_REACHED: list[Condition] = [("tries", ">", 0)]
_ANSWERED: list[Condition] = [*_REACHED, ("status", "==", 200), ("error", "==", ""), ("last try failed", "==", False)]


def sufficient(steps: list[Op], finding: Finding) -> list[Op]:
    """A lone request can show cross-talk only with the text of an earlier trial, so a fresh gateway needs two."""
    first, *others = requests_in(steps)
    if finding.code != "cross-talk" or others or not first.upstream:
        return steps
    name = chr(ord("A") + len(steps))
    return [*steps, replace(first, name=name, start=Cue("end", of=steps[-1].name))]


def marked(steps: list[Op]) -> list[Op]:
    """Each step that has a scripted answer gets a marker of its own."""
    return [
        with_marker(with_fresh_marker(step)[0], marker(0, number)) if step.upstream else step
        for number, step in enumerate(steps, 1)
    ]


def _wire(response: chat_upstream.Response) -> Json:
    writes = [[each.wait_s, each.data.decode(errors="surrogateescape"), bool(each.deltas)] for each in response.writes]
    return {"status": response.status, "headers": response.headers, "writes": writes, "ending": response.ending}


def _answers(answer: Answer, model: str, choices: int = 1, *, logprobs: bool = False) -> Json:
    wires = {}
    for name, streamed in ("streamed", True), ("whole", False):
        body = encode(Request(model=model, streamed=streamed, choices=choices, logprobs=1 if logprobs else None)).body
        failures = {"answers": None} | ({"fails": answer.failure} if answer.failure else {})
        wires[name] = {key: _wire(chat_upstream.response(answer, body, each, "1")) for key, each in failures.items()}
    return {"failing_tries": (answer.failure.times or _EVERY_TRY) if answer.failure else 0, "wire": wires}


def upstream_part(step: Op, model: str) -> Json:
    """What a step of the script holds beside its request."""
    if step.upstream is None:
        return {}
    promises = promises_of(step)
    answers = _answers(step.upstream, model, promises.choices, logprobs=promises.logprobs)
    return {"marker": markers_in(str(step.body))[0], "patience_s": step.upstream.patience} | answers


def settings(upstream: Upstream) -> Json:
    def page(status: int, body: Json | None) -> Json:
        writes = [chat_upstream.Write(0, json.dumps(body).encode())]
        return _wire(chat_upstream.Response(status, {"Content-Type": "application/json"}, writes))

    return {
        "host": upstream.host,
        "ports": upstream.ports,
        "pages": {name: page(200, chat_upstream.page(f"/{name}", upstream.model)) for name in ("models", "health")},
        "no_page": page(404, chat_upstream.error_body(404)),
        "unscripted": {"marker": ""} | _answers(UNSCRIPTED, upstream.model),
    }


def assertion_of(finding: Finding, steps: list[Op], baseline: Baseline, drain_s: float) -> Json:
    cause = per_api.unqualified(finding.cause)[0]
    if (finding.code, cause) == ("poisoned", BREAKER):
        return {"afterwards": {"given": [], "fault": [("status", ">", 499)]}, "after_s": BREAKER_S}
    if finding.examples and finding.code in ("altered", "duplicated", "orphan", "cross-talk", "slowdown"):
        seen = finding.examples[0].exchange
        rules = {step.name: _rule(finding, cause, seen, step, steps) for step in steps if step.api == seen.op.api}
        return {"replies": {name: rule for name, rule in rules.items() if rule}} if any(rules.values()) else {}
    examples = [replace(each, symptom=replace(each.symptom, cause=cause)) for each in finding.examples]
    sound = [step for step in steps if not (step.upstream and step.upstream.failure)]
    return assertion.assertion_of(replace(finding, cause=cause, examples=examples), sound or steps, baseline, drain_s)


def _rule(finding: Finding, cause: str, seen: Exchange, step: Op, steps: list[Op]) -> Rule | None:
    if (answer := step.upstream) is None:
        return None
    own, (side, _, part) = markers_in(str(step.body))[0], cause.partition(" ")
    given, fault = _REACHED, list[Condition]()
    if finding.code == "cross-talk":
        foreign = "|".join(each for other in steps for each in markers_in(str(other.body)) if each != own)
        fact = "forwarded text" if side == request.REQUEST else "all text"
        given, fault = [("status", "==", 200)], [(fact, "matches", foreign)] if foreign else []
    elif finding.code == "duplicated":
        fault = [("tries with output", ">", 0) if cause == work.AFTER_OUTPUT else ("tries", ">", work.MOST_TRIES)]
    elif finding.code == "orphan":
        fault = [("open upstream", ">", 0)]
    elif side == request.REQUEST and seen.attempts and with_marker(seen.op, own).body.items() >= step.body.items():
        got = without_ids(with_marker(Op(next(each.body for each in seen.attempts[::-1] if each.body)), own).body)
        fields = {field: got.get(field) for field in fields_for(part.partition(" ")[0])}
        fault = [("forwarded", "has the fields", json.dumps(fields))]
    elif side == reply.REPLY and not answer.failure:
        given, fault = _ANSWERED, _reply_fault(part, answer, promises_of(step).choices)
    elif side == reply.HIDDEN and answer.failure:
        given = [("last try failed", "==", True)]
        fault = [("status", "==", 200), ("error", "==", ""), ("finish", "==", seen.reply.first.finish or "")]
        fault += [] if seen.reply.first.finish else [("got [DONE]", "==", seen.reply.done), ("broken", "==", False)]
    elif side == reply.STATUS and answer.failure and answer.failure.status != seen.row.status:
        fault = [("status", "==", seen.row.status)]
    return {"given": given, "fault": fault} if fault else None


def _reply_fault(part: str, answer: Answer, choices: int) -> list[Condition]:
    given = chat_upstream.said(answer, choices)
    calls = [[call.name, call.arguments] for call in given.first.calls]
    usage = [given.usage.prompt_tokens, given.usage.completion_tokens] if given.usage else []
    faults: dict[str, Condition] = {
        "content": ("content", "is none of", [each.content for each in given.choices.values()]),
        "reasoning": ("reasoning", "is none of", [each.reasoning for each in given.choices.values()]),
        "refusal": ("raw", "does not match", re.escape('"refusal":') + ' *"[^"]'),
        "tool_calls": ("calls", "are other calls than", calls),
        "finish": ("finish", "!=", answer.finish),
        "choices": ("finished choices", "!=", list(range(choices))),
        "logprobs": ("raw", "does not match", '"logprob": *-0.125'),
        "usage": ("usage", "!=", usage),
    }
    return [faults[part.partition(" ")[0]]]


def story(step: Op) -> str:
    """What the upstream does with a step, for a bug report."""
    if (answer := step.upstream) is None:
        return ""
    if (failure := answer.failure) is None:
        return f" The upstream answers with {len(answer.deltas)} deltas and the finish reason `{answer.finish}`."
    how = f"HTTP {failure.status}" if failure.how == "status" else FAILURE_WORDS[failure.how]
    after = "" if failure.after is None else f", after {failure.after} deltas"
    return (
        f" The upstream fails {f'the first {failure.times} of its tries' if failure.times else 'it'} with {how}{after}."
    )
