"""Swarm testing: each round has its own few ingredients, steered toward pairs that have not met."""

from collections import Counter
from collections.abc import Iterable
from itertools import combinations
from random import Random

from msgspec.structs import replace

from loadchaos.data.baseline import Baseline
from loadchaos.data.ingredients import CLIENTS, COMPANIONS, INGREDIENTS, INVALID, KINDS, MODIFIERS, TOOL_SHAPES
from loadchaos.data.profile import Chaos, Load, Profile, Workload
from loadchaos.plan.fit import obstacle, sizes_for
from loadchaos.plan.recipe import ASSUMED_CONTEXT, Recipe

Pair = tuple[str, str]

_CANDIDATES = 24
_LEAVING = (*(name for name in CLIENTS if name != "read-slowly"), "retry")
_DROWNING = ("one-token", "cut-short", "reasoning-end", "context-edge", *INVALID)
"""These end a request before its other ingredients can act, so fewer requests get them."""
_COSTLY = {
    "context-edge": 1, "long-prompt": 3, "during-prefill": 2, "long-output": 5, "no-limit": 4, "read-slowly": 3,
    "stop-reading": 3,
}  # fmt: skip
"""About how many requests of a round may get each. More would leave no time for the others."""
_WORKLOADS: dict[str, Workload] = {
    "plain": Workload("chat"),
    "completions": Workload("chat", api="completions"),
    "json-object": Workload("structured", formats=["json_object"]),
    "json-schema": Workload("structured", formats=["json_schema"]),
    "regex": Workload("structured", formats=["regex"]),
    "choice": Workload("structured", formats=["choice"]),
    "grammar": Workload("structured", formats=["grammar"]),
    "tool-auto": Workload("tools", tool_choice=["auto"]),
    "tool-required": Workload("tools", tool_choice=["required"]),
    "tool-named": Workload("tools", tool_choice=["named"]),
}
# Most public reports involve plain chat, a schema or a tool, a client that leaves, or a long prompt.
_WEIGHTS = {
    "plain": 5, "json-schema": 3, "tool-required": 2, "tool-named": 2, "json-object": 2, "leave-decoding": 4,
    "leave-early": 2, "cut-short": 2, "twin": 3, "long-prompt": 2, "multibyte": 2, "ignore-eos": 2,
}  # fmt: skip


def pairs(names: Iterable[str]) -> set[Pair]:
    return set(combinations(sorted(set(names)), 2))


class Coverage:
    """Which ingredients have met."""

    def __init__(self) -> None:
        self.overlapped: set[Pair] = set()
        """In flight together, in one request or in neighbours."""
        self.joined: Counter[Pair] = Counter()
        """In one request that ran to its end."""
        self._open: Counter[str] = Counter()

    def start(self, tags: tuple[str, ...]) -> None:
        self._open.update(tags)
        self.overlapped.update((min(a, b), max(a, b)) for a in tags for b, n in self._open.items() if n and a != b)

    def end(self, tags: tuple[str, ...], *, completed: bool) -> None:
        self._open.subtract(tags)
        if completed and not any(name in _DROWNING for name in tags):
            self.joined.update(pairs(tags))
        else:
            self.joined.update(
                pair for pair in pairs(tags) if any(name in _DROWNING or name in _LEAVING for name in pair)
            )


def round_seconds(baseline: Baseline, duration_s: float) -> float:
    """Long enough for replies to finish on this server, and short enough for many rounds."""
    fitting_s = max(400 * baseline.gap_s, 1500 * baseline.prefill_s)
    return max(1.5, 10 * baseline.ttft_s, min(fitting_s, duration_s / 20, 30), duration_s / 600)


def available(profile: Profile, baseline: Baseline, round_s: float) -> tuple[list[str], list[str]]:
    """The ingredients that a hunt can use here, and a line on each that it cannot."""
    hunt, context = profile.hunt, baseline.context or ASSUMED_CONTEXT
    usable, omitted = [], []
    for name in INGREDIENTS:
        why = (
            "excluded by the profile"
            if name in hunt.exclude
            else obstacle(name, baseline, profile.target.stop_token_ids)
        )
        if name in (*_LEAVING, "no-limit") and not profile.chaos.cancel:
            why = why or "chaos.cancel is 0"
        if (name == "no-limit" and hunt.max_tokens) or (
            name in ("context-edge", "overlong") and hunt.max_prompt_tokens
        ):
            why = why or "the profile caps tokens"
        if name == "context-edge" and context * baseline.prefill_s > 3 * round_s:
            why = why or "a full context takes this server longer than a round"
        omitted += [f"{name}: {why}"] if why else []
        usable += [] if why else [name]
    return usable, omitted


class Hunter:
    def __init__(self, base: Recipe, profile: Profile, usable: list[str], coverage: Coverage, round_s: float) -> None:
        self._base, self._limits, self._usable, self._coverage = base, profile.hunt, usable, coverage
        self.round_s, self._rng = round_s, Random(base.seed)
        self._blame: Counter[Pair] = Counter()
        self._cleared: set[Pair] = set()
        self._uses: Counter[str] = Counter()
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
        most = self._most_clients
        clients = most if "saturate" in chosen else min(self._rng.choice((4, 8, 12, 16)), max(3, most // 2))
        clients = max(1, min(clients, limits.max_concurrency // (2 if "during-prefill" in chosen else 1)))
        requests = clients * self.round_s / (60 * baseline.gap_s + 150 * baseline.prefill_s * clients)
        return replace(
            self._base,
            scope=scope,
            kind="hunt",
            label="hunt",
            workloads=[self._workload(kind, chosen, sizes.long_output, requests) for kind in KINDS if kind in chosen],
            load=Load(duration=min(seconds, self.round_s), concurrency=clients),
            chaos=Chaos(cancel=0, reset=self._base.chaos.reset),
            sizes=sizes,
            ingredients=chosen,
        )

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
        weights = {name: _WEIGHTS.get(name, 1) / (1 + self._uses[name]) for name in family if name in self._usable}
        return sorted(weights, key=lambda name: self._rng.expovariate(weights[name]))[:count]

    def _candidate(self) -> list[str]:
        # A round of a few requests cannot try many ingredients.
        rng, more = self._rng, 2 * (self._most_clients >= 16)
        chosen = self._pick(KINDS, rng.randint(2, 3 + more))
        if any(kind.startswith("tool-") for kind in chosen):
            chosen += self._pick(TOOL_SHAPES, rng.randint(0, 2))
        chosen += self._pick(MODIFIERS, rng.randint(3 + more, 5 + more)) + self._pick(CLIENTS, rng.randint(0, 3))
        chosen += self._pick(COMPANIONS, rng.random() < 0.7) + self._pick(["saturate"], rng.random() < 0.25)
        if "cut-short" in chosen:
            # A cut does its harm inside something: a character, or a call.
            chosen += self._pick({"multibyte"} - set(chosen), 1) + self._pick({"tool-required"} - set(chosen), 1)
        return chosen + self._pick(("streamed", "not-streamed"), 1 if rng.random() < 0.1 else 2)

    def _score(self, chosen: list[str]) -> float:
        """The share of its pairs that are new, less the blame on them. An average, so that small rounds win too."""
        joined, overlapped, all_pairs = self._coverage.joined, self._coverage.overlapped, pairs(chosen)
        asked = [(min(a, b), max(a, b)) for a in chosen if a in KINDS for b in chosen if b not in KINDS]
        worth = [_WEIGHTS.get(a, 1) ** 0.5 * _WEIGHTS.get(b, 1) ** 0.5 / (1 + joined[a, b]) for a, b in asked]
        novelty = sum(worth) / max(1, len(asked)) + len(all_pairs - overlapped) / max(1, len(all_pairs))
        novelty += 2 * sum(1 / (1 + self._uses[name]) ** 2 for name in chosen) / len(chosen)
        return novelty * self._rng.uniform(0.7, 1) - sum(self._blame[pair] for pair in all_pairs) / 8

    def _workload(self, kind: str, chosen: list[str], long_output: int, requests: float) -> Workload:
        """`requests` is how many the round will have, about."""
        clients, modifiers = ([name for name in chosen if name in family] for family in (CLIENTS, MODIFIERS))
        share = min(0.8, 1.8 / max(1, len(modifiers)))
        shares = {name: share / 2 if name in _DROWNING else share for name in modifiers}
        shares |= {name: max(share, 0.4) for name in ("cut-short", "multibyte") if name in modifiers}
        shares |= {name: 0.35 / len(clients) for name in clients}
        shares |= {name: 0.3 for name in chosen if name in COMPANIONS}
        shares |= {name: min(shares[name], most / requests) for name, most in _COSTLY.items() if name in shares}
        ways = [name == "streamed" for name in chosen if name.endswith("streamed")] or [True]
        return replace(
            _WORKLOADS[kind],
            name=kind,
            stream=0.65 if len(ways) == 2 else float(ways[0]),
            max_tokens=(16, max(32, min(256, long_output // 2))) if _WORKLOADS[kind].kind == "chat" else None,
            prompt_tokens=(4, 24),
            ingredients=shares,
            parallel=0.5 * ("tool-parallel" in chosen),
            no_parameters=0.3 * ("tool-no-parameters" in chosen),
            second_turn=0.4 * ("tool-result" in chosen),
        )
