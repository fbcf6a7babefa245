"""Is a request computed the same under load as alone? Witnesses are sent beside the load, to compare."""

from collections import Counter, deque
from collections.abc import Callable

import trio
from msgspec.structs import replace

from loadchaos import apis
from loadchaos.checks.computation.corruption import Corruption
from loadchaos.checks.computation.option_trials import THOUGHTS, learn_options
from loadchaos.checks.computation.reference_trials import References, new_salt
from loadchaos.checks.repeats import send_in_turn
from loadchaos.data.events import FollowUpEnded, Manner, RepeatsEnded, Witness, WitnessesLeftOut
from loadchaos.data.exchange import Exchange
from loadchaos.data.op import Cue, Op
from loadchaos.data.questions import IsItRepeatable
from loadchaos.data.tally import Tally
from loadchaos.drive.pool.pool import WorkerPool
from loadchaos.judge.history import History
from loadchaos.target.target import Target
from loadchaos.traffic import witnesses as plan
from loadchaos.traffic.pace import Pace
from loadchaos.traffic.recipe import Recipe

_USUAL_SHARE, _MOST_SHARE = 0.06, 0.25
"""References get this share of the run's time, and up to the larger one where fewer than three would fit otherwise."""
_LEAST_PREPARING_S, _LONGEST_PREPARING_S = 2.0, 120.0
_LEAST_REQUESTS = 16
"""Three references, the gentle load and the trials of the cache take about so many requests."""
_HUNT_SHARE, _LOAD_SHARE = 0.26, 0.1
"""Witness tokens for each other token of the run. A steady load gets fewer, since they weigh on its figures."""
_EAGER_FOR = 1000
"""After so many clean witnesses, they are sent only every `_SLOW_EVERY_S`, to keep a night's record small."""
_SLOW_EVERY_S = 5.0
_USUAL_RIDERS, _MOST_RIDERS = 3, 5
"""Witnesses in flight at once, in a hunt."""
_FOLLOW_UP, _FOLLOW_UP_CLIENTS, _MOST_EXTENSIONS = 400, 6, 3
_PRESSURE = 0.85
"""With this share of the KV cache in use, long witnesses are preferred, since those get preempted."""
_LARGE_SHARE = 0.4
"""Where only large witnesses can be seen to hit the cache, they get this share of the witnesses' prompt tokens."""
_LAST_RIDER_S = 10.0
_LIKE_THE_LEAD_CHANCE = 0.6
"""After a deviation, so many witnesses think as that one did, since a fault may need the reasoning."""
_RETRY_CHANCE, _NEIGHBOUR_CHANCE, _KNOWN_TEXT_CHANCE = 0.5, 0.15, 0.08


class Witnesses:
    def __init__(self, target: Target, history: History, pool: WorkerPool) -> None:
        self._pool = pool
        self._target, self._history, self._judge = target, history, history.judge.check(Corruption)
        self._references = References(target, history)
        self._rng = self._references.rng
        self._is_ready = self._affords_large = False
        self._is_load_seeded = self._is_overfilling = self._cancels_prefills = False
        self._riding = self._sent = self._spent_on_large = 0
        self._unretried: deque[tuple[Witness, Op]] = deque(maxlen=_MOST_RIDERS)
        """Those that were cancelled, and are yet to be sent again."""
        self._prepared, self._spent = Tally(), Tally()
        """The tokens of the references, and of the witnesses under load."""

    async def prepare(self, seconds: float) -> None:
        """On the idle server, before a load that is planned to take this long."""
        target, history, references, baseline = self._target, self._history, self._references, self._target.baseline
        if baseline.why_not_greedy:
            why = f"replies can be compared only under greedy decoding, and {baseline.why_not_greedy}"
            history.append(WitnessesLeftOut(history.now(), why))
            return
        each_s = plan.prompt_tokens(baseline, target.profile.hunt) * baseline.prefill_s + 12 * baseline.gap_s
        # After hidden reasoning, the wait for a first token is mostly the reasoning, which has a budget of its own.
        if "thinks-unseen" not in baseline.habits:
            each_s += baseline.ttft_s
        least_s, began = max(_LEAST_PREPARING_S, _LEAST_REQUESTS * each_s), history.now()
        if least_s > _MOST_SHARE * seconds:
            why = f"it needs a load of {least_s / _MOST_SHARE:.0f} s or more on this server; give a longer --duration"
            history.append(WitnessesLeftOut(began, why))
            return
        budget_s = max(least_s, min(_USUAL_SHARE * seconds, _LONGEST_PREPARING_S))
        target.status.phase = f"computing reference replies (1 of 2, about {budget_s:.0f} s in all)"
        if why := await learn_options(references, target, history, seconds, budget_s):
            history.append(WitnessesLeftOut(began, why))
            return
        # The time for reasoning comes on top of the budget, and `learn_options` has seen to it that the run has it.
        start, thought_s, options = history.now(), self._thought_s, references.options
        if options.usual_reasoning == "whole":
            budget_s += THOUGHTS * thought_s
        for number in range(plan.FAMILIES):
            await references.add_family(start + budget_s * (0.5 if number else 2))
        for reasoning in options.other_reasoning:
            before = history.now()
            await references.add_reasoning_family(reasoning, before + budget_s + THOUGHTS * thought_s)
            # With only three such prompts, one that runs out of room would leave too few for a finding.
            await references.add_reasoning_family(reasoning, history.now() + budget_s / 8)
            start += history.now() - before
        target.status.phase = f"measuring how far batching moves replies (2 of 2, about {budget_s:.0f} s in all)"
        await references.measure_noise(start + 0.85 * budget_s + thought_s, overtime_s=budget_s / 2 + thought_s)
        await references.repeat_if_noisy(history.now() + budget_s / 2)
        await references.send_both_ways()
        self._is_ready = True
        for request in history.view.traffic.since(began):
            self._prepared.prompt_tokens += request.row.prompt_tokens - (request.row.cached_tokens or 0)
            self._prepared.tokens += request.row.tokens

    @property
    def _thought_s(self) -> float:
        """How long a witness takes on the idle server if it reasons to the end."""
        thinking = self._references.options.thinking
        return thinking.seconds if thinking and thinking.room else 0.0

    def _is_within(self, share: float, load: Tally, probes: Tally, *, prompts_only: bool = False) -> bool:
        """The references use up at most half of the share, so that witnesses are sent from the first round on."""

        def fits(count: Callable[[Tally], int]) -> bool:
            prepared, spent = count(self._prepared), count(self._spent)
            other_probes = max(0, count(probes) - prepared - spent)
            return spent + min(prepared, spent) < share * (count(load) + other_probes)

        return fits(lambda tally: tally.prompt_tokens + tally.tokens) and (
            prompts_only or fits(lambda tally: tally.tokens)
        )

    async def ride(self, recipe: Recipe, load: Tally, probes: Tally) -> None:
        """Send witnesses for as long as the load goes on. The tallies are the run's so far, and grow meanwhile."""
        in_hunt = self._target.profile.hunts
        self._is_overfilling = "overfill-cache" in recipe.ingredients
        self._cancels_prefills = "cancelled-prefills" in recipe.ingredients
        self._is_load_seeded = any(each.ingredients.get("seed") for each in recipe.workloads)

        def goes_on() -> bool:
            # A deep round's requests all start at once, so most of it passes after its sending has ended.
            return bool(self._pool.playing) if recipe.kind == "hunt" else self._pool.sending

        async def rider(number: int) -> None:
            while goes_on():
                share = _HUNT_SHARE if in_hunt or self._judge.is_suspicious else _LOAD_SHARE
                # Moments with a full cache or a lead are few, so witnesses then borrow from the rest of the run.
                is_urgent = in_hunt and (self._is_under_pressure() or self._judge.is_suspicious)
                is_spare = number >= _USUAL_RIDERS and not is_urgent
                is_within = self._is_within(share * (2 if is_urgent else 1), load, probes if in_hunt else Tally())
                if is_spare or self._pool.is_paused or not is_within:
                    await trio.sleep(0.05)
                    continue
                self._affords_large = self._is_within(
                    share * (1 if self._cancels_prefills else 0.4), load, Tally(), prompts_only=True
                )
                self._riding += 1
                try:
                    await self._send_one()
                finally:
                    self._riding -= 1
                with trio.move_on_after(
                    _SLOW_EVERY_S if self._sent > _EAGER_FOR and not self._judge.is_suspicious else 0
                ):
                    while goes_on():
                        await trio.sleep(0.05)

        async with trio.open_nursery() as nursery:
            riders = min(_MOST_RIDERS, self._target.profile.hunt.max_concurrency // 8) if in_hunt else 1
            for number in range(max(1, riders) if self._is_ready else 0):
                nursery.start_soon(rider, number)

    async def wait_for_riders(self) -> None:
        """After the load. A witness that was left would be a cancel, which the profile may have ruled out."""
        with trio.move_on_after(_LAST_RIDER_S + 2 * self._thought_s):
            while self._riding:
                await trio.sleep(0.02)

    async def _send_one(self) -> None:
        target, references, rng = self._target, self._references, self._rng
        weights: dict[Manner, float] = {"warm": 4, "cold": 2}
        excluded = target.profile.hunt.exclude
        weights["retry"] = 3 * bool(target.profile.chaos.cancel and "retry" not in excluded)
        weights["retry"] *= 4 if self._cancels_prefills and self._affords_large else 1
        adapters = [name for name in target.baseline.adapter_names if name != target.baseline.model]
        weights["adapter"] = 2 if adapters and "other-model" not in excluded else 0
        (manner,) = rng.choices(list(weights), list(weights.values()))
        if self._unretried and rng.random() < _RETRY_CHANCE:
            await self._judge_one(*self._unretried.popleft(), "retry")
            return
        if rng.random() < _KNOWN_TEXT_CHANCE and (known := plan.known_text(rng, target.baseline, target.profile.hunt)):
            self._count(exchange := await target.ask(known))
            references.file_if_faulty(exchange)
            return
        if (witness := self._pick(manner)) is None:
            await trio.sleep(0.1)
            return
        op = references.op_of(witness, manner)
        if rng.random() < _NEIGHBOUR_CHANCE:
            # The witness may then take over the place in the batch that this one frees.
            await self._spend(plan.neighbour(rng, target.baseline, target.profile.hunt))
        if manner == "retry":
            leave = rng.choice((Cue("sent", share=rng.uniform(0.2, 0.9)), Cue("token", count=rng.randint(1, 4))))
            if witness.is_large:
                prefill_s = Pace(target.baseline).prefill_s(apis.prompt_tokens(op))
                leave = Cue("sent", delay=round(rng.uniform(0.2, 0.9) * prefill_s, 3), share=rng.uniform(0, 0.7))
            streamed = apis.with_streaming(op, True, wants_usage=not target.baseline.refuses("usage"))
            first = await self._spend(replace(streamed, leave=leave, how=rng.choice(("fin", "rst"))))
            if first.row.outcome != "cancelled":
                manner = "warm"  # The first try was over before its client could leave.
            elif rng.random() < 0.5:
                # What a cancel frees does harm at once, or only after another request has taken it.
                self._unretried.append((witness, op))
                return
        elif manner == "adapter":
            first = await self._spend(apis.with_model(apis.with_limit(op, 2), rng.choice(adapters)))
            if first.row.outcome != "completed":
                manner = "warm"
        await self._judge_one(witness, op, manner)

    async def _spend(self, op: Op) -> Exchange:
        exchange = await self._target.ask(op)
        self._count(exchange)
        return exchange

    def _count(self, exchange: Exchange) -> int:
        """Returns the prompt tokens that had to be computed."""
        # A request that was left states no usage. Cached tokens take nothing from the load.
        row = exchange.row
        computed = (row.prompt_tokens or apis.prompt_tokens(exchange.op)) - (row.cached_tokens or 0)
        self._spent.prompt_tokens += computed
        self._spent.tokens += row.tokens
        return computed

    async def _judge_one(self, witness: Witness, op: Op, manner: Manner) -> None:
        exchange = await self._references.send(witness, op, manner, "load")
        computed = self._count(exchange)
        if witness.is_large:
            self._spent_on_large += computed
        self._sent += 1
        if exchange.row.outcome != "completed":
            await trio.sleep(0.2)  # A server that sheds load or has died is not hammered.

    def _is_under_pressure(self) -> bool:
        gauges = self._target.monitor.latest
        return self._is_overfilling or (gauges is not None and (gauges.kv or 0) > _PRESSURE)

    def _pick_reasoning(self) -> plan.Reasoning:
        options, lead = self._references.options, self._judge.last_lead
        if lead and self._judge.is_suspicious and self._rng.random() < _LIKE_THE_LEAD_CHANCE:
            return lead.reasoning
        shares = options.other_reasoning
        shares[options.usual_reasoning] = 1 - sum(shares.values())
        return self._rng.choices(list(shares), list(shares.values()))[0]

    def _new_witness(self, reasoning: plan.Reasoning) -> Witness:
        return self._references.new_family().member(0, self._references.options, plain=True, reasoning=reasoning)

    def _pick(self, manner: Manner) -> Witness | None:
        usable, references = self._judge.usable(), self._references
        # A seed has code paths of its own, and a probe should not be the only request that crashes a server in them.
        usable = [each for each in usable if each.kind != "seeded" or self._is_load_seeded]
        is_cached = manner != "warm" and references.options.cold_field != "cache_salt"
        reasoning = self._pick_reasoning()
        alike = [each for each in usable if each.reasoning == reasoning]
        wants_new = not alike or self._rng.random() < (0.5 if is_cached else 0.1)
        if self._judge.recalls_facts and reasoning != "cut" and wants_new:
            # A new prompt has no reference, but a model that recalls every fact needs none, and no cache holds it.
            return self._new_witness(reasoning)
        usable = alike or usable
        under_pressure = self._is_under_pressure()
        has_spare_tokens = self._spent_on_large <= _LARGE_SHARE * self._spent.prompt_tokens
        owes_hits = has_spare_tokens and not under_pressure and plan.tokens_for_a_hit(self._target.baseline) > 0

        def weight(witness: Witness) -> float:
            """Costly witnesses are kept for the conditions that only they can meet."""
            if witness.kind == "long":
                return 6 if under_pressure else 0.15
            if witness.kind == "seeded":
                return 5
            if witness.is_large and manner == "retry" and self._cancels_prefills and self._affords_large:
                return 30  # Beside other long prefills, its own is split into chunks, and a cancel lands between them.
            if witness.is_large and manner == "warm" and owes_hits:
                return 10
            if witness.is_large:
                return (1 if manner == "retry" else 0.2) if self._affords_large and not under_pressure else 0.01
            return 1

        # A finding takes several prompts, so those that have not deviated yet tell more.
        weights = [weight(each) / (4 if self._judge.has_deviated(each) else 1) for each in usable]
        return self._rng.choices(usable, weights)[0] if usable else None

    async def replenish(self, within_s: float) -> None:
        """On the idle server, replace the witnesses that were given up."""
        if not self._is_ready or within_s <= 0:
            return
        usable, options, deadline = self._judge.usable(), self._references.options, self._history.now() + within_s
        counts = Counter(each.reasoning for each in usable)
        for reasoning in options.other_reasoning:
            if counts[reasoning] < 2 * plan.Family.MEMBERS:
                await self._references.add_reasoning_family(reasoning, deadline)
        if counts[options.usual_reasoning] < plan.FAMILIES * plan.Family.MEMBERS:
            await self._references.add_family(deadline)

    async def follow_up(self, within_s: float) -> None:
        """More witnesses, beside each other and sampled requests, until the judge can tell or the time is over.

        Each further deviation shows that this load is enough to bring the fault about, and adds half of the time.
        """
        began, leads, queue = self._history.now(), self._judge.leads, iter(range(_FOLLOW_UP))
        self._is_overfilling = False
        await self.replenish(within_s / 4)

        async def client(number: int) -> None:
            for _ in queue:
                extra = min(self._judge.leads - leads, _MOST_EXTENSIONS)
                if self._judge.has_suspicion or self._history.now() > began + within_s * (1 + extra / 2):
                    return
                if number % 3 == 2:
                    await self._target.ask(plan.neighbour(self._rng, self._target.baseline, self._target.profile.hunt))
                else:
                    await self._send_one()

        async with trio.open_nursery() as nursery:
            for number in range(min(_FOLLOW_UP_CLIENTS, self._target.profile.hunt.max_concurrency)):
                nursery.start_soon(client, number)
        self._history.append(FollowUpEnded(self._history.now()))

    async def repeat_alone(self, question: IsItRepeatable, within_s: float) -> None:
        """Each is first sent as it was, since an uncached send may overwrite the cache entry that is the evidence."""
        references, history = self._references, self._history
        for witness, op in question.sent:
            await references.send(witness, op, "warm", "alone", as_is=True)

        async def send_uncached(sent: tuple[Witness, Op]) -> None:
            witness, op = sent
            cold = apis.with_extra(op, plan.cache_fields(references.options, new_salt(), cold=True))
            await references.send(
                witness, cold, "cold" if references.options.cold_field else "warm", "alone", as_is=True
            )

        async def send_new_prompt(like: Witness) -> None:
            new = self._new_witness(like.reasoning)
            await references.send(new, references.op_of(new, "cold"), "cold", "alone")

        def has_time(_: int) -> bool:
            return history.now() <= deadline

        # The first uncached send of each witness is what its repeats are held against, so it does not count as one.
        firsts, deadline = len(question.sent), history.now() + within_s
        least, most = firsts + question.at_least, firsts + question.repeats
        await send_in_turn(send_uncached, question.sent, least=least, most=most, goes_on=has_time)
        witnesses, deadline = [witness for witness, _ in question.sent], history.now() + within_s
        await send_in_turn(
            send_new_prompt, witnesses, least=question.at_least, most=question.new_prompts, goes_on=has_time
        )
        self._history.append(RepeatsEnded(self._history.now()))
