"""The commands that read run folders: report, compare and history."""

from pathlib import Path
from typing import Annotated

import typer

from loadchaos.cli.options import STATUS, RunFolder


def report(
    run: RunFolder,
    json: Annotated[bool, typer.Option("--json", help="Print summary.json instead of the summary.")] = False,
) -> None:
    """Rebuild a run's reports from its folder alone, also while it runs or after a kill.

    Exits 0 once they are rebuilt, whatever the run's verdict, or 3 if the run could not write all of its record.

    Example: loadchaos report reports/20260301-020000-nightly
    """
    from rich.console import Console

    from loadchaos.report.files import as_json, write_reports
    from loadchaos.report.terminal import print_summary
    from loadchaos.store.database import tells_of_lost_write
    from loadchaos.store.ownership import guard_reports

    guard_reports(run)
    summary = write_reports(run)
    if json:
        typer.echo(as_json(summary), nl=False)
    else:
        print_summary(Console(), summary, run)
    if tells_of_lost_write(summary.reasons):
        raise typer.Exit(STATUS["inconclusive"])


def compare(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="The run folder to compare with.", show_default=False)],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The run folder to judge.", show_default=False)],
    json: Annotated[bool, typer.Option("--json", help="Print the comparison as JSON.")] = False,
) -> None:
    """Set two runs side by side: findings, capabilities, prompt tokens and performance.

    Exits 1 on a regression: a new or worse error, a lost capability, or a slowdown beyond the noise.
    Exits 3 if either run is inconclusive, or if the new one could have missed an error of the old.

    Example: loadchaos compare reports/monday reports/tuesday
    """
    from rich.console import Console

    from loadchaos.compare.comparison import compare as compare_runs
    from loadchaos.report.compare import print_comparison
    from loadchaos.report.files import as_json
    from loadchaos.store.database import read_to_show
    from loadchaos.store.folder import OLD_SIDE

    before, after = read_to_show(old), read_to_show(new)
    are_halves_of_one_run = old.resolve() == (new / OLD_SIDE).resolve()
    comparison = compare_runs(before, after, after.run.against if are_halves_of_one_run else None)
    if json:
        typer.echo(as_json(comparison), nl=False)
    else:
        print_comparison(Console(), comparison)
    raise typer.Exit(STATUS[comparison.verdict])


def history(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A folder of run folders.", show_default=False)],
) -> None:
    """Write DIR/index.html: the verdicts, findings and trends of all the runs in a folder.

    Example: loadchaos history reports
    """
    from loadchaos.data.text import line
    from loadchaos.report.history import write_history
    from loadchaos.store.ownership import guard_history

    def skipped(reason: str) -> None:
        typer.echo(f"Skipped {line(reason, 4096)}", err=True)

    guard_history(directory)
    typer.echo(f"History: {line(str(write_history(directory, on_skip=skipped)), 4096)}")
