"""aiohttp, set up for a tester: no limits, timeouts or redirects, and a hold on each socket."""

import asyncio
import errno
import socket
import ssl
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from time import monotonic
from typing import Any, cast
from urllib.request import getproxies_environment, proxy_bypass
from weakref import WeakSet

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection
from yarl import URL

from loadchaos import __version__
from loadchaos.data.exchange import clip
from loadchaos.data.op import API_PATHS
from loadchaos.drive.messages import Endpoint, Get, Page

OP_HEADER = "X-Loadchaos-Op"
TRANSPORT_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, RuntimeError)
_LOCAL_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.EADDRINUSE, errno.ENOBUFS, errno.ENOMEM)
_KEEP_ALIVE_S = 2.0  # vLLM, SGLang and llama.cpp close an idle socket after 5 s.
_MAX_PAGE_BYTES = 16 << 20

OnConnect = Callable[["Wire", bool], None]
"""Called with a request's socket, and whether it has been used before."""


class _UnusableProxyError(aiohttp.ClientError):
    """It says what is wrong without the proxy's URL, which may hold a password."""


class Wire(ResponseHandler):
    """One socket's protocol."""

    received_at = 0.0
    """Stamped as bytes come off the socket."""
    on_data: Callable[[], None] | None = None
    """Called for new bytes, after every other ready socket has been read and stamped."""
    _is_paused = False

    def data_received(self, data: bytes) -> None:
        if data:  # Without any, aiohttp goes on with what it had held back.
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
            super().resume_reading(*(() if resume_parser else (False,)))

    def connection_lost(self, exc: BaseException | None) -> None:
        # After broken framing in a body, aiohttp closes the socket and leaves the reader waiting for ever.
        body, misframed = self._payload, isinstance(self.exception(), aiohttp.http.HttpProcessingError)
        super().connection_lost(exc)
        if misframed and body is not None and not body.is_eof():
            body.set_exception(aiohttp.ClientPayloadError())


class _Connector(aiohttp.TCPConnector):
    """Hands over the socket before any response has come, which aiohttp otherwise does not."""

    def __init__(self, waiting: dict[str, OnConnect], tls: ssl.SSLContext | bool) -> None:
        super().__init__(limit=0, keepalive_timeout=_KEEP_ALIVE_S, ssl=tls)
        protocol: type[ResponseHandler] = Wire
        self._factory = partial(protocol, loop=asyncio.get_running_loop())
        self._waiting = waiting
        self._used: WeakSet[Any] = WeakSet()

    async def connect(self, req: Any, traces: Any, timeout: Any) -> Connection:
        connection = await super().connect(req, traces, timeout)
        if connection.transport and (notify := self._waiting.pop(req.headers.get(OP_HEADER), None)):
            notify(cast(Wire, connection.protocol), connection.protocol in self._used)
        self._used.add(connection.protocol)
        return connection


class Client:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.urls = {api: URL(endpoint.address.url(path)) for api, path in API_PATHS.items()}
        self.waiting: dict[str, OnConnect] = {}
        self.headers = {"User-Agent": f"loadchaos/{__version__}"} | endpoint.headers
        self.session = aiohttp.ClientSession(
            connector=_Connector(self.waiting, endpoint.tls()),
            timeout=aiohttp.ClientTimeout(total=None),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    @cached_property
    def proxy(self) -> URL | None:
        """Read at the first request, where a bad value is that request's trouble and not the worker's end."""
        return _proxy_for(self.urls["chat"])

    async def get(self, get: Get) -> Page:
        url = URL(get.url)
        # The key is for the target. A metrics or health URL elsewhere does not get it.
        own = url.origin() == self.urls["chat"].origin() and not url.user
        try:
            async with (
                asyncio.timeout(get.timeout_s),
                self.session.get(
                    url, headers=self.headers if own else None, allow_redirects=False, proxy=_proxy_for(url)
                ) as response,
            ):
                body = bytearray()
                while len(body) < _MAX_PAGE_BYTES and (piece := await response.content.readany()):
                    body += piece
                moved = response.headers.get("Location", "") if 300 <= response.status < 400 else ""
                return Page(get.id, response.status, printable(moved) or body.decode(errors="replace"))
        except TimeoutError:
            return Page(get.id, trouble="timeout")
        except TRANSPORT_ERRORS as error:
            return Page(get.id, trouble=describe(error))


def _proxy_for(url: URL) -> URL | None:
    # aiohttp's trust_env would read the variables, and ~/.netrc, in a thread for every request.
    proxies = getproxies_environment()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(f"{url.host}:{url.port}"):
        return None
    with suppress(ValueError):
        if (found := URL(proxy if "://" in proxy else f"http://{proxy}")).host and found.scheme in ("http", "https"):
            return found
    raise _UnusableProxyError("the environment's proxy is not an http or https URL; change it, or set NO_PROXY")


def hang_up(transport: asyncio.Transport, *, reset: bool) -> None:
    with suppress(OSError, RuntimeError):  # The server may have closed it first.
        if reset and (sock := transport.get_extra_info("socket")):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            transport.abort()
        else:
            half_close(transport)  # Closing with unread bytes would send RST alone.
            transport.close()


def half_close(transport: asyncio.Transport) -> None:
    with suppress(OSError, RuntimeError):
        if transport.can_write_eof():
            transport.write_eof()


def is_local(error: BaseException) -> bool:
    """Whether the tester's machine, not the server, ran out of something or failed at the name or the proxy."""
    proxy = isinstance(error, aiohttp.ClientProxyConnectionError | aiohttp.ClientHttpProxyError | _UnusableProxyError)
    return proxy or isinstance(error, aiohttp.ClientConnectorDNSError) or getattr(error, "errno", 0) in _LOCAL_ERRNOS


def describe(error: BaseException) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return f"its certificate is not trusted ({error.certificate_error}); set target.ca_file or target.insecure"
    if isinstance(error, aiohttp.ClientConnectorError):
        refused = error.errno == errno.ECONNREFUSED or "Connect call failed" in str(error)
        words = "connection refused" if refused else error.strerror or type(error.os_error).__name__
        return f"the proxy failed: {words}" if isinstance(error, aiohttp.ClientProxyConnectionError) else words
    if isinstance(error, _UnusableProxyError):
        return str(error)
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy failed: HTTP {error.status}"
    if isinstance(error, aiohttp.ClientResponseError):
        return printable(f"the response is not valid HTTP ({' '.join(error.message.split())})")
    if isinstance(error, aiohttp.ServerDisconnectedError | aiohttp.ClientPayloadError | RuntimeError):
        return "the connection was closed"
    return printable(getattr(error, "strerror", None) or f"{type(error).__name__}: {error}")


def printable(text: str, limit: int = 200) -> str:
    """A header's text, which may hold bytes that are not UTF-8."""
    return clip(text if text.isascii() else text.encode(errors="replace").decode(), limit)
