"""The profile's commands. Each runs under a keeper, so that nothing it starts can outlive the supervisor."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import psutil
import trio

from loadchaos import keeper
from loadchaos.data.errors import InconclusiveError
from loadchaos.drive.pool.pipes import read_to_end

_SHELLS = ("sh", "dash", "bash", "zsh", "ksh", "ash", "fish", "busybox")
_MAX_LINE_BYTES = 16_000


class Command:
    """A shell command, as its keeper tells of it."""

    def __init__(self, keeper_process: trio.Process) -> None:
        self._keeper, self._unread = keeper_process, b""
        self.pid = 0
        self.stdout = keeper_process.stderr

    async def start(self, command: str) -> None:
        assert self._keeper.stdin is not None
        await self._keeper.stdin.send_all(json.dumps(command).encode() + b"\n")
        self.pid = await self._next_number()

    async def wait(self) -> int:
        """The shell's exit status. What it put in the background may run on."""
        return await self._next_number()

    def left_behind(self) -> list[psutil.Process]:
        return keeper.started_by(self._keeper.pid, self.pid)

    async def _next_number(self) -> int:
        assert self._keeper.stdout is not None
        while b"\n" not in self._unread:
            piece = await self._keeper.stdout.receive_some()
            if not piece:
                raise InconclusiveError("the process that runs the profile's command died; that is the tester's fault")
            self._unread += piece
        line, _, self._unread = self._unread.partition(b"\n")
        return int(line)


@asynccontextmanager
async def running(command: str) -> AsyncIterator[Command]:
    """Run a shell command, with its output on `stdout`. On leaving, it and all that it started are ended."""
    async with kept() as started:
        await started.start(command)
        yield started


@asynccontextmanager
async def kept() -> AsyncIterator[Command]:
    """A keeper that waits for its command."""
    # The command is not among the keeper's arguments, where a restart command's `pkill -f` would match it.
    with trio.CancelScope(shield=True):
        process = await trio.lowlevel.open_process(
            [sys.executable, "-P", "-m", keeper.__name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    assert process.stdin and process.stdout and process.stderr
    started = Command(process)
    try:
        yield started
    finally:
        with trio.CancelScope(shield=True):
            await process.stdin.aclose()
            if await process.wait() and started.pid:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(started.pid, signal.SIGKILL)  # Something killed the keeper before it could.
            await process.stdout.aclose()
            await process.stderr.aclose()


def is_shell(process: psutil.Process) -> bool:
    """A script's process bears the script's name, so this goes by the program that runs."""
    return os.path.basename(process.exe()) in _SHELLS


def describe_exit(status: int) -> str:
    """A shell reports its child's signal as 128 plus the number."""
    number = -status if status < 0 else status - 128
    with suppress(ValueError):
        return f"was ended by {signal.Signals(number).name}"
    return f"exited with status {status}"


class Lines:
    """Bytes in any pieces, out as lines of bounded length."""

    def __init__(self, on_line: Callable[[str], None]) -> None:
        self._on_line, self._rest = on_line, b""

    def feed(self, piece: bytes) -> None:
        *lines, rest = (self._rest + piece).replace(b"\r\n", b"\n").split(b"\n")
        self._rest = rest[: _MAX_LINE_BYTES + 1]
        for line in lines:
            cut = "…" if len(line) > _MAX_LINE_BYTES else ""
            self._on_line(line[:_MAX_LINE_BYTES].decode(errors="replace") + cut)

    async def drain(self, process: Command | trio.Process) -> None:
        with suppress(trio.ClosedResourceError):
            if process.stdout:
                await read_to_end(process.stdout, self.feed)
        if self._rest:
            self.feed(b"\n")
