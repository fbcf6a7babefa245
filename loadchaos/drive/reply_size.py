"""How much a reply may rightly hold. A decoder gives up on one that goes far beyond it."""

from loadchaos import apis
from loadchaos.apis.decoder import UNLIMITED_REASONING
from loadchaos.apis.promises import Promises
from loadchaos.data.baseline import Baseline
from loadchaos.data.op import UNBOUNDED_TOKENS, Op


def most_tokens(op: Op, promises: Promises, baseline: Baseline) -> int:
    """Over all of its choices."""
    of_choice = promises.max_tokens or UNBOUNDED_TOKENS
    if "limits-answer-only" in baseline.of(promises.model).habits:
        of_choice += UNLIMITED_REASONING
    if baseline.context:
        of_choice = min(of_choice, baseline.context)
    tokens = promises.choices * of_choice + baseline.reasoning_tokens
    if op.scores_from:
        tokens += baseline.context or UNBOUNDED_TOKENS  # Each token of its prompt comes back with its scores.
    if promises.echo:
        tokens += promises.choices // promises.prompts * apis.prompt_tokens(op)
    return tokens
