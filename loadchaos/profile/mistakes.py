"""Mistakes, collected so that all are reported at once, each with its file and line."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

from msgspec import Struct

from loadchaos.data.errors import UsageError

Key = tuple[str | int, ...]
"""The path to a value, such as ("workloads", 0, "weight")."""

_MOST_SHOWN = 50


class Place(Struct, frozen=True):
    """Where a value was written."""

    source: str
    """The name of a file or a flag."""
    folder: Path
    """The folder that its relative paths start from."""
    line: int = 0

    def __str__(self) -> str:
        return f"{self.source}:{self.line}" if self.line else self.source


def dotted(key: Key) -> str:
    # A missing space makes `Authorization:Bearer KEY` one key, so only the first word is safe to show.
    return ".".join(re.sub(r"(?s)[:=\s].*", "...", str(part))[:60] for part in key)


def closest(word: str, known: Iterable[str]) -> str | None:
    return next(iter(get_close_matches(word.lower(), list(known), n=1)), None)


def suggest(word: str, known: Iterable[str]) -> str:
    """The likely fix for a word that is not one of those known."""
    names = [name for name in known if name]
    if close := closest(word, names):
        return f"did you mean {close}?"
    return f"use one of {', '.join(names)}" if names else "there is none to choose from"


class Mistakes:
    """No message given here may hold a value that could be a secret."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self._found: dict[str, Place] = {}

    def add(self, place: Place, key: Key, message: str) -> None:
        self._found[f"{place}: {dotted(key)}: {message}" if key else f"{place}: {message}"] = place

    def include(self, place: Place, message: str) -> None:
        """Add a mistake that already says where it is."""
        self._found[message] = place

    def raise_any(self) -> None:
        if not self._found:
            return
        lines = sorted(self._found, key=lambda line: (self._found[line].source, self._found[line].line))
        if len(lines) == 1:
            raise UsageError(lines[0])
        more = [f"and {len(lines) - _MOST_SHOWN} more"] if len(lines) > _MOST_SHOWN else []
        raise UsageError("\n  ".join([f"{len(lines)} mistakes:", *lines[:_MOST_SHOWN], *more]))
