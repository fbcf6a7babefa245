"""Symptoms, grouped into findings: one cause, one finding."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from loadchaos.check.reply.envelope import GATEWAY_TIMEOUT
from loadchaos.check.server.rates import Denominators
from loadchaos.check.server.rules import ruling
from loadchaos.check.server.traffic import KEPT_REQUESTS, Traffic
from loadchaos.data.exchange import Call, Choice, Exchange, clip
from loadchaos.data.finding import Example, Finding, Reference, SentOp, Severity, Symptom
from loadchaos.data.profile import Rule

Key = tuple[str, str]
"""A finding's code and cause."""

FAILURE_CODES = ("server-error", "stream-cut", "stalled", "server-log")
"""A dying server causes these, so they are held back until it is known to have lived."""
OTHER_CAUSES = "other causes"
"""The cause under which the rest is filed, once a code has `_CAUSES_PER_CODE` findings."""
_FEW_CAUSES = ("slo", "altered", "corruption")
"""The causes of these codes come from the profile or from a fixed list, so each keeps its own finding."""
_EXAMPLES, _EXAMPLE_CHARS, _CAUSES_PER_CODE, _MOST_HELD = 3, 12_000, 8, 20_000
_SAME_EVENT_S = 2.0
"""A log entry this close to a failed request is taken to describe it. Servers flush their logs late."""
_EVIDENCE_S = 90.0
"""How far back a finding's traffic goes, and so about the longest that a replay takes."""
_SHORTEST_TIMEOUT_S, _TIMEOUT_SPREAD = 0.5, 1.15
"""504s come from a gateway's timer if all took at least this long, and the slowest at most this much longer."""


@dataclass(slots=True)
class Occurrence:
    """One symptom, with its evidence."""

    symptom: Symptom
    at: float
    request: SentOp | None = None
    exchange: Exchange | None = None
    traffic: list[SentOp] | None = None
    """None stands for the requests that led up to `at`."""
    log: str = ""
    reference: Reference | None = None

    @classmethod
    def of(
        cls, symptom: Symptom, exchange: Exchange, traffic: list[SentOp] | None = None, log: str = ""
    ) -> "Occurrence":
        return cls(symptom, exchange.row.end or 0, SentOp(exchange.op, exchange.row), exchange, traffic, log)

    @property
    def is_in_load(self) -> bool:
        return self.request is not None and not self.request.row.probe


@dataclass
class Case:
    """A finding, with what is needed to go on judging it."""

    finding: Finding
    severity: Severity
    """Before the profile's rules."""
    needs_control: bool = False
    """The model may explain it."""
    happens_alone: bool = False
    controlled_at: int = 0
    """The finding's count when its controls last ran."""
    workloads: set[str] = field(default_factory=set)
    replicas: Counter[str] = field(default_factory=Counter)
    in_load: int = 0
    """How many of its occurrences were in the load, as against probes."""
    failed: int = 0
    """How many of those requests were not answered."""
    waits: deque[float] = field(default_factory=lambda: deque(maxlen=50))
    keys: deque[str] = field(default_factory=lambda: deque(maxlen=KEPT_REQUESTS))
    """Those of the latest requests that showed it."""


class Ledger:
    def __init__(self, traffic: Traffic, rules: Sequence[Rule]) -> None:
        self.cases: dict[Key, Case] = {}
        self.held: list[Occurrence] = []
        self.denominators = Denominators()
        self.round = 0
        self.healthy_since = 0.0
        """No traffic from before this moment is needed to explain a finding."""
        self._traffic, self._rules = traffic, rules
        self._changed: set[Key] = set()
        self._held_keys: set[Key] = set()
        self._described: dict[str, Key] = {}
        """For the cause of a log entry, the failure that it came with."""

    @property
    def findings(self) -> list[Finding]:
        return [case.finding for case in self.cases.values()]

    def add(self, occurrence: Occurrence) -> None:
        symptom, key = occurrence.symptom, self._key(occurrence.symptom)
        known = key in self.cases and (self.cases[key].severity == "error" or symptom.confidence != "certain")
        if occurrence.traffic is None and not known and key not in self._held_keys:
            culprit = occurrence.request.row.key if occurrence.request else ""
            occurrence.traffic = self.evidence(occurrence.at, culprit, with_kin=False)
        may_be_a_casualty = symptom.confidence != "hint" or symptom.code == "server-error"
        if symptom.code in FAILURE_CODES and may_be_a_casualty and len(self.held) < _MOST_HELD:
            self.held.append(occurrence)
            self._held_keys.add(key)
        else:
            self._file(occurrence)

    def evidence(self, at: float, culprit: str = "", *, with_kin: bool = True) -> list[SentOp]:
        """The kin of a probe are the earlier probes that shared its cache."""
        since = max(self.healthy_since, at - _EVIDENCE_S)
        return self._traffic.leading_to(at, since=since, culprit=culprit, with_kin=with_kin)

    def release(self, before: float) -> None:
        """File the failures from before a moment that the server is known to have outlived."""
        if not (due := [each for each in self.held if each.at < before]):
            return
        failures = [
            each
            for each in self.held
            if each.symptom.code != "server-log"
            and each.symptom.confidence == "certain"
            and each.symptom.cause != GATEWAY_TIMEOUT
        ]
        self.held = [each for each in self.held if each.at >= before]
        self._held_keys = {self._key(each.symptom) for each in self.held}
        unexplained = []
        for entry in (each for each in due if each.symptom.code == "server-log"):
            # The log's account of a failed request is evidence for that failure, and not a second finding.
            if failure := next((each for each in failures if abs(each.at - entry.at) < _SAME_EVENT_S), None):
                failure.log = failure.log or entry.log
                self._described[entry.symptom.cause] = self._key(failure.symptom)
            else:
                unexplained.append(entry)
        for occurrence in due:
            if occurrence.symptom.code != "server-log":
                self._file(occurrence)
        for entry in unexplained:
            # The same entry also comes for a request whose client had left before it failed.
            if self._described.get(entry.symptom.cause) not in self.cases:
                self._file(entry)

    def add_outage(self, outage: Occurrence) -> Finding:
        """File an outage, with every failure since its start as a casualty."""
        self.release(before=outage.at - _SAME_EVENT_S / 4)
        casualties = self.drop_held()
        if outage.traffic is None:
            outage.traffic = self.evidence(outage.at)
        finding = self._file(outage).finding
        requests = {each.request.row.key: each.request for each in casualties if each.request and each.is_in_load}
        for request in requests.values():
            self.denominators.discount(request)
        finding.casualties += len(requests)
        for casualty in casualties:
            _add_example(finding, casualty)
        return finding

    def drop_held(self) -> list[Occurrence]:
        held, self.held, self._held_keys = self.held, [], set()
        return held

    def rule(self, case: Case, severity: Severity, control: str) -> None:
        """Enter the outcome of a case's controls."""
        case.severity, case.finding.control, case.controlled_at = severity, control, case.finding.count
        self._changed.add((case.finding.code, case.finding.cause))

    def refresh(self) -> list[Finding]:
        """Bring every rate, boundary and severity up to date, and return the findings."""
        spreads = any(code == "poisoned" for code, _ in self.cases)
        for case in self.cases.values():
            finding, asked = case.finding, self.denominators
            if case.in_load:
                finding.out_of = max(case.in_load, asked.of(case.workloads)) + finding.count - case.in_load
                finding.by_replica = {
                    replica: (case.replicas[replica], count)
                    for replica in sorted(asked.replicas)
                    if (count := asked.on_replica(case.workloads, replica))
                }
            finding.boundary = asked.boundary_of(finding, spreads=spreads)
            severity = _gateway_timeout_severity(case) if finding.cause == GATEWAY_TIMEOUT else case.severity
            finding.severity, finding.muted = ruling(finding, severity, self._rules)
        return self.findings

    def take_changed(self) -> list[Finding]:
        """The findings that have a new occurrence or control since the last call."""
        changed, self._changed = self._changed, set()
        return [case.finding for key, case in self.cases.items() if key in changed]

    def _key(self, symptom: Symptom) -> Key:
        key = symptom.code, symptom.cause
        crowded = key not in self.cases and sum(code == symptom.code for code, _ in self.cases) >= _CAUSES_PER_CODE
        return (symptom.code, OTHER_CAUSES) if crowded and symptom.code not in _FEW_CAUSES else key

    def _file(self, occurrence: Occurrence) -> Case:
        symptom, request, key = occurrence.symptom, occurrence.request, self._key(occurrence.symptom)
        severity: Severity = "error" if symptom.confidence == "certain" else "warning"
        if (case := self.cases.get(key)) is None:
            finding = Finding(f"F{len(self.cases) + 1}", symptom.code, key[1], severity, "", "", "", 0, 0, count=0)
            finding.ingredients = list(request.op.tags) if request else []
            case = self.cases[key] = Case(finding, severity, needs_control=symptom.confidence == "control")
            self._describe(finding, occurrence)
        elif (severity, case.severity) == ("error", "warning"):
            # Proof of a suspected fault becomes the finding's description, and the earlier occurrences still count.
            case.severity = case.finding.severity = "error"
            self._describe(case.finding, occurrence)
        elif symptom.confidence == "control":
            case.needs_control = True
        finding = case.finding
        finding.count += 1
        finding.last_at, finding.log = max(finding.last_at, occurrence.at), finding.log or occurrence.log
        _add_example(finding, occurrence)
        if request:
            row = request.row
            finding.ingredients = [tag for tag in finding.ingredients if tag in request.op.tags]
            case.waits.append((row.end or occurrence.at) - row.sent)
            if not row.probe:
                case.in_load += 1
                case.failed += row.outcome in ("failed", "open")
                case.keys.append(row.key)
                case.workloads.add(row.workload)
                case.replicas[row.replica if row.replica in self.denominators.replicas else ""] += 1
        self._changed.add(key)
        return case

    def _describe(self, finding: Finding, occurrence: Occurrence) -> None:
        symptom = occurrence.symptom
        finding.title, finding.promised, finding.seen = symptom.title, symptom.promised, symptom.seen
        finding.at, finding.round, finding.log, finding.control = occurrence.at, self.round, occurrence.log, ""
        finding.traffic, finding.examples = occurrence.traffic or finding.traffic, []


def _gateway_timeout_severity(case: Case) -> Severity:
    """504s that all come after the same wait are a setting of the gateway, and the title is made to say so."""
    if len(case.waits) < 2:
        return case.severity
    shortest_s = min(case.waits)
    is_setting = shortest_s >= _SHORTEST_TIMEOUT_S and max(case.waits) <= _TIMEOUT_SPREAD * shortest_s
    timeout = f"The gateway times out requests after {shortest_s:.1f} s (504)"
    case.finding.title = timeout if is_setting else "Valid requests failed with 504"
    return "warning" if is_setting else case.severity


def _add_example(finding: Finding, occurrence: Occurrence) -> None:
    if occurrence.exchange and len(finding.examples) < _EXAMPLES:
        finding.examples.append(Example(occurrence.symptom, _trimmed(occurrence.exchange), occurrence.reference))


def _trimmed(exchange: Exchange) -> Exchange:
    """A copy that is small enough to show."""

    def ends(text: str) -> str:
        half = _EXAMPLE_CHARS // 2
        return text if len(text) <= _EXAMPLE_CHARS else f"{text[:half]}…{text[1 - half :]}"

    def trim(choice: Choice) -> Choice:
        calls = [Call(call.id, call.name, ends(call.arguments)) for call in choice.calls[:16]]
        return replace(choice, content=ends(choice.content), reasoning=ends(choice.reasoning), calls=calls)

    choices = {index: trim(choice) for index, choice in list(exchange.reply.choices.items())[:8]}
    return replace(exchange, reply=replace(exchange.reply, id=clip(exchange.reply.id, 200), choices=choices))
