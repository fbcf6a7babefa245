"""Starting worker processes. It imports next to nothing, so that they can start while the supervisor is loading."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_early: list["subprocess.Popen[bytes]"] = []


def _spawn() -> "subprocess.Popen[bytes]":
    # -P: a folder in the user's directory must not be imported. A session of its own: Ctrl-C is the supervisor's.
    # no_debug_ranges: the columns that tracebacks mark would take memory in every worker.
    command = [sys.executable, "-P", "-X", "no_debug_ranges", "-m", "loadchaos.drive.worker"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)


def take_worker() -> "subprocess.Popen[bytes]":
    return _early.pop(0) if _early else _spawn()


def end_worker(process: "subprocess.Popen[bytes]") -> None:
    with process:
        process.kill()


@contextmanager
def spawned_early(count: int) -> Iterator[None]:
    _early.extend(_spawn() for _ in range(count))
    try:
        yield
    finally:
        while _early:
            end_worker(_early.pop())
