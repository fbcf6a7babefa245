"""Which stretches of a run are steady enough to show a trend, and what may excuse one."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from loadchaos.check.server import trend
from loadchaos.check.server.ledger import Occurrence
from loadchaos.check.server.state import ServerCheck, State, covered
from loadchaos.check.server.tester import BUSY_CORE
from loadchaos.data import events
from loadchaos.data.coverage import Check, Coverage
from loadchaos.data.events import Event

_LEAST_WINDOWS, _LEAST_REQUESTS = 20, 100
"""One round of load is judged by itself only with this many windows and completed requests."""
_TOO_SHORT = (
    f"it needs an even load of {_LEAST_WINDOWS} s and {_LEAST_REQUESTS} requests, "
    f"or {trend.MIN_POINTS} reference rounds of the nightly profile between restarts"
)
_CHECKS = {
    "throughput": Check("Speed holds under a steady load", "slowdown", _TOO_SHORT),
    "memory": Check("Memory does not keep growing", "leak", _TOO_SHORT),
    "descriptors": Check("Open file descriptors do not keep growing", "leak", _TOO_SHORT),
}


class Soak(ServerCheck):
    reads = (events.RoundBegan, events.Measured, events.RoundEnded, events.Serving, events.Finished)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._round: list[trend.Reading] = []
        self._references: list[trend.Reading] = []
        self._judged: Counter[str] = Counter()
        self._why_not = ""

    def take(self, event: Event) -> None:
        match event:
            case events.RoundBegan():
                self._round = []
            case events.Measured() if event.steady:
                self._round.append(trend.reading(event.window))
            case events.RoundEnded() if self._round:
                self._end_round(event)
            case events.Serving() | events.Finished():
                # A new process starts afresh, so its memory and speed do not continue the old one's.
                self._judge(self._references)
                self._references = []

    def _end_round(self, event: events.RoundEnded) -> None:
        state, profile = self.state, self.state.profile
        if state.round.began.kind == "reference" and not state.round.outcomes["failed"]:
            reading = trend.pooled(self._round)
            reading.values["crowding"] = state.crowding
            if event.gauges and event.gauges.kv is not None and state.gauges_show("kv-empties"):
                reading.values["kv"] = event.gauges.kv
            self._references.append(reading)
        uneven = profile.load.stages or profile.scripts or any(each.sweep or each.file for each in profile.workloads)
        is_long = state.round.outcomes["completed"] >= _LEAST_REQUESTS and len(self._round) >= _LEAST_WINDOWS
        if profile.mode == "load" and is_long and not uneven:
            self._judge(self._round)

    def _judge(self, series: list[trend.Reading]) -> None:
        if len(series) < trend.MIN_POINTS:
            return
        if trend.queue_grew(series):
            self._why_not = "the queue kept growing, so the load was not steady; lower the rate"
            return
        state = self.state
        self._judged.update(series[-1].values.keys())
        excuses = {
            "other clients use the server": state.baseline.shared,
            "the tester was at its limit": state.tester.cpu > BUSY_CORE,
            "the tester was paused": state.resumed_at > series[0].at and state.paused_s > series[-1].seconds,
            "its machine grew crowded": trend.grew_crowded(series),
            "the prompts grew longer": trend.prompts_grew(series),
        }
        excuse = next((words for words, holds in excuses.items() if holds), "")
        for symptom in trend.check(series):
            if excuse and (symptom.code == "slowdown" or state.baseline.shared):
                symptom = replace(symptom, seen=f"{symptom.seen}; but {excuse}", confidence="hint")
            state.ledger.add(Occurrence(symptom, series[-1].at, traffic=[]))

    def coverage(self) -> Iterator[Coverage]:
        unseen = "the server's metrics do not give it; use target.launch" if self._judged else self._why_not
        for name, check in _CHECKS.items():
            yield covered(check, self._judged[name], unseen)
