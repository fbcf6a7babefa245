"""Witnesses: short requests of our own, sent beside the load and compared with references from before it.

They add what verifying the load's own replies cannot. Their prompts differ in one fact and meet in the cache. Their
references were computed before anything could damage that cache. And a wrong fact shows without logprobs. This file
only sends; `corruption.py` judges what comes back.
"""

from collections import Counter, deque

import trio
from msgspec.structs import replace

from loadchaos import apis
from loadchaos.apis.cost import cost_of
from loadchaos.checks.computation.corruption import Corruption
from loadchaos.checks.computation.option_trials import THOUGHTS, learn_options
from loadchaos.checks.computation.recompute_trials import Recomputer
from loadchaos.checks.computation.reference_trials import WitnessSender
from loadchaos.checks.computation.scoring_trials import learn_scoring, measure_idle_noise
from loadchaos.checks.computation.witness_budget import TokenBudget
from loadchaos.checks.computation.witness_choice import Chooser, LoadTraits
from loadchaos.data.events import MeansLearned, Scenario, Witness, WitnessesLeftOut
from loadchaos.data.exchange import Exchange
from loadchaos.data.op import Cue, Op
from loadchaos.data.tally import Tally
from loadchaos.data.verification import Means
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
_HUNT_SHARE, _HUNT_SHARE_BESIDE_SCORES, _LOAD_SHARE = 0.2, 0.1, 0.04
"""Witness tokens for each other token of the run. A steady load gets fewer, since they weigh on its figures."""
_EAGER_FOR, _SLOW_EVERY_S = 1000, 5.0
"""After so many witnesses, each client sends one only this often, which keeps a night's record small."""
_BOTH_WAYS = 2
_USUAL_CLIENTS, _MOST_CLIENTS = 3, 5
"""Witnesses in flight at once, in a hunt."""
_LARGE_SHARE = 0.4
"""Witnesses with long prompts are sent while all witnesses together have used less than this part of their share."""
_LAST_WITNESS_S = 10.0
"""After the load, the witnesses that are still in flight get this long to end."""
_RETRY_NOW_CHANCE = 0.5
"""A cancelled witness is sent again at once with this chance, and otherwise with this chance at each later turn."""
_NEIGHBOUR_CHANCE = 0.15
"""So many witnesses directly follow a sampled request, and may take over the place in the batch that it frees."""
_KNOWN_TEXT_CHANCE = 0.08
"""So many turns go to a request whose text a grammar forces, which needs no reference."""
_POLL_S = 0.05


class Witnesses:
    def __init__(self, target: Target, history: History, pool: WorkerPool, recomputer: Recomputer) -> None:
        self._pool, self._recomputer = pool, recomputer
        self._target, self._history, self._judge = target, history, history.judge.find_check(Corruption)
        self._references = WitnessSender(target, history)
        self._rng = self._references.rng
        self._budget = TokenBudget()
        self._chooser = Chooser(target, self._judge, self._references, self._budget)
        self.is_ready = False
        self._in_flight = self._sent = 0
        self._awaiting_retry: deque[tuple[Witness, Op]] = deque(maxlen=_MOST_CLIENTS)
        """The witnesses that were cancelled, and are yet to be sent again."""

    async def prepare(self, seconds: float) -> None:
        """On the idle server, before a load that is planned to take this long."""
        began = self._history.now()
        why_not = await self._prepare(seconds)
        if why_not:
            self._history.append(WitnessesLeftOut(began, why_not))
            return
        self.is_ready = True
        for request in self._history.view.traffic.since(began):
            self._budget.add_reference(request.row)

    async def _prepare(self, seconds: float) -> str:
        """Returns why no witness can be sent, or an empty text."""
        target, baseline = self._target, self._target.baseline
        if baseline.why_not_greedy:
            return f"replies can be compared only under greedy decoding, and {baseline.why_not_greedy}"
        request_s = plan.prompt_tokens(baseline, target.profile.hunt) * baseline.prefill_s + 12 * baseline.gap_s
        # After hidden reasoning, the wait for a first token is mostly the reasoning, which has a budget of its own.
        if "thinks-unseen" not in baseline.habits:
            request_s += baseline.ttft_s
        least_s = max(_LEAST_PREPARING_S, _LEAST_REQUESTS * request_s)
        if least_s > _MOST_SHARE * seconds:
            return f"it needs a load of {least_s / _MOST_SHARE:.0f} s or more on this server; give a longer --duration"
        budget_s = max(least_s, min(_USUAL_SHARE * seconds, _LONGEST_PREPARING_S))
        target.status.phase = f"computing reference replies (1 of 2, about {budget_s:.0f} s in all)"
        why_not = await learn_options(self._references, target, self._history, seconds, budget_s)
        if not why_not:
            await self._learn_means(budget_s / 2)
            await self._compute_references(budget_s)
        return why_not

    async def _learn_means(self, within_s: float) -> None:
        target, history, options = self._target, self._history, self._references.options
        means = Means(options.logprobs, options.cold_field, counts_cached=options.counts_cached)
        means = replace(means, hides_tokens=bool({"thinks-unseen", "limits-answer-only"} & target.baseline.habits))
        if target.profile.verify.share != 0:
            means = await learn_scoring(target, self._recomputer, means)
        history.append(MeansLearned(history.now(), means))
        deadline = history.now() + within_s
        if means.scoring:
            await measure_idle_noise(target, self._recomputer, lambda: history.now() < deadline)

    async def _compute_references(self, budget_s: float) -> None:
        target, history, references = self._target, self._history, self._references
        # The time for reasoning comes on top of the budget, and `learn_options` has seen to it that the run has it.
        start, thought_s, options = history.now(), self._thought_s, references.options
        if options.usual_reasoning == "whole":
            budget_s += THOUGHTS * thought_s
        # Nothing can be compared without the first family, so that one may overrun the budget.
        await references.add_family(start + 2 * budget_s)
        for _ in range(plan.FAMILIES - 1):
            await references.add_family(start + budget_s / 2)
        for reasoning in options.other_reasoning:
            before = history.now()
            await references.add_reasoning_family(reasoning, before + budget_s + THOUGHTS * thought_s)
            # With only three such prompts, one that runs out of room would leave too few for a finding.
            await references.add_reasoning_family(reasoning, history.now() + budget_s / 8)
            start += history.now() - before
        target.status.phase = f"measuring how far batching moves replies (2 of 2, about {budget_s:.0f} s in all)"
        await references.measure_noise(start + 0.85 * budget_s + thought_s, overtime_s=budget_s / 2 + thought_s)
        await self._send_both_ways()

    async def _send_both_ways(self) -> None:
        """Witnesses that think are preferred, since a stream has its own code to part reasoning from content."""
        options, references = self._references.options, self._judge.references
        reasoning = next(iter(options.other_reasoning), options.usual_reasoning)
        plain = [each for each in references.witnesses if each.kind == "facts" and each.reasoning == reasoning]
        for witness in plain[:_BOTH_WAYS]:
            if reference := references.of(witness):
                await self._recomputer.resend(reference, other_way=True, is_idle=True)

    @property
    def _thought_s(self) -> float:
        """How long a witness takes on the idle server if it reasons to the end."""
        thinking = self._references.options.thinking
        return thinking.seconds if thinking and thinking.room else 0.0

    async def send_beside_load(self, recipe: Recipe, load: Tally, probes: Tally) -> None:
        """Send witnesses for as long as the load goes on. The tallies are the run's so far, and grow meanwhile."""
        if not self.is_ready:
            return
        profile = self._target.profile
        self._chooser.load = LoadTraits(
            overfills_cache="overfill-cache" in recipe.ingredients,
            cancels_prefills="cancelled-prefills" in recipe.ingredients,
            affords_large=self._chooser.load.affords_large,
        )
        clients = 1
        if profile.hunts:
            clients = max(1, min(_MOST_CLIENTS, profile.hunt.max_concurrency // 8))
        async with trio.open_nursery() as nursery:
            for number in range(clients):
                nursery.start_soon(self._run_client, number, recipe, load, probes if profile.hunts else Tally())

    def _load_goes_on(self, recipe: Recipe) -> bool:
        # A deep round's requests all start at once, so most of it passes after its sending has ended.
        return bool(self._pool.playing) if recipe.kind == "hunt" else self._pool.sending

    async def _run_client(self, number: int, recipe: Recipe, load: Tally, probes: Tally) -> None:
        in_hunt, chooser = self._target.profile.hunts, self._chooser
        share = _HUNT_SHARE_BESIDE_SCORES if self._judge.means.scoring else _HUNT_SHARE
        share = share if in_hunt else _LOAD_SHARE
        while self._load_goes_on(recipe):
            # Moments with a full cache are few, so witnesses then borrow from the rest of the run.
            is_urgent = in_hunt and chooser.is_cache_full()
            is_spare = number >= _USUAL_CLIENTS and not is_urgent
            is_affordable = self._budget.allows(2 * share if is_urgent else share, load, probes)
            if is_spare or self._pool.is_paused or not is_affordable:
                await trio.sleep(_POLL_S)
                continue
            large_share = share if chooser.load.cancels_prefills else _LARGE_SHARE * share
            chooser.load.affords_large = self._budget.allows_long_prompts(large_share, load)
            self._in_flight += 1
            try:
                await self._send_one()
            finally:
                self._in_flight -= 1
            if self._sent > _EAGER_FOR:
                with trio.move_on_after(_SLOW_EVERY_S):
                    while self._load_goes_on(recipe):
                        await trio.sleep(_POLL_S)

    async def wait_until_ended(self) -> None:
        """After the load. A witness that was left would be a cancel, which the profile may have ruled out."""
        with trio.move_on_after(_LAST_WITNESS_S + 2 * self._thought_s):
            while self._in_flight:
                await trio.sleep(0.02)

    async def _send_one(self) -> None:
        target, references, rng = self._target, self._references, self._rng
        if self._awaiting_retry and rng.random() < _RETRY_NOW_CHANCE:
            await self._send_to_compare(*self._awaiting_retry.popleft(), "retry")
            return
        if rng.random() < _KNOWN_TEXT_CHANCE:
            known = plan.known_text(rng, target.baseline, target.profile.hunt)
            if known:
                references.file_if_faulty(await self._ask(known))
                return
        scenario = self._chooser.scenario()
        witness = self._chooser.witness(scenario)
        if witness is None:
            await trio.sleep(0.1)
            return
        op = references.op_of(witness, scenario)
        if rng.random() < _NEIGHBOUR_CHANCE:
            await self._ask(plan.neighbour(rng, target.baseline, target.profile.hunt))
        if scenario == "retry":
            first_try = await self._ask(self._to_be_cancelled(witness, op))
            if first_try.row.outcome != "cancelled":
                scenario = "warm"  # The first try was over before its client could leave.
            elif rng.random() >= _RETRY_NOW_CHANCE:
                # What a cancel frees does harm at once, or only after another request has taken it.
                self._awaiting_retry.append((witness, op))
                return
        elif scenario == "adapter":
            on_adapter = await self._ask(apis.with_model(apis.with_limit(op, 2), rng.choice(self._chooser.adapters())))
            if on_adapter.row.outcome != "completed":
                scenario = "warm"
        await self._send_to_compare(witness, op, scenario)

    def _to_be_cancelled(self, witness: Witness, op: Op) -> Op:
        """Its client leaves before the first token or just after it. A large one is always left in its prefill."""
        baseline, rng = self._target.baseline, self._rng
        if witness.is_large:
            prefill_s = Pace(baseline).prefill_s(cost_of(op))
            leave = Cue("sent", delay=round(rng.uniform(0.2, 0.9) * prefill_s, 3), share=rng.uniform(0, 0.7))
        else:
            leave = rng.choice((Cue("sent", share=rng.uniform(0.2, 0.9)), Cue("token", count=rng.randint(1, 4))))
        streamed = apis.with_streaming(op, True, wants_usage=not baseline.refuses("usage"))
        return replace(streamed, leave=leave, how=rng.choice(("fin", "rst")))

    async def _ask(self, op: Op) -> Exchange:
        """Sends a request that is not compared, and counts its tokens."""
        exchange = await self._target.ask(op)
        self._budget.add(exchange)
        return exchange

    async def _send_to_compare(self, witness: Witness, op: Op, scenario: Scenario) -> None:
        exchange = await self._references.send(witness, op, scenario, "load")
        self._budget.add(exchange, is_large=witness.is_large)
        self._sent += 1
        if exchange.row.outcome != "completed":
            await trio.sleep(0.2)  # A server that sheds load or has died is not hammered.

    async def replenish(self, within_s: float) -> None:
        """On the idle server, add the references that there was no time for, or that new weights have outdated."""
        if not self.is_ready or within_s <= 0:
            return
        usable, options, deadline = (
            self._judge.references.witnesses,
            self._references.options,
            self._history.now() + within_s,
        )
        counts = Counter(witness.reasoning for witness in usable)
        for reasoning in options.other_reasoning:
            if counts[reasoning] < 2 * plan.Family.MEMBERS:
                await self._references.add_reasoning_family(reasoning, deadline)
        if counts[options.usual_reasoning] < plan.FAMILIES * plan.Family.MEMBERS:
            await self._references.add_family(deadline)
