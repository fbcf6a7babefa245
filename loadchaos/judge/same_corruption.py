"""Are two corruptions one fault? The cause says how a fault showed, and most faults show in the logprobs."""

from typing import Literal

from loadchaos.data.finding import Finding
from loadchaos.judge.relations import COMPUTED_WRONGLY

_ALIKE_CAUSES = {sign.cause for sign in COMPUTED_WRONGLY}


def corruption_likeness(one: Finding, other: Finding) -> Literal["different", "unknown"] | None:
    """None where their causes tell.

    What a fault needs is not part of its cause, since a short run may not learn it. Only a contradiction counts.
    """
    if any(other.needs.get(condition, is_needed) != is_needed for condition, is_needed in one.needs.items()):
        return "different"
    if one.cause != other.cause and {one.cause, other.cause} <= _ALIKE_CAUSES:
        return "unknown"
    return None
