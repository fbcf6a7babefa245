"""Finding the shell commands in a pasted text, among prose, prompts and their output. tree-sitter parses them."""

import re
from collections.abc import Iterator

from tree_sitter import Language, Node, Parser
from tree_sitter_bash import language

from loadchaos.data.errors import UsageError
from loadchaos.data.units import NAME
from loadchaos.traffic.inputs import pasted

_LONGEST_COMMAND_LINES = 2000
_STARTS = re.compile(
    rf"\s*(?:{NAME}(?:\+?=| *\(\))|[({{] |\(curl|(?:/\S*/)?(?:for|while|until|if|function|export|local|readonly|declare"
    r"|read|cat|echo|printf|tee|seq|sleep|wait|timeout|time|sudo|env|nohup|xargs|parallel|watch|curl(?:\.exe)?)(?![\w@.:-]))"
)
_FUNCTION = re.compile(rf"(?m)^\s*(?:function +)?({NAME})(?: *\(\) *|\s+)\{{")
_PROSE = re.compile(r"[a-z ,]+ [a-z]+['’](?:t|s|ve|ll|re|m|d)\b")
"""A sentence may start like a command, and its apostrophe would then open a quote."""
_CALL = rf"(?:/\S*/)?curl(?:\.exe)?[ \t]+['\"]?(?:[-${pasted.DASHES}\\]|\S*[/:])"
_CURL = re.compile(rf"(?:^|[$#%>;&|(`:])[ \t]*({_CALL})")
_POSTING_CURL = re.compile(rf"(?<![\w/.-])(?=[/c])(?=.*(?:\s[-{pasted.DASHES}]+(?:\w*d|json)|\\$))({_CALL})")
"""After any other text, curl is a command only if it has a body or goes on, since a sentence may merely name it."""
_OPTION = re.compile(r"\s*(?:-[A-Za-z]|--[a-z][a-z-]+) ")
_OTHER_CLIENTS = re.compile(
    r"(?i)\b(Invoke-RestMethod|Invoke-WebRequest|wget|http(?:ie)? POST|requests\.post|hey|ab) .*/v1/"
)


def statements(text: str, label: str, warnings: list[str]) -> Iterator[tuple[Node, int]]:
    """Each run of lines that is whole shell syntax, with the number of its first line. Other lines are passed over."""
    text = pasted.as_for_bash(text)
    parser, lines, at = Parser(Language(language())), text.split("\n"), 0
    functions = set(_FUNCTION.findall(text))
    while at < len(lines):
        line, rest = lines[at], lines[at + 1 : at + 1 + _LONGEST_COMMAND_LINES]
        inline = _CURL.search(line) or _POSTING_CURL.search(line)
        starts = list(_commands_in(line, functions, calls_curl=inline is not None))
        if inline:
            # A command in the middle of a sentence ends with its backticks, if it has them.
            command = line[inline.start(1) :]
            starts.append(command.partition("`")[0] if "`" in inline[0] else command)
        found = next(filter(None, (_whole(parser, start, rest) for start in dict.fromkeys(starts))), None)
        if found:
            yield found[0], at + 1
        elif inline:
            raise UsageError(f"{label}:{at + 1}: {_why_not_whole([starts[-1], *rest])}")
        elif other := _OTHER_CLIENTS.search(line):
            warnings.append(f"{label}:{at + 1}: skipped, as only curl is read, and not {other[1]}")
        at += found[1] if found else 1


def _commands_in(line: str, functions: set[str], *, calls_curl: bool) -> Iterator[str]:
    """The line, or what follows a prompt in it, wherever that starts like a command."""

    def is_command(text: str) -> bool:
        return bool(_STARTS.match(text) or functions.intersection(text.split()[:1])) and not _PROSE.match(text)

    for prompt, rest in [("", line), *pasted.splits(line)]:
        if not is_command(rest):
            continue
        if any(pasted.is_no_start_of_a_command(start) and is_command(end) for start, end in pasted.splits(rest)):
            continue
        # Where curl is called, any text will do for a prompt unless it ends with a word, as a sentence would.
        may_be_prompt = calls_curl and not prompt.rstrip()[-1:].isalpha()
        if not prompt or may_be_prompt or pasted.is_surely_a_prompt(prompt):
            yield rest


def _why_not_whole(lines: list[str]) -> str:
    last = next((number for number, line in enumerate(lines) if not line.endswith("\\")), len(lines))
    if set(pasted.CURLY_QUOTES).intersection("".join(lines[: last + 1])):
        return f"a quote of this command is never closed; {pasted.CURLY_ADVICE}, or paste all of it"
    return "a quote or a here-document of this command is never closed; paste all of it"


def _whole(parser: Parser, first: str, rest: list[str]) -> tuple[Node, int] | None:
    """The fewest lines from this one on that parse, and how many those are."""
    lines = [first]
    for following in [*rest, "```"]:
        if not lines[-1].endswith("\\"):
            root = parser.parse("\n".join([*lines, ""]).encode()).root_node
            if not root.has_error:
                if not _OPTION.match(following):
                    return root, len(lines)
                # No command starts with an option. Markdown takes a line's last backslash for a line break.
                lines[-1] += " \\"
        if following.lstrip().startswith("```"):
            break
        lines.append(pasted.next_line(following))
    return None
