"""Prompt text of a chosen size, without a tokenizer."""

from functools import lru_cache
from random import Random

from loadchaos.data.profile import Language

# The English words are one token each in common vocabularies; a word of another script may take about six.
_WORDS: dict[Language, str] = {
    "english": "harbor lamp river stone market garden letter window bridge island winter copper valley engine paper "
    "forest signal anchor museum ticket station morning pocket canvas desert ladder mirror planet rabbit silver "
    "tunnel village wheel yellow basket castle doctor flower guitar hammer the a of and with near under over after "
    "before old new quiet bright small found made kept sold carried opened",
    "chinese": "港口 灯塔 河流 石头 市场 花园 书信 窗户 桥梁 岛屿 冬天 山谷 森林 车站 早晨 村庄",
    "russian": "порт лампа река камень рынок сад письмо окно мост остров зима лес утро село",
    "arabic": "ميناء نهر حجر سوق حديقة رسالة نافذة جسر جزيرة شتاء غابة صباح",
    "hindi": "नदी घर पुल वन गाँव सुबह दीप पत्र बाग सागर",
    "emoji": "🌊 🚂 🏮 🧭 🌲 🪁 🦊 🎻 👩‍🔬 🇯🇵 🧑🏽‍🚀 ☕",
}
_VOCABULARY = {language: words.split() for language, words in _WORDS.items()}
_TOKENS_PER_FOREIGN_WORD = 6

TOPICS = ("a lighthouse keeper", "a night train", "a lost map", "a clock maker", "a mountain village", "a paper boat")
MULTIBYTE: tuple[Language, ...] = ("chinese", "russian", "arabic", "hindi", "emoji")
SPECIAL = ("one\ntwo", 'say "yes"', "C:\\new\\dir", "(a|b)*.[x", "it's $1+{2}?", "tab\there ^")
"""Texts that break where they are put into a grammar, a regex or JSON without being escaped."""
_BLOCK_WORDS = 4096


def filler(rng: Random, tokens: int, language: Language = "english") -> str:
    count = tokens if language == "english" else max(1, tokens // _TOKENS_PER_FOREIGN_WORD)
    return " ".join(rng.choices(_VOCABULARY[language], k=count))


def long_filler(rng: Random, tokens: int) -> str:
    """A block of words, repeated. Drawing a million words one by one would hold up the worker's other requests."""
    blocks, rest = divmod(tokens, _BLOCK_WORDS)
    parts = [filler(rng, _BLOCK_WORDS)] * blocks if blocks else []
    return " ".join([*parts, filler(rng, rest)] if rest else parts)


@lru_cache(maxsize=8)
def shared_prefix(number: int, tokens: int) -> str:
    """The same text for every request that names this number. It carries no marker."""
    return "Background notes: " + filler(Random(number), tokens)


def one_word(times: int) -> str:
    """A prompt whose length in tokens is known on any model."""
    return ("river " * times)[:-1]
