"""Salts under which a prefix cache can hold nothing yet."""

from hashlib import blake2b

from loadchaos import apis
from loadchaos.apis.request import Request
from loadchaos.data.baseline import Baseline
from loadchaos.data.exchange import Exchange
from loadchaos.data.op import Op
from loadchaos.traffic.sizes import room_of

FEATURE = "cache_salt"
"""The name of the feature, and of the field."""
_BLOCKS, _LEAST_BLOCK_TOKENS = 3, 32
_TEMPLATE_TOKENS = 64
"""What a template is taken to put before a prompt, where the baseline did not count it."""


def prompt_tokens(baseline: Baseline) -> int:
    """A prompt of this length fills several blocks of the cache."""
    return min(_BLOCKS * max(baseline.hit_tokens, _LEAST_BLOCK_TOKENS), room_of(baseline) // 2)


def salted(op: Op, salt: object) -> Op:
    return apis.changed(op, Request(extra={FEATURE: salt}))


def salt_after(earlier: Exchange) -> str:
    """It is made of when a request was sent and of its reply's id, so no earlier round or run can have used it."""
    return blake2b(f"{earlier.row.sent!r} {earlier.reply.id}".encode(), digest_size=12).hexdigest()


def is_hit(exchange: Exchange, baseline: Baseline) -> bool:
    """Whether more came from the cache than the template's own opening, which all salts may share."""
    usage = exchange.reply.usage
    cached = (usage.cached_tokens or 0) if usage else 0
    return cached > shared_tokens(baseline)


def shared_tokens(baseline: Baseline) -> int:
    return baseline.prompt_tokens.get("chat", _TEMPLATE_TOKENS)
