"""The table of relations: each way to hold a reply against a reference, written once.

A relation is a function of a `Pair`. It returns what it saw if the reply breaks the relation, `HOLDS` if the reply
keeps it, and None if this pair cannot tell. `expect.same`, the verification of replies and the standalone
script all call these functions, and differ only in how they come by a reference.

To add a relation, write one function under `@relation`, and call it in `checks/computation/comparison.py`. Its findings
can be shrunk once its name is in `data.op.Same`, which also offers it to scripts.

The standalone script gets a copy of the relation that it needs, with whatever that refers to. So only Python 3.9, its
standard library, `pair.py` and `rescoring.py` may be used.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from loadchaos.judge.pair import Output, Pair, Token, common_length
from loadchaos.judge.rescoring import is_markup

HOLDS = ""
"""What a relation returns for a reply that keeps it."""
TIE = 0.05
"""A greedy token may be this far below the top one, since the listed logprobs are rounded apart from the sampling."""
_RARE_TOKEN_NOISE = 4
"""A rare token's logprob may move this many times as far as those of the likely tokens."""
_COUNT_SLACK = 2
"""Servers differ on whether a token that ends a reply, or a cut character, is counted."""
_NOISELESS = 0.01
"""With logprobs this close, noise changes a seeded reply of 20 tokens in well under one case in ten."""
_FRAMING = re.compile(r"\s+|</?think>|\[/?THINK\]|\ufffd")
_FACT = re.compile(r"\d{3,}|[^\x00-\x7f\s]{2,}")
"""What a model cannot guess, and so must read from its prompt: a number, or a word in another script."""
_NEVER = 1e-11
"""No noise breaks such a relation, so that once is enough, however many replies were compared."""
_WORDS_AFTER_A_HOLE, _FAR_FROM_A_TIE = 8, 2.0
_QUOTED_CHARS, _QUOTED_BEFORE = 160, 60


@dataclass(frozen=True)
class Relation:
    cause: str
    """The cause of the `corruption` that breaks it, and its name in `expect.same`."""
    title: str
    promise: str
    tolerated: float | None
    """The share of a healthy server's replies that may break it; None if that must be measured on each server."""
    needs_greedy: bool
    """It says nothing of two replies from a model that refuses temperature 0."""
    compare: Callable[[Pair], str | None]


RELATIONS: dict[str, Relation] = {}


def relation(
    name: str, title: str, promise: str, *, tolerated: float | None, needs_greedy: bool = True
) -> Callable[[Callable[[Pair], str | None]], Relation]:
    def enter(compare: Callable[[Pair], str | None]) -> Relation:
        RELATIONS[name] = Relation(name, title, promise, tolerated, needs_greedy, compare)
        return RELATIONS[name]

    return enter


@relation("logprobs", "Replies are computed wrongly", "Logprobs move no more than batching explains.", tolerated=0)
def same_logprobs(pair: Pair) -> str | None:
    if pair.shift is None:
        return None
    if pair.shift <= pair.within:
        return HOLDS
    return (
        f"a likely token's logprob moved by {pair.shift:.3g} at token {pair.position + 1}, where batching "
        f"explains {pair.within:.2g}; the text is {'the same' if pair.same_text else 'another'}"
    )


@relation(
    "sampling",
    "Greedy requests get tokens that are not the likeliest",
    "Temperature 0 takes the top token.",
    tolerated=0.01,
)
def same_sampling(pair: Pair) -> str | None:
    if not pair.reply.logprobs or first_not_greedy(pair.reference):
        return None
    token = first_not_greedy(pair.reply)
    if token is None:
        return HOLDS
    return f"it chose {token.text!r}, though another token was likelier"


@relation(
    "penalties",
    "Requests with penalties get other tokens than they should",
    "A request's own penalties apply.",
    tolerated=0.005,
)
def same_penalties(pair: Pair) -> str | None:
    """Two greedy replies under one penalty may part only at tokens that noise can have swapped.

    Engines differ on which tokens they count, and on whether they list logprobs before the penalty or after it. In each
    case, two tokens tie only if their listed logprobs are a whole number of penalties apart.
    """
    if pair.shift is None or not pair.penalty:
        return None
    for old, new in zip(pair.reference.usable_logprobs, pair.reply.usable_logprobs):  # noqa: B905
        if old.is_ambiguous or old.logprob is None or new.logprob is None:
            break
        if old.text != new.text:
            from_a_tie = abs(math.remainder(old.logprob - new.logprob, pair.penalty))
            if from_a_tie > TIE + _RARE_TOKEN_NOISE * pair.shift:
                return _changed_text(pair)
            break
    return HOLDS


@relation(
    "length",
    "Replies are cut at another length than their limit",
    "Replies that one limit cuts have one length.",
    tolerated=1e-5,
    needs_greedy=False,
)
def same_length(pair: Pair) -> str | None:
    if pair.hides_tokens or any(
        output.finish != "length" or output.is_estimated for output in (pair.reference, pair.reply)
    ):
        return None
    if abs(pair.reference.tokens - pair.reply.tokens) <= _COUNT_SLACK:
        return HOLDS
    return f"`length` after {pair.reply.tokens} tokens, and after {pair.reference.tokens} in the reference"


@relation(
    "detokenizer", "The same tokens come out as another text", "The text follows from the tokens.", tolerated=_NEVER
)
def same_spelling(pair: Pair) -> str | None:
    if pair.same_tokens is False:
        return None
    old, new = _compared_parts(pair)
    if old == new:
        return HOLDS if any(old) else None
    if pair.same_tokens or _lacks_words(pair):
        return both_texts(pair)
    return None


@relation("ending", "The same reply ends in two ways", "`finish_reason` follows from the tokens.", tolerated=_NEVER)
def same_ending(pair: Pair) -> str | None:
    old, new = pair.reference, pair.reply
    if _stops_for_nothing(pair):
        return (
            f"`stop` after {new.tokens} tokens, where the reference has the same ones and goes on with no end in sight"
        )
    # A blank in place of the end token, just at the limit, would give the same trimmed text and another ending.
    is_same_untrimmed = (old.reasoning, old.content, old.calls) == (new.reasoning, new.content, new.calls)
    is_one_generation = pair.same_tokens or (pair.same_tokens is None and is_same_untrimmed and not pair.hides_tokens)
    if not is_one_generation or old.tokens != new.tokens or (old.calls and not pair.blanks_count):
        return None
    if old.finish == new.finish:
        return HOLDS
    return f"`{new.finish}`, and `{old.finish}` in the reference, after the same {new.tokens} tokens"


@relation("usage", "The same request is counted in two ways", "`usage` follows from the tokens.", tolerated=_NEVER)
def same_usage(pair: Pair) -> str | None:
    old, new = pair.reference, pair.reply
    if old.is_estimated or new.is_estimated:
        return None
    gap = new.prompt_tokens - old.prompt_tokens
    # Some servers leave the tokens that came from the cache out of the count.
    if pair.counts_cached and min(abs(gap), abs(gap + new.cached_tokens - old.cached_tokens)) > _COUNT_SLACK:
        return f"{new.prompt_tokens} prompt tokens, and {old.prompt_tokens} in the reference"
    is_one_generation = pair.same_tokens or (pair.same_tokens is None and pair.same_text and not pair.hides_tokens)
    if is_one_generation and abs(new.tokens - old.tokens) > _COUNT_SLACK:
        return f"{new.tokens} tokens counted, and {old.tokens} for the same reply in the reference"
    return HOLDS


@relation(
    "stream",
    "A streamed reply differs from the whole one",
    "Streaming changes only how a reply is sent.",
    tolerated=None,
)
def same_both_ways(pair: Pair) -> str | None:
    return same_text.compare(pair)


@relation(
    "facts",
    "Replies get a fact of their prompt wrong",
    "A fact that the model recalls alone is recalled.",
    tolerated=0.005,
    needs_greedy=False,
)
def same_facts(pair: Pair) -> str | None:
    reply = pair.reply
    if not pair.facts or reply.refusal:
        return None
    if all(fact in reply.content for fact in pair.facts):
        return HOLDS
    if reply.is_answer_cut:
        return None
    return f"the prompt gives {' and '.join(pair.facts)}; the reply is {_quoted(reply.content)}"


@relation(
    "seed",
    "Seeded requests sample differently",
    "One seed and the same logprobs give the same tokens.",
    tolerated=0.01,
    needs_greedy=False,
)
def same_draws(pair: Pair) -> str | None:
    if pair.shift is None or pair.shift >= _NOISELESS:
        return None
    return _changed_text(pair)


@relation(
    "text",
    "Replies differ from those with no other load",
    "Replies change no more often than batching explains.",
    tolerated=None,
)
def same_text(pair: Pair) -> str | None:
    old, new = _compared_parts(pair)
    if not any(old):
        return None
    if old == new:
        return HOLDS
    return both_texts(pair)


STREAM = same_both_ways
COMPUTED_WRONGLY = (same_logprobs, same_facts, same_text)
"""These show the same faults, each where the ones before it cannot be read. Only they show a wrong answer."""


def first_not_greedy(output: Output) -> Token | None:
    """The first token that was chosen though another was clearly likelier."""
    for token in output.logprobs:
        if token.top and token.logprob is not None and max(token.top.values()) - token.logprob > TIE:
            return token
    return None


def facts_recalled(reference: Output, body: Any) -> tuple[str, ...]:
    """The facts of a request whose author has not listed them: those that the reference repeats from its body."""
    prompt = json.dumps(body, ensure_ascii=False)
    return tuple(fact for fact in _FACT.findall(reference.content) if fact in prompt)


def _compared_parts(pair: Pair) -> tuple[list[str], list[str]]:
    if pair.blanks_count:
        return pair.reference.parts, pair.reply.parts
    return _unframed(pair.reference), _unframed(pair.reply)


def _stops_for_nothing(pair: Pair) -> bool:
    """Whether the reply is the start of its reference, and ends where no end token was near the best."""
    old, new, listed = pair.reference, pair.reply, pair.reference.usable_logprobs
    ours: list[Any] = new.token_ids or [token.text for token in new.usable_logprobs]
    theirs: list[Any] = old.token_ids if new.token_ids else [token.text for token in listed]
    count = len(ours)
    if new.finish != "stop" or pair.has_stops or not 0 < count < len(listed) or theirs[:count] != ours:
        return False
    following = listed[count]
    if following.logprob is None or not following.top:
        return False
    # Some servers leave the end token out of both lists, and then it may have won a near tie.
    ends = [logprob for text, logprob in following.top.items() if is_markup(text)]
    return following.logprob - max([*ends, following.most_of_unlisted]) > _FAR_FROM_A_TIE


def _lacks_words(pair: Pair) -> bool:
    """Whether one text is the other with some words cut out, for the same count of tokens. No near tie does that."""
    old, new = pair.reference, pair.reply
    if old.is_estimated or new.is_estimated or (old.tokens, old.finish) != (new.tokens, new.finish):
        return False
    differing = [(one.split(), other.split()) for one, other in zip(old.parts, new.parts) if one != other]  # noqa: B905
    if len(differing) != 1 or pair.hides_tokens:
        return False
    shorter, longer = sorted(differing[0], key=len)
    start, missing = common_length(shorter, longer), len(longer) - len(shorter)
    if not missing or shorter[start:] != longer[start + missing :]:
        return False
    # One word may have taken the place of a blank or of an invisible token, and then the rest would seldom agree.
    return missing > 1 or len(shorter) - start >= _WORDS_AFTER_A_HOLE or old.reasoning != new.reasoning


def _unframed(output: Output) -> list[str]:
    parts = [_FRAMING.sub("", _unescaped(text)) for text in output.parts]
    # In a reply that was cut while the model reasoned, servers differ on which field that text belongs in.
    if output.finish == "length":
        return ["".join(parts)]
    return parts


def _unescaped(text: str) -> str:
    """A parser may write a call's arguments anew."""
    try:
        return json.dumps(json.loads(text), ensure_ascii=False, sort_keys=True) if text[:1] == "{" else text
    except (ValueError, RecursionError):
        return text


def _changed_text(pair: Pair) -> str:
    return HOLDS if pair.same_text else both_texts(pair)


def both_texts(pair: Pair) -> str:
    """Most of what the two have in common is left out, so that the quotations reach the difference."""
    first = 1 if pair.same_reasoning else 0
    new, old = (" ".join(filter(None, output.parts[first:])) for output in (pair.reply, pair.reference))
    start = common_length(new, old) - _QUOTED_BEFORE
    if start > 0:
        new, old = "…" + new[start:], "…" + old[start:]
    return f"{_quoted(new)}, against {_quoted(old)} in the reference"


def _quoted(text: str) -> str:
    if len(text) > _QUOTED_CHARS:
        text = text[: _QUOTED_CHARS - 1] + "…"
    return repr(text)
