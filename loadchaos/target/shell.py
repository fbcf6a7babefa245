"""The profile's commands, each in a process group that cannot outlive the supervisor."""

import os
import signal
import subprocess
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import psutil
import trio

from loadchaos.pool.pipes import read_to_end

_GRACE_S = 3
# The guard reads a pipe that only the supervisor holds open, so it wakes however the supervisor dies.
_GUARD = f'read _; kill -TERM -"$0"; kill -CONT -"$0"; sleep {_GRACE_S}; kill -KILL -"$0"'
_SHELLS = ("sh", "dash", "bash", "zsh", "ksh", "ash", "fish", "busybox")
_MAX_LINE_BYTES = 16_000
_TAG = "LOADCHAOS_COMMAND"
"""A command's processes inherit this variable, so those that it puts in the background can still be found."""


@asynccontextmanager
async def running(command: str) -> AsyncIterator[trio.Process]:
    """Run a shell command, with its output on `stdout`. On leaving, it and all that it started are ended."""
    with trio.CancelScope(shield=True):
        process = await trio.lowlevel.open_process(
            ["/bin/sh", "-c", f"export {_TAG}={os.getpid()}.$$\n{command}"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            env={"PYTHONUNBUFFERED": "1", **os.environ},
        )
        guard = await trio.lowlevel.open_process(
            ["/bin/sh", "-c", _GUARD, str(process.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with trio.CancelScope(shield=True):
            await _end(process)
            guard.kill()
            await guard.wait()
            for stream in (guard.stdin, process.stdout):
                await stream.aclose() if stream else None


def family(pid: int) -> list[psutil.Process]:
    """A process and its descendants, as far as they live."""
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        return [member for member in (root, *root.children(recursive=True)) if is_alive(member)]
    return []


def left_behind(pid: int) -> list[psutil.Process]:
    """What the command with this process id has put in the background, in its process group or outside it."""
    members: dict[int, psutil.Process] = {}
    since = psutil.Process().create_time()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.create_time() < since:
                continue
            if os.getpgid(process.pid) == pid or process.environ().get(_TAG) == f"{os.getpid()}.{pid}":
                members |= {member.pid: member for member in family(process.pid)}
    return list(members.values())


def is_shell(process: psutil.Process) -> bool:
    """A script's process bears the script's name, so this goes by the program that runs."""
    return os.path.basename(process.exe()) in _SHELLS


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


async def _end(process: trio.Process) -> None:
    members = {*left_behind(process.pid), *(family(process.pid) if process.returncode is None else [])}
    for signals in ((signal.SIGTERM, signal.SIGCONT), (signal.SIGKILL,)):
        for number in signals:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)
            for member in members:
                with suppress(psutil.Error, ProcessLookupError):
                    if os.getpgid(member.pid) != process.pid:
                        member.send_signal(number)
        with trio.move_on_after(_GRACE_S):
            await process.wait()
            while any(map(is_alive, members)):
                await trio.sleep(0.02)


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

    async def drain(self, process: trio.Process) -> None:
        with suppress(trio.ClosedResourceError):
            if process.stdout:
                await read_to_end(process.stdout, self.feed)
        if self._rest:
            self.feed(b"\n")
