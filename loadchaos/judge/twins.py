"""How `expect.same` holds a step's reply against that of its twin, or against the scores that it got as a prompt.

The standalone script holds a copy of this, so only Python 3.9, its standard library and what it copies too may be used.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from loadchaos.judge.pair import Output, Pair, Token, common_length
from loadchaos.judge.relations import HOLDS, RELATIONS, both_texts
from loadchaos.judge.rescoring import margins, masked_shifts, shifts

BY_SCORES = ("logprobs", "text", "penalties")
"""What the scores of a reply can tell."""


class Terms(NamedTuple):
    """What a request does to the choice of its tokens, and to their count."""

    is_greedy: bool
    is_masked: bool
    presence_penalty: float
    frequency_penalty: float
    ignores_eos: bool
    hides_tokens: bool
    penalty: float
    """The step by which its penalties move a token; 0 if there is no single one."""


def against_twin(same: str, pair: Pair, terms: Terms) -> str | None:
    """Like a relation, it returns what it saw, `HOLDS`, or None if it cannot tell."""
    pair = replace(
        pair, blanks_count=same == "detokenizer", hides_tokens=terms.hides_tokens and not pair.reply.token_ids
    )
    pair = replace(pair, has_stops=terms.is_masked)
    if same == "sampling" and pair.within:
        # A fault that needs no load is in the twin too, so the reply is held to its own logprobs.
        return against_scores(same, [], pair.reply.logprobs, pair.within, terms._replace(is_masked=False))
    if same != "text" or not pair.within or pair.same_text:
        return RELATIONS[same].compare(pair)
    if pair.parting is None:
        return None
    position, lead = pair.parting
    if lead <= pair.within:
        return HOLDS
    return f"token {position + 1} lies {lead:.3g} or more under the best: {both_texts(pair)}"


def lined_up(reply: Output, scored: list[Token], *, by_ids: bool) -> tuple[list[Token], list[Token]]:
    """The reply's own logprobs, and the scores of the same tokens. A text may have been split into other tokens."""
    if by_ids:
        # With some logprobs left out, the others could not be lined up.
        has_all = reply.is_capped or len(reply.logprobs) == len(reply.token_ids)
        return reply.logprobs if has_all else [], scored
    if reply.logprobs:
        count = common_length([token.text for token in reply.logprobs], [token.text for token in scored])
        return reply.logprobs, scored[:count]
    spelled = ""
    for count, token in enumerate(scored):
        spelled += token.text
        if not token.text or not reply.content.startswith(spelled):
            return [], scored[:count]
    return [], scored


def against_scores(same: str, own: list[Token], scored: list[Token], within: float, terms: Terms) -> str | None:
    if same != "logprobs":
        if terms.is_masked or not terms.is_greedy:
            return None
        sizes = margins(scored, terms.presence_penalty, terms.frequency_penalty, may_skip_end=terms.ignores_eos)
    elif terms.is_masked:
        sizes = masked_shifts(own if terms.is_greedy else [token._replace(top={}) for token in own], scored)
    else:
        sizes = shifts(own, scored)
    if not sizes:
        return None
    worst = max(sizes, key=sizes.__getitem__)
    if sizes[worst] <= within:
        return HOLDS
    how = f"has a logprob that moved by {sizes[worst]:.3g}"
    if same != "logprobs":
        how = f"lies {sizes[worst]:.3g} under the best"
    return f"token {worst + 1}, {scored[worst].text!r}, {how}, where noise explains {within:.2g}"
