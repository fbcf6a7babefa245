"""One worker's share of a round: a closed loop or an open one, and the scripts."""

import asyncio
from contextlib import suppress

from loadchaos.data.op import Op
from loadchaos.drive.group import Airspace, Group
from loadchaos.drive.messages import Begin
from loadchaos.plan import schedule
from loadchaos.plan.groups import allotment, group, scripted

_RAMP_STEP_S = 0.05
_BACK_OFF_S = 0.1
"""A client whose request was shed or failed waits this long, so that a dead server is not hammered."""


class Load:
    def __init__(self, begin: Begin, airspace: Airspace) -> None:
        self._begin, self._airspace, self._recipe = begin, airspace, begin.recipe
        self._start = max(begin.start, airspace.meter.now())
        self._mine = (each for each in allotment(begin.recipe) if each[0] % begin.workers == begin.worker)
        self._active = 0
        self._stopped = self._paused = False
        self._changed = asyncio.Event()
        self._senders = 0

    @property
    def sending(self) -> bool:
        return self._senders > 0 and not self._stopped

    def steer(self, to: str) -> None:
        self._paused, self._stopped = to == "pause", self._stopped or to == "stop"
        self._changed.set()

    async def run(self) -> None:
        recipe = self._recipe
        async with asyncio.TaskGroup() as self._tasks:
            if recipe.workloads:
                self._senders += 1
                self._tasks.create_task(self._open_loop() if schedule.is_open(recipe.load) else self._closed_loop())
            if recipe.scripts and self._begin.worker == 0:
                self._senders += 1
                self._tasks.create_task(self._scripts())

    def _elapsed(self) -> float:
        return self._airspace.meter.now() - self._start

    async def _change(self, within_s: float | None = None) -> None:
        self._changed.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(within_s):
                await self._changed.wait()

    async def _closed_loop(self) -> None:
        plan, begin = schedule.stretches(self._recipe.load), self._begin
        while not self._stopped and (clients := schedule.clients_at(plan, self._elapsed())):
            share = 0 if self._paused else len(range(begin.worker, clients, begin.workers))
            while self._active < share:
                if (upcoming := next(self._mine, None)) is None:
                    self._senders -= 1
                    return
                self._launch(*upcoming, planned=self._airspace.meter.now())
            await self._change(_RAMP_STEP_S)
        self._senders -= 1

    async def _open_loop(self) -> None:
        load, begin = self._recipe.load, self._begin
        limit = max(1, load.max_in_flight // begin.workers)
        arrivals = (
            at for n, at in enumerate(schedule.arrivals(load, self._recipe.seed)) if n % begin.workers == begin.worker
        )
        for (index, size), due in zip(self._mine, arrivals, strict=False):
            while not self._stopped and (self._paused or self._active >= limit or due > self._elapsed()):
                if self._paused:
                    paused_at = self._elapsed()
                    await self._change()
                    self._start += self._elapsed() - paused_at
                elif self._active >= limit:
                    await self._change(_RAMP_STEP_S)
                    self._stopped |= self._elapsed() > schedule.duration_s(load)
                elif due - self._elapsed() > _RAMP_STEP_S:
                    await self._change(due - self._elapsed())
                else:
                    await asyncio.sleep(max(0.001, due - self._elapsed()))
            if self._stopped:
                break
            self._launch(index, size, planned=self._start + due)
            await asyncio.sleep(0)
        self._senders -= 1

    async def _scripts(self) -> None:
        for number, script in enumerate(self._recipe.scripts):
            for repeat in range(script.repeat):
                while self._paused and not self._stopped:
                    await self._change()
                if not self._stopped:
                    await self._run(scripted(self._recipe, script), f"s{number}-{repeat}", self._airspace.meter.now())
        self._senders -= 1

    def _launch(self, index: int, size: int, *, planned: float) -> None:
        self._active += 1
        self._tasks.create_task(self._client(index, size, planned))

    async def _client(self, index: int, size: int, planned: float) -> None:
        if not self._stopped:
            await self._run(group(self._recipe, index)[:size], str(index), planned)
        self._active -= 1
        self._changed.set()

    async def _run(self, ops: list[Op], label: str, planned: float) -> None:
        running = Group(
            self._airspace, ops, self._recipe.baseline, round=self._begin.round, label=label, planned=planned
        )
        if any(exchange.row.outcome in ("shed", "failed") for exchange in await running.run()):
            await asyncio.sleep(_BACK_OFF_S)
