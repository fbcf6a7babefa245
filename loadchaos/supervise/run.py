"""A whole run, from the first probe to the last write."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path
from typing import TypeVar

import trio

from loadchaos.data.errors import InconclusiveError, LoadchaosError
from loadchaos.profile.load import Loaded
from loadchaos.store.database import FILE_NAME
from loadchaos.store.folder import occupied
from loadchaos.supervise import baseline, process_faults, recovery, vitals
from loadchaos.supervise.campaign import Campaign
from loadchaos.supervise.conclusion import conclude
from loadchaos.supervise.crew import check_descriptor_limit, workers_needed
from loadchaos.supervise.link import THIS_MACHINE, WorkerSource
from loadchaos.supervise.session import Session, Show, open_session

T = TypeVar("T")
Interrupted = Callable[[], Awaitable[None]]
"""Returns when the work should end early."""


async def run(loaded: Loaded, folder: Path, show: Show, interrupted: Interrupted, ray: str | None = None) -> None:
    """Record a run in the folder. When `interrupted` returns, it ends early with all that it saw kept."""

    opened = trio.Event()

    async def interrupted_early() -> None:
        await interrupted()
        if opened.is_set():
            await trio.sleep_forever()  # From then on the session ends itself, with its books closed.

    async def recorded() -> bool:
        async with _workers(loaded, ray) as source, open_session(loaded, show, folder, source) as session:
            opened.set()
            await _supervise(session, interrupted)
        return True

    check_descriptor_limit(loaded.profile)
    with occupied(folder):
        try:
            if not await until(interrupted_early, recorded):
                raise InconclusiveError("interrupted before anything was sent")
        except InconclusiveError:
            if not (folder / FILE_NAME).exists():  # Otherwise its message is in the record.
                raise


def _workers(loaded: Loaded, ray: str | None) -> AbstractAsyncContextManager[WorkerSource]:
    if ray is None:
        return nullcontext(THIS_MACHINE)
    from loadchaos.ray.cluster import ray_workers

    return ray_workers(ray, loaded)


async def until(interrupted: Interrupted, work: Callable[[], Awaitable[T]]) -> T | None:
    """The work's result, or None if it was interrupted."""
    result = None

    async def race() -> None:
        nonlocal result
        async with trio.open_nursery() as nursery:

            async def watch() -> None:
                await interrupted()
                nursery.cancel_scope.cancel()

            nursery.start_soon(watch)
            result = await work()
            nursery.cancel_scope.cancel()

    await _ungrouped(race)
    return result


async def _ungrouped(work: Callable[[], Awaitable[T]]) -> T:
    """Await work that has nurseries, and raise an error of ours as itself rather than in a group."""
    try:
        return await work()
    except BaseExceptionGroup as group:
        leaves = list(_leaves(group))
        if all(isinstance(leaf, LoadchaosError) for leaf in leaves):
            raise leaves[0] from None
        raise


def _leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from _leaves(inner)
    else:
        yield error


async def _supervise(session: Session, interrupted: Interrupted) -> None:
    run, complete = session.run, None
    try:
        if (complete := await until(interrupted, lambda: _test(session))) is None:
            run.state = "interrupted"
            run.doubts.append("the run was interrupted")
    except InconclusiveError as error:
        run.doubts.append(str(error))
    finally:
        # A worker's death cancels this task from outside, and the books must be closed then too.
        with trio.CancelScope(shield=True):
            await _close(session, complete=bool(complete))


async def _test(session: Session) -> bool:
    """Returns whether the run went its whole way."""
    try:
        await baseline.learn(session)
    except vitals.Down as down:
        await recovery.record_outage(session, down.hit)
        alive = False
    else:
        await session.staff(workers_needed(session.profile, session.baseline, session.source.cpus))
        await (campaign := Campaign(session)).run()
        alive = campaign.alive
    for fault in session.profile.chaos.processes if alive else ():
        await process_faults.inject(session, fault)
    if not alive:
        session.untested(f"all that was planned after {session.now():.0f} s: the server was down")
        session.ledger.refresh(everything=True)
        if all(finding.severity == "warning" for finding in session.ledger.findings):
            session.run.doubts.append("the server went down before the run was over")
    return alive


async def _close(session: Session, *, complete: bool) -> None:
    run, recorder = session.run, session.recorder
    session.phase, session.logbook.watching = "finishing", False
    if lost := [link.name for link in session.links if link.lost]:
        run.state = "interrupted"
        run.doubts.append(f"{lost[0]} died; that is the tester's fault, not the server's")
    else:
        await recovery.clear_the_air(session, blame=False)
    recorder.abandon_open_requests()
    if session.server.exit and session.ledger.held and not lost:
        try:
            vitals.raise_if_known_dead(session)
        except vitals.Down as down:
            session.ledger.absorb(down.hit)
    session.ledger.release(before=session.now() + 1)
    recorder.end_round()
    conclude(session, complete=complete)
    if run.state == "running" and (complete or run.doubts or session.ledger.cases):
        run.state = "finished"
    recorder.flush(everything=True)
    session.show()
