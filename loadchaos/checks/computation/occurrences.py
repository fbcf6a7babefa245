"""A suspect as an occurrence of a finding, with its evidence."""

from msgspec.structs import replace

from loadchaos.checks.computation.comparison import SPELLING, TEXT
from loadchaos.checks.computation.conditions import ACTION, CONDITIONS
from loadchaos.checks.computation.suspects import Suspect
from loadchaos.checks.computation.wrong_token import wrong_token
from loadchaos.data.finding import Reference, SentOp, Symptom
from loadchaos.judge.check import ErrorOf, Occurrence
from loadchaos.judge.relations import STREAM, same_ending, same_length, same_usage
from loadchaos.judge.view import View

_OF_THE_TEXT = {relation.cause for relation in (TEXT, SPELLING, STREAM, same_ending, same_length, same_usage)}


def named(view: View, suspect: Suspect) -> Symptom | None:
    """A check of single replies may have a name for a wrong text, and the idle server was then its control."""
    outcome = suspect.outcome
    if not (outcome and outcome.wrong and outcome.right) or suspect.deviation.cause not in _OF_THE_TEXT:
        return None
    symptoms = [] if outcome.wrong.op.scores_from else view.symptoms_of(outcome.wrong)
    if outcome.right.op.scores_from:
        # Scores are no control for what the model chose to write, but they do spell a character that the text broke.
        is_misspelled = suspect.deviation.cause == SPELLING.cause
        return next((each for each in symptoms if is_misspelled and each.code == "bad-encoding"), None)
    usual = {symptom.code for symptom in view.symptoms_of(outcome.right)}
    return next((each for each in symptoms if each.code not in usual and each.confidence != "hint"), None)


def occurrence_of(symptom: Symptom, suspect: Suspect, limit: float) -> Occurrence:
    case, outcome, deviation = suspect.disagreement, suspect.outcome, suspect.deviation
    wrong, right = (outcome and outcome.wrong) or case.exchange, (outcome and outcome.right) or case.again
    token = wrong_token(wrong, right, deviation, limit)
    if symptom.code == "corruption":
        seen = f"{deviation.seen}, where noise explains {limit:.2g}" if deviation.sizes else deviation.seen
        if wrong.op.scores_from:
            seen = f"in the scores of a prompt, {seen}"
        symptom = replace(symptom, seen=seen, mark=token.scores[token.index].text if token else "")
    request = SentOp(wrong.op, wrong.row)
    traffic = [each for each in suspect.traffic if each.row.key != wrong.row.key]
    occurrence = Occurrence.of(symptom, wrong, sorted([*traffic, request], key=lambda each: each.row.sent))
    occurrence.reference = Reference(right, limit) if right is not wrong else None
    occurrence.wrong_token, occurrence.explained_by = token, other_name(symptom)
    if wrong is case.exchange:
        occurrence.met = tuple(sorted(suspect.met.intersection([*CONDITIONS, ACTION])))
    return occurrence


def other_name(symptom: Symptom) -> ErrorOf | None:
    """A reply that came with logprobs shows a wrong text by itself, and may have done so first."""
    return ErrorOf(("protocol",), 0, "logprobs-text") if symptom.cause in (SPELLING.cause, STREAM.cause) else None
