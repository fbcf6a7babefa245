"""The command line. Each command imports what it needs when it runs, so that `--help` is quick."""

import sys
import traceback
from typing import Annotated

import typer

from loadchaos import __version__
from loadchaos.cli import profiles, reports, running, shrinking, simulating
from loadchaos.cli.streams import reopen_streams
from loadchaos.data.errors import Exit, LoadchaosError

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    simulating.demo, running.run, running.validate, profiles.profiles, profiles.init, profiles.schema, reports.report,
    running.judge, shrinking.shrink, shrinking.replay, reports.compare, reports.history, simulating.sim,
):  # fmt: skip
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"loadchaos {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Find the bugs of an OpenAI-compatible LLM server that show only when requests overlap and clients leave.

    \b
    Start with:  loadchaos demo
    Then:        loadchaos run mixed --url http://127.0.0.1:8000

    Exit status: 0 pass, 1 a finding of severity error, 2 bad profile or usage, 3 inconclusive, 4 loadchaos failed.
    """


def main() -> None:
    reopen_streams()
    try:
        app(prog_name="loadchaos")
    except LoadchaosError as error:
        from loadchaos.data.text import plain

        typer.echo(f"error: {plain(str(error))}", err=True)
        sys.exit(error.status)
    except Exception:
        # Python's own status would be 1, which here means that the server is at fault.
        traceback.print_exc()
        typer.echo("error: loadchaos itself failed. Please report this, with the traceback above.", err=True)
        sys.exit(Exit.INTERNAL)
