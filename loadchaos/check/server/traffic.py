"""The requests that are open, and those that ended lately."""

from collections import deque
from collections.abc import Iterable

from loadchaos.data.exchange import Row
from loadchaos.data.finding import RECENT_CANCEL_S, SentOp

_KEPT, _KEPT_BYTES = 1500, 8 << 20
_STORED, _STORED_BYTES = 300, 2 << 20


class Traffic:
    def __init__(self) -> None:
        self.open: dict[str, SentOp] = {}
        self.ended: deque[SentOp] = deque()
        self.newest_served = 0.0
        """When the latest request that has been answered was sent: whatever is older has been overtaken."""
        self._bytes = 0

    def start(self, visit: SentOp) -> None:
        self.open[visit.row.key] = visit

    def end(self, row: Row) -> SentOp:
        # The visit is updated in place, so that a finding which holds it learns how it ended.
        visit = self.open.pop(row.key)
        visit.row = row
        if row.outcome == "completed" and row.status == 200:
            self.newest_served = max(self.newest_served, row.sent)
        self.ended.append(visit)
        self._bytes += visit.size
        while len(self.ended) > _KEPT or (self._bytes > _KEPT_BYTES and len(self.ended) > 1):
            self._bytes -= self.ended.popleft().size
        return visit

    def since(self, moment: float) -> list[SentOp]:
        """The requests that were open at any time after this."""
        return [*(visit for visit in self.ended if (visit.row.end or 0) >= moment), *self.open.values()]

    def leading_to(self, moment: float, *, since: float, culprit: str = "") -> list[SentOp]:
        """The evidence for something seen at this moment, the likeliest causes kept when there is too much."""

        def remoteness(visit: SentOp) -> tuple[int, float]:
            ago = moment - min(moment, visit.row.end or moment)
            if visit.row.key == culprit:
                return 0, 0
            if visit.row.left and ago <= RECENT_CANCEL_S / 5:
                return 1, ago
            return 2, ago or (visit.row.sent - moment)

        before = [visit for visit in self.since(since) if visit.row.sent <= moment]
        return sorted(_within_limits(sorted(before, key=remoteness)), key=lambda visit: visit.row.sent)


def _within_limits(visits: list[SentOp]) -> Iterable[SentOp]:
    size = 0
    for visit in visits[:_STORED]:
        yield visit
        if (size := size + visit.size) > _STORED_BYTES:
            return
