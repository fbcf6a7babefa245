"""Markers: words that belong to one request, so that any worker can tell a foreign one."""

import re
from functools import lru_cache
from zlib import crc32

_PATTERN = re.compile(r"QX-([a-z]{1,6}-[a-z]{1,8})-([a-z]{5})")
_LETTERS = "abcdefghijklmnopqrstuvwxyz"


def _letters(number: int, width: int = 1) -> str:
    word = ""
    while number or len(word) < width:
        number, digit = divmod(number, 26)
        word += _LETTERS[digit]
    return word


def _checksum(name: str) -> str:
    """One in 12 million miscopied markers passes it."""
    return _letters(crc32(name.encode()) % 26**5, 5)


@lru_cache(maxsize=64)  # A request asks for its marker several times.
def marker(scope: int, index: int) -> str:
    name = f"{_letters(scope)}-{_letters(index)}"
    return f"QX-{name}-{_checksum(name)}"


PLACEHOLDER = marker(0, 0)
"""It stands for the marker of a request through a gateway, which is chosen when the request is sent."""


def markers_in(text: str) -> list[str]:
    if "QX-" not in text:
        return []
    return [found[0] for found in _PATTERN.finditer(text) if _checksum(found[1]) == found[2]]
