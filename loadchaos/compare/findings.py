"""What became of each finding between two runs.

`judge/identity.py` says which findings are one fault. This file walks through its pairs and gives each a status. How
much it proves that one run showed a fault and the other did not depends on how the two were run, so that is asked of
an `Evidence`.
"""

from typing import Literal, NamedTuple, Protocol

from msgspec import Struct

from loadchaos.data.codes import Code
from loadchaos.data.finding import Finding, Severity, worst_first
from loadchaos.data.rate import Rate, rate_of
from loadchaos.judge import identity

Status = Literal["new", "persisting", "gone", "unconfirmed"]

LEAST_RISE = 2
"""A shared fault is a regression only if it has become this many times as frequent. Rates vary with the mix."""
_GRAVEST_FIRST: tuple[Status, ...] = ("new", "unconfirmed", "persisting", "gone")


class Outcome(NamedTuple):
    status: Status
    note: str = ""
    has_worsened: bool = False
    """Both runs have the fault, and it is worse in the new one."""


class Evidence(Protocol):
    """What two runs can prove about a fault. `was` is the old run's finding, and `now` the new run's."""

    def only_in_new(self, now: Finding) -> Outcome: ...

    def only_in_old(self, was: Finding) -> Outcome: ...

    def rates(self, was: Finding, now: Finding) -> tuple[Rate | None, Rate | None]:
        """The old rate and the new, over the same kind of request."""

    def rise(self, was: Finding, now: Finding) -> str:
        """What shows that the fault has become more frequent beyond chance; empty if nothing does."""

    def in_both(self, was: Finding, now: Finding, *, is_certain: bool) -> Outcome:
        """For a fault that has neither risen nor spread. Without `is_certain`, the two may be different faults."""


class FindingChange(Struct):
    status: Status
    """`unconfirmed`: the runs cannot tell whether it is new, or whether it is gone."""
    id: str
    """In the new run, or in the old one if it is only there."""
    code: Code
    cause: str
    severity: Severity
    title: str
    old_rate: Rate | None = None
    new_rate: Rate | None = None
    regressed: bool = False
    note: str = ""
    is_in_new_run: bool = False
    old_id: str = ""
    """Empty if the old run does not have it."""
    old_count: int = 0
    new_count: int = 0

    @property
    def is_unconfirmed_error(self) -> bool:
        return self.status == "unconfirmed" and self.severity == "error"


def finding_changes(old: list[Finding], new: list[Finding], evidence: Evidence) -> list[FindingChange]:
    """One for each finding of the new run, and then for each that only the old run has."""
    by_finding: dict[tuple[bool, str], list[FindingChange]] = {}
    for pair in identity.paired(worst_first(new), worst_first(old)):
        change = _change(pair, evidence)
        by_finding.setdefault((change.is_in_new_run, change.id), []).append(change)
    # A finding that holds several faults is shown by the gravest of them.
    return [min(changes, key=_gravity) for changes in by_finding.values()]


def _change(pair: identity.Pair, evidence: Evidence) -> FindingChange:
    now, was = pair.new, pair.old
    if now and was:
        change = _described(now, _in_both(was, now, pair.is_certain, evidence))
        change.old_rate, change.new_rate = evidence.rates(was, now)
    elif now:
        change = _described(now, evidence.only_in_new(now))
        change.new_rate = rate_of(now)
    else:
        assert was is not None
        change = _described(was, evidence.only_in_old(was))
        change.old_rate = rate_of(was)
    if now:
        change.is_in_new_run, change.new_count = True, now.count
    if was:
        change.old_id, change.old_count = was.id, was.count
    return change


def _in_both(was: Finding, now: Finding, is_certain: bool, evidence: Evidence) -> Outcome:
    # If these are two faults after all, the second is new. So a rise or a spread is worse in either case.
    worsening = evidence.rise(was, now) or identity.second_fault(now, was)
    if worsening:
        return Outcome("persisting", worsening, has_worsened=True)
    return evidence.in_both(was, now, is_certain=is_certain)


def _described(finding: Finding, outcome: Outcome) -> FindingChange:
    is_worse = outcome.status == "new" or outcome.has_worsened
    return FindingChange(
        outcome.status,
        finding.id,
        finding.code,
        finding.cause,
        finding.severity,
        finding.title,
        regressed=is_worse and finding.severity == "error",
        note=outcome.note,
    )


def _gravity(change: FindingChange) -> tuple[bool, bool, int, int]:
    """The smallest is the gravest."""
    return change.severity != "error", not change.regressed, _GRAVEST_FIRST.index(change.status), -change.new_count
