"""The API's rules for the end of a complete reply."""

from loadchaos.apis import DEFAULT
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
    symptoms = _wrong_indexes(case)
    for choice in case.choices:
        if choice.finish not in _GOOD_FINISHES:
            symptoms.append(_unusual_finish(choice.finish))
    if case.promises.streamed and not case.exchange.reply.done:
        symptoms += _missing_done(case)
    return symptoms


def _wrong_indexes(case: Case) -> list[Symptom]:
    came, wanted = list(case.exchange.reply.choices), list(range(case.promises.choices))
    if came == wanted:
        return []
    if came == list(range(case.promises.prompts)) and not case.baseline.enforces("n"):
        case.excuse("seen-at-baseline")  # A server that ignores `n` answers with one choice for each prompt.
        return []
    return [Symptom("protocol", "index", "Choice indexes are wrong", f"Choices {wanted[:10]}.", f"choices {came[:10]}")]


def _unusual_finish(finish: str | None) -> Symptom:
    if finish in EARLY_FINISHES:
        title = f"The server ended a reply early, and said so: {finish}"
        code: Code = "bad-json" if finish == "schema_enforcement_failed" else "stream-cut"
        return Symptom(code, finish, title, "The model or the limit ends a reply.", f"`{finish}`", "hint")
    promise, seen = "`stop`, `length` or `tool_calls`.", clip(repr(finish), 80)
    return Symptom("protocol", "finish", "A finish reason is unknown", promise, seen)


def _missing_done(case: Case) -> list[Symptom]:
    if "sends-done" not in case.baseline.habits:
        if case.exchange.op.api == DEFAULT:  # Messages and Responses have no [DONE] to miss.
            case.excuse("seen-at-baseline")
        return []
    promise = "A stream ends with [DONE], as this server's did at the start."
    seen = case.exchange.trouble or "no [DONE]"
    return [Symptom("protocol", "no-done", "A stream ended without [DONE]", promise, seen)]
