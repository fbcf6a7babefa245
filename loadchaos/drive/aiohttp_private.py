"""Everything that depends on aiohttp's private or undocumented names.

A minor release of aiohttp may change any of them, so pyproject.toml allows only the minor versions that are tested.
They give a load tester three things that the public API does not: a request's socket before its response has come,
the time at which bytes were read, and a way to read a stream without waking a task for each token.
"""

import asyncio
import ssl
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic
from typing import Any, cast
from weakref import WeakSet

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError

FramingError = HttpProcessingError
"""What aiohttp's parser raises for bytes that are not valid HTTP."""

OnConnect = Callable[["TimedProtocol", bool], None]
"""Called with the protocol of a request's socket, and whether an earlier request has used that socket."""
Write = Callable[[bytes], Awaitable[None]]


class TimedProtocol(ResponseHandler):
    """The asyncio protocol of one socket. It notes when bytes arrive, and can call back for them."""

    received_at = 0.0
    """The monotonic time at which the latest bytes were read from the socket."""
    on_data: Callable[[], None] | None = None
    """Called for new bytes once every other ready socket has been read, so that decoding delays no timestamp."""
    _is_paused = False

    def data_received(self, data: bytes) -> None:
        if data:  # aiohttp also calls this with no data, to parse bytes that it had read earlier.
            self.received_at = monotonic()
        ResponseHandler.data_received(self, data)
        if self.on_data:
            self._loop.call_soon(self.on_data)

    def pause_reading(self) -> None:
        self._is_paused = True
        super().pause_reading()

    def resume_reading(self, resume_parser: bool = True) -> None:
        # aiohttp 3.14 resumes after every read, paused or not, which runs its parser a second time for each token.
        if self._is_paused:
            self._is_paused = False
            # Before 3.14 this method takes no argument.
            super().resume_reading(*(() if resume_parser else (False,)))

    def connection_lost(self, exc: BaseException | None) -> None:
        # After broken framing in a body, aiohttp closes the socket and leaves the reader waiting for ever.
        body, misframed = self._payload, isinstance(self.exception(), FramingError)
        super().connection_lost(exc)
        if misframed and body is not None and not body.is_eof():
            body.set_exception(aiohttp.ClientPayloadError())


class NotifyingConnector(aiohttp.TCPConnector):
    """Tells a request which socket it has got, so that its client can disconnect before the response comes.

    `on_connect` holds the callback of each request that waits for a socket, under the value of its `key_header`.
    """

    def __init__(
        self, on_connect: dict[str, OnConnect], key_header: str, tls: ssl.SSLContext | bool, keep_alive_s: float
    ) -> None:
        super().__init__(limit=0, keepalive_timeout=keep_alive_s, ssl=tls)
        protocol: type[ResponseHandler] = TimedProtocol
        self._factory = partial(protocol, loop=asyncio.get_running_loop())
        self._on_connect, self._key_header = on_connect, key_header
        self._used: WeakSet[Any] = WeakSet()

    async def connect(self, req: Any, traces: Any, timeout: Any) -> Connection:
        connection = await super().connect(req, traces, timeout)
        if connection.transport and (notify := self._on_connect.pop(req.headers.get(self._key_header), None)):
            notify(cast(TimedProtocol, connection.protocol), connection.protocol in self._used)
        self._used.add(connection.protocol)
        return connection


class JsonBody(aiohttp.BytesPayload):
    """A request body that `upload` writes, so that the caller knows when it is sent and can stop halfway."""

    def __init__(self, data: bytes, upload: Callable[[bytes, Write], Awaitable[None]]) -> None:
        super().__init__(data, content_type="application/json")
        self._data, self._upload = data, upload

    async def write_with_length(self, writer: Any, content_length: int | None) -> None:
        # aiohttp holds this object until the reply ends, and a thousand long prompts would fill the memory.
        data, self._data, self._value = self._data, b"", b""
        await self._upload(data, writer.write)


def unread_bytes(response: aiohttp.ClientResponse) -> bytes:
    """The body bytes that had arrived when the connection broke. aiohttp's readers raise without returning them."""
    return b"".join(getattr(response.content, "_buffer", ()))


def on_socket_released(response: aiohttp.ClientResponse, callback: Callable[[], None]) -> None:
    """Call back when the response no longer owns its socket. If all of it came with the headers, that is now."""
    if response.connection is None:
        callback()
    else:
        response.connection.add_callback(callback)
