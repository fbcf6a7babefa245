"""The ways in which one witness can depart from its reference, and how often a healthy server may show each."""

from dataclasses import dataclass

from loadchaos.check.reply.deviation import deviation, first_not_greedy, is_beyond_a_tie, length_gap, text_of
from loadchaos.check.reply.sameness import NOISELESS
from loadchaos.data.events import Witness
from loadchaos.data.exchange import Exchange, clip
from loadchaos.plan.witnesses import PENALTY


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


@dataclass(frozen=True)
class Habits:
    """What the server did for every reference, and so is held to."""

    is_greedy: bool
    recalls: bool


def recalls(witness: Witness, exchange: Exchange) -> bool:
    text = exchange.reply.first.content
    return all(fact in text for fact in witness.facts)


def _quoted(exchange: Exchange) -> str:
    return repr(clip("".join(text_of(exchange.reply.first)), 160))


def compare(
    witness: Witness, reference: Exchange | None, exchange: Exchange, habits: Habits, limit: float
) -> tuple[float | None, dict[Sign, str]]:
    """The shift of the witness's logprobs, and each sign that it could have shown, with what was seen if it did."""
    signs, shift = dict[Sign, str](), None
    if reference:
        shift, signs = _against_reference(witness, reference, exchange, habits, limit)
    if habits.is_greedy and witness.kind in ("facts", "script") and exchange.reply.first.logprobs:
        token = first_not_greedy(exchange)
        signs[NOT_GREEDY] = f"it chose {token.token!r}, though another token was likelier" if token else ""
    # With logprobs in hand, a changed fact is either a shift or a near tie.
    is_recalled_alone = recalls(witness, reference) if reference else witness.kind == "facts"
    if witness.facts and shift is None and habits.recalls and is_recalled_alone:
        wrong = f"the prompt gives {' and '.join(witness.facts)}; the reply is {_quoted(exchange)}"
        signs[LOST_FACT] = "" if recalls(witness, exchange) else wrong
    first = next((sign for sign in SIGNS if signs.get(sign)), None)
    return shift, {sign: seen for sign, seen in signs.items() if sign is first or not seen}


def _against_reference(
    witness: Witness, reference: Exchange, exchange: Exchange, habits: Habits, limit: float
) -> tuple[float | None, dict[Sign, str]]:
    found, signs = deviation(reference, exchange), dict[Sign, str]()
    changed = "" if found.same_text else f"{_quoted(exchange)}, against {_quoted(reference)} with no other load"
    if found.shift is not None:
        moved = (
            f"a likely token's logprob moved by {found.shift:.3g} at token {found.position + 1}, where batching "
            f"explains {limit:.2g}; the text is {'the same' if found.same_text else 'another'}"
        )
        signs[LOGPROBS] = moved if found.shift > limit else ""
    if witness.kind == "penalized" and habits.is_greedy and found.shift is not None:
        signs[LOST_PENALTY] = changed if is_beyond_a_tie(reference, exchange, PENALTY, found.shift) else ""
    if (gap := length_gap(reference, exchange)) is not None:
        lengths = f"`length` after {exchange.row.tokens} tokens, and after {reference.row.tokens} with no other load"
        signs[OTHER_LENGTH] = lengths if gap else ""
    if found.same_tokens:
        signs[OTHER_TEXT] = changed
    if witness.kind == "seeded" and found.shift is not None and found.shift < NOISELESS:
        signs[LOST_SEED] = changed
    elif (found.shift is None or witness.kind == "seeded") and any(text_of(reference.reply.first)):
        signs[CHANGED] = changed
    return found.shift, signs
