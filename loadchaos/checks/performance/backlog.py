"""Whether a server ends requests as fast as they arrive.

A server that falls behind has ever more requests open, wherever they wait: before the first token, between tokens, or
for a reply that comes whole. So the rule reads only when each request was due and when it ended.
"""

from loadchaos.data.exchange import Row

_PARTS = 3
_EXCESS = 0.04
"""A queue is growing if it gains this share of the arrivals. It is also the step to which a search narrows the rate."""
_LEAST_RISE = 0.5
"""A steady server's mean number of open requests differs by up to about this much between two parts of a stage."""


class Backlog:
    """The mean number of open requests in each third of a stage."""

    def __init__(self, start: float, seconds: float) -> None:
        self._start, self._part_s = start, seconds / _PARTS
        self._requests = 0
        self.open = [0.0] * _PARTS

    def count(self, row: Row) -> None:
        self._requests += 1
        for part in range(_PARTS):
            since = self._start + part * self._part_s
            open_s = min(row.end or row.sent, since + self._part_s) - max(row.planned, since)
            if open_s > 0:
                self.open[part] += open_s / self._part_s

    @property
    def keeps_growing(self) -> bool:
        """A stage starts on an empty server, which has the first third to fill up."""
        _, second, third = self.open
        return third - second > max(_LEAST_RISE, _EXCESS * self._requests / _PARTS)
