"""What a server says about itself."""

from typing import Any

import msgspec

from loadchaos.apis.errors import DECODE_ERRORS
from loadchaos.data.exchange import clip

_INFO_PATHS = {"llamacpp": "/props", "sglang": "/server_info", "library": "/api/version"}
_CONTEXT_KEYS = ("max_model_len", "context_window", "context_length", "max_total_tokens", "n_ctx")
_NESTS = ("meta", "default_generation_settings")


def read_object(text: str) -> dict[str, Any]:
    try:
        value = msgspec.json.decode(text)
    except DECODE_ERRORS:
        return {}
    return value if isinstance(value, dict) else {}


def read_models(text: str) -> dict[str, dict[str, Any]]:
    """The entries of /v1/models, by id."""
    entries = read_object(text).get("data")
    listed = entries[:1000] if isinstance(entries, list) else []
    return {entry["id"]: entry for entry in listed if isinstance(entry, dict) and isinstance(entry.get("id"), str)}


def info_path(model: dict[str, Any]) -> str:
    """Where this kind of server states its version."""
    return _INFO_PATHS.get(str(model.get("owned_by")), "/version")


def software(model: dict[str, Any], info: dict[str, Any]) -> str:
    words = (model.get("owned_by"), info.get("version") or info.get("build_info"))
    return clip(" ".join(word for word in words if isinstance(word, str)), 80)


def context_length(*documents: dict[str, Any]) -> int:
    for document in documents:
        for place in (document, *(document.get(nest) for nest in _NESTS)):
            for key in _CONTEXT_KEYS:
                if isinstance(place, dict) and type(length := place.get(key)) is int and 0 < length < 2**31:
                    return length
    return 0
