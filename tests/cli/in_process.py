"""Commands without a process of their own, which would spend a second on imports."""

from subprocess import CompletedProcess

from typer.testing import CliRunner

from loadchaos.cli import app
from loadchaos.data.errors import LoadchaosError


def invoke(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    if isinstance(error := result.exception, LoadchaosError):
        return CompletedProcess(arguments, error.status, result.stdout, f"{result.stderr}error: {error}\n")
    if error and not isinstance(error, SystemExit):
        raise error
    return CompletedProcess(arguments, result.exit_code, result.stdout, result.stderr)
