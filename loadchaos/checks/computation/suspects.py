"""The replies that deviated in one way, among all that could have, and what they add up to."""

from collections import Counter, deque
from dataclasses import dataclass, field

from loadchaos.checks.computation import evidence
from loadchaos.checks.computation.conditions import ACTION, CONDITIONS
from loadchaos.checks.computation.settlement import Disagreement, Outcome
from loadchaos.data.finding import SentOp
from loadchaos.data.verification import Deviation

_MOST_SUSPECTS = 100
_PER_PROMPT = 2
"""A prompt may repeat its own noise, so a witness counts only so often."""
_TO_CONFIRM = 3
"""Where it takes many slight deviations, so many of them are confirmed on the idle server, and stand for the rest."""
_MOST_TRIES = 2
_REASONING = "whole", "cut"
"""The witnesses that think may be few, and the only ones that a fault hits."""


@dataclass(eq=False)
class Suspect:
    subject: str
    """The key of its request, or the name of its witness."""
    disagreement: Disagreement
    tokens: int
    met: set[str]
    """The conditions that it may have met, and a witness's kind of reasoning."""
    traffic: list[SentOp] = field(default_factory=list)
    outcome: Outcome | None = None
    """Set once the idle server has confirmed it."""
    tries: int = 0

    @property
    def deviation(self) -> Deviation:
        """As much of it as the idle server has left."""
        return (self.outcome and self.outcome.deviation) or self.disagreement.deviation

    def weight(self, limit: float) -> float:
        return evidence.weight_of(self.deviation, limit, self.tokens)


@dataclass
class Weighed:
    evidence: float = 0.0
    heaviest: list[Suspect] = field(default_factory=list)
    """The suspects that give it."""

    @property
    def confirmed(self) -> list[Suspect]:
        return [suspect for suspect in self.heaviest if suspect.outcome]

    @property
    def is_confirmed(self) -> bool:
        return len(self.confirmed) >= min(len(self.heaviest), _TO_CONFIRM) > 0

    @property
    def to_settle(self) -> Suspect | None:
        if self.is_confirmed or not evidence.raises_doubt(self.evidence):
            return None
        unsettled = (suspect for suspect in self.heaviest if not suspect.outcome and suspect.tries < _MOST_TRIES)
        return min(unsettled, key=lambda suspect: suspect.tries, default=None)


class Suspects:
    def __init__(self) -> None:
        self.all: list[Suspect] = []
        self.peers: deque[set[str]] = deque(maxlen=evidence.WINDOW)
        """What each of the latest replies that could have deviated so had met."""
        self._compared = 0
        self._places: dict[Suspect, int] = {}
        self._standing: Weighed | None = None

    def add_peer(self, met: set[str]) -> None:
        self.peers.append(met)
        self._compared += 1

    def add(self, suspect: Suspect, limit: float) -> list[Suspect]:
        """Returns those that have dropped out, for their age or to bound the memory."""
        self._places[suspect] = self._compared
        kept, dropped = list[Suspect](), list[Suspect]()
        by_subject: Counter[str] = Counter()
        for each in sorted([*self.all, suspect], key=lambda each: -each.weight(limit)):
            by_subject[each.subject] += 1
            # One that is a doubt by itself stays until it is settled, however long the load goes on.
            alone, _ = evidence.evidence_of([each.weight(limit)], len(self.peers), self._compared)
            is_old = self._places[each] <= self._compared - evidence.WINDOW and not evidence.raises_doubt(alone)
            if is_old or by_subject[each.subject] > _PER_PROMPT or len(kept) == _MOST_SUSPECTS:
                dropped.append(each)
            else:
                kept.append(each)
        self.all = kept
        self._places = {each: self._places[each] for each in kept}
        self.changed()
        return dropped

    def remove(self, suspect: Suspect) -> None:
        self.all.remove(suspect)
        self.changed()

    def changed(self) -> None:
        self._standing = None

    def standing(self, limit: float) -> Weighed:
        if self._standing is not None:
            return self._standing
        weights = {suspect: suspect.weight(limit) for suspect in self.all}
        self._standing = self._weighed(weights)
        confirmed = sorted((weight for suspect, weight in weights.items() if suspect.outcome), reverse=True)
        if confirmed and not self._standing.is_confirmed:
            # Those that are confirmed may be proof already, if each heavier one counts as no more than they do.
            most = confirmed[:_TO_CONFIRM][-1]
            modest = self._weighed({suspect: min(weight, most) for suspect, weight in weights.items()})
            if modest.is_confirmed and evidence.proves(modest.evidence):
                self._standing = modest
        return self._standing

    def _weighed(self, weights: dict[Suspect, float]) -> Weighed:
        """A fault that needs a rare condition would be lost among all replies, so each condition is weighed too."""
        best, ranked = Weighed(), sorted(weights, key=lambda each: (-weights[each], not each.outcome))
        for group in ("", *CONDITIONS, ACTION, *_REASONING):
            members = [each for each in ranked if not group or group in each.met]
            if not members:
                continue
            out_of = sum(group in met for met in self.peers) if group else len(self.peers)
            odds, count = evidence.evidence_of([weights[each] for each in members], out_of, self._compared)
            if odds > best.evidence:
                best = Weighed(odds, members[:count])
        return best

    def rate(self) -> float:
        return len(self.all) / max(1, len(self.peers), len(self.all))
