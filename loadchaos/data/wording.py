"""What a server's message says about a fault, without what changes from one request to the next.

One bug words its message differently each time: it holds ids, sizes, addresses and pieces of the request. Two bugs may
differ only in a status, an error number or their last words. `gist` drops the first kind of difference and keeps the
second, so that its result can be a finding's cause.
"""

import re
from collections.abc import Iterable, Iterator
from hashlib import blake2s

from loadchaos.data.exchange import Exchange, Refusal, clip
from loadchaos.data.redact import PLACEHOLDER
from loadchaos.data.units import Json

GAP = "…"
"""Stands for a part that changes."""
_CAUSE_CHARS = 160
"""A longer gist is cut here, and a digest stands for the rest."""
_END_WORDS = 100
"""A very long message loses its middle when it is read, at places that move with its numbers. So its ends count."""
_START_WORDS = 40
"""Of a message whose end is lost, these first words count, since the cut moves with its numbers too."""
_BRIEF_END_CHARS = 300
_QUOTED_START_CHARS, _QUOTED_CHARS = 12, 4000
"""A log line quotes a prompt if it holds so much of its start. So much of that prompt is then looked for."""
_USUAL_STATUSES = (0, 200, 400, 500)
_ECHOED_WORDS, _OPENING_WORDS = 5, 3
"""So many words in a row were copied from a prompt that has them too; fewer will do if they are how it starts."""
_PROMPT_FIELDS = ("content", "text", "prompt", "input", "system", "instructions", "output", "arguments")

_QUOTED = r"(?<!\w)(?P<quote>['\"`])(?P<quoted>.*?)(?:(?P=quote)(?!\w)|$)"
_IN_A_WORD = r"[^\s,;(){}\[\]'\"`]"
_TELLING = (
    # A key of a JSON object, and the texts in it that describe an error.
    r"['\"](?:error|message|msg|detail|type|reason)['\"]: ?(?:['\"](?![^'\"]*['\"]:))?",
    # The number of a status, an error or a signal.
    r"(?i:\b(?:http|status|code|errno|error|signal))[ :=]{1,2}-?\d{1,3}(?![\w/-]|[.:]\d)",
    # A name from the server's own code.
    r"(?:KeyError:|\b(?:attribute|argument|named?|field|parameter)) ['\"`][A-Za-z_.]+['\"`]",
    r"'[A-Za-z_.]+' object",
    r"^'[A-Za-z_]+'$",
    # A type of number or of text.
    r"(?i:\b(?:b?float|u?int|fp|bf|utf-?)(?:4|8|16|32|64)\b)",
)
_CHANGING = (
    _QUOTED,
    rf"(?<!{_IN_A_WORD}){_IN_A_WORD}*?\d{_IN_A_WORD}*(?: (?:bytes|[kKMGT]i?B|[mµn]?s)\b)?",
    # These ids have no digit now and then.
    r"\b(?:chatcmpl|cmpl|req|msg|resp)[-_][A-Za-z]{12,}\b",
    r"\b[a-f]{7,}\b",
)
_PARTS = re.compile(f"(?P<telling>{'|'.join(_TELLING)})|{'|'.join(_CHANGING)}", re.MULTILINE)
_FRAMES = re.compile(
    r'Traceback \(most recent call last\):(?s:.*)File "[^"]*", line \d+, in (?P<function>\S+)(?:\n[ \t].*)*\s*'
)
"""The way to an exception differs between versions and between APIs. Only the function that raised it counts."""
_FIRST_WORD, _LAST_WORD = re.compile(r"\A[!-~]{1,200}(?![!-~])"), re.compile(r"(?<![!-~])[!-~]{1,200}\Z")
_GAPS = re.compile(rf"{GAP}(?:[^\w(){{}}\[\]]*{GAP})+")
UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{UNSPACED}]|(?:(?<!\\)|(?![nrt]))[^\W{UNSPACED}]+")
"""In scripts that have no spaces, each character counts as a word. The letter of an escaped newline is part of none."""


def skeleton(message: str, request: Json | None = None) -> str:
    """The message with a gap for each part that changes. What is left stands in it letter for letter."""
    if request is not None:
        message = _without_echoes(message, request)
    # In a stored message a variable stands for a key. Both must leave the same gap, and a key has digits.
    message = PLACEHOLDER.sub("0", message)
    return _GAPS.sub(GAP, _PARTS.sub(lambda part: part["telling"] or GAP, message))


def gist(message: str, request: Json | None = None, *, is_cut: bool = False) -> str:
    """The skeleton as one short line. Two skeletons that differ anywhere have different gists."""
    if is_cut:
        words = skeleton(message, request).split()[:_START_WORDS]
    else:
        words = skeleton(without_frames(message), request).split()
        del words[_END_WORDS:-_END_WORDS]
    text = " ".join(words)
    if len(text) <= _CAUSE_CHARS:
        return text
    return f"{clip(text, _CAUSE_CHARS)} #{digest(text)}"


def ends(text: str, start_chars: int, end_chars: int) -> str:
    """A long text without its middle. No word is split, since a few letters of a key could not be recognised."""
    if len(text) <= start_chars + end_chars + len(GAP):
        return text
    start, end = text[:start_chars], text[-end_chars:]
    return f"{_LAST_WORD.sub('', start)}{GAP}{_FIRST_WORD.sub('', end)}"


def in_brief(message: str) -> str:
    """As much of a message as a finding quotes. Its examples have the rest."""
    return ends(message, _BRIEF_END_CHARS, _BRIEF_END_CHARS)


def without_frames(message: str) -> str:
    return _FRAMES.sub(r"Traceback in \g<function>: ", message)


def headline(message: str) -> str:
    """The first line, or the exception that ends a traceback."""
    return without_frames(message).partition("\n")[0]


def failure_cause(exchange: Exchange) -> str:
    """The cause of an error response: its gist, and its status unless that is the usual 400 or 500."""
    error = exchange.reply.error or Refusal("")
    return _with_status(error, gist(error.message, exchange.op.body, is_cut=error.is_cut))


def failure_skeleton(exchange: Exchange) -> str:
    """Like `failure_cause`, but with nothing left out, so that it can be held against the start of another message."""
    error = exchange.reply.error or Refusal("")
    return _with_status(error, skeleton(error.message, exchange.op.body))


def _with_status(error: Refusal, said: str) -> str:
    # In a stream, the same exception comes as a frame that may have no status.
    if said and error.code in _USUAL_STATUSES:
        return said
    return f"HTTP {error.code or 500}: {said}".removesuffix(": ")


def logged_cause(signature: str, line: str, requests: Iterable[Json] = ()) -> str:
    """The cause of a log entry: its signature, and what the line says after the exception or the fatal phrase.

    The line may quote the prompt of any of the requests.
    """
    if re.search(r": +\S", signature):
        return signature  # It holds its message already, without the values that follow.
    name = signature.partition(" in ")[0]
    _, is_named, rest = line.partition(name)
    prompts = (prompt for request in requests for prompt in _prompts_in(request))
    quoted = [prompt[:_QUOTED_CHARS] for prompt in prompts if _starts_a_quote(prompt, rest)]
    if quoted:
        rest = _without_echoes(rest, {"prompt": quoted})
    # What follows the first sentence is advice, or an account of memory that has other parts each time.
    said = gist(rest.partition(". ")[0].strip(": ."))
    return f"{signature}: {said}" if is_named and re.search(r"[^\W\d]", said) else signature


def quotations(message: str, request: Json) -> str:
    """What the message quotes, ids and the request aside. It may be the model's output, or say what went wrong."""
    if not re.search(_QUOTED, message):
        return ""
    parts = _PARTS.finditer(_without_echoes(message, request))
    return " ".join(skeleton(part["quoted"]) for part in parts if part["quoted"]).strip(f"{GAP} ")


def digest(text: str) -> str:
    return blake2s(text.encode(errors="replace"), digest_size=4).hexdigest()


def _starts_a_quote(prompt: str, line: str) -> bool:
    """A logger may escape the prompt's line breaks, so only its first line is looked for."""
    start = prompt[:_QUOTED_START_CHARS].strip().partition("\n")[0]
    return bool(start) and start in line


def _without_echoes(message: str, request: Json) -> str:
    """Words are compared without what stands between them, since a server may escape or cut what it quotes."""
    prompts = [_WORD.findall(text) for text in _prompts_in(request)]
    everything = " " + " | ".join(" ".join(prompt) for prompt in prompts)
    openings = {tuple(prompt[:length]) for prompt in prompts for length in range(_OPENING_WORDS, _ECHOED_WORDS)}
    found = list(_WORD.finditer(message))
    words = tuple(word[0] for word in found)
    is_echo = bytearray(len(message))
    for first in range(len(words)):
        for length in range(1, min(_ECHOED_WORDS, len(words) - first) + 1):
            run = words[first : first + length]
            if run in openings or (length == _ECHOED_WORDS and " " + " ".join(run) in everything):
                start, end = found[first].start(), found[first + length - 1].end()
                is_echo[start:end] = b"\1" * (end - start)
    # The punctuation that follows an echo may be the prompt's or the server's.
    chunks = r"\S+(?: [,.;:]+(?!\S))?"
    return re.sub(chunks, lambda chunk: GAP if any(is_echo[chunk.start() : chunk.end()]) else chunk[0], message)


def _prompts_in(value: object, field: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for name, member in value.items():
            yield from _prompts_in(member, name)
    elif isinstance(value, list):
        for member in value:
            yield from _prompts_in(member, field)
    elif isinstance(value, str) and field in _PROMPT_FIELDS:
        yield value
