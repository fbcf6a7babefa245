"""The one redactor that everything written passes through."""

import json
import re
from collections.abc import Callable, Mapping
from functools import cache
from types import NoneType
from typing import Any, Literal, TypeVar, get_args, get_origin
from urllib.parse import quote, quote_plus

import msgspec

from loadchaos.data.exchange import Choice

T = TypeVar("T")

SHORTEST_SECRET = 6
"""A shorter key (`x`, `EMPTY`) is a placeholder, and replacing it would garble ordinary text."""
_SHORTEST_PIECE = 6
"""Less of a secret than this tells nothing of use."""
_WORD = r"(?:[A-Z]?[a-z]+|[A-Z]+)"
_ORDINARY = re.compile(rf"(?=.{{,15}}\Z)[-_ ]?{_WORD}(?:[-_ ]{_WORD})*[-_ ]?")
"""A few plain words, such as `required` or `max_tokens`, which a text may hold by chance."""

_SECRET_WORD = re.compile(r"secret|passw(or)?d|passphrase|credential|authorization|cookie|signature")
_SECRET_END = re.compile(r"(^|_|api|access|auth)(key|token)(_?\d+)?$|api_?keys$|(^|_)(auth|sig|pass|jwt|bearer)$")
_HARMLESS = re.compile(
    r"_(file|path|dir|env|name|header|stdin)$|(^|_)(bos|eos|pad|unk|stop|start|end|first|per|max|cache|idempotency"
    r"|routing|public|ssl|tls)_(key|token)$"
)


def looks_secret(name: str) -> bool:
    """Whether the name of a header, variable, flag, query parameter or field suggests that its value is a secret."""
    words = re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    return not _HARMLESS.search(words) and bool(_SECRET_WORD.search(words) or _SECRET_END.search(words))


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of JSON-like data with every string value changed."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {key: map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change) for item in value]
    return value


def _map_texts(value: Any, change: Callable[[str, str], str], label: str = "") -> Any:
    """A copy of typed data with each text and dict key changed. `change` also gets the key above a text.

    Field names, tags and enumerated values are no texts, so the copy always decodes.
    """
    if isinstance(value, str):
        return change(value, label)
    # Tokens spell out a text in pieces, each too short to be recognised, so they go if that text would change.
    if isinstance(value, Choice) and change(spelled := "".join(each.token for each in value.logprobs), "") != spelled:
        value = msgspec.structs.replace(value, logprobs=[])
    if isinstance(value, msgspec.Struct):
        changed = {name: _map_texts(getattr(value, name), change) for name in _open_fields(type(value))}
        return msgspec.structs.replace(value, **changed)
    if isinstance(value, dict):
        return {_map_texts(key, change): _map_texts(item, change, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return type(value)(_map_texts(item, change, label) for item in value)
    return value


@cache
def _open_fields(kind: type[msgspec.Struct]) -> list[str]:
    return [field.name for field in msgspec.structs.fields(kind) if _may_hold_text(field.type)]


def _may_hold_text(annotation: Any) -> bool:
    if get_origin(annotation) is Literal or annotation in (NoneType, Ellipsis, bool, int, float):
        return False
    return not get_args(annotation) or any(map(_may_hold_text, get_args(annotation)))


def _spellings(secret: str) -> list[str]:
    """As it is, and as a server may echo it in JSON or in a URL."""
    plain = [secret, json.dumps(secret)[1:-1], json.dumps(secret, ensure_ascii=False)[1:-1]]
    quoted = [quote(secret), quote(secret, safe=""), quote_plus(secret)]
    return [*plain, *(each.replace("/", "\\/") for each in plain), *quoted]


def _whole(secret: str) -> str:
    """A pattern. Plain words are no secret inside a longer word, but they may follow a flag, as in `-psesame`."""
    if _ORDINARY.fullmatch(secret):
        return rf"(?:(?<![\w-])|(?<=\s-\w)|(?<=\\[nrt])){re.escape(secret)}(?![\w-])"
    return re.escape(secret)


def _without_pieces(text: str, secret: str, name: str) -> str:
    """An excerpt can be cut inside a secret: at an ellipsis, or at its own start or end.

    Any text starts and ends somewhere, so plain words there are not taken for a piece.
    """
    for length in range(len(secret) - 1, _SHORTEST_PIECE - 1, -1):
        head, tail = secret[:length], secret[-length:]
        for dots in ("…", "..."):
            text = text.replace(head + dots, name + dots).replace(dots + tail, dots + name)
        if text.endswith(head) and not _ORDINARY.fullmatch(head):
            text = text.removesuffix(head) + name
        if text.startswith(tail) and not _ORDINARY.fullmatch(tail):
            text = name + text.removeprefix(tail)
    return text


class Redactor:
    """Replaces each secret by its placeholder, `${VAR}`, so that a stored request can be sent again."""

    def __init__(self, placeholders: Mapping[str, str]) -> None:
        self._secrets = {secret: name for secret, name in placeholders.items() if len(secret) >= SHORTEST_SECRET}
        spellings = {spelling: name for secret, name in self._secrets.items() for spelling in _spellings(secret)}
        self._spellings = dict(sorted(spellings.items(), key=lambda item: -len(item[0])))
        self._wholes = re.compile("|".join(map(_whole, self._spellings)))
        self._ends = {end for each in spellings for end in (each[:_SHORTEST_PIECE], each[-_SHORTEST_PIECE:])}
        self._encoded_ends = [msgspec.json.encode(end)[1:-1] for end in self._ends]

    @property
    def variables(self) -> list[str]:
        return sorted({name[2:-1] for name in self._secrets.values()})

    def text(self, text: str) -> str:
        if not self._ends or not any(end in text for end in self._ends):
            return text
        text = self._wholes.sub(lambda found: self._spellings[found[0]], text)
        for secret, name in self._spellings.items():
            if secret[:_SHORTEST_PIECE] in text or secret[-_SHORTEST_PIECE:] in text:
                text = _without_pieces(text, secret, name)
        return text

    def value(self, text: str, label: str = "") -> str:
        """A key or a value in structured data, under the key `label`.

        If a secret is a plain word, such as `stream`, that word on its own is more likely the API's than the secret.
        """
        if text in self._secrets and _ORDINARY.fullmatch(text) and not looks_secret(label):
            return text
        return self.text(text)

    def data(self, value: T) -> T:
        changed: T = _map_texts(value, self.value) if self._secrets else value
        return changed

    def encode(self, value: object) -> bytes:
        """The value as JSON, without secrets. Searching the bytes first is much quicker than visiting each string."""
        encoded = msgspec.json.encode(value)
        if any(end in encoded for end in self._encoded_ends):
            return msgspec.json.encode(self.data(value))
        return encoded

    def restore(self, value: T) -> T:
        def fill(text: str, _: str) -> str:
            for secret, name in self._secrets.items():
                text = text.replace(name, secret)
            return text

        changed: T = _map_texts(value, fill) if self._secrets else value
        return changed
