"""Whose requests does the server count? Its gauge is held against ours, which are open or whose clients have left."""

from collections import deque
from collections.abc import Iterable
from math import inf

from loadchaos.apis import promises_of
from loadchaos.check.server.traffic import Traffic
from loadchaos.data.finding import SentOp

_SETTLE_S = 0.5
"""Workers report a request this late at most, and a server counts or drops it as late."""


def sequences(requests: Iterable[SentOp]) -> int:
    return sum(promises_of(request.op).choices for request in requests)


class Occupancy:
    def __init__(self) -> None:
        self.others_at = -inf
        """When the server last counted more requests than all of ours could explain."""
        self._released_until = -inf
        """The server has been seen without any request whose client left before this."""
        self._readings: deque[tuple[float, float]] = deque()

    def take(self, busy: float, at: float, traffic: Traffic, lag_s: float) -> None:
        """A reading is judged once the workers have reported all that was sent by its time."""
        self._readings.append((at, busy))
        while self._readings[0][0] < at - _SETTLE_S:
            self._account_for(*self._readings.popleft(), traffic, lag_s + _SETTLE_S)

    def abandoned(self, traffic: Traffic) -> list[SentOp]:
        """Our requests that have no client, and that the server may still hold."""
        requests = traffic.since(self._released_until)
        return [request for request in requests if request.row.outcome == "cancelled"]

    def _account_for(self, at: float, busy: float, traffic: Traffic, lag_s: float) -> None:
        recent = [request for request in traffic.since(at - lag_s) if request.row.sent <= at + _SETTLE_S]
        awaited = [request for request in recent if request.row.sent < at - lag_s and (request.row.end or inf) > at]
        if busy <= len(awaited):
            self._released_until = at - lag_s
        elif busy > len(recent):
            earlier = [request for request in self.abandoned(traffic) if (request.row.end or 0) < at - lag_s]
            if busy > sequences([*recent, *earlier]):
                self.others_at = at
