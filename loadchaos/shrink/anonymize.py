"""`--redact`: a reproduction without the user's prompts and host names."""

import re
from random import Random
from typing import Any

from loadchaos import apis
from loadchaos.data.op import Op
from loadchaos.data.redact import map_strings
from loadchaos.plan import text
from loadchaos.plan.known import image_url
from loadchaos.plan.marker import markers_in

PLACEHOLDER_URL = "http://127.0.0.1:8000"
_ADDRESS = re.compile(r"(?<=://)[^/\s'\"]+|\b\d{1,3}(?:\.\d{1,3}){3}\b")


def without_prompts(step: Op) -> Op:
    return apis.anonymized(step, _filler_like, image_url(0))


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
