"""Finding known secrets in a text: whole, escaped, encoded, cut short or wrapped.

Each secret has spellings, the forms in which a server or a library may repeat it. A few short stretches of each
spelling are its anchors. Where an anchor is in a text, the match is extended both ways. A whole spelling is always
replaced. A piece of one is replaced only if it looks cut, since a model's name may well start like a key.

A secret too short for an anchor, such as `EMPTY` or `x`, is also an ordinary word. It is replaced only where it stands
as a credential.
"""

import html
import json
import re
from base64 import b64encode
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import accumulate, chain
from typing import AnyStr, Literal, NamedTuple
from urllib.parse import quote, quote_plus

from loadchaos.data.credentials import URL, credential_spans, looks_secret

ANCHOR = 6
"""The length of an anchor. Less of a secret than this tells nothing of use."""
_SURE_PIECE = 10
"""A piece this long is no chance match, also where no ellipsis or line's end shows that it was cut."""
_LONG_PIECE = 20
"""A piece this long is replaced wherever it stands, unless it is plain words."""
_THOROUGH_SECRETS = 200
"""A gateway's log may hold a key for each of its users. Past this many, only two anchors each are kept in memory."""
_FEW_ANCHORS = 200
"""Up to this many, one search for each anchor is quicker than one look-up for each position in the text."""
_MOST_SHARING = 8
"""Keys of one vendor start alike. So many of those that share an anchor are tried for a piece."""
_CONTEXT_CHARS = 80
"""How far from a secret the name that labels it, or the margin of its line, may start."""

_WORD = r"(?:[A-Z]?[a-z]+|[A-Z]+)"
_ORDINARY = re.compile(rf"(?=.{{,15}}\Z)(?:[-_ /]?{_WORD}(?:[-_ /]{_WORD})*[-_ /]?|\d+)")
"""A number or a few plain words, such as `required` or `max_tokens`, which a text may hold by chance."""
_UNBROKEN = re.compile(r"[A-Za-z0-9]+")
_NAME = re.compile(rf"{_WORD}?\d*")
"""A word, a number, or a word with its version, such as `llama3`."""
_PROSE = re.compile(r"[a-z\W_]*")
_NEEDS_NO_ESCAPE = re.compile(r"[\w.-]*", re.ASCII)
_LETTERS_AND_DIGITS = re.compile(r"(?=.*[A-Za-z])(?=.*\d).{4,}")
_WORD_STARTS = re.compile(r"(?<![\w-])|(?<=\s-\w)|(?<=:-)|(?<=\\[nrt])|(?<=%[0-9A-F]{2})")
"""A password may follow its flag with no space, as in `-psesame`, or be a default, as in `${PW:-sesame}`."""
_WORD_ENDS = re.compile(r"(?![\w-])")
_URL_ENDS = re.compile(r"(?![\w-]|/\w)")
_LABEL = re.compile(r"(?<![\w-])(?P<name>[\w-]+)(?: provided)?(?P<gap>(?:[\s:=,\[(\\]|b?['\"`]|&[#\w]+;){1,8})\Z")
"""What comes before the key in `api_key=['abc']`, `(b'x-api-key', b'abc')` and `API key provided: abc`."""
_NAME_ENDINGS = ("earer", "oken", "key", "word", "ecret", r" -\w")
"""Of the names and flags that a credential follows after a mere space."""
_MARGIN = r"[ \t\r│┃|\\]*"
_WRAP = re.compile(rf"{_MARGIN}(?:\n|\\n){_MARGIN}")
_CUTS_BEFORE = re.compile(rf"(?:(?P<dots>…|\.\.\.|\*\*\*) ?|(?:\A|\n|\\n){_MARGIN})\Z")
_CUTS_AFTER = re.compile(rf" ?(?P<dots>…|\.\.\.|\*\*\*)|{_MARGIN}(?:\Z|\n|\\n)")

_ESCAPES: list[Callable[[str], str]] = [
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    lambda text: json.dumps(text)[1:-1].replace("/", "\\/"),  # PHP's JSON
    lambda text: re.sub("[<>&]", lambda found: f"\\u{ord(found[0]):04x}", json.dumps(text)[1:-1]),  # Go's JSON
    lambda text: repr(text)[1:-1],
    lambda text: repr(text.encode(errors="replace"))[2:-1],
    lambda text: quote(text, errors="replace"),
    lambda text: quote(text, safe="", errors="replace"),
    lambda text: quote_plus(text, errors="replace"),
    lambda text: re.sub("%..", lambda found: found[0].lower(), quote(text, safe="", errors="replace")),
    lambda text: quote(text, safe="/?:@!$'()*,+=&;", errors="replace"),  # As aiohttp sends a query.
    html.escape,
    lambda text: html.escape(text, quote=False),
    lambda text: html.escape(text).replace("&quot;", "&#34;").replace("&#x27;", "&#39;"),  # Jinja and Go
    lambda text: text.replace("'", "'\"'\"'"),  # Inside a shell's single quotes.
]

Side = Literal["whole", "dots", "line", "mid-word", "open"]
"""How a piece ends: with the secret, at an ellipsis, with its line, in the middle of a word, or in none of these."""


class _Found(NamedTuple):
    start: int
    end: int
    placeholder: str


def is_distinctive(secret: str) -> bool:
    """Whether a text that holds it cannot be doing so by chance."""
    return len(secret) >= ANCHOR and not _ORDINARY.fullmatch(secret)


class SecretText:
    def __init__(self, placeholders: Mapping[str, str]) -> None:
        self._spellings = dict(placeholders)
        for number, (secret, placeholder) in enumerate(placeholders.items()):
            encoded = _in_base64(secret) if number < _THOROUGH_SECRETS else []
            for spelling in (*_escaped(secret), *encoded):
                self._spellings.setdefault(spelling, placeholder)
        thorough = set(list(placeholders.values())[:_THOROUGH_SECRETS])
        self._shapes: dict[str, set[tuple[int, int]]] = defaultdict(set)
        """For each anchor: its offset in a spelling, and that spelling's length."""
        self._holders: dict[str, list[tuple[str, int]]] = defaultdict(list)
        """For each anchor: some spellings that hold it, with its offset."""
        of_urls = {placeholder for secret, placeholder in placeholders.items() if URL.fullmatch(secret)}
        ends, short = set(), []
        for spelling, placeholder in self._spellings.items():
            if len(spelling) < ANCHOR:
                short.append(spelling)
            elif placeholder in of_urls:
                # Only its end is its own, and it has no pieces: another URL may have the same host.
                self._shapes[spelling[-ANCHOR:]].add((len(spelling) - ANCHOR, len(spelling)))
                ends.add(spelling[-ANCHOR:])
            else:
                self._add_anchors(spelling, every=ANCHOR if placeholder in thorough else len(spelling))
                ends |= {spelling[:ANCHOR], spelling[-ANCHOR:]}
        # A server that wraps its lines may break both ends.
        long_secrets = [secret for secret in list(placeholders)[:_THOROUGH_SECRETS] if len(secret) >= 3 * ANCHOR]
        middles = {secret[len(secret) // 2 :][:ANCHOR] for secret in long_secrets if not URL.fullmatch(secret)}
        self._signs_in_json = {_in_json(sign)[:ANCHOR] for sign in ends | middles}
        short.sort(key=len, reverse=True)
        self._short = re.compile(rf"(?:{'|'.join(map(re.escape, short))})(?![\w-])") if short else None
        self._short_in_json = re.compile("|".join(map(_outside_prose, short)).encode()) if short else None

    def _add_anchors(self, spelling: str, every: int) -> None:
        last = len(spelling) - ANCHOR
        for offset in {*range(0, last, every), last}:
            anchor = spelling[offset : offset + ANCHOR]
            self._shapes[anchor].add((offset, len(spelling)))
            if len(self._holders[anchor]) < _MOST_SHARING:
                self._holders[anchor].append((spelling, offset))

    def may_be_in_json(self, encoded: bytes) -> bool:
        """A quick test for the start, the middle or the end of any secret."""
        if self._short_in_json and self._short_in_json.search(encoded):
            return True
        return any(_anchors_in(encoded, self._signs_in_json))

    def replaced(self, text: str, *, spare_words: bool = False) -> str:
        """With `spare_words`, a secret that is a plain word is replaced only as a credential, like a short one."""
        if not self._spellings:
            return text
        found = [*self._long_secrets(text, spare_words), *self._short_secrets(text)]
        parts, position = [], 0
        for match in sorted(found, key=lambda match: (match.start, -match.end)):
            if match.end > position:
                parts += [text[position : match.start], match.placeholder]
                position = match.end
        return "".join(parts) + text[position:]

    def _long_secrets(self, text: str, spare_words: bool) -> Iterator[_Found]:
        hits = self._hits(text)
        if not hits:
            return
        is_replaced = bytearray(len(text))
        for found in chain(self._whole_secrets(text, hits, spare_words), self._wrapped_secrets(text)):
            is_replaced[found.start : found.end] = b"\1" * (found.end - found.start)
            yield found
        for anchor, at in hits:
            for spelling, offset in self._holders.get(anchor, ()):
                span = _piece(text, at, spelling, offset) if 0 in is_replaced[at : at + ANCHOR] else None
                if span:
                    is_replaced[slice(*span)] = b"\1" * (span[1] - span[0])
                    yield _Found(*span, self._spellings[spelling])

    def _hits(self, text: str) -> list[tuple[str, int]]:
        return [(anchor, at) for anchor in _anchors_in(text, self._shapes) for at in _places(anchor, text)]

    def _whole_secrets(self, text: str, hits: list[tuple[str, int]], spare_words: bool) -> Iterator[_Found]:
        spans = {(at - offset, at - offset + length) for anchor, at in hits for offset, length in self._shapes[anchor]}
        for start, end in spans:
            placeholder = self._spellings.get(text[start:end]) if start >= 0 and end <= len(text) else None
            if placeholder and _is_whole_secret(text, start, end, spare_words):
                yield _Found(start, end, placeholder)

    def _wrapped_secrets(self, text: str) -> Iterator[_Found]:
        """Each line's part of a secret that is whole once the lines are joined. Such a part may be a single letter."""
        if "\n" not in text and "\\n" not in text:
            return
        edges = [0, *(edge for wrap in _WRAP.finditer(text) for edge in wrap.span()), len(text)]
        lines = list(zip(edges[::2], edges[1::2], strict=True))
        joined = "".join(text[start:end] for start, end in lines)
        offsets = list(accumulate((end - start for start, end in lines), initial=0))
        for found in self._whole_secrets(joined, self._hits(joined), spare_words=True):
            first, last = bisect_right(offsets, found.start) - 1, bisect_left(offsets, found.end)
            for (start, end), offset in zip(lines[first:last], offsets[first:last], strict=True):
                shift = start - offset
                if start < end:
                    yield _Found(max(start, found.start + shift), min(end, found.end + shift), found.placeholder)

    def _short_secrets(self, text: str) -> Iterator[_Found]:
        matches = self._short.finditer(text) if self._short else ()
        words = [match for match in matches if _WORD_STARTS.match(text, match.start())]
        words = [word for word in words if _LETTERS_AND_DIGITS.fullmatch(word[0]) or not _is_in_prose(text, word)]
        spans = credential_spans(text) if words else []
        for word in words:
            is_in_span = any(start <= word.start() and word.end() <= end for start, end in spans)
            if is_in_span or _LETTERS_AND_DIGITS.fullmatch(word[0]) or _is_labelled(text, *word.span()):
                yield _Found(word.start(), word.end(), self._spellings[word[0]])


def _escaped(secret: str) -> list[str]:
    """Escaped once, and then as JSON once or twice more, as when a gateway quotes its upstream's error in its own."""
    if _NEEDS_NO_ESCAPE.fullmatch(secret):
        return []
    once = dict.fromkeys(escape(secret) for escape in _ESCAPES)
    twice = [json.dumps(spelling)[1:-1] for spelling in once]
    return [*once, *twice, *(json.dumps(spelling)[1:-1] for spelling in twice)]


def _in_base64(secret: str) -> list[str]:
    """The letters that depend on the secret alone, at each of the three places in a group where it may start."""
    if not is_distinctive(secret):
        return []
    data, spellings = secret.encode(errors="replace"), []
    for shift, first_letter in enumerate((0, 2, 3)):
        whole_letters = (shift + len(data)) * 8 // 6
        spellings.append(b64encode(bytes(shift) + data).decode()[first_letter:whole_letters])
    return spellings


def _in_json(text: str) -> bytes:
    return json.dumps(text, ensure_ascii=False)[1:-1].encode(errors="replace")


def _outside_prose(short: str) -> str:
    """A pattern for a short secret in JSON. It skips the word in a sentence, which most traffic would have.

    Each look behind comes after the word, so that the search can skip ahead to the word's first letter.
    """
    word = re.escape(_in_json(short).decode())
    alone = rf"{word}(?!\w)(?:(?<![^\Wnrt]{word})|(?<= -\w{word}))"
    if _LETTERS_AND_DIGITS.fullmatch(short):
        return alone
    after_name = "|".join(rf"(?<={ending} {word})" for ending in _NAME_ENDINGS)
    return rf"{alone}(?:(?<![a-z,.] {word})|{after_name})"


def _is_in_prose(text: str, word: re.Match[str]) -> bool:
    """A quick test that spares most prompts the search for credentials: a plain word comes before, and no flag near."""
    start = word.start()
    if text[start - 1 : start] != " " or " -" in text[max(0, start - _CONTEXT_CHARS) : start + _CONTEXT_CHARS]:
        return False
    before = text[text.rfind(" ", 0, start - 1) + 1 : start - 1]
    return before.rstrip(",.").isalpha() and not (looks_secret(before) or before == "provided")


def _anchors_in(text: AnyStr, anchors: Collection[AnyStr]) -> Iterator[AnyStr]:
    if len(anchors) <= _FEW_ANCHORS:
        return (anchor for anchor in anchors if anchor in text)
    stretches = {text[at : at + ANCHOR] for at in range(len(text) - ANCHOR + 1)}
    return (stretch for stretch in stretches if stretch in anchors)


def _places(anchor: str, text: str) -> Iterator[int]:
    at = text.find(anchor)
    while at >= 0:
        yield at
        at = text.find(anchor, at + 1)


def _is_whole_secret(text: str, start: int, end: int, spare_words: bool) -> bool:
    """Plain words are no secret inside a longer word, and a URL is none at the start of a longer one."""
    spelling = text[start:end]
    if URL.fullmatch(spelling):
        return bool(_URL_ENDS.match(text, end))
    if is_distinctive(spelling):
        return True
    if not (_WORD_STARTS.match(text, start) and _WORD_ENDS.match(text, end)):
        return False
    return not spare_words or any(first <= start and end <= last for first, last in credential_spans(text))


def _is_labelled(text: str, start: int, end: int) -> bool:
    label = _LABEL.search(text, max(0, start - _CONTEXT_CHARS), start)
    if not label or not looks_secret(label["name"]):
        return False
    # In "the key a client sends", the key is not `a`.
    return end - start > 2 or label["name"] in ("Bearer", "Token") or bool(label["gap"].strip(" ,"))


def _piece(text: str, at: int, spelling: str, offset: int) -> tuple[int, int] | None:
    """The part of the spelling that the text has around an anchor, if that part was cut from the whole."""
    shift, first, last = at - offset, offset, offset + ANCHOR
    while first > 0 and first + shift > 0 and text[first + shift - 1] == spelling[first - 1]:
        first -= 1
    while last < len(spelling) and last + shift < len(text) and text[last + shift] == spelling[last]:
        last += 1
    piece, start, end = spelling[first:last], first + shift, last + shift
    if piece == spelling:
        return None
    cut_before = _CUTS_BEFORE.search(text, max(0, start - _CONTEXT_CHARS), start)
    sides = {
        _side(spelling, first, cut_before, text[start - 1 : start]),
        _side(spelling, last, _CUTS_AFTER.match(text, end), text[end : end + 1]),
    }
    return (start, end) if _was_cut(piece, sides) else None


def _side(spelling: str, position: int, cut: re.Match[str] | None, neighbour: str) -> Side:
    if position in (0, len(spelling)):
        return "whole"
    if cut:
        return "dots" if cut["dots"] else "line"
    is_mid_word = spelling[position - 1 : position + 1].isalnum() and not neighbour.isalnum()
    return "mid-word" if is_mid_word else "open"


def _is_random(piece: str, least: int) -> bool:
    """Whether it has so many letters and digits in a row that are no name."""
    return any(len(run) >= least and not _NAME.fullmatch(run) for run in _UNBROKEN.findall(piece))


def _was_cut(piece: str, sides: set[Side]) -> bool:
    if sides <= {"whole", "dots"}:
        return True
    if "open" in sides:
        # The text may go on in an escape that no spelling has.
        return _is_random(piece, _SURE_PIECE) or (len(piece) >= _LONG_PIECE and not _PROSE.fullmatch(piece))
    if "mid-word" in sides:
        return len(piece) >= _SURE_PIECE or _is_random(piece, ANCHOR)
    # Every line starts and ends somewhere, so one plain word there is not taken for a piece.
    return is_distinctive(piece) or (len(piece) >= _SURE_PIECE and not piece.strip("-_ /").isalnum())
