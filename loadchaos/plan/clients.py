"""How a request's client misbehaves."""

from random import Random

from msgspec.structs import replace

from loadchaos.data.op import Cue, Op
from loadchaos.data.profile import Chaos

_SHORT_ANSWER_CHUNKS = 12
_TOGETHER_EVERY_S = 1.0


def leave_early(rng: Random) -> Cue:
    """While queued or in prefill; for a request that is not streamed, at any time before its reply."""
    return Cue("sent", share=round(rng.uniform(0.05, 0.75), 2))


def leave_decoding(rng: Random, op: Op) -> Cue:
    if not op.streamed:
        return Cue("sent", share=round(rng.uniform(0.4, 0.8), 2))
    if op.body.get("tools") and rng.random() < 0.7:
        return Cue("tool", count=rng.randint(1, 4))
    free = "plain" in op.tags or "completions" in op.tags or op.body.get("ignore_eos")
    longest = min(0.8 * (op.max_tokens or 64), 200 if free else _SHORT_ANSWER_CHUNKS)
    # Log-uniform, because a model may stop long before its limit.
    return Cue("token", count=max(1, round(longest ** rng.random())))


def misbehave(op: Op, rng: Random, chaos: Chaos, manner: str) -> Op:
    """The op with the named client ingredient or, without one, a cancel by the profile's share."""
    if not manner and rng.random() < chaos.cancel:
        manner = "leave-early" if rng.random() < 0.3 else "leave-decoding"
    if not manner:
        return op
    op = replace(op, tags=(*op.tags, manner), how="rst" if rng.random() < chaos.reset else "fin")
    match manner:
        case "leave-early":
            return replace(op, leave=leave_early(rng))
        case "leave-together":
            return replace(op, leave=Cue("tick", delay=_TOGETHER_EVERY_S))
        case "leave-uploading":
            return replace(op, leave=Cue("upload"))
        case "half-close":
            return replace(op, leave=leave_decoding(rng, op), how="half-close")
        case "read-slowly":
            return replace(op, read="slowly")
        case "stop-reading":
            return replace(op, read="never", leave=Cue("headers", delay=round(rng.uniform(0.5, 1.5), 2)))
    return replace(op, leave=leave_decoding(rng, op))
