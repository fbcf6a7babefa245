"""What a witness met besides load: a cache hit, a cancel, a preemption or another adapter.

There are two standards. To look for a fault that needs a condition, every witness that may have met it is grouped. To
count a condition as tested, the server must have shown that it took effect.
"""

from collections import Counter, deque
from collections.abc import Container
from dataclasses import dataclass

from loadchaos.apis import promises_of
from loadchaos.checks.cache.hits import SOME_SHARE, hit_source, learned
from loadchaos.checks.computation.witness_signs import Sign
from loadchaos.data.baseline import CacheSource
from loadchaos.data.events import PrefixTrial, Scraped, Witnessed
from loadchaos.data.exchange import Exchange, Row
from loadchaos.judge.view import View

CACHE_HIT, CANCEL, RETRY = "a cache hit", "a cancel", "a cancel and retry"
PREEMPTION, ADAPTER = "a preemption", "another adapter"
CONDITIONS = {
    CACHE_HIT: "no test request was seen to hit the prefix cache, by its usage, the server's counters or its time",
    CANCEL: "no client left a running reply while a test request ran",
    RETRY: "no test request was cancelled and sent again; that needs time, and chaos.cancel above 0",
    PREEMPTION: "the server's preemption counter did not rise while a test request ran; hunt tries to make it",
    ADAPTER: "the server lists no adapter of the model, or none was seen to change a reply",
}
"""Each has the usual reason why no witness met it."""

_NEAR_S = 1.0
"""A cancel or a preemption this long before a witness may still have touched it."""
_KEPT_RISES, _MOST_WAITING = 120, 1000
"""These bound the readings of a counter that are kept, and the witnesses that wait for the next reading."""


@dataclass
class _Rise:
    read_at: float
    unclaimed: float


class _Counter:
    """One of the server's counters. Each part of a rise is credited to at most one witness."""

    def __init__(self) -> None:
        self._last: float | None = None
        self._rises: deque[_Rise] = deque(maxlen=_KEPT_RISES)

    def read(self, at: float, value: float | None) -> None:
        # SGLang's counters appear with their first event.
        if self._last is not None and (value or 0) > self._last:
            self._rises.append(_Rise(at, (value or 0) - self._last))
        self._last = value or 0

    def rose_since(self, moment: float) -> bool:
        return bool(self._rises) and self._rises[-1].read_at > moment

    def claim(self, since: float, amount: float) -> bool:
        for rise in self._rises:
            if rise.read_at > since and rise.unclaimed >= amount:
                rise.unclaimed -= amount
                return True
        return False


@dataclass
class _Waiting:
    """A witness that ended since the counters were last read."""

    row: Row
    possible: set[str]
    signs: frozenset[Sign]
    may_claim_hit: bool


def source_of_hits(trials: list[PrefixTrial]) -> CacheSource | None:
    """What showed that a witness which was sent twice hit the cache. One slow first send proves nothing."""
    source = hit_source(trials[0], SOME_SHARE)
    if source == "times" and learned(trials) is None:
        return None
    return source


class Conditions:
    def __init__(self, view: View) -> None:
        self._view = view
        self._source: CacheSource | None = None
        self._saved_s = 0.0
        self._least_tokens = 0
        """A prompt that is much shorter than the one that hit on the idle server may be too short for a hit."""
        self._hits, self._preemptions = _Counter(), _Counter()
        self._waiting: deque[_Waiting] = deque(maxlen=_MOST_WAITING)
        self._shown: Counter[tuple[str, frozenset[Sign]]] = Counter()

    def learn_cache(self, trials: list[PrefixTrial]) -> None:
        cache = learned(trials)
        self._source = source_of_hits(trials)
        self._saved_s = cache.saved_s if cache else 0.0
        self._least_tokens = max(self._view.baseline.hit_tokens, trials[0].sends[0].row.prompt_tokens // 2)

    def count(self, condition: str, blind: Container[Sign]) -> int:
        """The witnesses that were shown to meet it, and whose answer was compared by some sign that is not blind."""
        return sum(
            count
            for (name, signs), count in self._shown.items()
            if name == condition and any(sign not in blind for sign in signs)
        )

    def note(self, event: Witnessed, exchange: Exchange, signs: frozenset[Sign]) -> set[str]:
        """Counts a witness whose answer these signs compare, and returns the conditions that it may have met.

        The counters are read after the fact, so the set may still gain a preemption.
        """
        row, view = exchange.row, self._view
        left = [request.row.left for request in view.traffic.since(row.sent - _NEAR_S) if request.row.left]
        is_hit = self._is_hit(event, row)
        shown = {
            "": True,
            CACHE_HIT: is_hit is True,
            # Before its first token, the engine may never have taken the request up.
            CANCEL: "stream" in left or "tool" in left,
            RETRY: event.manner == "retry",
            ADAPTER: event.manner == "adapter" and bool(view.baseline.of(promises_of(exchange.op).model).adapter_names),
        }
        self._shown.update((name, signs) for name, holds in shown.items() if holds)
        may_have_hit = is_hit
        if is_hit is None:
            may_have_hit = event.is_repeat or event.manner != "cold"
        may_have_met = {
            CACHE_HIT: may_have_hit,
            CANCEL: bool(left),
            RETRY: event.manner == "retry",
            PREEMPTION: self._preemptions.rose_since(row.sent - _NEAR_S),
            ADAPTER: event.manner == "adapter",
        }
        possible = {name for name, holds in may_have_met.items() if holds}
        may_claim_hit = is_hit is None and self._source == "metrics" and self._may_hit(event, row)
        self._waiting.append(_Waiting(row, possible, signs, may_claim_hit))
        return possible

    def _may_hit(self, event: Witnessed, row: Row) -> bool:
        is_too_short = 0 < row.prompt_tokens < self._least_tokens
        return event.is_repeat and not is_too_short

    def _is_hit(self, event: Witnessed, row: Row) -> bool | None:
        """None if the reply itself does not tell."""
        if row.cached_tokens is not None or (self._source == "usage" and row.prompt_tokens):
            # The template alone may hit.
            return (row.cached_tokens or 0) > SOME_SHARE * row.prompt_tokens
        if self._source == "times" and self._may_hit(event, row):
            waited_s = (row.first or row.end or 0) - row.sent
            # A hit that queued looks like a miss, so a late first token tells nothing.
            if waited_s < self._view.baseline.ttft_s + row.prompt_tokens / 2 * self._saved_s:
                return True
        return None

    def read_counters(self, event: Scraped) -> None:
        if not event.gauges:
            return
        self._hits.read(event.at, event.gauges.cache_hit)
        self._preemptions.read(event.at, event.gauges.preempted)
        while self._waiting:
            witness = self._waiting.popleft()
            row = witness.row
            if self._preemptions.rose_since(row.sent):
                witness.possible.add(PREEMPTION)
            # Where several processes answer the metrics page in turn, a rise proves nothing.
            if not (witness.signs and self._view.gauges.sees_all):
                continue
            if self._preemptions.claim(row.sent, 1):
                self._shown[PREEMPTION, witness.signs] += 1
            if witness.may_claim_hit and self._hits.claim(row.sent, max(1, row.prompt_tokens / 2)):
                self._shown[CACHE_HIT, witness.signs] += 1
