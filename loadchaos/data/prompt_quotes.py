"""Taking out of a server's message whatever it quotes of a prompt.

A quote may be clipped, escaped, wrapped or split into tokens, so it is found by its words and not as one string. First
the prompts that may have been quoted are chosen: those of the failed requests, and any other that shares a phrase with
the message. Then every word of those prompts is taken out. A word that the server used by chance goes too, which is the
safe mistake.
"""

import html
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any
from urllib.parse import unquote

from loadchaos.data.finding import Finding
from loadchaos.data.units import Json
from loadchaos.data.wording import GAP

_PHRASE_BYTES = 9
"""Three words that are shorter than this together, such as "it is a", are in any text."""
_ESCAPE_DEPTH = 3
"""An engine escapes its message, a gateway escapes the engine's, and a logger the gateway's."""
_WITHOUT_SPACES = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\U0001f000-\U0001faff"
"""In these scripts, and among emoji, each character counts as a word."""
_WORD = re.compile(rf"[{_WITHOUT_SPACES}]|[^\W_{_WITHOUT_SPACES}]+")
_CHUNK = re.compile(r'(?:\\\S|[^\s"])+')
"""What is taken out as one: a word with its punctuation and escapes. A bare quote ends it, as it ends a JSON string."""
_ESCAPES = re.compile(r"(?:\\+x[0-9a-fA-F]{2})+|(?:\\+u[0-9a-fA-F]{4})+|\\+U000[0-9a-fA-F]{5}|\\+[nrt]")
_IN_QUOTES = re.compile(r"""(?<!\w)['"`]([^'"`\n]{3,60})['"`](?!\w)""")
_CUT = re.compile(r"…|\.\.\.")
_NO_PROSE = ("role", "type", "model", "tool_choice")
_SMALL_WORDS = frozenset((
    "a", "an", "and", "are", "as", "at", "be", "by", "can", "cannot", "do", "for", "from", "has", "have", "in", "is",
    "it", "no", "not", "of", "on", "or", "that", "the", "this", "to", "was", "with",
))  # fmt: skip
"""One of these tells nothing on its own, and is taken out only beside another word of the prompt."""


def quotes_of(
    findings: list[Finding], messages: Iterable[str], other_bodies: Iterable[Json], public: Iterable[Json] = ()
) -> "PromptQuotes":
    """For messages about these findings. The words of `public` bodies are no longer private."""
    failed = [example.exchange.op.body for finding in findings for example in finding.examples]
    for finding in findings:
        # A crash or a line in the log has no request of its own, and may quote any that the server was working on.
        nearby = [] if finding.examples else [*finding.in_flight, *finding.cancels_before]
        failed += [request.op.body for request in nearby]
    traffic = (request.op.body for finding in findings for request in finding.traffic)
    others = (text for body in chain(traffic, other_bodies) for text in _texts_in(body))
    return PromptQuotes(messages, failed=_texts_in(failed), others=others, public=_texts_in(list(public)))


def _texts_in(value: Any) -> Iterator[str]:
    """The texts of a request's body, at any depth."""
    if isinstance(value, dict):
        for name, item in value.items():
            if name not in _NO_PROSE:
                yield from _texts_in(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts_in(item)
    elif isinstance(value, str) and not value.startswith("data:"):
        yield value


class PromptQuotes:
    def __init__(
        self, messages: Iterable[str], *, failed: Iterable[str], others: Iterable[str], public: Iterable[str] = ()
    ) -> None:
        """`failed` and `others` are prompts. The words of `public` texts are no longer private."""
        quoted = [*failed, *_quoted_among(others, "\n".join(messages))]
        self._private = {word for prompt in quoted for word in _words(prompt)}
        self._all_letters = " ".join(self._private)
        self._private -= _SMALL_WORDS | {word for text in public for word in _words(text)}

    def removed(self, message: str) -> str:
        """The message with an ellipsis in place of each quote."""
        chunks = list(_CHUNK.finditer(message))
        words = [_words(chunk[0]) for chunk in chunks]
        # A word that was clipped or wrapped is only a part of the prompt's word.
        may_be_quoted = [all(word in self._all_letters for word in own) for own in words]
        is_quoted = [not self._private.isdisjoint(own) for own in words]
        for place, chunk in enumerate(chunks):
            is_cut = place == len(chunks) - 1 or bool(_CUT.search(chunk[0]))
            is_quoted[place] |= is_cut and any(map(self._is_clipped_word, words[place]))
        for order in range(len(chunks)), reversed(range(len(chunks))):
            follows_quote = False
            for place in order:
                is_quoted[place] |= follows_quote and may_be_quoted[place] and bool(words[place])
                follows_quote = is_quoted[place]
        parts, position = [], 0
        for chunk, hidden in zip(chunks, is_quoted, strict=True):
            if hidden:
                parts += [message[position : chunk.start()], GAP]
                position = chunk.end()
        return re.sub(rf"{GAP}(?: +{GAP})+", GAP, "".join(parts) + message[position:])

    def _is_clipped_word(self, word: str) -> bool:
        is_telling = len(word) > 2 and word not in _SMALL_WORDS
        return is_telling and any(whole.startswith(word) or whole.endswith(word) for whole in self._private)


def _quoted_among(prompts: Iterable[str], message: str) -> Iterator[str]:
    """The prompts that have three words in a row in common with the message, or what it puts in quotation marks."""
    words = _words(message)
    if not words:
        return
    phrases = {phrase for phrase in _threes(words) if len("".join(phrase).encode()) >= _PHRASE_BYTES}
    in_quotes = {_spaced(own) for text in _IN_QUOTES.findall(_unescaped(message)) if (own := _words(text))}
    whole_message = _spaced(words)
    for prompt in prompts:
        own = _words(prompt)
        whole = _spaced(own)
        if not phrases.isdisjoint(_threes(own)) or whole in whole_message or any(text in whole for text in in_quotes):
            yield prompt


def _threes(words: list[str]) -> Iterator[tuple[str, str, str]]:
    return zip(words, words[1:], words[2:], strict=False)


def _spaced(words: list[str]) -> str:
    return f" {' '.join(words)} "


def _words(text: str) -> list[str]:
    return _WORD.findall(_unescaped(text).casefold())


def _unescaped(text: str) -> str:
    """Without the escapes of JSON, Python, URLs and HTML."""
    for _ in range(_ESCAPE_DEPTH):
        plain = html.unescape(unquote(_ESCAPES.sub(_character, text)))
        if plain == text:
            break
        text = plain
    return text


def _character(escapes: re.Match[str]) -> str:
    kind, digits = escapes[0].lstrip("\\")[0], re.sub(r"\\+.", "", escapes[0])
    if kind == "x":
        # Python writes bytes as UTF-8, and a text's own characters as Latin-1.
        data = bytes.fromhex(digits)
        return data.decode(errors="ignore") or data.decode("latin-1")
    if kind in "uU":
        return bytes.fromhex(digits).decode("utf-16-be" if kind == "u" else "utf-32-be", errors="ignore")
    return " "
