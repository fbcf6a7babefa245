"""Tool calls."""

from collections.abc import Iterator

from loadchaos.check.reply.structure import leading_value, misfit, split_constant, was_cut
from loadchaos.check.reply.text import markup_in
from loadchaos.data.baseline import Baseline
from loadchaos.data.exchange import Call, Choice, Exchange, clip
from loadchaos.data.finding import Confidence, Symptom
from loadchaos.data.units import Json


def offered(body: Json) -> dict[str, Json]:
    tools = body.get("tools")
    functions = [tool.get("function") for tool in tools if isinstance(tool, dict)] if isinstance(tools, list) else []
    return {str(function.get("name")): function for function in functions if isinstance(function, dict)}


def named_choice(body: Json) -> str | None:
    choice = body.get("tool_choice")
    function = choice.get("function") if isinstance(choice, dict) else None
    return str(function.get("name")) if isinstance(function, dict) else None


def is_forced(body: Json, baseline: Baseline) -> bool:
    if named_choice(body):
        return baseline.enforces("tool_named")
    return body.get("tool_choice") == "required" and baseline.enforces("tool_required")


def _symptom(
    cause: str, title: str, promise: str, seen: str, confidence: Confidence = "certain", mark: str = ""
) -> Symptom:
    return Symptom("bad-tool-call", cause, title, promise, seen, confidence, "tool_calls", mark)


def check(exchange: Exchange, choice: Choice, baseline: Baseline) -> Iterator[Symptom]:
    body = exchange.op.body
    if not choice.calls and not body.get("tools"):
        return
    forced, cut = is_forced(body, baseline), was_cut(exchange.op, choice)
    if not choice.calls and not cut:
        seen = f"finish_reason `{choice.finish}` and no call; the text is {clip(choice.content, 120)!r}{_leak(choice)}"
        if choice.finish == "tool_calls":
            yield _symptom("missing", "A tool call is missing", "`tool_calls` comes with a call.", seen)
        elif forced:
            promise = "This tool_choice forces a call, as it did at the start."
            confidence: Confidence = (
                "control" if choice.reasoning and not choice.content and not _leak(choice) else "certain"
            )
            yield _symptom("missing", "A tool call is missing", promise, seen, confidence)
    ids = [call.id for call in choice.calls if call.id]
    if len(set(ids)) < len(ids):
        yield _symptom("same-id", "Two calls share an id", "Each call has its own id.", clip(str(ids), 160))
    for call in choice.calls:
        if not (cut and call is choice.calls[-1] and leading_value(call.arguments) is None):
            yield from _call(exchange, choice, call, baseline)


def _leak(choice: Choice) -> str:
    places = (("reasoning", choice.reasoning), ("content", choice.content))
    return next((f"; raw {found} is in `{where}`" for where, text in places if (found := markup_in(text))), "")


def _ran_out(exchange: Exchange, call: Call) -> bool:
    """Whether max_tokens is what broke the call. Without usage, only JSON that stops in the middle shows it."""
    spent, limit = exchange.reply.usage and exchange.reply.usage.completion_tokens, exchange.op.max_tokens
    if not limit or exchange.op.choices > 1:
        return False
    text = call.arguments.strip()
    return spent >= limit if spent else text.startswith('{"') and not text.endswith("}")


def _cut(choice: Choice, call: Call) -> Symptom:
    seen = f"finish_reason `{choice.finish}` with arguments {clip(call.arguments, 160)!r}"
    promise = "A call that is cut short ends with `length`."
    return _symptom("cut", "A cut call is reported as complete", promise, seen, mark=call.arguments[-40:])


def _call(exchange: Exchange, choice: Choice, call: Call, baseline: Baseline) -> Iterator[Symptom]:
    body, forced = exchange.op.body, is_forced(exchange.op.body, baseline)
    tools, named = offered(body), named_choice(body) if forced else None
    # Unforced, a call is the model's own text, and the model may get it wrong.
    confidence: Confidence = "certain" if forced else "control"
    if call.name not in tools or (named and call.name != named):
        promise, seen = f"A call to {named or ' or '.join(tools) or 'no tool'}.", f"a call to {clip(call.name, 80)!r}"
        yield _symptom(
            "name", "A call names the wrong tool", promise, seen, confidence if call.name else "certain", call.name
        )
        return
    schema = tools[call.name].get("parameters")
    schema = schema if isinstance(schema, dict) else {}
    promise = f"The arguments of {call.name} are one JSON object that fits its schema."
    # Whatever a parser makes of a call that max_tokens cut, nothing, a piece or `{}`, it is one fault.
    cut = _cut(choice, call) if call is choice.calls[-1] and _ran_out(exchange, call) else None
    if not call.arguments.strip():
        if schema.get("required"):
            # A model that gives no arguments writes `{}`, so an empty string is the server's doing.
            seen = f"arguments: {call.arguments!r}{_leak(choice)}"
            yield cut or _symptom("empty", "A call has empty arguments", promise, seen)
    elif (found := leading_value(call.arguments)) is None:
        title, seen = "A call's arguments are not JSON", clip(call.arguments, 200)
        yield cut or _symptom("not-json", title, promise, seen, confidence, call.arguments[-40:])
    elif found[1].strip() and not body.get("ignore_eos"):
        confidence = "certain" if leading_value(found[1]) else confidence
        title = "A call's arguments hold more than one value"
        yield _symptom("merged", title, promise, clip(call.arguments, 200), confidence, found[1][:200])
    elif wrong := misfit(found[0], schema):
        if cut and choice.finish == "length":
            return  # A parser may close what was cut, so long as the reply says that it was.
        held = forced and wrong.is_core and bool(tools[call.name].get("strict")) and baseline.enforces("strict")
        if held and "\ufffd" in call.arguments:
            yield split_constant(call.arguments, "tool_calls")
        title = "A call's arguments break the schema"
        if not held:
            yield _symptom("unforced-schema", title, promise, wrong.message, "control")
        else:
            yield cut or _symptom("schema", title, promise, wrong.message)
