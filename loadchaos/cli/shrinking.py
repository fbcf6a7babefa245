"""The commands that send a finding's traffic again: replay and shrink."""

import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from loadchaos.cli.options import Quiet, RunFolder, Sets
from loadchaos.cli.signals import interruption
from loadchaos.data.errors import Exit, InconclusiveError, LoadchaosError

if TYPE_CHECKING:
    from loadchaos.campaigns.supervisor import Interrupted
    from loadchaos.profile.load import Loaded
    from loadchaos.report.summary import Summary
    from loadchaos.shrink.recorded import Recorded

FindingId = Annotated[str, typer.Option(help="The finding, such as F1.", metavar="ID")]
Url = Annotated[str | None, typer.Option(help="The server; the default is the run's.", metavar="URL")]
AllowCommands = Annotated[
    bool, typer.Option("--allow-commands", help="Run the commands that the run recorded, and repeat its actions.")
]


def replay(
    run: RunFolder,
    finding: FindingId,
    url: Url = None,
    times: Annotated[int, typer.Option(min=1, help="How often to send it.", metavar="N")] = 3,
    allow_commands: AllowCommands = False,
    sets: Sets = None,
    quiet: Quiet = False,
) -> None:
    """Send a finding's traffic again, and say how often the finding recurred. Exits 1 if an error did.

    Exits 3 if the server refused the requests, the replay stopped early, or it missed with actions left out
    or too few requests for so rare a fault.

    Example: loadchaos replay reports/last-night --finding F1 --url http://127.0.0.1:8001 --times 10
    """
    import trio
    from rich.console import Console

    from loadchaos.report.live import display
    from loadchaos.shrink import jobs
    from loadchaos.shrink.recorded import open_finding

    recorded = open_finding(run, finding, url, sets or (), allow_commands=allow_commands)
    found = recorded.finding
    with interruption() as interrupted, display(Console(stderr=True), quiet=quiet) as show:
        result = trio.run(jobs.replay, recorded, times, show, interrupted)
    how = f", {result.variation} than recorded" if result.variation else ""
    _say(f"{found.id} ({found.code}) recurred {result.recurred} of {result.trials} times{how}.")
    for code, title in result.others.items():
        _say(f"Also seen: {code}: {title}")
    if result.stopped:
        _say(f"Stopped early: {result.stopped}")
    if result.refusals:
        _say(f"{len(result.refusals)} of {result.trials} tries could not have shown it: {result.refusals[-1]}.")
    if result.shortfall:
        _say(f"That does not show that it is fixed: {result.shortfall}. A higher --times sends more.")
    if result.left_out:
        doubt = "" if result.recurred else "That does not show that it is fixed. "
        _say(f"{doubt}{result.left_out}.")
    if result.is_error:
        raise typer.Exit(Exit.FAIL)
    raise typer.Exit(Exit.INCONCLUSIVE if result.is_untested else Exit.PASS)


def shrink(
    run: RunFolder,
    finding: FindingId,
    url: Url = None,
    out: Annotated[
        Path | None, typer.Option(help="The profile to write; the default is RUN/ID.yaml.", metavar="FILE")
    ] = None,
    budget: Annotated[str | None, typer.Option(help="How long to search: 90s, 10m.", metavar="TIME")] = None,
    redact: Annotated[bool, typer.Option("--redact", help="Replace prompts and host names too.")] = False,
    allow_commands: AllowCommands = False,
    sets: Sets = None,
    quiet: Quiet = False,
) -> None:
    """Cut a finding down to a minimal scripted profile, a standalone script and a bug report.

    It sends the finding's traffic many times, and may crash the server each time. Ctrl-C keeps the best so far.

    Example: loadchaos shrink reports/last-night --finding F1 --allow-commands --out crash.yaml
    """
    from loadchaos.shrink.recorded import open_finding, read_budget, report_paths

    budget_s = read_budget(budget)
    recorded = open_finding(run, finding, url, sets or (), allow_commands=allow_commands)
    paths = report_paths(run, out or run / f"{recorded.finding.id}.yaml")
    with interruption() as interrupted:
        _shrink_one(recorded, run, paths, interrupted, budget_s, redact=redact, quiet=quiet)


def guard_earlier_reproductions(out: Path) -> None:
    """`run --shrink` cannot know which findings it will have, so every name that it may write must be free."""
    from loadchaos.store.ownership import guard_reproduction

    for path in out.glob("F*"):
        if re.fullmatch(r"F[1-9]\d*\.(yaml|py|md)", path.name):
            guard_reproduction(path)


def shrink_errors(loaded: "Loaded", folder: Path, interrupted: "Interrupted", *, quiet: bool) -> "Summary":
    """`run --shrink`. What cannot be shrunk is said, and leaves the run's verdict as it is."""
    from loadchaos.report.files import write_reports
    from loadchaos.shrink.recorded import Recorded, report_paths
    from loadchaos.store.database import read_record

    record = read_record(folder)
    for found in record.findings:
        if found.severity == "error" and found.traffic:
            paths = report_paths(folder, folder / f"{found.id}.yaml")
            # The actions are those of the user's own profile, which has just been run.
            recorded = Recorded(loaded, found, record.run.baseline.model, found.actions)
            try:
                _shrink_one(recorded, folder, paths, interrupted, quiet=quiet, err=True)
            except InconclusiveError as error:
                _say(f"{found.id} was not shrunk: {error}", err=True)
    return write_reports(folder)


def _shrink_one(
    recorded: "Recorded",
    folder: Path,
    paths: tuple[Path, Path, Path],
    interrupted: "Interrupted",
    budget_s: float | None = None,
    *,
    redact: bool = False,
    quiet: bool,
    err: bool = False,
) -> None:
    import trio
    from msgspec.structs import replace
    from rich.console import Console

    from loadchaos.data.text import counted
    from loadchaos.profile.recorded import own_bodies, recorded_profile
    from loadchaos.profile.variables import as_run
    from loadchaos.report.files import write_atomically
    from loadchaos.report.live import display
    from loadchaos.shrink.anonymize import without_quotes
    from loadchaos.shrink.jobs import Shrinking
    from loadchaos.shrink.recorded import attach
    from loadchaos.shrink.writeup import size_of, write_up
    from loadchaos.store.database import read_record
    from loadchaos.store.ownership import stamped

    loaded, found = recorded.loaded, recorded.finding
    job = Shrinking(recorded, budget_s, redact=redact)
    with display(Console(stderr=True), quiet=quiet) as show:
        trio.run(job.run, show, interrupted)
    if job.best is None:
        raise InconclusiveError(job.stopped)
    best = job.best
    if redact:
        bodies = own_bodies(recorded_profile(read_record(folder).run.profile_yaml).profile)
        best = replace(best, finding=without_quotes(best.finding, found, bodies, best.steps))
    launch = as_run(loaded.profile.target.launch)
    made = write_up(best, loaded.profile, loaded.redactor, paths[1].stem, anonymous=redact, launch=launch)
    for path, text in zip(paths, (made.profile, made.script, made.report), strict=True):
        write_atomically(path, [stamped(path, text)])
    with suppress(LoadchaosError):  # The run folder may be read-only; the three files are what was asked for.
        attach(folder, found, made, loaded.redactor)
    before = len(found.traffic) + len(recorded.actions)
    size = size_of(best.written_steps, with_cancels=True)
    _say(f"{found.id} ({found.code}): from {before} to {size}; reproduced {made.recurred} of {made.trials}.", err)
    if recorded.left_out:
        _say(f"{recorded.left_out}.", err)
    if job.stopped:
        _say(f"It may not be minimal: {job.stopped}", err)
    for label, path in zip(("Profile", "Script", "Bug report"), paths, strict=True):
        _say(f"{label + ':':<12}{path}", err)
    if not made.recurred:
        raise InconclusiveError(
            f"what was written did not reproduce the finding{' once redacted' if redact else ''}. It may only be rare: "
            f"run the script, which tries up to {counted(best.repeat, 'time')}, or shrink again"
        )


def _say(text: str, err: bool = False) -> None:
    from loadchaos.data.text import plain

    typer.echo(plain(text), err=err)
