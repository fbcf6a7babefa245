"""The Python API: run a profile and get its summary."""

import traceback
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event
from typing import Any

import trio

from loadchaos.campaigns import supervisor
from loadchaos.data.errors import LoadchaosError, UsageError
from loadchaos.data.redact import Redactor
from loadchaos.profile.load import Loaded, flag_options, load_profile
from loadchaos.profile.recorded import own_bodies
from loadchaos.report.files import write_reports
from loadchaos.report.summary import Summary
from loadchaos.report.webhook import notify, without_prompts
from loadchaos.store.folder import has_log, new_folder

__all__ = ["LoadchaosError", "Summary", "UsageError", "run"]

_POLL_S = 0.1


def run(
    profile: str | Path | Mapping[str, Any] = "mixed",
    *,
    url: str | None = None,
    model: str | None = None,
    duration: str | float | None = None,
    requests: int | None = None,
    concurrency: int | None = None,
    rate: float | None = None,
    seed: int | None = None,
    workers: int | None = None,
    against: str | None = None,
    sets: Sequence[str] = (),
    out: str | Path | None = None,
) -> Summary:
    """Run a profile (a bundled name, a file or a mapping), write its run folder, and return what summary.json holds.

    It blocks, and may be called from any thread, also one whose event loop is running. A fault of the server's is a
    finding in the summary; only a bad profile (UsageError) or a failure of loadchaos itself raises.
    """
    options = flag_options(
        url=url, model=model, duration=duration, requests=requests, concurrency=concurrency, rate=rate, seed=seed,
        workers=workers, against=against,
    )  # fmt: skip
    loaded = load_profile(profile, sets, options)
    folder = new_folder(None if out is None else Path(out), loaded.name, with_log=has_log(loaded.profile.target))
    abandoned = Event()
    # A thread of its own, because trio cannot start inside a running trio loop.
    with ThreadPoolExecutor(1) as pool:
        try:
            recording = pool.submit(_record, loaded, folder, abandoned)
            error = recording.exception()
        finally:
            abandoned.set()
    if error:
        raise _without_secrets(error, loaded.redactor)
    summary = recording.result()
    if summary.verdict != "pass" and loaded.profile.notify.webhook:
        try:
            notify(loaded.profile.notify.webhook, without_prompts(summary, folder, own_bodies(loaded.profile)))
        except LoadchaosError as failure:
            warnings.warn(str(failure), RuntimeWarning, stacklevel=2)  # The verdict is about the server, and stands.
    return summary


def _without_secrets(error: BaseException, redactor: Redactor) -> BaseException:
    """The error itself, unless printing it with its causes would show a secret."""
    printed = "".join(traceback.format_exception(error))
    safe = redactor.text(printed)
    if safe == printed:
        return error
    if isinstance(error, LoadchaosError):
        return type(error)(redactor.text(str(error)))
    return LoadchaosError(f"loadchaos itself failed:\n{safe}")


def _record(loaded: Loaded, folder: Path, abandoned: Event) -> Summary:
    async def until_abandoned() -> None:
        while not abandoned.is_set():
            await trio.sleep(_POLL_S)

    trio.run(supervisor.run, loaded, folder, lambda progress: None, until_abandoned)
    return write_reports(folder)
