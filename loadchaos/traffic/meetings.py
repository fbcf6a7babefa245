"""What the requests of a hunt have shown so far."""

from collections import Counter
from collections.abc import Iterable
from itertools import combinations

from loadchaos.data.exchange import Row
from loadchaos.data.op import Op
from loadchaos.traffic.ingredients import INGREDIENTS, took_effect

Pair = tuple[str, str]


def pair_of(a: str, b: str) -> Pair:
    return (a, b) if a < b else (b, a)


def pairs(names: Iterable[str]) -> set[Pair]:
    return set(combinations(sorted(set(names)), 2))


class Coverage:
    """Which ingredients have met, which workloads get replies that can be checked, and how fast streams run."""

    def __init__(self) -> None:
        self.overlapped: set[Pair] = set()
        """In flight together, in one request or in neighbours."""
        self.joined: Counter[Pair] = Counter()
        """Both took effect in one request."""
        self.tried: Counter[Pair] = Counter()
        """The same, where no third ingredient ended the request early and so may have hidden a fault."""
        self._latest: dict[str, tuple[float, float]] = {}
        """For each ingredient, when the last request in which it took effect was sent and ended."""
        self._completed: Counter[str] = Counter()
        self._judged: Counter[str] = Counter()
        self._streamed_s, self._gaps = 0.0, 0

    def end_of(self, op: Op, row: Row) -> None:
        """Counts a request that has ended. Of two that overlap, the one that ends later finds the other."""
        tags, sent, end = took_effect(op, row), row.sent, row.end or row.sent
        self.joined.update(met := pairs(tags))
        early = {tag for tag in tags if INGREDIENTS[tag].may_hide_others}
        self.tried.update((pair for pair in met if early.issubset(pair)) if early else met)
        self._latest.update(dict.fromkeys(tags, (sent, end)))
        beside = [name for name, (since, until) in self._latest.items() if since <= end and until >= sent]
        self.overlapped.update(pair_of(a, b) for a in tags for b in beside if a != b)
        if row.outcome == "completed" and row.status == 200 and not op.expect.invalid:
            self._completed[op.workload] += 1
            self._judged[op.workload] += row.judged
            if row.first and row.tokens > 1 and op.read == "promptly":
                self._streamed_s, self._gaps = self._streamed_s + end - row.first, self._gaps + row.tokens - 1

    def judged_share(self, workload: str) -> float:
        """The share of its replies that got far enough to be checked. It starts at 1."""
        return (self._judged[workload] + 2) / (self._completed[workload] + 2)

    def take_gap_s(self) -> float:
        """The mean time between the tokens of a stream since the last call; 0 if there was none."""
        gap_s = self._streamed_s / max(1, self._gaps)
        self._streamed_s, self._gaps = 0.0, 0
        return gap_s
