"""The windows of a run: the stretches in which we did something to the server, or the tester stood still.

An action, a restart and a pause of the tester each open a window. Its terms say what requests may meet in it: a
refusal, a cut or silence. They hold from its start until `recover_within` after its end, which is called its cover.
Checks ask here before they grow suspicious, and blame asks before it files a failure.
"""

from collections import Counter
from collections.abc import Iterator
from math import inf

from loadchaos.data import events
from loadchaos.data.action import Allowed, Changed, Terms, Window
from loadchaos.data.exchange import Row
from loadchaos.data.finding import DoneAction

_EVERYTHING: tuple[Allowed, ...] = ("refused", "cut", "silence")
_RESTART = Terms(_EVERYTHING, changes=("cache",))
_TESTER_PAUSED = Terms(("silence",))
_KEPT_S = 3600.0
"""A window whose cover ended longer ago is no longer looked through, so that a night of actions stays cheap."""


def covered_until(window: Window) -> float:
    if window.end is None:
        return inf
    return window.end + window.terms.recover_within


def fate_of(row: Row, window: Window) -> Allowed:
    """A failed request was cut if the server had taken it up, and refused otherwise."""
    if row.outcome == "shed":
        return "refused"
    if row.chunks or row.status == 200 or row.sent < window.start:
        return "cut"
    return "refused"


def _failed_in(row: Row, window: Window) -> bool:
    """A request that is turned away inside the cover may hear of it later, as when its connection times out."""
    until = covered_until(window)
    if window.start <= (row.end or row.sent) <= until:
        return True
    return window.start <= row.sent <= until and fate_of(row, window) == "refused"


class Windows:
    reads = (
        events.ActionBegan, events.ActionEnded, events.ActionUndone, events.Disturbed, events.Serving, events.Paused,
    )  # fmt: skip

    def __init__(self) -> None:
        self.all: list[Window] = []
        self.paused_s = self.resumed_at = 0.0
        """How long the tester has been paused in all, and when its last pause ended."""
        self.allowed_failures: Counter[tuple[str, str]] = Counter()
        """The requests of the load whose loss a window allowed, by workload and outcome."""
        self._recent: list[Window] = []
        self._actions: dict[str, tuple[Window, DoneAction]] = {}
        self._recovering: dict[str, Window] = {}
        """The actions after which no request has been served yet."""
        self._restart: Window | None = None
        self._pause: Window | None = None
        self._weights_changed_at = -inf

    def take(self, event: events.Event) -> None:
        match event:
            case events.ActionBegan():
                name = event.op.action.name if event.op.action else ""
                window = Window("action", name, event.at, event.terms, key=event.key, text=event.text)
                window.undo_owed = event.undo_owed
                self._actions[event.key] = self._open(window), DoneAction(event.op, event.key, event.at)
            case events.ActionEnded():
                window, done = self._actions[event.key]
                window.end = done.end = event.at
                window.took_effect, window.trouble = event.took_effect, window.trouble or event.trouble
                self._recovering[event.key] = window
                if "weights" in window.terms.changes:
                    self._weights_changed_at = event.at
            case events.ActionUndone():
                window, _ = self._actions[event.key]
                if event.trouble:
                    window.trouble = event.trouble
                else:
                    window.undo_owed = ""
            case events.Disturbed() if self._restart is None:
                self._restart = self._open(Window("restart", "restart", event.at, _RESTART))
            case events.Serving() if self._restart:
                self._restart.end, self._restart.took_effect, self._restart = event.at, True, None
            case events.Paused() if event.at > self.resumed_at:
                self._take_pause(event)

    def _open(self, window: Window) -> Window:
        self._recent = [other for other in self._recent if covered_until(other) > window.start - _KEPT_S]
        self._recent.append(window)
        self.all.append(window)
        return window

    def _take_pause(self, event: events.Paused) -> None:
        """Each worker reports the same pause, so pauses that overlap are one."""
        self.paused_s += event.at - max(event.since, self.resumed_at)
        if self._pause is None or event.since > self.resumed_at:
            self._pause = self._open(Window("tester paused", "tester paused", event.since, _TESTER_PAUSED))
        self._pause.end = self.resumed_at = event.at

    def count(self, row: Row) -> None:
        """Enter a request of the load in the windows that it met."""
        if row.outcome in ("failed", "shed"):
            self._count_failure(row)
        elif self._recovering and row.outcome == "completed" and row.status == 200:
            for window in list(self._recovering.values()):
                ended = window.end or 0
                if (row.end or 0) > ended:
                    window.recovered_s = max(0.0, (row.first or row.end or 0) - ended)
                    del self._recovering[window.key]

    def _count_failure(self, row: Row) -> None:
        if self.allowing_failure(row):
            self.allowed_failures[row.workload, row.outcome] += 1
        for window in self._recent:
            if window.kind != "action" or not _failed_in(row, window):
                continue
            if fate_of(row, window) == "cut":
                window.cut += 1
            else:
                window.refused += 1
            if window.end is not None and (row.end or 0) > window.end:
                window.recovered_s = None
                self._recovering[window.key] = window

    def during(self, start: float, end: float) -> Iterator[Window]:
        """All the windows whose cover overlaps this stretch, whatever they allow, and the tester's pauses too."""
        return (window for window in self._recent if window.start <= end and start <= covered_until(window))

    def allowing(self, what: Allowed, start: float, end: float) -> Window | None:
        return next((window for window in self.during(start, end) if what in window.terms.allows), None)

    def allowing_failure(self, row: Row) -> Window | None:
        for window in self._recent:
            if _failed_in(row, window) and fate_of(row, window) in window.terms.allows:
                return window
        return None

    def disturbing(self, start: float, end: float) -> Window | None:
        """A window in which the server need not serve as usual. A probe or a reading from then proves nothing."""
        for window in self.during(start, end):
            if window.terms.allows and window.kind != "tester paused":
                return window
        return None

    def tester_pause(self, start: float, end: float) -> Window | None:
        return next((window for window in self.during(start, end) if window.kind == "tester paused"), None)

    def silence_counts_from(self, now: float) -> float:
        """No silence before this moment is held against the server."""
        covers = (covered_until(window) for window in self._recent if "silence" in window.terms.allows)
        return min(now, max(covers, default=0.0))

    def changed_weights(self, since: float) -> bool:
        """Whether a reference that was computed at that moment may be of other weights than today's."""
        if since <= self._weights_changed_at:
            return True
        return any(window.end is None and "weights" in window.terms.changes for window in self._recent)

    def changes_of(self, key: str) -> tuple[Changed, ...]:
        return self._actions[key][0].terms.changes

    def actions(self, start: float, end: float) -> list[DoneAction]:
        """Those whose windows overlap this stretch."""
        return [self._actions[window.key][1] for window in self.during(start, end) if window.kind == "action"]
