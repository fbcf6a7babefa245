"""JSON in a reply's text, and whether it fits a schema."""

import json
from functools import lru_cache
from typing import Any

import msgspec

from loadchaos.data.exchange import clip
from loadchaos.data.units import Json

_CORE_KEYWORDS = {"type", "const", "enum", "required", "additionalProperties"}
"""Every grammar engine enforces these; the others, such as `pattern` or `minimum`, only some do."""
_DECODER = json.JSONDecoder(strict=False)


class Misfit(msgspec.Struct, frozen=True):
    message: str
    is_core: bool


def leading_value(text: str) -> tuple[Any, str] | None:
    """The JSON value that the text starts with and the text after it, if there is a whole one."""
    text = text.lstrip()
    try:
        value, end = _DECODER.raw_decode(text)
    except (ValueError, RecursionError):
        return None
    return value, text[end:]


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
    return Misfit(clip(f"{error.message} (at {path})", 300), bool(_CORE_KEYWORDS.intersection(error.schema_path[-1:])))


@lru_cache(maxsize=256)
def _validator(schema: bytes) -> Any:
    import jsonschema_rs

    def refuse(uri: str) -> Any:
        raise ValueError(f"references are not followed: {uri}")

    try:
        return jsonschema_rs.validator_for(msgspec.json.decode(schema), retriever=refuse)
    except (ValueError, jsonschema_rs.ReferencingError):
        return None
