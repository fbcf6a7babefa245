"""The ingredients that describe how a round is sent."""

from msgspec.structs import replace

from loadchaos import apis
from loadchaos.data.op import Op
from loadchaos.plan.ingredients.entry import Ingredient

STREAMED = Ingredient("streamed", "condition", "The reply is streamed.")
NOT_STREAMED = Ingredient("not-streamed", "condition", "The reply comes whole.")
SATURATE = Ingredient("saturate", "condition", "The round has as many clients as the server can prefill in it.")

CONDITIONS = {each.name: each for each in (STREAMED, NOT_STREAMED, SATURATE)}


def with_streaming_tag(op: Op) -> Op:
    """The tag is read from the finished body, because a user's extra fields may switch streaming."""
    others = [tag for tag in op.tags if tag not in (STREAMED.name, NOT_STREAMED.name)]
    return replace(op, tags=(*others, (STREAMED if apis.promises_of(op).streamed else NOT_STREAMED).name))
