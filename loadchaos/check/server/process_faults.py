"""The server's conduct when loadchaos kills or pauses one of its processes. The fault itself is ours."""

from collections import Counter
from collections.abc import Iterator

from loadchaos.check.server.ledger import Occurrence
from loadchaos.check.server.state import ServerCheck, State, covered, excerpt
from loadchaos.data.codes import Code
from loadchaos.data.coverage import Check, Coverage
from loadchaos.data.events import Event, FaultWatched
from loadchaos.data.finding import Confidence, Symptom

_NOT_INJECTED = "the run ended first, or the launched server had no process left"
CHECKS = {
    "kill": Check("Clients and /health learn of a killed engine", "crash", _NOT_INJECTED),
    "pause": Check("The server recovers from a paused engine", "hang", _NOT_INJECTED),
}


def _symptom(code: Code, title: str, promise: str, seen: str, confidence: Confidence = "certain") -> Symptom:
    return Symptom(code, f"injected: {title}", title, promise, seen, confidence)


def _after_kill(seen: FaultWatched) -> Iterator[Symptom]:
    waited = f"{seen.waited_s:.0f} s after the kill"
    if seen.healthy and not seen.serves:
        words = f"/health says 200 and nothing is generated, {waited}"
        words += "" if seen.clients_ended else "; open clients got no error"
        yield _symptom(
            "crash", "/health stays green over a dead engine", "/health fails when the engine is gone.", words
        )
    elif not seen.clients_ended and not seen.serves:
        title, promise = "Open clients get no error when the engine dies", "Open requests fail when the engine is gone."
        yield _symptom("hang", title, promise, f"they were still waiting {waited}")


def _after_pause(seen: FaultWatched) -> Iterator[Symptom]:
    if seen.healthy and not seen.serves:
        words = f"/health says 200 after {seen.waited_s:.0f} s"
        words += "" if seen.clients_ended else ", and open clients got no error"
        yield _symptom("hang", "/health stays green over a frozen engine", "/health shows a hang.", words, "hint")
    if seen.hangs_after_resume:
        title, promise = "The server does not recover from a pause", "It serves again, or /health says that it cannot."
        yield _symptom("hang", title, promise, "no output after the process was resumed, and /health says 200")


class ProcessFaults(ServerCheck):
    reads = (FaultWatched,)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._watched: Counter[str] = Counter()

    def take(self, event: Event) -> None:
        if isinstance(event, FaultWatched):
            self._watched[event.fault] += 1
            for symptom in (_after_kill if event.fault == "kill" else _after_pause)(event):
                log = excerpt(event.log, event.at - event.waited_s)
                self.state.ledger.add(Occurrence(symptom, event.at, traffic=[], log=log))

    def coverage(self) -> Iterator[Coverage]:
        for fault in dict.fromkeys(self.state.profile.chaos.processes):
            yield covered(CHECKS[fault], self._watched[fault])
