"""The standalone script's actions. The script holds a copy of this, so only Python 3.9 may be used.

A step's "action" is a plan of actions/plan.py as plain data. This file knows the kinds of deed that a plan is made of,
and no built-in action by its name. An undo is noted as owed before its action is done, and is struck off only once it
has worked, so that `undo_all` can make up for it however the script ends.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import glob
import math
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Awaitable, Callable
from typing import Any

POLL_S = 0.01
SHELLS = ("sh", "dash", "bash", "zsh", "ksh", "ash", "busybox")


class ActionError(Exception):
    pass


def processes() -> dict[int, tuple[int, str]]:
    """Each living process with its parent and its program. A container may lack `ps`, and macOS has no /proc."""
    rows = []
    for path in glob.glob("/proc/[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError), open(path, errors="replace") as file:
            pid, _, rest = file.read().partition(" (")
            program, _, rest = rest.rpartition(") ")
            state, parent = rest.split()[:2]
            rows.append([pid, parent, state, program])
    if not rows:
        listing = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid=,stat=,comm="], text=True)
        rows = [line.split(None, 3) for line in listing.splitlines()]
    return {int(row[0]): (int(row[1]), os.path.basename(row[-1])) for row in rows if not row[2].startswith("Z")}


def receivers(server: int, to: str) -> list[int]:
    """The server and all that it started, its top process, or for "engine" the last of its descendants."""
    table = processes()
    family = [server] if server in table else []
    for member in family:
        family += [pid for pid, (parent, _) in sorted(table.items()) if parent == member and pid != os.getpid()]
    if to == "all":
        return family
    programs = [pid for pid in family if table[pid][1] not in SHELLS] or family
    return programs[:1] if to == "top" else programs[-1:]


def send_signal(name: str, pids: list[int]) -> bool:
    """Returns whether any of them got it."""
    has_reached = False
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.Signals[name])
            has_reached = True
    return has_reached


async def run_command(command: str, within_s: float) -> None:
    """It has a session of its own, so that Ctrl-C does not reach an undo, or a server that the undo has started."""
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            command, shell=True, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
        deadline = time.monotonic() + within_s
        try:
            while process.poll() is None:
                if time.monotonic() > deadline:
                    raise ActionError(f"it did not end within {within_s:g} s")
                await asyncio.sleep(POLL_S)
        finally:
            if process.poll() is None:  # It must not act after its own undo.
                os.killpg(process.pid, signal.SIGKILL)
        if process.returncode:
            output.seek(0)
            last_line = output.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise ActionError(f"it exited with status {process.returncode}: {last_line}")


class Window:
    """One action that was done. What it allows holds from its start until `recover_within` after its end."""

    def __init__(self, name: str, plan: dict[str, Any]) -> None:
        self.name, self.plan, self.allows = name, plan, plan["allows"]
        self.start, self.covered_until = time.monotonic(), math.inf
        self.pids: list[int] = []
        self.owes_undo, self.has_relaunched, self.trouble = plan["undo"] is not None, False, ""


class Actions:
    def __init__(
        self,
        case: dict[str, Any],
        say: Callable[[str], None],
        post: Callable[[str, Any], Awaitable[str]],
        is_serving: Callable[[], Awaitable[bool]],
    ) -> None:
        """`post` returns why it failed, or an empty text."""
        self.settings, self.say, self.post, self.is_serving = case["actions"], say, post, is_serving
        plans = [step["action"] for step in case["steps"] if "action" in step]
        self.kinds = {deed["type"] for plan in plans for deed in (plan["do"], plan["undo"]) if deed}
        self.pid, self.start_command = 0, ""
        self.windows: list[Window] = []

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        if "Signal" in self.kinds:
            parser.add_argument("--pid", type=int, help="The server's process id, for the steps that send a signal.")
        if "Start" in self.kinds:
            parser.add_argument("--start", metavar="COMMAND", help="Starts the server again when a step has ended it.")

    def prepare(self, given: argparse.Namespace) -> str:
        """Takes the options, and returns what is missing for the actions, or an empty text."""
        self.pid, self.start_command = getattr(given, "pid", 0), getattr(given, "start", "")
        if "Signal" in self.kinds and not self.pid:
            return "a step sends a signal to the server; run this on its machine, and give its process id with --pid"
        if "Signal" in self.kinds and (self.pid == 1 or self.pid not in processes()):
            return f"--pid {self.pid} is no process that can be the server"
        if "Start" in self.kinds and not self.start_command:
            return "a step ends the server; give the command that starts it again with --start"
        unset = [name for name in self.settings["variables"] if name not in os.environ]
        if unset:
            return f"an action needs a secret; export {', '.join(unset)}"
        # Each of these would otherwise end the script with an undo still owed.
        for number in signal.SIGTERM, signal.SIGHUP:
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, signal.default_int_handler)
        return ""

    async def play(self, step: dict[str, Any], events: set[str]) -> None:
        """With `for`, or where the undo starts the server, the window lasts until the undo. Any other undo is held."""
        plan = step["action"]
        window = Window(step["name"], plan)
        self.windows.append(window)
        events.add("sent")
        window.trouble = await self.try_deed(window, plan["do"])
        starts_server = plan["undo"] and plan["undo"]["type"] == "Start"
        if window.trouble:
            await self.undo(window)
        elif plan["for"] is not None or starts_server:
            await asyncio.sleep(plan["for"] or 0)
            await self.undo(window)
        window.covered_until = time.monotonic() + plan["recover_within"]
        events.add("end")

    async def undo(self, window: Window) -> None:
        if window.owes_undo:
            window.owes_undo = bool(await self.try_deed(window, window.plan["undo"]))

    async def undo_all(self) -> None:
        """The latest goes first. Signals go before all else, since a stopped server answers no call."""
        latest_first = self.windows[::-1]
        for window in sorted(latest_first, key=lambda window: not window.pids):
            await self.undo(window)
        self.windows = [window for window in self.windows if window.owes_undo]

    def settle(self) -> None:
        """The script is ending, perhaps early. A second Ctrl-C gives up, and what is left is said."""
        with contextlib.suppress(KeyboardInterrupt):
            asyncio.run(self.undo_all())
        for text in self.owed():
            self.say(f"STILL TO BE UNDONE: {text}")

    def owed(self) -> list[str]:
        return [window.plan["undo"]["text"] for window in self.windows if window.owes_undo]

    async def try_deed(self, window: Window, deed: dict[str, Any]) -> str:
        """Returns why it failed, or an empty text."""
        self.say(f"{window.name}: {deed['text']}")
        try:
            await self.do_deed(window, deed)
        except (ActionError, OSError) as error:
            self.say(f"{window.name} failed: {error}")
            return f"{window.name}: {deed['text']}: {error}"
        return ""

    async def do_deed(self, window: Window, deed: dict[str, Any]) -> None:
        if deed["type"] == "Post":
            trouble = await self.post(deed["path"], deed["body"])
            if trouble:
                raise ActionError(trouble)
        elif deed["type"] == "Shell":
            # A secret that was written out in the command may stand between single quotes, where a shell fills nothing.
            written_out = r"\$\{(" + self.settings["secret_prefix"] + r"\w+)\}"
            command = re.sub(written_out, lambda found: os.environ.get(found[1], ""), deed["command"])
            await run_command(command, self.settings["within_s"])
        elif deed["type"] == "Signal":
            await self.signal_server(window, deed)
        elif deed["type"] == "Start":
            await self.start_server(window)
        else:
            raise ActionError("this script has no way to do that")

    async def signal_server(self, window: Window, deed: dict[str, Any]) -> None:
        if deed is window.plan["undo"] and window.pids:
            # Where two actions overlap, a process gets the undo only with that of the later one.
            others = [other for other in self.windows if other is not window and other.owes_undo]
            held = {pid for other in others if other.plan["undo"] == deed for pid in other.pids}
            send_signal(deed["name"], [pid for pid in window.pids if pid not in held])
            return
        family = receivers(self.pid, "all")
        window.pids = receivers(self.pid, deed["to"])
        if not send_signal(deed["name"], window.pids):
            window.owes_undo = False
            raise ActionError(f"process {self.pid} is gone, or may not be signalled")
        if deed["ends_server"]:
            await self.wait_until_gone(window.pids)
            send_signal("SIGKILL", [pid for pid in processes() if pid in family])

    async def wait_until_gone(self, pids: list[int]) -> None:
        """The server may finish its open requests first."""
        deadline = time.monotonic() + self.settings["drain_s"]
        while processes().keys() & pids and time.monotonic() < deadline:
            await asyncio.sleep(5 * POLL_S)

    async def start_server(self, window: Window) -> None:
        """The new server outlives the script, as the one that it replaces would have."""
        if not window.has_relaunched:
            await self.wait_until_gone(window.pids)
            with tempfile.NamedTemporaryFile(prefix="server-", suffix=".log", delete=False) as log:
                self.server = subprocess.Popen(
                    self.start_command, shell=True, stdin=subprocess.DEVNULL, stdout=log, stderr=log,
                    start_new_session=True,
                )  # fmt: skip
            self.pid, window.has_relaunched = self.server.pid, True
            self.say(f"The server is now process {self.pid}, and writes to {log.name}.")
        deadline = time.monotonic() + self.settings["within_s"]
        while not await self.is_serving():
            if self.server.poll():
                raise ActionError(f"the command of --start exited with status {self.server.returncode}")
            if time.monotonic() > deadline:
                raise ActionError(f"the server does not generate after {self.settings['within_s']:g} s")
            await asyncio.sleep(0.25)

    # What the windows mean for the verdict.

    def trouble(self) -> str:
        return next((window.trouble for window in self.windows if window.trouble), "")

    def unwell_until(self) -> float:
        """Until then the server need not serve as usual, so a probe or a reading proves nothing."""
        return max((window.covered_until for window in self.windows if window.allows), default=0.0)

    def silence_counts_from(self) -> float:
        covers = [window.covered_until for window in self.windows if "silence" in window.allows]
        return min(time.monotonic(), max(covers, default=0.0))

    def allows_failure(self, sent: float, ended: float, was_taken_up: bool) -> bool:
        """A failed request was cut if the server had taken it up, and refused otherwise."""
        for window in self.windows:
            fate = "cut" if was_taken_up or sent < window.start else "refused"
            ended_in_it = window.start <= ended <= window.covered_until
            was_refused_in_it = fate == "refused" and sent <= window.covered_until
            if fate in window.allows and (ended_in_it or was_refused_in_it):
                return True
        return False
