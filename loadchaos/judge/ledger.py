"""Symptoms, grouped into findings: one cause, one finding."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from msgspec.structs import replace

from loadchaos.checks.reply.envelope import GATEWAY_TIMEOUT
from loadchaos.data.codes import Code
from loadchaos.data.exchange import Call, Choice, Exchange, clip
from loadchaos.data.finding import (
    OTHER_CAUSES,
    QUOTES,
    WORKLOAD,
    Example,
    Finding,
    OtherCause,
    Reference,
    SentOp,
    Severity,
    Symptom,
)
from loadchaos.data.profile import Rule
from loadchaos.data.wording import digest, ends, quotations, without_frames
from loadchaos.judge import free_text, overflow
from loadchaos.judge.rates import Denominators, Kind, Triggers, kind_of
from loadchaos.judge.rules import rules_left, ruling
from loadchaos.judge.traffic import KEPT_REQUESTS, Traffic

Key = tuple[str, str]
"""A finding's code and cause."""

FAILURE_CODES = ("server-error", "stream-cut", "stalled", "server-log")
"""A dying server causes these, so they are held back until it is known to have lived."""
_FEW_CAUSES = ("slo", "altered", "corruption")
"""The causes of these codes come from the profile or from a fixed list, so each keeps its own finding."""
_EXAMPLES, _EXAMPLE_CHARS, _MOST_TRAITS, _MOST_HELD = 3, 12_000, 200, 20_000
_UNLISTED_LOG_CHARS = 1000
_TRIGGER_WORDINGS = 50
"""The trigger of a finding with free text is proven on so many of its wordings, and then held against all of them."""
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
    neighbours: Sequence[Kind] = ()
    """The requests just before it that could have failed in the same way."""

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
    """It has no id while it is among its code's other causes."""
    severity: Severity
    """Before the profile's rules."""
    needs_control: bool = False
    """The model may explain it."""
    happens_alone: bool = False
    controlled_at: int = 0
    """The finding's count when its controls last ran."""
    checks: set[str] = field(default_factory=set)
    triggers: Triggers = field(default_factory=Triggers)
    first_failure: tuple[Kind, Sequence[Kind]] | None = None
    """With its neighbours. It says nothing of a trigger alone, but does among other wordings of the same fault."""
    replicas: Counter[str] = field(default_factory=Counter)
    in_load: int = 0
    """How many of its occurrences were requests of the load."""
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
        self._listed: Counter[Code] = Counter()
        self._overflows: dict[Code, overflow.Overflow] = {}
        self._families: dict[Code, list[free_text.Family]] = {}
        """A code's entry is dropped whenever its counts change."""
        self._changed: set[Key] = set()
        self._held_keys: set[Key] = set()
        self._described: dict[str, Key] = {}
        """For the cause of a log entry, the failure that it came with."""

    @property
    def findings(self) -> list[Finding]:
        """The wordings of one fault with free text are one finding, under the id of one of them."""
        findings: list[Finding] = []
        joined: dict[Code, dict[str, Finding]] = defaultdict(dict)
        for cause, cases in self._free_text():
            findings.append(self._join(cause, cases))
            joined[findings[-1].code] |= {case.finding.cause: findings[-1] for case in cases}
        listed = (case.finding for case in self.cases.values() if case.finding.id)
        findings += [finding for finding in listed if finding.cause not in joined[finding.code]]
        for code, others in self._overflows.items():
            shared = others.sum_up(elsewhere=joined[code])
            if shared:
                findings.append(shared)
            else:
                # All the rare causes are free text, so those that were forgotten were too.
                joined[code][next(iter(others.members))].count += others.forgotten.total()
        return sorted(findings, key=lambda finding: int(finding.id[1:]))

    def clear(self) -> None:
        """Put the findings so far aside."""
        self.cases, self._listed, self._overflows, self._families = {}, Counter(), {}, {}

    def add(self, occurrence: Occurrence) -> None:
        symptom, key = occurrence.symptom, _key(occurrence.symptom)
        known = key in self.cases and (self.cases[key].severity == "error" or symptom.confidence != "certain")
        if occurrence.traffic is None and not known and key not in self._held_keys and self._may_be_listed(symptom):
            culprit = occurrence.request.row.key if occurrence.request else ""
            occurrence.traffic = self.evidence(occurrence.at, culprit, with_kin=False)
        may_be_a_casualty = symptom.confidence != "hint" or symptom.code == "server-error"
        if symptom.code in FAILURE_CODES and may_be_a_casualty and len(self.held) < _MOST_HELD:
            self.held.append(occurrence)
            self._held_keys.add(key)
        else:
            self._file(occurrence)

    def add_count(self, symptom: Symptom, kinds: Counter[Kind]) -> None:
        """Count further requests of the load for a symptom that has been filed. Only their kinds were kept."""
        case = self.cases[_key(symptom)]
        case.finding.count += kinds.total()
        case.in_load += kinds.total()
        for kind, count in kinds.items():
            case.replicas[kind.replica] += count
            for trait in set(kind.traits):
                case.finding.traits[trait] = case.finding.traits.get(trait, 0) + count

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
        self._held_keys = {_key(each.symptom) for each in self.held}
        entries = [each for each in due if each.symptom.code == "server-log"]
        for entry in entries:
            # The log's account of a failed request is evidence for that failure, and not a second finding.
            if failure := next((each for each in failures if abs(each.at - entry.at) < _SAME_EVENT_S), None):
                failure.log = failure.log or entry.log
                self._described[entry.symptom.cause] = _key(failure.symptom)
        for occurrence in due:
            if occurrence.symptom.code != "server-log":
                self._file(occurrence)
        for entry in entries:
            # The same entry also comes for a request whose client had left before it failed.
            described = self._described.get(entry.symptom.cause)
            if described is None or described not in self.cases:
                self._file(entry)
            elif entry.symptom.confidence == "certain":
                logged, cause = self.cases[described].finding.logged, entry.symptom.cause
                if cause in logged or len(logged) < _MOST_TRAITS:
                    logged[cause] = logged.get(cause, 0) + 1

    def add_outage(self, outage: Occurrence) -> Finding:
        """File an outage, with every failure since its start as a casualty."""
        self.release(before=outage.at - _SAME_EVENT_S / 4)
        casualties = self.drop_held()
        if outage.traffic is None:
            outage.traffic = self.evidence(outage.at)
        finding = self._file(outage).finding
        failed = {
            each.request.row.key: (each.request, each.symptom.check)
            for each in casualties
            if each.request and each.is_in_load
        }
        for request, check in failed.values():
            self.denominators.discount(request, check)
        finding.casualties += len(failed)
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
            finding = case.finding
            if case.in_load:
                self._enter_rates(case)
            if finding.id:
                finding.boundary = self.denominators.boundary_of(finding, spreads=spreads)
            severity = _gateway_timeout_severity(case) if finding.cause == GATEWAY_TIMEOUT else case.severity
            finding.severity, finding.muted = ruling(finding, severity, self._rules)
        for code, others in self._overflows.items():
            self._rule_together([self.cases[code, cause] for cause in others.members])
        for _, cases in self._free_text():
            self._rule_together(cases)
        return self.findings

    def take_changed(self) -> list[Finding]:
        """The findings that have a new occurrence or control since the last call."""
        changed, self._changed = self._changed, set()
        codes = {code for code, _ in changed}
        return [
            finding
            for finding in self.findings
            if (finding.code, finding.cause) in changed or (finding.others and finding.code in codes)
        ]

    def _rule_together(self, cases: list[Case]) -> None:
        rules = rules_left([case.finding for case in cases], self._rules)
        for case in cases:
            if case.finding.cause != GATEWAY_TIMEOUT:
                case.finding.severity, case.finding.muted = ruling(case.finding, case.severity, rules)

    def _free_text(self) -> Iterator[tuple[str, list[Case]]]:
        """Each family's cause and cases. One that has no listed case has no evidence, and stays among the others."""
        for code in free_text.CODES:
            if code not in self._families:
                counts = {cause: case.finding.count for (own, cause), case in self.cases.items() if own == code}
                self._families[code] = free_text.families(counts)
            for family in self._families[code]:
                cases = [self.cases[code, wording] for wording in family.wordings]
                if any(case.finding.id for case in cases):
                    yield family.cause, cases

    def _join(self, cause: str, cases: list[Case]) -> Finding:
        """It is described by the first of its listed errors, or else of its warnings."""
        parts = [case.finding for case in cases]
        parts.sort(key=lambda part: (not part.id, part.severity != "error"))
        whole = Case(free_text.summed(parts), cases[0].severity)
        finding = whole.finding
        finding.cause = cause
        finding.examples = [example for part in parts for example in part.examples][:_EXAMPLES]
        finding.others = [OtherCause(part.cause, part.severity, part.count) for part in parts]
        finding.others.sort(key=lambda other: -other.count)
        if any(part.severity == "error" for part in parts):
            finding.severity, finding.muted = "error", ""
        for case in cases:
            whole.checks |= case.checks
            whole.replicas.update(case.replicas)
        for case in cases[:_TRIGGER_WORDINGS]:
            if case.first_failure:
                whole.triggers.add(*case.first_failure)
        if finding.in_load:
            self._enter_rates(whole)
        return finding

    def _enter_rates(self, case: Case) -> None:
        finding, could_fail = case.finding, self.denominators
        triggers = [
            trigger
            for trigger in case.triggers.proven()
            if sum(finding.traits.get(trait, 0) for trait in trigger) >= finding.in_load
        ]
        if finding.cause.startswith("expect."):
            # Each workload has its own `expect`, and its own finding for it.
            triggers = [[WORKLOAD + name for name in case.triggers.workloads]]
        finding.trigger = min(triggers, key=lambda trigger: could_fail.of(case.checks, trigger), default=[])
        finding.checked = max(finding.in_load, could_fail.of(case.checks))
        finding.out_of = max(finding.in_load, could_fail.of(case.checks, finding.trigger))
        finding.by_replica = {}
        for replica in sorted(could_fail.replicas) if finding.id else ():
            out_of = could_fail.of(case.checks, finding.trigger, replica)
            if out_of > 0:
                finding.by_replica[replica] = case.replicas[replica], max(case.replicas[replica], out_of)

    def _file(self, occurrence: Occurrence) -> Case:
        symptom, request, key = occurrence.symptom, occurrence.request, _key(occurrence.symptom)
        severity: Severity = "error" if symptom.confidence == "certain" else "warning"
        if (case := self.cases.get(key)) is None:
            finding = Finding("", symptom.code, symptom.cause, severity, "", "", "", 0, 0, count=0, cause_is_whole=True)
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
        if request:
            self._count(case, occurrence, request)
        if not finding.id:
            self._list_if_due(case, occurrence)
        if finding.id:
            _add_example(finding, occurrence)
        self._changed.add(key)
        self._families.pop(symptom.code, None)
        return case

    def _count(self, case: Case, occurrence: Occurrence, request: SentOp) -> None:
        finding, row = case.finding, request.row
        finding.ingredients = [tag for tag in finding.ingredients if tag in request.op.tags]
        case.waits.append((row.end or occurrence.at) - row.sent)
        if row.probe:
            finding.probes += 1
            return
        kind = kind_of(request)
        case.in_load += 1
        case.failed += row.outcome in ("failed", "open")
        case.keys.append(row.key)
        case.checks.add(occurrence.symptom.check)
        case.triggers.add(kind, occurrence.neighbours)
        case.first_failure = case.first_failure or (kind, occurrence.neighbours)
        case.replicas[row.replica if row.replica in self.denominators.replicas else ""] += 1
        finding.check = finding.check or occurrence.symptom.check
        for trait in sorted({*kind.traits, *_quotation(occurrence, request)}):
            if trait in finding.traits or len(finding.traits) < _MOST_TRAITS or not trait.startswith(QUOTES):
                finding.traits[trait] = finding.traits.get(trait, 0) + 1

    def _may_be_listed(self, symptom: Symptom) -> bool:
        """Whether a new cause would get a finding at once, and so needs its whole traffic."""
        waiting = sum(code == symptom.code for code, _ in islice(self._held_keys, 2 * overflow.AT_ONCE))
        return symptom.code in _FEW_CAUSES or self._listed[symptom.code] + waiting < overflow.AT_ONCE

    def _list_if_due(self, case: Case, occurrence: Occurrence) -> None:
        """Give the case a finding of its own, or else keep it among its code's other causes."""
        finding, code = case.finding, case.finding.code
        if code not in _FEW_CAUSES and finding.count < overflow.count_to_be_listed(self._listed[code]):
            self._keep_unlisted(finding)
            return
        finding.id = self._next_id()
        self._listed[code] += 1
        if others := self._overflows.get(code):
            others.members.pop(finding.cause, None)
            self._changed.add((code, OTHER_CAUSES))
            if not others.members:
                finding.id = self._overflows.pop(code).finding.id
        if occurrence.traffic is None and not finding.traffic:
            # The findings of a crowded code keep only the requests that were open, so that the record stays small.
            culprit = occurrence.request.row.key if occurrence.request else ""
            finding.traffic = self._traffic.leading_to(occurrence.at, since=occurrence.at, culprit=culprit)
            finding.at = occurrence.at

    def _keep_unlisted(self, finding: Finding) -> None:
        finding.traffic, finding.log = [], clip(finding.log, _UNLISTED_LOG_CHARS)
        if finding.code not in self._overflows:
            shared = Finding(
                self._next_id(), finding.code, OTHER_CAUSES, finding.severity, "", finding.promised, "", finding.at,
                self.round, check=finding.check, cause_is_whole=True,
            )  # fmt: skip
            self._overflows[finding.code] = overflow.Overflow(shared)
        others = self._overflows[finding.code]
        others.members[finding.cause] = others.members.pop(finding.cause, finding)
        self._changed.add((finding.code, OTHER_CAUSES))
        if len(others.members) > overflow.MOST_KEPT:
            oldest = others.members.pop(next(iter(others.members)))
            case = self.cases.pop((oldest.code, oldest.cause))
            others.forgotten[ruling(oldest, case.severity, self._rules)[0]] += oldest.count

    def _next_id(self) -> str:
        return f"F{self._listed.total() + len(self._overflows) + 1}"

    def _describe(self, finding: Finding, occurrence: Occurrence) -> None:
        symptom = occurrence.symptom
        finding.title, finding.promised, finding.seen = symptom.title, symptom.promised, symptom.seen
        finding.at, finding.log, finding.control = occurrence.at, occurrence.log, ""
        # A failure is held back for a moment, in which the next round may begin.
        finding.round = occurrence.request.row.round if occurrence.request else self.round
        finding.traffic, finding.examples = occurrence.traffic or finding.traffic, []


def _key(symptom: Symptom) -> Key:
    return symptom.code, symptom.cause


def _quotation(occurrence: Occurrence, request: SentOp) -> list[str]:
    """A trait for what an error's message quotes. It is left out of the cause, since it may be the model's output."""
    error = occurrence.exchange.reply.error if occurrence.exchange else None
    if occurrence.symptom.code != "server-error" or error is None:
        return []
    quoted = quotations(without_frames(error.message), request.op.body)
    return [QUOTES + digest(quoted)] if quoted else []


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

    def short(text: str) -> str:
        return ends(text, _EXAMPLE_CHARS // 2, _EXAMPLE_CHARS // 2 - 1)

    def trim(choice: Choice) -> Choice:
        calls = [Call(call.id, call.name, short(call.arguments)) for call in choice.calls[:16]]
        return replace(choice, content=short(choice.content), reasoning=short(choice.reasoning), calls=calls)

    choices = {index: trim(choice) for index, choice in list(exchange.reply.choices.items())[:8]}
    return replace(exchange, reply=replace(exchange.reply, id=clip(exchange.reply.id, 200), choices=choices))
