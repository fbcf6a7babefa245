"""index.html: all the runs in a folder, with their trends."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from loadchaos.data.errors import LoadchaosError, UsageError
from loadchaos.data.text import milliseconds, number
from loadchaos.report import words
from loadchaos.report.files import write_atomically
from loadchaos.report.summary import Figures, Summary, summarize
from loadchaos.report.templates import template
from loadchaos.store.database import FILE_NAME, read_to_show
from loadchaos.store.folder import is_live

_TREND_RUNS = 60
_TRENDS: list[tuple[str, Callable[[Figures], float | None], Callable[[float], str]]] = [
    ("Output tokens/s", lambda figures: figures.output_tokens_per_s or None, number),
    ("Time to first token, p50", lambda figures: figures.ttft_ms.p50, milliseconds),
    ("Gap between tokens, p99", lambda figures: figures.itl_ms.p99, milliseconds),
]


@dataclass(frozen=True)
class Entry:
    name: str
    link: str
    """Empty when the run has no report.html."""
    summary: Summary


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    """Both in percent of the chart, from the top left."""
    label: str
    entry: Entry


@dataclass(frozen=True)
class Trend:
    title: str
    top: str
    points: list[Point]


def write_history(directory: Path, *, on_skip: Callable[[str], None] = lambda reason: None) -> Path:
    """Unreadable run folders are named on the page, and to `on_skip`."""
    try:
        # A link such as `latest` would count its run twice.
        paths = sorted(directory.iterdir(), key=lambda path: (not path.is_symlink(), path.name))
    except OSError as error:
        raise UsageError(f"cannot list {directory}: {error.strerror}") from error
    entries, skipped = [], []
    for folder in {os.path.realpath(path): path for path in paths}.values():
        try:
            if folder.is_dir() and not folder.name.startswith("."):
                entries.append(_entry(folder))
        except (LoadchaosError, OSError) as error:
            skipped.append(f"{folder.name}: {str(error).replace(str(folder), folder.name)}")
            on_skip(skipped[-1])
    if not entries:
        hint = "; it is a run itself, so name the folder above it" if (directory / FILE_NAME).exists() else ""
        raise UsageError(f"{directory} holds no readable run folder{hint}")
    entries.sort(key=lambda entry: (entry.summary.started, entry.name))
    groups: dict[tuple[str, ...], list[Entry]] = {}
    for entry in entries:
        groups.setdefault(_series(entry.summary), []).append(entry)
    trends = [(group[-1].summary, found) for group in groups.values() if (found := _trends(group[-_TREND_RUNS:]))]
    page = template("history.html").render(entries=entries[::-1], trends=trends, skipped=skipped, words=words)
    write_atomically(directory / "index.html", [page])
    return directory / "index.html"


def _entry(folder: Path) -> Entry:
    live = is_live(folder)
    summary = summarize(read_to_show(folder), live=live)
    link = f"./{quote(os.fsencode(folder.name))}/report.html" if (folder / "report.html").exists() else ""
    return Entry(folder.name, link, summary)


def _series(summary: Summary) -> tuple[str, ...]:
    """What the runs on one line share. The server's version is left out, because an upgrade is what a trend shows."""
    return summary.profile, summary.model, summary.server.url, summary.server.software.partition(" ")[0]


def _trends(group: list[Entry]) -> list[Trend]:
    trends = []
    for title, measure, show in _TRENDS:
        values = [(index, value) for index, entry in enumerate(group) if (value := measure(entry.summary))]
        if len(values) > 1:
            top = max(value for _, value in values)
            points = [
                Point(round(3 + 94 * index / (len(group) - 1), 2), round(100 - 90 * v / top, 2), show(v), group[index])
                for index, v in values
            ]
            trends.append(Trend(title, show(top), points))
    return trends
