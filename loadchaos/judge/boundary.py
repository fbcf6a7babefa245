"""Where along a sweep a fault starts."""

from collections.abc import Sequence

from msgspec import Struct

_UNITS = {"prompt_tokens": "prompt tokens", "max_tokens": "max_tokens"}


class Step(Struct, frozen=True):
    level: int
    symptoms: frozenset[tuple[str, str]]
    """The code and cause of each; empty when the reply was clean."""


def describe(over: str, steps: Sequence[Step], code: str, cause: str, *, spreads: bool) -> str:
    """`steps` are in the order sent. A fault that `spreads` taints every later pass, so only its first counts."""
    first = next((at for at, step in enumerate(steps) if (code, cause) in step.symptoms), None)
    if first is None:
        return ""
    if spreads:
        wraps = (at for at in range(first + 1, len(steps)) if steps[at].level < steps[first].level)
        steps = steps[: next(wraps, len(steps))]
    bad = {step.level for step in steps if (code, cause) in step.symptoms}
    clean = {step.level for step in steps if not step.symptoms} - bad
    lowest, highest, unit = min(bad), max(bad), _UNITS[over]
    below = [level for level in clean if level < lowest]
    above = [level for level in clean if level > highest]
    text = f"{code} from {lowest:,} {unit}"
    if below:
        text = f"clean up to {max(below):,} {unit}, {code} from {lowest:,}"
    if above:
        text += f" to {highest:,}, clean again from {min(above):,}"
    if any(lowest < level < highest for level in clean):
        text += ", with clean steps in between"
    return text
