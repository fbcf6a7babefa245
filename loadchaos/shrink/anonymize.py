"""`--redact`: a reproduction without the user's prompts and host names."""

import re
from random import Random
from typing import Any

from msgspec.structs import replace

from loadchaos.data.op import Op
from loadchaos.data.redact import map_strings
from loadchaos.plan import text
from loadchaos.plan.marker import markers_in
from loadchaos.plan.modifiers import image_part

PLACEHOLDER_URL = "http://127.0.0.1:8000"
_PROSE_KEYS = ("content", "text", "prompt", "description", "reasoning", "reasoning_content", "user", "title", "suffix")
_ADDRESS = re.compile(r"(?<=://)[^/\s'\"]+|\b\d{1,3}(?:\.\d{1,3}){3}\b")


def without_prompts(step: Op) -> Op:
    body = {key: value for key, value in step.body.items() if key != "metadata"}
    return replace(step, body=_replace_prose(body))


def _replace_prose(value: Any, key: str = "") -> Any:
    if isinstance(value, dict) and value.get("type") == "image_url":
        return image_part(0)
    if isinstance(value, dict):
        kept = {
            name: item for name, item in value.items() if name != "name" or value.get("role") not in ("user", "system")
        }
        return {name: _replace_prose(item, name) for name, item in kept.items()}
    if isinstance(value, list):
        return [_replace_prose(item, key) for item in value]
    if isinstance(value, str) and key == "arguments":
        return re.sub(r'"(?:[^"\\]|\\.)*"(\s*:)?', lambda found: found[0] if found[1] else '"river"', value)
    return _filler_like(value) if isinstance(value, str) and value and key in _PROSE_KEYS else value


def _filler_like(original: str) -> str:
    """As many words, and multi-byte if the original was: length and encoding are common triggers."""
    rng, words = Random(len(original)), len(original.split())
    wide = sum(not letter.isascii() for letter in original)
    parts = [text.filler(rng, max(1, words)), *([text.filler(rng, 3 * wide, "chinese")] if wide else [])]
    return " ".join([*markers_in(original), *parts, *(["JSON"] if "json" in original.lower() else [])])


def without_hosts(value: Any, hosts: list[str]) -> Any:
    """JSON-like data with every address, and every mention of these hosts, replaced."""

    def replace_in(text: str) -> str:
        text = _ADDRESS.sub(lambda found: found[0] if found[0].startswith("127.0.0.1") else "HOST", text)
        for host in hosts:
            text = re.sub(rf"(?i)(?<![\w.-]){re.escape(host)}(?![\w-])", "HOST", text) if host != "127.0.0.1" else text
        return text

    return map_strings(value, replace_in)
