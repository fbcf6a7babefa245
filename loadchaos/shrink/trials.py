"""Sending a script to a healthy server, again and again, to see whether one finding comes back."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import trio
from msgspec.structs import replace

from loadchaos.check.server.ledger import OTHER_CAUSES
from loadchaos.check.server.liveness import answered
from loadchaos.check.server.release import can_watch
from loadchaos.data.errors import InconclusiveError
from loadchaos.data.events import TrialBegan
from loadchaos.data.finding import Finding, SentOp
from loadchaos.data.op import Op
from loadchaos.data.profile import Chaos, Load, Script
from loadchaos.data.progress import Progress
from loadchaos.experiments import baseline, liveness, recovery
from loadchaos.plan.recipe import first_recipe
from loadchaos.profile.load import Loaded
from loadchaos.runner.rounds import Rounds
from loadchaos.runner.wiring import Show, open_rounds
from loadchaos.shrink.script import culprit_of

_NEEDS_RESTART = (
    "give it --set target.launch=COMMAND or --set target.restart=COMMAND, or --allow-commands if the run recorded one"
)
_WHOLE_SERVER = ("crash", "hang", "orphan", "poisoned")
_NOT_ABOUT_THE_BODY = (401, 402, 403, 429)
_ORPHANS_END_S = 30.0
_QUIET_S = 1.5
"""llama.cpp notices a disconnect only in a second with no other request."""


class CannotRestartError(InconclusiveError):
    pass


def is_same(found: Finding, wanted: Finding) -> bool:
    """Without a log, one crash cannot be told from another; with one, the traceback must match."""
    logged = found.cause_is_logged and wanted.cause_is_logged
    any_cause = wanted.cause == OTHER_CAUSES or (wanted.code in _WHOLE_SERVER and not logged)
    # A missed `expect` names its workload after the key, and a replay's steps are in none.
    causes = {each.cause.partition(" ")[0] if each.code == "slo" else each.cause for each in (found, wanted)}
    return found.code == wanted.code and (any_cause or len(causes) == 1)


def _was_refused(request: SentOp) -> bool:
    op, status = request.op, request.row.status
    is_its_own_fault = (op.expect.invalid or op.may_refuse) and status not in _NOT_ABOUT_THE_BODY
    return status != op.expect.status and (request.row.outcome == "shed" or (status >= 300 and not is_its_own_fault))


class Trials:
    def __init__(self, rounds: Rounds, wanted: Finding) -> None:
        self._rounds, self._wanted = rounds, wanted
        self.target, self.history = rounds.target, rounds.history
        self._culprit = culprit_of(wanted)
        self.count = 0
        self.label = ""

    async def attempt(self, steps: list[Op], within_s: float = float("inf")) -> Finding | None:
        """The finding as it showed this time, if it did."""
        await self._make_healthy()
        self.history.append(TrialBegan(self.history.now()))
        self.count += 1
        recipe = replace(first_recipe(self.target.profile, self.target.baseline), kind="script", label=self.label)
        with trio.move_on_after(within_s) as limit:
            await self._rounds.play(replace(recipe, scripts=[Script(steps, "trial")]), recover=False)
        if limit.cancelled_caught:
            await recovery.leave_everything(self.target, self._rounds.pool, blame=False)
            with suppress(liveness.ServerDownError):
                await liveness.confirm_alive(self.target, self.history)
            return None
        return next((each for each in self.history.judge.findings() if is_same(each, self._wanted)), None)

    def refusal(self) -> str:
        """Why the last trial says nothing about the finding; empty if the server took its requests."""
        state = self.history.state
        sent = [each for each in state.traffic.ended if each.row.round == state.round.began.number]
        answered = [each for each in sent if not each.row.probe and each.row.status]
        refused = list(filter(_was_refused, answered))
        # Some requests of a busy script may be shed, unless it is the one that showed the finding.
        if len(refused) <= len(answered) / 2 and not any(each.op.name == self._culprit for each in refused):
            return ""
        statuses = ", ".join(map(str, sorted({each.row.status for each in refused})))
        return f"the server refused {len(refused)} of {len(answered)} requests (HTTP {statuses})"

    async def _make_healthy(self) -> None:
        target, state, verdict = self.target, self.history.state, self.history.judge.liveness
        has_leaked = state.gauges.stuck or any(code == "leak" for code, _ in state.ledger.cases)
        if verdict.is_down or (target.process.can_restart and has_leaked):
            if not (verdict.came_back_by_itself or target.process.can_restart or await self._answers_again()):
                raise CannotRestartError(f"the server is down, and the next trial needs it restarted: {_NEEDS_RESTART}")
            by_itself = verdict.came_back_by_itself or not target.process.can_restart
            await recovery.restart(target, self.history, by_itself=by_itself)
        elif state.gauges.stuck and can_watch(state):
            # Each scrape lowers what is known to be stuck, as the orphans of the last trial run to their end.
            with trio.move_on_after(_ORPHANS_END_S):
                while await target.monitor.scrape() and state.gauges.stuck:
                    await trio.sleep(_QUIET_S)
                    await liveness.ping(target)

    async def _answers_again(self) -> bool:
        """Something else may restart it, such as a container's restart policy."""
        if any(finding.code == "poisoned" for finding in self.history.judge.findings()):
            return False
        with trio.move_on_after(5):
            while not await self.target.monitor.is_ready():
                await trio.sleep(0.25)
            return answered(await liveness.ping(self.target))
        return False


@asynccontextmanager
async def open_trials(loaded: Loaded, wanted: Finding, steps: list[Op], show: Show) -> AsyncIterator[Trials]:
    """The baseline is learned anew: this may be another server, or another version of it."""
    profile = replace(
        loaded.profile, mode="load", workloads=[], scripts=[Script(steps)], load=Load(), chaos=Chaos(), findings=[],
        require=[], slo=[], probes=True,
    )  # fmt: skip

    trials = None

    def show_search(progress: Progress) -> None:
        """The state of the search; each trial's own phases and findings would be noise."""
        phase = trials.label if trials and trials.label else progress.phase
        show(replace(progress, phase=phase, findings=[]))

    async with open_rounds(replace(loaded, profile=profile), show_search) as rounds:
        target, history = rounds.target, rounds.history
        try:
            await baseline.learn(target, history, rounds.pool)
        except liveness.ServerDownError:
            await recovery.clear_outage(target, history, rounds.pool)
            seen = history.state.outage.symptom.seen if history.state.outage else "it is down"
            raise InconclusiveError(f"the server is not healthy ({seen}): {_NEEDS_RESTART}") from None
        except InconclusiveError as error:
            if wanted.code in _WHOLE_SERVER and not target.process.can_restart:
                raise InconclusiveError(f"{error}\nIf the {wanted.code} left it so, {_NEEDS_RESTART}") from None
            raise
        if not target.canaries and wanted.code == "poisoned":
            raise InconclusiveError(f"the server gets small requests wrong already: {_NEEDS_RESTART}")
        await rounds.pool.wait_until_ready()
        yield (trials := Trials(rounds, wanted))
