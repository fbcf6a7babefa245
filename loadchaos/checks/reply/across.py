"""A reply against an earlier one: through another API, or the stored one that it continues."""

from loadchaos import apis
from loadchaos.checks.reply.case import Case, Checks, Result
from loadchaos.checks.reply.usage import may_take_two_passes
from loadchaos.data.exchange import Choice, Exchange, clip
from loadchaos.data.finding import Symptom
from loadchaos.data.json_values import leading_value
from loadchaos.judge.deviation import text_of
from loadchaos.judge.tolerances import prompt_growth, template_tokens

checks = Checks()
"""Like those of twin.py, these run only when both replies are complete and sound."""


@checks.define(
    "A request that continues a stored reply gets that history, and no other",
    "lost-output",
    "No request with `previous_response_id` was completed with `usage`. The ingredient `chain` sends them.",
)
def _history_is_its_own(case: Case) -> Result:
    before, op, counted = case.twin, case.exchange.op, case.exchange.row.prompt_tokens
    if before is None or not (op.continues and case.promises.continues and counted and before.row.prompt_tokens):
        return None
    # Instructions and tools are not carried over, and what they take is not known.
    turns = [turn for sent in (before.op, op) for turn in apis.turns_of(sent)]
    has_tools = case.promises.tools or apis.promises_of(before.op).tools
    is_plain = all(turn.role != "system" and isinstance(turn.content, str) for turn in turns)
    if has_tools or before.row.estimated or not is_plain:
        return None
    added = prompt_growth(before.reply.first.content, before.row.tokens, " ".join(apis.texts_of(op)))
    least, most = (before.row.prompt_tokens + tokens for tokens in added)
    if least <= counted <= most:
        return []
    promise = "`previous_response_id` puts that response's input and output before the request."
    seen = (
        f"{counted} prompt tokens, where {least} to {most} were due: the response that it continues "
        f"had {before.row.prompt_tokens} and generated {before.row.tokens}"
    )
    if counted > most:
        return [Symptom("cross-talk", "chain", "A chain got a history that is not its own", promise, seen)]
    return [Symptom("lost-output", "chain", "A chain lost its history, or got a shorter one", promise, seen)]


@checks.define(
    "One conversation gets the same prompt, calls and ending through two APIs",
    "protocol",
    "No request was completed through two APIs. The ingredient `across-apis` sends such pairs.",
)
def _apis_agree(case: Case) -> Result:
    one, other = case.twin, case.exchange
    if one is None or other.op.continues or one.op.api == other.op.api:
        return None
    if not (case.promises.templated and apis.promises_of(one.op).templated):
        return None
    found = _two_prompts(case, one), _two_outcomes(case, one)
    return [symptom for symptom in found if symptom]


def _two_prompts(case: Case, twin: Exchange) -> Symptom | None:
    one, other = twin.row.prompt_tokens, case.exchange.row.prompt_tokens
    allowed = template_tokens(case.exchange.op, max(one, other))
    # Some servers leave cached tokens out of one API's count, and the second request finds the first one's.
    cached = [side.row.cached_tokens or 0 for side in (twin, case.exchange)]
    gaps = one - other, one + cached[0] - other, one - other - cached[1]
    if not one or not other or abs(gaps[0]) <= allowed:
        return None
    is_explained = any(abs(gap) <= allowed for gap in gaps) or may_take_two_passes(case)
    title, promise = "One conversation has two lengths through two APIs", f"Prompt tokens within {allowed}."
    seen = f"{one} through {twin.op.api}, {other} through {case.exchange.op.api}"
    return Symptom("protocol", "apis-prompt", title, promise, seen, "hint" if is_explained else "certain", "usage")


def _two_outcomes(case: Case, one: Exchange) -> Symptom | None:
    """Text drifts with the batch, so only replies with the same text and count are taken for one generation."""
    other = case.exchange
    first, second = one.reply.first, other.reply.first
    if one.row.estimated or one.row.tokens != other.row.tokens or text_of(first)[1] != text_of(second)[1]:
        return None
    cuts = [choice.finish == "length" for choice in (first, second)]
    if cuts[0] != cuts[1] and first.content.strip() and not (first.calls or second.calls):
        # An end token that comes just at the limit may be called either.
        if first.content.rstrip()[-1].isalnum():
            seen = f"`{first.finish}` through {one.op.api}, `{second.finish}` through {other.op.api}"
            title, promise = "One reply is cut through one API and whole through another", "The same ending."
            return Symptom("protocol", "apis-ending", title, promise, seen)
        case.excuse("allowed-by-api")
        return None
    shapes = [_shape(choice) for choice in (first, second)]
    if shapes[0] == shapes[1]:
        return None
    if any(cuts):
        case.excuse("cut-short")
        return None
    smaller, larger = sorted(shapes, key=lambda shape: len(str(shape)))
    if not _is_loss(smaller, larger):
        case.excuse("batching-noise")
        return None
    seen = f"{clip(str(shapes[0]), 200)} through {one.op.api}, {clip(str(shapes[1]), 200)} through {other.op.api}"
    title, promise = "One generation gives other calls through another API", "The same calls, for the same tokens."
    return Symptom("bad-tool-call", "apis-calls", title, promise, seen, where="tool_calls")


def _shape(choice: Choice) -> list[tuple[str, object]]:
    return [(call.name, (leading_value(call.arguments) or ({},))[0]) for call in choice.calls]


def _is_loss(fewer: list[tuple[str, object]], more: list[tuple[str, object]]) -> bool:
    """Drift may change a value. It cannot drop a call, or all of its arguments, and leave the count of tokens."""
    if len(fewer) != len(more):
        return all(call in more for call in fewer)
    return all(ours in (theirs, (theirs[0], {})) for ours, theirs in zip(fewer, more, strict=True))
