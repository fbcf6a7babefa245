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
    name: str = ""  # This is the tool of a "call", or the spelling of markup that a parser removes.
    certainty: Certainty = "sure"

    @property
    def spelling(self) -> str:
        """The token as the tokenizer decodes it."""
        if self.kind == "call":
            return f"<tool_call>{self.name}{self.text}"
        return self.text or self.name


HIDDEN = Token("", "hidden")
END = Token("", "hidden", name="<|im_end|>")
ID_LIMIT = 2**31
VOCABULARY_SIZE = 152_064
TOKEN_BYTES = 4
_REMEMBERED_PIECES = 100_000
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
    if token_id >= VOCABULARY_SIZE:
        return Token(spelling(token_id), id=token_id)
    base = len(_SYLLABLES)
    digits = (token_id % base, token_id // base % base, token_id // base**2)
    return Token(" " + "".join(_SYLLABLES[digit] for digit in digits), id=token_id)


_WORDS = [word(token_id)._replace(certainty="open") for token_id in range(len(_COMMON))]


_COMMON_IDS = {token.text: token.id for token in _WORDS}
_SYLLABLE_DIGITS = {syllable: digit for digit, syllable in enumerate(_SYLLABLES)}


class _Ids(dict[str, int]):
    """The id of any piece of text. Outside the vocabulary it is a hash, whose spelling is kept for a while."""

    def __init__(self) -> None:
        self.spellings: dict[int, str] = {}
        self.older_spellings: dict[int, str] = {}

    def __missing__(self, text: str) -> int:
        if len(self) >= _REMEMBERED_PIECES:
            self.clear()
            self.older_spellings, self.spellings = self.spellings, {}
        token_id = _vocabulary_id(text)
        if token_id is None:
            token_id = VOCABULARY_SIZE + zlib.crc32(text.encode()) % (ID_LIMIT - VOCABULARY_SIZE)
            self.spellings[token_id] = text
        self[text] = token_id
        return token_id


_IDS = _Ids()
id_of = _IDS.__getitem__


def _vocabulary_id(text: str) -> int | None:
    if text in _COMMON_IDS:
        return _COMMON_IDS[text]
    if len(text) != 7 or text[0] != " ":
        return None
    token_id = 0
    for syllable in (text[5:], text[3:5], text[1:3]):
        if syllable not in _SYLLABLE_DIGITS:
            return None
        token_id = token_id * len(_SYLLABLES) + _SYLLABLE_DIGITS[syllable]
    return token_id if len(_COMMON) <= token_id < VOCABULARY_SIZE else None


def is_known(token_id: int) -> bool:
    return 0 <= token_id < VOCABULARY_SIZE or token_id in _IDS.spellings or token_id in _IDS.older_spellings


def spelling(token_id: int) -> str:
    if token_id < VOCABULARY_SIZE:
        return word(token_id).text
    if token_id in _IDS.spellings:
        return _IDS.spellings[token_id]
    return _IDS.older_spellings.get(token_id, "<unk>")


def is_common(text: str) -> bool:
    return text in _COMMON_IDS


@lru_cache(maxsize=16_384)
def shared(text: str, kind: Kind, certainty: Certainty) -> Token:
    """Equal tokens are one object, so that the plans that the server remembers take little memory."""
    return Token(text, kind, certainty=certainty)


def common(number: int) -> Token:
    return _WORDS[number % len(_WORDS)]


def split(text: str, kind: Kind = "content", certainty: Certainty = "sure") -> list[Token]:
    return [shared(piece, kind, certainty) for piece in _PIECE.findall(text)]


def encode(text: str) -> bytes:
    """The text's tokens, as TOKEN_BYTES each."""
    start = text[:_EXACT_CHARS]
    parts = [_encode_long(start) if len(start) > _SHORT_CHARS else _encode(start)]
    # Splitting megabytes would hold up the event loop, so past its start a text is counted by its blanks.
    for at in range(_EXACT_CHARS, len(text), _SPAN_CHARS):
        span = text[at : at + _SPAN_CHARS]
        parts.append(
            array("I", [zlib.crc32(span.encode()) % VOCABULARY_SIZE]).tobytes() * max(span.count(" "), len(span) // 12)
        )
    return b"".join(parts)


def _encode(text: str) -> bytes:
    return array("I", map(id_of, _PIECE.findall(text))).tobytes()


_encode_long = lru_cache(maxsize=256)(_encode)  # Sessions send the same long messages with every turn.


def prose(rng: Random, multibyte: bool) -> Iterator[Token]:
    """Endless sentences, none of which repeats a word. `multibyte` mixes in multi-byte text."""
    while True:
        first, *rest = rng.sample(_WORDS, rng.randint(6, 14))
        if multibyte:
            rest.insert(rng.randrange(3), shared(" " + rng.choice(_WIDE), "content", "sure"))
        yield shared(first.text.title(), "content", "likely")
        yield from rest
        yield shared(".", "content", "sure")


def phrase(rng: Random, multibyte: bool) -> str:
    words = rng.sample(_COMMON, rng.randint(1, 3))
    return " ".join([rng.choice(_WIDE), *words] if multibyte else words)
