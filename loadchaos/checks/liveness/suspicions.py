"""Held work that a repeat did not show to be ours. It is a warning, until the rest of the run rules out another client.

A race may be too rare to repeat. But it comes again, and always while we send. Another client's requests arrive at
any time, and so also while we send nothing.
"""

from msgspec.structs import replace

from loadchaos.data.finding import Symptom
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
_ENDLESS_CODES = ("degenerate", "runaway", "poisoned")
"""An engine with one of these errors has lost control of its sequences, and may strand one just once."""


def is_orphan_known(view: View) -> bool:
    """A warning is only a suspicion, which further probes may yet prove."""
    return ORPHAN in view.ledger.cases and view.ledger.cases[ORPHAN].severity == "error"


class Suspicions:
    def __init__(self, view: View) -> None:
        self._view = view
        self._times = 0
        self._could_not_repeat = False
        self._caveat_of_the_round = ""

    @property
    def is_open(self) -> bool:
        return self._could_not_repeat and not (self._view.baseline.shared or is_orphan_known(self._view))

    def weigh(self, symptom: Symptom, repeat: str) -> Symptom:
        """The symptom, as certain as the outcome of its repeat and the earlier suspicions make it."""
        if repeat not in _NOT_RULED_OUT:
            return symptom
        self._times += 1
        self._could_not_repeat |= repeat == "unseen"
        if recurrence := self._recurrence():
            return replace(symptom, seen=f"{symptom.seen}. {recurrence}, and no request came while we sent none")
        caveat = f". {_NOT_RULED_OUT[repeat]}"
        if symptom.code == "orphan":
            self._caveat_of_the_round = caveat
        return replace(symptom, seen=symptom.seen + caveat, confidence="hint")

    def end_round(self) -> None:
        view, ledger = self._view, self._view.ledger
        caveat, self._caveat_of_the_round = self._caveat_of_the_round, ""
        if not caveat or ORPHAN not in ledger.cases or is_orphan_known(view):
            return
        errors = [case.finding for case in ledger.cases.values() if case.severity == "error"]
        codes = {error.code for error in errors if error.last_at >= view.round.began.at}.intersection(_ENDLESS_CODES)
        if codes:
            case = ledger.cases[ORPHAN]
            case.finding.seen = case.finding.seen.removesuffix(caveat)
            ledger.rule(case, "error", f"It did not come again, but began in the round of a `{min(codes)}` error.")

    def _recurrence(self) -> str:
        """How the held work came again; empty unless that rules out another client."""
        view = self._view
        # Without a gauge of running requests, another client's arrivals would not show.
        if not view.gauges_show("live-gauge") or view.gauges.occupancy.has_seen_an_arrival:
            return ""
        if self._times > 1 and view.gauges.stuck:
            return "It piles up on work that was held earlier in the run"
        if self._times >= _TIMES_TO_RECUR:
            return f"Work was held {self._times} times in this run"
        return ""
