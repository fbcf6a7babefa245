"""The ingredients that make a request's client misbehave."""

from collections.abc import Callable
from random import Random

from msgspec.structs import replace

from loadchaos import apis
from loadchaos.data.exchange import Row, Stage
from loadchaos.data.op import Cue, Op
from loadchaos.data.profile import Chaos
from loadchaos.traffic.ingredients import effects
from loadchaos.traffic.ingredients.entry import Applied, Ingredient, entry

CLIENTS: dict[str, Applied[Callable[[Op, Random], Op]]] = {}
"""A request has at most one of these."""

_SHORT_ANSWER_CHUNKS = 12
_TOGETHER_EVERY_S = 1.0


def misbehave(op: Op, rng: Random, chaos: Chaos, name: str) -> Op:
    """The op with the named client ingredient or, without one, a cancel by the profile's share."""
    if not name and rng.random() < chaos.cancel:
        name = "leave-early" if rng.random() < 0.3 else "leave-decoding"
    if not name:
        return op
    op = replace(op, tags=(*op.tags, name), how="rst" if rng.random() < chaos.reset else "fin")
    return CLIENTS[name].apply(op, rng)


def _left_at(*stages: Stage) -> Callable[[Op, Row], bool]:
    return lambda op, row: row.left in stages and effects.left(op, row)


def _mid_reply(op: Op, rng: Random) -> Cue:
    promises = apis.promises_of(op)
    if not promises.streamed:
        return Cue("sent", share=round(rng.uniform(0.4, 0.8), 2))
    if promises.tools and rng.random() < 0.7:
        return Cue("tool", count=rng.randint(1, 4))
    is_free_text = "plain" in op.tags or "completions" in op.tags or promises.ignore_eos
    longest = min(0.8 * (promises.max_tokens or 64), 200 if is_free_text else _SHORT_ANSWER_CHUNKS)
    # The count is log-uniform, because a model may stop long before its limit.
    return Cue("token", count=max(1, round(longest ** rng.random())))


@entry(
    CLIENTS,
    Ingredient(
        "leave-early",
        "client",
        "The client leaves while queued or in prefill.",
        acted=_left_at("waiting", "reply"),
        weight=2,
        leaves=True,
    ),
)
def _leave_early(op: Op, rng: Random) -> Op:
    return replace(op, leave=Cue("sent", share=round(rng.uniform(0.05, 0.75), 2)))


@entry(
    CLIENTS,
    Ingredient(
        "leave-decoding",
        "client",
        "The client leaves in the middle of the reply.",
        acted=_left_at("stream", "tool", "reply"),
        weight=4,
        leaves=True,
    ),
)
def _leave_decoding(op: Op, rng: Random) -> Op:
    return replace(op, leave=_mid_reply(op, rng))


@entry(
    CLIENTS,
    Ingredient("leave-together", "client", "Many clients leave at the same instant.", acted=effects.left, leaves=True),
)
def _leave_together(op: Op, rng: Random) -> Op:
    return replace(op, leave=Cue("tick", delay=_TOGETHER_EVERY_S))


@entry(
    CLIENTS,
    Ingredient(
        "leave-uploading",
        "client",
        "The client leaves halfway through its upload.",
        acted=_left_at("upload"),
        leaves=True,
    ),
)
def _leave_uploading(op: Op, rng: Random) -> Op:
    return replace(op, leave=Cue("upload"))


@entry(
    CLIENTS,
    Ingredient("half-close", "client", "The client closes only its sending side.", acted=effects.left, leaves=True),
)
def _half_close(op: Op, rng: Random) -> Op:
    return replace(op, leave=_mid_reply(op, rng), how="half-close")


@entry(
    CLIENTS,
    Ingredient(
        "read-slowly",
        "client",
        "The client pauses between reads.",
        acted=lambda op, row: row.chunks > 1,
        most_per_round=3,
    ),
)
def _read_slowly(op: Op, rng: Random) -> Op:
    return replace(op, read="slowly")


@entry(
    CLIENTS,
    Ingredient(
        "stop-reading",
        "client",
        "The client reads nothing, and then leaves.",
        acted=lambda op, row: row.status == 200 and effects.left(op, row),
        most_per_round=3,
        leaves=True,
    ),
)
def _stop_reading(op: Op, rng: Random) -> Op:
    return replace(op, read="never", leave=Cue("headers", delay=round(rng.uniform(0.5, 1.5), 2)))
