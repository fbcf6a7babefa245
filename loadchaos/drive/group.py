"""Running a group of ops, each started and left on its cue."""

import asyncio
from collections.abc import Callable

from loadchaos.check.reply import twin
from loadchaos.check.reply.verdict import judge
from loadchaos.check.server.silence import Headway
from loadchaos.data.baseline import Baseline
from loadchaos.data.exchange import Exchange, Row
from loadchaos.data.finding import Symptom
from loadchaos.data.op import UNBOUNDED_TOKENS, Cue, Op
from loadchaos.drive.http import Client
from loadchaos.drive.meter import Meter
from loadchaos.drive.request import OpenRequest
from loadchaos.plan.groups import continued

_AT_ONCE = Cue()


class OpenRequests:
    """What all the groups on one worker share."""

    def __init__(self, client: Client, meter: Meter) -> None:
        self.client, self.meter = client, meter
        self.groups: set[Group] = set()
        self.flights: dict[str, OpenRequest] = {}
        self.blamed: set[str] = set()
        self._waits: dict[tuple[str, bool], float] = {}

    def moving(self) -> list[Headway]:
        return [headway for flight in self.flights.values() if (headway := flight.headway())]

    def abort(self, keys: list[str] | None, *, blame: bool) -> None:
        # A client that is sent away does not come back for its next turn. One whose request was lost does.
        dismissed = set() if blame else set(keys or ())
        for group in self.groups:
            if keys is None or any(flight.row.key in dismissed for flight in group.flights.values()):
                group.call_off()
        for key in list(self.flights) if keys is None else keys:
            if flight := self.flights.get(key):
                if blame and not flight.row.left:
                    self.blamed.add(key)
                flight.leave(now=True)

    def usual_wait_s(self, op: Op, baseline: Baseline) -> float:
        """How long requests like this have lately waited for their first output."""
        guess = baseline.ttft_s + (0 if op.streamed else baseline.gap_s * min(op.max_tokens or 32, 32))
        return self._waits.get((op.workload, op.streamed), guess)

    def learn(self, exchange: Exchange) -> None:
        row, kind = exchange.row, (exchange.op.workload, exchange.op.streamed)
        if moment := row.first or (row.outcome == "completed" and row.status == 200 and row.end):
            self._waits[kind] = 0.7 * self._waits.get(kind, moment - row.sent) + 0.3 * (moment - row.sent)


class Group:
    def __init__(
        self, airspace: OpenRequests, ops: list[Op], baseline: Baseline, *, round: int, label: str, planned: float
    ) -> None:
        self.symptoms: dict[str, Symptom] = {}
        self._airspace, self._baseline, self._planned = airspace, baseline, planned
        self._gates: list[asyncio.Event] = []
        self._called_off = False
        self.flights = {
            op.name: OpenRequest(
                op,
                Row(f"{round}.{label}.{op.name}", round, op.workload, planned, planned, probe=label.startswith("p")),
                airspace.meter,
                op.choices * min(op.max_tokens or UNBOUNDED_TOKENS, baseline.context or 2**31)
                + baseline.reasoning_tokens,
            )
            for op in ops
        }

    async def run(self) -> list[Exchange]:
        self._airspace.groups.add(self)
        try:
            if len(self.flights) == 1:
                await self._step(*self.flights.values())
            else:
                await asyncio.gather(*map(self._step, self.flights.values()))
        finally:
            self._airspace.groups.discard(self)
        return [flight.exchange for flight in self.flights.values() if flight.exchange]

    def call_off(self) -> None:
        """Do not send the steps that have not started."""
        self._called_off = True
        for gate in self._gates:
            gate.set()

    async def _step(self, flight: OpenRequest) -> None:
        airspace, op, row = self._airspace, flight.op, flight.row
        cues = [op.start] if op.start != _AT_ONCE else []
        for cue in cues + [Cue("end", of=name) for name in (op.follows, op.twin) if name]:
            await self._wait_for(cue, flight)
            row.planned = row.sent = airspace.meter.now()
        if self._called_off:
            return
        if op.follows and (before := self.flights[op.follows].exchange):
            flight.op = continued(op, before)
        if op.leave and op.leave.event != "upload":
            self._at(op.leave, flight, flight.leave)
        airspace.flights[row.key] = flight
        exchange = await flight.send(airspace.client)
        del airspace.flights[row.key]
        self._judge(exchange)
        flight.announce_end(exchange)

    def _judge(self, exchange: Exchange) -> None:
        airspace, row = self._airspace, exchange.row
        judgement = judge(exchange, self._baseline)
        row.outcome, row.judged, symptoms = judgement.outcome, judgement.judged, judgement.symptoms
        if row.key in airspace.blamed:
            airspace.blamed.remove(row.key)
            row.outcome, row.left = "failed", ""
        if exchange.op.twin and not symptoms and (other := self.flights[exchange.op.twin].exchange):
            symptoms = [found] if (found := twin.compare(other, exchange)) else []
        row.flagged = bool(symptoms)
        if row.outcome == "completed" and row.status == 200:
            airspace.meter.last_output = airspace.meter.origin + airspace.meter.now()
        if symptoms:
            self.symptoms[row.key] = symptoms[0]
        airspace.learn(exchange)
        airspace.meter.end(exchange, symptoms)

    async def _wait_for(self, cue: Cue, flight: OpenRequest) -> None:
        if not self._called_off:
            self._gates.append(gate := asyncio.Event())
            self._at(cue, flight, gate.set)
            await gate.wait()

    def _at(self, cue: Cue, own: OpenRequest, callback: Callable[[], object]) -> None:
        """Call back on cue; it may be called more than once."""
        loop, now = asyncio.get_running_loop(), self._airspace.meter.now()
        subject = self.flights.get(cue.of, own)

        def after_event() -> None:
            delay = cue.delay + cue.share * self._airspace.usual_wait_s(subject.op, self._baseline)
            if not delay:
                loop.call_soon(callback)
                return
            own.when("end", 1, loop.call_later(delay, callback).cancel)
            if cue.share:
                subject.when("token", 1, lambda: loop.call_soon(callback))

        if cue.event in ("start", "tick"):
            ticks = cue.event == "tick" and cue.delay
            delay = cue.delay - now % cue.delay if ticks else self._planned + cue.delay - now
            own.when("end", 1, loop.call_later(max(0, delay), callback).cancel)
        else:
            subject.when(cue.event, cue.count, after_event)
