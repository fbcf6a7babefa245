"""How far the logprobs of the load's replies lie from those of a prefill of the same tokens, for each workload."""

from collections import defaultdict

from loadchaos.data import events
from loadchaos.data.verification import Mismatch
from loadchaos.judge.view import View

_MOST_WAITING = 5000
"""A reply waits to be verified behind far fewer than these."""


class Mismatches:
    def __init__(self, view: View) -> None:
        self._view = view
        self._sent: dict[str, float] = {}
        """When each request was sent that may yet be counted."""
        self._sums: defaultdict[str, Mismatch] = defaultdict(Mismatch)

    def take(self, event: events.Event) -> None:
        if isinstance(event, events.Ended) and self._view.traffic.ended[-1].op.verify and not event.row.probe:
            self._sent[event.row.key] = event.row.sent
            if len(self._sent) > _MOST_WAITING:
                del self._sent[next(iter(self._sent))]
        elif isinstance(event, events.Recomputed) and event.comparison.mismatch and not event.is_idle:
            sent = self._sent.pop(event.key, None)
            if sent is not None and not self._view.windows.changed_weights(since=sent):
                self._sums[event.workload].add(event.comparison.mismatch)

    def of(self, workload: str) -> Mismatch:
        """Of one workload, or of all."""
        total = Mismatch()
        for name, mismatch in self._sums.items():
            if workload in ("", name):
                total.add(mismatch)
        return total
