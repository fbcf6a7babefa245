"""The commands of `run` actions. Like the launch command, each has a keeper, so nothing it starts outlives the run."""

from collections import deque
from dataclasses import dataclass, field

import trio

from loadchaos.actions.calls import with_output
from loadchaos.target import shell

_LAST_OUTPUT_S = 0.05
"""When a command has ended, its last line may still be in the pipe."""
_BACKGROUND_POLL_S = 1.0


@dataclass
class _Kept:
    """A keeper, which lives until its scope is cancelled."""

    command: shell.Command
    scope: trio.CancelScope
    gone: trio.Event = field(default_factory=trio.Event)
    last_line: deque[str] = field(default_factory=lambda: deque(maxlen=1))


class Commands:
    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._spares: list[_Kept] = []

    async def prepare(self) -> None:
        """Have a keeper ready. Starting one takes long enough for an action to miss the requests that cued it."""
        if not self._spares:
            self._spares.append(await self._nursery.start(self._keep))

    async def run(self, command: str, within_s: float) -> str:
        """Returns why it failed, or an empty text. What it leaves in the background runs on until the run ends."""
        await self.prepare()
        kept, status = self._spares.pop(), None
        try:
            with trio.move_on_after(within_s):
                await kept.command.start(command)
                self._nursery.start_soon(self.prepare)
                status = await kept.command.wait()
        finally:
            if status is None:
                kept.scope.cancel()
                with trio.CancelScope(shield=True):
                    await kept.gone.wait()  # It must not act after its own undo.
        if status is None:
            return f"it did not end within {within_s:g} s"
        self._nursery.start_soon(self._dismiss_when_idle, kept)
        if status == 0:
            return ""
        await trio.sleep(_LAST_OUTPUT_S)
        return with_output(f"it {shell.describe_exit(status)}", "".join(kept.last_line))

    async def _keep(self, task_status: trio.TaskStatus[_Kept]) -> None:
        kept = None
        try:
            with trio.CancelScope() as scope:
                async with shell.kept() as command:
                    kept = _Kept(command, scope)
                    task_status.started(kept)
                    await shell.Lines(kept.last_line.append).drain(command)
                    await trio.sleep_forever()
        finally:
            if kept:
                kept.gone.set()

    @staticmethod
    async def _dismiss_when_idle(kept: _Kept) -> None:
        await trio.sleep(_LAST_OUTPUT_S)
        while kept.command.left_behind():
            await trio.sleep(_BACKGROUND_POLL_S)
        kept.scope.cancel()
