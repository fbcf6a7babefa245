"""A script's action, as the worker sees it. The worker cues it, and the supervisor does it and tells how far it is."""

from collections.abc import Callable

from loadchaos.data.op import Event, Op


class ActionStep:
    def __init__(self, key: str, op: Op) -> None:
        self.key, self.op = key, op
        self._waiters: list[tuple[Event, Callable[[], object]]] = []
        self._happened: set[Event] = set()

    def when(self, event: Event, count: int, callback: Callable[[], object]) -> None:
        """Call back at this event, or at the action's end if it never comes."""
        if event in self._happened or "end" in self._happened:
            callback()
        else:
            self._waiters.append((event, callback))

    def mark(self, event: Event) -> None:
        self._happened.add(event)
        waiters, self._waiters = self._waiters, []
        for awaited, callback in waiters:
            self.when(awaited, 1, callback)
