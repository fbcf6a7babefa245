"""What the team's own checks made of the replies. One that raises or hangs is its own fault, and not the server's."""

from collections import Counter
from collections.abc import Iterator

from loadchaos.check.server.ledger import Occurrence
from loadchaos.check.server.state import ServerCheck, State, covered
from loadchaos.data.coverage import Check, Coverage
from loadchaos.data.events import Event, OwnChecksRan
from loadchaos.data.finding import Symptom


class Own(ServerCheck):
    reads = (OwnChecksRan,)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._judged: Counter[str] = Counter()
        self._breaks: Counter[str] = Counter()
        self._first_break: dict[str, str] = {}
        self._unchecked = 0

    def take(self, event: Event) -> None:
        assert isinstance(event, OwnChecksRan)
        self._judged.update(event.judged)
        self._unchecked += event.unchecked
        for name, words in event.broken:
            self._breaks[name] += 1
            self._first_break.setdefault(name, words)
        for each in event.failures:
            title, promise = f"A reply failed your check {each.check}", f"{each.check} passes."
            symptom = Symptom("slo", f"check {each.check}", title, promise, each.words)
            # A replay runs none of a team's checks, so the finding has no traffic to send again.
            self.state.ledger.add(Occurrence.of(symptom, each.exchange, traffic=[]))

    def _fault_of(self, name: str) -> str:
        return f"your check {name} is at fault, and not the server: {self._first_break[name]}"

    def coverage(self) -> Iterator[Coverage]:
        for name, count in self._judged.items():
            why = self._fault_of(name) if name in self._breaks else "it skipped every reply, or none came whole"
            yield covered(Check(f"Your check {name}", "slo", why), count)

    def caveats(self) -> Iterator[str]:
        for name, count in self._breaks.items():
            if self._judged[name]:
                yield f"On {count:,} of the replies, {self._fault_of(name)}."
        if self._unchecked:
            yield f"Your checks were too slow for {self._unchecked:,} replies; `loadchaos judge` can run them on all."

    def doubts(self) -> Iterator[str]:
        yield from (self._fault_of(name) for name in self._breaks if not self._judged[name])
