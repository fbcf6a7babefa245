"""One request that makes all the others stand still."""

from collections.abc import Iterator
from math import inf

from loadchaos.apis import promises_of
from loadchaos.apis.cost import cost_of
from loadchaos.data import events
from loadchaos.data.coverage import Check, Coverage
from loadchaos.data.events import Event, SentBeside
from loadchaos.data.finding import SentOp, Symptom
from loadchaos.data.questions import DoesItFreezeOthers, Question
from loadchaos.judge.check import Excused, Occurrence, Said, ServerCheck, covered
from loadchaos.judge.patience import SAFETY, prefill_s
from loadchaos.judge.tolerances import FREEZE_S
from loadchaos.judge.view import View

NO_FREEZE = Check("No request makes all streams stand still", "slowdown", "no streamed request had output")
_FREEZE_GAPS = 20
"""A standstill must outlast `FREEZE_S` by so many usual gaps between tokens."""
CONFIRMATIONS = 2
"""The request must do it again this often, since a busy machine stops everything now and then."""
_PREFILL_LIKE = 0.2, 0.75
"""Half a prompt takes between these shares of the whole one's prefill, whether that grows linearly or by the square."""
_SLACK_S = 0.5
"""A standstill's start and end are known only to within a few of the workers' reports."""
_MOST_KEPT, _MOST_EXAMINED = 1000, 20


def _scales_like_prefill(trial: SentBeside) -> bool:
    """The baseline's short prompt may understate the cost of a long one, so a pause that scales like prefill is one."""
    gap_s, (low, high) = trial.bystander.longest_gap, _PREFILL_LIKE
    return trial.half_gap_s is not None and low * gap_s <= trial.half_gap_s <= high * gap_s


class Freezes(ServerCheck):
    reads = (events.RoundBegan, events.Flowed, events.LoadResumed, events.LoadEnded, SentBeside)

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._standstills: list[tuple[float, float]] = []
        self._last_output = 0.0
        self._confirmed = 0
        self._is_proven = False
        self._rounds_with_streams: set[int] = set()

    def take(self, event: Event) -> Iterator[Said]:
        match event:
            case events.RoundBegan():
                self._standstills, self._last_output, self._confirmed = [], event.at, 0
            case events.LoadResumed():
                self._last_output = event.at
            case events.Flowed():
                if event.last_output - self._last_output > FREEZE_S:
                    yield from self._note_standstill(self._last_output, event.last_output)
                self._last_output = max(self._last_output, event.last_output)
                if event.newest_served:
                    self._rounds_with_streams.add(self.view.round.number)
            case SentBeside() if self.froze(event):
                self._confirmed += 1
                if self._confirmed == CONFIRMATIONS:
                    self._is_proven = True
                    yield from self._file(event)
            case SentBeside():
                yield Excused("long-prefill" if _scales_like_prefill(event) else "not-lasting")
            case events.LoadEnded():
                for start, end in self._longest_standstills():
                    newcomers = self._newcomers(start, end)
                    if newcomers and end - start <= self._explained_s(newcomers):
                        yield Excused("long-prefill")

    def _note_standstill(self, start: float, end: float) -> Iterator[Said]:
        if self.view.windows.disturbing(start, end):
            yield Excused("action-window")
        elif len(self._standstills) < _MOST_KEPT:
            self._standstills.append((start, end))

    def froze(self, trial: SentBeside) -> bool:
        suspect = SentOp(trial.suspect.op, trial.suspect.row, trial.size, cost_of(trial.suspect.op, trial.size))
        return trial.bystander.longest_gap > self._explained_s([suspect]) and not _scales_like_prefill(trial)

    def _file(self, trial: SentBeside) -> Iterator[Said]:
        seen = (
            f"every stream stood still for {trial.standstill_s:.1f} s after a request of {trial.size:,} bytes; "
            f"sent again beside one stream, it stopped that twice more, last for {trial.bystander.longest_gap:.1f} s"
        )
        promise = "A request delays the others by no more than its prefill."
        symptom = Symptom("slowdown", "freeze", "One request freezes all the others", promise, seen)
        suspect = SentOp(trial.suspect.op, trial.suspect.row, trial.size)
        traffic = [SentOp(trial.bystander.op, trial.bystander.row), suspect]
        yield Occurrence(symptom, suspect.row.sent, suspect, trial.suspect, traffic)

    def coverage(self) -> Iterator[Coverage]:
        if self.view.profile.probes:
            yield covered(NO_FREEZE, len(self._rounds_with_streams))
        else:
            yield covered(NO_FREEZE, 0, "the profile has probes: false")

    def questions(self, now: float) -> Iterator[Question]:
        """About the longest standstill that no prefill explains, and the largest request that came just before it."""
        if not self.view.round.load_ended or self._is_proven:
            return
        for start, end in self._longest_standstills():
            newcomers = self._newcomers(start, end)
            if newcomers and end - start > self._explained_s(newcomers):
                # Parsing and decoding a body take time by its bytes, however few tokens it comes to.
                yield DoesItFreezeOthers(max(newcomers, key=lambda request: request.size), end - start)
                return

    def _longest_standstills(self) -> list[tuple[float, float]]:
        return sorted(self._standstills, key=lambda span: span[1] - span[0], reverse=True)[:_MOST_EXAMINED]

    def _newcomers(self, start: float, end: float) -> list[SentOp]:
        """The requests that had no output yet when a standstill began. Empty if no stream waited through it."""
        recent = self.view.traffic.since(start - _SLACK_S)
        around = [request for request in recent if request.row.sent < start + _SLACK_S]
        waiting = (request for request in around if (request.row.end or end) > end - _SLACK_S)
        if not any(promises_of(request.op).streamed for request in waiting):
            return []
        return [request for request in around if (request.row.first or end) > start]

    def _explained_s(self, requests: list[SentOp]) -> float:
        # The logits of a whole prompt were our own wish, and no idle speed says how long they may take.
        if any(request.op.scores_from for request in requests):
            return inf
        baseline = self.view.baseline
        prefilled = [request.prompt_tokens for request in requests if not 400 <= request.row.status < 500]
        return FREEZE_S + _FREEZE_GAPS * baseline.gap_s + prefill_s(prefilled, baseline) / SAFETY
