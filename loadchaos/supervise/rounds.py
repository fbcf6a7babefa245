"""One round: load, then calm, then probes."""

from dataclasses import dataclass

import trio

from loadchaos.data.record import Round
from loadchaos.plan import schedule
from loadchaos.plan.recipe import Recipe
from loadchaos.supervise import controls, freeze, recovery, release, vitals
from loadchaos.supervise.canary import Canaries
from loadchaos.supervise.session import Session
from loadchaos.supervise.settle import settle
from loadchaos.supervise.watch import Watch

_GRACE_S, _LONGEST_GRACE_S = 30.0, 1800.0
_CONTROL_BUDGET_S = 30.0


@dataclass
class Played:
    outage: vitals.Down | None
    recovered: bool

    @property
    def can_go_on(self) -> bool:
        return self.outage is None or self.recovered


async def play(
    session: Session, recipe: Recipe, departures: tuple[release.Departure, ...] = (), *, recover: bool = True
) -> Played:
    """`departures` are the cancel probes to make in its calm."""
    now, number = session.now(), session.ledger.round + 1
    session.recorder.begin_round(Round(number, recipe.kind, recipe.label, now, now, now, recipe.ingredients))
    session.phase = recipe.label if recipe.kind == "load" and number == 1 else f"round {number}: {recipe.label}"
    session.logbook.provoked = recipe.sends_invalid
    errors, outage = error_count(session), None
    try:
        canaries = Canaries(session)
        await _load(session, recipe, canaries)
        await _calm(session, canaries, departures)
    except vitals.Down as down:
        outage = down
        await recovery.record_outage(session, down.hit)
    session.recorder.end_sending()
    session.recorder.end_round()
    if outage is None and error_count(session) == errors and recipe.kind == "script":
        session.ledger.healthy_since = session.now()
    return Played(outage, recover and outage is not None and await recovery.recover(session, outage.hit))


def error_count(session: Session) -> int:
    return sum(finding.count for finding in session.ledger.findings if finding.severity == "error")


def _grace_s(session: Session, recipe: Recipe) -> float:
    """How long replies that are under way may go on once the load is over, before their clients leave."""
    if recipe.kind == "hunt" and session.profile.chaos.cancel:
        return schedule.duration_s(recipe.load) / 2 + 10 * session.baseline.ttft_s
    if recipe.load.requests or not session.profile.chaos.cancel or recipe.scripts:
        return _LONGEST_GRACE_S
    return session.profile.patience.drain or _GRACE_S


async def _load(session: Session, recipe: Recipe, canaries: Canaries) -> None:
    session.crew.begin(recipe, session.ledger.round, session.now())
    down = None
    async with trio.open_nursery() as nursery:
        nursery.start_soon(session.monitor.poll)
        if recipe.kind == "load" and session.profile.probes:
            nursery.start_soon(canaries.sing)
        try:
            await Watch(session, recipe, _grace_s(session, recipe), canaries).until_done()
        except vitals.Down as error:
            down = error  # Raised outside the nursery, so that it is not wrapped in a group.
        nursery.cancel_scope.cancel()
    if down:
        raise down


async def _calm(session: Session, canaries: Canaries, departures: tuple[release.Departure, ...]) -> None:
    session.phase = "calm"
    await vitals.confirm_alive(session)
    if not session.profile.probes:
        return
    idle = await settle(session)
    await canaries.examine()
    round = session.recorder.round
    await controls.run_controls(session, max(_CONTROL_BUDGET_S, (round.load_end - round.start) / 5 if round else 0))
    await freeze.control_freeze(session)
    if departures and idle:
        await release.probe_cancels(session, departures)
    if departures or session.ledger.held or session.server.exit or session.monitor.restart:
        await vitals.confirm_alive(session)
