"""What two separate runs prove, such as two nights. They may differ in their length, their load and their machine.

Nothing can be sent again, so an error that only the new run has is taken to be new. An old one is gone only if the new
run had enough chances to show it.
"""

from loadchaos.compare import performance
from loadchaos.compare.actions import unequal_actions
from loadchaos.compare.findings import LEAST_RISE, FindingChange, Outcome
from loadchaos.compare.settings import loads_differ
from loadchaos.data.finding import WORKLOAD, Finding
from loadchaos.data.histogram import percentile_s
from loadchaos.data.rate import Rate, rate, rate_of
from loadchaos.data.record import Record, RoundKind
from loadchaos.data.text import counted, milliseconds
from loadchaos.data.upgrade import Change
from loadchaos.judge import identity

_EXPECTED_TO_MISS = 3
"""A fault that should have come this many times stays away by chance in 5% of runs."""
_LEAST_SHARE_OF_REQUESTS, _FEWEST_REQUESTS = 0.5, 20
"""A finding with no rate, such as a crash, may just not have come yet in a run that is this much shorter or smaller."""
_CROWDED = 1.5
"""With more runnable tasks than this for each core, the figures show the machine's other work and not the server."""
_LAGGING_S = 0.05
"""Timers this late at p99 shift the latencies by as much as their tolerances."""
_TOO_RARE = "too rare for the new run's length"


class SeparateRuns:
    def __init__(self, old: Record, new: Record) -> None:
        self._old, self._new = old, new
        self._old_sent, self._new_sent = old.load_total().sent, new.load_total().sent

    def only_in_new(self, now: Finding) -> Outcome:
        return Outcome("new")

    def only_in_old(self, was: Finding) -> Outcome:
        doubt = self._could_have_missed(was)
        return Outcome("unconfirmed", doubt) if doubt else Outcome("gone")

    def rates(self, was: Finding, now: Finding) -> tuple[Rate | None, Rate | None]:
        # One run may have proven a trigger, and the other not.
        if was.checked and now.checked and was.trigger != now.trigger:
            return rate(was.in_load, was.checked), rate(now.in_load, now.checked)
        if was.has_coarse_rate != now.has_coarse_rate:
            return _coarse_rate(was, self._old), _coarse_rate(now, self._new)
        return rate_of(was), rate_of(now)

    def rise(self, was: Finding, now: Finding) -> str:
        old, new = self.rates(was, now)
        if old and new and new.low > old.high and new.share >= LEAST_RISE * old.share:
            return "more frequent"
        return ""

    def in_both(self, was: Finding, now: Finding, *, is_certain: bool) -> Outcome:
        if was.severity == "warning" and now.severity == "error":
            return Outcome("persisting", "was a warning", has_worsened=True)
        if not is_certain:
            note = f"nothing that was seen tells whether it is the old run's {was.id}; `run --against` can settle that"
            return Outcome("unconfirmed", note)
        if identity.is_blind(now):
            return Outcome("persisting", "nothing in the log tells one such fault from another")
        return Outcome("persisting")

    def figures(self) -> performance.Figures:
        basis, kinds = self._most_alike_rounds()
        unfair = self._why_figures_are_unfair(kinds)
        old = performance.periods(performance.steady_slices(self._old, kinds))
        new = performance.periods(performance.steady_slices(self._new, kinds))
        changes = performance.changes(old, new, judge=not unfair)
        if unfair:
            return performance.Figures(basis, changes, f"Performance is not judged: {unfair}.")
        if not changes:
            return performance.Figures(basis, changes, "Performance is not judged: a run has too little steady load.")
        return performance.Figures(basis, changes)

    def doubts(self, findings: list[FindingChange], figures: list[Change]) -> list[str]:
        doubts = []
        for label, record, sent in ("old", self._old, self._old_sent), ("new", self._new, self._new_sent):
            has_errors = any(finding.severity == "error" for finding in record.findings)
            if not sent:
                doubts.append(f"The {label} run sent no load.")
            elif record.verdict == "inconclusive" or (record.reasons() and not has_errors):
                doubts.append(f"The {label} run is inconclusive.")
            elif label == "new" and record.state() != "finished":
                doubts.append(f"The new run was {record.state()}, and may have missed a new fault.")
        for change in findings:
            if change.is_unconfirmed_error and change.is_in_new_run:
                doubts.append(f"{change.id} ({change.code}) may be new: {change.note}.")
            elif change.is_unconfirmed_error:
                doubts.append(f"The old run's {change.id} ({change.code}) may still be there: {change.note}.")
        return doubts

    def _could_have_missed(self, was: Finding) -> str:
        """Why the new run is no proof that a finding of the old one is gone; empty if it is."""
        new = self._new
        if new.state() != "finished":
            return f"the new run was {new.state()}"
        if new.reasons():
            return "the new run was inconclusive"
        chances = {entry.check: entry.judged for entry in new.run.coverage}
        if was.checked and was.check in chances:
            if not chances[was.check]:
                return f"the new run did not test this: {was.check}"
            if was.in_load * chances[was.check] < _EXPECTED_TO_MISS * was.checked:
                return _TOO_RARE
            return self._unsent_trigger(was)
        if was.out_of:
            if was.count * self._new_sent < _EXPECTED_TO_MISS * self._old_sent:
                return _TOO_RARE
        elif self._new_sent < max(_LEAST_SHARE_OF_REQUESTS * self._old_sent, _FEWEST_REQUESTS):
            return f"the new run sent only {counted(self._new_sent, 'request')}, and the old one {self._old_sent:,}"
        return self._untested_check(was)

    def _unsent_trigger(self, was: Finding) -> str:
        workloads = [trait.removeprefix(WORKLOAD) for trait in was.trigger if trait.startswith(WORKLOAD)]
        if workloads and self._new.by_workload().keys().isdisjoint(workloads):
            return f"the new run sent no request of {' or '.join(workloads)}"
        return ""

    def _untested_check(self, was: Finding) -> str:
        """For a finding that does not name its check, so that any check of its code may have found it."""
        old_coverage, new_coverage = self._old.run.coverage, self._new.run.coverage
        tested = {entry.check for entry in new_coverage if entry.code == was.code and entry.judged}
        # One such check will do for a finding with a rate. One with none may have been set off by any part of the run.
        if tested and was.out_of:
            return ""
        if old_coverage and new_coverage:
            needed = [entry.check for entry in old_coverage if entry.code == was.code and entry.judged]
        elif tested:
            needed = []
        else:
            needed = [entry.check for entry in new_coverage if entry.code == was.code]
        for check in needed:
            if check not in tested:
                return f"the new run did not test this: {check}"
        return ""

    def _most_alike_rounds(self) -> tuple[str, tuple[RoundKind, ...]]:
        choices: dict[str, tuple[RoundKind, ...]] = {
            "reference rounds": ("reference",),
            "load rounds": ("load", "script"),
        }
        for name, kinds in choices.items():
            if performance.steady_slices(self._old, kinds) and performance.steady_slices(self._new, kinds):
                return name, kinds
        return "all rounds", ("load", "script", "hunt", "reference")

    def _why_figures_are_unfair(self, kinds: tuple[RoundKind, ...]) -> str:
        old, new = self._old, self._new
        if loads_differ(old.run, new.run):
            return "the profiles send different loads"
        if "hunt" in kinds and any(round.kind != "load" for round in old.rounds + new.rounds):
            return "the runs have no steady load in common"
        difference = unequal_actions(old, new, kinds)
        if difference:
            return difference
        if old.run.doubts or new.run.doubts:
            return "a run's own figures are in doubt"
        for label, tester in ("old", old.run.tester), ("new", new.run.tester):
            if tester.crowding > _CROWDED:
                crowding = f"{tester.crowding:.1f} runnable tasks for each core"
                return f"the machine was crowded in the {label} run ({crowding})"
            lag_s = percentile_s(tester.loop_lag, 99) or 0
            if lag_s > _LAGGING_S:
                lag = milliseconds(lag_s * 1000)
                return f"the tester lagged in the {label} run (its timers were {lag} late at p99)"
        return ""


def _coarse_rate(finding: Finding, record: Record) -> Rate | None:
    """Over all the answered requests of the workloads that showed the finding, and the probes that showed it."""
    tallies = [tally for name, tally in record.by_workload().items() if WORKLOAD + name in finding.traits]
    if not tallies:
        return rate_of(finding)
    answered = sum(tally.completed + tally.failed for tally in tallies)
    return rate(finding.count, max(finding.in_load, answered) + finding.probes)
