"""A gateway may copy its own keys into the requests that it forwards, and they must not get into the record.

No profile names these keys, so the run's redaction does not know them.
"""

import re
from typing import Any

from aiohttp import web

from loadchaos.apis.meaning import meaningful_part
from loadchaos.data.credentials import credential_spans, looks_secret
from loadchaos.data.exchange import clip
from loadchaos.data.redact import map_strings
from loadchaos.data.units import Json
from loadchaos.traffic.marker import markers_in

_HIDDEN = "[key]"
_SHORTEST_KEY = 8
_LONGEST_TEXT = 2000
"""Of a text in an added field, which may be a copy of the whole prompt."""
_OPAQUE = re.compile(r"(?<![\w-])(?:sk-[\w-]{6,}|(?=[\w+/=.-]*\d)[\w+/=.-]{24,})")
"""A word that may be a key, whatever its field is called."""


def without_keys(body: Json, request: web.BaseRequest) -> Json:
    """The whole body. The fields that are compared lose only the keys that came in the headers or the query too."""
    compared = meaningful_part(body)
    kept = {name: value if name in compared else _screened(value, name) for name, value in body.items()}
    given = [value for name, value in request.headers.items() if looks_secret(name) or "auth" in name.lower()]
    for value in (*given, *request.query.values()):
        key = value.rpartition(" ")[2]
        if len(key) >= _SHORTEST_KEY:
            kept = map_strings(kept, lambda text, key=key: text.replace(key, _HIDDEN))  # type: ignore[misc]
    return kept


def _screened(value: Any, name: str) -> Any:
    if looks_secret(name) and isinstance(value, str | list | dict):
        return _HIDDEN
    if isinstance(value, dict):
        return {field: _screened(member, field) for field, member in value.items()}
    if isinstance(value, list):
        return [_screened(member, name) for member in value]
    if not isinstance(value, str):
        return value
    text = clip(value, _LONGEST_TEXT)
    for start, end in sorted(credential_spans(text), reverse=True):
        text = text[:start] + _HIDDEN + text[end:]
    return _OPAQUE.sub(lambda word: word[0] if markers_in(word[0]) else _HIDDEN, text)
