"""The supervisor's reads from its workers and from a launched server."""

import trio

from loadchaos.drive.pool.pipes import read_to_end


def test_reads_grow_with_a_flood_and_shrink_after_it_and_lose_nothing():
    writes, asked, taken = [b"a" * 300_000, b"b" * 50, b"c" * 50, b"d" * 50], [], []

    class Pipe:
        unread = list(writes)

        async def receive_some(self, size):
            asked.append(size)
            first = self.unread.pop(0) if self.unread else b""
            if len(first) > size:
                self.unread.insert(0, first[size:])
            return first[:size]

    trio.run(read_to_end, Pipe(), taken.append)
    assert b"".join(taken) == b"".join(writes)
    assert (max(asked), asked[-3:]) == (65_536, [1024] * 3)
