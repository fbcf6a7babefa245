"""How much does a deviation weigh, and when do those of a run add up to a fault?

A deviation's weight is minus the logarithm of the chance that a healthy reply shows one like it. For logprobs, that
chance comes from a fixed model of the tail of noise, which is heavier than that of an FP8 cache, and which nothing
under load can change. The evidence is then what the heaviest few deviations weigh, less what it explains to have looked
at so many replies. So one gross deviation can be enough, and so can many slight ones.
"""

from collections.abc import Sequence
from math import lgamma, log

from loadchaos.data.verification import Deviation
from loadchaos.judge.noise import COARSE_LIMIT

WINDOW = 2000
"""Only so many of the latest replies are weighed, so that a fault which starts late in a night is not diluted."""
_PAST_THE_LIMIT, _USUAL_TOKENS = 0.04, 64
"""This share of healthy replies of that length may pass the limit. Each further limit's worth is e times as rare."""
_STRETCH = 32
"""The shifts within so many tokens are added up. A wrong block moves most of those after it, and noise moves few."""
_MOST_OF_A_SMALL_JUMP = 4.0
"""However fine a server's usual noise, one small jump weighs little: a router of experts can flip in any format."""
_PROOF, _DOUBT = log(1e5), log(1e3)
"""The odds against chance that make an error, and those that are worth the idle server's time."""
_GROWTH = 1.5
"""Each later window needs more, so that the chances of a false alarm add up to little however long the run is."""


def weight_of(deviation: Deviation, limit: float, tokens: int) -> float:
    if not deviation.sizes:
        return -log(deviation.chance)
    excess, _ = worst_stretch(deviation.sizes, limit)
    if not excess:
        return 0.0
    return max(0.0, excess - log(_PAST_THE_LIMIT * max(1, tokens / _USUAL_TOKENS)))


def worst_stretch(sizes: dict[int, float], limit: float) -> tuple[float, int]:
    """By how many limits the shifts of the worst stretch pass the limit in all, and the first of them that is large."""
    excesses = {
        position: min(size / limit - 1, max(_MOST_OF_A_SMALL_JUMP, size / COARSE_LIMIT - 1))
        for position, size in sizes.items()
        if size > limit
    }
    stretches = [[at for at in excesses if start <= at < start + _STRETCH] for start in excesses]
    worst = max(stretches, key=lambda stretch: sum(excesses[at] for at in stretch), default=[])
    large = max(excesses.values(), default=0) / 4
    first = min((at for at, excess in excesses.items() if excess >= large), default=0)
    return sum(excesses[at] for at in worst), first


def evidence_of(weights: Sequence[float], out_of: int, looked_at: int) -> tuple[float, int]:
    """The log odds against chance, and how many of the heaviest deviations give them.

    `out_of` replies could have shown these. `looked_at` is the number of such replies in the whole run.
    """
    best, count = 0.0, 0
    out_of = max(out_of, len(weights))
    for taken, weight in enumerate(sorted(weights, reverse=True), 1):
        ways_to_pick = lgamma(out_of + 1) - lgamma(taken + 1) - lgamma(out_of - taken + 1)
        odds = taken * weight - ways_to_pick - _GROWTH * log(max(1, looked_at / WINDOW))
        if odds > best:
            best, count = odds, taken
    return best, count


def proves(evidence: float) -> bool:
    return evidence >= _PROOF


def raises_doubt(evidence: float) -> bool:
    return evidence >= _DOUBT
