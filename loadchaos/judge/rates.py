"""How many requests could have shown a finding: in all, on each replica, and along a sweep.

A request could have shown a finding if the finding's check could have failed on it. Some faults also need one kind of
request, such as an error that only images get. Where the failures prove such a trigger, the rate is over that kind.
Rates are of the load alone. loadchaos sends its own requests where it suspects a fault, so they are no fair sample.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from loadchaos.data.finding import API, WORKLOAD, Finding, SentOp, Symptom
from loadchaos.judge import boundary
from loadchaos.judge.features import areas_of
from loadchaos.judge.traffic import KEPT_REQUESTS

ANY_CHECK = ""
"""For a symptom that names no check, every request counts that was answered or that failed."""
_MOST_SWEEP_STEPS, _MOST_REPLICAS, _MOST_PENDING = 5000, 64, 2000
"""These bound memory, since a server may name a new replica in every reply."""
_NEIGHBOURS = 64
"""A failure is held against so many requests before it, and not against the whole run, whose mix changes."""
_CHANCE = 0.005
"""The accepted chance of taking something for a trigger that the failing requests only happen to share."""


class Kind(NamedTuple):
    """All that the rates need to know of a request."""

    checks: tuple[str, ...]
    has_any_check: bool
    workload: str
    api: str
    tags: tuple[str, ...]
    replica: str

    def could_fail(self, check: str) -> bool:
        return self.has_any_check if check == ANY_CHECK else check in self.checks

    @property
    def traits(self) -> tuple[str, ...]:
        return WORKLOAD + self.workload, API + self.api, *self.tags


def kind_of(request: SentOp, checks: tuple[str, ...] = (), has_any_check: bool = False, replica: str = "") -> Kind:
    return Kind(checks, has_any_check, request.row.workload, request.op.api, request.op.tags, replica)


@dataclass
class Triggers:
    """What the failing requests of one finding share, and how easily chance would give that."""

    chances: dict[str, float] = field(default_factory=dict)
    """For each trait that all of them had."""
    workloads: set[str] = field(default_factory=set)
    workloads_chance: float = 1.0
    """That all failures since the latest new workload fell within those workloads."""

    def add(self, failed: Kind, neighbours: Sequence[Kind]) -> None:
        """`neighbours` could have failed too. The first failure says nothing, since every request has some traits."""
        peers = [failed, *neighbours]
        if not self.workloads:
            self.chances = dict.fromkeys(failed.traits, 1.0)
        else:
            having = Counter(trait for peer in peers for trait in set(peer.traits))
            shared = [trait for trait in self.chances if trait in failed.traits]
            self.chances = {trait: self.chances[trait] * having[trait] / len(peers) for trait in shared}
        if failed.workload in self.workloads:
            self.workloads_chance *= sum(peer.workload in self.workloads for peer in peers) / len(peers)
        else:
            self.workloads.add(failed.workload)
            self.workloads_chance = 1.0

    def proven(self) -> list[list[str]]:
        """Each is a list of traits, of which every failing request had one."""
        triggers = [[trait] for trait, chance in self.chances.items() if chance < _CHANCE]
        if self.workloads_chance < _CHANCE:
            triggers.append([WORKLOAD + name for name in sorted(self.workloads)])
        return triggers


class Denominators:
    def __init__(self) -> None:
        self.replicas: set[str] = set()
        self.longest_answered: dict[frozenset[str], int] = {}
        """For the areas that a request uses (`features.py`), the cost of the longest such prompt that got a reply."""
        self._pending: Counter[Kind] = Counter()
        """A request costs one count here. They are spread over checks and traits only when a rate is asked for."""
        self._totals: Counter[tuple[str, str, str]] = Counter()
        """By check, trait and replica. An empty trait or replica stands for all."""
        self._recent: OrderedDict[str, Kind] = OrderedDict()
        self._round, self._in_round = 0, 0
        self._sweeps: dict[str, tuple[str, list[boundary.Step]]] = {}

    def count(self, request: SentOp, symptoms: Sequence[Symptom], checks: tuple[str, ...] = ()) -> None:
        """Count a request of the load that has ended. `checks` could have failed on it."""
        row, op = request.row, request.op
        has_any_check = row.outcome == "completed" or bool(symptoms)
        kind = kind_of(request, checks, has_any_check, self._replica_of(request))
        self._pending[kind] += 1
        if len(self._pending) > _MOST_PENDING:
            self._add_up()
        if row.outcome == "completed" and row.status == 200:
            areas = areas_of(op.api, op.tags)
            if request.cost > self.longest_answered.get(areas, -1):
                self.longest_answered[areas] = request.cost
        if row.round != self._round:
            self._round, self._in_round = row.round, 0
        self._in_round += 1
        self._recent[row.key] = kind
        if len(self._recent) > KEPT_REQUESTS:
            self._recent.popitem(last=False)
        if op.sweep and has_any_check:
            _, steps = self._sweeps.setdefault(row.workload, (op.sweep, []))
            if len(steps) < _MOST_SWEEP_STEPS:
                keys = frozenset((symptom.code, symptom.cause) for symptom in symptoms)
                steps.append(boundary.Step(op.level, keys))

    def add(self, check: str, requests: SentOp | int) -> None:
        """Count for a check that spans the history: one request, or some of which only the number is known."""
        if isinstance(requests, int):
            self._totals[check, "", ""] += requests
        else:
            checks = () if check == ANY_CHECK else (check,)
            self._pending[kind_of(requests, checks, check == ANY_CHECK, self._replica_of(requests))] += 1

    def discount(self, request: SentOp, check: str) -> None:
        """A request that was lost to an outage or an action could not have shown any other fault."""
        checks = () if check == ANY_CHECK else (check,)
        self._pending[kind_of(request, checks, True, self._replica_of(request))] -= 1

    def neighbours(self, check: str) -> list[Kind]:
        """The requests of this round that ended just before the latest one, and on which the check could fail."""
        earlier = islice(reversed(self._recent.values()), 1, min(self._in_round, _NEIGHBOURS + 1))
        return [kind for kind in earlier if kind.could_fail(check)]

    def could_fail(self, request: SentOp, checks: Iterable[str]) -> bool:
        """Whether one of the checks could have failed on this recent request."""
        kind = self._recent.get(request.row.key)
        return kind is not None and any(kind.could_fail(check) for check in checks)

    def of(self, checks: Iterable[str], trigger: Sequence[str] = (), replica: str = "") -> int:
        """Where several checks give one finding, the widest of them stands for all."""
        self._add_up()
        totals = (sum(self._totals[check, trait, replica] for trait in trigger or [""]) for check in checks)
        return max(totals, default=0)

    def boundary_of(self, finding: Finding, *, spreads: bool) -> str:
        found = [
            boundary.describe(over, steps, finding.code, finding.plain_cause, spreads=spreads)
            for workload, (over, steps) in self._sweeps.items()
            if not finding.split or WORKLOAD + workload in finding.traits
        ]
        return "; ".join(dict.fromkeys(filter(None, found)))

    def _replica_of(self, request: SentOp) -> str:
        replica = request.row.replica
        if replica and len(self.replicas) < _MOST_REPLICAS:
            self.replicas.add(replica)
        return replica if replica in self.replicas else ""

    def _add_up(self) -> None:
        for kind, count in self._pending.items():
            checks = (ANY_CHECK, *kind.checks) if kind.has_any_check else kind.checks
            for trait in {"", *kind.traits}:
                for replica in {"", kind.replica}:
                    for check in checks:
                        self._totals[check, trait, replica] += count
        self._pending.clear()
