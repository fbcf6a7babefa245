"""Sending the trials of one feature: what a refusal means, and what there is time for."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from loadchaos import apis
from loadchaos.baseline.learner import Learner, on_api
from loadchaos.data.baseline import Baseline
from loadchaos.data.events import FeatureTried, Probed
from loadchaos.data.exchange import Exchange
from loadchaos.data.op import Op
from loadchaos.judge.cuts import with_cut_marked
from loadchaos.judge.feature_verdicts import Needed, Verdict, is_served, weigh
from loadchaos.traffic.features import is_deliberate, is_unsupported, with_more_room
from loadchaos.traffic.per_api import unqualified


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
            op = with_more_room(op, baseline)
        return op


class Trials:
    """On an idle server only one feature is tried at a time, so that a crash can be pinned to it."""

    def __init__(self, learner: Learner, key: str, deadline: float, *, may_be_put_off: bool = False) -> None:
        """The key is a feature's name, followed by its API unless that is the baseline's own."""
        self.name, api = unqualified(key)
        self.learner, self.deadline = on_api(learner, api), deadline
        self.may_be_put_off = may_be_put_off
        """If time runs out, the feature is tried again later, so a partial result is not recorded."""
        self.seen = FeatureTried(0, key, [], learner.model)
        self._of_model = learner
        self._shape = Shape()
        self._is_taken = False
        """A trial like those that are being sent has been served."""

    def weigh(self) -> Verdict | Needed:
        return weigh(self.seen, self._of_model.baseline)

    def record(self, *, is_in_doubt: bool = False) -> None:
        """Enter what has been seen in the history. The baseline has the verdict from then on."""
        self.learner.record(replace(self.seen, at=self.learner.history.now(), is_in_doubt=is_in_doubt))

    async def send(self, needed: Needed) -> None:
        """Send the requests side by side, and add what comes of them to `seen`."""
        ops = needed.trials[: self.learner.at_once] if needed.may_end_early else needed.trials
        if needed.is_new_form:
            self._is_taken = False
        shaped = [self._shape.of(op, self.learner.baseline) for op in ops]
        answers = await self._ask([*shaped, *needed.controls])
        first_answers, controls = answers[: len(ops)], answers[len(ops) :]
        await self._look_into(first_answers)
        self.seen.controls += controls
        trials = await self._with_second_chances(ops, first_answers)
        for trial in trials:
            if is_served(trial):
                self.seen.exchanges.append(trial)
            else:
                self.seen.failed.append(trial)
            if needed.repeat_of:
                self.seen.repeats[trial.row.key] = needed.repeat_of.row.key

    async def _with_second_chances(self, ops: Sequence[Op], answers: list[Exchange]) -> list[Exchange]:
        """The answers, after those that put the feature in doubt were sent in other shapes. Empty after a refusal."""
        if any(map(is_served, answers)):
            self._is_taken = True
        trials = []
        for op, answer in zip(ops, answers, strict=True):
            # After a 5xx the feature is in doubt only if nothing was served. A refusal always puts it in doubt.
            if is_served(answer) or (self._is_taken and not is_refusal(answer)):
                trials.append(answer)
                continue
            reshaped = await self._in_another_shape(op, answer)
            if reshaped is None:
                self.seen.refusals.append(answer)
                return []
            self._is_taken = True
            trials.append(reshaped)
        return trials

    async def _in_another_shape(self, op: Op, failed: Exchange) -> Exchange | None:
        """The request as the server does serve it, if it does. Later trials are sent in that shape."""
        error, flipped = failed.reply.error, not apis.promises_of(failed.op).streamed
        if not error or failed.row.outcome == "shed" or is_deliberate(error):
            return None
        for shape in (Shape(flipped), Shape(roomier=True), Shape(flipped, roomier=True)):
            (exchange,) = await self._ask([shape.of(op, self.learner.baseline)])
            await self._look_into([exchange])
            if is_served(exchange):
                self._shape = shape
                if is_refusal(failed):
                    self.seen.refused.append(failed)
                return exchange
        return None

    async def _look_into(self, exchanges: list[Exchange]) -> None:
        """A failure that is no refusal is a symptom, and may be the server's death."""
        history = self.learner.history
        failures = list(filter(is_failure, exchanges))
        for failure in failures:
            history.append(Probed(history.now(), failure))
        if failures:
            await self.learner.target.confirm_alive()

    async def _ask(self, ops: list[Op]) -> list[Exchange]:
        exchanges = await self.learner.ask_together([self._in_time(op) for op in ops])
        # Where the server hides its cuts, a trial that was cut must not pass for one that ended by itself.
        return [with_cut_marked(exchange, self.learner.baseline) for exchange in exchanges]

    def _in_time(self, op: Op) -> Op:
        """The op with a limit that ends it by the deadline. Leaving it there instead could orphan it."""
        limit, reasoning = apis.promises_of(op).max_tokens or 0, self.learner.baseline.reasoning_tokens
        affordable = self.learner.tokens_until(self.deadline)
        if affordable >= limit:
            return op
        # The budget for reasoning is at least twice what the model was seen to use.
        if not reasoning or limit < reasoning or affordable < limit - reasoning // 2:
            raise OutOfTimeError
        return apis.with_limit(op, int(affordable))


def is_refusal(exchange: Exchange) -> bool:
    return exchange.reply.error is not None and is_unsupported(exchange.reply.error)


def is_failure(exchange: Exchange) -> bool:
    return not (is_served(exchange) or is_refusal(exchange))
