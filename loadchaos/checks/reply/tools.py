"""Tool calls."""

import re
from collections.abc import Iterator

from loadchaos.apis.promises import Tool
from loadchaos.checks.reply.case import MARK_CHARS, Case, Checks, Result, result
from loadchaos.checks.reply.structure import confidence_without_answer, split_constant
from loadchaos.checks.reply.text import markup_in
from loadchaos.checks.reply.usage import counted_tokens, least_answer_tokens, reasoning_tokens, tokens_beyond_text
from loadchaos.data.exchange import Call, Choice, clip
from loadchaos.data.finding import Confidence, Symptom
from loadchaos.data.json_values import Misfit, leading_value, misfit, source_at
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
    forced, tested, symptoms = is_call_forced(case), False, []
    for choice in case.choices:
        is_due = forced or choice.finish == "tool_calls"
        if is_due and not case.was_cut(choice):
            tested = True
            if not choice.calls:
                symptoms.append(_missing(case, choice))
        elif is_due and not choice.calls:
            case.excuse("cut-short")
        elif case.promises.tool_choice in ("named", "required") and not choice.calls:
            case.excuse("seen-at-baseline")
    return result(symptoms, tested=tested)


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
        whole_calls = choice.calls
        if case.was_cut(choice) and leading_value(choice.calls[-1].arguments) is None:
            case.excuse("cut-short")
            whole_calls = choice.calls[:-1]
        for call in whole_calls:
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
    for where, text in ("reasoning", choice.reasoning), ("content", choice.content):
        marker = markup_in(text)
        if marker:
            return f"; raw {marker} is in `{where}`"
    return ""


def _cut_by_limit(case: Case, choice: Choice, call: Call) -> Symptom | None:
    """The symptom for a broken call, if max_tokens broke it: a parser may leave nothing of it, a piece, or `{}`."""
    limit = case.promises.max_tokens
    if not limit or call is not choice.calls[-1]:
        return None
    spent, text = counted_tokens(case), call.arguments.strip()
    if "limits-answer-only" in case.baseline.habits:
        spent = least_answer_tokens(case) if reasoning_tokens(case) else None
    # Without a count for this one choice, only JSON that stops in the middle shows that the limit was reached.
    breaks_off = bool(re.match(r'\{\s*"', text)) and not text.endswith("}")
    ran_out = breaks_off
    if spent:
        ran_out = spent >= limit and (case.promises.choices == 1 or breaks_off)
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
    tools = {tool.name: tool for tool in case.promises.tools}
    named = case.promises.named_tool if forced else ""
    if call.name in tools and (not named or call.name == named):
        yield from _arguments(case, choice, call, tools[call.name])
        return
    promise, seen = f"A call to {named or ' or '.join(tools) or 'no tool'}.", f"a call to {clip(call.name, 80)!r}"
    confidence = _confidence(case) if call.name else "certain"
    yield _symptom("name", "A call names the wrong tool", promise, seen, confidence, call.name)


def _confidence(case: Case) -> Confidence:
    """A call that is not forced is the model's own text, and the model may get it wrong."""
    return "certain" if is_call_forced(case) else "control"


def _promise(call: Call) -> str:
    return f"The arguments of {call.name} are one JSON object that fits its schema."


def _arguments(case: Case, choice: Choice, call: Call, tool: Tool) -> Iterator[Symptom]:
    if not call.arguments.strip():
        if tool.parameters.get("required"):
            # A model that gives no arguments writes `{}`, so an empty string is the server's doing.
            seen = f"arguments: {call.arguments!r}{_raw_markup(choice)}"
            empty = _symptom("empty", "A call has empty arguments", _promise(call), seen, mark=call.name)
            yield _cut_by_limit(case, choice, call) or empty
        elif not case.promises.parses_arguments:
            # Clients parse the arguments, and fail on this. It only warns, since the call has lost nothing.
            title, seen = "A call without parameters has no JSON for its arguments", f"arguments: {call.arguments!r}"
            yield _symptom("no-arguments", title, "The arguments of such a call are `{}`.", seen, "hint", call.name)
        return
    found = leading_value(call.arguments)
    if found is None:
        title, seen = "A call's arguments are not JSON", clip(call.arguments, 200)
        not_json = _symptom("not-json", title, _promise(call), seen, _confidence(case), call.arguments[-40:])
        yield _cut_by_limit(case, choice, call) or not_json
        return
    value, rest = found
    if rest.strip() and case.promises.ignore_eos:
        case.excuse("request-settings")
    elif rest.strip():
        # A second whole value is another call, which the parser joined to this one.
        confidence = "certain" if leading_value(rest) else _confidence(case)
        title = "A call's arguments hold more than one value"
        yield _symptom("merged", title, _promise(call), clip(call.arguments, 200), confidence, rest[:200])
        return
    wrong = misfit(value, tool.parameters)
    if wrong:
        is_held = is_call_forced(case) and wrong.is_core and tool.strict and case.baseline.enforces("strict")
        yield from _off_schema(case, choice, call, value, wrong, is_held=is_held)


def _off_schema(
    case: Case, choice: Choice, call: Call, value: object, wrong: Misfit, *, is_held: bool
) -> Iterator[Symptom]:
    """`is_held` says that the server's grammar keeps the model from writing such a value."""
    title, mark = "A call's arguments break the schema", source_at(call.arguments, wrong.path)[:MARK_CHARS]
    promise, cut = _promise(call), _cut_by_limit(case, choice, call)
    lost = 0
    if is_call_forced(case) and value == {} and not cut:
        lost = _lost_arguments(case, choice)
    if cut and choice.finish == "length":
        # The grammar let the model write no such value, so the parser closed it. The reply does say `length`, so
        # this only warns, and `{}` is a parser's usual stand-in for arguments that it has not read yet.
        if is_held and value:
            title, promise = "A call cut by max_tokens was closed, and looks whole", "A cut call is left open."
            yield _symptom("closed", title, promise, f"{clip(call.arguments, 160)}: {wrong.message}", "hint", mark)
        else:
            case.excuse("cut-short")
    elif lost:
        # A model may write `{}` where nothing holds it to the schema, but not at this length.
        seen = f"arguments: {call.arguments!r}, though {lost} more tokens were generated than such a call takes"
        yield _symptom("empty", "A call has empty arguments", promise, seen, mark=mark)
    elif not is_held:
        yield _symptom("unforced-schema", title, promise, wrong.message, "control", mark)
    elif "\ufffd" in call.arguments:
        yield split_constant(call.arguments, "tool_calls")
    else:
        yield cut or _symptom("schema", title, promise, wrong.message, mark=mark)
