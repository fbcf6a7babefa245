"""Reading from the pipes that stay open for a whole run."""

from collections.abc import Callable

import trio

_LEAST_BYTES, _MOST_BYTES = 1 << 10, 1 << 16


async def read_to_end(stream: trio.abc.ReceiveStream, take: Callable[[bytes], None]) -> None:
    """Each read asks for about twice what the last one got.

    A read allocates what it asks for and then shrinks it. Small pieces cut from 64 KB blocks fragment glibc's heap,
    and the supervisor would grow all night.
    """
    size = _LEAST_BYTES
    while piece := await stream.receive_some(size):
        take(bytes(piece))
        size = min(_MOST_BYTES, max(_LEAST_BYTES, 2 * len(piece)))
