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
from loadchaos.data.profile import Profile
from loadchaos.drive.pool.spawn import redacted_stderr
from loadchaos.drive.ray.bridge import BridgeSettings, StartResult

_WITHIN_S = 60.0
# Given `local`, or nothing, Ray would start a cluster of its own.
_ADDRESS = re.compile(r"auto|([\w.-]+|\[[0-9a-fA-F:]+\]):\d{1,5}")
# Under `uv run`, Ray would upload the working directory to the cluster.
_RAY_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}


class Cluster:
    """A WorkerSource whose workers run on the nodes of a Ray cluster."""

    def __init__(
        self, settings: BridgeSettings, control: socket.socket, log: IO[bytes], streams: AsyncExitStack
    ) -> None:
        self._settings, self._control, self._log, self._streams = settings, control, log, streams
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
        settings = self._settings
        timeout_message = (
            f"cannot join the Ray cluster at {settings.address} within {settings.within_s:.0f} s. "
            "Check the address, and that this machine is one of its nodes"
        )
        self.cpus = (
            await self._read_result(self._stream(self._control.dup()), settings.within_s, timeout_message)
        ).cpus

    async def start_workers(self, count: int) -> None:
        """Start the workers in parallel, because each takes seconds."""
        if count > self.cpus:
            raise InconclusiveError(
                f"each worker needs a CPU: the Ray cluster has {self.cpus}, and this run needs {count}"
            )
        streams = []
        for _ in range(count):
            ours, theirs = socket.socketpair()
            with theirs, suppress(OSError):  # If the bridge is gone, the stream ends with no result.
                await trio.lowlevel.wait_writable(self._control)
                socket.send_fds(self._control, [b"+"], [theirs.fileno()])
            streams.append(self._stream(ours))
        for stream in streams:
            # This waits longer than the bridge does, because the bridge's own timeout gives a better message.
            await self._read_result(stream, 2 * self._settings.within_s, "the Ray cluster has stopped answering")
        self._idle += streams

    def _stream(self, end: socket.socket) -> trio.abc.Stream:
        self._streams.push_async_exit(stream := trio.lowlevel.FdStream(end.detach()))
        return stream

    async def _read_result(self, stream: trio.abc.Stream, within_s: float, timeout_message: str) -> StartResult:
        line = b""
        with trio.move_on_after(within_s) as waiting, suppress(trio.BrokenResourceError):
            # Read one byte at a time, so that none of the worker's output after this line is consumed.
            while not line.endswith(b"\n") and (byte := await stream.receive_some(1)):
                line += byte
        if waiting.cancelled_caught:
            raise InconclusiveError(timeout_message)
        if not line.endswith(b"\n"):
            self._log.seek(0)
            last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise InconclusiveError(f"the connection to the Ray cluster ended: {last or 'Ray gave no reason'}")
        if (result := msgspec.json.decode(line, type=StartResult)).error:
            raise InconclusiveError(result.error)
        return result


@asynccontextmanager
async def ray_workers(address: str, profile: Profile, within_s: float = _WITHIN_S) -> AsyncIterator[Cluster]:
    """Join a cluster and start the first workers, so that a problem with it shows before any load is sent."""
    if not _ADDRESS.fullmatch(address):
        raise UsageError(
            f"--ray takes the HOST:PORT of a running cluster's head, or auto, not {address!r}. "
            "Run loadchaos on one of the cluster's nodes"
        )
    if not find_spec("ray"):
        raise UsageError("--ray needs Ray: install loadchaos with its extra, loadchaos[ray]")
    target = profile.target
    files = {target.ca_file, target.client_cert, target.client_key, *(each.file for each in profile.workloads)}
    settings = BridgeSettings(address, within_s, sorted(files - {""}), parse_address(target.url).is_loopback)
    with tempfile.TemporaryFile() as log, _bridge(settings, log) as control:
        async with AsyncExitStack() as streams:
            await (cluster := Cluster(settings, control, log, streams)).join()
            await cluster.start_workers(profile.workers or 1)
            yield cluster


@contextmanager
def _bridge(settings: BridgeSettings, log: IO[bytes]) -> Iterator[socket.socket]:
    command = [sys.executable, "-P", "-m", "loadchaos.drive.ray.bridge", msgspec.json.encode(settings).decode()]
    environment = os.environ | _RAY_ENVIRONMENT
    if not _ADDRESS.fullmatch(environment.get("RAY_ADDRESS", "auto")):
        del environment["RAY_ADDRESS"]  # Ray would use this value in place of `auto`.
    control, theirs = socket.socketpair()
    with control:
        with theirs, redacted_stderr() as messages:
            # The bridge's stdout tells the user of a lost worker, and its stderr carries Ray's own logging.
            # Ray adds the working directory to the actors' import path, so it must not be the user's directory.
            process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=messages,
                stderr=log,
                cwd="/",
                env=environment,
                start_new_session=True,
            )
        with process:
            try:
                yield control
            finally:
                process.kill()
