"""Mistakes, collected so that all are told at once, each where it was made."""

import re
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from loadchaos.data.errors import UsageError

Key = tuple[str | int, ...]
"""The way to a value: ("workloads", 0, "weight")."""

_MOST_SHOWN = 50


class Place(Struct, frozen=True):
    """Where a value was written."""

    source: str
    """A file or a flag."""
    folder: Path
    """What its relative paths start from."""
    line: int = 0

    def __str__(self) -> str:
        return f"{self.source}:{self.line}" if self.line else self.source


def dotted(key: Key) -> str:
    # A missing space makes `Authorization:Bearer KEY` one key, so only the first word is safe to show.
    return ".".join(re.sub(r"(?s)[:=\s].*", "...", str(part))[:60] for part in key)


def suggest(word: str, known: Iterable[str]) -> str:
    """The likely fix for a word that is not one of those known."""
    from difflib import get_close_matches

    names = [name for name in known if name]
    close = get_close_matches(word.lower(), names, n=1)
    if close:
        return f"did you mean {close[0]}?"
    return f"use one of {', '.join(names)}" if names else "there is none to choose from"


class Mistakes:
    """No message given here may hold a value that could be a secret."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self._found: dict[str, Place] = {}

    def add(self, place: Place, key: Key, message: str) -> None:
        self._found[f"{place}: {dotted(key)}: {message}" if key else f"{place}: {message}"] = place

    def include(self, place: Place, told: str) -> None:
        """Add a mistake that already says where it is."""
        self._found[told] = place

    def raise_any(self) -> None:
        if not self._found:
            return
        lines = sorted(self._found, key=lambda told: (self._found[told].source, self._found[told].line))
        if len(lines) == 1:
            raise UsageError(lines[0])
        more = [f"and {len(lines) - _MOST_SHOWN} more"] if len(lines) > _MOST_SHOWN else []
        raise UsageError("\n  ".join([f"{len(lines)} mistakes:", *lines[:_MOST_SHOWN], *more]))
