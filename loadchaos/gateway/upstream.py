"""The scripted upstream. It runs in the worker that sends the load, so both ends of a request share one clock."""

import asyncio
import os
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

import msgspec
from aiohttp import web

from loadchaos.apis import chat_upstream
from loadchaos.apis.errors import DECODE_ERRORS
from loadchaos.apis.meaning import meaningful_part
from loadchaos.data.events import UpstreamCounted
from loadchaos.data.exchange import Exchange, Row
from loadchaos.data.op import Op
from loadchaos.data.units import Json
from loadchaos.data.upstream import UNSCRIPTED, Answer, Attempt, Transit
from loadchaos.drive import http
from loadchaos.drive.messages import Serve
from loadchaos.drive.meter import Meter
from loadchaos.drive.request import OpenRequest
from loadchaos.gateway import verdict
from loadchaos.gateway.keys import without_keys
from loadchaos.gateway.plan import with_fresh_marker
from loadchaos.traffic.marker import markers_in

_LARGEST_BODY, _MOST_ATTEMPTS = 16 << 20, 200
_POLL_S = 0.02
_LINGER_S = 0.5
"""After a client has left, a gateway gets this long to send its request late, or again."""
_ARRIVALS_END_S = 2.0
"""An answer that waits for other requests starts when none has arrived for this long."""
_LONGEST_SILENCE_S = 12.0


@dataclass
class Expected:
    """A request that a client has sent to the gateway."""

    answer: Answer
    attempts: list[Attempt] = field(default_factory=list)
    body: Json | None = None
    is_over: bool = False
    """Nobody watches it any longer, so what is left of its answer is written at once."""


class Upstream:
    def __init__(self, settings: Serve, meter: Meter) -> None:
        self._settings, self._meter = settings, meter
        self._server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        self._expected: dict[str, Expected] = {}
        self._ids = count()
        self._open = self._most_open = 0
        self._last_arrival, self._is_gathered = 0.0, False

    async def listen(self) -> str:
        """Returns why it cannot, or nothing."""
        runner, host = web.ServerRunner(self._server), self._settings.host
        await runner.setup()
        for port in self._settings.ports:
            try:
                await web.TCPSite(runner, host, port, backlog=4096).start()
            except OSError as error:
                reason = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
                return f"the scripted upstream cannot listen on {host} port {port}: {reason}"
        return ""

    async def send(self, request: OpenRequest, client: http.Client) -> Exchange:
        """A request with a scripted answer ends when the gateway is done with both of its sides."""
        request.op, marker = with_fresh_marker(request.op)
        request.attempts = self._expect(marker, request.op)
        exchange = await request.send(client)
        exchange.attempts = await self._settle(marker, exchange.row)
        return exchange

    def transit(self, exchange: Exchange) -> Transit | None:
        return verdict.transit(exchange, exchange.op.upstream) if exchange.op.upstream else None

    def _expect(self, marker: str, op: Op) -> list[Attempt]:
        """Returns the list to which the attempts at this request will be added."""
        self._expected[marker] = Expected(op.upstream or UNSCRIPTED)
        return self._expected[marker].attempts

    async def _settle(self, marker: str, row: Row) -> tuple[Attempt, ...]:
        """Once the client's side has ended, wait until the gateway has let go of this side, or the patience is over."""
        expected, now = self._expected[marker], self._meter.now
        attempts, ended = expected.attempts, row.end or now()
        deadline = ended + expected.answer.patience
        while not expected.is_over and now() < deadline:
            if all(each.ending != "open" for each in attempts) and not (row.left and now() < ended + _LINGER_S):
                break
            await asyncio.sleep(_POLL_S)
            deadline = max(deadline, attempts[0].at + expected.answer.patience) if attempts else deadline
        if any(each.ending == "open" for each in attempts):
            await asyncio.sleep(2 * _POLL_S)  # If this process was paused, a disconnect may not have been read yet.
        expected.is_over = True
        del self._expected[marker]
        return tuple(msgspec.structs.replace(each, end=each.end or now()) for each in attempts)

    def give_up(self) -> None:
        for expected in self._expected.values():
            expected.is_over = True

    def end_round(self) -> UpstreamCounted:
        counted = UpstreamCounted(self._meter.now(), len(self._server.connections), self._most_open)
        self._most_open, self._is_gathered = 0, False
        return counted

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.method != "POST" or not request.path.endswith(chat_upstream.PATH):
            page = chat_upstream.page(request.path, self._settings.model) if request.method != "POST" else None
            return web.json_response(page or chat_upstream.error_body(404), status=200 if page else 404)
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        try:
            body = msgspec.json.decode(await request.clone(client_max_size=_LARGEST_BODY).read(), type=Json)
        except DECODE_ERRORS:
            return web.json_response(chat_upstream.error_body(400), status=400)
        attempt, kept = Attempt(self._meter.now()), without_keys(body, request)
        known = [each for each in markers_in(str(meaningful_part(kept))) if each in self._expected]
        expected = self._expected[known[-1]] if known else Expected(UNSCRIPTED)
        failure = expected.answer.failure
        attempt.fails = failure is not None and len(expected.attempts) < (failure.times or _MOST_ATTEMPTS + 1)
        attempt.replica = request.get_extra_info("sockname", ("", 0))[1] - self._settings.ports[0]
        attempt.body, expected.body = None if kept == expected.body else kept, kept
        expected.attempts += [attempt] if len(expected.attempts) < _MOST_ATTEMPTS else []
        planned = chat_upstream.response(
            expected.answer, body, failure if attempt.fails else None, str(next(self._ids))
        )
        response = web.StreamResponse(status=planned.status or 200, headers=planned.headers)
        self._open += 1
        self._most_open, self._last_arrival = max(self._most_open, self._open), attempt.at
        try:
            await self._gather(expected)
            attempt.beside = self._open
            with suppress(ConnectionError):
                await self._write(request, response, planned, expected, attempt)
        finally:
            self._open -= 1
            attempt.ending = "left" if attempt.ending == "open" else attempt.ending
            attempt.end = attempt.end or self._meter.now()
        return response

    async def _gather(self, expected: Expected) -> None:
        """Hold the first requests of a round until all that the gateway lets through at once are here."""
        while expected.answer.waits_for and not (self._is_gathered or expected.is_over):
            if self._open >= expected.answer.waits_for or self._meter.now() > self._last_arrival + _ARRIVALS_END_S:
                self._is_gathered = True
            else:
                await asyncio.sleep(_POLL_S)

    async def _write(
        self,
        request: web.BaseRequest,
        response: web.StreamResponse,
        planned: chat_upstream.Response,
        expected: Expected,
        attempt: Attempt,
    ) -> None:
        last_output = 0.0
        if len(planned.writes) == 1 and planned.ending == "end" and planned.status != 200:
            response.content_length = len(planned.writes[0].data)
        for write in planned.writes:
            if write.wait_s:
                await _wait(write.wait_s, expected)
            if not response.prepared:
                await response.prepare(request)
            now = self._meter.now()
            if write.is_output:
                attempt.longest_gap = max(attempt.longest_gap, now - (last_output or now))
                attempt.first, last_output = attempt.first or now, now
            attempt.deltas += write.deltas
            await response.write(write.data)
        if planned.ending == "silence":
            await _wait(_LONGEST_SILENCE_S, expected)
        attempt.ending, attempt.end = "ended", self._meter.now()
        if planned.ending != "end" and request.transport:
            http.disconnect(request.transport, reset=planned.ending != "drop")


async def _wait(seconds: float, expected: Expected) -> None:
    step_s = 10 * _POLL_S
    while seconds > 0 and not expected.is_over:
        await asyncio.sleep(min(seconds, step_s))
        seconds -= step_s
