"""Embeddings requests: batches of texts whose solo vectors the baseline knows, among texts that are new."""

from itertools import accumulate
from random import Random

from loadchaos.apis.request import user
from loadchaos.data.vectors import key_of
from loadchaos.traffic import text
from loadchaos.traffic.draft import Draft

LONGEST_WORDS = 160
"""Small embedding models take 256 tokens."""
_WORDS = (1, 32, 3, 96, 8, 16, LONGEST_WORDS, 2, 48, 5, 12, 128, 24, 64, 6, 4)
_OWN_WORDS = 5
"""Each text draws on so few words that no model puts two of them close together."""
_NEW_SHARE, _BASE64_SHARE = 0.25, 0.4
_INPUTS = (1, 16)


def _known_text(number: int, words: int) -> str:
    rng = Random(number)
    return " ".join(rng.choices(text.filler(rng, _OWN_WORDS).split(), k=words))


KNOWN_TEXTS = (
    *(_known_text(number, words) for number, words in enumerate(_WORDS)),
    *(text.filler(Random(0), 24, language) for language in text.MULTIBYTE),
)
"""They are the same in every run, so that a replay can compute their solo vectors anew."""


def within(most_words: int | None) -> list[str]:
    return [each for each in KNOWN_TEXTS if len(each.split()) <= (most_words or LONGEST_WORDS)]


def batch(draft: Draft) -> None:
    """New texts keep a cache from answering the whole batch."""
    rng, solo, known = draft.rng, draft.baseline.vectors, within(draft.sizes.max_prompt_tokens)
    if solo and solo.by_text:
        known = [each for each in known if key_of(each) in solo.by_text] or known
    low, high = draft.workload.inputs or _INPUTS
    # The size is log-uniform, so that single inputs meet large batches.
    count = min(high, int(low * ((high + 1) / low) ** rng.random()))
    texts = [
        f"Ticket {draft.marker}, part {place}: {draft.notes}" if rng.random() < _NEW_SHARE else rng.choice(known)
        for place in range(count)
    ]
    if not draft.workload.inputs:
        # A batch is no larger than a long prompt, which is sized by the server's speed.
        sizes = accumulate(len(each.split()) for each in texts)
        texts = texts[: max(1, sum(size <= draft.sizes.long_prompt for size in sizes))]
    draft.request.turns, draft.variant = [*map(user, texts)], draft.api
    if rng.random() < _BASE64_SHARE and (solo is None or solo.takes_base64):
        draft.request.encoding = "base64"
    draft.allow_too_long()
