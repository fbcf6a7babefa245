"""What the `gateway` profile reports with nothing in between, and with a known delay in between.

python benchmarks/gateway.py [--seeds N] [--duration TIME]
"""

import argparse
import asyncio
import socket
import sys
import tempfile
from contextlib import closing, suppress
from multiprocessing import Process
from statistics import median

import loadchaos

PLANTED_MS = 20


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def delaying_proxy(listener: socket.socket, upstream: int, delay_ms: float) -> None:
    """Passes bytes both ways, and holds each piece of a request back."""

    async def pipe(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay_s: float) -> None:
        with closing(writer), suppress(OSError):
            while piece := await reader.read(1 << 20):
                if delay_s:
                    await asyncio.sleep(delay_s)
                writer.write(piece)

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", upstream)
        await asyncio.gather(pipe(reader, far_writer, delay_ms / 1000), pipe(far_reader, writer, 0))

    async def serve() -> None:
        await (await asyncio.start_server(connect, sock=listener)).serve_forever()

    import uvloop

    uvloop.run(serve())


def run(port: int, upstream: int, seed: int, duration: str) -> tuple[bool, float]:
    """Whether the run passed with no finding, and the median that was added to a first token at 64 streams."""
    with tempfile.TemporaryDirectory() as folder:
        sets = [f"upstream.port={upstream}"]
        summary = loadchaos.run("gateway", url=f"127.0.0.1:{port}", sets=sets, seed=seed, duration=duration, out=folder)
    assert summary.gateway is not None
    # With nothing in between, a run is inconclusive for that reason alone.
    is_clean = not summary.findings and all(reason.startswith("no gateway") for reason in summary.reasons)
    return is_clean, summary.gateway.added_latency[-1].ttft_ms.p50 or 0


def through_proxy(upstream: int, delay_ms: float) -> float:
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        (proxy := Process(target=delaying_proxy, args=(listener, upstream, delay_ms), daemon=True)).start()
        _, added = run(listener.getsockname()[1], upstream, 0, "20s")
        proxy.kill()
    return added


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--duration", default="12s", help="of each run with nothing in between")
    given, upstream = parser.parse_args(), free_port()
    passes, added = zip(*(run(upstream, upstream, seed, given.duration) for seed in range(given.seeds)), strict=True)
    print(f"Nothing in between: {sum(passes)} of {given.seeds} seeds have no finding; {median(added):.2f} ms added")
    # The proxy takes time of its own, so it is also measured with no delay.
    bare, delayed = (through_proxy(upstream, delay_ms) for delay_ms in (0, PLANTED_MS))
    print(f"A proxy: {bare:.2f} ms, and {delayed:.2f} ms with {PLANTED_MS} ms planted in it")
    return int(not all(passes) or median(added) >= 2 or abs(delayed - bare - PLANTED_MS) > 2)


if __name__ == "__main__":
    sys.exit(main())
