"""Whether a limit of the server's own can explain a reply that ended with `length` too soon."""

from collections.abc import Iterable

from msgspec.structs import replace

from loadchaos.apis import promises_of
from loadchaos.data.baseline import Baseline
from loadchaos.data.finding import SentOp, Symptom
from loadchaos.judge.tolerances import MARKUP_TOKENS


def beyond_any_cap(symptom: Symptom, cut: SentOp, others: Iterable[SentOp], baseline: Baseline) -> Symptom:
    """The symptom, made certain if another reply went further, both by its own length and with its prompt."""
    model = promises_of(cut.op).model
    if not baseline.of(model).context or "limits-answer-only" in baseline.of(model).habits:
        return symptom
    for other in others:
        further = other.row.tokens - cut.row.tokens
        if min(further, further + other.row.prompt_tokens - cut.row.prompt_tokens) <= MARKUP_TOKENS:
            continue
        if other.row.estimated or (other.op.api, other.row.replica) != (cut.op.api, cut.row.replica):
            continue
        promises = promises_of(other.op)
        if promises.model == model and promises.choices + promises.spare_choices == 1:
            seen = f"{symptom.seen}, though another reply ran to {other.row.tokens}"
            return replace(symptom, seen=seen, confidence="certain")
    return symptom
