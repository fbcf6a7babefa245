"""Which relations one witness is held to, and which of them it breaks.

A broken relation (`judge/relations.py`) is a sign of corruption. Not every relation suits every witness: only a seeded
one can lose its seed, and a text is compared only where logprobs cannot tell more. A witness is held to every relation
that `_applies` does not rule out.
"""

from dataclasses import dataclass, field, replace

from loadchaos.data.events import Witness
from loadchaos.data.exchange import Exchange
from loadchaos.judge import relations
from loadchaos.judge.deviation import output_of
from loadchaos.judge.noise import Spread
from loadchaos.judge.pair import Output, Pair
from loadchaos.traffic.witnesses import PENALTY

Sign = relations.Relation
SIGNS = tuple(relations.RELATIONS.values())
"""The first that a witness shows explains the later ones."""
LOGPROBS, CHANGED = relations.same_logprobs, relations.same_text
LOST_FACT, LOST_SEED = relations.same_facts, relations.same_draws
EXPLAINED_BY: dict[Sign, tuple[Sign, ...]] = {
    LOGPROBS: (LOST_FACT,),
    LOST_FACT: (LOGPROBS,),
    relations.same_penalties: (relations.same_sampling,),
    CHANGED: SIGNS,
}
"""Once one of the others is a finding, a witness that shows this sign counts towards it, and makes no second one."""


@dataclass(frozen=True)
class Habits:
    """What the server did for every reference, and so is held to."""

    is_greedy: bool
    recalls: bool
    repeats_logprobs: bool = True
    """False once its logprobs have varied even with no other load. Facts and texts are then compared instead."""


@dataclass
class Comparison:
    shift: float | None = None
    signs: dict[Sign, str] = field(default_factory=dict)
    """Each sign that the witness could have shown, with what was seen if it did."""
    of_answer: set[Sign] = field(default_factory=set)
    """The signs by which a wrong answer would have shown, as against wrong reasoning."""


def answer_of(witness: Witness, exchange: Exchange) -> str:
    """Empty if the reply ended inside its reasoning."""
    choice = exchange.reply.first
    # Where the prompt opens the think block, a cut text with no tag is taken for reasoning. This request had none.
    if witness.reasoning == "off" and choice.think_tags == ("", ""):
        return choice.content_as_sent
    # A parser may return the header of a channel as content, if the limit cuts it.
    if witness.reasoning == "cut" and choice.finish == "length":
        return ""
    return choice.content if choice.reached_answer else ""


def _compare_facts(witness: Witness, exchange: Exchange) -> str | None:
    """A witness lists its facts, so it needs no reference for this."""
    choice, answer = exchange.reply.first, answer_of(witness, exchange)
    has_thought = witness.reasoning == "whole" or (bool(choice.reasoning) and not answer)
    reply = Output(content=answer, refusal=choice.refusal, is_answer_cut=has_thought and choice.finish == "length")
    return LOST_FACT.compare(Pair(Output(), reply, facts=witness.facts))


def recalls(witness: Witness, exchange: Exchange) -> bool | None:
    """None if the reply had no chance to: the model declined, or its reasoning left too little room."""
    seen = _compare_facts(witness, exchange)
    if seen is None:
        return None
    return seen == relations.HOLDS


def spread_of(witness: Witness, reference: Exchange | None) -> Spread:
    if witness.reasoning == "whole":
        return "reasoning"
    # Where the model had no real choice at any token, noise in the logits barely moves the logprobs.
    if reference and all(token.is_sure for token in output_of(reference).logprobs if token.top):
        return "sure"
    return "unsure"


def compare(
    witness: Witness, reference: Exchange | None, exchange: Exchange, habits: Habits, limit: float
) -> Comparison:
    old, new = output_of(reference) if reference else Output(), output_of(exchange)
    if not habits.repeats_logprobs:
        # The tokens still show how they are spelled, but without their alternatives no shift is measured.
        old = replace(old, logprobs=[token._replace(top={}) for token in old.logprobs])
    pair = Pair(old, new, limit, PENALTY, blanks_count=True)
    has_answer = reference is not None and bool(answer_of(witness, reference))
    is_answer_compared = has_answer and (witness.reasoning == "off" or pair.same_reasoning)
    logprobs_show_answer = is_answer_compared and (witness.reasoning == "off" or pair.reaches_answer)

    found = Comparison(pair.shift)
    for sign in SIGNS:
        if not _applies(sign, witness, reference, pair, habits):
            continue
        if sign is CHANGED and not _needs_text(witness, found, is_answer_compared):
            continue
        seen = _compare_facts(witness, exchange) if sign is LOST_FACT else sign.compare(pair)
        if seen is None:
            continue
        if sign is LOST_FACT or (sign is LOGPROBS and logprobs_show_answer) or (sign is CHANGED and is_answer_compared):
            found.of_answer.add(sign)
        found.signs[sign] = seen
    shown = [sign for sign, seen in found.signs.items() if seen]
    for explained in shown[1:]:
        del found.signs[explained]
    return found


def _applies(sign: Sign, witness: Witness, reference: Exchange | None, pair: Pair, habits: Habits) -> bool:
    if sign is relations.same_sampling:
        return habits.is_greedy and witness.kind in ("facts", "script")
    if sign is LOST_FACT:
        return habits.recalls and _is_held_to_facts(witness, reference, pair)
    if reference is None:
        return False
    if sign is relations.same_penalties:
        return habits.is_greedy and witness.kind == "penalized"
    if sign is LOST_SEED:
        return witness.kind == "seeded"
    return True


def _is_held_to_facts(witness: Witness, reference: Exchange | None, pair: Pair) -> bool:
    if reference and not recalls(witness, reference):
        return False
    # Noise sends long reasoning down another path, after which only the facts can be compared.
    if witness.reasoning == "whole" or reference is None:
        return witness.kind == "facts"
    # With logprobs in hand, a changed fact is either a shift or a near tie.
    return pair.shift is None


def _needs_text(witness: Witness, so_far: Comparison, is_answer_compared: bool) -> bool:
    """Noise changes texts, so they are compared only where the earlier relations have left something unseen."""
    if witness.kind == "seeded":
        return LOST_SEED not in so_far.signs
    if so_far.shift is None:
        return True
    return is_answer_compared and LOGPROBS not in so_far.of_answer
