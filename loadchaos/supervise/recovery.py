"""After an outage: recording it, and bringing the server back."""

import trio

from loadchaos.check.server.ledger import Hit
from loadchaos.data.errors import InconclusiveError
from loadchaos.data.record import Incident
from loadchaos.drive.messages import Abort, Steer
from loadchaos.plan import probes
from loadchaos.supervise.session import Session

_RETRY_S = 0.25


async def clear_the_air(session: Session, *, blame: bool) -> None:
    """Stop the load and leave every open request."""
    session.crew.tell(Steer("stop"))
    session.crew.tell(Abort(blame=blame))
    session.prober.leave_all()
    with trio.move_on_after(2):
        while session.crew.playing or session.prober.busy:
            await trio.sleep(0.02)


async def record_outage(session: Session, hit: Hit) -> None:
    await clear_the_air(session, blame=True)
    session.ledger.absorb(hit)
    session.recorder.flush(everything=True)


async def recover(session: Session, hit: Hit) -> bool:
    """Bring the server back after an outage, if that is possible and allowed."""
    came_back = session.monitor.restart is not None and not session.server.exit
    if session.restarts >= session.profile.target.max_restarts or not (came_back or session.server.can_restart):
        return False
    session.restarts += 1
    began = session.now()
    await restart(session, by_itself=came_back)
    took = f"{session.now() - hit.at:.1f} s after the {hit.symptom.code}"
    text = (
        f"Came back by itself, {took}" if came_back else f"Restarted in {session.now() - began:.1f} s; serving {took}"
    )
    session.recorder.append(Incident(session.now(), "restart", text))
    session.say(text)
    return True


async def restart(session: Session, *, by_itself: bool = False) -> None:
    """Restart the server and wait until it generates."""
    session.phase = "restarting the server"
    if not by_itself:
        await session.server.restart()
    within_s = session.profile.target.ready_timeout
    with trio.move_on_after(within_s) as waiting:
        while not (await session.prober.ask(probes.ping(session.baseline), within_s)).answered:
            if session.server.exit:
                raise InconclusiveError(f"the restarted server {session.server.exit} at its first request")
            await trio.sleep(_RETRY_S)
    if waiting.cancelled_caught:
        raise InconclusiveError(f"the restarted server did not generate within {within_s:g} s")
    session.monitor.forget()
    session.logbook.forget()
    session.ledger.forget_held()
    session.logbook.watching, session.ledger.healthy_since = True, session.now()
