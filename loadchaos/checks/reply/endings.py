"""The API's rules for the end of a complete reply."""

from msgspec.structs import replace

from loadchaos.apis import promises_of
from loadchaos.checks.reply.case import NO_REPLY, Case, Checks, Result
from loadchaos.data.baseline import Baseline
from loadchaos.data.codes import Code
from loadchaos.data.exchange import EARLY_FINISHES, Exchange, Flaw, clip
from loadchaos.data.finding import Symptom
from loadchaos.judge.causes import HIDDEN_CUT

checks = Checks()

_GOOD_FINISHES = {
    "stop", "length", "tool_calls", "function_call", "content_filter", "repetition", "stop_sequence", "eos_token",
    "eos", "end_turn", "model_length",
}  # fmt: skip
"""OpenAI's finish reasons, and those that other servers give to a reply that ended normally."""
CUTS = "cuts"
"""The feature of marking a cut, which is probed on every API but the default one."""


def is_at_limit(exchange: Exchange) -> bool:
    """Whether the reply took all of its tokens, and yet says that it ended by itself."""
    row, limit = exchange.row, promises_of(exchange.op).max_tokens
    return exchange.reply.first.finish in ("stop", "tool_calls") and not row.estimated and row.tokens == limit


def with_cut_marked(exchange: Exchange, baseline: Baseline) -> Exchange:
    """The exchange with `length` and a flaw, if its cut is hidden. The other checks then excuse what the cut did.

    A model may end just at its limit. So this takes a server that was seen to hide cuts, or a reply that cannot end.
    """
    if CUTS not in baseline.features or not is_at_limit(exchange):
        return exchange
    promises, reply = promises_of(exchange.op), exchange.reply
    is_bounded = promises.stops or promises.stop_token_ids or promises.shaped
    if not (baseline.refuses(CUTS) or (promises.ignore_eos and baseline.enforces("ignore_eos") and not is_bounded)):
        return exchange
    flaw = Flaw(HIDDEN_CUT, f"it took all {promises.max_tokens} tokens of its limit, and says that it is complete")
    choices = {index: replace(choice, finish="length") for index, choice in reply.choices.items()}
    return replace(exchange, reply=replace(reply, choices=choices, flaws=[*reply.flaws, flaw]))


@checks.define("Every choice comes, and ends as the API says", "protocol", NO_REPLY)
def _ends_properly(case: Case) -> Result:
    reply, promises, symptoms = case.exchange.reply, case.promises, []
    came, wanted = list(reply.choices), list(range(promises.choices))
    # A server that ignores `n` rightly answers with one choice for each prompt.
    if came != wanted and (came != list(range(promises.prompts)) or case.baseline.enforces("n")):
        promise, seen = f"Choices {wanted[:10]}.", f"choices {came[:10]}"
        symptoms.append(Symptom("protocol", "index", "Choice indexes are wrong", promise, seen))
    for choice in case.choices:
        if choice.finish in EARLY_FINISHES:
            title, seen = f"The server ended a reply early, and said so: {choice.finish}", f"`{choice.finish}`"
            code: Code = "bad-json" if choice.finish == "schema_enforcement_failed" else "stream-cut"
            symptoms.append(Symptom(code, choice.finish, title, "The model or the limit ends a reply.", seen, "hint"))
        elif choice.finish not in _GOOD_FINISHES:
            promise, seen = "`stop`, `length` or `tool_calls`.", clip(repr(choice.finish), 80)
            symptoms.append(Symptom("protocol", "finish", "A finish reason is unknown", promise, seen))
    if promises.streamed and not reply.done and "sends-done" in case.baseline.habits:
        promise = "A stream ends with [DONE], as this server's did at the start."
        seen = case.exchange.trouble or "no [DONE]"
        symptoms.append(Symptom("protocol", "no-done", "A stream ended without [DONE]", promise, seen))
    return symptoms
