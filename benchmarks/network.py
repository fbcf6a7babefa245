"""Is a healthy server left alone across a slow network, and when the tester itself is stopped?

    python benchmarks/network.py slow --seeds 10     # a 300 ms round trip; idle connections close after 0 to 1 s
    python benchmarks/network.py stopped             # SIGSTOP for 30 s: the supervisor, the workers, and both

Each run is `mixed` against the simulator. Exits 1 on any error finding.
"""

import argparse
import asyncio
import json
import random
import signal
import sys
import tempfile
from asyncio.subprocess import PIPE
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import psutil

ONE_WAY_S, STOPPED_S = 0.15, 30


@asynccontextmanager
async def simulator() -> AsyncIterator[int]:
    process = await asyncio.create_subprocess_exec(sys.executable, "-m", "loadchaos.sim", stdout=PIPE)
    assert process.stdout is not None
    port = int((await process.stdout.readline()).rpartition(b":")[2])
    draining = asyncio.ensure_future(process.stdout.read())
    try:
        yield port
    finally:
        process.kill()
        await draining


async def relay(client: tuple[asyncio.StreamReader, asyncio.StreamWriter], port: int, rng: random.Random) -> None:
    """Delays both directions. The server's end closes a connection that has been idle since its last response."""
    server, loop = await asyncio.open_connection("127.0.0.1", port), asyncio.get_running_loop()
    idle_timer: list[asyncio.TimerHandle] = []

    def deliver(writer: asyncio.StreamWriter, data: bytes) -> None:
        while writer is server[1] and idle_timer:
            idle_timer.pop().cancel()
        if not data:
            writer.close()
        elif not writer.is_closing():
            writer.write(data)

    async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        queue: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

        async def send_when_due() -> None:
            data = b"first"
            while data:
                due, data = await queue.get()
                await asyncio.sleep(due - loop.time())
                deliver(writer, data)

        sending = asyncio.ensure_future(send_when_due())
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                queue.put_nowait((loop.time() + ONE_WAY_S, data))
                if writer is client[1] and data.endswith((b"0\r\n\r\n", b"}")):
                    idle_timer.append(loop.call_later(rng.random(), server[1].close))
        queue.put_nowait((loop.time() + ONE_WAY_S, b""))
        await sending

    with suppress(asyncio.CancelledError):
        await asyncio.gather(carry(client[0], server[1]), carry(server[0], client[1]))


async def run(label: str, port: int, seed: int, duration: str, stop: slice | None = None) -> bool:
    """`stop` picks the processes to stop, from the supervisor and then its workers."""
    with tempfile.TemporaryDirectory() as folder:
        options = ["--url", f"127.0.0.1:{port}", "--seed", str(seed), "--duration", duration, "--out", folder]
        options += ["--set", "slo={itl: {p99: 10s}, e2e: {p99: 20s}}", "--concurrency", "4", "--json", "--quiet"]
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "loadchaos", "run", "mixed", *options, stdout=PIPE
        )
        if stop:
            await asyncio.sleep(15)
            family = [supervisor := psutil.Process(process.pid), *supervisor.children()][stop]
            for number, wait_s in ((signal.SIGSTOP, STOPPED_S), (signal.SIGCONT, 0)):
                for member in family:
                    member.send_signal(number)
                await asyncio.sleep(wait_s)
        summary = json.loads((await process.communicate())[0])
    errors = [each["title"] for each in summary["findings"] if each["severity"] == "error"]
    print(
        f"| {label} | {summary['verdict']} | {'; '.join(errors + summary['reasons'] + summary['tester']['warnings'])} |"
    )
    return not errors


async def slow(seed: int) -> bool:
    rng = random.Random(seed)
    async with (
        simulator() as port,
        await asyncio.start_server(lambda *ends: relay(ends, port, rng), "127.0.0.1") as proxy,
    ):
        return await run(f"seed {seed}", proxy.sockets[0].getsockname()[1], seed, "15s")


async def stopped(label: str, which: slice) -> bool:
    async with simulator() as port:
        return await run(f"{label} stopped", port, 1, "50s", which)


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["slow", "stopped"])
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    stops = {"supervisor": slice(1), "workers": slice(1, None), "both": slice(None)}
    runs = map(slow, range(1, given.seeds + 1)) if given.what == "slow" else map(stopped, stops, stops.values())
    return 0 if all(await asyncio.gather(*runs)) else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
