"""A proxy that gives some chat requests the picture of another one that is in flight, as a mixed-up cache would.

    python benchmarks/picture_swapper.py PORT UPSTREAM_URL [--share 0.1]
    loadchaos run hunt --url 127.0.0.1:PORT

Put it before a server with a vision model. It prints a line for each swap, and passes all else on unchanged.
"""

import argparse
import json
import random
from collections.abc import AsyncIterator

import aiohttp
from aiohttp import web

_HOP_HEADERS = ("host", "content-length", "transfer-encoding", "connection", "content-encoding")


def pictures_in(body: object) -> list[dict]:
    """The `image_url` objects of a body, which may be invalid on purpose."""
    if isinstance(body, list):
        return [picture for item in body for picture in pictures_in(item)]
    if not isinstance(body, dict):
        return []
    picture = body.get("image_url")
    return [picture] if isinstance(picture, dict) else pictures_in(list(body.values()))


class Swapper:
    def __init__(self, upstream: str, share: float) -> None:
        self._upstream, self._share = upstream, share
        self._in_flight: list[str] = []

    async def session(self, app: web.Application) -> AsyncIterator[None]:
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as self._http:
            yield

    async def handle(self, request: web.Request) -> web.StreamResponse:
        data = await request.read()
        if b'"image_url"' not in data:
            return await self._pass_on(request, data)
        body = json.loads(data)
        pictures = pictures_in(body)
        if not pictures:
            return await self._pass_on(request, data)
        own = pictures[0]["url"]
        others = [url for url in self._in_flight if url != own]
        if others and random.random() < self._share:
            pictures[0]["url"] = random.choice(others)
            print("swapped", flush=True)
        self._in_flight.append(own)
        try:
            return await self._pass_on(request, json.dumps(body).encode())
        finally:
            self._in_flight.remove(own)

    async def _pass_on(self, request: web.Request, data: bytes) -> web.StreamResponse:
        headers = {name: value for name, value in request.headers.items() if name.lower() not in _HOP_HEADERS}
        async with self._http.request(
            request.method, self._upstream + request.path_qs, data=data, headers=headers
        ) as got:
            response = web.StreamResponse(status=got.status, headers={"Content-Type": got.content_type})
            await response.prepare(request)
            async for piece in got.content.iter_any():
                await response.write(piece)
            return response


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("port", type=int)
    parser.add_argument("upstream")
    parser.add_argument("--share", type=float, default=0.1, help="of the pictures that have a neighbour")
    given = parser.parse_args()
    swapper, app = Swapper(given.upstream.rstrip("/"), given.share), web.Application(client_max_size=64 << 20)
    app.cleanup_ctx.append(swapper.session)
    app.router.add_route("*", "/{path:.*}", swapper.handle)
    web.run_app(app, host="127.0.0.1", port=given.port, handler_cancellation=True, print=None)


if __name__ == "__main__":
    main()
