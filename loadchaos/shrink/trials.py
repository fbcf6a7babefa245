"""Sending a script to a healthy server, again and again, to see whether one finding comes back."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio
from msgspec.structs import replace

from loadchaos.check.server.ledger import OTHER_CAUSES
from loadchaos.data.errors import InconclusiveError
from loadchaos.data.finding import Finding
from loadchaos.data.op import Op
from loadchaos.data.profile import Chaos, Load, Script
from loadchaos.data.progress import Progress
from loadchaos.plan.recipe import first_recipe
from loadchaos.profile.load import Loaded
from loadchaos.supervise import baseline, recovery, vitals
from loadchaos.supervise.rounds import play
from loadchaos.supervise.session import Session, Show, open_session
from loadchaos.supervise.settle import can_watch, wait_for_release

_NEEDS_RESTART = (
    "give it --set target.launch=COMMAND or --set target.restart=COMMAND, or --allow-commands if the run recorded one"
)
_WHOLE_SERVER = ("crash", "hang", "orphan", "poisoned")
_ORPHANS_END_S = 30.0


class CannotRestartError(InconclusiveError):
    pass


def is_same(found: Finding, wanted: Finding) -> bool:
    """Without a log, one crash cannot be told from another; with one, the traceback must match."""
    logged = wanted.code == "crash" and all(each.title.startswith("The server crashed") for each in (found, wanted))
    any_cause = wanted.cause == OTHER_CAUSES or (wanted.code in _WHOLE_SERVER and not logged)
    return found.code == wanted.code and (any_cause or found.cause == wanted.cause)


class Trials:
    def __init__(self, session: Session, wanted: Finding) -> None:
        self.session, self._wanted = session, wanted
        self.count = 0
        self.label = ""
        self._is_down = False

    async def attempt(self, steps: list[Op], within_s: float = float("inf")) -> Finding | None:
        """The finding as it showed this time, if it did."""
        session = self.session
        await self._make_healthy()
        session.ledger.cases.clear()
        self.count += 1
        recipe = replace(first_recipe(session.profile, session.baseline), kind="script", label=self.label)
        with trio.move_on_after(within_s) as limit:
            played = await play(session, replace(recipe, scripts=[Script(steps, "trial")]), recover=False)
        if limit.cancelled_caught:
            await self._abandon()
            return None
        self._is_down = played.outage is not None
        return next((each for each in session.ledger.findings if is_same(each, self._wanted)), None)

    async def _abandon(self) -> None:
        await recovery.clear_the_air(self.session, blame=False)
        try:
            await vitals.confirm_alive(self.session)
        except vitals.Down:
            self._is_down = True

    async def _make_healthy(self) -> None:
        session, monitor = self.session, self.session.monitor
        if self._is_down or (
            session.server.can_restart and (monitor.stuck or "leak" in {c for c, _ in session.ledger.cases})
        ):
            came_back = monitor.restart is not None and not session.server.exit
            if not (came_back or session.server.can_restart or await self._answers_again()):
                raise CannotRestartError(f"the server is down, and the next trial needs it restarted: {_NEEDS_RESTART}")
            await recovery.restart(session, by_itself=came_back or not session.server.can_restart)
        elif monitor.stuck and can_watch(session):
            monitor.stuck = 0
            monitor.stuck = held.requests if (held := await wait_for_release(session, _ORPHANS_END_S)) else 0
        self._is_down, session.ledger.healthy_since = False, session.now()
        session.logbook.forget()

    async def _answers_again(self) -> bool:
        """Something else may restart it, such as a container's restart policy."""
        if any(finding.code == "poisoned" for finding in self.session.ledger.findings):
            return False
        with trio.move_on_after(5):
            while not await self.session.monitor.is_ready():
                await trio.sleep(0.25)
            return await vitals.serves(self.session)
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

    async with open_session(replace(loaded, profile=profile), show_search) as session:
        try:
            await baseline.learn(session)
        except vitals.Down as down:
            raise InconclusiveError(f"the server is not healthy ({down.hit.symptom.seen}): {_NEEDS_RESTART}") from None
        except InconclusiveError as error:
            if wanted.code in _WHOLE_SERVER and not session.server.can_restart:
                raise InconclusiveError(f"{error}\nIf the {wanted.code} left it so, {_NEEDS_RESTART}") from None
            raise
        if not session.canaries and wanted.code == "poisoned":
            raise InconclusiveError(f"the server gets small requests wrong already: {_NEEDS_RESTART}")
        await session.staff(1)
        yield (trials := Trials(session, wanted))
