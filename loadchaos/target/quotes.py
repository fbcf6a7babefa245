"""Is an alarming phrase in the log the server's own, or a quotation of a prompt or a reply?

That a prompt holds the same words proves nothing, since the server may say them too. So the log is compared with what
surrounds the phrase in the prompt: on its own line, and on the lines before and after it. Only letters and digits are
compared, which makes raw and escaped text alike. Where the text itself reads like a line of a log, the start of the
log's line decides, and the start that the log gave to a known prompt shows how it quotes.
"""

import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from loadchaos.data.fatal_lines import FATAL_PHRASES

_WORDS_OF_DEATH = ("dead", "died", "crashed", "Dead", "Died", "Crashed")
ALARMING = re.compile(
    "|".join(map(re.escape, ("Traceback (most recent call last):", *FATAL_PHRASES, *_WORDS_OF_DEATH)))
)
"""A line without any of these cannot begin a log entry, or make one sound fatal."""
NEARBY_LINES = 4
"""Other threads may write a few lines between two lines of a quotation."""

_CONTEXT_CHARS = 300
_MOST_PLACES_IN_A_TEXT = 200
_TELLING_CHARS = 4
"""Fewer matching characters may match by chance."""
_UNICODE_ESCAPE = re.compile(r"\\+u([0-9a-fA-F]{4})")
_OTHER_ESCAPE = re.compile(r"\x1b\[[0-9;]*m|\\+(?:[nrt]|x[0-9a-f]{2}|U[0-9a-f]{8})")
_LETTER, _NO_LETTER = re.compile(r"[^\W_]"), re.compile(r"[\W_]+")
_NO_WORD = re.compile(r"\b[^\W\d]*+\d\w*|\W")
_ERROR = re.compile(r"(?i)\b(error|fatal|critical|failed|failure)\b|\w(Error|Exception):")
_ONLY_AN_ERROR_LEVEL = re.compile(r"(ERROR|FATAL|CRITICAL)(?:\[[^\]]*\]|[\W\d])*+$")
_STARTS_LIKE_A_LOG = re.compile(r"\s*($|\S*(Error|Exception)\b|ERROR|FATAL|CRITICAL|[\[(/]|\S+:\d|thread ')")
_INTRODUCES_TEXT = re.compile(
    r"(?i)\b(info|debug|prompt|request|received?|input|output|user|generated|reply|response|text|content)"
)
_ELLIPSIS = re.compile(r"\.\.\.|…")
_CUT_AFTER = re.compile(r"[^\w'\"]*?(\.\.\.|…|['\"<,|\\]|[\[(](?i:trunc|clip|\+?\d)|$)")
_TEXT_FIELD = re.compile(
    r"""(?:\b(?:prompt|outputs?|content|inputs?|generated_text)['"]?\s?[:=]|\btext=|'text':)\s?\[?"""
    r"""(['"])(?:(?!\1)[^\\]|\\.)*+\\?$"""
)
"""The start of a string that a request logger writes, such as vLLM's `prompt: '…` and SGLang's `text='…`."""


@dataclass(frozen=True)
class Place:
    """What surrounds a phrase in a text. Each string has only its letters and digits."""

    before: str
    after: str
    before_on_line: int
    after_on_line: int
    """How many characters of `before` and `after` are on the phrase's own line."""
    previous_line: str
    next_line: str
    has_own_words: bool
    """Its line starts as a person would write it, and not as a server would."""


def places_of(phrase: str, text: str) -> Iterator[Place]:
    for found in islice(re.finditer(re.escape(phrase), text), _MOST_PLACES_IN_A_TEXT):
        before = text[max(0, found.start() - _CONTEXT_CHARS) : found.start()]
        after = text[found.end() : found.end() + _CONTEXT_CHARS]
        (*earlier, line_start), (line_end, *later) = before.split("\n"), after.split("\n")
        is_question = line_end.rstrip().endswith("?")
        yield Place(
            _letters(before),
            _letters(after),
            len(_letters(line_start)),
            len(_letters(line_end)),
            next(filter(None, map(_letters, reversed(earlier))), ""),
            next(filter(None, map(_letters, later)), ""),
            has_own_words=is_question or not _STARTS_LIKE_A_LOG.match(line_start),
        )


class Mention:
    """One alarming phrase in a line of the log, with the lines around it."""

    def __init__(self, found: re.Match[str], earlier: Sequence[str], later: Sequence[str]) -> None:
        self._phrase, self._earlier, self._later = found[0], earlier, later
        self._left = _unescaped(found.string[: found.start()])
        self._right = _unescaped(found.string[found.end() :])
        self._before = _NO_LETTER.sub("", self._left[-2 * _CONTEXT_CHARS :])
        self._after = _NO_LETTER.sub("", self._right[: 2 * _CONTEXT_CHARS])

    @property
    def is_in_a_text_field(self) -> bool:
        """This also holds for text that we never saw, such as the reply to a client that had left."""
        field = _TEXT_FIELD.search(self._left)
        return field is not None and not _ERROR.search(self._left, 0, field.start())

    def quotes(self, place: Place, prompt_leads: Container[str]) -> bool:
        """`prompt_leads` holds the `words_of` what the log is known to write before a prompt."""
        same_before = _shared_start(self._before[::-1], place.before[::-1])
        same_after = _shared_start(self._after, place.after)
        if max(same_before - place.before_on_line, same_after - place.after_on_line) >= _TELLING_CHARS:
            return True  # The log has several lines of the text on one of its own.
        is_telling = same_before + same_after >= _TELLING_CHARS
        has_line_end = same_after >= place.after_on_line
        if not (is_telling or has_line_end):
            return False
        if not (is_telling and has_line_end) and not _CUT_AFTER.match(_without_letters(self._right, same_after)):
            return False
        lead = _without_letters(self._left[::-1], same_before)[::-1]
        is_introduced = bool(_INTRODUCES_TEXT.search(lead)) and not _ERROR.search(lead)
        if same_before < place.before_on_line:
            is_cut = bool(_ELLIPSIS.search(self._left, len(lead.rstrip(" .…'\""))))
            return is_telling and (is_introduced or is_cut)
        if place.has_own_words and not _ONLY_AN_ERROR_LEVEL.search(lead):
            return True
        if place.previous_line:
            return self._follows(place) or (is_introduced and self._goes_on_with(place.next_line))
        if words_of(lead) in prompt_leads and (not place.next_line or self._goes_on_with(place.next_line)):
            return True
        is_under_a_heading = not lead.strip() and bool(self._earlier) and self._earlier[-1].rstrip().endswith(":")
        return is_introduced or (is_under_a_heading and self._goes_on_with(place.next_line))

    def _follows(self, place: Place) -> bool:
        """Whether the text's previous line was logged just before."""
        own_line = place.before[len(place.before) - place.before_on_line :] + _letters(self._phrase)
        for line in map(_letters, reversed(self._earlier)):
            if line.endswith(place.previous_line):
                return True
            if own_line[: 2 * _TELLING_CHARS] in line:
                break  # That line was the quotation, and this one is not.
        return False

    def _goes_on_with(self, next_line: str) -> bool:
        return bool(next_line) and any(next_line in _letters(line) for line in self._later)


def words_of(lead: str) -> str:
    """The start of a log's line, without what differs from one line to the next, such as the time."""
    return _NO_WORD.sub("", _unescaped(lead))


def _unescaped(text: str) -> str:
    """The text with its escaped letters written out, and a blank for every other escape."""
    return _OTHER_ESCAPE.sub(" ", _UNICODE_ESCAPE.sub(lambda escape: chr(int(escape[1], 16)), text))


def _letters(text: str) -> str:
    return _NO_LETTER.sub("", _unescaped(text))


def _shared_start(one: str, other: str) -> int:
    for length, (mine, theirs) in enumerate(zip(one, other, strict=False)):
        if mine != theirs:
            return length
    return min(len(one), len(other))


def _without_letters(text: str, count: int) -> str:
    """What is left of the text after its first letters."""
    ends = [letter.end() for letter in islice(_LETTER.finditer(text), count)]
    return text[ends[-1] :] if ends else text
