"""One worker's share of a round: a closed loop or an open one, and the scripts."""

import asyncio
from collections import deque
from contextlib import suppress
from itertools import islice
from secrets import token_hex
from typing import NamedTuple

from loadchaos.apis import with_salt_suffix
from loadchaos.data.exchange import Exchange
from loadchaos.data.json_values import import_validator
from loadchaos.data.op import Op
from loadchaos.data.profile import Workload
from loadchaos.drive.group import Group, OpenRequests
from loadchaos.drive.messages import Begin
from loadchaos.traffic import schedule
from loadchaos.traffic.groups import allotment, arrivals_of, scripted, session
from loadchaos.traffic.sessions import Steps

_RAMP_STEP_S = 0.05
_TIMER_S = 0.001
"""uvloop's timers tick in milliseconds, and a start takes about as long to reach the socket: it begins a tick ahead."""
_STARTS_AT_ONCE, _REFILLS_AT_ONCE = 64, 4
_BACK_OFF_S = 0.1
"""A client whose request was shed or failed waits this long, so that a dead server is not hammered."""


class Job(NamedTuple):
    """What one client sends next: a whole group, or one step of a session."""

    label: str
    ops: list[Op]
    steps: Steps | None = None
    """The rest of the session."""
    left: int = 0
    """How many more requests the session may send."""


def _may_need_a_validator(workload: Workload) -> bool:
    return bool(workload.kind != "chat" or workload.extra or workload.expect.schema or workload.expect.arguments)


class Sender:
    def __init__(self, begin: Begin, open_requests: OpenRequests) -> None:
        self._begin, self._open_requests, self._recipe = begin, open_requests, begin.recipe
        self._start = max(begin.start, open_requests.meter.now())
        self._mine = (each for each in allotment(begin.recipe) if each[0] % begin.workers == begin.worker)
        self._has_sessions = any(workload.kind == "session" for workload in begin.recipe.workloads)
        self._next_steps: deque[Job] = deque()
        """The sessions that are between two steps. They go before any new group."""
        self._active = self._open_sessions = 0
        self._stopped = self._told_to_pause = self._held = False
        self._changed = asyncio.Event()
        self._has_scripts = bool(begin.recipe.scripts) and begin.worker == 0
        self._senders = bool(begin.recipe.workloads) + self._has_scripts

    @property
    def sending(self) -> bool:
        return self._senders > 0 and not self._stopped

    @property
    def _paused(self) -> bool:
        return self._told_to_pause or self._held

    def steer(self, to: str) -> None:
        self._told_to_pause, self._stopped = to == "pause", self._stopped or to == "stop"
        self._changed.set()

    def hold(self, is_held: bool) -> None:
        """A pause of the worker's own, which neither ends one that the supervisor asked for nor is ended by it."""
        if is_held != self._held:
            self._held = is_held
            self._changed.set()

    async def run(self) -> None:
        recipe = self._recipe
        if recipe.scripts or recipe.extra or any(map(_may_need_a_validator, recipe.workloads)):
            import_validator()  # Later it would pause every stream, and fail if no file descriptor is left.
        async with asyncio.TaskGroup() as self._tasks:
            if recipe.workloads:
                self._tasks.create_task(self._open_loop() if schedule.is_open(recipe.load) else self._closed_loop())
            if self._has_scripts:
                self._tasks.create_task(self._scripts())

    def _elapsed(self) -> float:
        return self._open_requests.meter.now() - self._start

    async def _change(self, within_s: float | None = None) -> None:
        self._changed.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(within_s):
                await self._changed.wait()

    def _next_job(self) -> Job | None:
        """None when every group has been started, though an open session may yet bring another step."""
        if self._next_steps:
            return self._next_steps.popleft()
        if (upcoming := next(self._mine, None)) is None:
            return None
        index, size = upcoming
        if self._has_sessions and (steps := session(self._recipe, index)):
            self._open_sessions += 1
            ops = next(steps)[:size]
            return Job(str(index), ops, steps, size - len(ops))
        return Job(str(index), self._open_requests.hooks.plan_group(self._recipe, index)[:size])

    async def _closed_loop(self) -> None:
        plan, begin = schedule.stretches(self._recipe.load), self._begin
        while not self._stopped and (clients := schedule.clients_at(plan, self._elapsed())):
            share = 0 if self._paused else len(range(begin.worker, clients, begin.workers))
            # Only a few start in each pass, since a fast server may never let the whole share be open at once.
            wanted = max(0, min(_REFILLS_AT_ONCE, share - self._active))
            jobs = list(islice(iter(self._next_job, None), wanted))
            for job in jobs:
                self._launch(job, planned=self._open_requests.meter.now())
            if len(jobs) < wanted and not self._open_sessions:
                break
            if len(jobs) == wanted and self._active < share:
                await asyncio.sleep(0)  # Open streams are read in between, so that their timing stays true.
            else:
                await self._change(_RAMP_STEP_S)
        self._senders -= 1

    async def _open_loop(self) -> None:
        load, begin = self._recipe.load, self._begin
        limit = max(1, load.max_in_flight // begin.workers)
        arrivals = (at for n, at in enumerate(arrivals_of(self._recipe)) if n % begin.workers == begin.worker)
        for number, due in enumerate(arrivals, 1):
            # A job is planned while there is still time, unless a session may have its next step ready by then.
            job = None if self._open_sessions else self._next_job()
            if not (job or self._open_sessions):
                break
            while not self._stopped:
                wait_s = due - self._elapsed()
                if self._paused:
                    paused_at = self._elapsed()
                    await self._change()
                    self._start += self._elapsed() - paused_at
                elif self._active >= limit:
                    await self._change(_RAMP_STEP_S)
                    self._stopped |= self._elapsed() > schedule.duration_s(load)
                elif wait_s > _RAMP_STEP_S:
                    await self._change(wait_s - _TIMER_S)
                elif wait_s > _TIMER_S:
                    await asyncio.sleep(max(_TIMER_S, wait_s - _TIMER_S))
                else:
                    break
            if self._stopped:
                break
            if job := job or self._next_job():
                self._launch(job, planned=self._start + due)
            if number % _STARTS_AT_ONCE == 0:
                await asyncio.sleep(0)
        self._senders -= 1

    async def _scripts(self) -> None:
        for number, script in enumerate(self._recipe.scripts):
            for repeat in range(script.repeat):
                while self._paused and not self._stopped:
                    await self._change()
                if not self._stopped:
                    # The suffix does not come from the seed, since the server may have cached an earlier run's.
                    suffix = f"-{token_hex(4)}" if script.fresh_salts else ""
                    ops = [op if op.action else with_salt_suffix(op, suffix) for op in scripted(self._recipe, script)]
                    job = Job(f"s{number}-{repeat}", ops)
                    await self._run(job, self._open_requests.meter.now())
        self._senders -= 1

    def _launch(self, job: Job, *, planned: float) -> None:
        self._active += 1
        self._tasks.create_task(self._client(job, planned))

    async def _client(self, job: Job, planned: float) -> None:
        exchanges = [] if self._stopped else await self._run(job, planned)
        if job.steps:
            self._continue_session(job, job.steps, exchanges)
        self._active -= 1
        self._changed.set()

    async def _run(self, job: Job, planned: float) -> list[Exchange]:
        """The exchanges of the job, or none if we aborted it."""
        baseline, round = self._recipe.judged_by or self._recipe.baseline, self._begin.round
        running = Group(self._open_requests, job.ops, baseline, round=round, label=job.label, planned=planned)
        exchanges = await running.run()
        if any(exchange.row.outcome in ("shed", "failed") for exchange in exchanges):
            await asyncio.sleep(_BACK_OFF_S)
        return [] if running.is_cancelled else exchanges

    def _continue_session(self, job: Job, steps: Steps, exchanges: list[Exchange]) -> None:
        if exchanges and job.left:
            with suppress(StopIteration):
                ops = steps.send(exchanges)[: job.left]
                self._next_steps.append(Job(job.label, ops, steps, job.left - len(ops)))
                return
        self._open_sessions -= 1
        self._open_requests.meter.end_session(f"{self._begin.round}.{job.label}")
