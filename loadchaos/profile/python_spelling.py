"""A Python dict that is pasted into a profile is valid YAML, but does not mean the same."""

import json
import re
from collections.abc import Iterator
from typing import Any

from loadchaos.data.credentials import looks_secret
from loadchaos.data.exchange import clip
from loadchaos.profile.spelling import read_unquoted
from loadchaos.profile.tree import Node

_ESCAPE = re.compile(r"\\([nt\\])")
_SHOWN_CHARS = 2000


def as_json(node: Node) -> str:
    """The JSON that Python would make of it, if YAML reads it otherwise; else empty."""
    leaves = list(_leaves(node))
    has_none = any(each.plain and each.value == "None" for each in leaves)
    # Single quotes are YAML's own way to keep a backslash, as in a regex, so they prove nothing alone.
    has_truths = any(each.plain and each.value in ("True", "False") for each in leaves)
    is_all_quoted = all(each.single_quoted or each.plain for each in leaves)
    has_escapes = any(each.single_quoted and re.search(r"\w\W?\\n", str(each.value)) for each in leaves)
    if not (has_none or (has_escapes and (has_truths or is_all_quoted))):
        return ""
    try:
        return clip(json.dumps(_value(node), ensure_ascii=False), _SHOWN_CHARS)
    except ValueError:
        return ""


def _leaves(node: Node) -> Iterator[Node]:
    if isinstance(node.value, str):
        yield node
    for child in node.members.values() or (node.value if isinstance(node.value, list) else ()):
        yield from _leaves(child)


def _value(node: Node) -> Any:
    if isinstance(node.value, dict):
        return {
            name: "…" if looks_secret(name) and not item.plain else _value(item) for name, item in node.value.items()
        }
    if isinstance(node.value, list):
        return [_value(item) for item in node.value]
    if node.plain:
        return None if node.value == "None" else read_unquoted(node.value)
    return (
        _ESCAPE.sub(lambda found: {"n": "\n", "t": "\t"}.get(found[1], "\\"), node.value)
        if node.single_quoted
        else node.value
    )
