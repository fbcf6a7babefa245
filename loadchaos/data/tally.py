"""Counts and distributions of a set of requests. Tallies add up, across workers and over time."""

from collections.abc import Iterable

from msgspec import Struct

from loadchaos.data import histogram
from loadchaos.data.exchange import Row
from loadchaos.data.histogram import Histogram

_COUNTS = ("completed", "cancelled", "shed", "failed", "judged", "flagged", "tokens", "estimated", "prompt_tokens")
_DISTRIBUTIONS = ("ttft", "itl", "tpot", "e2e", "lateness")


class Tally(Struct, omit_defaults=True):
    completed: int = 0
    cancelled: int = 0
    shed: int = 0
    failed: int = 0
    judged: int = 0
    flagged: int = 0
    tokens: int = 0
    """Output tokens, counted as they arrive and corrected by `usage` at a reply's end."""
    estimated: int = 0
    """How many of `tokens` are chunk counts."""
    prompt_tokens: int = 0
    left: dict[str, int] = {}
    """Cancels by stage."""
    ttft: Histogram = {}
    itl: Histogram = {}
    tpot: Histogram = {}
    e2e: Histogram = {}
    lateness: Histogram = {}
    """Actual against planned send time."""

    @property
    def sent(self) -> int:
        return self.completed + self.cancelled + self.shed + self.failed

    def count(self, row: Row, choices: int = 1) -> None:
        """Count an ended request. Its tokens and gaps are counted as they arrive."""
        setattr(self, row.outcome, getattr(self, row.outcome) + 1)
        self.judged += row.judged
        self.flagged += row.flagged
        self.prompt_tokens += row.prompt_tokens
        self.estimated += row.tokens if row.estimated else 0
        histogram.record(self.lateness, (row.sent - row.planned,))
        if row.left:
            self.left[row.left] = self.left.get(row.left, 0) + 1
        if row.first is not None:
            histogram.record(self.ttft, (row.first - row.sent,))
        if row.outcome == "completed" and row.end is not None:
            histogram.record(self.e2e, (row.end - row.sent,))
            if row.first is not None and row.tokens > choices:
                # The choices of one request are generated side by side.
                histogram.record(self.tpot, ((row.end - row.first) / (row.tokens / choices - 1),))

    def add(self, other: "Tally") -> None:
        for name in _COUNTS:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for name in _DISTRIBUTIONS:
            histogram.merge(getattr(self, name), getattr(other, name))
        for stage, count in other.left.items():
            self.left[stage] = self.left.get(stage, 0) + count


def total(tallies: Iterable[Tally]) -> Tally:
    result = Tally()
    for tally in tallies:
        result.add(tally)
    return result
