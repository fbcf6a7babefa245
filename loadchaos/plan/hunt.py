"""Swarm testing: each round has its own few ingredients, steered toward pairs that have not met."""

from collections import Counter
from collections.abc import Iterable
from itertools import combinations
from math import inf
from random import Random

from msgspec.structs import replace

from loadchaos.data.baseline import Baseline
from loadchaos.data.exchange import Row
from loadchaos.data.op import Op
from loadchaos.data.profile import Chaos, Hunt, Load, Profile, Workload
from loadchaos.plan.ingredients import CLIENTS, INGREDIENTS, KINDS, MODIFIERS, PAIRS, TOOL_SHAPES, obstacle, took_effect
from loadchaos.plan.ingredients.conditions import NOT_STREAMED, SATURATE, STREAMED
from loadchaos.plan.recipe import Recipe
from loadchaos.plan.sizes import context_of, room_of, sizes_for

Pair = tuple[str, str]

_CANDIDATES = 24
_WELL_MET = 4
"""A pair that acted in this many requests has had about one fair try."""
_RATIONED_TOKENS = 1_000_000
"""The most that one context-filling ingredient sends in a round, which bounds a worker's memory."""
_USUAL_BLOCKS = (16, 64, 256, 2048)
"""One is drawn for each round where the server does not state its block size."""
_PREFIX_BLOCKS, _LEAST_PREFIX = 3.5, 64
_ENDING_EARLY = {name for name, each in INGREDIENTS.items() if each.ends_early}
_STREAMING = (STREAMED.name, NOT_STREAMED.name)


def _pair(a: str, b: str) -> Pair:
    return (a, b) if a < b else (b, a)


def pairs(names: Iterable[str]) -> set[Pair]:
    return set(combinations(sorted(set(names)), 2))


class Coverage:
    """Which ingredients have met."""

    def __init__(self) -> None:
        self.overlapped: set[Pair] = set()
        """In flight together, in one request or in neighbours."""
        self.joined: Counter[Pair] = Counter()
        """Both took effect in one request."""
        self._latest: dict[str, tuple[float, float]] = {}
        """For each ingredient, when the last request in which it took effect was sent and ended."""

    def end_of(self, op: Op, row: Row) -> None:
        """Counts a request that has ended. Of two that overlap, the one that ends later finds the other."""
        tags, sent, end = took_effect(op, row), row.sent, row.end or row.sent
        self.joined.update(pairs(tags))
        self._latest.update(dict.fromkeys(tags, (sent, end)))
        beside = [name for name, (since, until) in self._latest.items() if since <= end and until >= sent]
        self.overlapped.update(_pair(a, b) for a in tags for b in beside if a != b)


def round_seconds(baseline: Baseline, duration_s: float) -> float:
    """Long enough for replies to finish on this server, and short enough for many rounds."""
    fitting_s = max(400 * baseline.gap_s, 1500 * baseline.prefill_s)
    return max(1.5, 10 * baseline.ttft_s, min(fitting_s, duration_s / 20, 30), duration_s / 600)


def omissions(profile: Profile, baseline: Baseline, round_s: float) -> dict[str, str]:
    """The ingredients that a hunt cannot use here, each with the reason."""
    omitted = {}
    for name, ingredient in INGREDIENTS.items():
        why = (
            ("excluded by the profile" if name in profile.hunt.exclude else "")
            or obstacle(name, baseline, profile.target.stop_token_ids)
            or ("chaos.cancel is 0" if ingredient.leaves and not profile.chaos.cancel else "")
            or ingredient.hunt_obstacle(profile, baseline, round_s)
        )
        if why:
            omitted[name] = why
    return omitted


def available(profile: Profile, baseline: Baseline, round_s: float) -> tuple[list[str], list[str]]:
    """The ingredients that a hunt can use here, and a line on each that it cannot."""
    omitted = omissions(profile, baseline, round_s)
    return [name for name in INGREDIENTS if name not in omitted], [f"{name}: {why}" for name, why in omitted.items()]


class Hunter:
    def __init__(self, base: Recipe, profile: Profile, usable: list[str], coverage: Coverage, round_s: float) -> None:
        self._base, self._limits, self._usable, self._coverage = base, profile.hunt, usable, coverage
        self.round_s, self._rng = round_s, Random(base.seed)
        self._blame: Counter[Pair] = Counter()
        self._cleared: set[Pair] = set()
        self._uses: Counter[str] = Counter()
        self._offered: Counter[Pair] = Counter()
        """The rounds that had both."""
        self._leads: list[list[str]] = []
        self._most_clients = max(3, int(round_s / (150 * base.baseline.prefill_s)))
        """As many as could all be prefilled within a round."""

    def next(self, scope: int, seconds: float) -> Recipe:
        chosen = (
            self._leads.pop() if self._leads else max((self._candidate() for _ in range(_CANDIDATES)), key=self._score)
        )
        self._uses.update(chosen)
        baseline, limits = self._base.baseline, self._limits
        sizes = sizes_for(baseline, self.round_s / 2)
        sizes = replace(
            sizes,
            long_prompt=min(sizes.long_prompt, limits.max_prompt_tokens or sizes.long_prompt),
            max_tokens=limits.max_tokens,
            max_prompt_tokens=limits.max_prompt_tokens,
        )
        clients = self._clients(chosen)
        requests = clients * self.round_s / (60 * baseline.gap_s + 150 * baseline.prefill_s * clients)
        prefix = self._prefix_tokens(sizes.long_prompt)
        workloads = [self._workload(kind, chosen, sizes.long_output, requests) for kind in KINDS if kind in chosen]
        self._offered.update(pairs(chosen))
        return replace(
            self._base,
            scope=scope,
            kind="hunt",
            label="hunt",
            workloads=[replace(workload, prefix_tokens=prefix) for workload in workloads],
            load=Load(duration=min(seconds, self.round_s), concurrency=clients),
            chaos=Chaos(cancel=0, reset=self._base.chaos.reset),
            sizes=sizes,
            ingredients=chosen,
            rationed={name: self._ration(name, clients) for name in chosen if INGREDIENTS[name].fills_context},
        )

    def _clients(self, chosen: list[str]) -> int:
        most, slots = self._most_clients, self._base.baseline.slots
        if SATURATE.name in chosen:
            # A quarter more than the slots keeps a queue standing, so that no slot is free for long.
            clients = max(min(most, Hunt().max_concurrency), slots + slots // 4 + 2) if slots else most
        else:
            clients = min(self._rng.choice((4, 8, 12, 16)), max(3, most // 2))
        open_per_client = 2 if any(INGREDIENTS[name].overlaps for name in chosen) else 1
        return max(1, min(clients, self._limits.max_concurrency // open_per_client))

    def _prefix_tokens(self, long_prompt: int) -> int:
        """A cache shares only whole blocks. The prefix spans several, and ends inside one."""
        baseline = self._base.baseline
        block = baseline.block_tokens or self._rng.choice(_USUAL_BLOCKS)
        # A known block size is worth a slow prefill, which the cache should then save.
        affordable = (self._limits.max_prompt_tokens or inf) if baseline.block_tokens else long_prompt
        return int(max(_LEAST_PREFIX, min(_PREFIX_BLOCKS * block, room_of(baseline) // 8, affordable)))

    def _ration(self, name: str, clients: int) -> list[int]:
        """The groups that get an ingredient which fills the context. They come early, so the round reaches them."""
        ingredient, baseline = INGREDIENTS[name], self._base.baseline
        tokens = _RATIONED_TOKENS if ingredient.invalid else min(_RATIONED_TOKENS, self.round_s / baseline.prefill_s)
        count = max(1, min(ingredient.most_per_round or 1, int(tokens / context_of(baseline))))
        return sorted(self._rng.sample(range(2 * max(clients, count)), count))

    def learn(self, recipe: Recipe, suspects: list[list[str]]) -> None:
        """`suspects` holds, for each error of the round, the ingredients of the requests around it."""
        if not suspects:
            self._cleared |= pairs(recipe.ingredients)
        for names in suspects:
            around = pairs(names) or pairs([*names, *recipe.ingredients])
            fresh = around - self._cleared or around
            self._blame.update(dict.fromkeys(fresh, 1 + 12 // max(1, len(fresh))))

    def pursue(self, names: list[str]) -> None:
        """Give the next round to a suspicion that needs more evidence."""
        lead = [name for name in names if name in self._usable and name not in CLIENTS]
        self._leads.append(lead if any(name in KINDS for name in lead) else [*self._pick(KINDS, 3), *lead])

    def _pick(self, family: Iterable[str], count: int) -> list[str]:
        """A weighted sample, in which the little used come first."""
        weights = {name: INGREDIENTS[name].weight / (1 + self._uses[name]) for name in family if name in self._usable}
        return sorted(weights, key=lambda name: self._rng.expovariate(weights[name]))[:count]

    def _least_met(self, name: str) -> list[str]:
        """The weightiest modifier that has seldom acted together with this ingredient; none if none is usable."""

        def need(other: str) -> float:
            pair = _pair(name, other)
            # Rounds count too, because some pairs can never act together.
            met = 1 + self._offered[pair] + self._coverage.joined[pair] / _WELL_MET + self._blame[pair]
            return INGREDIENTS[other].weight / met * self._rng.uniform(0.6, 1)

        others = [other for other in MODIFIERS if other in self._usable and other != name]
        return [max(others, key=need)] if others else []

    def _candidate(self) -> list[str]:
        # A round of a few requests cannot try many ingredients.
        rng, more = self._rng, 2 * (self._most_clients >= 16)
        chosen = self._pick(KINDS, rng.randint(2, 3 + more))
        if any(KINDS[kind].workload.kind == "tools" for kind in chosen):
            chosen += self._pick(TOOL_SHAPES, rng.randint(0, 2))
        # Each kind brings the modifier that it has met least, and the first of those brings one in its turn.
        modifiers = [name for kind in chosen if kind in KINDS for name in self._least_met(kind)]
        modifiers += self._least_met(modifiers[0]) if modifiers else []
        count = rng.randint(3 + more, 5 + more)
        chosen += list(dict.fromkeys(modifiers[-count + 1 :] + self._pick(MODIFIERS, count)))[:count]
        chosen += self._pick(CLIENTS, rng.randint(0, 3)) + self._pick([SATURATE.name], rng.random() < 0.25)
        # Clients with two requests each are halved in number, and might then not fill the slots.
        is_tight = SATURATE.name in chosen and 2 * self._base.baseline.slots > self._limits.max_concurrency
        chosen += self._pick([name for name in PAIRS if not (is_tight and PAIRS[name].overlaps)], rng.random() < 0.7)
        return chosen + self._pick(_STREAMING, 1 if rng.random() < 0.1 else 2)

    def _score(self, chosen: list[str]) -> float:
        """The share of its pairs that are new, less the blame on them. An average, so that small rounds win too."""
        joined, overlapped, all_pairs = self._coverage.joined, self._coverage.overlapped, pairs(chosen)
        asked = [_pair(a, b) for a in chosen if a in KINDS for b in chosen if b not in KINDS]
        worth = [INGREDIENTS[a].weight ** 0.5 * INGREDIENTS[b].weight ** 0.5 / (1 + joined[a, b]) for a, b in asked]
        novelty = sum(worth) / max(1, len(asked)) + len(all_pairs - overlapped) / max(1, len(all_pairs))
        novelty += 2 * sum(1 / (1 + self._uses[name]) ** 2 for name in chosen) / len(chosen)
        return novelty * self._rng.uniform(0.7, 1) - sum(self._blame[pair] for pair in all_pairs) / 8

    def _workload(self, kind: str, chosen: list[str], long_output: int, requests: float) -> Workload:
        """`requests` is how many the round will have, about."""
        chosen = [name for name in chosen if not INGREDIENTS[name].fills_context]
        clients, modifiers = ([name for name in chosen if name in family] for family in (CLIENTS, MODIFIERS))
        share = min(0.8, 1.8 / max(1, len(modifiers)))
        shares = {name: share / 2 if name in _ENDING_EARLY else share for name in modifiers}
        shares |= {name: max(share, least) for name in modifiers if (least := INGREDIENTS[name].least_share)}
        shares |= {name: 0.35 / len(clients) for name in clients}
        shares |= {name: 0.3 for name in chosen if name in PAIRS}
        for name in shares:
            if most := INGREDIENTS[name].most_per_round:
                shares[name] = min(shares[name], most / requests)
        ways = [name == STREAMED.name for name in chosen if name in _STREAMING] or [True]
        workload = KINDS[kind].workload
        return replace(
            workload,
            name=kind,
            stream=0.65 if len(ways) == 2 else float(ways[0]),
            max_tokens=(16, max(32, min(256, long_output // 2))) if workload.kind == "chat" else None,
            prompt_tokens=(4, 24),
            ingredients=shares,
            **{shape.setting: shape.share * (name in chosen) for name, shape in TOOL_SHAPES.items()},
        )
