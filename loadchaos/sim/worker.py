"""A real child process behind the engine, for testers that kill or pause one."""

import asyncio
import os
import subprocess
import sys
from collections.abc import Callable

# It echoes one byte for each step, and ends with its parent because its input closes.
# It ignores SIGTERM, so that the server can drain when its whole process group gets one.
_ECHO = """import os, signal
signal.signal(signal.SIGTERM, signal.SIG_IGN)
while byte := os.read(0, 1): os.write(1, byte)  # EngineCore"""


class Worker:
    def __init__(self, on_death: Callable[[], None]) -> None:
        self._on_death = on_death
        self._answered = asyncio.Event()
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _ECHO],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin.fileno(), self._process.stdout.fileno()
        asyncio.get_running_loop().add_reader(self._output, self._read)

    async def step(self) -> None:
        """Returns once the child has answered, which a dead one never does."""
        self._answered.clear()
        if self._process.poll() is None:
            try:
                os.write(self._input, b".")
            except BrokenPipeError:
                self.close()
        await self._answered.wait()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def _read(self) -> None:
        if os.read(self._output, 1):
            self._answered.set()
            return
        asyncio.get_running_loop().remove_reader(self._output)
        self.close()
        self._on_death()
