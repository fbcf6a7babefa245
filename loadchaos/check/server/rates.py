"""How many requests could have shown a finding: in all, on each replica, and along a sweep."""

from collections import Counter
from collections.abc import Iterable, Sequence

from loadchaos.check.server import boundary
from loadchaos.data.finding import Finding, SentOp, Symptom

_MOST_SWEEP_STEPS, _MOST_REPLICAS = 5000, 64
"""These bound memory, since a server may name a new replica in every reply."""


class Denominators:
    def __init__(self) -> None:
        self.replicas: set[str] = set()
        self._by_workload: Counter[str] = Counter()
        self._by_replica: Counter[tuple[str, str]] = Counter()
        self._sweeps: dict[str, tuple[str, list[boundary.Step]]] = {}

    def count(self, request: SentOp, symptoms: Sequence[Symptom]) -> None:
        row, op = request.row, request.op
        self._by_workload[row.workload] += 1
        if row.replica and (row.replica in self.replicas or len(self.replicas) < _MOST_REPLICAS):
            self.replicas.add(row.replica)
            self._by_replica[row.workload, row.replica] += 1
        if op.sweep and len(steps := self._sweeps.setdefault(row.workload, (op.sweep, []))[1]) < _MOST_SWEEP_STEPS:
            steps.append(boundary.Step(op.level, frozenset((each.code, each.cause) for each in symptoms)))

    def discount(self, request: SentOp) -> None:
        """A request that a dead server failed could not have shown any other fault."""
        self._by_workload[request.row.workload] -= 1
        if request.row.replica in self.replicas:
            self._by_replica[request.row.workload, request.row.replica] -= 1

    def of(self, workloads: Iterable[str]) -> int:
        return sum(self._by_workload[name] for name in workloads)

    def on_replica(self, workloads: Iterable[str], replica: str) -> int:
        return sum(self._by_replica[name, replica] for name in workloads)

    def boundary_of(self, finding: Finding, *, spreads: bool) -> str:
        found = (
            boundary.describe(*sweep, finding.code, finding.cause, spreads=spreads) for sweep in self._sweeps.values()
        )
        return "; ".join(dict.fromkeys(filter(None, found)))
