"""In which field does the server take the reasoning of past turns?

Some servers refuse a past call without its reasoning, some refuse any field that they do not know, and some take a
field and drop it. So one history is sent bare and then with each field, and the prompt's tokens tell which arrives.
A server that takes none of them may still take back the reasoning that it signed or encrypted itself.
"""

from msgspec.structs import replace

from loadchaos import apis
from loadchaos.apis.request import user
from loadchaos.apis.think_block import INLINE_HABITS
from loadchaos.baseline.dialect import change_dialect
from loadchaos.baseline.learner import Learner
from loadchaos.baseline.reasoning import PUZZLE
from loadchaos.data.baseline import Dialect
from loadchaos.data.exchange import Exchange, answered
from loadchaos.data.op import Api, Op
from loadchaos.traffic import past_turns
from loadchaos.traffic.features import CLOCK, first_call_trial
from loadchaos.traffic.fit import wanted_features
from loadchaos.traffic.known import encoded, question
from loadchaos.traffic.probes import PING_TOKENS, small

_NOT_IN_A_FIELD = {*INLINE_HABITS, "thinks-unseen"}
"""With these habits there is no reasoning to put in a field, so one is sent only where the server insists."""
_ANSWER_TOKENS = 16
_TRIES = 3
"""A 5xx may be chance, and must not decide how every later history is written."""


async def learn_reasoning_field(learner: Learner) -> None:
    baseline = learner.baseline
    thinks = baseline.enforces("reasoning")
    has_tools = "tools" in wanted_features(learner.target.profile)
    field = await _best_field(learner, has_call=True) if has_tools else None
    is_call_refused = has_tools and field is None
    if field is None and thinks:
        field = await _best_field(learner, has_call=False)
    # Another API would otherwise inherit a field that only the baseline's own has.
    if (field or "") != baseline.dialect.reasoning_field:
        change_dialect(learner, reasoning_field=field or "")
    sealed = ""
    if thinks and (is_call_refused or not field) and await _takes_sealed(learner, has_tools=has_tools):
        sealed = "required" if is_call_refused else "taken"
    if sealed != learner.baseline.dialect.sealed:
        change_dialect(learner, sealed=sealed)


async def _takes_sealed(learner: Learner, *, has_tools: bool) -> bool:
    """Whether a reply has sealed reasoning, and the turn that sends it back is served."""
    api = learner.baseline.api
    if not apis.APIS[api].seals_reasoning:
        return False
    opening = first_call_trial(learner.baseline) if has_tools else small(learner.baseline, PUZZLE, _ANSWER_TOKENS)
    first = await _served(learner, opening)
    if first is None or not first.reply.first.sealed:
        return False
    baseline = replace(learner.baseline, dialects={api: Dialect(sealed="taken")})
    second = past_turns.next_turn(first.op, first.reply.first, baseline)
    return await _served(learner, apis.with_limit(second, _least_limit(api))) is not None


def _least_limit(api: Api) -> int:
    return max(PING_TOKENS, apis.APIS[api].least_limit)


async def _best_field(learner: Learner, *, has_call: bool) -> str | None:
    """Empty if histories are best sent bare, and None if this history is served in no form."""
    baseline = learner.baseline
    bare = await _served(learner, _history(learner, "", has_call=has_call))
    has_parsed_reasoning = baseline.enforces("reasoning") and baseline.habits.isdisjoint(_NOT_IN_A_FIELD)
    if bare and not has_parsed_reasoning:
        return ""
    taken = []
    for field in apis.APIS[baseline.api].reasoning_fields:
        carried = await _served(learner, _history(learner, field, has_call=has_call))
        if carried and (not bare or carried.row.prompt_tokens > bare.row.prompt_tokens):
            return field
        if carried:
            taken.append(field)
    if taken:
        return taken[0]
    return "" if bare else None


def _history(learner: Learner, field: str, *, has_call: bool) -> Op:
    """It ends with a call's result, since many templates drop the reasoning that comes before a user's turn."""
    api = learner.baseline.api
    baseline = replace(learner.baseline, dialects={api: Dialect(reasoning_field=field)})
    turns = [user("Say hello."), past_turns.said(baseline, "Hello."), user("What time is it?")]
    if has_call:
        turns += past_turns.answered_call(baseline, CLOCK.name, "{}")
    request = question(baseline, "", 0, streamed=False)
    return encoded(request, api, turns=turns, tools=[CLOCK] if has_call else None, max_tokens=_least_limit(api))


async def _served(learner: Learner, op: Op) -> Exchange | None:
    """A failure is no symptom here. If the history fails in every form, the trial of `tools` reports that."""
    for _ in range(_TRIES):
        exchange = await learner.ask(op)
        if answered(exchange):
            return exchange
        error = exchange.reply.error
        if error and (400 <= error.code < 500 or exchange.row.outcome == "shed"):
            return None
        await learner.target.confirm_alive()
    return None
