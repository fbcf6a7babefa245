"""Telling loadchaos's own files from the user's, which are never replaced."""

import os
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

from loadchaos.data.errors import UsageError

REPORTS = {
    "summary.json": r'\A\{\s*"format": \d+,\s*"verdict":',
    "summary.md": r"\A# loadchaos: [A-Z]+\n",
    "junit.xml": r'<testsuite name="loadchaos ',
    "report.html": r"· loadchaos</title>",
}
"""Each report, with the mark that it has had near its start in every release."""
_HISTORY_NAME, _HISTORY_MARK = "index.html", REPORTS["report.html"]


def guard_reports(folder: Path) -> None:
    """Raises UsageError unless a run's reports may be written again."""
    for name, mark in REPORTS.items():
        _guard(folder / name, re.compile(mark).search)
    if (folder / "against/run.db").is_file():
        guard_reports(folder / "against")


def guard_history(directory: Path) -> None:
    _guard(directory / _HISTORY_NAME, re.compile(_HISTORY_MARK).search)


def guard_reproduction(path: Path, recorded: Collection[str] = ()) -> None:
    """People edit these files, so only an unchanged one may go. Release 0.1.0 left no stamp, but `recorded` them."""

    def is_unchanged(text: str) -> bool:
        return text in recorded or text == stamped(path, text[: text.rfind("\n", 0, -1) + 1])

    _guard(path, is_unchanged)


def stamped(path: Path, text: str) -> str:
    """The text of a reproduction's file, with a last line by which any later change shows."""
    stamp = f"loadchaos checksum {blake2b(text.encode(), digest_size=8).hexdigest()}"
    return text + (f"<!-- {stamp} -->\n" if path.suffix == ".md" else f"# {stamp}\n")


def _guard(path: Path, is_ours: Callable[[str], object]) -> None:
    if not os.path.lexists(path) or (path.is_dir() and not path.is_symlink()):
        return  # No file can replace a folder, and the write will say so.
    with suppress(OSError, UnicodeDecodeError):
        if path.is_file() and is_ours(path.read_bytes().decode()):
            return
    raise UsageError(f"{path} would be replaced, and it is not as loadchaos wrote it; move it away first")
