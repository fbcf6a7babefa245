"""One request on the wire: sent, timed, and left on cue."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import aiohttp
import msgspec

from loadchaos.apis.assemble import Assembler
from loadchaos.check.server.silence import Headway
from loadchaos.data.exchange import Ending, Exchange, Row, Stage
from loadchaos.data.finding import SentOp
from loadchaos.data.op import Event, Op
from loadchaos.drive import http
from loadchaos.drive.meter import Meter

_NEVER = 2**62
_MAX_COUNT = 2**31
_STALE_WITHIN_S = 0.25
_HALF_CLOSED_S = 2.0
_SLOW_READ_S = 0.25


class _Body(aiohttp.BytesPayload):
    """Times are taken from when the body is written: with many starts at once, `post()` is long before."""

    def __init__(self, flight: "OpenRequest", data: bytes) -> None:
        super().__init__(data, content_type="application/json")
        self._flight, self._data = flight, data

    async def write_with_length(self, writer: Any, content_length: int | None) -> None:
        flight, halfway = self._flight, len(self._data) // 2
        flight.on_sent()
        if flight.op.leave and flight.op.leave.event == "upload":
            await writer.write(self._data[:halfway])
            await asyncio.sleep(flight.op.leave.delay or 0.02)
            flight.leave()
        else:
            await writer.write(self._data)


class OpenRequest:
    def __init__(self, op: Op, row: Row, meter: Meter, token_limit: int) -> None:
        self.op, self.row = op, row
        self.exchange: Exchange | None = None
        self._meter, self._token_limit = meter, token_limit
        self._assembler = Assembler(streamed=op.streamed, token_limit=token_limit)
        self._waiters: list[tuple[Event, int, Callable[[], object]]] = []
        self._passed: set[Event] = set()
        self._wake_at = _NEVER
        self._task: asyncio.Task[Any] | None = None
        self._transport: asyncio.Transport | None = None
        self._reused = self._leave_when_sent = self._aborted = False
        self._size = 0
        self._last = self._longest_gap = self._retry_after = 0.0

    def when(self, event: Event, count: int, callback: Callable[[], object]) -> None:
        """Call back at an event of this request, or at its end if the event never comes."""
        self._waiters.append((event, count, callback))
        self._notify()

    def headway(self) -> Headway | None:
        first = self.row.first
        return (
            None
            if first is None
            else Headway(self.row.key, first, self._last - self._meter.origin, self._assembler.chunks)
        )

    def leave(self, *, now: bool = False) -> None:
        """The client goes away. A planned leave waits for the request to be sent; `now` does not."""
        if "end" in self._passed or self._aborted:
            return
        if "sent" not in self._passed and not now:
            self._leave_when_sent = True
            return
        if not self.row.left:
            self.row.left, self.row.end, self.row.chunks = self._stage(), self._meter.now(), self._assembler.chunks
            if self.op.how == "half-close" and self._transport and not now:
                http.half_close(self._transport)
                asyncio.get_running_loop().call_later(_HALF_CLOSED_S, self.leave)
                return
        self._aborted = True
        if self._transport:
            http.hang_up(self._transport, reset=self.op.how == "rst")
        if self._task:
            self._task.cancel()

    def on_sent(self) -> None:
        self.row.sent = self._meter.now()
        if "sent" not in self._passed:
            self._meter.batch.started.append(SentOp(self.op, self.row, self._size))
        self._pass("sent")
        if self._leave_when_sent:
            asyncio.get_running_loop().call_soon(self.leave)

    async def fly(self, client: http.Client) -> Exchange:
        self._task = asyncio.current_task()
        ending: Ending = "whole"
        trouble = ""
        try:
            await self._request_on_a_live_socket(client)
        except asyncio.CancelledError:
            if not self._aborted or not self._task:
                raise
            self._task.uncancel()
        except http.TRANSPORT_ERRORS as error:
            ending, trouble = self._broken(error), http.describe(error)
            # aiohttp raises one shared error for all closed responses, whose traceback would keep each for ever.
            error.__traceback__ = None
        self._task = None
        client.waiting.pop(self.row.key, None)
        return self._land("left" if self.row.left else "flood" if self._assembler.flooded else ending, trouble)

    def settle(self, exchange: Exchange) -> None:
        """Tell those who wait for this request that it has ended and been judged."""
        self.exchange = exchange
        self._pass("end")

    async def _request_on_a_live_socket(self, client: http.Client) -> None:
        """Some servers close a socket that they promised to keep. That request is sent again, and counted as such."""
        while True:
            try:
                return await self._request(client)
            except http.TRANSPORT_ERRORS as error:
                at_once = "sent" not in self._passed or self._meter.now() - self.row.sent < _STALE_WITHIN_S
                if not (self._reused and at_once) or self.row.status or self.row.left or http.is_local(error):
                    raise
            # With no more reuse, a server that drops requests cannot hide behind this a second time.
            client.headers["Connection"], self._reused = "close", False
            self._meter.batch.resent += 1

    async def _request(self, client: http.Client) -> None:
        op, row = self.op, self.row
        data = msgspec.json.encode(op.body)
        self._size, client.waiting[row.key] = len(data), self._on_connect
        headers = {**client.headers, **op.headers, http.OP_HEADER: row.key}
        async with client.session.post(
            client.urls[op.api], data=_Body(self, data), headers=headers, allow_redirects=False, proxy=client.proxy
        ) as response:
            self._on_headers(response, client.endpoint.replica_header)
            if op.read == "never" and self._transport:
                self._transport.pause_reading()
                await asyncio.Event().wait()
            self._lane = self._meter.lanes[row.workload]
            try:
                await (self._read_slowly if op.read == "slowly" else self._read_promptly)(response)
            except http.TRANSPORT_ERRORS:
                # aiohttp raises before it hands over what it had buffered, which is often the error frame.
                self._take(b"".join(getattr(response.content, "_buffer", ())))
                raise

    async def _read_promptly(self, response: aiohttp.ClientResponse) -> None:
        """The socket's own callback takes each piece. Waking this task for it would cost a third more a token."""
        content, wire = response.content, self._wire

        def drain() -> None:
            if content.exception():
                return  # The task has ended, or is about to.
            try:
                self._take(content.read_nowait())
                if self._assembler.flooded:
                    response.close()
            except Exception as error:
                content.set_exception(error)  # For the task to raise.

        if not content.is_eof():
            wire.on_data = drain
            try:
                drain()
                if not content.exception():
                    await content.wait_eof()
            finally:
                if wire.on_data is drain:  # A socket that is given back may be another request's by now.
                    wire.on_data = None
        self._take(content.read_nowait())

    async def _read_slowly(self, response: aiohttp.ClientResponse) -> None:
        while not self._assembler.flooded and (piece := await response.content.readany()):
            gaps = len(self._lane.gaps)
            self._take(piece)
            del self._lane.gaps[gaps:]  # They are our own doing.
            if (transport := self._transport) and not transport.is_closing():
                transport.pause_reading()
                await asyncio.sleep(_SLOW_READ_S)
                with suppress(RuntimeError):
                    transport.resume_reading()

    def _take(self, piece: bytes) -> None:
        """The hot path: once for every token of the run."""
        if not piece or not (count := self._assembler.feed(piece)):
            return
        now, lane = self._wire.received_at, self._lane
        lane.tally.tokens += count
        if self._last:
            lane.gaps.append(gap := now - self._last)
            if gap > self._longest_gap:
                self._longest_gap = gap
        else:
            self.row.first = now - self._meter.origin
        if count > 1:
            lane.gaps += [0.0] * (count - 1)
        self._last = self._meter.last_output = now
        if self._assembler.chunks >= self._wake_at:
            self._notify()

    def _on_connect(self, wire: http.Wire, reused: bool) -> None:
        self._wire, self._transport, self._reused = wire, wire.transport, reused

    def _on_headers(self, response: aiohttp.ClientResponse, replica_header: str) -> None:
        row, headers = self.row, response.headers
        row.status = response.status
        row.request_id = http.printable(headers.get("X-Request-Id", ""), 80)
        if replica_header:
            row.replica = http.printable(headers.get(replica_header, ""), 60)
        if response.status != 200:
            self._assembler = Assembler(streamed=False, token_limit=self._token_limit, status=response.status)
            with suppress(ValueError):
                self._retry_after = min(86_400, max(0, float(headers.get("Retry-After", 0))))
        if response.connection is None:
            self._transport = None  # The whole response is here, and its socket is already another request's.
        else:
            response.connection.add_callback(lambda: setattr(self, "_transport", None))
        self._pass("headers")

    def _broken(self, error: BaseException) -> Ending:
        if http.is_local(error):
            return "local"
        return "refused" if isinstance(error, aiohttp.ClientConnectorError) else "cut"

    def _land(self, ending: Ending, trouble: str) -> Exchange:
        row, assembler = self.row, self._assembler
        if "sent" not in self._passed:
            self._meter.batch.started.append(SentOp(self.op, row, self._size))
        self._aborted, counted = True, assembler.chunks
        reply = assembler.finish(intact=ending == "whole")
        row.end, row.chunks = row.end or self._meter.now(), counted
        row.request_id = row.request_id or http.printable(reply.id, 80)
        stated = reply.usage.completion_tokens if reply.usage and ending == "whole" else None
        row.estimated = not stated or not 0 < stated < _MAX_COUNT
        row.tokens = assembler.chunks if row.estimated or stated is None else stated
        if row.estimated and not self.op.streamed:
            row.tokens = sum(len(choice.content.split()) for choice in reply.choices.values())
        row.prompt_tokens = min(max(0, reply.usage.prompt_tokens or 0), _MAX_COUNT) if reply.usage else 0
        return Exchange(self.op, row, reply, ending, trouble, assembler.raw, self._retry_after, self._longest_gap)

    def _stage(self) -> Stage:
        if self.op.leave and self.op.leave.event == "upload":
            return "upload"
        if not self.op.streamed:
            return "reply"
        return "tool" if self._assembler.tool_chunks else "stream" if self._assembler.chunks else "waiting"

    def _pass(self, event: Event) -> None:
        self._passed.add(event)
        if self._waiters:
            self._notify()

    def _notify(self) -> None:
        counts = {"token": self._assembler.chunks, "tool": self._assembler.tool_chunks}
        waiters, self._waiters, self._wake_at = self._waiters, [], _NEVER
        for waiter in waiters:
            event, count, callback = waiter
            if "end" in self._passed or event in self._passed or counts.get(event, 0) >= count:
                callback()
            else:
                self._waiters.append(waiter)
                if event in counts:
                    self._wake_at = min(self._wake_at, count if event == "token" else counts["token"] + 1)
