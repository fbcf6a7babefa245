"""The least that an aiohttp client can do: frame SSE, decode each event's JSON, and time the first token.

python benchmarks/bare.py URL STREAMS REQUESTS TOKENS
"""

import asyncio
import sys
import time
from pathlib import Path

import aiohttp
import msgspec
import uvloop


async def main(url: str, streams: int, requests: int, tokens: int) -> None:
    body = {"model": "metronome", "messages": [{"role": "user", "content": "Go"}], "stream": True, "max_tokens": tokens}
    turns, decode, waits = iter(range(requests)), msgspec.json.Decoder().decode, []

    async def client(session: aiohttp.ClientSession) -> None:
        for _ in turns:
            sent, pending, first = time.monotonic(), b"", 0.0
            async with session.post(f"{url}/v1/chat/completions", json=body) as response:
                while piece := await response.content.readany():
                    *events, pending = (pending + piece).split(b"\n\n")
                    for event in events:
                        if event != b"data: [DONE]" and decode(event[6:])["choices"] and not first:
                            first = time.monotonic()
            waits.append((first - sent) * 1000)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(client(session) for _ in range(streams)))
    waits.sort()
    percentiles = {f"p{percent}": waits[len(waits) * percent // 100] for percent in (50, 99)}
    Path("ttft.json").write_bytes(msgspec.json.encode(percentiles))


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1], *map(int, sys.argv[2:])))
