"""How long a request may be silent, given the baseline and its neighbours."""

import heapq
from collections.abc import Iterable
from math import ceil, log

from msgspec import Struct

from loadchaos.apis import promises_of
from loadchaos.apis.cost import cost_of
from loadchaos.data.baseline import Baseline
from loadchaos.data.events import Headway
from loadchaos.data.op import UNBOUNDED_TOKENS, Op
from loadchaos.data.profile import Patience

SAFETY = 3
"""Measured speeds are allowed to be this many times worse, since a batch slows each of its requests."""
_PREFILLS_AT_ONCE = 4
"""An engine takes up only a few prompts between two decode steps."""
_FIRST_TOKEN_S, _FIRST_TOKEN_TIMES = 15.0, 30
"""The least wait for a first token, and the same in idle first-token times. Compiling a grammar takes seconds."""
_TOKEN_GAP_S, _TOKEN_GAP_TIMES = 10.0, 50
"""The least wait inside a stream, and the same in usual gaps. A healthy llama.cpp on a CPU paused for 6.5 s."""
_RELEASE_S, _RELEASE_TIMES = 6.0, 5
"""The wait for a cancel to take effect, plus so many first-token times. SGLang looks for disconnects every 4 s."""
_TRICKLE = 25
"""A stream this many times slower than its neighbours is not making progress."""
_CHANCE_TO_MISS_A_REPLICA = 0.05


def prefill_s(prompt_tokens: Iterable[int], baseline: Baseline) -> float:
    """How long the largest of these prompts could keep an engine from decoding anything."""
    return SAFETY * baseline.prefill_s * sum(heapq.nlargest(_PREFILLS_AT_ONCE, prompt_tokens))


def tries_to_reach_all(replicas: int) -> int:
    """How many probes it takes to reach a given replica behind a random balancer."""
    return 1 if replicas == 1 else ceil(log(_CHANCE_TO_MISS_A_REPLICA) / log(1 - 1 / replicas))


class Allowance(Struct, frozen=True):
    """The profile's patience, filled in from what was measured."""

    patience: Patience
    baseline: Baseline
    backlog_s: float = 0.0
    """The prefill that may be going on now."""
    gap_s: float = 0.0
    """The neighbours' usual gap between chunks."""
    token_cost_s: float = 0.0
    """The most that a token has lately taken, queueing included."""
    idle_s: float = 0.0
    """How long the server's own token counter has stood still."""

    @property
    def first_token_s(self) -> float:
        derived_s = max(_FIRST_TOKEN_S, _FIRST_TOKEN_TIMES * self.baseline.ttft_s)
        return self.patience.first_token or derived_s + self.backlog_s

    @property
    def token_gap_s(self) -> float:
        return self.patience.token_gap or max(_TOKEN_GAP_S, _TOKEN_GAP_TIMES * self.pace_s) + self.backlog_s

    @property
    def release_s(self) -> float:
        """How long a server may take to drop a request whose client left."""
        return self.patience.drain or _RELEASE_S + _RELEASE_TIMES * self.baseline.ttft_s + self.backlog_s

    @property
    def pace_s(self) -> float:
        return max(self.gap_s, self.baseline.gap_s)

    @property
    def _unlimited_tokens(self) -> int:
        """The reasoning that a request's token limit does not cover."""
        return self.baseline.reasoning_tokens if "limits-answer-only" in self.baseline.habits else 0

    def whole_reply_s(self, op: Op) -> float:
        """How long to wait for a probe to end."""
        generating_s = SAFETY * self.pace_s * (min(promises_of(op).max_tokens or 2048, 8192) + self._unlimited_tokens)
        return self.first_token_s + prefill_s([cost_of(op) * op.prefill_factor], self.baseline) + generating_s

    def unseen_generation_s(self, op: Op) -> float:
        """How long a request may generate without sending anything; 0 for one that shows each token.

        Parsers hold calls back, the tokens past an end of text have no text, and some servers hide reasoning.
        """
        promises = promises_of(op)
        unseen = not promises.streamed or op.read != "promptly" or "thinks-unseen" in self.baseline.habits
        if not (unseen or promises.tools or promises.ignore_eos):
            return 0.0
        tokens = promises.max_tokens or self.baseline.context or UNBOUNDED_TOKENS
        return SAFETY * max(self.pace_s, self.token_cost_s) * (tokens + self._unlimited_tokens)

    def last_progress(self, headway: Headway) -> float:
        """A stream that only trickles counts as silent since the time by which its chunks were due."""
        return min(headway.last, headway.first + headway.chunks * _TRICKLE * self.pace_s)
