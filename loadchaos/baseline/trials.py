"""Sending the trials of one feature: what a refusal means, and what there is time for."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass

from loadchaos import apis
from loadchaos.baseline.learner import Learner, on_api
from loadchaos.checks.reply.endings import with_cut_marked
from loadchaos.data.baseline import Baseline
from loadchaos.data.events import Probed
from loadchaos.data.exchange import Exchange, clip
from loadchaos.data.op import Op
from loadchaos.traffic.features import is_deliberate, is_unsupported
from loadchaos.traffic.per_api import unqualified
from loadchaos.traffic.sizes import context_of

_MORE_ROOM = 256


class RefusedError(Exception):
    """The server does not take the feature. The message is its own."""


class OutOfTimeError(Exception):
    """The next trial would end after the baseline's deadline."""


@dataclass(frozen=True)
class Shape:
    """A way to send a trial that should make no difference to whether it is served."""

    streamed: bool | None = None
    roomier: bool = False

    def of(self, op: Op, baseline: Baseline) -> Op:
        if self.streamed is not None:
            op = apis.with_streaming(op, self.streamed, wants_usage=not baseline.refuses("usage"))
        if self.roomier:
            limit = apis.promises_of(op).max_tokens or 0
            op = apis.with_limit(op, max(limit, min(limit + _MORE_ROOM, context_of(baseline) // 2)))
        return op


class Trials:
    """On an idle server only one feature is tried at a time, so that a crash can be pinned to it."""

    def __init__(self, learner: Learner, key: str, deadline: float, *, may_be_put_off: bool = False) -> None:
        """The key is a feature's name, followed by its API unless that is the baseline's own."""
        self.key, (self.name, api) = key, unqualified(key)
        self.learner, self.deadline = on_api(learner, api), deadline
        self.may_be_put_off = may_be_put_off
        """If time runs out, the feature is tried again later, so a partial result is not recorded."""
        self.served: list[Exchange] = []
        self.refused: list[Exchange] = []
        """Trials that were refused, although the same request was served in another shape."""
        self._shape = Shape()

    def making_do(self) -> AbstractContextManager[None]:
        """A block that is given up when time runs out, unless the whole feature can be tried later."""
        return nullcontext() if self.may_be_put_off else suppress(OutOfTimeError)

    async def send(self, trials: Sequence[Op], controls: Sequence[Op] = ()) -> tuple[list[Exchange], list[Exchange]]:
        """Send all side by side, and return the trials and the controls that were served."""
        shaped = [self._shape.of(op, self.learner.baseline) for op in trials]
        answers = await self._ask([*shaped, *controls])
        tried, controlled = answers[: len(trials)], answers[len(trials) :]
        await self._look_into(tried)
        served = [each for each in tried if is_served(each)]
        for op, exchange in zip(trials, tried, strict=True):
            # After a 5xx the feature is in doubt only if nothing was served. A refusal always puts it in doubt.
            if not is_served(exchange) and (is_refusal(exchange) or not (served or self.served)):
                served.append(await self._in_another_shape(op, exchange))
        self.served += served
        return served, [each for each in controlled if is_served(each)]

    async def send_one(self, op: Op) -> Exchange | None:
        return next(iter((await self.send([op]))[0]), None)

    async def control(self, op: Op) -> Exchange | None:
        return next(iter((await self.send([], [op]))[1]), None)

    async def _in_another_shape(self, op: Op, failed: Exchange) -> Exchange:
        """The request as the server does serve it. Later trials are sent in that shape."""
        error, flipped = failed.reply.error, not apis.promises_of(failed.op).streamed
        reason = clip(error.message, 300) if error else "every trial failed"
        if not error or failed.row.outcome == "shed" or is_deliberate(error):
            raise RefusedError(reason)
        for shape in (Shape(flipped), Shape(roomier=True), Shape(flipped, roomier=True)):
            (exchange,) = await self._ask([shape.of(op, self.learner.baseline)])
            await self._look_into([exchange])
            if is_served(exchange):
                self._shape = shape
                self.refused += [failed] if is_refusal(failed) else []
                return exchange
        raise RefusedError(reason)

    async def _look_into(self, exchanges: list[Exchange]) -> None:
        """A failure that is no refusal is a symptom, and may be the server's death."""
        history = self.learner.history
        if failed := [each for each in exchanges if not (is_served(each) or is_refusal(each))]:
            for exchange in failed:
                history.append(Probed(history.now(), exchange))
            await self.learner.target.confirm_alive()

    async def _ask(self, ops: list[Op]) -> list[Exchange]:
        exchanges = await self.learner.ask_together([self._in_time(op) for op in ops])
        # Where the server hides its cuts, a trial that was cut must not pass for one that ended by itself.
        return [with_cut_marked(each, self.learner.baseline) for each in exchanges]

    def _in_time(self, op: Op) -> Op:
        """The op with a limit that ends it by the deadline. Leaving it there instead could orphan it."""
        limit, reasoning = apis.promises_of(op).max_tokens or 0, self.learner.baseline.reasoning_tokens
        if (affordable := self.learner.tokens_until(self.deadline)) >= limit:
            return op
        # The budget for reasoning is at least twice what the model was seen to use.
        if not reasoning or limit < reasoning or affordable < limit - reasoning // 2:
            raise OutOfTimeError
        return apis.with_limit(op, int(affordable))


def is_served(exchange: Exchange) -> bool:
    return exchange.row.outcome == "completed"


def is_refusal(exchange: Exchange) -> bool:
    return exchange.reply.error is not None and is_unsupported(exchange.reply.error)
