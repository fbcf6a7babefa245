"""Symptoms, grouped into findings: one cause, one finding."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from loadchaos.check.server import boundary
from loadchaos.check.server.rules import ruling
from loadchaos.check.server.traffic import Traffic
from loadchaos.data.exchange import Exchange
from loadchaos.data.finding import Example, Finding, SentOp, Severity, Symptom
from loadchaos.data.profile import Rule

FAILURE_CODES = ("server-error", "stream-cut", "stalled", "server-log")
"""What a dying server causes. These are held back until it is known to have lived."""
OTHER_CAUSES = "other causes"
"""The cause of what is left once a code has too many findings."""
_EXAMPLES, _CAUSES_PER_CODE, _SWEEP_STEPS, _HELD, _REPLICAS = 3, 8, 5000, 20_000, 64
_SAME_EVENT_S, _KEYS = 2.0, 1500
_EVIDENCE_S = 90.0
"""How far back a finding's traffic goes, and so about the longest that a replay takes."""


@dataclass(slots=True)
class Hit:
    """One symptom, with its evidence."""

    symptom: Symptom
    at: float
    visit: SentOp | None = None
    exchange: Exchange | None = None
    traffic: list[SentOp] | None = None
    log: str = ""


@dataclass
class Case:
    """A finding, with what is needed to go on judging it."""

    finding: Finding
    severity: Severity
    """Before the profile's rules."""
    awaits_control: bool = False
    controlled_at: int = 0
    """The count when its control last ran."""
    workloads: set[str] = field(default_factory=set)
    replicas: Counter[str] = field(default_factory=Counter)
    loaded: int = 0
    """How many of its symptoms were in the load, as against probes."""
    waits: list[float] = field(default_factory=list)
    keys: deque[str] = field(default_factory=lambda: deque(maxlen=_KEYS))
    """Of the latest requests that showed it."""
    happens_alone: bool = False


class Ledger:
    def __init__(self, traffic: Traffic, rules: Sequence[Rule]) -> None:
        self.cases: dict[tuple[str, str], Case] = {}
        self.held: list[Hit] = []
        self.changed: set[tuple[str, str]] = set()
        self.round, self.healthy_since = 0, 0.0
        self._traffic, self._rules = traffic, rules
        self._held_keys: set[tuple[str, str]] = set()
        self._accounts: dict[str, tuple[str, str]] = {}
        """For a log entry's cause, the case of the failure that it came with."""
        self._answered: Counter[str] = Counter()
        self._by_replica: Counter[tuple[str, str]] = Counter()
        self._replicas: set[str] = set()
        self._sweeps: dict[str, tuple[str, list[boundary.Step]]] = {}

    @property
    def findings(self) -> list[Finding]:
        return [case.finding for case in self.cases.values()]

    def count(self, visit: SentOp, symptom: Symptom | None) -> None:
        """Count an ended request of the load towards rates and boundaries."""
        row, op = visit.row, visit.op
        if row.outcome not in ("completed", "failed") and not symptom:
            return
        self._answered[row.workload] += 1
        if row.replica and (row.replica in self._replicas or len(self._replicas) < _REPLICAS):
            self._replicas.add(row.replica)
            self._by_replica[row.workload, row.replica] += 1
        if op.sweep and len(steps := self._sweeps.setdefault(row.workload, (op.sweep, []))[1]) < _SWEEP_STEPS:
            steps.append(boundary.Step(op.level, f"{symptom.code} {symptom.cause}" if symptom else ""))

    def add(self, hit: Hit) -> None:
        key = self._key(hit.symptom)
        known = key in self.cases and (self.cases[key].severity == "error" or hit.symptom.confidence != "certain")
        if hit.traffic is None and not known and key not in self._held_keys:
            hit.traffic = self.evidence(hit.at, hit.visit.row.key if hit.visit else "")
        if hit.symptom.code in FAILURE_CODES and hit.symptom.confidence != "hint" and len(self.held) < _HELD:
            self.held.append(hit)
            self._held_keys.add(key)
        else:
            self._file(hit)

    def evidence(self, at: float, culprit: str = "") -> list[SentOp]:
        return self._traffic.leading_to(at, since=max(self.healthy_since, at - _EVIDENCE_S), culprit=culprit)

    def release(self, before: float) -> None:
        """File the failures seen before a moment that the server is known to have outlived."""
        due, self.held = [h for h in self.held if h.at < before], [h for h in self.held if h.at >= before]
        failures = [
            hit
            for hit in due + self.held
            if hit.symptom.code != "server-log" and hit.symptom.confidence == "certain" and hit.symptom.cause != "504"
        ]
        unexplained = []
        for hit in due:
            if hit.symptom.code == "server-log":
                # The log's account of a failed request is evidence for that failure, not a second one.
                if failure := next((f for f in failures if abs(f.at - hit.at) < _SAME_EVENT_S), None):
                    failure.log = failure.log or hit.log
                    self._accounts[hit.symptom.cause] = self._key(failure.symptom)
                else:
                    unexplained.append(hit)
        for hit in due:
            if hit.symptom.code != "server-log":
                self._file(hit)
        for hit in unexplained:
            # The same entry again, for a request whose client had left before it failed.
            if self._accounts.get(hit.symptom.cause) not in self.cases:
                self._file(hit)
        self._held_keys = {self._key(hit.symptom) for hit in self.held}

    def absorb(self, hit: Hit) -> None:
        """File an outage, with every failure since its start as a casualty."""
        self.release(before=hit.at - _SAME_EVENT_S / 4)
        casualties = self.forget_held()
        if hit.traffic is None:
            hit.traffic = self.evidence(hit.at)
        finding = self._file(hit).finding
        finding.casualties += sum(1 for each in casualties if each.visit and not each.visit.row.probe)
        examples = [Example(each.symptom, each.exchange) for each in casualties if each.exchange]
        finding.examples = (finding.examples + examples)[:_EXAMPLES]

    def forget_held(self) -> list[Hit]:
        held, self.held, self._held_keys = self.held, [], set()
        return held

    def rule(self, case: Case, severity: Severity, control: str) -> None:
        case.severity, case.finding.control, case.controlled_at = severity, control, case.finding.count
        case.awaits_control = False
        self.changed.add((case.finding.code, case.finding.cause))

    def refresh(self, *, everything: bool = False) -> list[Finding]:
        """Bring rates, boundaries and severities up to date; return the findings that changed."""
        cases = [case for key, case in self.cases.items() if everything or key in self.changed]
        self.changed.clear()
        spreads = any(code == "poisoned" for code, _ in self.cases)
        for case in cases:
            finding = case.finding
            if case.loaded:
                finding.out_of = sum(self._answered[name] for name in case.workloads) + finding.count - case.loaded
                finding.by_replica = {
                    replica: (case.replicas[replica], asked)
                    for replica in sorted(self._replicas)
                    if (asked := sum(self._by_replica[name, replica] for name in case.workloads))
                }
            key = f"{finding.code} {finding.cause}"
            found = (boundary.describe(*sweep, key, finding.code, spreads=spreads) for sweep in self._sweeps.values())
            finding.boundary = "; ".join(dict.fromkeys(filter(None, found)))
            severity = "warning" if _names_gateway_timeout(case) else case.severity
            finding.severity, finding.muted = ruling(finding, severity, self._rules)
        return [case.finding for case in cases]

    def _key(self, symptom: Symptom) -> tuple[str, str]:
        key = symptom.code, symptom.cause
        crowded = key not in self.cases and sum(code == symptom.code for code, _ in self.cases) >= _CAUSES_PER_CODE
        return (symptom.code, OTHER_CAUSES) if crowded and symptom.code != "slo" else key

    def _file(self, hit: Hit) -> Case:
        symptom, key = hit.symptom, self._key(hit.symptom)
        severity: Severity = "error" if symptom.confidence == "certain" else "warning"
        case = self.cases.get(key)
        if case is None or (severity, case.severity) == ("error", "warning"):
            # Proof replaces a suspicion of the same fault, and keeps its id.
            finding = Finding(
                case.finding.id if case else f"F{len(self.cases) + 1}", symptom.code, key[1], severity, symptom.title,
                symptom.promised, symptom.seen, hit.at, self.round, count=0, traffic=hit.traffic or [],
                ingredients=list(hit.visit.op.tags) if hit.visit else [],
            )  # fmt: skip
            case = self.cases[key] = Case(finding, severity)
        finding = case.finding
        finding.count, finding.last_at, finding.log = finding.count + 1, hit.at, finding.log or hit.log
        if hit.exchange and len(finding.examples) < _EXAMPLES:
            finding.examples.append(Example(symptom, hit.exchange))
        if visit := hit.visit:
            finding.ingredients = [tag for tag in finding.ingredients if tag in visit.op.tags]
            case.waits = [*case.waits[-50:], (visit.row.end or hit.at) - visit.row.sent]
            if not visit.row.probe:
                case.loaded += 1
                case.keys.append(visit.row.key)
                case.workloads.add(visit.row.workload)
                case.replicas[visit.row.replica if visit.row.replica in self._replicas else ""] += 1
        # Run again only when the evidence has doubled, so that a model's habit costs a night little.
        if symptom.confidence == "control" and case.severity == "warning" and not case.happens_alone:
            case.awaits_control |= finding.count >= 2 * case.controlled_at
        self.changed.add(key)
        return case


def _names_gateway_timeout(case: Case) -> bool:
    """504s that all come after the same wait are a setting of the gateway; the title is made to say so."""
    waits = case.waits
    if case.finding.cause != "504" or len(waits) < 2:
        return False
    fixed = min(waits) >= 0.5 and max(waits) <= 1.15 * min(waits)
    timeout = f"The gateway times out requests after {min(waits):.1f} s (504)"
    case.finding.title = timeout if fixed else "Valid requests failed with 504"
    return fixed
