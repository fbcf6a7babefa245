"""One round: the load, with the judge's questions answered as they come, and then the probes of the idle server."""

from dataclasses import dataclass

import trio

from loadchaos.check.server.ledger import Occurrence
from loadchaos.data import events, questions
from loadchaos.data.record import Round
from loadchaos.drive.messages import Abort, Steer
from loadchaos.experiments import canaries, controls, freeze, idle, liveness, recovery, release, silence
from loadchaos.plan import schedule
from loadchaos.plan.recipe import Recipe
from loadchaos.pool.pool import WorkerPool
from loadchaos.runner.figures import Figures
from loadchaos.runner.recorder import Recorder
from loadchaos.store.history import History
from loadchaos.target.target import Target

_TICK_S, _SCRAPE_EVERY_S = 0.1, 1.0
_GRACE_S, _LONGEST_GRACE_S = 30.0, 1800.0
_CONTROL_BUDGET_S, _CONTROL_SHARE = 30.0, 0.2
"""Controls may take this long after a round, or this share of its load's time."""


@dataclass
class Played:
    outage: Occurrence | None = None
    recovered: bool = False

    @property
    def can_go_on(self) -> bool:
        return self.outage is None or self.recovered


class Rounds:
    def __init__(
        self, target: Target, history: History, pool: WorkerPool, figures: Figures, recorder: Recorder
    ) -> None:
        self.target, self.history, self.pool, self.figures, self.recorder = target, history, pool, figures, recorder
        self._controls_until = 0.0

    async def play(
        self, recipe: Recipe, departures: tuple[events.Departure, ...] = (), *, recover: bool = True
    ) -> Played:
        """`departures` are the cancel probes to make after the load."""
        target, history, now = self.target, self.history, self.history.now()
        number = history.state.round.began.number + 1
        self.figures.begin_round(round := Round(number, recipe.kind, recipe.label, now, now, now, recipe.ingredients))
        history.append(
            events.RoundBegan(
                now, number, recipe.kind, recipe.sends_invalid, not recipe.workloads, self._grace_s(recipe)
            )
        )
        target.status.phase = (
            recipe.label if recipe.kind == "load" and number == 1 else f"round {number}: {recipe.label}"
        )
        try:
            await self._load(recipe, number)
            await self._after_load(round, departures)
        except liveness.ServerDownError:
            self._end_sending()
            await recovery.clear_outage(target, history, self.pool)
        self.end_round()
        outage = history.state.outage
        return Played(outage, recover and outage is not None and await recovery.recover(target, history))

    def observe_server(self) -> None:
        """Put the server's latest gauges and the length of its log into the figures."""
        self.figures.gauges, self.figures.log_lines = self.target.gauges(), self.target.log.lines

    def end_round(self) -> None:
        figures = self.figures
        if round := figures.round:
            self._end_sending()
            self.observe_server()
            figures.close_window()
            seconds = round.load_end - round.start
            ended = events.RoundEnded(self.history.now(), seconds, figures.busiest_worker(seconds), figures.gauges)
            self.history.append(ended)
            self.recorder.write(everything=True)
            figures.round = None

    def _grace_s(self, recipe: Recipe) -> float:
        profile = self.target.profile
        if recipe.kind == "hunt" and profile.chaos.cancel:
            return schedule.duration_s(recipe.load) / 2 + 10 * self.target.baseline.ttft_s
        if recipe.load.requests or not profile.chaos.cancel or recipe.scripts:
            return _LONGEST_GRACE_S
        return profile.patience.drain or _GRACE_S

    async def _load(self, recipe: Recipe, number: int) -> None:
        self.pool.begin(recipe, number, self.history.now(), keeps_replies=self.recorder.keeps_replies)
        is_down = False
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._scrape_gauges)
            if recipe.kind == "load" and self.target.profile.probes:
                nursery.start_soon(canaries.ask_under_load, self.target, self.history)
            try:
                await self._watch_load()
            except liveness.ServerDownError:
                is_down = True  # It is raised outside the nursery, so that it is not wrapped in a group.
            nursery.cancel_scope.cancel()
        if is_down:
            raise liveness.ServerDownError
        self.history.append(events.LoadEnded(self.history.now()))

    async def _scrape_gauges(self) -> None:
        """Only during the load. Some servers notice a disconnect only while nobody asks them anything."""
        while True:
            await self.target.monitor.scrape()
            await trio.sleep(_SCRAPE_EVERY_S)

    async def _watch_load(self) -> None:
        while self.pool.playing:
            with trio.move_on_after(_TICK_S):
                await self.pool.finished.wait()
            liveness.raise_if_down(self.history)
            if not self.pool.sending:
                self._end_sending()
            await self._answer_questions()

    def _end_sending(self) -> None:
        if self.history.state.round.sending_ended is None:
            self.target.status.phase = "waiting for the last replies"
            self.figures.close_window()
            self.history.append(events.SendingEnded(self.history.now()))

    async def _after_load(self, round: Round, departures: tuple[events.Departure, ...]) -> None:
        target, history = self.target, self.history
        target.status.phase = "checking the idle server"
        await liveness.confirm_alive(target, history)
        await target.log.catch_up()
        if not target.profile.probes:
            return
        is_idle = await idle.watch_after_load(target, history)
        await canaries.ask_alone(target, history)
        self._controls_until = history.now() + max(_CONTROL_BUDGET_S, _CONTROL_SHARE * (round.load_end - round.start))
        await self._answer_questions()
        if departures and is_idle:
            await release.probe_cancels(target, history, departures)
        if departures or history.state.ledger.held or history.judge.liveness.is_down:
            await liveness.confirm_alive(target, history)

    async def _answer_questions(self) -> None:
        target, history, pool = self.target, self.history, self.pool
        for question in history.judge.questions(history.now):
            match question:
                case questions.IsItAlive():
                    await liveness.confirm_alive_under_load(target, history, pool)
                case questions.IsItPoisoned():
                    with pool.paused():
                        await canaries.ask_alone(target, history)
                case questions.DoTheyMove():
                    silence.pause_for(history, pool, question.silences)
                case questions.AreTheyLost():
                    await silence.ping_beside_silence(target, history, pool, all_silent=question.all_silent)
                case questions.ResumeLoad():
                    silence.resume(history, pool)
                case questions.EndLoad():
                    pool.tell(Steer("stop"))
                    pool.tell(Abort(question.leave))
                case questions.DoesItHappenAlone():
                    target.status.phase = f"checking whether a {question.code} finding also happens with no other load"
                    await controls.send_controls(target, history, question, self._controls_until)
                case questions.DoesItFreezeOthers():
                    target.status.phase = "checking whether one request made all streams stand still"
                    await freeze.send_beside_a_stream(target, history, question)
