"""Keeping what was done to a server out of the comparison of its figures.

While an action allows refusals, cuts or silence, the figures show the action and not the server, so that time is left
out. Other actions, such as a reset of the cache, colour the whole run. Two runs that did not get the same kinds of
action are therefore not judged.
"""

from bisect import bisect_left
from itertools import accumulate

from loadchaos.data.record import Record, RoundKind, TimeSlice
from loadchaos.judge.windows import covered_until


def undisturbed(record: Record, slices: list[TimeSlice]) -> list[TimeSlice]:
    """Those of these slices of the run in which no action allowed anything."""
    allowing = [window for window in record.run.windows if window.kind == "action" and window.terms.allows]
    starts = [window.start for window in allowing]
    # Windows may overlap, so each gets the latest end of all that have begun by then.
    reaches = list(accumulate(map(covered_until, allowing), max))
    kept = []
    for time_slice in slices:
        begun = bisect_left(starts, time_slice.end)
        if not begun or reaches[begun - 1] < time_slice.start:
            kept.append(time_slice)
    return kept


def unequal_actions(old: Record, new: Record, kinds: tuple[RoundKind, ...]) -> str:
    """How the actions in these kinds of round differ between the runs; empty if they do not."""
    in_old, in_new = _names(old, kinds), _names(new, kinds)
    differences = [
        f"only the {side} run had {', '.join(sorted(names))}"
        for side, names in (("old", in_old - in_new), ("new", in_new - in_old))
        if names
    ]
    if not differences:
        return ""
    return f"the actions differ ({'; '.join(differences)})"


def _names(record: Record, kinds: tuple[RoundKind, ...]) -> set[str]:
    rounds = [round for round in record.rounds if round.kind in kinds]
    names: set[str] = set()
    for window in record.run.windows:
        if window.kind != "action" or not window.took_effect or window.name in names:
            continue
        if any(round.start <= window.start < round.load_end for round in rounds):
            names.add(window.name)
    return names
