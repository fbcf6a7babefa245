"""Feeding a run's replies to the team's own checks as they come, without ever holding the run up."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing

import trio

from loadchaos.checks.own.process import CheckProcess, is_checkable
from loadchaos.data.errors import UsageError
from loadchaos.data.exchange import Exchange
from loadchaos.data.redact import Redactor
from loadchaos.judge.history import History

_MOST_WAITING, _BATCH = 5000, 100
_POLL_S = 0.1
_LAST_WAIT_S, _HURRIED_WAIT_S = 30.0, 1.0
"""How long the checks may take to catch up at the end of a run, and once it has been interrupted."""


@asynccontextmanager
async def loaded_checks(sources: list[str], redactor: Redactor) -> AsyncIterator[CheckProcess]:
    """They load in a thread, so that a run can be interrupted while one hangs at import."""
    with closing(CheckProcess(sources)) as process:
        try:
            await trio.to_thread.run_sync(process.load, abandon_on_cancel=True)
        except UsageError as error:
            raise UsageError(redactor.text(str(error))) from None
        yield process


class OwnChecks:
    def __init__(self, process: CheckProcess, history: History) -> None:
        self._process, self._history = process, history
        self._waiting: list[Exchange] = []
        self._unchecked = 0
        self._lock = trio.Lock()
        history.append(process.run([], history.now()))

    def offer(self, exchange: Exchange) -> None:
        if not is_checkable(exchange):
            return
        if len(self._waiting) < _MOST_WAITING:
            self._waiting.append(exchange)
        else:
            self._unchecked += len(exchange.reply.choices)

    async def keep_up(self) -> None:
        while True:
            if self._waiting:
                await self._run_a_batch()
            else:
                await trio.sleep(_POLL_S)

    async def finish(self, interrupted: Callable[[], Awaitable[None]]) -> None:
        """Every reply that was offered is accounted for when this returns."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._stop_in_time, interrupted)
            await self._run_a_batch()  # This also waits for the batch that `keep_up` has in hand.
            while self._waiting or self._lock.locked():
                await self._run_a_batch()
            nursery.cancel_scope.cancel()

    async def _stop_in_time(self, interrupted: Callable[[], Awaitable[None]]) -> None:
        with trio.move_on_after(_LAST_WAIT_S):
            await interrupted()
            await trio.sleep(_HURRIED_WAIT_S)
        self._process.stop()

    async def _run_a_batch(self) -> None:
        async with self._lock:
            batch, self._waiting = self._waiting[:_BATCH], self._waiting[_BATCH:]
            try:
                ran = await trio.to_thread.run_sync(self._process.run, batch, 0, abandon_on_cancel=True)
            except trio.Cancelled:
                # The abandoned thread would go on using the process.
                self._process.stop()
                self._unchecked += len(batch)
                raise
            ran.at, ran.unchecked, self._unchecked = self._history.now(), self._unchecked, 0
            self._history.append(ran)
