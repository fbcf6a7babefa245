"""What do witnesses give on the idle server, and how far does gentle load move them?"""

import random
from itertools import count, cycle, islice

import trio
from msgspec.structs import replace

from loadchaos import apis
from loadchaos.check.server import streaming
from loadchaos.data.events import Company, Manner, Probed, Referenced, Response, SentBothWays, Witness, Witnessed
from loadchaos.data.exchange import Exchange, Row
from loadchaos.data.op import Op
from loadchaos.plan.probes import PREFILL_TOKENS
from loadchaos.plan.witnesses import Family, Options, cache_fields
from loadchaos.store.history import History
from loadchaos.target.target import Target

_LEAST_GENTLE, _MOST_GENTLE, _GENTLE_CLIENTS = 8, 24, 4
_MOST_SALTS = 1000
"""Past this, the salts of the families that are sent only once are forgotten."""
_SALT_LIFE = 8
"""A family's salt changes after about this many uses, so that its members meet in a cold cache again and again."""
_MOST_REASONING = 512
_PATIENCE_UNDER_LOAD = 6
"""The witnesses that wait longest are those that were preempted, and they are the ones not to give up."""


def new_salt() -> str:
    return f"{random.getrandbits(64):016x}"


class References:
    """Makes witnesses and sends them. Their prompts are new in each run, so that no cache holds them."""

    def __init__(self, target: Target, history: History) -> None:
        self._target, self._history, self.rng = target, history, random.Random()
        self.options = Options()
        self._families, self._salts = count(), dict[int, str]()
        self._unreferenced = count(-1, -1)

    def new_family(self, *, has_references: bool = False) -> Family:
        number = next(self._families if has_references else self._unreferenced)
        return Family(number, self.rng, self._target.baseline, self._target.profile.hunt)

    def op_of(self, witness: Witness, manner: Manner) -> Op:
        family = witness.id // Family.MEMBERS
        if witness.id < 0 and len(self._salts) > _MOST_SALTS:
            self._salts = {kept: salt for kept, salt in self._salts.items() if kept >= 0 or kept == family}
        if manner == "warm" and (family not in self._salts or self.rng.randrange(_SALT_LIFE) == 0):
            self._salts[family] = new_salt()
        salt = self._salts[family] if manner == "warm" else new_salt()
        return apis.with_extra(witness.op, cache_fields(self.options, salt, cold=manner == "cold"))

    async def send(
        self, witness: Witness, op: Op, manner: Manner, company: Company, *, as_is: bool = False
    ) -> Exchange:
        within_s = self._target.patience_s(op) * (_PATIENCE_UNDER_LOAD if company == "load" else 1)
        exchange, history = await self._target.prober.ask(op, within_s, as_is=as_is), self._history
        if not self.file_if_faulty(exchange):
            bare = replace(witness, op=Op({}))
            history.append(
                Witnessed(history.now(), bare, manner, company, exchange.row.key, Response.of(exchange, raw=False))
            )
        return exchange

    def file_if_faulty(self, exchange: Exchange) -> bool:
        """A reply that a check of single replies objects to is that check's finding."""
        history = self._history
        if is_faulty := any(each.confidence == "certain" for each in history.state.symptoms_of(exchange)):
            history.append(Probed(history.now(), exchange))
        return is_faulty

    async def learn_options(self) -> bool:
        """Find what the server takes, and what keeps a request from its cache. Returns whether it serves a witness."""
        family, baseline = self.new_family(), self._target.baseline
        logprobs = (
            (False,)
            if baseline.refuses("logprobs") or "logprobs" in self._target.profile.hunt.exclude
            else (True, False)
        )
        for options in (Options(each, field) for each in logprobs for field in ("cache_salt", "")):
            self.options = options
            witness = family.member(0, self.options, plain=True)
            op = self.op_of(replace(witness, op=apis.with_limit(witness.op, 2)), "retry")
            if (first := await self._target.ask(op)).row.outcome == "completed" and not first.reply.error:
                break
        else:
            return False
        self.options = replace(self.options, logprobs=bool(first.reply.first.logprobs))
        if cached := _cached(await self._target.ask(op)):
            for field in ("cache_salt", "cache_prompt", "")[not self.options.cold_field :]:
                self.options = replace(self.options, cold_field=field)
                again = (
                    await self._target.ask(self.op_of(replace(witness, op=apis.with_limit(witness.op, 2)), "cold"))
                    if field
                    else None
                )
                if again is None or (again.row.outcome == "completed" and 2 * _cached(again) < cached):
                    break
        return True

    async def add_family(self, deadline: float) -> None:
        family, prompt_tokens, history = self.new_family(has_references=True), 0, self._history
        for index in range(Family.MEMBERS):
            if history.now() > deadline:
                return
            witness = family.member(index, self.options, prompt_tokens)
            exchange = await self._target.ask(self.op_of(witness, "cold"))
            if exchange.row.outcome == "completed" and not exchange.reply.error:
                prompt_tokens = prompt_tokens or exchange.row.prompt_tokens
                history.append(Referenced(history.now(), witness, replace(exchange, raw="")))
                if witness.is_large and index == 0:
                    self._learn_attention(exchange.row)

    def _learn_attention(self, row: Row) -> None:
        """A large witness is the one long prompt that is sent alone and uncached before a hunt sizes its rounds."""
        baseline = self._target.baseline
        if row.prompt_tokens > 2 * PREFILL_TOKENS:
            waited_s = (row.first or (row.end or 0) - row.tokens * baseline.gap_s) - row.sent - baseline.ttft_s
            self._target.learn(
                attention_s=max(0, waited_s / row.prompt_tokens - baseline.prefill_s) / row.prompt_tokens
            )

    async def measure_noise(self, deadline: float, overtime_s: float) -> None:
        """Batches, warm and cold, with no cancels and no pressure on the cache. Repeats alone show no noise."""
        witnesses = self._history.judge.corruption.usable()
        self.rng.shuffle(witnesses)
        # The large ones go last, since on a slow server one of them takes all the time there is.
        witnesses.sort(key=lambda each: each.is_large)
        queue = enumerate(islice(cycle(witnesses), _MOST_GENTLE))
        # Each witness has a salt of its own here. Relatives that met in a faulty cache would raise the noise floor.
        salts = {witness.id: new_salt() for witness in witnesses}

        async def client(delay_s: float) -> None:
            await trio.sleep(delay_s)
            for number, witness in queue:
                if self._history.now() > deadline + (overtime_s if number < _LEAST_GENTLE else 0):
                    return
                op = apis.with_extra(
                    witness.op, cache_fields(self.options, salts[witness.id], cold=number < len(witnesses))
                )
                await self.send(witness, op, "cold" if number < len(witnesses) else "warm", "gentle")

        async with trio.open_nursery() as nursery:
            for number in range(min(_GENTLE_CLIENTS, self._target.profile.hunt.max_concurrency)):
                nursery.start_soon(client, 3 * number * self._target.baseline.gap_s)

    async def send_both_ways(self) -> None:
        """A second prompt is tried only if the first differs."""
        baseline = self._target.baseline
        plain = [each for each in self._history.judge.corruption.usable() if each.kind == "facts"]
        for witness in plain[: streaming.PROMPTS]:
            tokens = min(
                12 + min(baseline.reasoning_tokens, _MOST_REASONING), self._target.profile.hunt.max_tokens or 2**31
            )
            op, ways = (
                apis.with_limit(self.op_of(witness, "retry"), tokens),
                {False: list[Exchange](), True: list[Exchange]()},
            )
            await self._target.ask(apis.with_limit(op, 1))  # From here on, all four meet the same cache.
            for streamed in self.rng.sample([False, False, True, True], 4):
                ways[streamed].append(
                    await self._target.ask(apis.with_streaming(op, streamed, wants_usage=not baseline.refuses("usage")))
                )
            self._history.append(sent := SentBothWays(self._history.now(), ways[False], ways[True]))
            if not streaming.differs(sent):
                return


def _cached(exchange: Exchange) -> int:
    return (exchange.reply.usage and exchange.reply.usage.cached_tokens) or 0
