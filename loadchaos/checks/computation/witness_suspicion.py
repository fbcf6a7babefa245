"""When do deviations become a suspicion, and what do repeats with no other load make of it?

Healthy servers deviate too, so one deviation proves nothing. `weigh` counts the recent witnesses that show a sign, and
raises a suspicion if they are more than noise explains. The deviating requests are then repeated with no other load.
If the repeats vary as well, the server is excused. If they agree with each other, the load caused the deviations, and
`needs_of` says which condition all of those had met.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import ceil

from loadchaos.checks.computation.witness_conditions import CACHE_HIT, CANCEL, CONDITIONS, RETRY
from loadchaos.checks.computation.witness_signs import CHANGED, LOGPROBS, LOST_FACT, Sign
from loadchaos.data.events import Witness
from loadchaos.data.exchange import Exchange
from loadchaos.data.finding import Symptom
from loadchaos.data.stats import at_least
from loadchaos.judge import noise
from loadchaos.judge.check import Occurrence

WINDOW = 400
"""Only so many of the latest witnesses are weighed, so that a fault which starts late in a night is not diluted."""
LEAST_PROMPTS = 3
"""Numerical noise depends on the prompt, so one prompt may deviate again and again on a healthy server."""
LEAST_REPEATS = 10
_CLEAN_REPEATS, _MOST_REPEATS = 5, 100
"""Alone, enough repeats are sent to expect five deviations at the rate seen under load."""
_EXCUSING_SHARE = 1 / 3
"""Load is not the cause if repeats with no load deviate at this share of the rate under load, or of one in two."""
_TITLE_CHANCE, _IDENTITY_CHANCE = 0.05, 0.001
"""A condition is needed if the deviants would all meet it this rarely by chance. Telling faults apart takes more."""
_NEARLY_ALL = 0.9
"""One deviant in ten may be noise, or may have read what another left in the cache."""
_REASONING = "whole", "cut"
"""The groups of the witnesses that think. They may be few, and the only ones that a fault hits."""


@dataclass(eq=False)
class Seen:
    """One witness under load."""

    witness: Witness
    shift: float | None
    limit: float
    signs: dict[Sign, bool]
    conditions: set[str]
    """Those that it may have met."""
    occurrence: Occurrence | None = None
    """This and the fields below are set only where it deviates."""
    named: Symptom | None = None
    """What a check of single replies makes of the deviation."""
    words_in_common: int = 0

    @property
    def ratio(self) -> float:
        return (self.shift or 0) / self.limit

    def is_in(self, group: str) -> bool:
        return not group or group in self.conditions or group == self.witness.reasoning


@dataclass
class Suspicion:
    """More deviations than noise explains. It becomes an error once the server proves repeatable alone."""

    sign: Sign
    group: str
    """The condition, or the kind of reasoning, of the witnesses that were weighed; empty for all of them."""
    deviants: list[Seen]
    out_of: int
    """The witnesses of the group, up to the last that deviated."""
    clean_since: int = 0
    """The witnesses of the group after the last that deviated."""
    repeats: int = 0
    unrepeatable: int = 0
    """Of the repeats with no other load, those that differed from the first one."""
    new_prompts: int = 0
    new_wrong: int = 0
    """Of the witnesses with new facts that were sent alone, those that got one wrong."""
    anchors: dict[tuple[int, str], tuple[Exchange, bool]] = field(default_factory=dict)
    """The first repeat of each witness in each scenario, and whether it deviated."""
    wrong_alone: Counter[str] = field(default_factory=Counter)
    """By scenario, the witnesses that were right as references and are wrong now."""
    asked_at_count: int = 0
    """How many deviants there were when they were last repeated. Only a further one is worth more repeats."""

    def add(self, seen: Seen) -> None:
        if seen.signs.get(self.sign):
            self.deviants = [*self.deviants[-WINDOW:], seen]
            self.out_of, self.clean_since = self.out_of + self.clean_since + 1, 0
        elif self.sign in seen.signs and seen.is_in(self.group):
            self.clean_since += 1

    @property
    def rate(self) -> float:
        return len(self.deviants) / self.out_of

    @property
    def needed(self) -> int:
        return max(LEAST_REPEATS, min(_MOST_REPEATS, ceil(_CLEAN_REPEATS / self.rate)))

    @property
    def new_prompts_needed(self) -> int:
        """With a new prompt or new reasoning, the model itself may get a fact wrong. A repeat would not show that."""
        is_new = any(seen.witness.id < 0 or seen.witness.reasoning == "whole" for seen in self.deviants)
        if self.sign is not LOST_FACT or not is_new or self.wrong_alone["cold"]:
            return 0
        return max(0, self.needed - self.new_prompts)

    @property
    def varies_alone(self) -> bool:
        return self._excuses(self.unrepeatable, self.repeats)

    @property
    def is_the_models_own(self) -> bool:
        return not self.wrong_alone["cold"] and self._excuses(self.new_wrong, self.new_prompts)

    def _excuses(self, wrong: int, sent: int) -> bool:
        return wrong > 0 and wrong >= _EXCUSING_SHARE * min(self.rate, 0.5) * sent

    @property
    def may_be_near_ties(self) -> bool:
        """A heavy load may flip near ties that a gentle one does not. Only texts that part early rule that out."""
        if self.sign is not CHANGED:
            return False
        for words, share in noise.NEAR_TIES:
            early = [seen for seen in self.deviants if seen.words_in_common < words]
            if _is_too_many(early, self.out_of, share, 1):
                return False
        return True


def weigh(sign: Sign, recent: Sequence[Seen], share: float, windows: float) -> Suspicion | None:
    """A fault that needs a rare condition would be lost among all witnesses, so each condition is weighed too.

    `share` of healthy witnesses may show the sign. For logprobs, that follows from the shifts themselves.
    """
    suspicions = []
    for group in ("", *CONDITIONS, *_REASONING):
        peers = [seen for seen in recent if sign in seen.signs and seen.is_in(group)]
        for deviants, tolerated in _tiers(sign, peers, share):
            if _is_too_many(deviants, len(peers), tolerated, windows):
                suspicions.append(Suspicion(sign, group, deviants, len(peers)))
    return max(suspicions, key=lambda suspicion: (len(suspicion.deviants), suspicion.rate), default=None)


def _tiers(sign: Sign, peers: list[Seen], share: float) -> Iterator[tuple[list[Seen], float]]:
    """Those of the peers that deviate, with the share of healthy witnesses that may."""
    deviants = [seen for seen in peers if seen.signs[sign]]
    if sign is not LOGPROBS:
        yield deviants, share
    elif deviants:
        ratios = [seen.ratio for seen in peers]
        is_capped = any(seen.limit >= noise.MOST_LIMIT for seen in deviants)
        for multiple, usual in noise.TAIL:
            tolerated = noise.tolerated_share(ratios, multiple, usual, is_capped=is_capped)
            yield [seen for seen in deviants if seen.ratio > multiple], tolerated


def _is_too_many(deviants: list[Seen], out_of: int, share: float, windows: float) -> bool:
    prompts = {seen.witness.id for seen in deviants}
    return len(prompts) >= LEAST_PROMPTS and noise.is_too_many(len(deviants), out_of, share, windows)


def _share_that_met(condition: str, witnesses: Sequence[Seen]) -> float:
    return sum(condition in seen.conditions for seen in witnesses) / max(1, len(witnesses))


def needs_of(suspicion: Suspicion, recent: Sequence[Seen]) -> list[str]:
    """The conditions that every deviant met, where enough witnesses without them were clean for that to tell."""
    deviants, peers = suspicion.deviants, [seen for seen in recent if suspicion.sign in seen.signs]
    needs = []
    for name in CONDITIONS:
        by_chance = _share_that_met(name, peers) ** len(deviants)
        if _share_that_met(name, deviants) == 1 and by_chance < _TITLE_CHANCE:
            needs.append(name)
    if suspicion.wrong_alone["warm"] and not suspicion.wrong_alone["cold"] and CACHE_HIT not in needs:
        needs.append(CACHE_HIT)
    if RETRY in needs and CANCEL in needs:
        needs.remove(CANCEL)  # A retry follows a cancel, so it says both.
    return needs


def proven_needs(sign: Sign, recent: Sequence[Seen]) -> dict[str, bool]:
    """True for a condition that the fault surely needs, and False for one without which it mostly came.

    The others are left out, so two runs of one fault may know more or less, but do not contradict each other. Any
    cancel nearby is left out too, since cancels come with the heavier rounds.
    """
    peers = [seen for seen in recent if sign in seen.signs]
    deviants = [seen for seen in peers if seen.signs[sign]]
    needs = {}
    for name in CONDITIONS:
        if name == CANCEL or len(deviants) < LEAST_PROMPTS:
            continue
        met = sum(name in seen.conditions for seen in deviants)
        by_chance = at_least(met, len(deviants), _share_that_met(name, peers))
        if met >= _NEARLY_ALL * len(deviants) and by_chance < _IDENTITY_CHANCE:
            needs[name] = True
        elif len(deviants) - met >= max(LEAST_PROMPTS, len(deviants) / 4):
            needs[name] = False
    return needs
