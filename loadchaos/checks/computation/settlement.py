"""What further computations on the idle server make of one disagreement.

Either of the two computations that disagreed may be the wrong one. One is confirmed as wrong if the further ones agree
with each other and not with it. Where they scatter, the position is unstable, and that much of the disagreement is
taken off. Scatter is an excuse only as far as something healthy explains it: a number format, or unlike replicas.
"""

from dataclasses import dataclass, field
from statistics import median
from typing import Literal

from msgspec.structs import replace

from loadchaos.apis import promises_of
from loadchaos.apis.sampling import sampling_of
from loadchaos.checks.computation.comparison import FACTS, SAMPLING, SEED, SPELLING, TEXT, compare
from loadchaos.checks.computation.facts import lost_fact
from loadchaos.data.events import Witness
from loadchaos.data.exchange import Exchange
from loadchaos.data.verification import Comparison, Deviation, Means
from loadchaos.judge.deviation import deviation as pair_of
from loadchaos.judge.noise import Floor
from loadchaos.judge.relations import STREAM

LEAST_REPEATS = 2
"""So many further computations must reach a position for anything to be said of it."""
_SAME_WAY_BY_CHANCE = 1e-4
"""The chance that the repeats of a healthy server fall into two camps by their streaming."""


@dataclass
class Disagreement:
    exchange: Exchange
    again: Exchange
    """For a witness with no reference, this is the reply itself."""
    deviation: Deviation
    witness: Witness | None = None
    repeats: list[Exchange] = field(default_factory=list)


@dataclass
class Outcome:
    result: Literal["confirmed", "noise", "settings", "varies", "undecided"]
    """`settings`: the request or the model has it so. `varies`: the server does not repeat itself even alone."""
    wrong: Exchange | None = None
    right: Exchange | None = None
    deviation: Deviation | None = None
    """What is left of it."""
    note: str = ""


class Settlement:
    def __init__(self, disagreement: Disagreement, means: Means, floor: Floor, *, is_one_engine: bool) -> None:
        self._case, self._means, self._floor, self._is_one_engine = disagreement, means, floor, is_one_engine
        self._scorings = [repeat for repeat in disagreement.repeats if repeat.op.scores_from]
        self._resends = [repeat for repeat in disagreement.repeats if not repeat.op.scores_from]
        self._sampling = sampling_of(disagreement.exchange.op)

    def noise(self) -> list[Comparison]:
        """What the idle server has shown of its own noise here. An exact repeat says nothing of its number format."""
        further = self._scorings or self._resends
        pairs = [(repeat, further[0]) for repeat in further[1:2]]
        if self._scorings:
            pairs += [(resend, self._scorings[0]) for resend in self._resends[:1]]
        comparisons = [self._compare(*pair) for pair in pairs]
        return [comparison for comparison in comparisons if comparison.largest_shift]

    def outcome(self) -> Outcome:
        deviation = self._case.deviation
        if deviation.sizes:
            return self._of_sizes()
        if deviation.cause == SPELLING.cause and self._case.again.op.scores_from:
            return self._of_misspelling()
        if len(self._resends) < LEAST_REPEATS:
            return Outcome("undecided")
        if deviation.cause == SAMPLING.cause:
            return self._of_sampling()
        if deviation.cause == FACTS.cause:
            return self._of_facts()
        return self._of_whole_replies()

    def is_wrong_only_warm(self, warm: Exchange) -> bool:
        return self._is_wrong(warm) and not any(map(self._is_wrong, self._resends))

    def _is_wrong(self, exchange: Exchange) -> bool:
        """Whether another reply to the request is as far from the further computations as the wrong one."""
        comparison, sizes = self._compare(exchange, (self._scorings or self._resends)[0]), self._case.deviation.sizes
        worst = max(sizes, key=sizes.__getitem__, default=0)
        return _size_at(comparison, worst, "") > max(self._floor.limit, sizes.get(worst, 0) / 2)

    def _compare(self, exchange: Exchange, again: Exchange) -> Comparison:
        return compare(exchange, again, self._means, self._floor.limit / 4)

    def _shown(self, exchange: Exchange, again: Exchange, cause: str) -> Deviation | None:
        return next((each for each in self._compare(exchange, again).deviations if each.cause == cause), None)

    @property
    def _may_hide_settings(self) -> bool:
        return self._sampling.is_masked or not self._sampling.has_no_hidden_penalty

    def _of_sizes(self) -> Outcome:
        case, further = self._case, self._scorings or self._resends
        if len(further) < LEAST_REPEATS:
            return Outcome("undecided")
        among_them = [self._compare(repeat, further[0]) for repeat in further[1:]]
        is_wild = not all(map(self._floor.may_be_noise, among_them))
        # Gauges may add up several replicas. A fault would not bring both computations back.
        if is_wild and (not self._is_one_engine or self._bear_out_both(further)):
            return Outcome("varies")
        is_reached = False
        for suspected in case.exchange, case.again:
            sizes = self._lasting_sizes(suspected, further, ignores_scatter=is_wild)
            is_reached |= bool(sizes)
            if not any(size > self._floor.limit for size in sizes.values()):
                continue
            outcome = self._confirmed(suspected, further[0], replace(case.deviation, sizes=sizes))
            if is_wild:
                outcome.note = "They also disagree with each other, by more than any number format explains."
            if suspected is case.exchange:
                return self._unless_reproduced(outcome, sizes)
            return outcome
        return Outcome("noise" if is_reached else "undecided")

    def _bear_out_both(self, further: list[Exchange]) -> bool:
        def agree(one: Exchange, other: Exchange) -> bool:
            shift = self._compare(one, other).largest_shift
            return shift is not None and shift <= self._floor.limit

        return all(any(agree(one, each) for each in further) for one in (self._case.exchange, self._case.again))

    def _lasting_sizes(
        self, suspected: Exchange, further: list[Exchange], *, ignores_scatter: bool
    ) -> dict[int, float]:
        """For each position that enough of the further computations reach, how far it stands apart from all of them."""
        cause, comparisons = self._case.deviation.cause, [self._compare(suspected, each) for each in further]
        if suspected.op.scores_from:
            cause = ""  # A scoring has no margins of its own, and is wrong only by its shifts.
        sizes = {}
        for position in self._case.deviation.sizes:
            values = [_size_at(each, position, cause) for each in comparisons if position < each.tokens]
            if len(values) >= LEAST_REPEATS:
                scatter = max(values) - min(values)
                sizes[position] = median(values) if ignores_scatter else max(0.0, min(values) - scatter)
        return sizes

    def _unless_reproduced(self, outcome: Outcome, sizes: dict[int, float]) -> Outcome:
        """Decoding alone may differ from a prefill in the same place. That excuses it up to a point."""
        case = self._case
        for resend in self._resends:
            is_same_reply = pair_of(resend, case.exchange).same_text
            if is_same_reply and self._may_hide_settings and case.deviation.cause == TEXT.cause:
                return Outcome("settings")
            if not self._scorings:
                continue
            alone = self._compare(resend, self._scorings[0])
            own = {each.position for each in alone.deviations if each.cause == SAMPLING.cause}
            again = {at for at, size in sizes.items() if at in own or _size_at(alone, at, "") >= size / 3}
            if again and not (self._may_hide_settings or self._floor.may_be_noise(alone)):
                outcome.note = "Decoding is as far from a prefill with no other load, so the fault needs none."
                return outcome
            sizes = {at: size for at, size in sizes.items() if at not in again}
            if not any(size > self._floor.limit for size in sizes.values()):
                return Outcome("settings" if self._may_hide_settings else "noise")
        outcome.deviation = replace(case.deviation, sizes=sizes)
        return outcome

    def _of_misspelling(self) -> Outcome:
        """Spelling a token takes no arithmetic, so there is no noise to rule out."""
        case = self._case
        spelled = [each for each in self._scorings if SPELLING.cause in self._compare(case.exchange, each).tested]
        if not spelled:
            return Outcome("undecided")
        if not all(self._shown(case.exchange, each, SPELLING.cause) for each in spelled):
            return Outcome("varies")
        right = next((each for each in self._resends if self._shown(case.exchange, each, SPELLING.cause)), spelled[0])
        return self._confirmed(case.exchange, right, case.deviation)

    def _of_sampling(self) -> Outcome:
        case = self._case
        shows_alone = any(self._shown(repeat, repeat, SAMPLING.cause) for repeat in self._resends)
        if shows_alone and self._may_hide_settings:
            return Outcome("settings")
        outcome = self._confirmed(case.exchange, self._resends[0], case.deviation)
        if shows_alone:
            outcome.note = "They pass over the likeliest token too, so the fault needs no load."
        return outcome

    def _of_facts(self) -> Outcome:
        case = self._case
        assert case.witness
        lost = [bool(lost_fact(case.witness, repeat)) for repeat in self._resends]
        if not any(lost):
            return self._confirmed(case.exchange, self._resends[0], case.deviation)
        if all(lost) and case.again is not case.exchange:
            return self._confirmed(case.again, self._resends[0], case.deviation)
        return Outcome("settings" if all(lost) else "varies")

    def _of_whole_replies(self) -> Outcome:
        case, cause = self._case, self._case.deviation.cause
        is_weak = cause in (TEXT.cause, SEED.cause)

        def differs(one: Exchange, other: Exchange) -> bool:
            if is_weak:
                return not pair_of(other, one).same_text
            return self._shown(one, other, cause) is not None

        is_steady = True
        for suspected in case.exchange, case.again:
            alike = self._sent_like(suspected)
            if len(alike) < LEAST_REPEATS:
                continue
            agree = not any(differs(repeat, alike[0]) for repeat in alike[1:])
            is_steady &= agree
            differing = [repeat for repeat in alike if differs(suspected, repeat)]
            # Unlike replicas may generate other tokens, but cannot make another reply of the same ones.
            is_enough = len(differing) == len(alike) if agree or is_weak else 2 * len(differing) >= len(alike)
            if is_enough and (agree or not is_weak):
                return self._confirmed(suspected, differing[0], case.deviation)
        if not is_steady:
            return Outcome("varies")
        ours, theirs = self._sent_like(case.exchange), self._sent_like(case.again)
        if ours and theirs and ours[0] is not theirs[0] and differs(ours[0], theirs[0]):
            streamed, whole = (ours, theirs) if promises_of(case.exchange.op).streamed else (theirs, ours)
            deviation = replace(case.deviation, cause=STREAM.cause, chance=_SAME_WAY_BY_CHANCE)
            return Outcome("confirmed", streamed[0], whole[0], deviation, "They differ by their streaming, each time.")
        return Outcome("noise")

    def _sent_like(self, exchange: Exchange) -> list[Exchange]:
        is_streamed = promises_of(exchange.op).streamed
        return [repeat for repeat in self._resends if promises_of(repeat.op).streamed == is_streamed]

    def _confirmed(self, wrong: Exchange, right: Exchange, deviation: Deviation) -> Outcome:
        case = self._case
        if wrong is case.again and case.witness:
            # A reference was computed before any load, so it is the server that has changed.
            note = "They agree with the wrong reply and not with the one from before the load, so the damage lasts."
            return Outcome("confirmed", case.exchange, case.again, deviation, note)
        return Outcome("confirmed", wrong, right, deviation)


def _size_at(comparison: Comparison, position: int, cause: str) -> float:
    """An empty cause stands for any."""
    sizes = (each.sizes.get(position, 0.0) for each in comparison.deviations if cause in ("", each.cause))
    return max(sizes, default=0.0)
