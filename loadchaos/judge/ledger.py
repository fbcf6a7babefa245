"""The ledger groups symptoms into findings: one cause, one finding.

It keeps an entry (`entry.py`) for each code and cause, gives it an id, and works out its rate and its trigger. An entry
is usually a finding of its own. Two kinds share one: the wordings of a message with free text (`free_text.py`), and the
rare causes of a code that has too many to list (`overflow.py`). And where two bugs turn out to give one cause
(`splits.py`), its entry gives way to one for each, under a longer cause.

Ids and splits are decided as symptoms are filed, and never when findings are asked for. So a live run, which asks every
second, agrees with a later judgement of its history. Whether a symptom gets here at all is for `blame.py` to say.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from loadchaos.data.codes import Code
from loadchaos.data.exchange import clip
from loadchaos.data.finding import OTHER_CAUSES, WORKLOAD, Finding, Key, OtherCause, SentOp, Severity
from loadchaos.judge import free_text, overflow, splits
from loadchaos.judge.check import Occurrence
from loadchaos.judge.entry import MOST_TRAITS, Entry, merged
from loadchaos.judge.rates import Denominators
from loadchaos.judge.view import View

_FEW_CAUSES = ("slo", "altered", "corruption")
"""The causes of these codes come from the profile or from a fixed list, so each keeps its own finding."""
_MOST_SPLITTERS = 16
"""So many causes, the first, are watched for a second bug. Each keeps evidence for several."""
_UNLISTED_LOG_CHARS = 1000
_TRIGGER_WORDINGS = 50
"""The trigger of a finding with free text is proven on so many of its wordings, and then held against all of them."""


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
        self._splitters: dict[Key, splits.Splitter] = {}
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
        self._splitters = {}

    def entry_of(self, key: Key) -> Entry | None:
        """For a cause that was split, the part that has its id."""
        parts = self._parts_of(key)
        return parts[0] if parts else self.entries.get(key)

    def _parts_of(self, key: Key) -> list[Entry]:
        splitter = self._splitters.get(key)
        return list(splitter.parts.values()) if splitter else []

    def needs_evidence(self, occurrence: Occurrence, waiting: set[Key]) -> bool:
        """Whether it would start a finding, prove one, or may be the first of a second bug with its cause.

        `waiting` are the symptoms that will be filed before it.
        """
        symptom, key = occurrence.symptom, occurrence.key
        if splits.can_split(occurrence) and key not in self.entries and len(self._splitters) < _MOST_SPLITTERS:
            self._splitters.setdefault(key, splits.Splitter(self._view, self.denominators))
        if key in self._splitters and self._splitters[key].claim_evidence(occurrence):
            return True
        entry = self.entry_of(key)
        if key in waiting or (entry and (entry.severity == "error" or symptom.confidence != "certain")):
            return False
        ahead = sum(code == symptom.code for code, _ in islice(waiting, 2 * overflow.AT_ONCE))
        return symptom.code in _FEW_CAUSES or self._listed[symptom.code] + ahead < overflow.AT_ONCE

    def file_outage(self, outage: Occurrence, casualties: list[Occurrence]) -> Finding:
        entry = self.file(outage)
        failed: dict[str, tuple[SentOp, str]] = {}
        for casualty in casualties:
            entry.add_example(casualty)
            if casualty.request and casualty.is_in_load:
                failed[casualty.request.row.key] = casualty.request, casualty.symptom.check
        for request, check in failed.values():
            self.denominators.discount(request, check)
        entry.finding.casualties += len(failed)
        return entry.finding

    def note_logged(self, key: Key, cause: str) -> None:
        """The server's log has this error for one of the finding's failures."""
        entry = self._splitters[key].part_that_logs(cause) if self._parts_of(key) else self.entries[key]
        logged = entry.finding.logged
        if cause in logged or len(logged) < MOST_TRAITS:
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
                counts = {cause: count for cause, count in counts.items() if not self._is_split((code, cause))}
                self._families[code] = free_text.families(counts)
            for family in self._families[code]:
                entries = [self.entries[code, wording] for wording in family.wordings]
                if any(entry.finding.id for entry in entries):
                    yield family.cause, entries

    def _is_split(self, key: Key) -> bool:
        finding = self.entries[key].finding
        return bool(self._parts_of((finding.code, finding.plain_cause)))

    def _join(self, cause: str, entries: list[Entry]) -> Finding:
        """It is described by the first of its listed errors, or else of its warnings."""
        ordered = sorted(entries, key=lambda entry: (not entry.finding.id, entry.finding.severity != "error"))
        whole, parts = merged(ordered), [entry.finding for entry in ordered]
        finding = whole.finding
        finding.cause = cause
        finding.others = [OtherCause(part.cause, part.severity, part.count) for part in parts]
        finding.others.sort(key=lambda other: -other.count)
        if any(part.severity == "error" for part in parts):
            finding.severity, finding.muted = "error", ""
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
        if finding.split and finding.split.traits:
            triggers.insert(0, finding.split.traits)
        if finding.cause.startswith("expect."):
            # Each workload has its own `expect`, and its own finding for it.
            triggers = [[WORKLOAD + name for name in entry.triggers.workloads]]
        finding.trigger = min(triggers, key=lambda trigger: could_fail.of(entry.checks, trigger), default=[])
        finding.checked = max(finding.in_load, could_fail.of(entry.checks))
        # A request with the triggers of two bugs counts for one of them, and so could not show the other.
        siblings = [part.finding for part in self._parts_of((finding.code, finding.plain_cause)) if part is not entry]
        taken = sum(sibling.traits.get(trait, 0) for sibling in siblings for trait in finding.trigger)
        finding.out_of = max(finding.in_load, could_fail.of(entry.checks, finding.trigger) - taken)
        finding.by_replica = {}
        for replica in sorted(could_fail.replicas) if finding.id else ():
            out_of = could_fail.of(entry.checks, finding.trigger, replica)
            if out_of > 0:
                finding.by_replica[replica] = entry.replicas[replica], max(entry.replicas[replica], out_of)

    def file(self, occurrence: Occurrence) -> Entry:
        """Count it, and return the entry that it was counted in."""
        key, splitter = occurrence.key, self._splitters.get(occurrence.key)
        self._families.pop(occurrence.symptom.code, None)
        if splitter:
            has_new_parts, first = splitter.add(occurrence), self.entry_of(key)
            if has_new_parts and first and first.finding.id:
                # The parts are made anew from all the failures, this one included.
                before = self._parts_of(key) or [first]
                self._replace(before, splitter.make_parts(before))
                return splitter.part_for(occurrence)
        if splitter and splitter.parts:
            entry = splitter.part_for(occurrence)
        else:
            entry = self.entries.get(key) or Entry.described_by(occurrence, self._view.round.number)
            self.entries[key] = entry
        entry.add(occurrence, self._view.round.number, self.denominators.replicas)
        if not entry.finding.id:
            self._list_if_due(entry, occurrence)
        if entry.finding.id:
            entry.add_example(occurrence)
        self._changed.add((entry.finding.code, entry.finding.cause))
        return entry

    def _replace(self, entries: list[Entry], parts: list[Entry]) -> None:
        for entry in entries:
            del self.entries[entry.finding.code, entry.finding.cause]
        for part in parts:
            finding = part.finding
            if not finding.id:
                finding.id = self._next_id()
                self._listed[finding.code] += 1
            self.entries[finding.code, finding.cause] = part
            self._changed.add((finding.code, finding.cause))

    def _list_if_due(self, entry: Entry, occurrence: Occurrence) -> None:
        """Give the entry a finding of its own, or else keep it among its code's other causes."""
        finding, code = entry.finding, entry.finding.code
        if code not in _FEW_CAUSES and finding.count < overflow.count_to_be_listed(self._listed[code]):
            self._keep_unlisted(finding)
            return
        finding.id = self._next_id()
        self._listed[code] += 1
        others = self._overflows.get(code)
        if others:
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
            self._splitters.pop((oldest.code, oldest.cause), None)
            others.forgotten[oldest.severity] += oldest.count

    def _next_id(self) -> str:
        return f"F{self._listed.total() + len(self._overflows) + 1}"
