"""The supervisor's end of a worker."""

import math
import os
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Protocol

import msgspec
import trio

from loadchaos.data.errors import InconclusiveError
from loadchaos.drive import messages
from loadchaos.drive.deltas import Bodies
from loadchaos.drive.pool.pipes import read_to_end
from loadchaos.drive.pool.spawn import end_worker, take_worker

_decode = msgspec.json.Decoder(messages.Report).decode


class Link:
    """A worker at the far end of any byte stream."""

    def __init__(self, name: str, stream: trio.abc.Stream) -> None:
        self.name, self._stream = name, stream
        self.ready = trio.Event()
        self.lost = ""
        """Why the worker is of no more use; empty until then."""
        self.on_report: Callable[[messages.Report], None] = lambda report: None
        self._outbox, self._queued = trio.open_memory_channel[bytes](math.inf)
        self._pending, self._bodies = bytearray(), Bodies()

    def send(self, command: messages.Command) -> None:
        self._outbox.send_nowait(msgspec.json.encode(command) + b"\n")

    async def pump(self) -> None:
        """Carry messages both ways until cancelled, or raise when the worker is gone."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._write)
            with suppress(trio.BrokenResourceError):
                await read_to_end(self._stream, self._take)
            nursery.cancel_scope.cancel()
        self.lost = f"{self.name} died; that is the tester's fault, not the server's"
        raise InconclusiveError(self.lost)

    async def _write(self) -> None:
        async for line in self._queued:
            try:
                await self._stream.send_all(line)
            except trio.BrokenResourceError:
                return

    def _take(self, piece: bytes) -> None:
        *lines, rest = piece.split(b"\n")
        for line in lines:
            self._pending += line
            report = _decode(self._pending)
            self._pending.clear()
            if isinstance(report, messages.GaveUp):
                self.lost = report.why
                raise InconclusiveError(self.lost)
            if isinstance(report, messages.Batch):
                report.unpack(self._bodies)
            self.ready.set()
            self.on_report(report)
        self._pending += rest


class WorkerSource(Protocol):
    @property
    def cpus(self) -> int: ...

    def worker(self) -> AbstractAsyncContextManager[trio.abc.Stream]:
        """A stream to one more worker."""


class _ThisMachine:
    @property
    def cpus(self) -> int:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

    @asynccontextmanager
    async def worker(self) -> AsyncIterator[trio.abc.Stream]:
        process = take_worker()
        try:
            assert process.stdin is not None and process.stdout is not None
            pipes = (trio.lowlevel.FdStream(os.dup(pipe.fileno())) for pipe in (process.stdin, process.stdout))
            async with trio.StapledStream(*pipes) as stream:
                yield stream
        finally:
            end_worker(process)


THIS_MACHINE: WorkerSource = _ThisMachine()


async def start_link(nursery: trio.Nursery, name: str, source: WorkerSource, setup: messages.Setup) -> Link:
    """Start a worker that lives as long as the nursery. It reports nothing of note until it is given work."""

    async def keep(task_status: trio.TaskStatus[Link]) -> None:
        async with source.worker() as stream:
            (link := Link(name, stream)).send(setup)
            task_status.started(link)
            await link.pump()

    link: Link = await nursery.start(keep)
    return link
