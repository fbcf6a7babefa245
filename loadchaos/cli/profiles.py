"""The commands that list, write and describe profiles. Imports are late so that `--help` is quick."""

import json
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer


def profiles() -> None:
    """List the bundled profiles.

    Run one by name, as in: loadchaos run smoke --url http://127.0.0.1:8000
    """
    import shutil
    import textwrap

    from loadchaos.profile.catalog import bundled_profiles
    from loadchaos.profile.load import read_description

    bundled = bundled_profiles()
    column = max(map(len, bundled), default=0) + 2
    width = max(shutil.get_terminal_size().columns, column + 30) if sys.stdout.isatty() else sys.maxsize
    for name, path in bundled.items():
        typer.echo(textwrap.fill(name.ljust(column) + read_description(path), width, subsequent_indent=" " * column))


def init(
    file: Annotated[Path, typer.Argument(help="The profile to write; - prints it.")] = Path("loadchaos.yaml"),
    bundled: Annotated[
        str | None, typer.Option("--from", metavar="NAME", help="The bundled profile to copy.", show_default="mixed")
    ] = None,
    from_curl: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A file of curl commands, or - for standard input. None of them is run."),
    ] = None,
    url: Annotated[str, typer.Option("--url", metavar="URL", help="The server to name in the profile.")] = "",
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Write a commented profile to start from.

    Example: loadchaos init --from hunt --url http://127.0.0.1:8000

    Example: loadchaos init bug.yaml --from-curl report.txt
    """
    from loadchaos.data.errors import UsageError
    from loadchaos.data.text import plain
    from loadchaos.profile.starter import starter_from_bundled, starter_from_curl
    from loadchaos.profile.variables import names_in
    from loadchaos.traffic.inputs.text import decode_text, read_text

    if bundled and from_curl:
        raise UsageError("give --from or --from-curl, not both")
    if from_curl is None:
        text = starter_from_bundled(bundled or "mixed", url)
    else:
        piped = str(from_curl) == "-"
        label = "standard input" if piped else str(from_curl)
        commands = decode_text(sys.stdin.buffer.read(), label) if piped else read_text(from_curl, label)
        text, warnings = starter_from_curl(commands, label, from_curl.parent, url)
        for warning in warnings:
            typer.echo(plain(f"warning: {warning}"), err=True)
    if str(file) == "-":
        typer.echo(text, nl=False)
        return
    try:
        with file.open("w" if force else "x", encoding="utf-8", errors="backslashreplace") as output:
            output.write(text)
    except FileExistsError:
        raise UsageError(f"{file} exists; name another file, or add --force to replace it") from None
    except OSError as error:
        raise UsageError(f"{file}: cannot be written: {error.strerror}") from None

    typer.echo(f"Wrote {file}.")
    settings = "\n".join(line for line in text.splitlines() if not line.lstrip().startswith("#"))
    if variables := dict.fromkeys(names_in(settings)):
        typer.echo(f"It reads these variables: {', '.join(variables)}.")
    if from_curl:
        typer.echo("No key was copied: export OPENAI_API_KEY, or the variable in target.api_key_env, if one is needed.")
    typer.echo(f"Next: loadchaos run {shlex.quote(str(file))}{'' if url else ' --url http://HOST:PORT'}")


def schema() -> None:
    """Print the JSON Schema of a profile, which gives editors completion.

    Example: loadchaos schema > profile.schema.json
    """
    from loadchaos.profile.schema import profile_schema

    typer.echo(json.dumps(profile_schema(), indent=2))
