"""The vocabulary, and a stand-in for a tokenizer."""

import re
import zlib
from array import array
from collections.abc import Iterator
from functools import lru_cache
from random import Random
from typing import Literal, NamedTuple

Kind = Literal["content", "reasoning", "refusal", "call", "arguments", "hidden"]
# Sampling can replace an "open" or a "likely" token. The others lead by a wide margin; a "fact" is from the prompt.
Certainty = Literal["open", "likely", "sure", "fact"]


class Token(NamedTuple):
    text: str
    kind: Kind = "content"  # A "call" opens a tool call. A "hidden" token is counted but never delivered.
    id: int = -1  # Only the words of the vocabulary have an id.
    name: str = ""  # For a "call", this is the name of the tool.
    certainty: Certainty = "sure"


HIDDEN = Token("", "hidden")
VOCABULARY_SIZE = 152_064
TOKEN_BYTES = 4
_SHORT_CHARS, _EXACT_CHARS, _SPAN_CHARS = 2000, 400_000, 240

_COMMON = """
river stone garden window market harbor winter summer morning evening forest meadow bridge castle village letter
engine signal lantern compass journey island valley mountain kitchen library teacher sailor farmer painter doctor
neighbor traveler orchard station thunder shadow candle basket ladder mirror pocket ribbon saddle temple tunnel wagon
carries follows gathers watches builds opens crosses finds keeps leaves mends paints reaches remembers shelters turns
visits warms weighs welcomes borrows chooses circles covers draws guards joins lifts measures offers passes raises
quiet bright narrow gentle ancient careful distant early golden heavy hollow little modern patient plain rapid round
silver simple steady sudden tall tidy warm wide wooden young amber brisk calm clever crisp eager faint fresh humble
slowly often rarely nearly softly always seldom today again still soon perhaps gladly mostly partly together
the a every some another this that each one its our their and but while because although before after until
with under over beside across toward beyond near through within around along behind between against among
""".split()  # noqa: SIM905
_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprvz" for vowel in "aeiou"]
_WIDE = ["河流", "花园", "早晨", "灯笼", "旅行", "山谷", "こんにちは", "바다", "café", "über", "река", "🌊", "🙂", "🚀"]
_PIECE = re.compile(r" ?[A-Za-z]{1,10}| ?\d{1,3}| ?[!-/:-@\[-`{-~]{1,2}| ?\S|\s+")


def word(token_id: int) -> Token:
    """Every id has a word of its own; past the common ones it is made of three syllables."""
    if token_id < len(_COMMON):
        return Token(" " + _COMMON[token_id], id=token_id)
    base = len(_SYLLABLES)
    digits = (token_id % base, token_id // base % base, token_id // base**2)
    return Token(" " + "".join(_SYLLABLES[digit] for digit in digits), id=token_id)


_WORDS = [word(token_id)._replace(certainty="open") for token_id in range(len(_COMMON))]


def common(number: int) -> Token:
    return _WORDS[number % len(_WORDS)]


def split(text: str, kind: Kind = "content", certainty: Certainty = "sure") -> list[Token]:
    return [Token(piece, kind, certainty=certainty) for piece in _PIECE.findall(text)]


def encode(text: str) -> bytes:
    """The text's tokens, as TOKEN_BYTES each."""
    start = text[:_EXACT_CHARS]
    parts = [_encode_long(start) if len(start) > _SHORT_CHARS else _encode(start)]
    # Splitting megabytes would hold up the event loop, so past its start a text is counted by its blanks.
    for at in range(_EXACT_CHARS, len(text), _SPAN_CHARS):
        span = text[at : at + _SPAN_CHARS]
        parts.append(zlib.crc32(span.encode()).to_bytes(TOKEN_BYTES) * max(span.count(" "), len(span) // 12))
    return b"".join(parts)


def _encode(text: str) -> bytes:
    return array("I", map(zlib.crc32, map(str.encode, _PIECE.findall(text)))).tobytes()


_encode_long = lru_cache(maxsize=256)(_encode)  # Sessions send the same long messages with every turn.


def prose(rng: Random, multibyte: bool) -> Iterator[Token]:
    """Endless sentences, none of which repeats a word. `multibyte` mixes in multi-byte text."""
    while True:
        first, *rest = rng.sample(_WORDS, rng.randint(6, 14))
        if multibyte:
            rest.insert(rng.randrange(3), Token(" " + rng.choice(_WIDE)))
        yield Token(first.text.title(), certainty="likely")
        yield from rest
        yield Token(".")


def phrase(rng: Random, multibyte: bool) -> str:
    words = rng.sample(_COMMON, rng.randint(1, 3))
    return " ".join([rng.choice(_WIDE), *words] if multibyte else words)
