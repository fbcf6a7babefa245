"""The one redactor that everything written passes through."""

import re
from collections.abc import Callable, Mapping
from functools import cache
from types import NoneType
from typing import Any, Literal, TypeVar, get_args, get_origin

import msgspec

from loadchaos.data.credentials import looks_secret
from loadchaos.data.exchange import Choice, Logprob, Reply
from loadchaos.data.finding import Example
from loadchaos.data.secret_text import SecretText, is_distinctive

T = TypeVar("T")

LEAST_SECRET_NUMBER = 1_000_000
"""A smaller number in a field such as `token` is a token's id, or a count."""
PLACEHOLDER = re.compile(r"\$\{\w+\}")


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
    # YAML and tables turn a key that is all digits into a number.
    if type(value) is int and label and value >= LEAST_SECRET_NUMBER and looks_secret(label):
        hidden = change(str(value), label)
        return value if hidden == str(value) else hidden
    # Tokens spell out a text in pieces, each too short to be recognised, so they go if that text would change.
    if isinstance(value, Choice) and _spell_a_change(value.logprobs, change):
        value = msgspec.structs.replace(value, logprobs=[])
    if isinstance(value, Reply) and _spell_a_change(value.prompt_scores, change):
        value = msgspec.structs.replace(value, prompt_scores=[])
    if isinstance(value, Example) and value.wrong_token:
        # Its few tokens may hold only a part of a secret, so the whole texts that they came from decide.
        replies = [value.exchange.reply, *([value.reference.exchange.reply] if value.reference else [])]
        if _map_texts(replies, change) != replies:
            value = msgspec.structs.replace(value, wrong_token=None)
    if isinstance(value, msgspec.Struct):
        changed = {name: _map_texts(getattr(value, name), change) for name in _open_fields(type(value))}
        return msgspec.structs.replace(value, **changed)
    if isinstance(value, dict):
        return {_map_texts(key, change): _map_texts(item, change, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return type(value)(_map_texts(item, change, label) for item in value)
    return value


def _spell_a_change(tokens: list[Logprob], change: Callable[[str, str], str]) -> bool:
    spelled = "".join(entry.token for entry in tokens)
    return change(spelled, "") != spelled


@cache
def _open_fields(kind: type[msgspec.Struct]) -> list[str]:
    return [field.name for field in msgspec.structs.fields(kind) if _may_hold_text(field.type)]


def _may_hold_text(annotation: Any) -> bool:
    if get_origin(annotation) is Literal or annotation in (NoneType, Ellipsis, bool, int, float):
        return False
    return not get_args(annotation) or any(map(_may_hold_text, get_args(annotation)))


class Redactor:
    """Replaces each secret by its placeholder, `${VAR}`, so that a stored request can be sent again."""

    def __init__(self, placeholders: Mapping[str, str]) -> None:
        self.placeholders = {secret: name for secret, name in placeholders.items() if secret}
        self._secrets = {name: secret for secret, name in reversed(self.placeholders.items())}
        self._search = SecretText(self.placeholders)

    @property
    def variables(self) -> list[str]:
        return sorted(name[2:-1] for name in self._secrets)

    def text(self, text: str) -> str:
        return self._search.replaced(text)

    def output(self, text: str) -> str:
        """Finished output, such as JSON or YAML, in which a secret that is a plain word may be a part of the syntax."""
        return self._search.replaced(text, spare_words=True)

    def value(self, text: str, label: str = "") -> str:
        """A key or a value in structured data, under the key `label`.

        If a secret is a plain word, such as `stream`, that word on its own is more likely the API's than the secret.
        """
        if text in self.placeholders:
            is_secret = is_distinctive(text) or looks_secret(label)
            return self.placeholders[text] if is_secret else text
        return self.text(text)

    def data(self, value: T) -> T:
        changed: T = _map_texts(value, self.value) if self.placeholders else value
        return changed

    def encode(self, value: object) -> bytes:
        """The value as JSON, without secrets. Searching the bytes first is much quicker than visiting each string."""
        encoded = msgspec.json.encode(value)
        if self._search.may_be_in_json(encoded):
            return msgspec.json.encode(self.data(value))
        return encoded

    def restore(self, value: T) -> T:
        def fill(text: str, _: str) -> str:
            return PLACEHOLDER.sub(lambda found: self._secrets.get(found[0], found[0]), text)

        changed: T = _map_texts(value, fill) if self.placeholders else value
        return changed
