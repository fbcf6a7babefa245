"""The one redactor that everything written passes through."""

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import quote, quote_plus

import msgspec

T = TypeVar("T")

SHORTEST_SECRET = 6
"""A shorter key (`x`, `EMPTY`) is a placeholder, and replacing it would garble ordinary text."""
_TELLING_PART = 6


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of JSON-like data with every string value changed."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {key: map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change) for item in value]
    return value


def _spellings(secret: str) -> list[str]:
    """As it is, and as a server may echo it in JSON or in a URL."""
    plain = [secret, json.dumps(secret)[1:-1], json.dumps(secret, ensure_ascii=False)[1:-1]]
    quoted = [quote(secret), quote(secret, safe=""), quote_plus(secret)]
    return [*plain, *(each.replace("/", "\\/") for each in plain), *quoted]


class Redactor:
    """Replaces each secret by its placeholder, `${VAR}`, so that a stored request can be sent again."""

    def __init__(self, placeholders: Mapping[str, str]) -> None:
        self._secrets = {secret: name for secret, name in placeholders.items() if len(secret) >= SHORTEST_SECRET}
        spellings = {spelling: name for secret, name in self._secrets.items() for spelling in _spellings(secret)}
        self._spellings = sorted(spellings.items(), key=lambda item: -len(item[0]))
        ends = {end for spelling in spellings for end in (spelling[:_TELLING_PART], spelling[-_TELLING_PART:])}
        self._encoded_ends = [msgspec.json.encode(end)[1:-1] for end in ends]

    @property
    def variables(self) -> list[str]:
        return sorted({name[2:-1] for name in self._secrets.values()})

    def text(self, text: str) -> str:
        for secret, name in self._spellings:
            text = text.replace(secret, name)
        # An excerpt can start or end in the middle of a secret, at an ellipsis or with the text itself.
        for secret, name in self._spellings:
            if secret[:_TELLING_PART] in text or secret[-_TELLING_PART:] in text:
                text = f"…{text}…"
                for length in range(len(secret) - 1, _TELLING_PART - 1, -1):
                    text = text.replace(secret[:length] + "…", name + "…").replace("…" + secret[-length:], "…" + name)
                text = text[1:-1]
        return text

    def data(self, value: T) -> T:
        return self._change(value, self.text)

    def encode(self, value: object) -> bytes:
        """The value as JSON, without secrets. Searching the bytes first is much quicker than visiting each string."""
        encoded = msgspec.json.encode(value)
        if any(end in encoded for end in self._encoded_ends):
            return msgspec.json.encode(map_strings(msgspec.json.decode(encoded), self.text))
        return encoded

    def restore(self, value: T) -> T:
        def fill(text: str) -> str:
            for secret, name in self._secrets.items():
                text = text.replace(name, secret)
            return text

        return self._change(value, fill)

    def _change(self, value: T, change: Callable[[str], str]) -> T:
        if not self._secrets:
            return value
        return msgspec.convert(map_strings(msgspec.to_builtins(value), change), type(value))
