"""Tool calls."""

import re
from collections.abc import Iterator

from loadchaos.checks.reply.case import MARK_CHARS, Case, Checks, Result, result
from loadchaos.checks.reply.structure import confidence_without_answer, split_constant
from loadchaos.checks.reply.text import markup_in
from loadchaos.checks.reply.usage import least_answer_tokens, reasoning_tokens, tokens_beyond_text
from loadchaos.data.exchange import Call, Choice, clip
from loadchaos.data.finding import Confidence, Symptom
from loadchaos.data.json_values import leading_value, misfit, source_at
from loadchaos.judge.tolerances import most_call_tokens

checks = Checks()


def is_call_forced(case: Case) -> bool:
    wanted = case.promises.tool_choice
    if wanted == "named":
        return case.baseline.enforces("tool_named")
    return wanted == "required" and case.baseline.enforces("tool_required")


@checks.define(
    "A tool call that is forced or announced arrives",
    "bad-tool-call",
    "No reply was due to hold a call. Add a `tools` workload, on a server that enforces `tool_choice`.",
)
def _call_arrives(case: Case) -> Result:
    if not case.promises.tools:
        return None
    forced = is_call_forced(case)
    due = [each for each in case.choices if (forced or each.finish == "tool_calls") and not case.was_cut(each)]
    return [_missing(case, choice) for choice in due if not choice.calls] if due else None


@checks.define(
    "Tool calls name an offered tool and fit its schema",
    "bad-tool-call",
    "No reply held a whole tool call. Add a `tools` workload, turn on the server's tool parser, or raise `max_tokens`.",
)
def _calls_well_formed(case: Case) -> Result:
    symptoms: list[Symptom] = []
    tested = False
    for choice in case.choices:
        if not choice.calls:
            continue
        ids = [call.id for call in choice.calls if call.id]
        if len(set(ids)) < len(ids):
            title = "Two calls share an id"
            symptoms.append(_symptom("same-id", title, "Each call has its own id.", clip(str(ids), 160)))
        is_last_cut = case.was_cut(choice) and leading_value(choice.calls[-1].arguments) is None
        for call in choice.calls[:-1] if is_last_cut else choice.calls:
            tested = True
            symptoms += _call(case, choice, call)
    return result(symptoms, tested=tested)


def _symptom(
    cause: str, title: str, promise: str, seen: str, confidence: Confidence = "certain", mark: str = ""
) -> Symptom:
    return Symptom("bad-tool-call", cause, title, promise, seen, confidence, "tool_calls", mark)


def _missing(case: Case, choice: Choice) -> Symptom:
    title, markup = "A tool call is missing", _raw_markup(choice)
    seen = f"finish_reason `{choice.finish}` and no call; the text is {clip(choice.content, 120)!r}{markup}"
    mark = choice.content.strip()[:MARK_CHARS] or markup_in(choice.reasoning) or choice.finish or ""
    if choice.finish == "tool_calls":
        return _symptom("missing", title, "`tool_calls` comes with a call.", seen, mark=mark)
    confidence = "certain" if markup else confidence_without_answer(case, choice)
    return _symptom("missing", title, "This tool_choice forces a call, as it did at the start.", seen, confidence, mark)


def _raw_markup(choice: Choice) -> str:
    """A note on where the call went, if the parser left it in the text."""
    places = (("reasoning", choice.reasoning), ("content", choice.content))
    return next((f"; raw {found} is in `{where}`" for where, text in places if (found := markup_in(text))), "")


def _cut_by_limit(case: Case, choice: Choice, call: Call) -> Symptom | None:
    """The symptom for a broken call, if max_tokens broke it: a parser may leave nothing of it, a piece, or `{}`."""
    usage, limit = case.exchange.reply.usage, case.promises.max_tokens
    if not limit or call is not choice.calls[-1]:
        return None
    spent, text = usage.completion_tokens if usage else None, call.arguments.strip()
    if "limits-answer-only" in case.baseline.habits:
        spent = least_answer_tokens(case) if reasoning_tokens(case) else None
    # Without a count for this one choice, only JSON that stops in the middle shows that the limit was reached.
    breaks_off = bool(re.match(r'\{\s*"', text)) and not text.endswith("}")
    ran_out = spent >= limit and (case.promises.choices == 1 or breaks_off) if spent else breaks_off
    if not ran_out:
        return None
    seen = f"finish_reason `{choice.finish}` with arguments {clip(call.arguments, 160)!r}"
    promise = "A call that is cut short ends with `length`."
    return _symptom("cut", "A cut call is reported as complete", promise, seen, mark=call.arguments[-40:] or call.name)


def _lost_arguments(case: Case, choice: Choice) -> int:
    """How many more tokens were generated than the calls that came could have taken."""
    # In a reply that is not streamed, parsers drop any text that follows the calls.
    if not case.baseline.call_tokens or not case.promises.streamed or case.promises.ignore_eos:
        return 0
    return max(0, tokens_beyond_text(case) - sum(most_call_tokens(call, case.baseline) for call in choice.calls))


def _call(case: Case, choice: Choice, call: Call) -> Iterator[Symptom]:
    forced = is_call_forced(case)
    tools, named = {tool.name: tool for tool in case.promises.tools}, case.promises.named_tool if forced else ""
    # A call that is not forced is the model's own text, and the model may get it wrong.
    confidence: Confidence = "certain" if forced else "control"
    if call.name not in tools or (named and call.name != named):
        promise, seen = f"A call to {named or ' or '.join(tools) or 'no tool'}.", f"a call to {clip(call.name, 80)!r}"
        confidence = confidence if call.name else "certain"
        yield _symptom("name", "A call names the wrong tool", promise, seen, confidence, call.name)
        return
    tool, cut = tools[call.name], _cut_by_limit(case, choice, call)
    promise = f"The arguments of {call.name} are one JSON object that fits its schema."
    if not call.arguments.strip():
        if tool.parameters.get("required"):
            # A model that gives no arguments writes `{}`, so an empty string is the server's doing.
            seen = f"arguments: {call.arguments!r}{_raw_markup(choice)}"
            yield cut or _symptom("empty", "A call has empty arguments", promise, seen, mark=call.name)
    elif (found := leading_value(call.arguments)) is None:
        title, seen = "A call's arguments are not JSON", clip(call.arguments, 200)
        yield cut or _symptom("not-json", title, promise, seen, confidence, call.arguments[-40:])
    elif found[1].strip() and not case.promises.ignore_eos:
        # A second whole value is another call, which the parser joined to this one.
        confidence = "certain" if leading_value(found[1]) else confidence
        title = "A call's arguments hold more than one value"
        yield _symptom("merged", title, promise, clip(call.arguments, 200), confidence, found[1][:200])
    elif wrong := misfit(found[0], tool.parameters):
        title, mark = "A call's arguments break the schema", source_at(call.arguments, wrong.path)[:MARK_CHARS]
        is_held = forced and wrong.is_core and tool.strict and case.baseline.enforces("strict")
        if cut and choice.finish == "length":
            # The grammar let the model write no such value, so the parser closed it. The reply does say `length`, so
            # this only warns, and `{}` is a parser's usual stand-in for arguments that it has not read yet.
            if is_held and found[0]:
                title, promise = "A call cut by max_tokens was closed, and looks whole", "A cut call is left open."
                yield _symptom("closed", title, promise, f"{clip(call.arguments, 160)}: {wrong.message}", "hint", mark)
        elif forced and found[0] == {} and not cut and (lost := _lost_arguments(case, choice)):
            # A model may write `{}` where nothing holds it to the schema, but not at this length.
            seen = f"arguments: {call.arguments!r}, though {lost} more tokens were generated than such a call takes"
            yield _symptom("empty", "A call has empty arguments", promise, seen, mark=mark)
        elif not is_held:
            yield _symptom("unforced-schema", title, promise, wrong.message, "control", mark)
        elif "\ufffd" in call.arguments:
            yield split_constant(call.arguments, "tool_calls")
        else:
            yield cut or _symptom("schema", title, promise, wrong.message, mark=mark)
