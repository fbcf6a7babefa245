"""The time that a hunt may spend with an idle server. Bugs show under load, so there is little of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf

BASELINE_SHARE, _ROUNDS_SHARE = 0.07, 0.08
"""The shares of a hunt's duration that go to the baseline, and to the trials between its rounds."""
LEAST_S = 8.0
"""Each of the two gets at least this long, in which a fast server gets through everything."""
_OVERDRAFT_SHARE = 0.04
"""Proving a likely error may take this much more."""
_UP_FRONT = 0.4
"""This part is there from the start. The rest comes as the hunt goes on, so that its later rounds are checked too."""


class IdleBudget:
    def __init__(self, now: Callable[[], float], duration_s: float = inf) -> None:
        """Without a duration, there is no limit."""
        self._now, self._began, self.run_s = now, now(), duration_s
        self._total_s = max(LEAST_S, _ROUNDS_SHARE * duration_s)
        self._spent_s = 0.0
        self._since: float | None = None

    @contextmanager
    def spending(self) -> Iterator[None]:
        self._since = self._now()
        try:
            yield
        finally:
            self._spent_s, self._since = self.spent_s, None

    @property
    def spent_s(self) -> float:
        return self._spent_s + (0 if self._since is None else self._now() - self._since)

    @property
    def run_left_s(self) -> float:
        """What is left of the duration itself."""
        return self._began + self.run_s - self._now()

    @property
    def routine_s(self) -> float:
        """What may be spent now on checks that nothing calls for."""
        elapsed = min(1, (self._now() - self._began) / self.run_s)
        return self._total_s * (_UP_FRONT + (1 - _UP_FRONT) * elapsed) - self.spent_s

    @property
    def urgent_s(self) -> float:
        """What may be spent now on a likely error."""
        return self._total_s + max(LEAST_S, _OVERDRAFT_SHARE * self.run_s) - self.spent_s
