"""Replies that their token limit cut, on a server that reports them as complete."""

from msgspec.structs import replace

from loadchaos.apis import promises_of
from loadchaos.data.baseline import Baseline
from loadchaos.data.exchange import Exchange, Flaw
from loadchaos.judge.causes import HIDDEN_CUT

CUTS = "cuts"
"""The feature of marking a cut, which is probed on every API but the default one."""


def is_at_limit(exchange: Exchange) -> bool:
    """Whether the reply took all of its tokens, and yet says that it ended by itself."""
    row, limit = exchange.row, promises_of(exchange.op).max_tokens
    return exchange.reply.first.finish in ("stop", "tool_calls") and not row.estimated and row.tokens == limit


def with_cut_marked(exchange: Exchange, baseline: Baseline) -> Exchange:
    """The exchange with `length` and a flaw, if its cut is hidden. The other checks then excuse what the cut did.

    A model may end just at its limit. So this takes a server that was seen to hide cuts, or a reply that cannot end.
    """
    if CUTS not in baseline.features or not is_at_limit(exchange):
        return exchange
    promises, reply = promises_of(exchange.op), exchange.reply
    is_bounded = promises.stops or promises.stop_token_ids or promises.shaped
    if not (baseline.refuses(CUTS) or (promises.ignore_eos and baseline.enforces("ignore_eos") and not is_bounded)):
        return exchange
    flaw = Flaw(HIDDEN_CUT, f"it took all {promises.max_tokens} tokens of its limit, and says that it is complete")
    choices = {index: replace(choice, finish="length") for index, choice in reply.choices.items()}
    return replace(exchange, reply=replace(reply, choices=choices, flaws=[*reply.flaws, flaw]))
