"""The history of a run under way. Each event goes to the judge at once, and to run.db at the next write."""

from collections.abc import Callable

from loadchaos.data.events import Event, Snapshot
from loadchaos.data.record import Incident
from loadchaos.judge.judge import Judge


class History:
    def __init__(self, judge: Judge, now: Callable[[], float]) -> None:
        self.judge, self.view, self.now = judge, judge.view, now
        self._events: list[Event] = []
        self._incidents: list[Incident] = []

    def append(self, event: Event) -> None:
        self.judge.take(event)
        if not isinstance(event, Snapshot):
            self._events.append(event)

    def note(self, incident: Incident) -> None:
        """Tell the reports of something that loadchaos did."""
        self._incidents.append(incident)

    def take_new(self) -> tuple[list[Event], list[Incident]]:
        new, self._events, self._incidents = (self._events, self._incidents), [], []
        return new
