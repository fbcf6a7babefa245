"""The Ray actor that holds one worker process, so that Ray's threads never disturb a timestamp.

It travels by value and imports only the standard library: a node without loadchaos must be able to say so.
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
_FORSAKEN_S = 60.0
_VERSION_QUERY = ("-P", "-c", "import loadchaos.drive.worker; print(loadchaos.__version__)")


class Node(NamedTuple):
    name: str
    network: str
    """Equal where 127.0.0.1 means the same thing."""
    version: str
    """Of loadchaos; empty if it cannot be imported."""
    complaint: str
    digests: dict[str, str]


def network() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/net")
    except OSError:
        return socket.gethostname()


def digest(path: str) -> str:
    """Empty if the file cannot be read."""
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return ""


class LoadchaosWorker:
    def __init__(self) -> None:
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._asked = time.monotonic()

    def survey(self, files: list[str]) -> Node:
        from ray.util import get_node_ip_address

        done = subprocess.run([sys.executable, *_VERSION_QUERY], capture_output=True, text=True)
        complaint = done.stderr.strip().rpartition("\n")[2]
        name = f"{socket.gethostname()} ({get_node_ip_address()})"
        return Node(name, network(), done.stdout.strip(), complaint, {path: digest(path) for path in files})

    def clock(self) -> float:
        return time.monotonic()

    def start(self) -> None:
        # However this actor ends, the worker's input closes, and it exits.
        command = [sys.executable, "-P", "-m", "loadchaos.drive.worker"]
        self._worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._asked = time.monotonic()
        for job in (self._listen, self._end_if_forsaken):
            threading.Thread(target=job, daemon=True).start()

    def write(self, line: bytes) -> None:
        assert self._worker.stdin is not None
        with suppress(BrokenPipeError):  # `read` tells of it.
            self._worker.stdin.write(line)
            self._worker.stdin.flush()

    def read(self) -> tuple[list[bytes], float, float]:
        """New lines, an empty one after the last, and when the call began and ended.

        It returns soon even with none, as a heartbeat.
        """
        self._asked, lines = time.monotonic(), []
        with suppress(queue.Empty):
            lines.append(self._lines.get(timeout=_POLL_S))
            while True:
                lines.append(self._lines.get_nowait())
        return lines, self._asked, time.monotonic()

    def _listen(self) -> None:
        assert self._worker.stdout is not None
        while (line := self._worker.stdout.readline()).endswith(b"\n"):
            self._lines.put(line)
        self._lines.put(b"")

    def _end_if_forsaken(self) -> None:
        # A node cut off from the supervisor may still reach the server.
        while time.monotonic() - self._asked < _FORSAKEN_S:
            time.sleep(_POLL_S)
        self._worker.kill()
