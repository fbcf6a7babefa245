"""The requests that loadchaos sends on its own account: known-good ones and long generations."""

from random import Random

from msgspec.structs import replace

from loadchaos.data.baseline import Baseline
from loadchaos.data.op import Cue, Op
from loadchaos.traffic import text
from loadchaos.traffic.known import COUNTING_TASK, encoded, question
from loadchaos.traffic.sizes import context_of

PREFILL_TOKENS = 256
COUNTING_TOKENS = 16
PING_TOKENS = 4


def small(baseline: Baseline, prompt: str, tokens: int, *, streamed: bool = True) -> Op:
    return encoded(question(baseline, prompt, tokens, streamed=streamed))


def counting(baseline: Baseline, *, streamed: bool = True) -> Op:
    return small(baseline, COUNTING_TASK, COUNTING_TOKENS, streamed=streamed)


def ping(baseline: Baseline) -> Op:
    """The least that shows an engine at work."""
    return encoded(question(baseline, COUNTING_TASK, 0), max_tokens=PING_TOKENS)


def prefill(baseline: Baseline, salt: int) -> Op:
    prompt = text.filler(Random(salt), min(PREFILL_TOKENS, context_of(baseline) // 2))
    return encoded(question(baseline, prompt, 0), max_tokens=2)


def long_generation(
    baseline: Baseline,
    tokens: int,
    *,
    streamed: bool = True,
    prompt: str = "",
    leave: Cue | None = None,
) -> Op:
    request = question(
        baseline, f"{prompt}\nWrite a very long story, in twenty chapters.".strip(), 0, streamed=streamed
    )
    is_taken = "ignore_eos" in baseline.features and not baseline.refuses("ignore_eos")
    op = encoded(request, max_tokens=tokens, temperature=None, ignore_eos=is_taken or None)
    return replace(op, leave=leave)
