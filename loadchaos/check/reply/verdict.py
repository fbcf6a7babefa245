"""The verdict on one exchange. It is pure, and is the same during a run and on the stored exchange."""

from msgspec import Struct

from loadchaos.apis import promises_of
from loadchaos.check.reply import (
    delivery,
    endings,
    envelope,
    expectation,
    isolation,
    stops,
    structure,
    text,
    tools,
    usage,
)
from loadchaos.check.reply import twin as twins
from loadchaos.check.reply.case import Case, Needs, ReplyCheck
from loadchaos.data.baseline import Baseline
from loadchaos.data.coverage import Check
from loadchaos.data.exchange import Choice, Exchange, Outcome, clip
from loadchaos.data.finding import Symptom
from loadchaos.data.json_values import leading_value

_MODULES = (envelope, isolation, text, stops, structure, tools, expectation, usage, delivery, endings)
"""Causes come before their effects, because the first symptom is the one reported: garbage is also bad JSON."""

_SINGLE: list[ReplyCheck] = [each for module in _MODULES for each in module.checks]
_RUNNABLE: dict[Needs, list[ReplyCheck]] = {
    "nothing": [each for each in _SINGLE if each.needs == "nothing"],
    "part": [each for each in _SINGLE if each.needs != "whole"],
    "whole": _SINGLE,
}
_OWNERS = {each.check.code: each.check.name for each in _SINGLE if each.owns_failures}

CHECKS: list[Check] = [each.check for each in (*_SINGLE, *twins.checks)]


class Judgement(Struct, frozen=True):
    outcome: Outcome
    symptoms: list[Symptom] = []
    judged: bool = False
    """The reply got far enough for its workload's promise to be checked."""
    checked: tuple[str, ...] = ()
    """The names of the checks that could have failed on this exchange."""


def judge(exchange: Exchange, baseline: Baseline, twin: Exchange | None = None) -> Judgement:
    """`twin` is the exchange that `op.twin` names, with its own verdict already in its row."""
    expect, reply, promises = exchange.op.expect, exchange.reply, promises_of(exchange.op)
    outcome, failure = envelope.outcome(exchange, promises)
    if failure:
        return Judgement(outcome, [failure], checked=(_OWNERS[failure.code],))
    has_status = expect.status in (None, exchange.row.status) or outcome == "cancelled"
    is_readable = outcome in ("completed", "cancelled") and has_status and not expect.invalid and not reply.error
    choices = list(reply.choices.values()) if is_readable else []
    case = Case(exchange, promises, baseline, outcome, choices, _texts(choices), twin)

    symptoms = envelope.flaws(exchange, promises) if is_readable and reply.flaws else []
    owners = [_OWNERS[symptom.code] for symptom in symptoms] if symptoms else []
    has: Needs = "nothing" if not choices else "whole" if outcome == "completed" else "part"
    checked = _run(_RUNNABLE[has], case, symptoms)
    if twin and has == "whole" and _may_compare(symptoms) and _is_comparable(twin, baseline):
        checked += _run(twins.checks, case, symptoms)
    if owners:
        checked = list(dict.fromkeys(checked + owners))

    judged = outcome == "completed" and has_status and (not choices or _got_far_enough(case))
    return Judgement(outcome, _strongest(symptoms), judged, tuple(checked))


def _run(checks: list[ReplyCheck], case: Case, symptoms: list[Symptom]) -> list[str]:
    """Adds the checks' symptoms to the list, and returns the names of those that could have failed."""
    checked = []
    for each in checks:
        if (found := each.function(case)) is not None:
            checked.append(each.check.name)
            symptoms += found
    return checked


def _texts(choices: list[Choice]) -> list[tuple[str, str, Choice]]:
    texts = []
    for choice in choices:
        if choice.content:
            texts.append(("content", choice.content, choice))
        if choice.reasoning:
            texts.append(("reasoning", choice.reasoning, choice))
        for call in choice.calls:
            if call.arguments:
                texts.append((f"the arguments of {clip(call.name, 40)}", call.arguments, choice))
    return texts


def _may_compare(symptoms: list[Symptom]) -> bool:
    """A symptom would explain a difference from the twin. A stray U+FFFD is the exception: the twin may prove it."""
    return all((symptom.code, symptom.confidence) == ("bad-encoding", "control") for symptom in symptoms)


def _is_comparable(twin: Exchange, baseline: Baseline) -> bool:
    if twin.row.outcome != "completed" or not twin.reply.choices:
        return False
    return not twin.row.flagged or _may_compare(judge(twin, baseline).symptoms)


def _strongest(symptoms: list[Symptom]) -> list[Symptom]:
    """One cause often fails several checks, so only the first of the surest symptoms is kept."""
    if len(symptoms) < 2:
        return symptoms
    return [min(symptoms, key=lambda symptom: ("certain", "control", "hint").index(symptom.confidence))]


def _got_far_enough(case: Case) -> bool:
    """Whether any choice got to what its request was sent to test, before the limit cut it."""
    for choice in case.choices:
        if choice.finish != "length" or case.exchange.op.sweep == "max_tokens":
            return True
        if tools.is_call_forced(case) or structure.is_json_enforced(case):
            if leading_value(choice.calls[0].arguments if choice.calls else choice.content):
                return True
        elif choice.content or choice.calls or case.promises.logit_bias:
            return True
    return False
