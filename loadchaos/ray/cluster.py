"""Workers on a Ray cluster, reached through a bridge process. This process never imports Ray."""

import os
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from importlib.util import find_spec
from typing import IO

import msgspec
import trio

from loadchaos.data.address import parse_address
from loadchaos.data.errors import InconclusiveError, UsageError
from loadchaos.profile.load import Loaded
from loadchaos.ray.bridge import Greeting, Order

_WITHIN_S = 60.0
# Given `local`, or nothing, Ray would start a cluster of its own.
_ADDRESS = re.compile(r"auto|([\w.-]+|\[[0-9a-fA-F:]+\]):\d{1,5}")
# Under `uv run`, Ray would upload the working directory to the cluster.
_SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}


class Cluster:
    """A WorkerSource."""

    def __init__(self, order: Order, control: socket.socket, log: IO[bytes], streams: AsyncExitStack) -> None:
        self._order, self._control, self._log, self._streams = order, control, log, streams
        self._idle: list[trio.abc.Stream] = []
        self.cpus = 0
        """The most workers that the cluster can hold."""

    @asynccontextmanager
    async def worker(self) -> AsyncIterator[trio.abc.Stream]:
        if not self._idle:
            await self.start_workers(1)
        async with self._idle.pop(0) as stream:
            yield stream

    async def join(self) -> None:
        order = self._order
        silence = (
            f"cannot join the Ray cluster at {order.address} within {order.within_s:.0f} s. "
            "Check the address, and that this machine is one of its nodes"
        )
        self.cpus = (await self._greeting(self._stream(self._control.dup()), order.within_s, silence)).cpus

    async def start_workers(self, count: int) -> None:
        """Side by side, since each takes seconds."""
        if count > self.cpus:
            raise InconclusiveError(
                f"each worker needs a CPU: the Ray cluster has {self.cpus}, and this run needs {count}"
            )
        streams = []
        for _ in range(count):
            ours, theirs = socket.socketpair()
            with theirs, suppress(OSError):  # If the bridge is gone, the stream ends without a greeting.
                await trio.lowlevel.wait_writable(self._control)
                socket.send_fds(self._control, [b"+"], [theirs.fileno()])
            streams.append(self._stream(ours))
        for stream in streams:
            # The bridge gives up sooner, and knows more.
            await self._greeting(stream, 2 * self._order.within_s, "the Ray cluster has stopped answering")
        self._idle += streams

    def _stream(self, end: socket.socket) -> trio.abc.Stream:
        self._streams.push_async_exit(stream := trio.lowlevel.FdStream(end.detach()))
        return stream

    async def _greeting(self, stream: trio.abc.Stream, within_s: float, silence: str) -> Greeting:
        line = b""
        with trio.move_on_after(within_s) as waiting, suppress(trio.BrokenResourceError):
            # A byte at a time: what follows the line is the worker's.
            while not line.endswith(b"\n") and (byte := await stream.receive_some(1)):
                line += byte
        if waiting.cancelled_caught:
            raise InconclusiveError(silence)
        if not line.endswith(b"\n"):
            self._log.seek(0)
            last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise InconclusiveError(f"the connection to the Ray cluster ended: {last or 'Ray gave no reason'}")
        if (greeting := msgspec.json.decode(line, type=Greeting)).trouble:
            raise InconclusiveError(greeting.trouble)
        return greeting


@asynccontextmanager
async def ray_workers(address: str, loaded: Loaded, within_s: float = _WITHIN_S) -> AsyncIterator[Cluster]:
    """The workers known to be needed start at once, so that a cluster's faults show before anything is sent."""
    if not _ADDRESS.fullmatch(address):
        raise UsageError(
            f"--ray takes the HOST:PORT of a running cluster's head, or auto, not {address!r}. "
            "Run loadchaos on one of the cluster's nodes"
        )
    if not find_spec("ray"):
        raise UsageError("--ray needs Ray: install loadchaos with its extra, loadchaos[ray]")
    target = loaded.profile.target
    files = {target.ca_file, target.client_cert, target.client_key, *(each.file for each in loaded.profile.workloads)}
    order = Order(address, within_s, sorted(files - {""}), parse_address(target.url).is_loopback)
    with tempfile.TemporaryFile() as log, _bridge(order, log) as control:
        async with AsyncExitStack() as streams:
            await (cluster := Cluster(order, control, log, streams)).join()
            await cluster.start_workers(loaded.profile.workers or 1)
            yield cluster


@contextmanager
def _bridge(order: Order, log: IO[bytes]) -> Iterator[socket.socket]:
    command = [sys.executable, "-P", "-m", "loadchaos.ray.bridge", msgspec.json.encode(order).decode()]
    environment = os.environ | _SETTINGS
    if not _ADDRESS.fullmatch(environment.get("RAY_ADDRESS", "auto")):
        del environment["RAY_ADDRESS"]  # It would stand in for `auto`.
    control, theirs = socket.socketpair()
    with control:
        with theirs:
            # Its output is a line for the user about a lost worker; Ray's chatter goes to the log.
            # Ray puts its directory on the actors' import path, so that must not be the user's.
            process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=2, stderr=log, cwd="/", env=environment, start_new_session=True
            )
        with process:
            try:
                yield control
            finally:
                process.kill()
