"""The user's own expectations of a reply."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from loadchaos.checks.reply.case import Case, Checks, Result, around, result
from loadchaos.data.exchange import Choice, clip
from loadchaos.data.finding import Symptom
from loadchaos.data.json_values import leading_value, misfit
from loadchaos.data.op import Expect

checks = Checks()


@checks.define(
    "Replies meet the profile's `expect`",
    "slo",
    "No request with an `expect` got past its reasoning to an answer. Add one to a workload or to a script's step, "
    "or raise its `max_tokens`.",
    needs="nothing",
)
def _as_expected(case: Case) -> Result:
    expect, status = case.exchange.op.expect, case.exchange.row.status
    workload = case.exchange.row.workload
    has_status = expect.status is not None and status != 0 and case.outcome in ("completed", "failed")
    if has_status and status != expect.status:
        return [_missed(workload, "status", f"HTTP {expect.status}.", f"HTTP {status}")]
    symptoms: list[Symptom] = []
    is_tested = has_status
    if not expect.is_about_the_reply or case.outcome != "completed":
        return result([], tested=is_tested)
    for choice in case.choices:
        if expect.finish_reason is not None:
            is_tested = True
            if choice.finish != expect.finish_reason:
                seen = clip(f"`{choice.finish}`", 80)
                symptoms.append(_missed(workload, "finish_reason", f"`{expect.finish_reason}`.", seen))
        if not (case.was_cut(choice) and case.ended_in_reasoning(choice)):
            is_tested = True
            symptoms += _misses(workload, expect, choice)

    return result(symptoms, tested=is_tested)


def _missed(workload: str, key: str, promise: str, seen: str) -> Symptom:
    """Each workload has findings of its own, so that a rule can mute one of them."""
    title = f"A reply of {workload} missed the profile's `expect.{key}`"
    return Symptom("slo", f"expect.{key} ({workload})", title, promise, seen)


def _misses(workload: str, expect: Expect, choice: Choice) -> Iterator[Symptom]:
    text = choice.content or (choice.calls[0].arguments if choice.calls else "")
    if expect.contains is not None and expect.contains not in text:
        yield _missed(workload, "contains", f"The text contains {expect.contains!r}.", clip(text, 200))
    everything = "\n".join([choice.content, *(call.arguments for call in choice.calls)])
    if expect.not_contains and expect.not_contains in everything:
        promise, seen = f"The text does not contain {expect.not_contains!r}.", around(everything, expect.not_contains)
        yield replace(_missed(workload, "not_contains", promise, seen), mark=expect.not_contains)
    if choice.finish != "length":  # A limit may have cut the reply before its call, or inside it.
        yield from _call_misses(workload, expect, choice)
    if expect.regex is not None and not re.search(expect.regex, text):
        yield _missed(workload, "regex", f"The text matches {expect.regex}", clip(text, 200))
    if expect.schema is not None:
        found = leading_value(text)
        if found is None or found[1].strip():
            yield _missed(workload, "schema", "The text is JSON.", clip(text, 200))
            return
        wrong = misfit(found[0], expect.schema)
        if wrong:
            yield _missed(workload, "schema", "The text fits the schema.", wrong.message)


def _call_misses(workload: str, expect: Expect, choice: Choice) -> Iterator[Symptom]:
    calls = [call for call in choice.calls if expect.tool in (None, call.name)]
    if not calls and (expect.tool is not None or expect.arguments is not None):
        seen = f"it calls {', '.join(call.name for call in choice.calls)}" if choice.calls else "it calls no tool"
        yield _missed(workload, "tool" if expect.tool else "arguments", f"It calls {expect.tool or 'a tool'}.", seen)
    if expect.arguments is None:
        return
    for call in calls:
        found = leading_value(call.arguments.strip() or "{}")
        if found is None or found[1].strip():
            yield _missed(workload, "arguments", "The arguments are JSON.", clip(call.arguments, 200))
            continue
        wrong = misfit(found[0], expect.arguments)
        if wrong:
            yield _missed(workload, "arguments", "The arguments fit the schema.", wrong.message)
