"""`expect.same`: a step of a script must be computed as its twin was, which is the same request sent earlier."""

import re
from collections.abc import Callable

from loadchaos.checks.reply.case import Case, Checks, Result
from loadchaos.data.exchange import Exchange, clip
from loadchaos.data.finding import Symptom
from loadchaos.data.op import Same
from loadchaos.judge.deviation import deviation, first_not_greedy, is_beyond_a_tie, length_gap, text_of
from loadchaos.traffic.witnesses import PENALTY

checks = Checks()

NOISELESS = 0.01
"""With logprobs this close, noise changes a seeded reply of 20 tokens in well under one case in ten."""
FRAMING = re.compile(r"\s+|</?think>|\[/?THINK\]")
FACT = re.compile(r"\d{3,}|[^\x00-\x7f\s]{2,}")
"""What a model cannot guess, and so must read from its prompt: a number, or a word in another script."""


def essence(exchange: Exchange) -> tuple[str, ...]:
    """In a reply that was cut while the model reasoned, servers differ on which field that text belongs in."""
    parts = [FRAMING.sub("", text) for text in text_of(exchange.reply.first)]
    return ("".join(parts),) if exchange.reply.first.finish == "length" else tuple(parts)


# Each comparison returns what it saw, an empty text if the two agree, or None if it could not tell.


def _logprobs(case: Case, twin: Exchange) -> str | None:
    found, limit = deviation(twin, case.exchange), case.exchange.op.expect.within
    if found.shift is None:
        return None
    moved = f"a likely token's logprob moved by {found.shift:.3g} at token {found.position + 1}"
    return f"{moved}, where {limit:g} is allowed" if found.shift > limit else ""


def _sampling(case: Case, twin: Exchange) -> str | None:
    if not case.exchange.reply.first.logprobs or first_not_greedy(twin):
        return None
    token = first_not_greedy(case.exchange)
    return f"it chose {token.token!r}, though another token was likelier" if token else ""


def _penalties(case: Case, twin: Exchange) -> str | None:
    if (shift := deviation(twin, case.exchange).shift) is None:
        return None
    return _both(case, twin) if is_beyond_a_tie(twin, case.exchange, PENALTY, shift) else ""


def _detokenizer(case: Case, twin: Exchange) -> str | None:
    found = deviation(twin, case.exchange)
    return None if not found.same_tokens else "" if found.same_text else _both(case, twin)


def _seed(case: Case, twin: Exchange) -> str | None:
    found = deviation(twin, case.exchange)
    return None if found.shift is None or found.shift >= NOISELESS else "" if found.same_text else _both(case, twin)


def _facts(case: Case, twin: Exchange) -> str | None:
    if case.was_cut(case.choices[0]) and case.ended_in_reasoning(case.choices[0]):
        return None
    if not (facts := [fact for fact in FACT.findall(twin.reply.first.content) if case.request_holds(fact)]):
        return None
    return "" if all(fact in case.exchange.reply.first.content for fact in facts) else _both(case, twin)


def _length(case: Case, twin: Exchange) -> str | None:
    gap = length_gap(twin, case.exchange)
    return None if gap is None else f"{case.exchange.row.tokens} tokens, against {twin.row.tokens}" * bool(gap)


def _text(case: Case, twin: Exchange) -> str | None:
    return None if not any(essence(twin)) else "" if essence(twin) == essence(case.exchange) else _both(case, twin)


def _both(case: Case, twin: Exchange) -> str:
    new, old = (repr(clip(" ".join(filter(None, text_of(each.reply.first))), 200)) for each in (case.exchange, twin))
    return f"{new}, against {old}"


_COMPARISONS: dict[Same, tuple[Callable[[Case, Exchange], str | None], str]] = {
    "logprobs": (_logprobs, "The same request gets the same logprobs, but for the noise of batching."),
    "sampling": (_sampling, "Temperature 0 takes the top token."),
    "penalties": (_penalties, "The same penalties give the same tokens, but for near ties."),
    "detokenizer": (_detokenizer, "The same tokens give the same text."),
    "seed": (_seed, "One seed and the same logprobs give the same text."),
    "facts": (_facts, "What one reply recalls of its prompt, the other recalls too."),
    "length": (_length, "Replies that one limit cuts have one length."),
    "text": (_text, "The same request gets the same text."),
}
NAME = "A step is computed as its twin was"


@checks.define(NAME, "corruption", "No script's step with `expect.same` could be compared with its twin.")
def _same_as_twin(case: Case) -> Result:
    same, twin = case.exchange.op.expect.same, case.twin
    # Replicas may differ in their hardware or their version.
    if not same or twin is None or twin.row.outcome != "completed" or twin.row.replica != case.exchange.row.replica:
        return None
    if case.baseline.why_not_greedy and same not in ("seed", "facts", "length"):
        return None
    compare, promise = _COMPARISONS[same]
    if not (seen := compare(case, twin)):
        return None if seen is None else []
    return [Symptom("corruption", same, "One request is computed in two ways", promise, seen, where="content")]
