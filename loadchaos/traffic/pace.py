"""How long traffic takes on a server."""

from dataclasses import dataclass, replace
from math import ceil

from loadchaos.data.baseline import Baseline

_DECODE_COST = 4
"""One more stream adds about the cost of this many prompt tokens to a step. On CPU servers it was 2 to 6."""
_SLOW_REQUEST_S = 0.5
_MOST_LAG, _MOST_ATTENTION = 4, 16


@dataclass(frozen=True)
class Pace:
    baseline: Baseline
    lag: float = 1
    """How many times slower than the baseline predicts the streams of earlier rounds were."""

    def gap_s(self, clients: int) -> float:
        """The seconds that each client waits for a token, its turn for a slot included."""
        baseline = self.baseline
        running = min(clients, baseline.slots or clients)
        return self._step_s(running) * self.lag * ceil(clients / running)

    def wave_s(self, clients: int, prompt: float, reply: float) -> float:
        """The seconds in which each of these clients gets one reply."""
        baseline = self.baseline
        return baseline.ttft_s + clients * self.prefill_s(prompt) + reply * self.gap_s(clients)

    def prefill_s(self, tokens: float) -> float:
        """The seconds for one uncached prompt. The attention that was measured is not trusted far past its length."""
        baseline = self.baseline
        return tokens * min(baseline.prefill_s + baseline.attention_s * tokens, _MOST_ATTENTION * baseline.prefill_s)

    @property
    def is_slow(self) -> bool:
        """It answers fewer than two short requests a second, so a hunt has few requests to spend."""
        return self.wave_s(8, 100, 48 + self.baseline.reasoning_tokens / 2) / 8 > _SLOW_REQUEST_S

    def after(self, clients: int, gap_s: float) -> "Pace":
        """The pace, given that the streams of a round with these clients had this mean gap."""
        seen = gap_s / self._step_s(min(clients, self.baseline.slots or clients))
        return replace(self, lag=(self.lag + min(max(seen, 1), _MOST_LAG)) / 2)

    def _step_s(self, running: int) -> float:
        baseline = self.baseline
        return baseline.gap_s + (running - 1) * min(baseline.gap_s, _DECODE_COST * baseline.prefill_s)
