"""Stalls that the stored timings of a request show, and that nobody looked into while it was open.

`silence.py` watches open requests, and pauses the load to see whether a silent one is lost. What it did not notice, or
had more patience for, would be gone for good. So each request is also held to the patience when it ends, by its longest
gap. That is how `loadchaos judge` finds a stall that the run missed.

No trial can follow by then. So it is an error only where the profile's own `patience` is broken, and otherwise a
warning, and only if a newer request was served meanwhile.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable

from loadchaos.checks.liveness.silence import SNAPSHOT_S, stalled, starved
from loadchaos.data import events
from loadchaos.data.events import Event, Silence
from loadchaos.data.exchange import Gap
from loadchaos.data.finding import Confidence, SentOp
from loadchaos.judge.check import Excused, Occurrence, Said, ServerCheck
from loadchaos.judge.patience import Allowance, prefill_s
from loadchaos.judge.view import View

_SLACK_S = 3 * SNAPSHOT_S
"""The watch on open requests notices a silence within this long, and is left to judge it."""
_MOST_REPORTS = 6000
"""Ten minutes of one worker's reports."""


class Gaps(ServerCheck):
    reads = (events.Ended, events.Flowed, events.FellSilent, events.MovedAgain, events.RoundBegan)

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._watched: set[str] = set()
        """The open requests for which the load was paused."""
        self._served: deque[tuple[float, float]] = deque(maxlen=_MOST_REPORTS)
        """Moments, each with the time at which the newest request that had been served by then was sent."""
        self._lenience = 1.0

    def take(self, event: Event) -> Iterable[Said]:
        match event:
            case events.Ended():
                return self._judge(event)
            case events.Flowed():
                self._served.append((event.at, self.view.traffic.newest_served))
            case events.FellSilent():
                self._watched.update(silence.key for silence in event.silences)
            case events.MovedAgain():
                self._lenience *= 2
            case events.RoundBegan():
                self._lenience = 1.0
        return ()

    def _judge(self, ended: events.Ended) -> list[Said]:
        row, gap = ended.row, ended.gap
        if row.key in self._watched:
            self._watched.remove(row.key)
            return []
        # A wait for the first token that ends in a reply was a wait in a queue, which is no fault.
        if row.outcome == "cancelled" and not row.chunks:
            gap = Gap(row.sent, ended.at, 0)
        if gap is None or row.probe:
            return []
        request = self.view.traffic.ended[-1]
        # Few gaps get past this, which spares the others a look at all of the traffic.
        if gap.until - gap.since <= self._patience_s(request, gap, backlog_s=0) + _SLACK_S:
            return []
        if self.view.windows.allowing("silence", gap.since, gap.until):
            is_ours = self.view.windows.tester_pause(gap.since, gap.until) is not None
            return [Excused("tester-paused" if is_ours else "action-window")]
        return self._stall(request, gap)

    def _stall(self, request: SentOp, gap: Gap) -> list[Said]:
        view, is_overtaken = self.view, self._was_overtaken(gap)
        is_promised = bool(gap.chunks and view.profile.patience.token_gap)
        if not (is_overtaken or is_promised):
            return [Excused("long-prefill" if gap.chunks else "waited-in-queue")]
        prompts = [other.prefill_work for other in view.traffic.since(gap.since - SNAPSHOT_S)]
        allowed_s = self._patience_s(request, gap, prefill_s([*prompts, request.prefill_work], view.baseline))
        if gap.until - gap.since <= allowed_s + _SLACK_S:
            return [Excused("long-prefill")]
        silence = Silence(request.row.key, gap.until - gap.since, allowed_s, gap.chunks, overtaken=is_overtaken)
        confidence: Confidence = "certain" if is_promised else "hint"
        if request.row.chunks > gap.chunks or request.row.outcome == "completed":
            symptom = starved(silence, confidence)
        else:
            symptom = stalled(silence, confidence)
        return [Occurrence(symptom, gap.since + allowed_s, request)]

    def _patience_s(self, request: SentOp, gap: Gap, backlog_s: float) -> float:
        view, row, patience = self.view, request.row, self.view.profile.patience
        flowing_s = (row.end or 0) - (row.first or 0) - (gap.until - gap.since)
        own_gap_s = 0.0
        if row.chunks:
            own_gap_s = max(0.0, flowing_s) / row.chunks
        allowance = Allowance(patience, view.baseline, backlog_s, own_gap_s, view.round.token_cost_s)
        if gap.chunks:
            allowed_s, is_the_profiles = allowance.token_gap_s, bool(patience.token_gap)
        else:
            allowed_s, is_the_profiles = allowance.first_token_s, bool(patience.first_token)
        allowed_s += allowance.unseen_generation_s(request.op)
        if not is_the_profiles:
            allowed_s *= self._lenience
        return allowed_s

    def _was_overtaken(self, gap: Gap) -> bool:
        """Whether a request that was sent in the gap was served before the gap's last moments."""
        reports = bisect_right(self._served, gap.until - _SLACK_S, key=lambda report: report[0])
        return reports > 0 and self._served[reports - 1][1] > gap.since + SNAPSHOT_S
