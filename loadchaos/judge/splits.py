"""Two bugs may give one message. A splitter keeps the failures of one cause so that they can be parted at any time.

It counts them in cells, by their marks and their features, so memory does not grow with their number. Now and then it
asks `split_proof.py` whether some marks are the triggers of different bugs. If so, it sums the cells up into a part for
each, which the ledger then keeps like any other entry. Failures with none of the marks keep the plain cause.

A split is never taken back, so that ids last. It may gain a part, and a part's trigger may gain a related feature.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

from loadchaos.data.codes import Code
from loadchaos.data.finding import Finding, SentOp, Split
from loadchaos.judge import features
from loadchaos.judge.causes import CONNECT, GATEWAY_TIMEOUT
from loadchaos.judge.check import Occurrence
from loadchaos.judge.entry import EXAMPLES, MOST_ACTIONS, Entry, merged
from loadchaos.judge.features import AREAS, areas_of
from loadchaos.judge.rates import Denominators, kind_of
from loadchaos.judge.split_proof import Group, Marks, is_proven
from loadchaos.judge.view import EVIDENCE_S, View

CODES: tuple[Code, ...] = ("server-error", "stream-cut")
"""The causes of these codes say that a request failed, and little of why. Those of other codes name the fault."""
_REVIEW_GROWTH = 1.1
"""A split is looked for whenever a group has grown by this factor, so a million failures take few reviews."""
_MOST_LOG_MARKS, _MOST_CELLS, _MOST_GROUPS_WITH_TRAFFIC = 4, 500, 16
"""These bound memory. Beyond so many cells, the new ones go by their marks alone."""
_STRAYS_ALLOWED_FOR = 2
"""So many failures with a related feature may be the first of a server that has begun to fail everything."""
_REST = ""
"""In place of a mark, for the part that holds the failures with none."""


def can_split(occurrence: Occurrence) -> bool:
    """A connection that fails, or a gateway's timer, knows nothing of the request."""
    return occurrence.symptom.code in CODES and occurrence.symptom.cause not in (CONNECT, GATEWAY_TIMEOUT)


def log_mark(cause: str) -> str:
    """One error, such as a lack of memory, is raised in many functions. So only its message counts."""
    return "logged as " + (cause.partition(": ")[2] or cause)


class _Cell(NamedTuple):
    marks: Marks
    features: frozenset[str]


class Splitter:
    """For the failures of one code and cause."""

    def __init__(self, view: View, denominators: Denominators) -> None:
        self.parts: dict[str, Entry] = {}
        """By mark; empty until the cause is split. The first has the id that the cause had."""
        self._view, self._denominators = view, denominators
        self._groups: dict[Marks, Group] = {}
        self._cells: dict[_Cell, Entry] = {}
        self._probes: Entry | None = None
        """Our own requests name no ingredients, and are no fair sample. They count for the first part."""
        self._triggers: dict[str, list[str]] = {}
        """The marks that it is split by. An area comes with those of its features that its own failures had."""
        self._log_marks: list[str] = []
        self._with_evidence: set[Marks] = set()
        self._reviewed_at: Counter[Marks] = Counter()

    def claim_evidence(self, occurrence: Occurrence) -> bool:
        """Whether it is the first to use its areas. It may then be the first of a part, which needs its traffic."""
        if occurrence.request is None or not occurrence.is_in_load:
            return False
        areas = _areas(occurrence.request)
        if areas in self._with_evidence or len(self._with_evidence) >= _MOST_GROUPS_WITH_TRAFFIC:
            return False
        self._with_evidence.add(areas)
        return True

    def add(self, occurrence: Occurrence) -> bool:
        """Count a failure in its cell. Returns whether the parts must now be made anew."""
        request, round_number = occurrence.request, self._view.round.number
        if request is None or not occurrence.is_in_load:
            self._probes = self._probes or Entry.described_by(occurrence, round_number)
            self._probes.add(occurrence, round_number, ())
            return False
        for cause in occurrence.logged or ():
            if log_mark(cause) not in self._log_marks and len(self._log_marks) < _MOST_LOG_MARKS:
                self._log_marks.append(log_mark(cause))
        cell = self._cell_of(occurrence, request)
        if cell not in self._cells:
            self._cells[cell] = self._new_entry(cell, occurrence, request)
        if cell.marks not in self._groups:
            self._groups[cell.marks] = Group(set(kind_of(request).traits))
        entry, group = self._cells[cell], self._groups[cell.marks]
        group.add(occurrence, request)
        # A part's triggers are worked out from the groups' incidents, so a cell is spared that work.
        entry.add(replace(occurrence, neighbours=()), round_number, self._denominators.replicas)
        if group.count <= EXAMPLES:
            entry.add_example(occurrence)
        if group.count >= _REVIEW_GROWTH * self._reviewed_at[cell.marks]:
            self._reviewed_at[cell.marks] = group.count
            self._review()
        if not self._triggers:
            return False
        made = {mark: part.finding.split.traits for mark, part in self.parts.items() if part.finding.split}
        return made != self._triggers or self._owner(cell) not in self.parts

    def part_for(self, occurrence: Occurrence) -> Entry:
        if occurrence.request is None or not occurrence.is_in_load:
            return next(iter(self.parts.values()))
        return self.parts[self._owner(self._cell_of(occurrence, occurrence.request))]

    def part_that_logs(self, cause: str) -> Entry:
        """The part with the most failures near this error of the log, and near no other."""
        failures: Counter[str] = Counter()
        for marks, group in self._groups.items():
            if marks.difference(AREAS) == {log_mark(cause)}:
                failures[self._owner(_Cell(marks, frozenset()))] += group.count
        return self.parts[max(self.parts, key=lambda mark: failures[mark])]

    def _cell_of(self, occurrence: Occurrence, request: SentOp) -> _Cell:
        logged = {log_mark(cause) for cause in occurrence.logged or ()}
        marks = _areas(request) | logged.intersection(self._log_marks)
        cell = _Cell(marks, features.ALL.intersection(kind_of(request).traits))
        if cell in self._cells or len(self._cells) < _MOST_CELLS:
            return cell
        return _Cell(marks, frozenset())

    def _owner(self, cell: _Cell) -> str:
        """A failure with the marks of several parts counts for the first whose very trigger it has."""
        marks = [mark for mark in self._triggers if mark in cell.marks]
        triggered = [mark for mark in marks if not cell.features.isdisjoint(self._triggers[mark])]
        return (triggered or marks or [_REST])[0]

    def _new_entry(self, cell: _Cell, occurrence: Occurrence, request: SentOp) -> Entry:
        entry = Entry.described_by(occurrence, self._view.round.number)
        finding, view, at = entry.finding, self._view, occurrence.at
        if occurrence.logged and len(occurrence.logged) == 1:
            (finding.log,) = occurrence.logged.values()
        if cell.marks in self._groups:
            return entry  # Only the first of a group can come to describe a part.
        if not finding.traffic and len(self._groups) < _MOST_GROUPS_WITH_TRAFFIC:
            # What was logged is known only some moments after a failure, when the view may have let some requests go.
            finding.traffic = view.evidence(at, request.row.key, with_cache_fillers=False)
            finding.actions = view.windows.actions(max(view.healthy_since, at - EVIDENCE_S), at)[-MOST_ACTIONS:]
        if all(kept.row.key != request.row.key for kept in finding.traffic):
            finding.traffic = sorted([*finding.traffic, request], key=lambda kept: kept.row.sent)
        return entry

    def _review(self) -> None:
        """The triggers change only on a proof, so a server that later fails everything leaves them as they are."""
        for marks in self._candidates():
            chosen = frozenset(marks)
            if is_proven(chosen, self._groups, self._denominators.longest_answered):
                self._triggers = {mark: self._trigger_of(mark, chosen) for mark in (*self._triggers, *marks)}
                return

    def _candidates(self) -> Iterator[tuple[str, ...]]:
        """The fewest marks come first, except that a split looks for more parts before it is merely confirmed."""
        seen = frozenset().union(*self._groups)
        for choices in [area for area in AREAS if area in seen], self._log_marks:
            for size in range(max(2, len(self._triggers) + 1), len(choices) + 1):
                yield from (marks for marks in combinations(choices, size) if set(marks).issuperset(self._triggers))
        if self._triggers:
            yield tuple(self._triggers)

    def _trigger_of(self, mark: str, chosen: Marks) -> list[str]:
        if mark not in AREAS:
            return []
        own = [(cell.features, entry.in_load) for cell, entry in self._cells.items() if cell.marks & chosen == {mark}]
        strays = sum(group.count for marks, group in self._groups.items() if marks.isdisjoint(chosen))
        # A trigger that is already named grows only on clear evidence, since its name is part of the cause.
        least_strays = _STRAYS_ALLOWED_FOR if mark in self._triggers else 0
        needed = features.needed_traits(mark, own, max(strays, least_strays))
        return sorted({*needed, *self._triggers.get(mark, ())})

    def make_parts(self, before: list[Entry]) -> list[Entry]:
        """`before` are the entries that they replace. Each hands its id and its controls to its successor."""
        earlier = self.parts or {self._owner(next(iter(self._cells))): before[0]}
        cells_of: dict[str, list[_Cell]] = {mark: [] for mark in earlier}
        for cell in sorted(self._cells, key=self._rank):
            cells_of.setdefault(self._owner(cell), []).append(cell)
        self.parts = {}
        for mark, cells in cells_of.items():
            if cells:
                self.parts[mark] = self._part(mark, cells, is_first=not self.parts)
        # The rest may have become a part of its own, which then takes its place.
        newcomers = [mark for mark in self.parts if mark not in earlier]
        for mark, entry in earlier.items():
            heirs = [mark] if mark in self.parts else newcomers
            if heirs:
                _take_over(self.parts[heirs[0]], entry)
            for cause, count in entry.finding.logged.items():
                logged = self.part_that_logs(cause).finding.logged
                logged[cause] = logged.get(cause, 0) + count
        return list(self.parts.values())

    def _rank(self, cell: _Cell) -> tuple[bool, int, bool]:
        """A part's first cell describes it: an error that no other part's bug explains, and that has its traffic."""
        entry = self._cells[cell]
        return entry.severity != "error", len(cell.marks.intersection(self._triggers)), len(entry.finding.traffic) < 2

    def _part(self, mark: str, cells: list[_Cell], *, is_first: bool) -> Entry:
        entries = [self._cells[cell] for cell in cells]
        part = merged(entries)
        part.finding.traffic = next((entry.finding.traffic for entry in entries if entry.finding.traffic), [])
        if is_first and self._probes:
            part.finding.count += self._probes.finding.count
            part.finding.probes += self._probes.finding.probes
            if self._probes.severity == "error":
                part.severity = "error"
        for marks, group in self._groups.items():
            if marks.intersection(self._triggers) == {mark} - {_REST}:
                for incident in group.incidents:
                    part.triggers.add(*incident)
        part.triggers.workloads.update(*(entry.triggers.workloads for entry in entries))
        if mark != _REST:
            self._name(part.finding, mark)
        return part

    def _name(self, finding: Finding, mark: str) -> None:
        if mark in AREAS:
            finding.split = Split(finding.cause, traits=self._triggers[mark])
            words = features.in_words(mark, self._triggers[mark])
            # The other bugs fail in the same words, so `shrink` might end at one of them if their triggers stayed.
            others = {trait for other, traits in self._triggers.items() if other != mark for trait in traits}
            others.difference_update(self._triggers[mark])
            own_traffic = [request for request in finding.traffic if others.isdisjoint(kind_of(request).traits)]
            finding.traffic = own_traffic or finding.traffic
        else:
            finding.split, words = Split(finding.cause, logged=mark), mark
        finding.cause, finding.title = f"{finding.cause} [{words}]", f"{finding.title} [{words}]"


def _areas(request: SentOp) -> Marks:
    return areas_of(request.op.api, request.op.tags)


def _take_over(part: Entry, earlier: Entry) -> None:
    part.finding.id, part.finding.casualties = earlier.finding.id, earlier.finding.casualties
    if earlier.controlled_at:
        part.severity, part.happens_alone = earlier.severity, earlier.happens_alone
        part.finding.control = earlier.finding.control
        part.controlled_at = min(earlier.controlled_at, part.finding.count)
