"""The Ray actor. It runs one worker as a child process, so that Ray's threads never delay a timestamp.

This module is pickled by value and imports only the standard library, so that a node without loadchaos can report that.
"""

import hashlib
import os
import queue
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_POLL_S = 1.0
_UNREAD_LIMIT_S = 60.0
"""The worker is killed when the supervisor has not read from it for this long."""
_VERSION_QUERY = ("-P", "-c", "import loadchaos.campaigns.worker; print(loadchaos.__version__)")


class Node(NamedTuple):
    name: str
    network: str
    """Two nodes have the same value if they share a loopback interface."""
    version: str
    """The version of loadchaos on the node. It is empty if loadchaos cannot be imported there."""
    import_error: str
    digests: dict[str, str]
    """The SHA-256 of each file that the worker will open, by path."""


def network() -> str:
    """An identifier of this machine and network namespace."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/net")
    except OSError:
        return socket.gethostname()


def digest(path: str) -> str:
    """The file's SHA-256, or an empty string if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return ""


class LoadchaosWorker:
    def __init__(self) -> None:
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._last_read_at = time.monotonic()

    def describe_node(self, files: list[str]) -> Node:
        from ray.util import get_node_ip_address

        done = subprocess.run([sys.executable, *_VERSION_QUERY], capture_output=True, text=True)
        import_error = done.stderr.strip().rpartition("\n")[2]
        name = f"{socket.gethostname()} ({get_node_ip_address()})"
        return Node(name, network(), done.stdout.strip(), import_error, {path: digest(path) for path in files})

    def clock(self) -> float:
        return time.monotonic()

    def start(self) -> None:
        # However this actor ends, the worker's input closes, and it exits.
        command = [sys.executable, "-P", "-m", "loadchaos.campaigns.worker"]
        self._worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._last_read_at = time.monotonic()
        for job in (self._collect_output, self._kill_worker_if_unread):
            threading.Thread(target=job, daemon=True).start()

    def write(self, line: bytes) -> None:
        assert self._worker.stdin is not None
        with suppress(BrokenPipeError):  # The worker has ended, which `read` reports.
            self._worker.stdin.write(line)
            self._worker.stdin.flush()

    def read(self) -> tuple[list[bytes], float, float]:
        """Return the worker's new output lines, and the times at which this call began and ended.

        An empty line means that the worker has ended. The call returns soon even with no lines, as a heartbeat.
        """
        self._last_read_at, lines = time.monotonic(), []
        with suppress(queue.Empty):
            lines.append(self._lines.get(timeout=_POLL_S))
            while True:
                lines.append(self._lines.get_nowait())
        return lines, self._last_read_at, time.monotonic()

    def _collect_output(self) -> None:
        assert self._worker.stdout is not None
        while (line := self._worker.stdout.readline()).endswith(b"\n"):
            self._lines.put(line)
        self._lines.put(b"")

    def _kill_worker_if_unread(self) -> None:
        # A node that has lost the supervisor may still reach the server, and must not go on sending load to it.
        while time.monotonic() - self._last_read_at < _UNREAD_LIMIT_S:
            time.sleep(_POLL_S)
        self._worker.kill()
