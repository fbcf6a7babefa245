"""The process that runs one of the profile's commands or a team's own checks, and ends all that the command started.

Its first line of input is the command, as JSON. It answers with the shell's process id and, later, its exit status. The
command's own output goes to the keeper's standard error, and it inherits the descriptors in the arguments. Only the
supervisor holds the input open, so the input ends however the supervisor does, also by SIGKILL. The keeper then ends
the command.

A daemon leaves its session and its parent, and may clear its environment. On Linux the keeper adopts such orphans, so
they stay its descendants. Elsewhere they are found by their process group, or by a variable that they inherit.
"""

import ctypes
import json
import os
import signal
import sys
import time
from contextlib import suppress
from threading import Thread

import psutil

_GRACE_S = 3
_POLL_S = 0.02
_TAG = "LOADCHAOS_COMMAND"
_PR_SET_CHILD_SUBREAPER = 36


def started_by(keeper: int, group: int) -> list[psutil.Process]:
    """The living processes of the command that this keeper ran in this process group."""
    members = set(family(keeper))
    if sys.platform != "linux":
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if os.getpgid(process.pid) == group or process.environ().get(_TAG) == str(keeper):
                    members.update(family(process.pid))
    return [member for member in members if member.pid != keeper]


def family(pid: int) -> list[psutil.Process]:
    """A process and its descendants, as far as they live."""
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        return [member for member in (root, *root.children(recursive=True)) if is_alive(member)]
    return []


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _start(command: str) -> int:
    return os.posix_spawn(
        "/bin/sh",
        ["/bin/sh", "-c", command],
        {"PYTHONUNBUFFERED": "1", **os.environ, _TAG: str(os.getpid())},
        file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0), (os.POSIX_SPAWN_DUP2, 2, 1)],
        setsid=True,
        setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these, and the server would inherit that.
    )


def _say(number: int) -> None:
    with suppress(BrokenPipeError):
        os.write(1, b"%d\n" % number)


def _reap(shell: int) -> None:
    """Collects the shell and every adopted process as it ends, until none is left."""
    with suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            if pid == shell:
                _say(os.waitstatus_to_exitcode(status))


def _end(group: int) -> None:
    """The processes are listed again and again, as a server that is going down may still start one."""
    for signals in (signal.SIGTERM, signal.SIGCONT), (signal.SIGKILL,):
        deadline, told = time.monotonic() + _GRACE_S, set[psutil.Process]()
        while time.monotonic() < deadline:
            members = set(started_by(os.getpid(), group))
            if not members:
                return
            # A process that is started during the grace may be the server's own clean-up, so only SIGKILL reaches it.
            untold = members - told if signal.SIGKILL in signals or not told else set()
            for member in untold:
                for number in signals:
                    with suppress(psutil.Error):
                        member.send_signal(number)
            told |= members
            time.sleep(_POLL_S)


def main() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # A service manager may signal every process at once, and the keeper has to be the last to go.
    for number in signal.SIGTERM, signal.SIGHUP, signal.SIGINT:
        signal.signal(number, lambda *_: None)
    line = sys.stdin.readline()
    if not line.endswith("\n"):
        return  # It was started ahead of need, and the need never came.
    shell = _start(json.loads(line))
    # The supervisor reads the command's output to its end, which a copy held here would put off.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    for descriptor in sys.argv[1:]:
        os.close(int(descriptor))
    _say(shell)
    Thread(target=_reap, args=(shell,), daemon=True).start()
    sys.stdin.read()
    _end(shell)


if __name__ == "__main__":
    main()
