"""The ledger groups symptoms into findings: one cause, one finding.

It keeps an entry for each code and cause, and works out its rate and its trigger. An entry is usually a finding of its
own. Two kinds share one: the wordings of a message with free text (`free_text.py`), and the rare causes of a code that
has too many to list (`overflow.py`). Whether a symptom gets here at all is for `blame.py` to say.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from msgspec.structs import replace

from loadchaos.data.codes import Code
from loadchaos.data.exchange import Call, Choice, Exchange, clip
from loadchaos.data.finding import (
    OTHER_CAUSES,
    QUOTES,
    WORKLOAD,
    Example,
    Finding,
    Key,
    OtherCause,
    SentOp,
    Severity,
    Symptom,
)
from loadchaos.data.wording import digest, ends, quotations, without_frames
from loadchaos.judge import free_text, overflow
from loadchaos.judge.check import Occurrence
from loadchaos.judge.rates import Denominators, Kind, Triggers, kind_of
from loadchaos.judge.traffic import KEPT_REQUESTS
from loadchaos.judge.view import View

_FEW_CAUSES = ("slo", "altered", "corruption")
"""The causes of these codes come from the profile or from a fixed list, so each keeps its own finding."""
_EXAMPLES, _EXAMPLE_CHARS, _MOST_TRAITS = 3, 12_000, 200
_UNLISTED_LOG_CHARS = 1000
_TRIGGER_WORDINGS = 50
"""The trigger of a finding with free text is proven on so many of its wordings, and then held against all of them."""


@dataclass
class Entry:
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
    def __init__(self, view: View, apply_rules: Callable[[Sequence[Entry]], None]) -> None:
        """`apply_rules` gives their final severity to entries that are one finding."""
        self.entries: dict[Key, Entry] = {}
        self.denominators = Denominators()
        self._view, self._apply_rules = view, apply_rules
        self._listed: Counter[Code] = Counter()
        self._overflows: dict[Code, overflow.Overflow] = {}
        self._families: dict[Code, list[free_text.Family]] = {}
        """A code's families are dropped whenever its counts change."""
        self._changed: set[Key] = set()

    @property
    def findings(self) -> list[Finding]:
        """The wordings of one fault with free text are one finding, under the id of one of them."""
        findings: list[Finding] = []
        joined: dict[Code, dict[str, Finding]] = defaultdict(dict)
        for cause, entries in self._free_text():
            findings.append(self._join(cause, entries))
            joined[findings[-1].code] |= {entry.finding.cause: findings[-1] for entry in entries}
        listed = (entry.finding for entry in self.entries.values() if entry.finding.id)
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
        self.entries, self._listed, self._overflows, self._families = {}, Counter(), {}, {}

    def needs_evidence(self, symptom: Symptom, waiting: set[Key]) -> bool:
        """Whether it would start a finding, or prove one. `waiting` are the symptoms that will be filed before it."""
        key = symptom.code, symptom.cause
        entry = self.entries.get(key)
        if key in waiting or (entry and (entry.severity == "error" or symptom.confidence != "certain")):
            return False
        ahead = sum(code == symptom.code for code, _ in islice(waiting, 2 * overflow.AT_ONCE))
        return symptom.code in _FEW_CAUSES or self._listed[symptom.code] + ahead < overflow.AT_ONCE

    def file_outage(self, outage: Occurrence, casualties: list[Occurrence]) -> None:
        self.file(outage)
        finding = self.entries[outage.key].finding
        failed: dict[str, tuple[SentOp, str]] = {}
        for casualty in casualties:
            _add_example(finding, casualty)
            if casualty.request and casualty.is_in_load:
                failed[casualty.request.row.key] = casualty.request, casualty.symptom.check
        for request, check in failed.values():
            self.denominators.discount(request, check)
        finding.casualties += len(failed)

    def note_logged(self, key: Key, cause: str) -> None:
        """The server's log has this error for one of the finding's failures."""
        logged = self.entries[key].finding.logged
        if cause in logged or len(logged) < _MOST_TRAITS:
            logged[cause] = logged.get(cause, 0) + 1

    def settle(self, entry: Entry, severity: Severity, control: str) -> None:
        """Enter the outcome of an entry's controls."""
        entry.severity, entry.finding.control, entry.controlled_at = severity, control, entry.finding.count
        self._changed.add((entry.finding.code, entry.finding.cause))

    def refresh(self) -> list[Finding]:
        """Bring every rate, boundary and severity up to date, and return the findings."""
        spreads = any(code == "poisoned" for code, _ in self.entries)
        for entry in self.entries.values():
            finding = entry.finding
            if entry.in_load:
                self._enter_rates(entry)
            if finding.id:
                finding.boundary = self.denominators.boundary_of(finding, spreads=spreads)
            self._apply_rules([entry])
        for code, others in self._overflows.items():
            self._apply_rules([self.entries[code, cause] for cause in others.members])
        for _, entries in self._free_text():
            self._apply_rules(entries)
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

    def _free_text(self) -> Iterator[tuple[str, list[Entry]]]:
        """Each family's cause and entries. One that has no listed entry has no evidence, and stays among the others."""
        for code in free_text.CODES:
            if code not in self._families:
                counts = {cause: entry.finding.count for (own, cause), entry in self.entries.items() if own == code}
                self._families[code] = free_text.families(counts)
            for family in self._families[code]:
                entries = [self.entries[code, wording] for wording in family.wordings]
                if any(entry.finding.id for entry in entries):
                    yield family.cause, entries

    def _join(self, cause: str, entries: list[Entry]) -> Finding:
        """It is described by the first of its listed errors, or else of its warnings."""
        parts = [entry.finding for entry in entries]
        parts.sort(key=lambda part: (not part.id, part.severity != "error"))
        whole = Entry(free_text.summed(parts), entries[0].severity)
        finding = whole.finding
        finding.cause = cause
        finding.examples = [example for part in parts for example in part.examples][:_EXAMPLES]
        finding.others = [OtherCause(part.cause, part.severity, part.count) for part in parts]
        finding.others.sort(key=lambda other: -other.count)
        if any(part.severity == "error" for part in parts):
            finding.severity, finding.muted = "error", ""
        for entry in entries:
            whole.checks |= entry.checks
            whole.replicas.update(entry.replicas)
        for entry in entries[:_TRIGGER_WORDINGS]:
            if entry.first_failure:
                whole.triggers.add(*entry.first_failure)
        if finding.in_load:
            self._enter_rates(whole)
        return finding

    def _enter_rates(self, entry: Entry) -> None:
        finding, could_fail = entry.finding, self.denominators
        triggers = [
            trigger
            for trigger in entry.triggers.proven()
            if sum(finding.traits.get(trait, 0) for trait in trigger) >= finding.in_load
        ]
        if finding.cause.startswith("expect."):
            # Each workload has its own `expect`, and its own finding for it.
            triggers = [[WORKLOAD + name for name in entry.triggers.workloads]]
        finding.trigger = min(triggers, key=lambda trigger: could_fail.of(entry.checks, trigger), default=[])
        finding.checked = max(finding.in_load, could_fail.of(entry.checks))
        finding.out_of = max(finding.in_load, could_fail.of(entry.checks, finding.trigger))
        finding.by_replica = {}
        for replica in sorted(could_fail.replicas) if finding.id else ():
            out_of = could_fail.of(entry.checks, finding.trigger, replica)
            if out_of > 0:
                finding.by_replica[replica] = entry.replicas[replica], max(entry.replicas[replica], out_of)

    def file(self, occurrence: Occurrence) -> None:
        symptom, request, key = occurrence.symptom, occurrence.request, occurrence.key
        severity: Severity = "error" if symptom.confidence == "certain" else "warning"
        entry = self.entries.get(key)
        if entry is None:
            finding = Finding("", symptom.code, symptom.cause, severity, "", "", "", 0, 0, count=0)
            finding.ingredients = list(request.op.tags) if request else []
            entry = self.entries[key] = Entry(finding, severity, needs_control=symptom.confidence == "control")
            self._describe(finding, occurrence)
        elif (severity, entry.severity) == ("error", "warning"):
            # Proof of a suspected fault becomes the finding's description, and the earlier occurrences still count.
            entry.severity = entry.finding.severity = "error"
            self._describe(entry.finding, occurrence)
        elif symptom.confidence == "control":
            entry.needs_control = True
        finding = entry.finding
        finding.count += 1
        finding.last_at, finding.log = max(finding.last_at, occurrence.at), finding.log or occurrence.log
        if request:
            self._count(entry, occurrence, request)
        if occurrence.more:
            _count_more(entry, occurrence.more)
        if not finding.id:
            self._list_if_due(entry, occurrence)
        if finding.id:
            _add_example(finding, occurrence)
        self._changed.add(key)
        self._families.pop(symptom.code, None)

    def _count(self, entry: Entry, occurrence: Occurrence, request: SentOp) -> None:
        finding, row = entry.finding, request.row
        finding.ingredients = [tag for tag in finding.ingredients if tag in request.op.tags]
        entry.waits.append((row.end or occurrence.at) - row.sent)
        if row.probe:
            finding.probes += 1
            return
        kind = kind_of(request)
        entry.in_load += 1
        entry.failed += row.outcome in ("failed", "open")
        entry.keys.append(row.key)
        entry.checks.add(occurrence.symptom.check)
        entry.triggers.add(kind, occurrence.neighbours)
        entry.first_failure = entry.first_failure or (kind, occurrence.neighbours)
        entry.replicas[row.replica if row.replica in self.denominators.replicas else ""] += 1
        finding.check = finding.check or occurrence.symptom.check
        for trait in sorted({*kind.traits, *_quotation(occurrence, request)}):
            if trait in finding.traits or len(finding.traits) < _MOST_TRAITS or not trait.startswith(QUOTES):
                finding.traits[trait] = finding.traits.get(trait, 0) + 1

    def _list_if_due(self, entry: Entry, occurrence: Occurrence) -> None:
        """Give the entry a finding of its own, or else keep it among its code's other causes."""
        finding, code = entry.finding, entry.finding.code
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
            finding.traffic = self._view.traffic.leading_to(occurrence.at, since=occurrence.at, culprit=culprit)
            finding.at = occurrence.at

    def _keep_unlisted(self, finding: Finding) -> None:
        finding.traffic, finding.log = [], clip(finding.log, _UNLISTED_LOG_CHARS)
        if finding.code not in self._overflows:
            shared = Finding(
                self._next_id(), finding.code, OTHER_CAUSES, finding.severity, "", finding.promised, "", finding.at,
                self._view.round.number, check=finding.check,
            )  # fmt: skip
            self._overflows[finding.code] = overflow.Overflow(shared)
        others = self._overflows[finding.code]
        others.members[finding.cause] = others.members.pop(finding.cause, finding)
        self._changed.add((finding.code, OTHER_CAUSES))
        if len(others.members) > overflow.MOST_KEPT:
            oldest = others.members.pop(next(iter(others.members)))
            self._apply_rules([self.entries.pop((oldest.code, oldest.cause))])
            others.forgotten[oldest.severity] += oldest.count

    def _next_id(self) -> str:
        return f"F{self._listed.total() + len(self._overflows) + 1}"

    def _describe(self, finding: Finding, occurrence: Occurrence) -> None:
        symptom = occurrence.symptom
        finding.title, finding.promised, finding.seen = symptom.title, symptom.promised, symptom.seen
        finding.at, finding.log, finding.control = occurrence.at, occurrence.log, occurrence.control
        # A failure is held back for a moment, in which the next round may begin.
        finding.round = occurrence.request.row.round if occurrence.request else self._view.round.number
        finding.traffic, finding.examples = occurrence.traffic or finding.traffic, []
        finding.actions = list(occurrence.actions) or finding.actions


def _count_more(entry: Entry, kinds: Counter[Kind]) -> None:
    entry.finding.count += kinds.total()
    entry.in_load += kinds.total()
    for kind, count in kinds.items():
        entry.replicas[kind.replica] += count
        for trait in set(kind.traits):
            entry.finding.traits[trait] = entry.finding.traits.get(trait, 0) + count


def _quotation(occurrence: Occurrence, request: SentOp) -> list[str]:
    """A trait for what an error's message quotes. It is left out of the cause, since it may be the model's output."""
    error = occurrence.exchange.reply.error if occurrence.exchange else None
    if occurrence.symptom.code != "server-error" or error is None:
        return []
    quoted = quotations(without_frames(error.message), request.op.body)
    return [QUOTES + digest(quoted)] if quoted else []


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
