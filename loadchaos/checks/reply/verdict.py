"""The verdict on one exchange. It is pure, and is the same during a run and on the stored exchange."""

from msgspec import Struct
from msgspec.structs import replace

from loadchaos.apis import promises_of
from loadchaos.apis.promises import Promises
from loadchaos.apis.think_block import with_reasoning_split
from loadchaos.checks.reply import (
    across,
    delivery,
    endings,
    envelope,
    expectation,
    isolation,
    logprobs,
    sameness,
    stops,
    structure,
    text,
    tools,
    usage,
    vectors,
)
from loadchaos.checks.reply import twin as twins
from loadchaos.checks.reply.case import Case, Needs, ReplyCheck
from loadchaos.checks.reply.causes import independent
from loadchaos.data.baseline import Baseline
from loadchaos.data.coverage import Check
from loadchaos.data.errors import describe_bug
from loadchaos.data.exchange import EARLY_FINISHES, Choice, Exchange, clip
from loadchaos.data.excuses import Excuse
from loadchaos.data.finding import Judgement, Symptom
from loadchaos.data.json_values import leading_value
from loadchaos.judge.cuts import with_cut_marked
from loadchaos.traffic.ingredients import INGREDIENTS
from loadchaos.traffic.per_api import baseline_on

_MODULES = (envelope, isolation, text, stops, structure, tools, expectation, usage, delivery, endings, sameness)
"""Causes come before their effects, because the first of them is the one reported."""

_SINGLE: list[ReplyCheck] = [entry for module in _MODULES for entry in module.checks]
_RUNNABLE: dict[Needs, list[ReplyCheck]] = {
    "nothing": [entry for entry in _SINGLE if entry.needs == "nothing"],
    "part": [entry for entry in _SINGLE if entry.needs != "whole"],
    "whole": _SINGLE,
}
_FOR_VECTORS = [*envelope.checks, *expectation.checks, *vectors.checks]
_OWNERS = {entry.check.code: entry.check.name for entry in _SINGLE if entry.owns_failures}
_INVALID_INGREDIENTS = {name for name, ingredient in INGREDIENTS.items() if ingredient.invalid}
_AN_EFFECT: tuple[Excuse, ...] = ("effect-of-another",)

CHECKS: list[Check] = [
    entry.check for entry in (*_SINGLE, *logprobs.checks, *twins.checks, *across.checks, *vectors.checks)
]


def judge(exchange: Exchange, baseline: Baseline, twin: Exchange | None = None) -> Judgement:
    """`twin` is the exchange that `op.twin` names, with its own verdict already in its row."""
    # A worker has done this already, but not for a reply that came before the baseline knew the server's habit.
    exchange = with_reasoning_split(exchange, baseline)
    twin = twin and with_reasoning_split(twin, baseline)
    promises, of_server = promises_of(exchange.op), baseline
    baseline = baseline_on(_baseline_of(promises.model, baseline), exchange.op.api)
    if not promises.switches_reasoning:
        baseline = baseline.unasked()
    exchange = _as_meant(exchange, promises, baseline)
    expect, reply = exchange.op.expect, exchange.reply
    outcome, failure = envelope.outcome(exchange, promises)
    if failure:
        choices = [] if expect.invalid else list(reply.choices.values())
        return _broken_off(Case(exchange, promises, baseline, outcome, choices, _texts(choices)), failure)
    has_status = expect.status in (None, exchange.row.status) or outcome == "cancelled"
    is_readable = outcome in ("completed", "cancelled") and has_status and not expect.invalid and not reply.error
    choices = list(reply.choices.values()) if is_readable else []
    case = Case(exchange, promises, baseline, outcome, choices, _texts(choices), twin)

    results = _Results()
    if outcome != "completed" or reply.error:
        case.excused = envelope.excuses_for_failure(exchange, outcome)
    if is_readable and reply.flaws:
        results.symptoms = list(map(_with_owner, envelope.flaws(exchange, promises)))
        if len(results.symptoms) < len(reply.flaws):
            case.excuse("allowed-by-api")
    owners = [symptom.check for symptom in results.symptoms]
    has = _how_much(case)
    has_vectors = is_readable and outcome == "completed" and bool(reply.vectors)
    results.run(_FOR_VECTORS if has_vectors else _RUNNABLE[has], case)
    if has == "whole" and _may_compare(results.symptoms):
        results.run(logprobs.checks, case)
    is_beside_twin = has == "whole" and not exchange.op.scores_from and _may_compare(results.symptoms)
    if twin and is_beside_twin and _is_comparable(twin, of_server):
        results.run(twins.checks if twins.is_repeat(case) else across.checks, case)
    if owners:
        results.checked = list(dict.fromkeys(results.checked + owners))

    judged = outcome == "completed" and has_status and (has_vectors or _is_judged(case))
    return results.judgement(case, judged=judged)


class _Results(Struct, gc=False):
    """What the checks have made of one exchange so far."""

    symptoms: list[Symptom] = []
    checked: list[str] = []
    """The names of the checks that could have failed."""
    bugs: dict[str, str] | None = None

    def run(self, checks: list[ReplyCheck], case: Case) -> None:
        for entry in checks:
            try:
                found = entry.function(case)
            except Exception as error:
                # That is a fault of loadchaos, which must not cost the run its other checks or its worker.
                self.bugs = (self.bugs or {}) | {entry.check.name: describe_bug(error)}
                continue
            if found is not None:
                self.checked.append(entry.check.name)
                for symptom in found:
                    self.symptoms.append(replace(symptom, check=entry.check.name))

    def judgement(self, case: Case, *, judged: bool) -> Judgement:
        kept = independent(self.symptoms)
        effects = _AN_EFFECT * (len(self.symptoms) - len(kept))
        return Judgement(case.outcome, kept, judged, tuple(self.checked), case.excused + effects, self.bugs)


def _how_much(case: Case) -> Needs:
    if not case.choices:
        return "nothing"
    return "whole" if case.outcome == "completed" else "part"


def _as_meant(exchange: Exchange, promises: Promises, baseline: Baseline) -> Exchange:
    """The exchange with the signs of a cut that its API or its server leaves out, and usage in its usual form."""
    exchange = usage.with_reasoning_counted(exchange, promises, baseline)
    exchange = with_cut_marked(exchange, baseline)
    if not promises.parses_arguments:
        return exchange
    choice = exchange.reply.first
    if choice.calls and choice.calls[-1].arguments == "{}" and (promises.stops or choice.finish == "length"):
        calls = [*choice.calls[:-1], replace(choice.calls[-1], arguments="")]
        return replace(exchange, reply=replace(exchange.reply, choices={0: replace(choice, calls=calls)}))
    return exchange


def _baseline_of(model: str, baseline: Baseline) -> Baseline:
    """A listed model that was never probed is not held to another model's features."""
    if model == baseline.model:
        return baseline
    own = baseline.of(model)
    if own is baseline and model in baseline.models and model not in baseline.adapters:
        return replace(baseline, features={}, forced_text="", call_tokens=0, context=0, vectors=None)
    return own


def _with_owner(symptom: Symptom) -> Symptom:
    return replace(symptom, check=_OWNERS[symptom.code])


def _broken_off(case: Case, failure: Symptom) -> Judgement:
    """What came before a failure is checked like what a client had read when it left."""
    results = _Results([_with_owner(failure)], [_OWNERS[failure.code]])
    if case.texts:
        results.run(_RUNNABLE["part"], case)
    elif failure.confidence != "certain":
        # A refusal alone may only warn, while one that the user's `expect.status` rules out must fail the run.
        results.run(expectation.checks, case)
    results.checked = list(dict.fromkeys(results.checked))
    return results.judgement(case, judged=False)


def _texts(choices: list[Choice]) -> list[tuple[str, str, Choice]]:
    texts = []
    for choice in choices:
        if choice.content:
            texts.append(("content", choice.content, choice))
        if choice.reasoning:
            texts.append(("reasoning", choice.reasoning, choice))
        if choice.refusal:
            texts.append(("refusal", choice.refusal, choice))
        for call in choice.calls:
            if call.arguments:
                texts.append((f"the arguments of {clip(call.name, 40)}", call.arguments, choice))
    return texts


def _may_compare(symptoms: list[Symptom]) -> bool:
    """A symptom would explain why a text differs from its logprobs or from its twin.

    A stray U+FFFD and a missing answer are exceptions, since the twin may prove them. So is an oddity of the wire
    format, which some servers have in every reply.
    """
    harmless = ("bad-encoding", "control"), ("protocol", "hint")
    return all((symptom.code, symptom.confidence) in harmless or symptom.cause == "no-answer" for symptom in symptoms)


def _is_comparable(twin: Exchange, baseline: Baseline) -> bool:
    if twin.row.outcome != "completed" or not twin.reply.choices:
        return False
    return not twin.row.flagged or _may_compare(judge(twin, baseline).symptoms)


def _is_judged(case: Case) -> bool:
    """A refusal counts only if the user's `expect` asks for it, and not if it answers an ingredient of ours."""
    op = case.exchange.op
    if case.choices:
        return _got_far_enough(case)
    return (op.expect.invalid or op.expect.status is not None) and _INVALID_INGREDIENTS.isdisjoint(op.tags)


def _got_far_enough(case: Case) -> bool:
    """Whether any choice got to what its request was sent to test, before the limit cut it."""
    for choice in case.choices:
        if choice.refusal and (case.promises.json or case.promises.tools or case.promises.constraint):
            continue
        if case.exchange.op.sweep == "max_tokens":
            return True
        is_stopped_early = case.has_stops and case.ended_in_reasoning(choice)
        if choice.finish != "length" and choice.finish not in EARLY_FINISHES and not is_stopped_early:
            return True
        if tools.is_call_forced(case) or structure.is_json_enforced(case):
            if leading_value(choice.calls[0].arguments if choice.calls else choice.content):
                return True
        elif choice.reached_answer or (choice.content and not case.may_think) or case.promises.logit_bias:
            return True
    return False
