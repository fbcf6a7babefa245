"""The verdict on one exchange."""

from msgspec import Struct

from loadchaos.check.reply import envelope, expectation, structure, text, tools, usage
from loadchaos.data.baseline import Baseline
from loadchaos.data.exchange import Choice, Exchange, Outcome
from loadchaos.data.finding import Symptom


class Judgement(Struct, frozen=True):
    outcome: Outcome
    symptoms: list[Symptom] = []
    judged: bool = False


def judge(exchange: Exchange, baseline: Baseline) -> Judgement:
    outcome, failure = envelope.outcome(exchange)
    if exchange.op.expect.status is not None and outcome != "cancelled" and exchange.row.status:
        if exchange.row.status != exchange.op.expect.status:
            return Judgement(outcome, [failure or expectation.wrong_status(exchange)] if outcome != "shed" else [])
        if exchange.row.status != 200:
            return Judgement("completed", judged=True)
    if failure or outcome in ("shed", "failed"):
        return Judgement(outcome, [failure] if failure else [])
    if exchange.op.expect.invalid or exchange.reply.error:
        return Judgement(outcome, judged=outcome == "completed")
    choices = exchange.reply.choices.values()
    # What a cancelled client had read by then is evidence too, though it proves no promise kept.
    symptoms = [
        *envelope.flaws(exchange),
        *(s for choice in choices for s in text.check(exchange.op, choice, baseline)),
    ]
    if outcome == "completed":
        for choice in choices:
            symptoms += structure.check(exchange, choice, baseline)
            symptoms += tools.check(exchange, choice, baseline)
            symptoms += expectation.check(exchange.op.expect, choice)
        symptoms += usage.check(exchange, baseline)
        symptoms += envelope.endings(exchange, baseline)
    judged = outcome == "completed" and any(_got_far_enough(exchange, choice, baseline) for choice in choices)
    return Judgement(outcome, _strongest(symptoms), judged)


def _strongest(symptoms: list[Symptom]) -> list[Symptom]:
    """One cause, one symptom: garbage is also bad JSON, and a foreign grammar also breaks the schema."""
    if len(symptoms) < 2:
        return symptoms
    certain = [symptom for symptom in symptoms if symptom.confidence == "certain"]
    return certain[:1] or [min(symptoms, key=lambda symptom: symptom.confidence == "hint")]


def _got_far_enough(exchange: Exchange, choice: Choice, baseline: Baseline) -> bool:
    op = exchange.op
    if choice.finish != "length" or op.sweep == "max_tokens":
        return True
    if tools.is_forced(op.body, baseline) or structure.is_constrained(op.body, baseline):
        return bool(structure.leading_value(choice.calls[0].arguments if choice.calls else choice.content))
    return bool(choice.content or choice.calls or op.body.get("logit_bias"))
