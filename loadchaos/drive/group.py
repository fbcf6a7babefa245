"""Running a group of ops, each started and left on its cue."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple, Protocol

from loadchaos.apis.think_block import with_reasoning_split
from loadchaos.data.baseline import Baseline
from loadchaos.data.events import Headway, UpstreamCounted
from loadchaos.data.exchange import Exchange, Outcome, Row
from loadchaos.data.finding import ReplyJudge
from loadchaos.data.op import Cue, Op
from loadchaos.data.upstream import Transit
from loadchaos.drive.action_step import ActionStep
from loadchaos.drive.http import Client
from loadchaos.drive.messages import Serve
from loadchaos.drive.meter import Meter
from loadchaos.drive.request import OpenRequest
from loadchaos.traffic.groups import chained, continued, scoring_step
from loadchaos.traffic.recipe import Recipe

_AT_ONCE = Cue()


class Upstream(Protocol):
    """The scripted upstream behind a gateway, which takes part in each request that has a scripted answer."""

    async def listen(self) -> str: ...

    async def send(self, request: OpenRequest, client: Client) -> Exchange: ...

    def transit(self, exchange: Exchange) -> Transit | None: ...

    def give_up(self) -> None: ...

    def end_round(self) -> UpstreamCounted: ...


class Hooks(NamedTuple):
    """What a worker is given by the layers above it."""

    plan_group: Callable[[Recipe, int], list[Op]]
    judge_reply: ReplyJudge
    make_upstream: Callable[[Serve, Meter], Upstream]


class OpenRequests:
    """What all the groups on one worker share."""

    def __init__(self, client: Client, meter: Meter, hooks: Hooks, ask_to_act: Callable[[ActionStep], None]) -> None:
        self.client, self.meter, self.hooks, self.ask_to_act = client, meter, hooks, ask_to_act
        self.actions: dict[str, ActionStep] = {}
        """The actions of scripts that the supervisor is doing."""
        self.groups: set[Group] = set()
        self.requests: dict[str, OpenRequest] = {}
        self.cut: dict[str, Outcome] = {}
        """The requests that the supervisor ended in place of their clients, each with how it is to be counted."""
        self.upstream: Upstream | None = None
        self._waits: dict[tuple[str, bool], float] = {}

    def moving(self) -> list[Headway]:
        return [headway for request in self.requests.values() if (headway := request.headway())]

    def abort(self, keys: list[str] | None, *, blame: bool, is_cleanup: bool = False) -> None:
        # An abort by us ends the whole conversation. After a stalled request, its later turns are still sent.
        dismissed = set() if blame else set(keys or ())
        for group in self.groups:
            if keys is None or any(request.row.key in dismissed for request in group.requests.values()):
                group.cancel_unsent()
        for key in list(self.requests) if keys is None else keys:
            if request := self.requests.get(key):
                if (blame or is_cleanup) and not request.row.left:
                    self.cut[key] = "failed" if blame else "cancelled"
                request.leave(now=True)
        if self.upstream and keys is None:
            self.upstream.give_up()

    async def send(self, request: OpenRequest) -> Exchange:
        if self.upstream and request.op.upstream:
            return await self.upstream.send(request, self.client)
        return await request.send(self.client)

    def usual_wait_s(self, request: OpenRequest, baseline: Baseline) -> float:
        """How long requests like this have lately waited for their first output."""
        guess = baseline.ttft_s + (0 if request.streamed else baseline.gap_s * min(request.max_tokens or 32, 32))
        return self._waits.get((request.op.workload, request.streamed), guess)

    def learn(self, exchange: Exchange) -> None:
        row, kind = exchange.row, (exchange.op.workload, exchange.row.first is not None)
        if moment := row.first or (row.outcome == "completed" and row.status == 200 and row.end):
            self._waits[kind] = 0.7 * self._waits.get(kind, moment - row.sent) + 0.3 * (moment - row.sent)


class Group:
    def __init__(
        self, open_requests: OpenRequests, ops: list[Op], baseline: Baseline, *, round: int, label: str, planned: float
    ) -> None:
        self._open_requests, self._baseline, self._planned = open_requests, baseline, planned
        self._gates: list[asyncio.Event] = []
        self.is_cancelled = False
        self.requests = {
            op.name: OpenRequest(
                op,
                Row(f"{round}.{label}.{op.name}", round, op.workload, planned, planned, probe=label.startswith("p")),
                open_requests.meter,
                baseline,
            )
            for op in ops
            if not op.action
        }
        self._actions = {op.name: ActionStep(f"{round}.{label}.{op.name}", op) for op in ops if op.action}
        # It is registered before it runs, so that an abort which comes straight after still finds it.
        open_requests.groups.add(self)

    async def run(self) -> list[Exchange]:
        try:
            if len(self.requests) == 1 and not self._actions:
                await self._step(*self.requests.values())
            else:
                await asyncio.gather(*map(self._step, self.requests.values()), *map(self._act, self._actions.values()))
        finally:
            self._open_requests.groups.discard(self)
        return [request.exchange for request in self.requests.values() if request.exchange]

    def cancel_unsent(self) -> None:
        """Do not send the steps that have not started."""
        self.is_cancelled = True
        for gate in self._gates:
            gate.set()

    async def _step(self, request: OpenRequest) -> None:
        open_requests, op, row = self._open_requests, request.op, request.row
        cues = [op.start] if op.start != _AT_ONCE else []
        # A session's earlier turns have ended, and are not among these requests.
        related = op.follows, op.twin, op.extends, op.continues, op.scores
        earlier = [name for name in related if name and name in self.requests]
        for cue in cues + [Cue("end", of=name) for name in earlier]:
            await self._wait_for(cue, request)
            row.planned = row.sent = open_requests.meter.now()
        if self.is_cancelled:
            return
        if op.follows and (before := self.requests[op.follows].exchange):
            request.op = continued(op, before, self._baseline)
        if op.continues:
            request.op = chained(request.op, self.requests[op.continues].exchange)
        if op.scores:
            scoring = scoring_step(op, self.requests[op.scores].exchange)
            if scoring is None:
                request.announce_end(None)
                return
            request.op = scoring
        if op.leave and op.leave.event != "upload":
            self._at(op.leave, request, request.leave)
        open_requests.requests[row.key] = request
        exchange = with_reasoning_split(await open_requests.send(request), self._baseline)
        del open_requests.requests[row.key]
        self._judge(exchange)
        request.announce_end(exchange)

    async def _act(self, step: ActionStep) -> None:
        """The group lasts until the action's window has closed, unless it is aborted."""
        if step.op.start != _AT_ONCE:
            await self._wait_for(step.op.start, step)
        if self.is_cancelled:
            return
        self._open_requests.actions[step.key] = step
        self._open_requests.ask_to_act(step)
        await self._wait_for(Cue("end"), step)
        del self._open_requests.actions[step.key]

    def _judge(self, exchange: Exchange) -> None:
        open_requests, row = self._open_requests, exchange.row
        earlier = self.requests.get(exchange.op.compared_with)
        twin = earlier.exchange if earlier else None
        judgement = open_requests.hooks.judge_reply(exchange, self._baseline, twin)
        row.outcome, row.judged, row.flagged = judgement.outcome, judgement.judged, bool(judgement.symptoms)
        outcome_of_cut = open_requests.cut.pop(row.key, None)
        if outcome_of_cut and row.left:
            row.outcome, row.left = outcome_of_cut, ""
        if row.outcome == "completed" and row.status == 200:
            open_requests.meter.last_output = open_requests.meter.origin + open_requests.meter.now()
        open_requests.learn(exchange)
        transit = open_requests.upstream.transit(exchange) if open_requests.upstream else None
        open_requests.meter.end(exchange, judgement, twin, transit)

    async def _wait_for(self, cue: Cue, step: OpenRequest | ActionStep) -> None:
        if not self.is_cancelled:
            self._gates.append(gate := asyncio.Event())
            self._at(cue, step, gate.set)
            await gate.wait()

    def _at(self, cue: Cue, own: OpenRequest | ActionStep, callback: Callable[[], object]) -> None:
        """Call back on cue; it may be called more than once."""
        loop, now = asyncio.get_running_loop(), self._open_requests.meter.now()
        subject = self.requests.get(cue.of) or self._actions.get(cue.of) or own

        def after_event() -> None:
            delay = cue.delay
            if isinstance(subject, OpenRequest):
                delay += cue.share * self._open_requests.usual_wait_s(subject, self._baseline)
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
