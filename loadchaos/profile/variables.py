"""`${VAR}`, `${VAR:-default}` and `$${`."""

import os
import re
from typing import Literal

from loadchaos.data.units import NAME

REFERENCE = re.compile(rf"\$\$\{{|\$\{{(?:(?P<name>{NAME})(?::-(?P<default>[^{{}}]*))?\}})?")
"""An escape, a variable, or a `${` that is neither."""
SECRET_PREFIX = "LOADCHAOS_SECRET_"
_IN_SHELL = re.compile(
    rf"""\\.|["']|\$(?P<bare>{NAME})|\$\{{(?P<name>{NAME})(?:(?P<colon>:?)(?P<how>[-+?=])(?P<word>(?:[^{{}}]|\{{[^{{}}]*\}})*))?\}}"""
)
"""An escaped character, a quote, or one of the shell's references to a variable."""
_NESTED_SHELL = re.compile(
    r"(?:^|[;&|(\n])\s*(?:(?:exec|setsid|nohup)\s+)*(?:\S*/)?(?:ba|da|z)?sh\s+(?:-\w+\s+)*-\w*c\s+\Z"
)
"""What comes before a quoted command that runs in this same environment, and not in a container or over ssh."""


def expand(text: str, context: Literal["setting", "body", "command"] = "setting") -> str:
    """Raises ValueError naming every variable that is not set.

    A command keeps its variables for the shell, where a value cannot break the quoting. A body may quote code, so
    there `${a.b}` and an unset `${name}` in lower case are text.
    """
    unset: dict[str, None] = {}

    def fill(match: re.Match[str]) -> str:
        name, default = match["name"], match["default"]
        if match[0] == "$${":
            return "${"
        if not name and context == "setting":
            raise ValueError("write a variable as ${NAME} or ${NAME:-default}, and a literal ${ as $${")
        if not name:
            return match[0]
        if default is None and name not in os.environ:
            if context != "body" or name.isupper():
                unset[name] = None
            return match[0]
        return match[0] if context == "command" else os.environ.get(name) or default or ""

    expanded = REFERENCE.sub(fill, text)
    if unset:
        raise ValueError("; ".join(map(_explain_unset, unset)))
    return expanded


def _explain_unset(name: str) -> str:
    if name.startswith(SECRET_PREFIX):
        return f"the variable {name} is not set; export it as the secret that the original profile had here"
    return f"the variable {name} is not set; export it, or write ${{{name}:-default}}, or $${{{name}}} for plain text"


def as_run(command: str) -> str:
    """The command with the environment's variables filled in as the shell does, for people to read.

    What only the shell can know stays as written: `$(...)`, and the variables that the command sets itself.
    """
    quote, is_literal = "", False

    def fill(match: re.Match[str]) -> str:
        nonlocal quote, is_literal
        before = command[: match.start()]
        if match[0] in "'\"" and quote in ("", match[0]):
            quote = "" if quote else match[0]
            is_literal = quote == "'" and not _NESTED_SHELL.search(before)
        name = match["bare"] or match["name"]
        if not name or is_literal or _is_set_by(before, name):
            return match[0]
        value = os.environ.get(name)
        is_set = bool(value) if match["colon"] else value is not None
        if match["how"] == "+":
            return as_run(match["word"]) if is_set else ""
        if match["how"] in ("-", "=") and not is_set:
            return as_run(match["word"])
        return match[0] if value is None else value

    return _IN_SHELL.sub(fill, command)


def _is_set_by(commands: str, name: str) -> bool:
    """An assignment counts once its command has ended: in `A=1 serve $A`, the shell fills in the old value."""
    return bool(re.search(rf"(?:^|[\s;&('])(?:{name}=[^;&\n]*[;&\n]|(?:for|read) {name}\b)", commands))


def lacks_variable(command: str) -> bool:
    """Whether the shell would refuse the command for a `${VAR?}` that is not set."""
    return any(name not in os.environ for name in re.findall(rf"\$\{{({NAME})\?\}}", command))


def escape(text: str) -> str:
    return text.replace("${", "$${")


def names_in(text: str) -> list[str]:
    return [match["name"] for match in REFERENCE.finditer(text) if match["name"]]
