"""The vectors of an embeddings reply: their shape, and each against the one that its text got alone."""

from collections.abc import Iterator

from loadchaos.checks.reply.case import Case, Checks, Result
from loadchaos.data.exchange import clip
from loadchaos.data.finding import Symptom
from loadchaos.data.vectors import Solo, SoloVectors, Vector, distance, key_of
from loadchaos.judge.causes import DEVIATES, FOREIGN
from loadchaos.judge.tolerances import LEAST_TOLERANCE, UNIT_SLACK

checks = Checks()

NEARER_TIMES = 3
"""A vector belongs to another text if it is this many times nearer to that text's solo vector than to its own."""
_NO_VECTORS = "No embeddings request was answered. Add an `embeddings` workload, on a server with such a model."


def _solo_vectors(case: Case) -> SoloVectors | None:
    """None if the request may rightly get other vectors than the baseline's."""
    is_alike = case.promises.is_plain_input and case.promises.model in ("", case.baseline.model)
    return case.baseline.vectors if is_alike else None


@checks.define("Each input gets one vector, of the model's size", "protocol", _NO_VECTORS)
def _one_for_each(case: Case) -> Result:
    vectors, count, solo = case.exchange.reply.vectors, len(case.promises.inputs), _solo_vectors(case)
    came, sizes = sorted(vector.index for vector in vectors), sorted({vector.size for vector in vectors})
    if came != list(range(count)):
        promise, seen = f"Each index from 0 to {count - 1} once.", clip(f"the indexes {came}", 200)
        return [Symptom("protocol", "vector-index", "Vectors do not match the inputs one to one", promise, seen)]
    if len(sizes) > 1 or sizes == [0] or (solo and sizes != [solo.size]):
        promise = f"Every vector has {solo.size if solo else 'the same number of'} values."
        return [Symptom("protocol", "vector-size", "A vector has the wrong size", promise, f"sizes {sizes[:10]}")]
    return []


@checks.define("Vectors are finite, not zero, and as long as at the start", "degenerate", _NO_VECTORS)
def _sound(case: Case) -> Result:
    solo = _solo_vectors(case)
    for vector in case.exchange.reply.vectors:
        if vector.size and not vector.norm:
            seen = f"vector {vector.index} " + ("holds NaN or infinity" if vector.norm is None else "is all zeros")
            return [Symptom("degenerate", "vector-values", "A vector is garbage", "Finite values, not all 0.", seen)]
        if vector.norm and solo and solo.is_unit and vector.size == solo.size and abs(vector.norm - 1) > UNIT_SLACK:
            title, seen = "A vector is not normalised", f"vector {vector.index} has a length of {vector.norm:.4g}"
            return [Symptom("degenerate", "vector-norm", title, "A length of 1, as at the start.", seen)]
    return []


@checks.define(
    "A vector under load matches its own text's solo vector",
    "corruption",
    "No text with a solo vector was embedded. This needs an `embeddings` workload, probes, and a server that "
    "gives one text the same vector twice.",
)
def _as_alone(case: Case) -> Result:
    solo, tested = _solo_vectors(case), False
    if solo is None:
        return None
    for vector, text, own in _with_solos(case, solo):
        tested, moved = True, distance(vector, own.vector)
        if moved <= LEAST_TOLERANCE:
            continue
        about = f"the vector of input {vector.index} ({clip(text, 60)!r}) is {moved:.2f} from its solo vector"
        key, nearest = min(solo.by_text.items(), key=lambda entry: distance(vector, entry[1].vector))
        apart = distance(vector, nearest.vector)
        if NEARER_TIMES * apart < moved and apart <= solo.tolerance:
            title, promise = "An input got the vector of another text", "Each vector belongs to its own input."
            seen = f"{about}, and {apart:.2f} from that of {_owner(case, key)}"
            return [Symptom("cross-talk", FOREIGN, title, promise, seen)]
        if moved > solo.tolerance:
            promise = f"A text's vector stays within {solo.tolerance:.2f} of its solo vector, relative to its length."
            return [Symptom("corruption", DEVIATES, "A vector differs from the one computed alone", promise, about)]
        case.excuse("seen-at-baseline")
    return [] if tested else None


def _owner(case: Case, key: object) -> str:
    """Words for the text whose solo vector has this key."""
    for place, text in enumerate(case.promises.inputs):
        if text is not None and key_of(text) == key:
            return f"input {place}"
    return "a text of another request"


def _with_solos(case: Case, solo: SoloVectors) -> Iterator[tuple[Vector, str, Solo]]:
    inputs = case.promises.inputs
    for vector in case.exchange.reply.vectors:
        text = inputs[vector.index] if 0 <= vector.index < len(inputs) else None
        if text is None or not vector.norm or vector.size != solo.size:
            continue
        own = solo.by_text.get(key_of(text))
        if own:
            yield vector, text, own


@checks.define("A batch of texts counts the tokens that they count alone", "protocol", _NO_VECTORS)
def _counts_add_up(case: Case) -> Result:
    solo, counted = _solo_vectors(case), case.exchange.row.prompt_tokens
    if solo is None or not solo.adds_tokens:
        return None
    known = [solo.by_text.get(key_of(text or "")) for text in case.promises.inputs]
    if not all(known):
        return None
    alone = sum(own.tokens for own in known if own)
    if counted == alone:
        return []
    # A gateway's cache may leave out the texts that it did not have to send on.
    title, promise = "The same texts count other tokens than alone", f"{alone} prompt tokens."
    return [Symptom("protocol", "vector-tokens", title, promise, f"{counted}", "hint", "usage")]
