"""A reply's tokens beside the scores that the same tokens got as a prompt.

The two lists are lined up by position, and so go on past a token that a second generation would not have chosen. The
standalone script holds a copy of this, so only Python 3.9, its standard library and `pair.py` may be used.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from statistics import median

from loadchaos.judge.pair import LIKELY, Token

_FAR = 50.0
"""A token that was ruled out has a logprob of -9999 or so, which says no more than this distance does."""
_MARKUP = re.compile(r"\s*(<.*>|\[/?[A-Z_]+\])\s*")
_ROUNDING = 1e-4
_FINEST_STEP, _USUAL_STEP, _TIED_SHARE = 1 / 64, 0.25, 0.1
"""A larger step than the usual one of bfloat16 is believed only if this share of the positions has a tie."""


def is_markup(text: str) -> bool:
    """A control token, such as the one that ends a reply. Some servers spell those as nothing."""
    return not text or _MARKUP.fullmatch(text) is not None


def is_reported(token: Token) -> bool:
    """Some servers give a drafted token the logprob 0 and no alternatives."""
    return token.logprob is not None and (token.logprob != 0 or bool(token.top))


def shifts(decoded: list[Token], scored: list[Token]) -> dict[int, float]:
    """For each position, the largest change in the logprob of the chosen token, or of a likely one."""
    found = {}
    for position, (first, second) in enumerate(zip(decoded, scored)):  # noqa: B905
        if first.logprob is not None and second.logprob is not None and is_reported(first):
            changes = [
                abs(ours - theirs) for ours, theirs in _alternatives(first, second) if max(ours, theirs) > LIKELY
            ]
            found[position] = min(_FAR, max([abs(first.logprob - second.logprob), *changes]))
    return found


def masked_shifts(decoded: list[Token], scored: list[Token]) -> dict[int, float]:
    """The same where a grammar has ruled tokens out, as a prompt's scores never have.

    That raises the logprobs of all the other tokens by one amount. So the chosen one cannot have fallen, and its lead
    over an alternative cannot have changed.
    """
    found = {}
    for position, (first, second) in enumerate(zip(decoded, scored)):  # noqa: B905
        if first.logprob is None or second.logprob is None or not is_reported(first):
            continue
        rise = first.logprob - second.logprob
        allowed = [(ours, theirs) for ours, theirs in _alternatives(first, second) if ours > -_FAR]
        # Both tokens' noise is in a lead, so half of its change is what one logprob moved.
        changes = [abs(ours - theirs - rise) / 2 for ours, theirs in allowed]
        found[position] = min(_FAR, max([0.0, -rise, *changes]))
    return found


def _alternatives(first: Token, second: Token) -> list[tuple[float, float]]:
    """The two logprobs of each other token that both lists have. The lists may spell bytes and markup differently."""
    return [
        (logprob, second.top[text])
        for text, logprob in first.top.items()
        if text in second.top and text not in (first.text, second.text) and text.strip() and "\ufffd" not in text
    ]


def margins(
    tokens: list[Token], presence: float = 0.0, frequency: float = 0.0, *, may_skip_end: bool = False
) -> dict[int, float]:
    """For each position, how far its token lies under the best one, after the request's penalties.

    With `may_skip_end`, the request has told the server not to end, so it may pass over a control token.
    """
    found: dict[int, float] = {}
    counts: Counter[str] = Counter()

    def penalized(text: str, logprob: float) -> float:
        return logprob - frequency * counts[text] - presence * min(1, counts[text])

    for position, token in enumerate(tokens):
        rivals = {text: logprob for text, logprob in token.top.items() if not (may_skip_end and is_markup(text))}
        if presence or frequency:
            # Tokens that are spelled alike cannot be counted apart.
            rivals = {text: logprob for text, logprob in rivals.items() if text and "\ufffd" not in text}
        if rivals and token.logprob is not None and not ((presence or frequency) and token.is_ambiguous):
            best = max(penalized(text, logprob) for text, logprob in rivals.items())
            found[position] = min(_FAR, max(0.0, best - penalized(token.text, token.logprob)))
        counts[token.text] += 1
    return found


def step_of(tokens: list[Token]) -> float:
    """The step between the values that the server's logits can take; 0 if it is too fine to show.

    In bfloat16 that is 1/8 for a logit of 20, and 8 for one of 1,000. The least noise can move a logit by a whole
    step. A step shows as ties among the likeliest tokens, and as gaps that are all its multiples.
    """
    steps, listed, tied = [], 0, 0
    for token in tokens:
        values = sorted(token.top.values())
        gaps = [higher - lower for lower, higher in zip(values, values[1:])]  # noqa: B905, RUF007
        listed += bool(gaps)
        tied += 0 in gaps
        smallest = min((gap for gap in gaps if gap > _ROUNDING), default=0.0)
        if smallest and len(gaps) > 1:
            steps.append(_largest_step(gaps, 2.0 ** round(math.log2(smallest))))
    step = median(steps) if steps else 0.0
    return step if step <= _USUAL_STEP or tied >= _TIED_SHARE * listed else 0.0


def _largest_step(gaps: list[float], step: float) -> float:
    """The largest power of two, up to this one, of which all the gaps are multiples."""
    while step >= _FINEST_STEP:
        if all(abs(math.remainder(gap, step)) < _ROUNDING for gap in gaps):
            return step
        step /= 2
    return 0.0
