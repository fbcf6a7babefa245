"""Structured output: JSON, schemas and the vendors' constraints."""

import re
from collections.abc import Iterator

from loadchaos.checks.reply.case import MARK_CHARS, Case, Checks, Result, result
from loadchaos.data.exchange import Choice, clip
from loadchaos.data.finding import Confidence, Symptom
from loadchaos.data.json_values import first_flaw, leading_value, misfit, source_at
from loadchaos.judge.tolerances import TRAILING_BLANKS

checks = Checks()


_FENCE = "```json"
"""llama.cpp's grammar allows this before the value. It is stripped, unless the limit cuts the reply right there."""
_HEADER_PIECE = re.compile(r"[^\s{]{1,64}")
"""Between its reasoning and its answer, a model may write markup that a parser cannot read until it is whole."""
_QUOTED_CHARS = 160
_JSON_STARTS = '{["-0123456789tfn'
_NO_JSON = (
    "No reply under an enforced `response_format` got to the end of its JSON value. "
    "Add a `structured` workload, or raise its `max_tokens`."
)


def is_json_enforced(case: Case) -> bool:
    """Under `echo` the text starts with the prompt, so the value cannot be told from it."""
    return case.promises.json != "" and not case.promises.echo and case.baseline.enforces(case.promises.json)


def split_constant(text: str, where: str) -> Symptom:
    title, promise = "A character of a known answer came as U+FFFD", "A character that spans tokens arrives whole."
    return Symptom("bad-encoding", "replaced", title, promise, clip(text, 200), where=where, mark="\ufffd")


@checks.define("Generation ends when the JSON value is finished", "runaway", _NO_JSON)
def _ends_after_value(case: Case) -> Result:
    if not is_json_enforced(case) or case.promises.ignore_eos:
        return None
    tested = False
    for choice in case.choices:
        if choice.calls:
            continue
        found = leading_value(choice.content)
        if found is None:
            continue
        tested, rest = True, found[1]
        if rest.strip() or (len(rest) >= TRAILING_BLANKS and choice.finish == "length"):
            title = "Generation went on after the JSON value was finished"
            seen = f"after the value came {clip(rest, 120)!r}"
            return [Symptom("runaway", "json", title, _promise(case), seen, where="content", mark=rest[:2000])]
    return [] if tested else None


@checks.define("Structured output is JSON that fits its schema", "bad-json", _NO_JSON)
def _fits_schema(case: Case) -> Result:
    if not is_json_enforced(case):
        return None
    symptoms: list[Symptom] = []
    tested = False
    for choice in case.choices:
        if choice.calls:
            continue
        found = leading_value(choice.content)
        if found is None:
            symptoms += _not_json(case, choice)
        # A number that was cut still parses, but is not the value that the model was writing.
        elif isinstance(found[0], dict | list) or not case.was_cut(choice):
            tested = True
            symptoms += _off_schema(case, choice.content, found[0])
    return result(symptoms, tested=tested)


@checks.define(
    "Text obeys its regex, choice or grammar",
    "bad-json",
    "No reply was completed under a regex, choice or grammar that the server enforces. `hunt` sends such requests.",
)
def _obeys_constraint(case: Case) -> Result:
    constraint, baseline = case.promises.constraint, case.baseline
    if constraint is None or constraint.style != baseline.constraint_style or not baseline.enforces(constraint.kind):
        return None
    choices = [choice for choice in case.choices if not case.was_cut(choice)]
    if not choices or is_json_enforced(case) or case.promises.echo:
        return None
    title, promise = f"A reply breaks its {constraint.kind} constraint", f"It matches {clip(constraint.pattern, 120)}"
    # The schema validator's regex engine bounds its own backtracking, which Python's does not.
    schema = {"pattern": rf"^\s*(?:{constraint.pattern})\s*$"}
    symptoms = []
    for choice in choices:
        text = choice.content
        if not misfit(text.strip(), schema):
            continue
        if "\ufffd" in text and not constraint.pattern.isascii():
            symptoms.append(split_constant(text, "content"))
        else:
            seen, mark, confidence = clip(text, 200), text[:MARK_CHARS], confidence_without_answer(case, choice)
            symptoms.append(Symptom("bad-json", constraint.kind, title, promise, seen, confidence, "content", mark))
    return symptoms


def confidence_without_answer(case: Case, choice: Choice) -> Confidence:
    """A model may end its turn while it still reasons, before a grammar applies or a call is forced."""
    return "control" if case.ended_in_reasoning(choice) else "certain"


def _promise(case: Case) -> str:
    return "The reply is one JSON value" + (" that fits the schema." if case.promises.schema else ".")


def _not_json(case: Case, choice: Choice) -> Iterator[Symptom]:
    """For a text that does not start with a whole JSON value."""
    text, was_cut = choice.content, case.was_cut(choice)
    if was_cut and (_FENCE.startswith(text.strip()) or not choice.reached_answer):
        case.excuse("cut-short")
    elif text.strip() and text.lstrip()[0] not in _JSON_STARTS:
        may_be_header = was_cut and case.may_think and _HEADER_PIECE.fullmatch(text.strip())
        yield _bad_json(case, clip(text, 200), "hint" if may_be_header else "certain", text[:80])
    elif was_cut:
        yield from _wrong_before_cut(case, text.lstrip())
    else:
        ending = text
        if len(text) > _QUOTED_CHARS:
            ending = "…" + text[-_QUOTED_CHARS:]
        seen = f"finish_reason `{choice.finish}` after {ending!r}"
        yield _bad_json(case, seen, confidence_without_answer(case, choice), text[-40:])


def _wrong_before_cut(case: Case, text: str) -> Iterator[Symptom]:
    at = first_flaw(text)
    if at is None:
        case.excuse("cut-short")
        return
    quoted = clip(text[max(0, at - 80) : at + 40], _QUOTED_CHARS)
    seen = f"though cut by its limit, it had already gone wrong: {quoted!r}"
    yield _bad_json(case, seen, "certain", text[at : at + 40])


def _bad_json(case: Case, seen: str, confidence: Confidence, mark: str) -> Symptom:
    title = "Structured output is not JSON"
    return Symptom("bad-json", "not-json", title, _promise(case), seen, confidence, "content", mark)


def _off_schema(case: Case, text: str, value: object) -> Iterator[Symptom]:
    if not case.promises.schema:
        return
    wrong = misfit(value, case.promises.schema)
    if wrong is None:
        return
    # "was expected" is how the validator reports a wrong `const`.
    if "\ufffd" in wrong.message + text and "was expected" in wrong.message:
        yield split_constant(text, "content")
    title, mark = "Structured output breaks its schema", source_at(text, wrong.path)[:MARK_CHARS]
    if wrong.is_core:
        yield Symptom("bad-json", "schema", title, _promise(case), wrong.message, "certain", "content", mark)
    else:
        yield Symptom("bad-json", "keyword", title, _promise(case), wrong.message, "control", "content", mark)
