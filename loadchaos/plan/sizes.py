"""How large requests may be on a server."""

from msgspec import Struct

from loadchaos.data.baseline import Baseline

ASSUMED_CONTEXT = 4096
"""For sizing requests, where the server does not state its context length."""


class Sizes(Struct, frozen=True):
    """What "long" means on this server, and the caps on every request."""

    long_prompt: int = 1500
    long_output: int = 1000
    max_tokens: int | None = None
    max_prompt_tokens: int | None = None


def context_of(baseline: Baseline) -> int:
    return baseline.context or ASSUMED_CONTEXT


def sizes_for(baseline: Baseline, seconds: float) -> Sizes:
    """A long prompt and a long output that each keep this server busy for about `seconds`."""
    room = context_of(baseline) * 3 // 4
    return Sizes(
        long_prompt=max(64, min(room, int(seconds / baseline.prefill_s))),
        long_output=max(64, min(room, int(seconds / baseline.gap_s))),
    )
