"""What a server says about itself."""

import re
from typing import Any

import msgspec

from loadchaos.apis.errors import DECODE_ERRORS
from loadchaos.data.exchange import clip

Documents = dict[str, dict[str, Any]]
"""The JSON objects that a server gave, by path."""

_INFO_PATHS = {
    "vllm": ("/version",),
    "tensorrt_llm": ("/version",),
    "sglang": ("/server_info", "/get_server_info"),
    "llamacpp": ("/props",),
    "tgi": ("/info",),
    "ollama": ("/api/version", "/api/ps"),
    "litellm": ("/model/info",),
}
"""By the software's name. The first four give that name as a model's `owned_by`."""
_CONTEXT_KEYS = ("max_model_len", "context_window", "context_length", "n_ctx", "max_input_tokens", "max_req_input_len")
_NESTS = ("meta", "default_generation_settings", "model_info")
_CONTEXT_IN_REFUSAL = re.compile(
    r"(?:context (?:length|size|window)(?: is| of)? \(?|max_model_len=(?:\w+=)?|`max_new_tokens` must be <= )"
    r"(\d[\d,]{1,10})"
)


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


def entry_of(models: dict[str, dict[str, Any]], model: str) -> dict[str, Any]:
    """An adapter has the sizes of its parent. A server with one model may take any name for it."""
    entry = models.get(model) or (next(iter(models.values())) if len(models) == 1 else {})
    stated = {key: value for key, value in entry.items() if value is not None}
    return models.get(str(entry.get("parent")), {}) | stated | {"id": model}


def adapters(models: dict[str, dict[str, Any]], model: str) -> list[str]:
    return [name for name, entry in models.items() if entry.get("parent") == model != name]


def lora_ids(text: str) -> list[int]:
    """The ids in llama.cpp's /lora-adapters."""
    try:
        listed = _objects(msgspec.json.decode(text))
    except DECODE_ERRORS:
        return []
    return [each["id"] for each in listed if type(each.get("id")) is int]


def info_paths(entry: dict[str, Any]) -> tuple[str, ...]:
    """Where the server may state its version and size. Behind a gateway, any engine's page may be passed on."""
    every = dict.fromkeys(path for paths in _INFO_PATHS.values() for path in paths)
    return _INFO_PATHS.get(_owner(entry), tuple(every))


def software(entry: dict[str, Any], documents: Documents) -> str:
    """Empty where it cannot be told. A gateway's `owned_by`, such as "openai" or "local", names no software."""
    name, stated = _recognise(entry, documents)
    version = next((text for each in stated if (text := each.get("version") or each.get("build_info"))), "")
    return clip(f"{name} {version if isinstance(version, str) else ''}".strip(), 80)


def sizes(entry: dict[str, Any], documents: Documents) -> dict[str, int]:
    """The sizes that the server states, under the names of the baseline's fields."""
    name, stated = _recognise(entry, documents)
    names = (entry.get("id"), f"{entry.get('id')}:latest")
    # Ollama and LiteLLM describe each model in a list.
    listed = [item for each in stated for key in ("models", "data") for item in _objects(each.get(key))]
    places = [entry, *stated, *(item for item in listed if item.get("model_name", item.get("model")) in names)]
    places = [each for place in places for each in _objects([place, *map(place.get, _NESTS)])]
    ranks = _objects(stated[0].get("internal_states")) if stated else []  # SGLang gives one document at two paths.
    running = sum(_number([rank], "effective_max_running_requests_per_dp") for rank in ranks)
    found = {
        # TGI's name for the context is SGLang's for the size of its KV cache.
        "context": _number(places, *(("max_total_tokens",) if name == "tgi" else _CONTEXT_KEYS)),
        "slots": running or _number(stated, "total_slots", "max_running_requests", "max_batch_size"),
        "block_tokens": _number(stated, "page_size"),
        "kv_tokens": _number(stated, "max_total_num_tokens") * max(1, len(ranks)),
    }
    return {key: size for key, size in found.items() if size}


def context_in_refusal(message: str) -> int:
    return int(found[1].replace(",", "")) if (found := _CONTEXT_IN_REFUSAL.search(message)) else 0


def _recognise(entry: dict[str, Any], documents: Documents) -> tuple[str, list[dict[str, Any]]]:
    """The software's name, and those of the documents that are its own."""

    def stated(name: str) -> list[dict[str, Any]]:
        return [documents[path] for path in _INFO_PATHS[name] if documents.get(path)]

    signs = {
        "sglang": any(_objects(each.get("internal_states")) for each in stated("sglang")),
        "llamacpp": any("total_slots" in each for each in stated("llamacpp")),
        "tgi": any(each.get("router") == "text-generation-router" for each in stated("tgi")),
        "ollama": "version" in documents.get("/api/version", {}),
        "litellm": any("model_info" in item for each in stated("litellm") for item in _objects(each.get("data"))),
    }
    name = _owner(entry) or next((name for name, is_seen in signs.items() if is_seen), "")
    return name, stated(name) if name else []


def _owner(entry: dict[str, Any]) -> str:
    """The software that a model's `owned_by` starts with, as vLLM's Rust frontend says `vllm-frontend-rs`."""
    owned_by = str(entry.get("owned_by")).lower()
    return next((name for name in _INFO_PATHS if owned_by.startswith(name)), "")


def _objects(values: Any) -> list[dict[str, Any]]:
    return [each for each in values if isinstance(each, dict)] if isinstance(values, list) else []


def _number(places: list[dict[str, Any]], *keys: str) -> int:
    values = (place.get(key) for place in places for key in keys)
    return next((value for value in values if type(value) is int and 0 < value < 2**31), 0)
