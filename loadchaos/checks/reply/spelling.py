"""Whether a choice says what its tokens spell.

Servers spell blanks, bytes and escapes in their own ways, so both sides are reduced to ASCII letters, digits and
opening and closing brackets. The tokens are then cut at each tag, such as `</think>`, and read from left to right with
one place in the reasoning and one in the content. A tag may be missing from the text, since a parser or the detokenizer
takes it out. Every other piece must come next in one of the two, unless it is a header, a call or the reply's cut end.

Letters of other scripts are only counted, and only one way: a character that is split over tokens may be spelled as
nothing, so the text may have more of them than the tokens. The values of calls are compared in `spelled_calls.py`.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from loadchaos.apis.promises import Promises
from loadchaos.apis.think_block import CLOSER, OPENER
from loadchaos.checks.reply.spelled_calls import misspelled_value
from loadchaos.data.exchange import Choice
from loadchaos.judge.tolerances import STOP_OVERHANG

_TOKEN_CHARS = 32
"""The most that one withheld token, or the start of a tag that a parser holds back, is taken to spell."""
_QUOTED_CHARS = 40

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>|bytes:(?: ?\\x[0-9a-fA-F]{2})+")
_NOT_COMPARED = re.compile(r"[^A-Za-z0-9<>\[\]{]+")
_COMPARED = re.compile(r"[A-Za-z0-9<>\[\]{]")
_TAG = re.compile(r"(<[^<>\n]{1,64}>|\[[/|]?[\w ]{1,32}\|?\]|\[e~\[|\]~!?b[\[\]])")
_HEADER_WORD = re.compile(
    r"assistant|analysis|commentary|comment|final|thought|json|Hereismy(?:thoughtprocess|response)|Herearemyreasoningsteps"
)
"""The plain words with which some models open a part of their reply, and the language of a code fence."""
_CHANNEL_NAME = re.compile(r"(?<=<\|start\|>)assistant|(?<=<\|channel\|>)(?:analysis|commentary|final)")
_ANSWER_START = re.compile(rf"{CLOSER.pattern}|<\|channel\|>(?:final|commentary)|assistant(?:final|commentary)")
_CALL_TAG = re.compile(r"(?i)tool|function|call|invoke|action|python")
_CALL_OPENING = re.compile(r"[<\[{]|(?:to)?functions?|tool")
_NOT_OTHER_SCRIPT = re.compile(r"[\W_\x00-\u036f]+")
"""Latin letters with accents are left out too, since byte-level vocabularies write bytes with them."""


def misspelling(choice: Choice, spelled: str, promises: Promises) -> str:
    """Where the choice departs from `spelled`, the texts of all its tokens joined; empty if it does not."""
    if promises.echo or spelled.startswith("token_id:") or choice.is_bare_header:
        return ""
    objection = misspelled_value(choice, _without_byte_tokens(spelled), promises)
    if objection:
        return objection
    # A reply with no text may be hidden reasoning or a cut call. The count of its tokens is checked elsewhere.
    if promises.templated and not (choice.content or choice.reasoning or choice.refusal).strip():
        return ""
    objections = []
    for reading in _readings(choice, spelled, promises):
        objection = _in_ascii(choice, _plain(reading), promises) or _in_other_scripts(choice, reading, promises)
        if not objection:
            return ""
        objections.append(objection)
    return objections[0]


def _readings(choice: Choice, spelled: str, promises: Promises) -> Iterator[str]:
    """All the tokens, and then what is left of them after each thing that a parser may rightly drop."""
    yield spelled
    if not promises.templated:
        return
    if "<|channel|>" in spelled:
        yield _CHANNEL_NAME.sub("", spelled)
    if choice.reasoning.strip():
        opener = OPENER.search(spelled.replace(" ", "_").replace("\n", "_"))
        if opener:
            yield spelled[opener.start() :]
        return
    answer_starts = [found.end() for found in _ANSWER_START.finditer(spelled)]
    for start in dict.fromkeys(answer_starts[:1] + answer_starts[-1:]):
        yield spelled[start:]


def _without_byte_tokens(text: str) -> str:
    return _BYTE_TOKEN.sub(lambda found: bytes.fromhex(found[1] or "ff").decode(errors="replace"), text)


def _plain(text: str) -> str:
    """The text with one spelling for bytes, blanks and the brackets of tags."""
    text = _without_byte_tokens(text)
    if text.isascii():
        return text
    return text.replace("Ġ", " ").replace("▁", " ").replace("Ċ", "\n").replace("◁", "<").replace("▷", ">")


def _compared(text: str) -> str:
    return _NOT_COMPARED.sub("", text)


def _offset(text: str, count: int) -> int:
    """Where the first `count` compared characters of the text end."""
    for number, found in enumerate(_COMPARED.finditer(text), 1):
        if number == count:
            return found.end()
    return 0


@dataclass
class _Part:
    """The reasoning or the content, and how much of it the tokens have spelled so far."""

    name: str
    text: str
    letters: str
    at: int = 0

    @property
    def left(self) -> int:
        return len(self.letters) - self.at

    def agrees_with(self, letters: str, start: int = 0) -> bool:
        """Whether the two are the same until one of them ends."""
        size = min(self.left, len(letters) - start)
        return self.letters.startswith(letters[start : start + size], self.at)

    def take(self, letters: str) -> bool:
        if not self.letters.startswith(letters, self.at):
            return False
        self.at += len(letters)
        return True


def _part(name: str, text: str) -> _Part:
    text = _plain(text)
    return _Part(name, text, _compared(text))


def _in_ascii(choice: Choice, spelled: str, promises: Promises) -> str:
    parts = [_part("reasoning", choice.reasoning), _part("content", choice.content + choice.refusal)]
    pieces = _TAG.split(spelled)
    read_until = 0
    for number, piece in enumerate(pieces):
        letters = _compared(piece)
        if not letters:
            continue
        if any(part.take(letters) for part in parts):
            read_until = number + 1
            continue
        if number % 2 == 1:
            if _is_cut_by_stop(parts, piece, promises):
                return ""
            continue
        taken = _take_most(parts, letters)
        if taken == len(letters):
            read_until = number + 1
            continue
        cut = _offset(piece, taken)
        before, rest = "".join(pieces[:number]) + piece[:cut], piece[cut:] + "".join(pieces[number + 1 :])
        if not any(part.left for part in parts) and _may_be_withheld(choice, before, rest, promises):
            return ""
        tags = "" if taken else "".join(pieces[read_until:number])
        if _opens_call(choice, tags, rest, promises) and _stands_among_calls(parts, rest):
            return ""
        return _departure(parts, before, rest)
    unspelled = sum(part.left for part in parts)
    # A last token that ends inside a character may be spelled as nothing.
    if not unspelled or (unspelled <= _TOKEN_CHARS and (choice.content or choice.reasoning).endswith("\ufffd")):
        return ""
    return _departure(parts, spelled, "")


def _is_cut_by_stop(parts: list[_Part], tag: str, promises: Promises) -> bool:
    """Whether the text ends inside this tag, which is then plain text, at a stop."""
    left = sum(part.left for part in parts)
    if not 0 < left < len(tag) or not any(part.left == left and part.agrees_with(_compared(tag)) for part in parts):
        return False
    cut = _offset(tag, left)
    return any(_starts_with_stop(stop, tag[:cut], tag[cut:]) for stop in promises.stops)


def _take_most(parts: list[_Part], letters: str) -> int:
    """Reads as far as the piece agrees with the reasoning and then with the content, and returns how far that is."""
    taken = 0
    for part in parts:
        if not part.left:
            continue
        added_tag = _TAG.match(part.letters, part.at)
        if added_tag and not part.agrees_with(letters, taken):
            part.at = added_tag.end()  # A parser may put back the tag that the prompt ended with.
        while not part.agrees_with(letters, taken):
            header = _HEADER_WORD.match(letters, taken)
            if header is None:
                break
            taken = header.end()
        while taken < len(letters) and part.take(letters[taken]):
            taken += 1
        if part.left:
            return taken
    if not _HEADER_WORD.sub("", letters[taken:]) and not (taken and parts[-1].letters):
        return len(letters)
    return taken


def _may_be_withheld(choice: Choice, before: str, rest: str, promises: Promises) -> bool:
    """Whether the text may rightly end after the tokens `before`, though the `rest` was generated too."""
    words = _TAG.sub("", rest)
    if len(_compared(words)) <= _TOKEN_CHARS:
        is_stop_token = bool(promises.stop_token_ids) and choice.finish != "length"
        is_half_a_tag = promises.templated and _compared(words)[:1] in "<["
        if is_stop_token or is_half_a_tag or words.endswith("\ufffd"):
            return True
    # Past the model's own end, a parser may stop reading.
    if promises.ignore_eos and choice.reasoning and before.rstrip().endswith((">", "]", "[")):
        return True
    ways = (before, rest), (_TAG.sub("", before), words)
    return any(_starts_with_stop(stop, *way) for stop in promises.stops for way in ways)


def _starts_with_stop(stop: str, before: str, rest: str) -> bool:
    """Whether the stop begins before any word of the rest. It may have been delivered, with the rest of its token."""

    def bare(text: str) -> str:
        return text.encode("ascii", errors="ignore").decode().replace(" ", "")

    before, rest = bare(before)[-STOP_OVERHANG - len(stop) :], bare(rest)
    if bare(stop) in before:
        return True
    first_word = _COMPARED.search(rest)
    return 0 <= (before + rest).find(bare(stop)) <= len(before) + (first_word.start() if first_word else len(rest))


def _opens_call(choice: Choice, tags: str, rest: str, promises: Promises) -> bool:
    """Whether the rest may be a call. `tags` are those between it and the last piece that was delivered."""
    names = [tool.name for tool in promises.tools] + [call.name for call in choice.calls]
    if not names:
        return False
    letters = _compared(rest)
    if _CALL_TAG.search(tags) or _CALL_OPENING.match(letters) or letters.startswith(tuple(map(_compared, names))):
        return True
    # Some parsers drop all the content of a reply that has a call, or that must have one.
    has_call = bool(choice.calls) or promises.tool_choice in ("named", "required")
    return has_call and not choice.content.strip() and (tags.strip() != "" or not choice.reasoning.strip())


def _stands_among_calls(parts: list[_Part], rest: str) -> bool:
    """Whether what is left of the text stands between or after the calls, where a parser may also drop text."""
    left = "".join(part.letters[part.at :] for part in parts)
    if not left[:1].isalnum() and left in _compared(rest):
        return True
    text = _Part("", "", left)
    for piece in _TAG.split(rest):
        # Without tags, text may follow the last brace of a call.
        if not text.take(_compared(piece)):
            text.take(_compared(re.split(r"[}\])]", piece)[-1]))
    return not text.left


def _departure(parts: list[_Part], before: str, rest: str) -> str:
    begun = [part for part in parts if part.at] or parts[-1:]
    part = next((part for part in parts if part.left), begun[-1])
    at = _offset(part.text, part.at)
    delivered = part.text[max(0, at - _QUOTED_CHARS) : at + _QUOTED_CHARS]
    return (
        f"the {part.name} has {delivered!r}, where the tokens spell {before[-_QUOTED_CHARS:] + rest[:_QUOTED_CHARS]!r}"
    )


def _in_other_scripts(choice: Choice, spelled: str, promises: Promises) -> str:
    if spelled.isascii() or promises.tools or choice.calls or (promises.ignore_eos and choice.reasoning):
        return ""
    letters = _NOT_OTHER_SCRIPT.sub("", _TAG.sub("", spelled))
    was_stopped = bool(promises.stops or promises.stop_token_ids) and choice.finish != "length"
    if was_stopped or spelled.endswith("\ufffd"):
        letters = letters[:-_TOKEN_CHARS]
    lacking = Counter(letters) - Counter(choice.reasoning + choice.content + choice.refusal)
    if not lacking:
        return ""
    return f"the text lacks {''.join(lacking)[:_QUOTED_CHARS]!r}, which the tokens spell"
