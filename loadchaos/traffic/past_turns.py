"""The assistant's past turns, real or made up, in the form that the server gave or would give them."""

import re

from msgspec.structs import replace

from loadchaos import apis
from loadchaos.apis.request import Request, Turn, result_for, user
from loadchaos.data.baseline import Baseline
from loadchaos.data.exchange import Call, Choice
from loadchaos.data.op import Api, Op

MADE_UP_REASONING = "The request is clear, so I will do just what it asks."
"""For a turn that has none of its own. A server that insists on reasoning may refuse an empty text."""
_NOTHING_SAID = "One moment."


def said(baseline: Baseline, text: str, calls: tuple[Call, ...] = (), reasoning: str = "") -> Turn:
    field = baseline.dialect.reasoning_field
    if not field:
        return Turn("assistant", text, calls)
    return Turn("assistant", text, calls, reasoning=reasoning.strip() or MADE_UP_REASONING, reasoning_field=field)


def replied(baseline: Baseline, choice: Choice, calls: tuple[Call, ...] = ()) -> Turn:
    """A reply as a past turn. Reasoning that came inside the content goes back there, unless a field is due."""
    text = choice.content
    if not calls and not text.strip():
        text = _NOTHING_SAID
    elif choice.reached_answer and not baseline.dialect.reasoning_field:
        text = choice.content_as_sent
    if baseline.dialect.sealed and choice.sealed:
        return Turn("assistant", text, calls, reasoning=choice.reasoning, sealed=tuple(choice.sealed))
    return said(baseline, text, calls, choice.reasoning)


def may_make_up_calls(baseline: Baseline) -> bool:
    """A made-up call has no reasoning that the server could verify."""
    return baseline.dialect.sealed != "required"


def made_up_call(baseline: Baseline, name: str, arguments: str, number: int = 1) -> Call:
    """The conversation's `number`th call. Some models copy the form of past ids, which their parser then needs."""
    if not baseline.call_id_form:
        return Call(f"call{number:05}", name, arguments)  # Mistral's template takes only nine letters and digits.
    call_id = baseline.call_id_form.replace("{number}", str(number - 1)).replace("{name}", name)
    return Call(call_id, name, arguments)


def answered_call(baseline: Baseline, name: str, arguments: str) -> list[Turn]:
    call = made_up_call(baseline, name, arguments)
    return [said(baseline, "", (call,)), result_for(call)]


def id_form(call: Call) -> str:
    """The form of an id that holds its tool's name and a number; empty for any other."""
    if not call.name:
        return ""
    found = re.fullmatch(rf"(\D*){re.escape(call.name)}(\D*)\d+(\D*)", call.id)
    return f"{found[1]}{{name}}{found[2]}{{number}}{found[3]}" if found else ""


def next_turn(op: Op, choice: Choice, baseline: Baseline) -> Op:
    """The op with the reply appended to its conversation, and a result for each call in it that was whole."""
    calls = tuple(apis.whole_calls(choice))
    answers = [result_for(call) for call in calls] or [user("Go on.")]
    return apis.changed(op, Request(turns=[*apis.turns_of(op), replied(baseline, choice, calls), *answers]))


def is_alike_on(baseline: Baseline, one: Api, other: Api) -> bool:
    """Whether a history has its reasoning through both APIs or through neither, and so makes one prompt."""
    return bool(baseline.dialect_on(one).reasoning_field) == bool(baseline.dialect_on(other).reasoning_field)


def moved(request: Request, baseline: Baseline, api: Api) -> Request:
    """The request with the reasoning of its turns where another API takes it."""
    field = baseline.dialect_on(api).reasoning_field
    turns = [replace(turn, reasoning_field=field) if turn.reasoning_field else turn for turn in request.turns or ()]
    return replace(request, turns=turns)
