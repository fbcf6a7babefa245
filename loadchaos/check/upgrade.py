"""The findings of a new server and an old one that got the same requests. A rare fault may show on one by chance."""

from loadchaos.check.same_fault import is_same
from loadchaos.data.finding import Finding
from loadchaos.data.stats import chance_of_split
from loadchaos.data.upgrade import Recheck, Sides, Status

_CHANCE, _CHANCE_OF_RISE = 0.005, 0.0005
"""The accepted chances of calling a shared fault new, and of calling one more frequent. Most faults that a run sees
twice are shared, so the second is asked more often."""
LEAST_RISE = 2
"""A shared fault is a regression only if it has become this many times as frequent. Rates vary with the mix."""
RECURRENCES, CLEAN_TRIALS = 3, 5
"""A rare error is new once its traffic has brought it back this often, or the old server has survived it this often
while the new one stayed down. It must never show on the old one."""


def is_surely_new(finding: Finding, share: float) -> bool:
    """Whether an error that the old server never showed needs no further trial. A few rest on the whole run."""
    return not finding.traffic or chance_of_split(finding.count, 0, share) < _CHANCE


def counterpart(finding: Finding, others: list[Finding]) -> Finding | None:
    """An error is preferred to a warning, and the very same cause to another."""
    alike = [each for each in others if is_same(each, finding) or is_same(finding, each)]
    return max(alike, key=lambda each: (each.severity == "error", each.cause == finding.cause), default=None)


def side_by_side(new: list[Finding], old: list[Finding], rechecks: list[Recheck], share: float) -> list[Sides]:
    """`share` is the new server's part of all the requests that were answered."""
    found = []
    for now in new:
        was = counterpart(now, old)
        recheck = next((each for each in rechecks if (each.code, each.cause) == (now.code, now.cause)), None)
        status, why = _on_both(now, was, share) if was else _only_on_new(now, recheck, share)
        if (status, now.code) == ("unconfirmed", "corruption") and all(map(_has_cross_talk, (new, old))):
            status, why = "shared", "both servers mix up replies, and now and then that hits a test request"
        ids, counts = (now.id, was.id if was else ""), (now.count, was.count if was else 0)
        found.append(Sides(status, now.code, now.cause, now.severity, now.title, *ids, *counts, why))
    for was in old:
        if not counterpart(was, new):
            is_gone = is_surely_new(was, 1 - share)
            why = "" if is_gone else "only the old server showed it, and too rarely to be sure that it is gone"
            fields = was.code, was.cause, was.severity, was.title, "", was.id, 0, was.count
            found.append(Sides("gone" if is_gone else "unconfirmed", *fields, why))
    return found


def _has_cross_talk(findings: list[Finding]) -> bool:
    return any((each.code, each.severity) == ("cross-talk", "error") for each in findings)


def _on_both(now: Finding, was: Finding, share: float) -> tuple[Status, str]:
    is_rise = now.count * (1 - share) >= LEAST_RISE * was.count * share
    if now.severity == "error" and is_rise and chance_of_split(now.count, was.count, share) < _CHANCE_OF_RISE:
        return "new", f"it is more frequent: {now.count:,} times, against {was.count:,} on the old server"
    if (was.severity, now.severity) == ("warning", "error"):
        return "unconfirmed", "both servers showed it, but on the old one it is only a warning"
    return "shared", ""


def _only_on_new(now: Finding, recheck: Recheck | None, share: float) -> tuple[Status, str]:
    if recheck is None:
        if is_surely_new(now, share):
            return "new", "the old server never showed it"
        return "unconfirmed", "only the new server showed it, and so rarely that chance explains that"
    (again, tried), (on_old, old_tried) = recheck.on_new, recheck.on_old
    why = f"sent again, its traffic showed it {on_old} of {old_tried} times on the old server"
    why += f", and {again} of {tried} times on the new one" if tried else "; the new one stayed down"
    is_new = again >= RECURRENCES or (not tried and old_tried >= CLEAN_TRIALS) or is_surely_new(now, share)
    return "new" if is_new and not on_old else "unconfirmed", why
