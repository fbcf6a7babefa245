"""Only the command line handles signals, so that the Python API works off the main thread."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from loadchaos.campaigns.supervisor import Interrupted

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_POLL_S = 0.1


@contextmanager
def interruption() -> Iterator["Interrupted"]:
    """Yields a function that returns once a stopping signal has come. Until the block ends, none is fatal."""
    import trio

    received: list[int] = []

    async def interrupted() -> None:
        while not received:
            await trio.sleep(_POLL_S)

    # A SIGHUP that nohup has us ignore stays ignored.
    wanted = [number for number in _STOPPING if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN]
    before = [signal.signal(number, lambda number, frame: received.append(number)) for number in wanted]
    try:
        yield interrupted
    finally:
        for number, handler in zip(wanted, before, strict=True):
            signal.signal(number, handler)
