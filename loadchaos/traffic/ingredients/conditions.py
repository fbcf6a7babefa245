"""The ingredients that describe how a round is sent."""

from msgspec.structs import replace

from loadchaos import apis
from loadchaos.data.baseline import Baseline
from loadchaos.data.op import Op
from loadchaos.data.profile import Profile
from loadchaos.traffic.ingredients.entry import Ingredient

STREAMED = Ingredient("streamed", "condition", "The reply is streamed.")
NOT_STREAMED = Ingredient("not-streamed", "condition", "The reply comes whole.")


def _too_few_clients(profile: Profile, baseline: Baseline, round_s: float) -> str:
    slots, most = baseline.slots, profile.hunt.max_concurrency
    return f"the server has {slots} slots; raise hunt.max_concurrency from {most} to fill them" if slots > most else ""


SATURATE = Ingredient(
    "saturate",
    "condition",
    "The round has more clients than the server has slots or, if it does not state them, more in each such round.",
    hunt_obstacle=_too_few_clients,
)

CONDITIONS = {each.name: each for each in (STREAMED, NOT_STREAMED, SATURATE)}


def with_streaming_tag(op: Op) -> Op:
    """The tag is read from the finished body, because a user's extra fields may switch streaming."""
    others = [tag for tag in op.tags if tag not in (STREAMED.name, NOT_STREAMED.name)]
    return replace(op, tags=(*others, (STREAMED if apis.promises_of(op).streamed else NOT_STREAMED).name))
