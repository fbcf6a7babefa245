"""Requests that make no progress. Silence is judged against the neighbours, so a moving queue is not a stall.

Twice a second, each open request is held to its patience (`judge/patience.py`). One that is overdue while newer ones
are served becomes a suspect, and the load is paused so that it gets its turn. If it then moves, it was starved. If it
stays silent while a ping is answered, it is lost. If the ping stays unanswered too, the whole server may hang.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from loadchaos.apis import promises_of
from loadchaos.checks.liveness.alive import HANG_S
from loadchaos.data import events
from loadchaos.data.coverage import Check, Coverage
from loadchaos.data.events import Event, Silence
from loadchaos.data.exchange import Exchange, answered
from loadchaos.data.finding import Confidence, SentOp, Symptom
from loadchaos.data.questions import AreTheyLost, DoTheyMove, EndLoad, Question, ResumeLoad
from loadchaos.judge.check import (
    Chance,
    Excused,
    Occurrence,
    Said,
    ServerCheck,
    covered,
)
from loadchaos.judge.patience import Allowance
from loadchaos.judge.rates import ANY_CHECK
from loadchaos.judge.tolerances import FREEZE_S
from loadchaos.judge.view import View

KEEPS_MOVING = Check("Every request makes progress", "stalled", "no request was waited for to its end")
SNAPSHOT_S = 0.5
"""Workers report their open streams this often, so what is known of a stream is up to this old."""
_MORE_THAN_PINGS = 256
"""A count of prompt tokens that the pings after a silence cannot explain."""


@dataclass(frozen=True)
class _Open:
    """An open request of the load, as it stands."""

    request: SentOp
    silence: Silence

    @property
    def overdue(self) -> bool:
        return self.silence.lasted_s > self.silence.allowed_s

    @property
    def shows_each_token(self) -> bool:
        return _shows_each_token(self.silence)


def _shows_each_token(silence: Silence) -> bool:
    return silence.chunks > 0 and not silence.may_be_held_back


def _patience_for_all_s(requests: list[_Open]) -> float:
    """How long the whole server may be silent. A stream that shows each token is the best witness of that."""
    of_streams = [request.silence.allowed_s for request in requests if request.shows_each_token]
    if of_streams:
        return min(of_streams)
    return max((request.silence.allowed_s for request in requests), default=0)


def _may_soon_be_lost(request: _Open, allowance: Allowance) -> bool:
    """Whether it is overdue, or others have overtaken it and its patience will soon be over."""
    silence = request.silence
    left_s = silence.allowed_s - silence.lasted_s
    return request.overdue or (silence.overtaken and silence.lasted_s > 1 and left_s < 2 * allowance.first_token_s)


def stalled(silence: Silence, confidence: Confidence = "certain") -> Symptom:
    where = f"after chunk {silence.chunks}" if silence.chunks else "before any output"
    promise, seen = f"Progress within {silence.allowed_s:.1f} s.", f"none for {silence.lasted_s:.1f} s {where}"
    title = "A request made no progress"
    if silence.overtaken:
        title += " while others were served"
    return Symptom("stalled", "silent", title, promise, seen, confidence, where)


def starved(silence: Silence, confidence: Confidence) -> Symptom:
    beside = " while others were served" if silence.overtaken else ""
    title = f"A stream stood still{beside}, and then went on"
    return replace(stalled(silence, confidence), cause="starved", title=title)


class Silences(ServerCheck):
    reads = (
        events.RoundBegan, events.RoundEnded, events.FellSilent, events.MovedAgain, events.StayedSilent,
        events.LoadResumed, events.LoadCleared, events.Finished, events.Scraped,
    )  # fmt: skip

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self.suspects: dict[str, tuple[Silence, Occurrence]] = {}
        """While there are any, the load is paused."""
        self._lost: list[Occurrence] = []
        """The suspects that stayed silent. The next look at the gauges may still show a prefill to be the cause."""
        self._lenience = 1.0
        self._looked_at = 0.0
        self._watched = 0
        self._prompted: float | None = None
        """The server's count of prompt tokens, when all of it stayed silent before the suspects' first tokens."""

    def take(self, event: Event) -> Iterator[Said]:
        match event:
            case events.RoundBegan():
                self._lenience = 1.0
            case events.RoundEnded():
                self._watched += self.view.round.outcomes["completed"]
                yield from self._give_up_suspects()
            case events.FellSilent():
                for silence in event.silences:
                    self._suspect(silence, event.at)
            case events.MovedAgain():
                yield from self._moved_again()
            case events.StayedSilent():
                yield from self._stayed_silent(event)
            case events.Scraped() if event.gauges:
                self._excuse_a_long_prefill(event.gauges.prompted or 0)
            case events.LoadResumed() | events.LoadCleared() | events.Finished():
                yield from self._give_up_suspects()

    def _give_up_suspects(self) -> list[Occurrence]:
        lost, self._lost, self._prompted = self._lost, [], None
        self.suspects.clear()
        return lost

    def _suspect(self, silence: Silence, at: float) -> None:
        request = self.view.traffic.open[silence.key]
        traffic = None if self.suspects else self.view.evidence(at - silence.lasted_s + 0.05, silence.key)
        self.suspects[silence.key] = silence, Occurrence(stalled(silence), at, request, traffic=traffic)

    def _moved_again(self) -> Iterator[Said]:
        """The suspects were starved, and not lost. Waiting in a queue before the first token is no fault."""
        # The profile's own limit is a promise, while a derived one only raises a suspicion.
        confidence: Confidence = "certain" if self.view.profile.patience.token_gap else "hint"
        for silence, occurrence in self.suspects.values():
            if self._is_within_patience(silence):
                yield Excused("profile-rule")
            elif silence.chunks:
                occurrence.symptom = starved(silence, confidence)
                yield occurrence
            else:
                yield Excused("waited-in-queue")
        self._lenience *= 2
        self.suspects.clear()

    def _is_within_patience(self, silence: Silence) -> bool:
        """A stored run may be judged with more patience than it had when it gave up on the request."""
        patience = self.view.profile.patience
        limit_s = patience.token_gap if silence.chunks else patience.first_token
        return limit_s is not None and silence.lasted_s <= limit_s

    def _stayed_silent(self, event: events.StayedSilent) -> Iterator[Said]:
        view = self.view
        # If the ping got no reply and there is no token counter, the server may only be full, so this is a warning.
        mid_stream = any(map(_shows_each_token, event.silences))
        proven = event.ping_answered or view.gauges.idle_s(view.baseline) or mid_stream
        is_before_output = not (event.ping_answered or any(silence.chunks for silence in event.silences))
        self._prompted = None
        if is_before_output and view.gauges.last:
            self._prompted = view.gauges.last.prompted
        for silence in event.silences:
            if self._is_within_patience(silence):
                yield Excused("profile-rule")
                continue
            _, occurrence = self.suspects[silence.key]
            occurrence.symptom = stalled(replace(silence, overtaken=silence.overtaken or event.ping_answered))
            if not proven:
                occurrence.excuse = "waited-in-queue"
            self._lost.append(occurrence)
            self._watched += 1
            if occurrence.request:
                yield Chance(ANY_CHECK, occurrence.request)

    def _excuse_a_long_prefill(self, prompted: float) -> None:
        """An engine counts prompts when their step ends, so one slow step looks like a stall until then."""
        if self._prompted is not None and prompted - self._prompted > _MORE_THAN_PINGS:
            title = "The server was silent through a prefill that took far longer than its idle speed explains"
            for occurrence in self._lost:
                occurrence.symptom = replace(occurrence.symptom, cause="prefill", title=title)
                occurrence.excuse = "long-prefill"

    def coverage(self) -> Iterator[Coverage]:
        watched = self._watched
        if not self.view.round.load_ended:
            watched += self.view.round.outcomes["completed"]
        yield covered(KEEPS_MOVING, watched)

    def questions(self, now: float) -> Iterator[Question]:
        round = self.view.round
        if round.load_ended or now - self._looked_at < SNAPSHOT_S or self._is_out_of_date(now):
            return
        self._looked_at, allowance = now, self.view.allowance(now)
        requests = self._open_requests(allowance, now)
        quiet_s = now - self.view.quiet_since(now)
        yield from self._about_overdue(requests, allowance, quiet_s, now)
        if round.sending_ended is not None and now - round.sending_ended > round.began.grace_s:
            yield from self._end_of_grace(requests, allowance, quiet_s)

    def _about_overdue(
        self, requests: list[_Open], allowance: Allowance, quiet_s: float, now: float
    ) -> Iterator[Question]:
        """Pause the load for new suspects. Then ask whether they are lost, or go on if they have all moved."""
        overdue = [request.silence for request in requests if request.overdue]
        all_silent = bool(overdue) and quiet_s > _patience_for_all_s(requests)
        no_more_will_come = bool(self.suspects) or self.view.round.sending_ended is not None
        nothing_else = no_more_will_come and len(overdue) == len(requests)
        new = [silence for silence in overdue if silence.key not in self.suspects]
        if not (all_silent or nothing_else):
            new = [silence for silence in new if silence.overtaken]
        if new:
            yield DoTheyMove(new)
        # A scheduler may let newer requests go first. Those it passed over get the time to be prefilled afterwards.
        had_their_turn = any(silence.chunks for silence in overdue) or quiet_s > allowance.backlog_s + SNAPSHOT_S
        if overdue and (all_silent or (nothing_else and had_their_turn)):
            yield AreTheyLost(all_silent)
        elif self.suspects and not any(self._is_still_suspect(request, now) for request in requests):
            yield ResumeLoad()

    def still_silent(self, ping: Exchange, now: float, *, all_silent: bool) -> list[Silence]:
        """The suspects that a ping has shown to be lost, or to be waiting on a server that does nothing."""
        row, allowance = ping.row, self.view.allowance(now)
        last_output, patience = self.view.quiet_since(now), allowance.patience
        has_lasted = bool(patience.token_gap or patience.first_token) or now - last_output >= HANG_S
        is_hung = all_silent and last_output < row.sent and has_lasted
        if self._is_out_of_date(now) or not (answered(ping) or is_hung):
            return []
        # The ping shows how fast the server is now, and a server that has merely slowed down loses nothing.
        if row.first:
            gap_s = ((row.end or 0) - row.first) / max(1, row.chunks)
            allowance = replace(allowance, gap_s=max(gap_s, allowance.gap_s))
        overdue = [request.silence for request in self._open_requests(allowance, now) if request.overdue]
        return [silence for silence in overdue if silence.key in self.suspects]

    def _is_out_of_date(self, now: float) -> bool:
        """While a worker or the supervisor is paused, streams go on that nobody reports."""
        return any(now - at > events.PAUSE_S for at in self.view.round.reported_at.values())

    def _open_requests(self, allowance: Allowance, now: float) -> list[_Open]:
        counts_from = self.view.windows.silence_counts_from(now)
        load = (request for request in self.view.traffic.open.values() if not request.row.probe)
        return [_Open(request, self._silence_of(request, allowance, counts_from, now)) for request in load]

    def _silence_of(self, request: SentOp, allowance: Allowance, counts_from: float, now: float) -> Silence:
        """How long an open request has been silent, and how long it may be."""
        headway = self.view.round.headway(request.row.key)
        if headway:
            chunks, since = headway.chunks, allowance.last_progress(headway)
            allowed_s, profiles_limit_s = allowance.token_gap_s, allowance.patience.token_gap
        else:
            chunks, since = 0, request.row.sent
            allowed_s, profiles_limit_s = allowance.first_token_s, allowance.patience.first_token
        # No request can be overdue sooner, and reading the bodies of ten thousand requests twice a second is dear.
        unseen_s = 0.0
        if now - since > min(allowance.first_token_s, allowance.token_gap_s, 1) / 2:
            unseen_s = allowance.unseen_generation_s(request.op)
        if headway and unseen_s:
            since = headway.last
        if allowance.idle_s < allowed_s:
            allowed_s += unseen_s
        if not profiles_limit_s:
            allowed_s *= self._lenience
        if headway:
            allowed_s += SNAPSHOT_S
        since = max(since, counts_from)
        overtaken = self.view.traffic.newest_served > since + SNAPSHOT_S
        return Silence(request.row.key, now - since, allowed_s, chunks, bool(unseen_s), overtaken)

    def _is_still_suspect(self, request: _Open, now: float) -> bool:
        """Only progress clears a suspect. Patience that has grown since does not."""
        if request.silence.key not in self.suspects:
            return False
        _, occurrence = self.suspects[request.silence.key]
        return request.overdue or request.silence.lasted_s > now - occurrence.at

    def _end_of_grace(self, requests: list[_Open], allowance: Allowance, quiet_s: float) -> Iterator[Question]:
        """The round's grace is over, so its clients leave, with two exceptions.

        If all streams have just stopped, all stay until that turns out to be a prefill, a freeze or a hang. And a
        request that others have overtaken stays if its patience will soon be over, since it may be lost.
        """
        if quiet_s > SNAPSHOT_S + 10 * self.view.baseline.gap_s:
            may_be_a_freeze = quiet_s < 3 * FREEZE_S
            for waiting in requests:
                if waiting.shows_each_token or (may_be_a_freeze and promises_of(waiting.request.op).streamed):
                    return
        leaving = [request.silence.key for request in requests if not _may_soon_be_lost(request, allowance)]
        if len(leaving) < len(requests):
            yield EndLoad(leaving)
        else:
            yield EndLoad(None)
