"""Writing the reports into a run folder."""

import errno
import os
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from loadchaos.compare.comparison import as_upgrade, compare, regressions_of
from loadchaos.data.errors import LoadchaosError, WriteError
from loadchaos.report import html, junit, markdown
from loadchaos.report.summary import Summary, summarize
from loadchaos.store.database import FILE_NAME, read_to_show, store_regressions
from loadchaos.store.folder import OLD_SIDE, is_live


def write_reports(folder: Path) -> Summary:
    """Rebuild every report from run.db. The smallest go first, in case the disk is nearly full."""
    # Asked first, so that a run which ends between the two questions is not called cut short.
    live = folder.is_dir() and is_live(folder)
    record = read_to_show(folder)
    undone_on_old_server = []
    if record.run.against and (folder / OLD_SIDE / FILE_NAME).is_file():
        undone_on_old_server = write_reports(folder / OLD_SIDE).left_undone
        if record.run.against.doubts is None and record.run.state != "running":
            old = read_to_show(folder / OLD_SIDE)
            comparison = compare(old, record, record.run.against)
            record.run.against = as_upgrade(comparison, old, record.run.against)
            record.run.regressions = regressions_of(comparison)
            store_regressions(folder, record.run.regressions, record.run.against)
    summary = summarize(record, live=live)
    summary.left_undone += [f"On the old server: {sentence}" for sentence in undone_on_old_server]
    write_atomically(folder / "summary.json", [as_json(summary)])
    write_atomically(folder / "summary.md", [markdown.render(summary, folder)])
    write_atomically(folder / "junit.xml", [junit.render(summary, folder)])
    write_atomically(folder / "report.html", html.render(record, summary, folder))
    return summary


def as_json(value: msgspec.Struct) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=2).decode() + "\n"


def write_atomically(path: Path, parts: Iterable[str]) -> None:
    """A reader sees the old file or the new one, even while two processes write it."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.writelines(parts)
        os.replace(partial, path)
    except OSError as error:
        is_out_of_space = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        kind = WriteError if is_out_of_space else LoadchaosError
        raise kind(f"cannot write {path}: {error.strerror or error}. What was recorded is kept.") from error
    finally:
        with suppress(OSError):
            partial.unlink()
