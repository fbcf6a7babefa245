"""The baseline's requests to one model: a few at a time, and within the time that the baseline has."""

from typing import Any

import trio

from loadchaos import apis
from loadchaos.data.baseline import Baseline, Feature, Habit
from loadchaos.data.errors import InconclusiveError
from loadchaos.data.events import Event
from loadchaos.data.exchange import Exchange, answered, describe_failure
from loadchaos.data.op import Api, Op
from loadchaos.judge.history import History
from loadchaos.target.target import Target
from loadchaos.traffic import per_api, probes, schedule
from loadchaos.traffic.sizes import context_of

_MOST_AT_ONCE = 4
_TRIAL_TOKENS = 384
"""About the most that a trial's prompt and answer take of the KV cache, reasoning aside."""
_TOKENS_TO_TIME = 16
"""The time of a shorter reply is mostly that of its prompt."""
_SHED_FOR_S = 70
_SINGLED_OUT_TIMES = 5
"""A request that is shed this often in a row, each time just before a ping is served, is not shed for the load."""
_FROM_ANY_API = {"dialects", "call_id_form", "reasoning_switches", "reasoning_tokens", "usual_reasoning"}
_PAYMENT_REQUIRED = 402
TOO_MANY_REQUESTS = 429


def raise_if_unpaid(exchange: Exchange) -> None:
    if (error := exchange.reply.error) and error.code == _PAYMENT_REQUIRED:
        raise InconclusiveError(
            f"the key's credit is used up ({describe_failure(exchange)}). Add credit, and run again"
        )


class Learner:
    def __init__(self, target: Target, history: History, model: str) -> None:
        self.target, self.history, self.model = target, history, model
        self._token_s = 0.0
        """What a token took lately. On a CPU, requests that run side by side slow each other."""

    @property
    def baseline(self) -> Baseline:
        return self.target.baseline.of(self.model)

    def learn(self, *habits: Habit, **fields: Any) -> None:
        self.target.learn_of(self.model, *habits, **fields)

    def learn_feature(self, name: str, feature: Feature) -> None:
        self.learn(features=self.baseline.features | {name: feature})

    def record(self, event: Event) -> None:
        """For an event that must be judged by what has been learnt so far."""
        self.history.append(event)

    def add_canary(self, op: Op, answer: str = "") -> None:
        self.target.canaries.append((self.addressed(op), answer))

    def addressed(self, op: Op) -> Op:
        baseline = self.baseline
        api = baseline.api if op.api == apis.DEFAULT else op.api  # The prober converts such an op.
        return apis.with_extra(apis.with_model(op, self.model), baseline.reasoning_switches.get(api, {}))

    def tokens_until(self, deadline: float) -> float:
        """How long a reply may be, if it is to end by then."""
        return (deadline - self.history.now() - self.baseline.ttft_s) / max(self._token_s, self.baseline.gap_s)

    @property
    def at_once(self) -> int:
        """No more than the profile allows, and than fit the context together, since llama.cpp's slots share it."""
        profile, baseline = self.target.profile, self.baseline
        limits = [_MOST_AT_ONCE, profile.hunt.max_concurrency, baseline.slots or _MOST_AT_ONCE]
        if profile.mode == "load" and not schedule.is_open(profile.load):
            limits.append(int(schedule.peak(profile.load)))
        return max(1, min(*limits, context_of(baseline) // (baseline.reasoning_tokens + _TRIAL_TOKENS)))

    async def ask(self, op: Op) -> Exchange:
        return (await self.ask_together([op]))[0]

    async def ask_together(self, ops: list[Op]) -> list[Exchange]:
        answers: dict[int, Exchange] = {}
        at_once = max(1, min(len(ops), self.at_once))
        limiter = trio.CapacityLimiter(at_once)

        async def ask(index: int) -> None:
            async with limiter:
                answers[index] = await self._ask_patiently(self.addressed(ops[index]), at_once)

        async with trio.open_nursery() as nursery:
            for index in range(len(ops)):
                nursery.start_soon(ask, index)
        exchanges = [answers[index] for index in range(len(ops))]
        for exchange in exchanges:
            raise_if_unpaid(exchange)
        rows = [exchange.row for exchange in exchanges if exchange.row.tokens >= _TOKENS_TO_TIME]
        self._token_s = max((((row.end or 0) - row.sent) / row.tokens for row in rows), default=self._token_s)
        return exchanges

    async def _ask_patiently(self, op: Op, at_once: int) -> Exchange:
        """Waits out a rate limit, and a server that takes our requests one after another."""
        deadline = trio.current_time() + (self.target.profile.patience.drain or _SHED_FOR_S)
        singled_out = 0
        while True:
            exchange = await self.target.prober.ask(op, at_once * self.target.patience_s(op))
            if exchange.row.outcome != "shed" or trio.current_time() >= deadline:
                return exchange
            if exchange.row.status != TOO_MANY_REQUESTS and not exchange.retry_after:
                ping = await self.target.ask(self.addressed(probes.ping(self.baseline)))
                singled_out = singled_out + 1 if answered(ping) else 0
                if singled_out == _SINGLED_OUT_TIMES:
                    return exchange
            await trio.sleep(min(10, exchange.retry_after or 0.3))


class _OnAnotherApi(Learner):
    """It sends through another API than the baseline's own, and keeps what it learns under that API's name."""

    def __init__(self, parent: Learner, api: Api) -> None:
        super().__init__(parent.target, parent.history, parent.model)
        self._parent, self._api = parent, api

    @property
    def baseline(self) -> Baseline:
        return per_api.baseline_on(self._parent.baseline, self._api)

    @property
    def at_once(self) -> int:
        return self._parent.at_once

    def learn(self, *habits: Habit, **fields: Any) -> None:
        """Speeds, sizes and most habits are those of the baseline's own API."""
        is_new_token = "forced_token" in fields and not self.baseline.forced_token
        if is_new_token or "thinks-when-asked" in habits or not _FROM_ANY_API.isdisjoint(fields):
            self._parent.learn(*habits, **fields)

    def learn_feature(self, name: str, feature: Feature) -> None:
        self._parent.learn_feature(per_api.qualified(name, self._api), feature)

    def record(self, event: Event) -> None:
        self._parent.record(event)

    def add_canary(self, op: Op, answer: str = "") -> None:
        self._parent.add_canary(self.addressed(op), answer)

    def addressed(self, op: Op) -> Op:
        return self._parent.addressed(apis.converted(op, self._api))

    def tokens_until(self, deadline: float) -> float:
        return self._parent.tokens_until(deadline)

    async def ask_together(self, ops: list[Op]) -> list[Exchange]:
        return await self._parent.ask_together([self.addressed(op) for op in ops])


def on_api(learner: Learner, api: Api | None) -> Learner:
    return learner if api is None or api == learner.baseline.api else _OnAnotherApi(learner, api)
