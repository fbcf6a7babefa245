"""A process that waits for its input to close, and then kills the checks' process and all that it started.

Only loadchaos holds that input open, so the guard wakes however loadchaos ends. A thread beside the checks could not do
this, since a check that is stuck in C code lets no other thread run.
"""

import os
import sys
from contextlib import suppress

import psutil

TAG = "LOADCHAOS_CHECKS"
"""What a check starts inherits this variable, so it is found even after it has left its session and lost its parent."""


def _started_by(pid: int, tag: str) -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == pid or process.environ().get(TAG) == tag:
                found.update([process, *process.children(recursive=True)])
    return found


def main(pid: int, tag: str) -> None:
    sys.stdin.read()
    killed: set[psutil.Process] = set()
    # A process may start another between the search and the kill, so the search is repeated until it finds nothing new.
    while found := _started_by(pid, tag) - killed:
        for process in found:
            with suppress(psutil.Error):
                process.kill()
        killed |= found


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
