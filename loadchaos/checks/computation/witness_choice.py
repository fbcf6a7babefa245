"""Which witness to send next beside the load, and in which scenario.

Both are drawn at random, with weights. Cheap witnesses are the usual choice, since many comparisons find a rare fault
soonest. A costly one is kept for the conditions that only it can meet: a long reply for a preemption, and a long
prompt for a cancel between the chunks of its prefill or for a cache with large blocks.
"""

from dataclasses import dataclass

from loadchaos.checks.computation.corruption import Corruption
from loadchaos.checks.computation.reference_trials import WitnessSender
from loadchaos.checks.computation.witness_budget import TokenBudget
from loadchaos.data.events import Scenario, Witness
from loadchaos.target.target import Target
from loadchaos.traffic.witnesses import Reasoning, tokens_for_a_hit

_PRESSURE = 0.85
"""With this share of the KV cache in use, long witnesses are preferred, since those get preempted."""
_NEW_CHANCE, _NEW_CHANCE_WITHOUT_SALT = 0.1, 0.5
"""So many witnesses get a new prompt. Without `cache_salt`, that is the only sure way to miss the cache."""


@dataclass
class LoadTraits:
    """What the load is doing, as far as that bears on the choice."""

    overfills_cache: bool = False
    cancels_prefills: bool = False
    affords_large: bool = False
    """The load has had enough tokens to pay for a witness with a long prompt."""


class Chooser:
    def __init__(self, target: Target, check: Corruption, references: WitnessSender, budget: TokenBudget) -> None:
        self._target, self._check, self._references, self._budget = target, check, references, budget
        self._rng = references.rng
        self.load = LoadTraits()

    def is_cache_full(self) -> bool:
        gauges = self._target.monitor.latest
        return self.load.overfills_cache or (gauges is not None and (gauges.kv or 0) > _PRESSURE)

    def adapters(self) -> list[str]:
        baseline = self._target.baseline
        return [name for name in baseline.adapter_names if name != baseline.model]

    def scenario(self) -> Scenario:
        profile = self._target.profile
        weights: dict[Scenario, float] = {"warm": 4, "cold": 2}
        if profile.chaos.cancel and "retry" not in profile.hunt.exclude:
            weights["retry"] = 12 if self._wants_cancelled_prefills() else 3
        if self.adapters() and "other-model" not in profile.hunt.exclude:
            weights["adapter"] = 2
        return self._rng.choices(list(weights), list(weights.values()))[0]

    def witness(self, scenario: Scenario) -> Witness | None:
        usable = self._check.references.witnesses
        reasoning = self._reasoning()
        alike = [witness for witness in usable if witness.reasoning == reasoning]
        cannot_miss_cache = scenario != "warm" and self._references.options.cold_field != "cache_salt"
        new_chance = _NEW_CHANCE_WITHOUT_SALT if cannot_miss_cache else _NEW_CHANCE
        wants_new = not alike or self._rng.random() < new_chance
        if wants_new and self._check.references.recalls_facts and reasoning != "cut":
            # A new prompt has no reference, but a model that recalls every fact needs none, and no cache holds it.
            return self._references.new_witness(reasoning)
        candidates = alike or usable
        if not candidates:
            return None
        weights = [self._weight(witness, scenario) for witness in candidates]
        return self._rng.choices(candidates, weights)[0]

    def _wants_cancelled_prefills(self) -> bool:
        return self.load.cancels_prefills and self.load.affords_large

    def _reasoning(self) -> Reasoning:
        options = self._references.options
        shares = options.other_reasoning
        shares[options.usual_reasoning] = 1 - sum(shares.values())
        return self._rng.choices(list(shares), list(shares.values()))[0]

    def _weight(self, witness: Witness, scenario: Scenario) -> float:
        """An ordinary witness has the weight 1."""
        is_cache_full = self.is_cache_full()
        if witness.kind == "long":
            return 6 if is_cache_full else 0.15
        if not witness.is_large:
            return 1
        if scenario == "retry" and self._wants_cancelled_prefills():
            return 30  # Beside other long prefills, its own is split into chunks, and a cancel lands between them.
        only_large_ones_hit = tokens_for_a_hit(self._target.baseline) > 0
        if scenario == "warm" and only_large_ones_hit and self._budget.owes_large_ones and not is_cache_full:
            return 10
        if is_cache_full or not self.load.affords_large:
            return 0.01
        return 1 if scenario == "retry" else 0.2
