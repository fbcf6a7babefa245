"""The API's rules for the end of a complete reply."""

from loadchaos.checks.reply.case import NO_REPLY, Case, Checks, Result
from loadchaos.data.codes import Code
from loadchaos.data.exchange import EARLY_FINISHES, clip
from loadchaos.data.finding import Symptom

checks = Checks()

_GOOD_FINISHES = {
    "stop", "length", "tool_calls", "function_call", "content_filter", "repetition", "stop_sequence", "eos_token",
    "eos", "end_turn", "model_length",
}  # fmt: skip
"""OpenAI's finish reasons, and those that other servers give to a reply that ended normally."""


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
