"""An entry of the ledger: a finding, with the counts and the evidence that its occurrences add up to."""

from collections import Counter, deque
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from loadchaos.data.exchange import Call, Choice, Exchange, clip
from loadchaos.data.finding import QUOTES, Example, Finding, SentOp, Severity
from loadchaos.data.wording import digest, ends, quotations, without_frames
from loadchaos.judge import free_text
from loadchaos.judge.check import Occurrence
from loadchaos.judge.rates import Kind, Triggers, kind_of
from loadchaos.judge.traffic import KEPT_REQUESTS

MOST_TRAITS = 200
MOST_ACTIONS = 20
"""A finding keeps so many of the actions before it, the latest."""
EXAMPLES, _EXAMPLE_CHARS = 3, 12_000


@dataclass
class Entry:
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

    @classmethod
    def described_by(cls, occurrence: Occurrence, current_round: int) -> "Entry":
        """An entry that has counted nothing yet."""
        symptom, request = occurrence.symptom, occurrence.request
        severity: Severity = "error" if symptom.confidence == "certain" else "warning"
        finding = Finding("", symptom.code, symptom.cause, severity, "", "", "", 0, 0, count=0)
        finding.ingredients = list(request.op.tags) if request else []
        _describe(finding, occurrence, current_round)
        return cls(finding, severity)

    def add(self, occurrence: Occurrence, current_round: int, replicas: Container[str]) -> None:
        """Count an occurrence. `replicas` are those that have rates of their own."""
        finding, confidence = self.finding, occurrence.symptom.confidence
        if confidence == "certain" and self.severity == "warning":
            # Proof of a suspected fault becomes the finding's description, and the earlier occurrences still count.
            self.severity = finding.severity = "error"
            _describe(finding, occurrence, current_round)
        elif confidence == "control":
            self.needs_control = True
        finding.count += 1
        finding.last_at = max(finding.last_at, occurrence.at)
        finding.log = finding.log or occurrence.log
        if occurrence.request:
            self._add_request(occurrence, occurrence.request, replicas)
        if occurrence.more:
            self._add_kinds(occurrence.more)

    def add_example(self, occurrence: Occurrence) -> None:
        examples = self.finding.examples
        if occurrence.exchange and len(examples) < EXAMPLES:
            # A reply may depart from its other computation anywhere, so its middle is needed too.
            is_compared = occurrence.reference or occurrence.wrong_token
            shown = occurrence.exchange if is_compared else _trimmed(occurrence.exchange)
            examples.append(
                Example(occurrence.symptom, shown, occurrence.reference, occurrence.wrong_token, occurrence.met)
            )

    def _add_request(self, occurrence: Occurrence, request: SentOp, replicas: Container[str]) -> None:
        finding, row = self.finding, request.row
        finding.ingredients = [tag for tag in finding.ingredients if tag in request.op.tags]
        self.waits.append((row.end or occurrence.at) - row.sent)
        if row.probe:
            finding.probes += 1
            return
        kind = kind_of(request)
        self.in_load += 1
        if row.outcome in ("failed", "open"):
            self.failed += 1
        self.keys.append(row.key)
        self.checks.add(occurrence.symptom.check)
        self.triggers.add(kind, occurrence.neighbours)
        self.first_failure = self.first_failure or (kind, occurrence.neighbours)
        self.replicas[row.replica if row.replica in replicas else ""] += 1
        finding.check = finding.check or occurrence.symptom.check
        for trait in sorted({*kind.traits, *_quotation(occurrence, request)}):
            if trait in finding.traits or len(finding.traits) < MOST_TRAITS or not trait.startswith(QUOTES):
                finding.traits[trait] = finding.traits.get(trait, 0) + 1

    def _add_kinds(self, kinds: Counter[Kind]) -> None:
        traits = self.finding.traits
        self.finding.count += kinds.total()
        self.in_load += kinds.total()
        for kind, count in kinds.items():
            self.replicas[kind.replica] += count
            for trait in set(kind.traits):
                traits[trait] = traits.get(trait, 0) + count


def merged(entries: Sequence[Entry]) -> Entry:
    """A new entry with the counts of them all, and no triggers. The first describes it."""
    whole = Entry(free_text.summed([entry.finding for entry in entries]), entries[0].severity)
    whole.finding.traits, whole.finding.logged = dict(whole.finding.traits), dict(whole.finding.logged)
    whole.finding.examples = [example for entry in entries for example in entry.finding.examples][:EXAMPLES]
    for entry in reversed(entries):
        whole.needs_control |= entry.needs_control
        whole.checks |= entry.checks
        whole.replicas.update(entry.replicas)
        whole.in_load += entry.in_load
        whole.failed += entry.failed
        whole.waits += entry.waits
        whole.keys += entry.keys
    return whole


def _describe(finding: Finding, occurrence: Occurrence, current_round: int) -> None:
    symptom = occurrence.symptom
    finding.title, finding.promised, finding.seen = symptom.title, symptom.promised, symptom.seen
    finding.at, finding.log, finding.control = occurrence.at, occurrence.log, occurrence.control
    # A failure is held back for a moment, in which the next round may begin.
    finding.round = occurrence.request.row.round if occurrence.request else current_round
    finding.traffic, finding.examples = occurrence.traffic or finding.traffic, []
    finding.actions = list(occurrence.actions) or finding.actions


def _quotation(occurrence: Occurrence, request: SentOp) -> list[str]:
    """A trait for what an error's message quotes. It is left out of the cause, since it may be the model's output."""
    error = occurrence.exchange.reply.error if occurrence.exchange else None
    if occurrence.symptom.code != "server-error" or error is None:
        return []
    quoted = quotations(without_frames(error.message), request.op.body)
    return [QUOTES + digest(quoted)] if quoted else []


def _trimmed(exchange: Exchange) -> Exchange:
    """A copy that is small enough to show."""

    def short(text: str) -> str:
        return ends(text, _EXAMPLE_CHARS // 2, _EXAMPLE_CHARS // 2 - 1)

    def trim(choice: Choice) -> Choice:
        calls = [Call(call.id, call.name, short(call.arguments)) for call in choice.calls[:16]]
        return replace(choice, content=short(choice.content), reasoning=short(choice.reasoning), calls=calls)

    choices = {index: trim(choice) for index, choice in list(exchange.reply.choices.items())[:8]}
    return replace(exchange, reply=replace(exchange.reply, id=clip(exchange.reply.id, 200), choices=choices))
