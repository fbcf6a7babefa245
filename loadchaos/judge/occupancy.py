"""Whose requests does the server count? Its gauge is held against ours, which are open or whose clients have left."""

from collections import deque
from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from loadchaos.apis import promises_of
from loadchaos.data.finding import SentOp
from loadchaos.data.record import Gauges
from loadchaos.judge.traffic import Traffic

_SETTLE_S = 0.5
"""Workers report a request this late at most, and a server counts or drops it as late."""


def sequences(requests: Iterable[SentOp]) -> int:
    return sum(promises_of(request.op).choices for request in requests)


class Reading(NamedTuple):
    at: float
    gauges: Gauges
    stuck: float
    """What the server was known to hold for nobody."""


class Occupancy:
    def __init__(self) -> None:
        self.others_at = -inf
        """When the server last counted more requests than all of ours could explain."""
        self.has_seen_an_arrival = False
        """A request came to the server while we sent none."""
        self._released_until = -inf
        """The server has been seen without any request whose client left before this."""
        self._readings: deque[Reading] = deque()
        self._last_judged: Reading | None = None

    def take(self, reading: Reading, traffic: Traffic, lag_s: float) -> None:
        """A reading is judged once the workers have reported all that was sent by its time."""
        self._readings.append(reading)
        while self._readings[0].at < reading.at - _SETTLE_S:
            due = self._readings.popleft()
            self._account_for(due, traffic, lag_s + _SETTLE_S)
            if self._last_judged and not self.has_seen_an_arrival:
                self.has_seen_an_arrival = _shows_an_arrival(self._last_judged, due, traffic, lag_s + _SETTLE_S)
            self._last_judged = due

    def abandoned(self, traffic: Traffic) -> list[SentOp]:
        """Our requests that have no client, and that the server may still hold."""
        requests = traffic.since(self._released_until)
        return [request for request in requests if request.row.outcome == "cancelled"]

    def _account_for(self, reading: Reading, traffic: Traffic, lag_s: float) -> None:
        at, busy = reading.at, (reading.gauges.busy or 0) - reading.stuck
        recent = [request for request in traffic.since(at - lag_s) if request.row.sent <= at + _SETTLE_S]
        awaited = [request for request in recent if request.row.sent < at - lag_s and (request.row.end or inf) > at]
        if busy <= len(awaited):
            self._released_until = at - lag_s
        elif busy > len(recent):
            earlier = [request for request in self.abandoned(traffic) if (request.row.end or 0) < at - lag_s]
            if busy > sequences([*recent, *earlier]):
                self.others_at = at


def _shows_an_arrival(first: Reading, second: Reading, traffic: Traffic, lag_s: float) -> bool:
    """Whether a request came between two readings, although all of ours had been answered before the first."""
    if traffic.ended and (traffic.ended[0].row.end or 0) > first.at:
        return False  # The requests of that time are no longer kept.
    ours = [request.row for request in traffic.since(first.at - lag_s) if request.row.sent <= second.at + _SETTLE_S]
    if any(row.outcome != "completed" or (row.end or inf) > first.at for row in ours):
        return False
    before, after = first.gauges, second.gauges
    growth = (after.busy or 0) - (before.busy or 0)
    new_prompt_tokens = (after.prompted or 0) - (before.prompted or 0) - sum(row.prompt_tokens for row in ours)
    # A prompt is also counted when its request leaves the queue, or in SGLang when it ends.
    return growth > 0 or (growth == 0 and not before.waiting and new_prompt_tokens > 0)
