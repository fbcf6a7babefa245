"""Gives each position of a planned reply a distribution, and picks the token from it.

The plan is what greedy decoding says. Once another token has been picked, the plan still gives the shape of the
sentences, but their words follow from the tokens so far.
"""

import math
import zlib
from bisect import bisect
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from random import Random
from typing import NamedTuple

from loadchaos.sim import words
from loadchaos.sim.request import Params
from loadchaos.sim.traits import Traits
from loadchaos.sim.words import Certainty, Token

_CANDIDATES = 20
_SHAPES = 512
_NARROWEST_LEAD = 0.02  # Noise of under half this size cannot change which token is first.
_NEAR_TIE_SHARE = 0.04
_JUMP_SHARE = 0.002


class Ranked(NamedTuple):
    """A token that was picked, and the most likely ones at its position."""

    text: str
    logprob: float
    top: tuple[tuple[str, float], ...]


@dataclass
class Decoder:
    params: Params
    traits: Traits
    state: int  # This is a hash of the weights, the prompt and the tokens so far.
    rng: Random
    temperature: float
    position: int = 0
    diverged: bool = False
    batch_shape: int = 0  # This stands for all that changes the arithmetic. It is 0 when alone on a cold cache.
    wrong_kv: int = 0  # If the sequence reads a wrong KV block, this stands for what is in it.

    def pick(self, planned: Token) -> tuple[Token, Ranked | None]:
        noise_matters = self.batch_shape > 0 and self.traits.noise >= _NARROWEST_LEAD / 2
        ranked = None
        if self.temperature or self.wrong_kv or noise_matters or self.params.logprobs is not None:
            token, ranked = self._draw(planned, noise_matters)
        else:
            token = self._candidate(planned, 0) if self.diverged else planned
        self.state = hash((self.state, zlib.crc32(token.text.encode())))
        self.position += 1
        return token, ranked

    def _draw(self, planned: Token, noise_matters: bool) -> tuple[Token, Ranked | None]:
        params = self.params
        certainty = planned.certainty if params.plain else "sure"
        logprobs = exact = _shape(certainty, self.state % _SHAPES)
        if self.batch_shape and (noise_matters or params.logprobs is not None):
            logprobs = _noisy(logprobs, self.traits, hash((self.state, self.batch_shape)))
        if self.wrong_kv:
            forgets = certainty == "fact" and not self.traits.logprobs
            logprobs = _corrupted(logprobs, self.wrong_kv, self.state, forgets)

        odds = logprobs if noise_matters or self.wrong_kv else exact
        if self.temperature and certainty in ("open", "likely"):
            weights = _cumulative(odds, self.temperature)
            index = bisect(weights, self.rng.random() * weights[-1])
        else:
            index = odds.index(max(odds))
        token = self._candidate(planned, index)
        if token.id in params.banned:
            token, index = planned, 0

        ranked = None if params.logprobs is None else self._ranked(planned, token, logprobs[index], logprobs)
        self.diverged |= index > 0
        return token, ranked

    def _candidate(self, planned: Token, index: int) -> Token:
        """The token that has this place in the exact distribution."""
        follows_plan = not (self.diverged and planned.certainty == "open")
        if follows_plan and not index:
            return planned
        if planned.certainty == "fact" and (digits := planned.text.strip()).isdecimal():
            other = str(int(digits) + index).zfill(len(digits))
            return Token(planned.text.replace(digits, other), planned.kind)
        word = words.common(self.state // _SHAPES + index)
        if follows_plan and word.text == planned.text:  # Place 0 is the planned token's, so its word is spare.
            word = words.common(self.state // _SHAPES)
        return word if planned.kind == "content" else Token(word.text, planned.kind)

    def _ranked(self, planned: Token, token: Token, logprob: float, logprobs: tuple[float, ...]) -> Ranked:
        if self.position % (self.traits.drafted + 1):
            return Ranked(token.text or token.name, 0.0, ())
        order = sorted(range(_CANDIDATES), key=logprobs.__getitem__, reverse=True)[: self.params.logprobs]
        listed = ((self._candidate(planned, index), logprobs[index]) for index in order)
        return Ranked(token.text or token.name, logprob, tuple((each.text or each.name, odds) for each, odds in listed))


@lru_cache(maxsize=4 * _SHAPES)
def _shape(certainty: Certainty, number: int) -> tuple[float, ...]:
    """The exact logprobs of the candidates, from the most likely down."""
    rng = Random(number)
    if certainty == "open":
        lead = rng.uniform(_NARROWEST_LEAD, 0.2) if rng.random() < _NEAR_TIE_SHARE else rng.uniform(0.5, 2.5)
    else:
        lead = rng.uniform(1.5, 2.5) if certainty == "likely" else rng.uniform(9, 12)
    gaps = (0, lead, *(rng.uniform(0.1, 1) for _ in range(_CANDIDATES - 2)))
    return _normalised([-behind for behind in accumulate(gaps)])


def _normalised(logits: list[float]) -> tuple[float, ...]:
    total = math.log(sum(map(math.exp, logits)))
    return tuple(min(0.0, logit - total) for logit in logits)


@lru_cache(maxsize=8 * _SHAPES)
def _cumulative(logprobs: tuple[float, ...], temperature: float) -> list[float]:
    best = max(logprobs)
    return list(accumulate(math.exp((logprob - best) / temperature) for logprob in logprobs))


def _noisy(logprobs: tuple[float, ...], traits: Traits, seed: int) -> tuple[float, ...]:
    rng, size = Random(seed), traits.noise
    if traits.noise_jumps and rng.random() < _JUMP_SHARE:
        size *= rng.uniform(2, 5)
    return _normalised([logprob + rng.uniform(-size, size) for logprob in logprobs])


def _corrupted(logprobs: tuple[float, ...], wrong_kv: int, state: int, forgets: bool) -> tuple[float, ...]:
    """At two positions in three the model is less sure: probability moves to the rest of the vocabulary."""
    rng = Random(hash((wrong_kv, state)))
    if rng.random() < 1 / 3:
        return logprobs
    drop = Random(wrong_kv).uniform(1.25, 2.75)
    shifted = [logprob - drop + rng.uniform(-0.25, 0.25) for logprob in logprobs]
    if forgets and rng.random() < 0.25:
        shifted[:2] = shifted[1], shifted[0]
    return tuple(shifted)
