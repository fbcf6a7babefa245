"""What the team's own checks made of the replies. One that raises or hangs is its own fault, and not the server's."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from loadchaos.data.coverage import Check, Coverage
from loadchaos.data.events import Event, OwnChecksRan
from loadchaos.data.finding import Symptom
from loadchaos.judge.check import Chance, Occurrence, Said, ServerCheck, Standing, covered
from loadchaos.judge.view import View

_LEAST_SHARE = 0.5
"""A pass needs each check to have given a result on this share of the replies that it applies to."""


@dataclass
class _Counts:
    """The replies, by what one check did with them."""

    judged: int = 0
    skipped: int = 0
    broken: int = 0
    missed: int = 0
    fault: str = ""

    @property
    def due(self) -> int:
        """The replies that it applies to. It would have skipped the same share of those that it missed."""
        applied = self.judged + self.broken
        if not self.skipped:
            return applied + self.missed
        return applied + round(self.missed * applied / (applied + self.skipped))

    @property
    def why_missed(self) -> str:
        if self.fault:
            return f"is at fault, and not the server: {self.fault}"
        return "was too slow, or the record lacks the replies (see record.exchanges)"


class Own(ServerCheck):
    reads = (OwnChecksRan,)

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._checks: defaultdict[str, _Counts] = defaultdict(_Counts)

    def take(self, event: Event) -> Iterator[Said]:
        assert isinstance(event, OwnChecksRan)
        for name, judged in event.judged.items():
            self._checks[name].judged += judged
            yield Chance(f"Your check {name}", judged)
        for name, words in event.broken:
            counts = self._checks[name]
            counts.broken += 1
            # A check misses replies once it is dropped, and the reason for that matters more than an earlier fault.
            if not counts.fault or name in event.missed:
                counts.fault = words
        for name, counts in self._checks.items():
            counts.skipped += event.skipped.get(name, 0)
            counts.missed += event.missed.get(name, 0) + event.unchecked
        for failure in event.failures:
            name = f"Your check {failure.check}"
            title, promise = f"A reply failed your check {failure.check}", f"{failure.check} passes."
            symptom = Symptom("slo", f"check {failure.check}", title, promise, failure.words, check=name)
            # A replay runs none of a team's checks, so the finding has no traffic to send again.
            yield Occurrence.of(symptom, failure.exchange, traffic=[])

    def coverage(self) -> Iterator[Coverage]:
        for name, counts in self._checks.items():
            yield covered(Check(f"Your check {name}", "slo", _shortfall(name, counts)), counts.judged)

    def caveats(self) -> Iterator[str]:
        for name, counts in self._checks.items():
            if _mostly_ran(counts) and counts.judged < counts.due:
                words = _shortfall(name, counts)
                yield f"{words[0].upper()}{words[1:]}."

    def doubts(self, standing: Standing) -> Iterator[str]:
        if self.view.profile.checks and not self._checks:
            yield "your checks were not run; `loadchaos judge --allow-commands` runs them"
        for name, counts in self._checks.items():
            if not _mostly_ran(counts):
                yield _shortfall(name, counts)


def _mostly_ran(counts: _Counts) -> bool:
    return counts.judged > 0 and counts.judged >= _LEAST_SHARE * counts.due


def _shortfall(name: str, counts: _Counts) -> str:
    """Why a check gave no result on some of the replies."""
    if counts.due:
        result = f"it gave a result on only {counts.judged:,} of {counts.due:,} replies"
        return f"your check {name} {counts.why_missed}; {result}"
    return f"your check {name} gave no result: it skipped every reply, or no reply came whole"
