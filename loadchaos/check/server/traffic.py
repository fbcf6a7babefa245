"""The requests that are open, and those that ended lately."""

from collections import deque
from collections.abc import Iterable

from loadchaos.data.exchange import Row
from loadchaos.data.finding import RECENT_CANCEL_S, SentOp

KEPT_REQUESTS, _KEPT_BYTES = 1500, 8 << 20
"""These bound the memory that ended requests take, whatever the length of the run."""
_EVIDENCE_REQUESTS, _EVIDENCE_BYTES = 300, 2 << 20
"""These bound the traffic that is stored with one finding."""


class Traffic:
    def __init__(self) -> None:
        self.open: dict[str, SentOp] = {}
        self.ended: deque[SentOp] = deque()
        self.in_flight = 0
        """The open requests of the load, without probes."""
        self.newest_served = 0.0
        """When the latest request that has been answered was sent. Any older one that still waits was overtaken."""
        self._bytes = 0

    def start(self, request: SentOp) -> None:
        self.open[request.row.key] = request
        self.in_flight += not request.row.probe

    def end(self, row: Row) -> SentOp:
        # The request is updated in place, so that a finding which holds it learns how it ended.
        request = self.open.pop(row.key)
        request.row = row
        self.in_flight -= not row.probe
        if row.outcome == "completed" and row.status == 200:
            self.newest_served = max(self.newest_served, row.sent)
        self.ended.append(request)
        self._bytes += request.size
        while len(self.ended) > KEPT_REQUESTS or (self._bytes > _KEPT_BYTES and len(self.ended) > 1):
            self._bytes -= self.ended.popleft().size
        return request

    def since(self, moment: float) -> list[SentOp]:
        """The requests that were open at any time after this."""
        return [*(request for request in self.ended if (request.row.end or 0) >= moment), *self.open.values()]

    def leading_to(self, moment: float, *, since: float, culprit: str = "") -> list[SentOp]:
        """The evidence for something seen at this moment. When there is too much, the likeliest causes are kept."""

        def remoteness(request: SentOp) -> tuple[int, float]:
            ago = moment - min(moment, request.row.end or moment)
            if request.row.key == culprit:
                return 0, 0
            if request.row.left and ago <= RECENT_CANCEL_S / 5:
                return 1, ago
            return 2, ago or (request.row.sent - moment)

        before = [request for request in self.since(since) if request.row.sent <= moment]
        return sorted(_within_limits(sorted(before, key=remoteness)), key=lambda request: request.row.sent)


def _within_limits(requests: list[SentOp]) -> Iterable[SentOp]:
    size = 0
    for request in requests[:_EVIDENCE_REQUESTS]:
        yield request
        if (size := size + request.size) > _EVIDENCE_BYTES:
            return
