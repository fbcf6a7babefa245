"""Held work that a repeat did not show to be ours. It is a warning, until the rest of the run rules out another client.

A race may be too rare to repeat. But it comes again, and always while we send. Another client's requests arrive at
any time, and so also while we send nothing.
"""

from collections.abc import Iterator

from loadchaos.data.codes import Code
from loadchaos.judge.check import (
    ErrorOf,
    LaterEvidence,
    Occurrence,
    Standing,
)
from loadchaos.judge.view import View

ORPHAN = "orphan", "idle"
_SETTLES_IT = "so it may be another client's work; a run on a server that nobody else can reach would settle it"
_NOT_RULED_OUT = {
    "released": f"Repeating our requests left nothing more behind, {_SETTLES_IT}",
    "unseen": f"It could not be tried again, {_SETTLES_IT}",
}
"""By the outcome of the repeat."""
_TIMES_TO_RECUR = 3
"""The silence that would show a client with a regular pause is kept only from the second time on."""
_ENDLESS_CODES: tuple[Code, ...] = ("degenerate", "runaway", "poisoned")
"""An engine with one of these errors has lost control of its sequences, and may strand one just once."""


class Suspicions:
    def __init__(self, view: View) -> None:
        self._view = view
        self._times = 0
        self._could_not_repeat = False
        self._has_one_in_this_round = False

    def is_open(self, standing: Standing) -> bool:
        return self._could_not_repeat and not (self._view.baseline.shared or standing.is_proven(ORPHAN))

    def weigh(self, occurrence: Occurrence, repeat: str, *, held_before: float) -> Occurrence:
        """The occurrence, as certain as the outcome of its repeat and the earlier suspicions make it."""
        if repeat not in _NOT_RULED_OUT:
            return occurrence
        self._times += 1
        self._could_not_repeat |= repeat == "unseen"
        recurrence = self._recurrence(held_before)
        if recurrence:
            occurrence.control = f"{recurrence}, and no request came while we sent none."
        else:
            occurrence.control, occurrence.excuse = f"{_NOT_RULED_OUT[repeat]}.", "other-clients"
            self._has_one_in_this_round |= occurrence.key == ORPHAN
        return occurrence

    def end_round(self) -> Iterator[LaterEvidence]:
        if self._has_one_in_this_round:
            self._has_one_in_this_round = False
            words = "It did not come again, but began in the round of a `{code}` error."
            yield LaterEvidence(ORPHAN, words, "error", given=ErrorOf(_ENDLESS_CODES, since=self._view.round.began.at))

    def _recurrence(self, held_before: float) -> str:
        """How the held work came again; empty unless that rules out another client."""
        view = self._view
        # Without a gauge of running requests, another client's arrivals would not show.
        if not view.gauges_show("live-gauge") or view.gauges.occupancy.has_seen_an_arrival:
            return ""
        if self._times > 1 and held_before:
            return "It piles up on work that was held earlier in the run"
        if self._times >= _TIMES_TO_RECUR:
            return f"Work was held {self._times} times in this run"
        return ""
