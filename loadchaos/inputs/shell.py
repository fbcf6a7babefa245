"""The words of pasted shell commands. Nothing is run, and no variable is looked up."""

import re
from collections.abc import Callable, Iterator

from msgspec import Struct

from loadchaos.data.errors import UsageError

NAME = "[A-Za-z_][A-Za-z0-9_]*"
"""The name of an environment variable."""
_VARIABLE = rf"\$(?:\{{(?P<braced>{NAME})(?::-[^{{}}]*)?\}}|(?P<bare>{NAME}))"
_TOKEN = re.compile(
    # A pasted continuation often has spaces after it; ^ and ` are those of cmd and PowerShell.
    r"(?P<space>[ \t\xa0]+|[\\^`][ \t]*\n(?:[ \t]*\n)*(?:> )?)"
    r"|<<-?\s*(?P<quote>['\"]?)(?P<delimiter>\w+)(?P=quote)"
    r"|(?P<redirection>\d?(?:>>?|<)&?[ \t]*[^\s;&|]*)"
    r"|(?P<end>[\n;&|)`]|(?<=\s)#|\Z)"
    r"|'(?P<single>[^']*)'"
    r"|\$'(?P<ansi>(?:[^'\\]|\\.)*)'"
    r"|\"(?P<double>(?:[^\"\\]|\\.)*)\""
    rf"|{_VARIABLE}"
    r"|(?P<substitution>\$\([^)]*\))"
    r"|\\(?P<escaped>.)"
    r"|(?P<plain>[^\s'\"\\;&|()<>$`^]+|[^'\"])",
    re.DOTALL,
)
_IN_DOUBLE_QUOTES = re.compile(rf"\\(?P<escaped>[$`\"\\\n])|{_VARIABLE}|(?P<substitution>\$\([^)]*\))")
_IN_HERE_DOCUMENT = re.compile(_IN_DOUBLE_QUOTES.pattern.replace(r"\"", ""))
_ANSI_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|(.))", re.DOTALL)
_ANSI = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\", "'": "'", '"': '"'}
SUBSTITUTION = "COMMAND_OUTPUT"
"""The variable that stands for `$(...)`."""


class Command(Struct, frozen=True):
    where: str
    words: list[str]
    """After the program's name."""
    stdin: str | None


def find_commands(text: str, program: str, label: str, variable: Callable[[str], str]) -> Iterator[Command]:
    """Every call of one program, among prose or other commands. `variable` gives the text that stands for one."""
    call = re.compile(
        rf"(?:^|[$#%>;&|(`:]|\b(?:do|then|time|sudo)\b)[ \t]*(?:\w+=\S*[ \t]+)*(?:/\S*/)?({program}(?:\.exe)?)(?=\s)",
        re.MULTILINE,
    )
    position = 0
    while found := call.search(text, position):
        line = text.count("\n", 0, found.start(1)) + 1
        command, position = _read(text, found.end(), f"{label}:{line}", variable)
        yield command


def _read(text: str, position: int, where: str, variable: Callable[[str], str]) -> tuple[Command, int]:
    def fill(match: re.Match[str]) -> str:
        if match["escaped"]:
            return match["escaped"].strip("\n")
        return variable(match["braced"] or match["bare"] or SUBSTITUTION)

    words: list[list[str]] = [[]]
    here = None
    while (token := _TOKEN.match(text, position)) and token["end"] is None:
        position = token.end()
        match token.lastgroup:
            case "space" | "redirection":
                words.append([])
            case "delimiter":
                here = token
            case "single" | "plain":
                words[-1].append(token[token.lastgroup])
            case "ansi":
                words[-1].append(_ANSI_ESCAPE.sub(_ansi, token["ansi"]))
            case "double":
                words[-1].append(_IN_DOUBLE_QUOTES.sub(fill, token["double"]))
            case _:
                words[-1].append(fill(token))
    if token is None:
        raise UsageError(f"{where}: a quote in this command is never closed; paste all of it")
    stdin = None
    if here:
        document = re.compile(rf"\n(.*?)^\s*{here['delimiter']}\b", re.DOTALL | re.MULTILINE).search(text, position)
        if not document:
            raise UsageError(f"{where}: the here-document has no closing {here['delimiter']}; paste all of it")
        stdin = document[1] if here["quote"] else _IN_HERE_DOCUMENT.sub(fill, document[1])
        position = document.end()
    return Command(where, ["".join(parts) for parts in words if parts], stdin), position


def _ansi(match: re.Match[str]) -> str:
    return _ANSI.get(match[3], match[0]) if match[3] else chr(int(match[1] or match[2], 16))
