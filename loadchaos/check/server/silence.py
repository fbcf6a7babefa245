"""How long a request may be silent, given the baseline and its neighbours."""

import heapq
from collections.abc import Iterable

from msgspec import Struct

from loadchaos.data.baseline import Baseline
from loadchaos.data.finding import SentOp, Symptom
from loadchaos.data.op import UNBOUNDED_TOKENS
from loadchaos.data.profile import Patience

FREEZE_S = 2.0
_BYTES_PER_TOKEN = 4
_SAFETY = 3
_TRICKLE = 25
"""A stream this many times slower than its neighbours is not making progress."""


class Headway(Struct, array_like=True, gc=False):
    """The last output of an open request."""

    key: str
    first: float
    last: float
    chunks: int


def prefill_s(body_sizes: Iterable[int], baseline: Baseline) -> float:
    """How long the largest of these prompts could keep an engine from decoding anything."""
    sizes = heapq.nlargest(4, body_sizes)
    return _SAFETY * baseline.prefill_s * sum(sizes) / _BYTES_PER_TOKEN


class Allowance(Struct, frozen=True):
    """The profile's patience, filled in from what was measured."""

    patience: Patience
    baseline: Baseline
    backlog_s: float = 0.0
    """Prefill that may be going on now."""
    gap_s: float = 0.0
    """The neighbours' usual gap between chunks."""
    token_cost_s: float = 0.0
    """The most that a token has lately taken, queueing included."""
    idle_s: float = 0.0
    """How long the server's own token counter has stood still."""

    @property
    def first_token_s(self) -> float:
        return self.patience.first_token or max(15, 30 * self.baseline.ttft_s) + self.backlog_s

    @property
    def token_gap_s(self) -> float:
        return self.patience.token_gap or max(10, 50 * self.pace_s) + self.backlog_s

    @property
    def release_s(self) -> float:
        """For a server to drop a request whose client left. Some look for disconnects only every 4 s."""
        return self.patience.drain or 6 + 5 * self.baseline.ttft_s + self.backlog_s

    @property
    def pace_s(self) -> float:
        return max(self.gap_s, self.baseline.gap_s)

    def silence_s(self, visit: SentOp, headway: Headway | None) -> float:
        """How long this request may go without output."""
        allowed = self.token_gap_s if headway else self.first_token_s
        if self.may_be_held_back(visit) and self.idle_s < allowed:
            tokens = visit.op.max_tokens or self.baseline.context or UNBOUNDED_TOKENS
            allowed += _SAFETY * max(self.pace_s, self.token_cost_s) * tokens
        return allowed

    def may_be_held_back(self, visit: SentOp) -> bool:
        """Whether generation may be silent: parsers hold calls back, and the tokens past an end have no text."""
        op = visit.op
        unseen = not op.streamed or op.read != "promptly" or "thinks-unseen" in self.baseline.habits
        return unseen or bool(op.body.get("tools") or op.body.get("ignore_eos"))

    def silent_since(self, visit: SentOp, headway: Headway | None) -> float:
        if headway is None:
            return visit.row.sent
        if self.may_be_held_back(visit):
            return headway.last
        return min(headway.last, headway.first + headway.chunks * _TRICKLE * self.pace_s)


def stalled(silent_s: float, allowed_s: float, chunks: int) -> Symptom:
    where = f"after chunk {chunks}" if chunks else "before any output"
    return Symptom(
        "stalled", "silent", "A request made no progress while others were served",
        f"Progress within {allowed_s:.1f} s.", f"none for {silent_s:.1f} s {where}", where=where,
    )  # fmt: skip
