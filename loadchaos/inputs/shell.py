"""Finding the shell commands in a pasted text, among prose, prompts and their output. tree-sitter parses them."""

import re
from collections.abc import Iterator

from tree_sitter import Language, Node, Parser
from tree_sitter_bash import language

from loadchaos.data.errors import UsageError
from loadchaos.data.units import NAME

_LONGEST_COMMAND_LINES = 2000
_PROMPT = re.compile(
    r"\s*(?:\([\w.-]+\) +)?(?:PS [^>]*>|[A-Z]:\\[^>]*>|\[[^\]]+\][$#%]|[\w.-]+@\S+(?: \S+)? ?[$#%]|[$%❯➜]) +"
)
_CONTINUED = re.compile(r"(?<=\s)[\\^`][ \t]*\n((?:[ \t]*\n)*)(?:> )?")
"""A pasted continuation often has spaces or blank lines after it. ^ and ` are those of cmd and PowerShell."""
_STARTS = re.compile(
    rf"\s*(?:{NAME}(?:\+?=| *\(\))|[({{] |\(curl|(?:/\S*/)?(?:for|while|until|if|function|export|local|readonly|declare"
    r"|read|cat|echo|printf|tee|seq|sleep|wait|timeout|time|sudo|env|nohup|xargs|parallel|watch|curl(?:\.exe)?)\b)"
)
_FUNCTION = re.compile(rf"(?m)^\s*(?:function +)?({NAME})(?: *\(\) *|\s+)\{{")
_PROSE = re.compile(r"[a-z ,]+ [a-z]+['’](?:t|s|ve|ll|re|m|d)\b")
"""A sentence may start like a command, and its apostrophe would then open a quote."""
_CURL = re.compile(r"(?:^|[$#%>;&|(`:])[ \t]*((?:/\S*/)?curl(?:\.exe)?[ \t]+['\"]?(?:-|\$|\\|\S*[/:]))")
_OTHER_CLIENTS = re.compile(
    r"(?i)\b(Invoke-RestMethod|Invoke-WebRequest|wget|http(?:ie)? POST|requests\.post|hey|ab) .*/v1/"
)


def statements(text: str, label: str, warnings: list[str]) -> Iterator[tuple[Node, int]]:
    """Each run of lines that is whole shell syntax, with the number of its first line. Other lines are passed over."""
    text = _CONTINUED.sub(lambda found: "\\\n" * (1 + found[1].count("\n")), text.replace("\xa0", " "))
    parser, lines, at = Parser(Language(language())), text.split("\n"), 0
    functions = set(_FUNCTION.findall(text))
    while at < len(lines):
        line = _PROMPT.sub("", lines[at], count=1) if _PROMPT.match(lines[at]) else lines[at]
        inline = _CURL.search(line)
        # A command in the middle of a sentence ends with its backticks, if it has them.
        bare = line[inline.start(1) :].partition("`")[0] if inline and "`" in inline[0] else None
        is_command = (_STARTS.match(line) or functions.intersection(line.split()[:1])) and not _PROSE.match(line)
        starts = [line] * bool(is_command) + ([bare or line[inline.start(1) :]] if inline else [])
        found = next(filter(None, (_whole(parser, each, lines[at + 1 :]) for each in starts)), None)
        if found:
            yield found[0], at + 1
        elif inline:
            raise UsageError(
                f"{label}:{at + 1}: a quote or a here-document of this command is never closed; paste all of it"
            )
        elif other := _OTHER_CLIENTS.search(line):
            warnings.append(f"{label}:{at + 1}: skipped, as only curl is read, and not {other[1]}")
        at += found[1] if found else 1


def _whole(parser: Parser, first: str, rest: list[str]) -> tuple[Node, int] | None:
    """The fewest lines from this one on that parse, and how many those are."""
    lines = [first]
    for following in [*rest[:_LONGEST_COMMAND_LINES], "```"]:
        if (
            not lines[-1].endswith("\\")
            and not (root := parser.parse("\n".join([*lines, ""]).encode()).root_node).has_error
        ):
            return root, len(lines)
        if following.lstrip().startswith("```"):
            break
        lines.append(following.removeprefix("> "))
    return None
