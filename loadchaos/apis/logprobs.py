"""The logprobs in a reply.

They are read apart from the rest, and leniently: a token may be half a character, which is no flaw of the reply.
"""

import json
import re
from math import isfinite
from typing import Any

from loadchaos.data.exchange import Logprob, clip

MAX_LOGPROBS = 128
"""The most tokens of a choice whose logprobs are kept, so that memory and the cost of a long reply stay small."""
ALL_LOGPROBS = 4096
"""The same for an op with `all_logprobs`. It leaves room for long reasoning and the answer after it."""
_MAX_ALTERNATIVES, _MAX_TOKEN_CHARS = 20, 100

has_logprobs = re.compile(rb'"logprobs"\s*:\s*\{').search


def logprobs_in(data: bytes) -> list[tuple[int, list[Logprob]]]:
    """Each choice's index and entries. A document of an unknown shape has none."""
    try:
        choices = json.loads(data.decode(errors="replace"))["choices"]
        return [(choice.get("index", 0), _entries(choice.get("logprobs") or {})) for choice in choices]
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError, OverflowError):
        return []


def listed_logprobs(listed: Any) -> list[Logprob]:
    """The entries of a bare list, as the Responses API has it."""
    try:
        return _entries({"content": listed})
    except (RecursionError, LookupError, TypeError, AttributeError, OverflowError):
        return []


def _entries(logprobs: Any) -> list[Logprob]:
    if "tokens" not in logprobs:
        return [
            logprob_of(
                each["token"], each["logprob"], [(t["token"], t["logprob"]) for t in each.get("top_logprobs") or ()]
            )
            for each in logprobs.get("content") or []
        ]
    # The Completions API sends parallel lists.
    tokens = logprobs["tokens"]
    tops = logprobs.get("top_logprobs") or [None] * len(tokens)
    columns = zip(tokens, logprobs["token_logprobs"], tops, strict=False)
    return [logprob_of(token, logprob, list((top or {}).items())) for token, logprob, top in columns]


def _listed_entry(entry: Any) -> Logprob:
    top = [(other["token"], other["logprob"]) for other in entry.get("top_logprobs") or ()]
    return logprob_of(entry["token"], entry["logprob"], top)


def logprob_of(token: Any, logprob: Any, top: list[tuple[Any, Any]]) -> Logprob:
    return Logprob(
        clip(str(token), _MAX_TOKEN_CHARS).encode(errors="replace").decode(),
        float(logprob) if isinstance(logprob, int | float) and isfinite(logprob) else None,
        tuple(logprob_of(*each, []) for each in top[:_MAX_ALTERNATIVES]),
    )
