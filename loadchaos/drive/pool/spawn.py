"""Starting worker processes. It imports next to nothing, so that they can start while the supervisor is loading."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread
from typing import BinaryIO

from loadchaos.data import outlet

_early: list["subprocess.Popen[bytes]"] = []


def _spawn() -> "subprocess.Popen[bytes]":
    # -P: a folder in the user's directory must not be imported. A session of its own: Ctrl-C is the supervisor's.
    # no_debug_ranges: the columns that tracebacks mark would take memory in every worker.
    command = [sys.executable, "-P", "-X", "no_debug_ranges", "-m", "loadchaos.campaigns.worker"]
    with redacted_stderr() as errors:
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, start_new_session=True
        )


def redacted_stderr() -> BinaryIO:
    """A child's traceback may quote a URL or a header, and only the supervisor knows what in them is secret."""
    reader, writer = os.pipe()
    Thread(target=_relay_errors, args=(reader,), daemon=True).start()
    return open(writer, "wb")


def _relay_errors(descriptor: int) -> None:
    with open(descriptor, encoding="utf-8", errors="replace") as lines:
        for line in lines:
            print(outlet.redacted(line), end="", file=sys.stderr)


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
