"""Whether generation ends at a stop string or a stop token."""

from loadchaos.checks.reply.case import Case, Checks, Result, around, result
from loadchaos.data.exchange import EARLY_FINISHES, Choice
from loadchaos.data.finding import Symptom
from loadchaos.judge.tolerances import STOP_OVERHANG

checks = Checks()

_STOP_TOKEN_RUN = 3
"""A server may deliver the stop token itself, and a model may have written the same text just before it."""


@checks.define(
    "Generation ends at a stop string",
    "runaway",
    "No answer reached a `stop` string on a server that enforces them; one that fires in the reasoning does not count. "
    "`mixed` and `hunt` send such requests.",
    needs="part",
)
def _stop_strings(case: Case) -> Result:
    promises = case.promises
    if not promises.stops or promises.min_tokens or promises.echo or not case.baseline.enforces("stop"):
        return None
    title = "Generation went past a stop string"
    symptoms = [
        Symptom(
            "runaway", "stop", title, f"The reply ends at {stop!r}.", around(text, stop), "certain", "content", stop
        )
        for text in (choice.content for choice in case.choices)
        for stop in promises.stops
        if len(text.partition(stop)[2]) > STOP_OVERHANG
    ]
    # vLLM and SGLang match stop strings in the reasoning too, and a reply that ends there says nothing of the answer.
    is_tested = any(_stopped(choice) and not case.ended_in_reasoning(choice) for choice in case.choices)
    return result(symptoms, tested=is_tested)


@checks.define(
    "Generation ends at a stop token",
    "runaway",
    "This needs a server that enforces `stop_token_ids` and `logit_bias`. The `stop-with-format` profile sends both.",
    needs="part",
)
def _stop_tokens(case: Case) -> Result:
    promises, baseline = case.promises, case.baseline
    # Only the forced tokens' texts are known, so no other stop token can be recognised in a reply.
    if not promises.logit_bias or len(promises.stop_token_ids) != 1:
        return None
    token = baseline.forced_words.get(promises.stop_token_ids[0])
    if not token or promises.min_tokens or promises.ignore_eos or not baseline.enforces("stop_token_ids"):
        return None
    run = token * _STOP_TOKEN_RUN
    title = "Generation went past a stop token"
    promise = f"The reply ends at token {promises.stop_token_ids[0]} ({token!r})."
    symptoms = [
        Symptom("runaway", "stop-token", title, promise, around(text, token), mark=run)
        for text in (choice.reasoning + choice.content for choice in case.choices)
        if run in text
    ]
    return result(symptoms, tested=any(map(_stopped, case.choices)))


def _stopped(choice: Choice) -> bool:
    """A reply that met its limit first, or whose client left, says nothing about its stops."""
    return choice.finish not in (None, "length", *EARLY_FINISHES)
