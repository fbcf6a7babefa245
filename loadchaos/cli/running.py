"""The commands that give a verdict or take a profile: run, judge and validate."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from loadchaos.cli.options import STATUS, Json, Out, Quiet, RunFolder, Sets
from loadchaos.cli.shrinking import guard_earlier_reproductions, shrink_errors
from loadchaos.cli.signals import interruption
from loadchaos.data.errors import LoadchaosError, UsageError

if TYPE_CHECKING:
    from loadchaos.campaigns.supervisor import Interrupted
    from loadchaos.profile.load import Loaded
    from loadchaos.report.summary import Summary

Profile = Annotated[str, typer.Argument(metavar="PROFILE", help="A profile file, or a bundled name (see: profiles).")]
Url = Annotated[str | None, typer.Option(help="The server: host:port, or a URL with or without /v1.", metavar="URL")]
Model = Annotated[str | None, typer.Option(help="The default is the first of /v1/models.", metavar="NAME")]
Duration = Annotated[str | None, typer.Option(help="How long to send load: 90s, 5m, 1h30m.", metavar="TIME")]
Requests = Annotated[int | None, typer.Option(help="How many requests to send.", metavar="N")]
Concurrency = Annotated[int | None, typer.Option(help="Closed loop: this many clients.", metavar="N")]
Rate = Annotated[float | None, typer.Option(help="Open loop: this many arrivals a second.", metavar="N")]
Seed = Annotated[int | None, typer.Option(help="Fixes each request's body and cancel point.", metavar="N")]
Workers = Annotated[int | None, typer.Option(help="Worker processes; the default fits the load.", metavar="N")]

_PLANNED_SHOWN = 5
_PROGRESS_EVERY_S = 2.0


def run(
    profile: Profile,
    url: Url = None,
    model: Model = None,
    duration: Duration = None,
    requests: Requests = None,
    concurrency: Concurrency = None,
    rate: Rate = None,
    seed: Seed = None,
    workers: Workers = None,
    sets: Sets = None,
    out: Out = None,
    baseline: Annotated[
        Path | None,
        typer.Option(
            help="Also compare with this run. A regression exits 1, and so does any error, even one that it has too.",
            metavar="RUN",
        ),
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(help="The old server. It gets the same requests; exit 1 on a regression.", metavar="URL"),
    ] = None,
    shrink: Annotated[bool, typer.Option("--shrink", help="Afterwards, shrink each error finding.")] = False,
    ray: Annotated[str | None, typer.Option(help="Run the workers on this Ray cluster.", metavar="ADDRESS")] = None,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Send a profile's load to a server, judge every reply, and write a run folder with report.html.

    \b
    loadchaos run mixed --url http://127.0.0.1:8000 --duration 5m
    loadchaos run hunt --url http://127.0.0.1:8000 --set target.launch='vllm serve my-model' --shrink
    loadchaos run mixed --url NEW_SERVER:8000 --against OLD_SERVER:8000
    loadchaos run nightly.yaml --baseline reports/yesterday
    """
    from loadchaos.drive.pool.spawn import spawned_early

    with spawned_early(1 if ray else 2), ExitStack() as stack:
        from rich.console import Console

        from loadchaos.profile.load import flag_options, load_profile
        from loadchaos.store.database import read_record, read_to_show, store_regressions

        options = flag_options(
            url=url, model=model, duration=duration, requests=requests, concurrency=concurrency, rate=rate,
            seed=seed, workers=workers, against=against,
        )  # fmt: skip
        loaded = load_profile(profile, sets or (), options, on_progress=_file_progress())
        if baseline and loaded.old:
            raise UsageError("give --baseline or an old server to run against, not both")
        earlier = read_to_show(baseline) if baseline else None
        if shrink and out:
            guard_earlier_reproductions(out)
        # Until here nothing has been sent or written, so a signal may end the process as usual.
        interrupted = stack.enter_context(interruption())
        folder, summary = record(loaded, out, interrupted, quiet=quiet, ray=ray)
        # These are imported only now, so that the first request does not wait for them.
        from loadchaos.compare.comparison import compare, regressions_of
        from loadchaos.report.compare import print_comparison, print_outcome

        comparison = None
        if earlier:
            comparison = compare(earlier, read_record(folder))
            if regressions := regressions_of(comparison):
                store_regressions(folder, regressions)
                summary = _write_reports(folder)
        if shrink and not summary.cut_short:
            summary = shrink_errors(loaded, folder, interrupted, quiet=quiet)
        present(summary, folder, quiet=quiet, json=json)
        if comparison and not quiet:
            print_comparison(Console(stderr=json), comparison)
            print_outcome(Console(stderr=json), comparison, summary, STATUS[summary.verdict])
        if summary.verdict != "pass" and loaded.profile.notify.webhook:
            _notify(loaded, summary, folder)
    raise typer.Exit(STATUS[summary.verdict])


def judge(
    run: RunFolder,
    out: Out = None,
    sets: Annotated[
        list[str] | None,
        typer.Option(
            "--set", help="Another slo, findings, require, patience or checks. Repeatable.", metavar="KEY=VALUE"
        ),
    ] = None,
    allow_commands: Annotated[
        bool, typer.Option("--allow-commands", help="Run the checks that the run names.")
    ] = False,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Judge a stored run again, with today's checks or other thresholds, and write the result to a new run folder.

    It needs no server, leaves RUN as it is, and exits as run does.

    Example: loadchaos judge reports/last-night --set 'slo={ttft: {p99: 2s}}'
    """
    from loadchaos.campaigns.rejudge import judge_folder

    folder = judge_folder(run, out, sets or (), allow_commands=allow_commands)
    present(summary := _write_reports(folder), folder, quiet=quiet, json=json)
    for line in summary.not_judged_again if quiet else ():
        typer.echo(f"Not judged again: {line}", err=True)
    raise typer.Exit(STATUS[summary.verdict])


def record(
    loaded: "Loaded", out: Path | None, interrupted: "Interrupted", *, quiet: bool = False, ray: str | None = None
) -> tuple[Path, "Summary"]:
    """Run with the live display, and write the reports whatever happens."""
    import trio
    from rich.console import Console

    from loadchaos.campaigns import supervisor
    from loadchaos.report.live import display
    from loadchaos.store.folder import has_log, new_folder

    folder = new_folder(out, loaded.name, with_log=has_log(loaded.profile.target))
    try:
        with display(Console(stderr=True), quiet=quiet) as show:
            trio.run(supervisor.run, loaded, folder, show, interrupted, ray)
    except Exception:
        with suppress(LoadchaosError):
            _write_reports(folder)
        raise
    return folder, _write_reports(folder)


def _write_reports(folder: Path) -> "Summary":
    from loadchaos.report.files import write_reports
    from loadchaos.store.ownership import guard_reports

    guard_reports(folder)
    return write_reports(folder)


def present(summary: "Summary", folder: Path, *, quiet: bool = False, json: bool = False) -> None:
    from rich.console import Console

    from loadchaos.data.text import plain
    from loadchaos.report.files import as_json
    from loadchaos.report.terminal import print_summary

    with suppress(OSError):  # The verdict is in the run folder, also if the output cannot be written.
        if json:
            typer.echo(as_json(summary), nl=False)
        elif summary.verdict == "inconclusive" and not summary.requests.sent and not summary.findings:
            typer.echo(plain("INCONCLUSIVE: " + "\n".join(summary.reasons)), err=True)
        elif quiet:
            typer.echo(plain(f"{summary.verdict.upper()} {folder / 'report.html'}"))
        else:
            print_summary(Console(), summary, folder)
            return
        # However short the output is, it must tell of a server that may not have been put back.
        for sentence in summary.left_undone:
            typer.echo(plain(f"warning: {sentence}"), err=True)


def _file_progress() -> Callable[[str, float], None]:
    """Says every few seconds how far the check of a large requests file has got."""
    due = time.monotonic() + _PROGRESS_EVERY_S / 2

    def tell(path: str, share: float) -> None:
        nonlocal due
        if time.monotonic() > due:
            due = time.monotonic() + _PROGRESS_EVERY_S
            typer.echo(f"Checking {Path(path).name!r}: {share:.0%}", err=True)

    return tell


def _notify(loaded: "Loaded", summary: "Summary", folder: Path) -> None:
    from loadchaos.profile.recorded import own_bodies
    from loadchaos.report.webhook import notify, without_prompts

    try:
        notify(loaded.profile.notify.webhook, without_prompts(summary, folder, own_bodies(loaded.profile)))
    except LoadchaosError as error:
        typer.echo(f"warning: {error}", err=True)  # The verdict is about the server, and stands.


def validate(
    profile: Profile,
    url: Url = None,
    model: Model = None,
    duration: Duration = None,
    requests: Requests = None,
    concurrency: Concurrency = None,
    rate: Rate = None,
    seed: Seed = None,
    workers: Workers = None,
    sets: Sets = None,
) -> None:
    """Check a profile, and print it resolved with a few planned requests. Nothing is sent and no command is run.

    Example: loadchaos validate my-profile.yaml --seed 7
    """
    import msgspec

    from loadchaos.campaigns.preview import preview
    from loadchaos.data.text import plain
    from loadchaos.profile.load import flag_options, load_profile

    options = flag_options(
        url=url, model=model, duration=duration, requests=requests, concurrency=concurrency, rate=rate, seed=seed,
        workers=workers,
    )  # fmt: skip
    loaded = load_profile(profile, sets or (), options, need_url=False, on_progress=_file_progress())
    for warning in loaded.warnings:
        typer.echo(plain(f"warning: {warning}"), err=True)
    typer.echo(plain(loaded.yaml))
    typer.echo("# The first requests, for a server that takes every feature:")
    for op in preview(loaded.profile, _PLANNED_SHOWN):
        typer.echo(plain("# " + msgspec.json.encode(loaded.redactor.data(op)).decode()))
    typer.echo(plain(f"The profile {loaded.name} is valid."), err=True)
