"""JSON in a reply's text, and whether it fits a schema."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import msgspec

from loadchaos.data.exchange import clip
from loadchaos.data.units import Json

_CORE_KEYWORDS = {"type", "const", "enum", "required", "additionalProperties"}
"""Every grammar engine enforces these; the others, such as `pattern` or `minimum`, only some do."""
_DECODER = json.JSONDecoder(strict=False)
_CUT_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*\\?|[-+.\\\w]{0,12}', re.DOTALL)
"""An open string, or the start of a number, a literal or an escape."""
_SEPARATORS = re.compile(r"[\s,:]*")


class Misfit(msgspec.Struct, frozen=True):
    message: str
    is_core: bool
    path: tuple[str | int, ...] = ()
    """The keys and indexes that lead to the offending value."""


def leading_value(text: str) -> tuple[Any, str] | None:
    """The JSON value that the text starts with and the text after it, if there is a whole one."""
    text = text.lstrip()
    try:
        value, end = _DECODER.raw_decode(text)
    except (ValueError, RecursionError):
        return None
    return value, text[end:]


def first_flaw(text: str) -> int | None:
    """Where a text stops being the start of a JSON value; None if some ending would make it whole."""
    text = text.lstrip()
    try:
        _DECODER.raw_decode(text)
    except json.JSONDecodeError as error:
        return None if _CUT_TOKEN.fullmatch(text, error.pos) else error.pos
    except (ValueError, RecursionError):
        pass
    return None


def misfit(value: Any, schema: Json) -> Misfit | None:
    """The first way in which a value breaks a schema. A schema that cannot be used objects to nothing."""
    if (validator := _validator(msgspec.json.encode(schema))) is None:
        return None
    try:
        error = next(iter(validator.iter_errors(value)), None)
    except (ValueError, RecursionError):
        return Misfit("the value is too deep, or holds half a character", is_core=False)
    if error is None:
        return None
    path = "".join(f"/{step}" for step in error.instance_path) or "the top level"
    is_core = bool(_CORE_KEYWORDS.intersection(error.schema_path[-1:]))
    unexpected = getattr(error.kind, "unexpected", [])[:1]
    return Misfit(clip(f"{error.message} (at {path})", 300), is_core, (*error.instance_path, *unexpected))


def source_at(text: str, path: Sequence[str | int]) -> str:
    """The value at this path, with its key, as it is written in a text that starts with whole JSON."""
    start = value_at = len(text) - len(text.lstrip())
    try:
        for step in path:
            # Of two equal keys, the last one holds.
            places = {name: (begins, value) for name, begins, value in _members(text, value_at)}
            start, value_at = places.get(str(step), (start, value_at))
        return text[start : _DECODER.raw_decode(text, value_at)[1]]
    except RecursionError:
        return text[start:]


def _members(text: str, at: int) -> Iterator[tuple[str, int, int]]:
    """For each member of the object or array that opens here: its key or index, its start, and its value's start."""

    def skip(position: int) -> int:
        found = _SEPARATORS.match(text, position)
        return found.end() if found else position

    opener, index, at = text[at], 0, at + 1
    while opener in "{[" and text[start := skip(at)] not in "}]":
        name, at = _DECODER.raw_decode(text, start) if opener == "{" else (str(index), start)
        yield name, start, skip(at)
        index, at = index + 1, _DECODER.raw_decode(text, skip(at))[1]


def import_validator() -> Any:
    """It takes 6 MB, and a load of plain chat does without it."""
    import jsonschema_rs

    return jsonschema_rs


@lru_cache(maxsize=256)
def _validator(schema: bytes) -> Any:
    jsonschema_rs = import_validator()

    def refuse(uri: str) -> Any:
        raise ValueError(f"references are not followed: {uri}")

    try:
        return jsonschema_rs.validator_for(msgspec.json.decode(schema), retriever=refuse)
    except (ValueError, jsonschema_rs.ReferencingError):
        return None
