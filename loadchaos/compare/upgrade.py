"""The findings of a new server and an old one that got the same requests. A rare fault may show on one by chance."""

from collections.abc import Mapping

from loadchaos.data.coverage import Coverage
from loadchaos.data.finding import Finding
from loadchaos.data.stats import chance_of_split
from loadchaos.data.upgrade import Recheck, Sides, Status
from loadchaos.judge.identity import Pair, is_blind, paired, second_fault

_CHANCE, _CHANCE_OF_RISE = 0.005, 0.0005
"""The accepted chances of calling a shared fault new, and of calling one more frequent. Most faults that a run sees
twice are shared, so the second is asked more often."""
LEAST_RISE = 2
"""A shared fault is a regression only if it has become this many times as frequent. Rates vary with the mix."""
RECURRENCES, CLEAN_TRIALS = 3, 5
"""A rare error is new once its traffic has brought it back this often, or the old server has survived it this often
while the new one stayed down. It must never show on the old one."""
_OF_THE_COMPUTATION = ("logprobs", "sampling", "seed", "penalties")
"""Text that reaches the wrong client does not explain a corruption with one of these causes."""
_GRAVITY: tuple[Status, ...] = ("new", "unconfirmed", "shared", "gone")


def shares_by_check(new: list[Coverage], old: list[Coverage]) -> dict[str, float]:
    """For each check, the new server's part of the replies on which it could have failed."""
    on_old = {entry.check: entry.judged for entry in old}
    return {
        entry.check: (entry.judged + 1) / (entry.judged + on_old[entry.check] + 2)
        for entry in new
        if entry.check in on_old
    }


def is_surely_new(finding: Finding, share: float) -> bool:
    """Whether an error that the old server never showed needs no further trial. A few rest on the whole run."""
    rests_on_the_run = not finding.traffic and not finding.checked
    return rests_on_the_run or chance_of_split(finding.count, 0, share) < _CHANCE


def needs_recheck(pair: Pair, share: float) -> bool:
    """Whether only its own traffic, sent to both servers again, can tell if the new server's error is shared."""
    if pair.new is None or pair.new.severity != "error" or not pair.new.traffic:
        return False
    if pair.old is None:
        return not is_surely_new(pair.new, share)
    return not pair.is_certain or is_blind(pair.new)


def side_by_side(
    new: list[Finding],
    old: list[Finding],
    rechecks: list[Recheck],
    overall_share: float,
    shares: Mapping[str, float] | None = None,
) -> list[Sides]:
    """A share is the new server's part of the chances to fail: of each check, or else of all the requests."""
    has_cross_talk = _has_cross_talk(new) and _has_cross_talk(old)
    by_id: dict[tuple[str, str], list[Sides]] = {}
    for now, was, is_certain in paired(new, old):
        finding = now or was
        assert finding is not None
        share = (shares or {}).get(finding.check, overall_share)
        recheck = next((each for each in rechecks if (each.code, each.cause) == (finding.code, finding.cause)), None)
        if now is None:
            status, why = _only_on_old(finding, share)
        elif was is None:
            status, why = _only_on_new(now, recheck, share)
        else:
            status, why = _doubt(now, was, is_certain, recheck) or _on_both(now, was, share)
        is_wrong_text = now is not None and now.code == "corruption" and now.cause not in _OF_THE_COMPUTATION
        if status == "unconfirmed" and is_wrong_text and has_cross_talk:
            status, why = "shared", "both servers mix up replies, and now and then that hits a test request"
        ids, counts = (now.id if now else "", was.id if was else ""), (now.count if now else 0, was.count if was else 0)
        sides = Sides(status, finding.code, finding.cause, finding.severity, finding.title, *ids, *counts, why)
        by_id.setdefault(("new" if now else "old", finding.id), []).append(sides)
    # A finding that holds several faults is shown by the gravest of them.
    return [min(alike, key=_gravity) for alike in by_id.values()]


def _gravity(sides: Sides) -> tuple[bool, int, int]:
    return sides.severity != "error", _GRAVITY.index(sides.status), -sides.new_count


def _has_cross_talk(findings: list[Finding]) -> bool:
    return any((each.code, each.severity) == ("cross-talk", "error") for each in findings)


def _doubt(now: Finding, was: Finding, is_certain: bool, recheck: Recheck | None) -> tuple[Status, str] | None:
    """The status of two findings that look alike, where that proves little. None if they are one fault."""
    if now.severity != "error" or (is_certain and not is_blind(now)):
        return None
    if recheck is None:
        return "unconfirmed", f"the old server's {was.id} may be another fault; nothing that was seen tells them apart"
    if recheck.on_old[0] or (is_certain and recheck.on_new[1] and not recheck.on_new[0]):
        return None
    return "new" if recheck.on_new[0] >= RECURRENCES else "unconfirmed", _recheck_words(recheck)


def _on_both(now: Finding, was: Finding, share: float) -> tuple[Status, str]:
    count, old_count = now.count, was.count
    if now.checked and was.checked and now.check == was.check:
        count, old_count, share = now.in_load, was.in_load, now.checked / (now.checked + was.checked)
    is_rise = count * (1 - share) >= LEAST_RISE * old_count * share
    if now.severity == "error" and is_rise and chance_of_split(count, old_count, share) < _CHANCE_OF_RISE:
        return "new", f"it is more frequent: {count:,} times, against {old_count:,} on the old server"
    if now.severity == "error" and (why := second_fault(now, was)):
        return "new", why
    if (was.severity, now.severity) == ("warning", "error"):
        return "unconfirmed", "both servers showed it, but on the old one it is only a warning"
    return "shared", ""


def _only_on_old(was: Finding, share: float) -> tuple[Status, str]:
    if is_surely_new(was, 1 - share):
        return "gone", ""
    return "unconfirmed", "only the old server showed it, and too rarely to be sure that it is gone"


def _only_on_new(now: Finding, recheck: Recheck | None, share: float) -> tuple[Status, str]:
    if recheck is None:
        if is_surely_new(now, share):
            return "new", "the old server never showed it"
        return "unconfirmed", "only the new server showed it, and so rarely that chance explains that"
    (again, tried), (on_old, old_tried) = recheck.on_new, recheck.on_old
    is_new = again >= RECURRENCES or (not tried and old_tried >= CLEAN_TRIALS) or is_surely_new(now, share)
    return "new" if is_new and not on_old else "unconfirmed", _recheck_words(recheck)


def _recheck_words(recheck: Recheck) -> str:
    (again, tried), (on_old, old_tried) = recheck.on_new, recheck.on_old
    words = f"sent again, its traffic showed it {on_old} of {old_tried} times on the old server"
    return words + (f", and {again} of {tried} times on the new one" if tried else "; the new one stayed down")
