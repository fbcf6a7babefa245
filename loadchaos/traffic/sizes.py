"""How large requests may be on a server."""

from collections.abc import Sequence

from msgspec import Struct

from loadchaos.data.baseline import Baseline
from loadchaos.data.profile import Sweep

ASSUMED_CONTEXT = 4096
"""For sizing requests, where the server does not state its context length."""
LONGEST_PROMPT = 1_000_000
_LONG_PREFILL_S = 2.0
"""Outside a hunt any share of the requests may be long, so each must be prefilled soon."""
_SWEEP_PREFILL_S = 60.0
"""The longest prompt of a thinned sweep takes about this long."""


class Sizes(Struct, frozen=True):
    """What "long" means on this server, and the caps on every request."""

    long_prompt: int = 1500
    long_output: int = 1000
    max_tokens: int | None = None
    max_prompt_tokens: int | None = None


def context_of(baseline: Baseline) -> int:
    return baseline.context or ASSUMED_CONTEXT


def room_of(baseline: Baseline) -> int:
    """The most tokens that one request can hold. The whole KV cache may be smaller than the context."""
    return min(context_of(baseline), baseline.kv_tokens or context_of(baseline))


def sizes_for(baseline: Baseline, seconds: float) -> Sizes:
    """A long prompt and a long output that each keep this server busy for about `seconds`."""
    room = room_of(baseline) * 3 // 4
    return Sizes(
        long_prompt=max(64, min(room, LONGEST_PROMPT, int(seconds / baseline.prefill_s))),
        long_output=max(64, min(room, int(seconds / baseline.gap_s))),
    )


def steady_sizes(baseline: Baseline) -> Sizes:
    """The sizes outside a hunt. They grow by doubling, so that a seed mostly plans the same from run to run."""
    by_speed = 1 << int(_LONG_PREFILL_S / baseline.prefill_s).bit_length() >> 1
    return Sizes(long_prompt=min(max(Sizes().long_prompt, by_speed), room_of(baseline) // 2, LONGEST_PROMPT))


def sweep_levels(sweep: Sweep, requests: int | None, baseline: Baseline) -> Sequence[int]:
    """A sweep of prompts that has more steps than the load has requests is thinned out, to be gone through twice."""
    levels = range(sweep.start, sweep.stop + 1, sweep.step)
    if sweep.over != "prompt_tokens" or not requests or len(levels) <= requests or requests < 4:
        return levels
    reach = round(_SWEEP_PREFILL_S / baseline.prefill_s) if baseline.context else 0
    count = requests // 2
    spare = min(len(levels), max(count, reach // sweep.step + 1)) - count
    # The steps widen toward the top, so that short prompts are still tried closely.
    return [levels[at + round(spare * (at / (count - 1)) ** 3)] for at in range(count)]
