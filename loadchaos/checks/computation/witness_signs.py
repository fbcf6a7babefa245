"""The ways in which one witness can depart from its reference, and how often a healthy server may show each."""

from dataclasses import dataclass, field

from loadchaos.checks.reply.sameness import NOISELESS
from loadchaos.data.events import Witness
from loadchaos.data.exchange import Exchange, clip
from loadchaos.judge.deviation import (
    deviation,
    first_not_greedy,
    is_beyond_a_tie,
    is_sure_throughout,
    length_gap,
    text_of,
)
from loadchaos.judge.noise import Spread
from loadchaos.traffic.witnesses import PENALTY


@dataclass(frozen=True)
class Sign:
    cause: str
    title: str
    promise: str
    tolerated: float | None
    """The share of healthy witnesses that may show it; None if only gentle load on this server can tell."""


LOGPROBS = Sign("logprobs", "Replies are computed wrongly", "Logprobs move no more than batching explains.", 0)
NOT_GREEDY = Sign(
    "sampling", "Greedy requests get tokens that are not the likeliest", "Temperature 0 takes the top token.", 0.01
)
OTHER_TEXT = Sign("detokenizer", "The same tokens come out as another text", "The text follows from the tokens.", 0.005)
LOST_FACT = Sign(
    "facts", "Replies get a fact of their prompt wrong", "A fact that the model recalls alone is recalled.", 0.005
)
LOST_SEED = Sign(
    "seed", "Seeded requests sample differently", "One seed and the same logprobs give the same tokens.", 0.08
)
LOST_PENALTY = Sign(
    "penalties", "Requests with penalties get other tokens than they should", "A request's own penalties apply.", 0.005
)
OTHER_LENGTH = Sign(
    "length",
    "Replies are cut at another length than their limit",
    "Replies that one limit cuts have one length.",
    0.002,
)
CHANGED = Sign(
    "text", "Replies differ from those with no other load", "Replies change no more often than batching explains.", None
)
SIGNS = (LOGPROBS, NOT_GREEDY, LOST_PENALTY, OTHER_LENGTH, OTHER_TEXT, LOST_FACT, LOST_SEED, CHANGED)
"""The first that a witness shows explains the later ones."""
COMPUTED_WRONGLY = (LOGPROBS, LOST_FACT, CHANGED)
"""These show the same faults, each where the ones before it cannot be read. Only they show a wrong answer."""
EXPLAINED_BY: dict[Sign, tuple[Sign, ...]] = {
    LOGPROBS: (LOST_FACT,),
    LOST_FACT: (LOGPROBS,),
    LOST_PENALTY: (NOT_GREEDY,),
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


def recalls(witness: Witness, exchange: Exchange) -> bool | None:
    """None if the reply had no chance to: the model declined, or its reasoning left too little room."""
    choice, answer = exchange.reply.first, answer_of(witness, exchange)
    if not witness.facts or choice.refusal:
        return None
    if all(fact in answer for fact in witness.facts):
        return True
    has_thought = witness.reasoning == "whole" or (bool(choice.reasoning) and not answer)
    return None if has_thought and choice.finish == "length" else False


def spread_of(witness: Witness, reference: Exchange | None) -> Spread:
    if witness.reasoning == "whole":
        return "reasoning"
    return "sure" if reference and is_sure_throughout(reference) else "unsure"


def _quoted(exchange: Exchange, *, answer_only: bool = False) -> str:
    reasoning, answer = text_of(exchange.reply.first)
    return repr(clip(answer if answer_only else reasoning + answer, 160))


def compare(
    witness: Witness, reference: Exchange | None, exchange: Exchange, habits: Habits, limit: float
) -> Comparison:
    found = _against_reference(witness, reference, exchange, habits, limit) if reference else Comparison()
    signs = found.signs
    if habits.is_greedy and witness.kind in ("facts", "script") and exchange.reply.first.logprobs:
        token = first_not_greedy(exchange)
        signs[NOT_GREEDY] = f"it chose {token.token!r}, though another token was likelier" if token else ""
    is_recalled = recalls(witness, exchange)
    if habits.recalls and is_recalled is not None and _is_held_to_facts(witness, reference, found):
        answer = repr(clip(answer_of(witness, exchange), 160))
        signs[LOST_FACT] = (
            "" if is_recalled else f"the prompt gives {' and '.join(witness.facts)}; the reply is {answer}"
        )
        found.of_answer.add(LOST_FACT)
    first = next((sign for sign in SIGNS if signs.get(sign)), None)
    found.signs = {sign: seen for sign, seen in signs.items() if sign is first or not seen}
    return found


def _is_held_to_facts(witness: Witness, reference: Exchange | None, found: Comparison) -> bool:
    if reference and not recalls(witness, reference):
        return False
    # Noise sends long reasoning down another path, after which only the facts can be compared.
    if witness.reasoning == "whole" or reference is None:
        return witness.kind == "facts"
    # With logprobs in hand, a changed fact is either a shift or a near tie.
    return found.shift is None


def _against_reference(
    witness: Witness, reference: Exchange, exchange: Exchange, habits: Habits, limit: float
) -> Comparison:
    found, signs, of_answer = deviation(reference, exchange), dict[Sign, str](), set[Sign]()
    shift = found.shift if habits.repeats_logprobs else None
    new, old = (_quoted(each, answer_only=found.same_reasoning) for each in (exchange, reference))
    changed = "" if found.same_text else f"{new}, against {old} with no other load"
    is_direct = witness.reasoning == "off" and bool(answer_of(witness, reference))
    is_answer_compared = is_direct or (found.same_reasoning and bool(answer_of(witness, reference)))
    if shift is not None:
        moved = (
            f"a likely token's logprob moved by {shift:.3g} at token {found.position + 1}, where batching "
            f"explains {limit:.2g}; the text is {'the same' if found.same_text else 'another'}"
        )
        signs[LOGPROBS] = moved if shift > limit else ""
        if is_direct or (is_answer_compared and found.reaches_answer):
            of_answer.add(LOGPROBS)
    if witness.kind == "penalized" and habits.is_greedy and shift is not None:
        signs[LOST_PENALTY] = changed if is_beyond_a_tie(reference, exchange, PENALTY, shift) else ""
    if (gap := length_gap(reference, exchange)) is not None:
        lengths = f"`length` after {exchange.row.tokens} tokens, and after {reference.row.tokens} with no other load"
        signs[OTHER_LENGTH] = lengths if gap else ""
    if found.same_tokens:
        signs[OTHER_TEXT] = changed
    is_past_logprobs = shift is None or (is_answer_compared and LOGPROBS not in of_answer)
    if witness.kind == "seeded" and shift is not None and shift < NOISELESS:
        signs[LOST_SEED] = changed
    elif (is_past_logprobs or witness.kind == "seeded") and any(text_of(reference.reply.first)):
        signs[CHANGED] = changed
        if is_answer_compared:
            of_answer.add(CHANGED)
    return Comparison(shift, signs, of_answer)
