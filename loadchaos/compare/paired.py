"""What the two halves of `run --against` prove. Both servers got the same requests, in rounds that alternate.

A fault that both servers have falls on each in proportion to its chances to fail, so a lopsided count is evidence. A
rare fault may still fall on one side by chance. The campaign therefore sends its traffic to both servers again, which
is called a recheck, and `needs_recheck` tells it which faults call for that.
"""

from msgspec.structs import replace

from loadchaos.compare import performance
from loadchaos.compare.actions import unequal_actions
from loadchaos.compare.findings import LEAST_RISE, FindingChange, Outcome
from loadchaos.data.coverage import Coverage
from loadchaos.data.finding import Finding
from loadchaos.data.rate import Rate, rate_of
from loadchaos.data.record import Record
from loadchaos.data.stats import chance_of_split
from loadchaos.data.upgrade import Change, Recheck
from loadchaos.judge import identity

_CHANCE, _CHANCE_OF_RISE = 0.005, 0.0005
"""The accepted chances of calling a shared fault new, and of calling one more frequent. Most faults that a run sees
twice are shared, so the second is asked more often."""
RECURRENCES, CLEAN_TRIALS = 3, 5
"""A rare error is new once its traffic has brought it back this often, or the old server has survived it this often
while the new one stayed down. It must never show on the old one."""
_ENOUGH_REPLIES = 20
"""With fewer, a fault that hits one reply in seven stays unseen in more than 5% of runs."""
_OF_THE_COMPUTATION = ("logprobs", "sampling", "seed", "penalties")
"""Text that reaches the wrong client does not explain a corruption with one of these causes."""


class Chances:
    """How the chances to fail were split between the two servers."""

    def __init__(self, old_sent: int, new_sent: int, old: list[Coverage], new: list[Coverage]) -> None:
        self._of_requests = _share(new_sent, old_sent)
        on_old = {entry.check: entry.judged for entry in old}
        self._by_check = {
            entry.check: _share(entry.judged, on_old[entry.check]) for entry in new if entry.check in on_old
        }

    def new_share(self, finding: Finding) -> float:
        """The new server's part of the replies on which the finding's check could fail, or else of all requests."""
        return self._by_check.get(finding.check, self._of_requests)


def _share(here: int, there: int) -> float:
    """One is added to each side, so that it is never 0 or 1."""
    return (here + 1) / (here + there + 2)


def needs_recheck(pair: identity.Pair, chances: Chances) -> bool:
    """Whether only its own traffic, sent to both servers again, can tell if the new server's error is shared."""
    if pair.new is None or pair.new.severity != "error" or not pair.new.traffic:
        return False
    if pair.old is None:
        return not _is_surely_on_one_side(pair.new, chances.new_share(pair.new))
    return not pair.is_certain or identity.is_blind(pair.new)


def _is_surely_on_one_side(finding: Finding, share: float) -> bool:
    """For a fault that the other server never showed. A few findings rest on the whole run, and not on a count."""
    rests_on_the_run = not finding.traffic and not finding.checked
    return rests_on_the_run or chance_of_split(finding.count, 0, share) < _CHANCE


class PairedRuns:
    def __init__(self, old: Record, new: Record, rechecks: list[Recheck]) -> None:
        self._old, self._new = old, new
        self._chances = Chances(old.load_total().sent, new.load_total().sent, old.run.coverage, new.run.coverage)
        # A recheck names a finding of the new server's own run, so its cause is there letter for letter.
        self._rechecks = {(recheck.code, recheck.cause): recheck for recheck in rechecks}
        self._has_steady_load = any(round.kind in performance.PAIRED_KINDS for round in new.rounds)

    def only_in_new(self, now: Finding) -> Outcome:
        recheck = self._rechecks.get((now.code, now.cause))
        is_frequent = _is_surely_on_one_side(now, self._chances.new_share(now))
        if recheck is None:
            if is_frequent:
                return Outcome("new", "the old server never showed it")
            return self._unconfirmed(now, "only the new server showed it, and so rarely that chance explains that")
        (shown, tried), (shown_on_old, tried_on_old) = recheck.on_new, recheck.on_old
        only_old_survives = not tried and tried_on_old >= CLEAN_TRIALS
        if not shown_on_old and (is_frequent or shown >= RECURRENCES or only_old_survives):
            return Outcome("new", _recheck_words(recheck))
        return self._unconfirmed(now, _recheck_words(recheck))

    def only_in_old(self, was: Finding) -> Outcome:
        if _is_surely_on_one_side(was, 1 - self._chances.new_share(was)):
            return Outcome("gone")
        return Outcome("unconfirmed", "only the old server showed it, and too rarely to be sure that it is gone")

    def rates(self, was: Finding, now: Finding) -> tuple[Rate | None, Rate | None]:
        return rate_of(was), rate_of(now)

    def rise(self, was: Finding, now: Finding) -> str:
        count, old_count, share = now.count, was.count, self._chances.new_share(now)
        if now.checked and was.checked and now.check == was.check:
            count, old_count, share = now.in_load, was.in_load, now.checked / (now.checked + was.checked)
        has_risen = count * (1 - share) >= LEAST_RISE * old_count * share
        if has_risen and chance_of_split(count, old_count, share) < _CHANCE_OF_RISE:
            return f"it is more frequent: {count:,} times, against {old_count:,} on the old server"
        return ""

    def in_both(self, was: Finding, now: Finding, *, is_certain: bool) -> Outcome:
        if now.severity != "error":
            return Outcome("persisting")
        if not is_certain or identity.is_blind(now):
            recheck = self._rechecks.get((now.code, now.cause))
            if recheck is None:
                note = f"the old server's {was.id} may be another fault; nothing that was seen tells them apart"
                return self._unconfirmed(now, note)
            if not _speaks_for_one_fault(recheck, is_certain):
                if recheck.on_new[0] >= RECURRENCES:
                    return Outcome("new", _recheck_words(recheck))
                return self._unconfirmed(now, _recheck_words(recheck))
        if was.severity == "warning":
            return self._unconfirmed(now, "both servers showed it, but on the old one it is only a warning")
        return Outcome("persisting")

    def figures(self) -> performance.Figures:
        changes = performance.paired_changes(performance.paired_periods(self._old, self._new))
        if not changes and not self._has_steady_load:
            why = "Speed was not compared, since the run had no steady load. `mixed` compares it."
            return performance.Figures("paired rounds", changes, why)
        difference = unequal_actions(self._old, self._new, performance.PAIRED_KINDS)
        if difference:
            shown = [replace(change, judgement="not judged") for change in changes]
            return performance.Figures("paired rounds", shown, f"Performance is not judged: {difference}.")
        return performance.Figures("paired rounds", changes)

    def doubts(self, findings: list[FindingChange], figures: list[Change]) -> list[str]:
        old, new = self._old, self._new
        shared = [doubt for doubt in new.run.doubts if doubt in old.run.doubts]
        doubts = list(shared)
        for side, record in ("new", new), ("old", old):
            doubts += [f"on the {side} server, {doubt}" for doubt in record.run.doubts if doubt not in shared]
            if record.run.stopped_early:
                advice = "give it a launch or restart command to go on"
                doubts.append(f"the {side} server went down and stayed down; {advice}")
        checked = min(old.load_total().judged, new.load_total().judged)
        profile = new.run.judged_by
        is_only_scripts = profile is not None and profile.scripts and not profile.workloads
        if checked < _ENOUGH_REPLIES and not is_only_scripts:
            needed = f"a comparison needs {_ENOUGH_REPLIES}"
            doubts.append(f"one server had only {checked} replies checked, and {needed}; run for longer")
        for change in findings:
            if change.is_unconfirmed_error and change.is_in_new_run:
                doubts.append(f"{change.id} ({change.code}) may be new: {change.note}; run for longer")
        is_speed_compared = any(figure.interval for figure in figures if figure.name in performance.SPEED)
        if self._has_steady_load and not is_speed_compared:
            doubts.append("there were too few rounds to compare the speed; run for longer")
        return doubts

    def _unconfirmed(self, now: Finding, why: str) -> Outcome:
        """A fault of the new server is left open, unless one that both servers have explains it."""
        is_wrong_text = now.code == "corruption" and now.cause not in _OF_THE_COMPUTATION
        if is_wrong_text and _has_cross_talk(self._old) and _has_cross_talk(self._new):
            return Outcome("persisting", "both servers mix up replies, and now and then that hits a test request")
        return Outcome("unconfirmed", why)


def _has_cross_talk(record: Record) -> bool:
    return any(finding.code == "cross-talk" and finding.severity == "error" for finding in record.findings)


def _speaks_for_one_fault(recheck: Recheck, has_same_cause: bool) -> bool:
    """Its traffic showed it on the old server too, or on neither, which leaves two equal causes as they were."""
    (shown, tried), (shown_on_old, _) = recheck.on_new, recheck.on_old
    return shown_on_old > 0 or (has_same_cause and tried > 0 and shown == 0)


def _recheck_words(recheck: Recheck) -> str:
    (shown, tried), (shown_on_old, tried_on_old) = recheck.on_new, recheck.on_old
    words = f"sent again, its traffic showed it {shown_on_old} of {tried_on_old} times on the old server"
    if not tried:
        return f"{words}; the new one stayed down"
    return f"{words}, and {shown} of {tried} times on the new one"
