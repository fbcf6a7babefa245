"""Feeding a run's replies to the team's own checks as they come, without ever holding the run up."""

import trio

from loadchaos.data.events import OwnChecksRan
from loadchaos.data.exchange import Exchange
from loadchaos.own_checks.process import CheckProcess, is_checkable
from loadchaos.store.history import History

_MOST_WAITING, _BATCH = 5000, 100
_POLL_S, _LAST_WAIT_S = 0.1, 30.0


class OwnChecks:
    def __init__(self, process: CheckProcess, history: History) -> None:
        self._process, self._history = process, history
        self._waiting: list[Exchange] = []
        self._unchecked = 0
        self._lock = trio.Lock()
        history.append(OwnChecksRan(history.now(), dict.fromkeys(process.names, 0)))

    def offer(self, exchange: Exchange) -> None:
        if is_checkable(exchange):
            self._unchecked += len(self._waiting) >= _MOST_WAITING
            self._waiting += [exchange] * (len(self._waiting) < _MOST_WAITING)

    async def keep_up(self) -> None:
        while True:
            await self._run_a_batch() if self._waiting else await trio.sleep(_POLL_S)

    async def _run_a_batch(self) -> None:
        async with self._lock:
            batch, self._waiting = self._waiting[:_BATCH], self._waiting[_BATCH:]
            ran = await trio.to_thread.run_sync(self._process.run, batch, 0, abandon_on_cancel=True)
            ran.at, ran.unchecked, self._unchecked = self._history.now(), self._unchecked, 0
            self._history.append(ran)

    async def finish(self, *, is_hurried: bool) -> None:
        with trio.move_on_after(1 if is_hurried else _LAST_WAIT_S):
            await self._run_a_batch()
            while self._waiting:
                await self._run_a_batch()
        if left := self._unchecked + len(self._waiting):
            self._history.append(OwnChecksRan(self._history.now(), {}, unchecked=left))
        self._waiting = []
