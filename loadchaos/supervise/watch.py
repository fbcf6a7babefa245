"""Watching a load while it runs: for death, for silence, and for a run that is only failing."""

from dataclasses import dataclass

import trio
from msgspec.structs import replace

from loadchaos.check.server import silence
from loadchaos.check.server.ledger import Hit
from loadchaos.data.finding import SentOp
from loadchaos.data.record import Incident
from loadchaos.drive.messages import Abort, Steer
from loadchaos.plan import probes
from loadchaos.plan.recipe import Recipe
from loadchaos.supervise import settle, vitals
from loadchaos.supervise.canary import Canaries
from loadchaos.supervise.session import Session

_TICK_S, _CENSUS_S = 0.1, 0.5
_UNANSWERED_S, _HOLD_S = 0.7, 3.0
_HOPELESS_FAILURES, _WRONG_CANARIES = 30, 3


@dataclass
class Silence:
    visit: SentOp
    lasted_s: float
    allowed_s: float
    chunks: int
    overtaken: bool
    held_back: bool

    @property
    def overdue(self) -> bool:
        return self.lasted_s > self.allowed_s


class Watch:
    def __init__(self, session: Session, recipe: Recipe, grace_s: float, canaries: Canaries) -> None:
        self._session, self._recipe, self._grace_s, self._canaries = session, recipe, grace_s, canaries
        self._suspects: dict[str, Hit] = {}
        """While there are any, the load is paused."""
        self._lenience = 1.0
        self._checked_at = self._stopped_at = 0.0
        self._orphaned = False

    async def until_done(self) -> None:
        session, census_at = self._session, 0.0
        while session.crew.playing:
            with trio.move_on_after(_TICK_S):
                await session.crew.finished.wait()
            vitals.raise_if_known_dead(session)
            if not session.crew.sending and not self._stopped_at:
                self._stopped_at, session.phase = session.now(), "waiting for the last replies"
                session.recorder.end_sending()
            await self._look_into_failures()
            if self._canaries.wrong_in_a_row >= _WRONG_CANARIES:
                session.crew.tell(Steer("pause"))
                await self._canaries.examine()
                session.crew.tell(Steer("pause" if self._suspects else "resume"))
            if session.now() - census_at > _CENSUS_S and session.crew.playing:
                census_at = session.now()
                await self._look_into_silence()
                if not self._recipe.workloads and not self._orphaned:
                    self._orphaned = settle.finds_orphan_under_script(session)

    async def _look_into_failures(self) -> None:
        session = self._session
        pulse, now, tally = session.recorder.pulse, session.now(), session.recorder.pulse.tally
        if session.ledger.held:
            session.ledger.release(before=min(session.recorder.traffic.newest_served, now - _HOLD_S))
        if (
            tally.failed >= _HOPELESS_FAILURES
            and not tally.completed
            and self._recipe.kind == "load"
            and not tally.ttft
        ):
            session.crew.tell(Steer("stop"))
        since = pulse.unanswered_since
        if since is None or now - since < _UNANSWERED_S or now - self._checked_at < _HOLD_S:
            return
        if now - pulse.last_output > _UNANSWERED_S:
            result = await session.prober.ask(probes.ping(session.baseline), _HOLD_S)
            if not result.answered and not result.timed_out and session.now() - pulse.last_output > _UNANSWERED_S:
                session.crew.tell(Steer("pause"))
                await trio.sleep(_CENSUS_S / 2)  # For the workers to report what is still open.
                await vitals.confirm_alive(session)
                session.crew.tell(Steer("pause" if self._suspects else "resume"))
            self._checked_at = session.now()

    def _silences(self, allowance: silence.Allowance) -> list[Silence]:
        session = self._session
        traffic, moving, now = session.recorder.traffic, session.recorder.pulse.headway(), session.now()
        found = []
        for key, visit in traffic.open.items():
            if not visit.row.probe:
                headway = moving.get(key)
                since, allowed_s = allowance.silent_since(visit, headway), allowance.silence_s(visit, headway)
                chunks, overtaken = headway.chunks if headway else 0, traffic.newest_served > since + _CENSUS_S
                # The census of streams is up to half a second old.
                allowed_s = allowed_s * self._lenience + (_CENSUS_S if headway else 0)
                found.append(
                    Silence(visit, now - since, allowed_s, chunks, overtaken, allowance.may_be_held_back(visit))
                )
        return found

    async def _look_into_silence(self) -> None:
        session, allowance = self._session, self._session.allowance()
        silences = self._silences(allowance)
        overdue = [each for each in silences if each.overdue]
        telling = [each.allowed_s for each in silences if each.chunks and not each.held_back]
        patience_s = min(telling) if telling else max((each.allowed_s for each in silences), default=0)
        quiet_s = session.now() - session.recorder.pulse.last_output
        all_silent = bool(overdue) and quiet_s > patience_s
        nothing_else = len(overdue) == len(silences) and bool(self._suspects or self._stopped_at)
        for each in overdue:
            if (each.overtaken or all_silent or nothing_else) and each.visit.row.key not in self._suspects:
                self._suspect(each)
        # A scheduler may let newer requests go first. Those it passed over get the time to be prefilled afterwards.
        had_their_turn = any(each.chunks for each in overdue) or quiet_s > allowance.backlog_s + _CENSUS_S
        if overdue and (all_silent or (nothing_else and had_their_turn)):
            await self._judge_silence(all_silent=all_silent)
        elif self._suspects and not any(self._is_still_suspect(each) for each in silences):
            self._acquit()
        if self._stopped_at and session.now() - self._stopped_at > self._grace_s:
            self._leave_the_rest(silences, allowance)

    def _leave_the_rest(self, silences: list[Silence], allowance: silence.Allowance) -> None:
        """The grace is over. Only a silence that is about to tell something is worth more waiting."""
        session = self._session
        quiet_s = session.now() - session.recorder.pulse.last_output
        if quiet_s > _CENSUS_S + 10 * session.baseline.gap_s and any(
            (each.chunks and not each.held_back) or (each.visit.op.streamed and quiet_s < 3 * silence.FREEZE_S)
            for each in silences
        ):
            return  # It will turn out to be a prefill, a freeze or a hang.
        worth_s = 2 * allowance.first_token_s
        spared = {
            each.visit.row.key
            for each in silences
            if each.overdue or (each.overtaken and each.lasted_s > 1 and each.allowed_s - each.lasted_s < worth_s)
        }
        session.crew.tell(Steer("stop"))
        others = [each.visit.row.key for each in silences if each.visit.row.key not in spared]
        session.crew.tell(Abort(others if spared else None))

    def _is_still_suspect(self, each: Silence) -> bool:
        """Only progress clears a suspect. Patience that has grown since does not."""
        hit = self._suspects.get(each.visit.row.key)
        return hit is not None and (each.overdue or each.lasted_s > self._session.now() - hit.at)

    def _suspect(self, each: Silence) -> None:
        session, row = self._session, each.visit.row
        if not self._suspects and not self._stopped_at:
            session.crew.tell(Steer("pause"))
            session.recorder.append(Incident(session.now(), "pause", f"Load paused: request {row.key} is silent"))
        began = session.now() - each.lasted_s
        traffic = None if self._suspects else session.ledger.evidence(began + 0.05, row.key)
        symptom = silence.stalled(each.lasted_s, each.allowed_s, each.chunks)
        self._suspects[row.key] = Hit(symptom, session.now(), each.visit, traffic=traffic)

    def _acquit(self) -> None:
        """The suspects moved again by themselves: they were starved, not lost."""
        for hit in self._suspects.values():
            if hit.symptom.where != "before any output":
                # The profile's own limit is a promise; a derived one only raises a suspicion.
                confidence = "certain" if self._session.profile.patience.token_gap else "hint"
                title = "A stream stood still while others were served, and then went on"
                hit.symptom = replace(hit.symptom, cause="starved", title=title, confidence=confidence)
                self._session.ledger.add(hit)
        self._lenience *= 2
        self._resume()

    def _resume(self) -> None:
        self._suspects.clear()
        self._session.crew.tell(Steer("resume"))

    async def _judge_silence(self, *, all_silent: bool) -> None:
        """Nothing else is moving. If a fresh request is served, the silent ones are lost; if not, the server is."""
        session, pulse = self._session, self._session.recorder.pulse
        asked_at = session.now()
        result = await session.prober.ask(probes.ping(session.baseline), max(_HOLD_S, 10 * session.baseline.ttft_s))
        await trio.sleep(2 * _CENSUS_S)
        row = result.exchange.row
        gap_s = ((row.end or 0) - row.first) / max(1, row.chunks) if row.first else 0
        allowance = session.allowance()
        silences = self._silences(replace(allowance, gap_s=max(gap_s, allowance.gap_s)))
        lost = [each for each in silences if each.overdue and each.visit.row.key in self._suspects]
        if not lost or not (result.answered or (all_silent and pulse.last_output < asked_at)):
            return
        session.crew.tell(Abort([each.visit.row.key for each in lost] if result.answered else None, blame=True))
        # With no answer and no counter, they may all have been slow, unseen, in full slots.
        proven = result.answered or session.monitor.idle_s or any(each.chunks and not each.held_back for each in lost)
        for each in lost:
            hit = self._suspects[each.visit.row.key]
            symptom = silence.stalled(each.lasted_s, each.allowed_s, each.chunks)
            hit.symptom = symptom if proven else replace(symptom, confidence="hint")
            session.ledger.add(hit)
        await trio.sleep(_CENSUS_S / 2)  # For the workers to report that those have ended.
        await vitals.confirm_alive(session)
        pulse.last_output = session.now()
        self._resume()
