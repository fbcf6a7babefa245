"""A whole run, from the first probe to the last write."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path
from typing import Literal, TypeVar

import trio

from loadchaos.data.errors import InconclusiveError, LoadchaosError, UsageError
from loadchaos.data.events import Finished
from loadchaos.experiments import baseline, process_faults, recovery
from loadchaos.experiments.late_features import LateFeatures, may_try_beside_load
from loadchaos.experiments.liveness import ServerDownError
from loadchaos.pool.link import THIS_MACHINE, WorkerSource
from loadchaos.pool.pool import check_descriptor_limit, workers_needed
from loadchaos.profile.load import Loaded
from loadchaos.runner.campaign import Campaign
from loadchaos.runner.gateway import GatewayCampaign
from loadchaos.runner.rounds import Rounds
from loadchaos.runner.wiring import Show, open_rounds
from loadchaos.store.database import FILE_NAME
from loadchaos.store.folder import occupied

T = TypeVar("T")
Interrupted = Callable[[], Awaitable[None]]
"""Returns when the work should end early."""


async def run(loaded: Loaded, folder: Path, show: Show, interrupted: Interrupted, ray: str | None = None) -> None:
    """Record a run in the folder. When `interrupted` returns, it ends early with all that it saw kept."""

    opened = trio.Event()

    async def interrupted_early() -> None:
        await interrupted()
        if opened.is_set():
            await trio.sleep_forever()  # From then on `_supervise` handles it, and completes the record.

    async def recorded() -> bool:
        async with _workers(loaded, ray) as source, open_rounds(loaded, show, folder, source) as rounds:
            opened.set()
            await _supervise(rounds, interrupted)
        return True

    if ray and loaded.profile.upstream.port:
        raise UsageError("--ray: the scripted upstream runs on this machine, with one worker; remove this option")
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


async def _supervise(rounds: Rounds, interrupted: Interrupted) -> None:
    complete, reason, was_interrupted = False, "loadchaos itself failed", True
    try:
        result = await until(interrupted, lambda: _test(rounds))
        complete, was_interrupted = bool(result), result is None
        reason = "the run was interrupted" if was_interrupted else ""
    except InconclusiveError as error:
        reason, was_interrupted = str(error), False
    finally:
        # A worker's death cancels this task from outside, and the record must be completed then too.
        with trio.CancelScope(shield=True):
            rounds.figures.run.state = await _finish(rounds, complete, reason, was_interrupted)
            rounds.recorder.write(everything=True)


async def _test(rounds: Rounds) -> bool:
    """Returns whether the run went its whole way."""
    target, history, pool = rounds.target, rounds.history, rounds.pool
    try:
        put_off = await baseline.learn(target, history, pool, may_put_off=may_try_beside_load(target.profile))
    except ServerDownError:
        await recovery.clear_outage(target, history, pool)
        return False
    await pool.grow_to(workers_needed(target.profile, target.baseline, pool.cpus))
    await pool.wait_until_ready()
    rounds.figures.run.tester.workers = len(pool.links)
    rounds.idle.late = LateFeatures(target, history, pool, put_off)
    campaign = GatewayCampaign(rounds) if target.profile.mode == "gateway" else Campaign(rounds)

    async def play() -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(rounds.idle.late.run)
            await campaign.run()
            nursery.cancel_scope.cancel()

    await _ungrouped(play)
    for fault in target.profile.chaos.processes if campaign.alive else ():
        await process_faults.inject(target, history, fault)
    return campaign.alive


async def _finish(
    rounds: Rounds, complete: bool, reason: str, was_interrupted: bool
) -> Literal["finished", "interrupted"]:
    target, history, figures = rounds.target, rounds.history, rounds.figures
    target.status.phase = "finishing"
    if lost := [link.name for link in (target.prober.link, *rounds.pool.links) if link.lost]:
        reason = f"{lost[0]} died; that is the tester's fault, not the server's"
    else:
        await recovery.leave_everything(target, rounds.pool, blame=False)
    figures.abandon_open_requests()
    rounds.observe_server()
    rounds.end_round()
    figures.close_window()
    history.append(Finished(history.now(), complete, reason))
    return "interrupted" if was_interrupted else "finished"
