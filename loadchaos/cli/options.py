"""The arguments, options and exit statuses that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from loadchaos.data.errors import Exit

STATUS = {"pass": Exit.PASS, "fail": Exit.FAIL, "inconclusive": Exit.INCONCLUSIVE}
"""By verdict."""

RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.", show_default=False)]
Out = Annotated[Path | None, typer.Option(help="The run folder; the default is under reports/.", metavar="DIR")]
Sets = Annotated[
    list[str] | None, typer.Option("--set", help="Any key: chaos.cancel=0. Repeatable.", metavar="KEY=VALUE")
]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="No progress, and only the verdict at the end.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON on standard output.")]
