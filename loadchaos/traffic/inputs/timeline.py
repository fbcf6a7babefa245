"""Which curl commands a pasted script would run, and when. It is followed on paper: nothing is executed."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tree_sitter import Node

from loadchaos.data.errors import UsageError
from loadchaos.traffic.inputs import pasted, shell
from loadchaos.traffic.inputs.words import MOST_ITEMS, Words, counting, source

FROM_FILE = "\0file:"
"""With a name after it, this stands for the content of a file that the pasted text did not write."""
_WRAPPERS = ("time", "sudo", "env", "nohup", "command", "exec", "stdbuf")
_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600}
_MOST_DEPTH, _MOST_STATEMENTS = 40, 10 * MOST_ITEMS
_NOT_FOLLOWED = {"while_statement": "a while loop", "if_statement": "a condition", "case_statement": "a condition"}
_WITH_VALUE = ("-n", "-P", "-I", "-j", "-L", "-d", "-k", "-s", "--max-procs", "--jobs", "--signal", "--kill-after")


class Moment(NamedTuple):
    after: int | None = None
    """The command whose end it follows; None for the start of the script."""
    delay: float = 0.0


@dataclass(frozen=True)
class Command:
    where: str
    words: list[str]
    """After the program's name."""
    stdin: str | None
    files: dict[str, str]
    """Those that the script has written by now."""
    start: Moment = field(default_factory=Moment)
    timeout_s: float | None = None
    is_repeated: bool = False
    """It stands in a loop."""


def find_commands(text: str, label: str, unknown: Callable[[str], str], warnings: list[str]) -> list[Command]:
    """Every call of curl, in order. `unknown` gives the text that stands for a variable that the text does not set."""
    reader = _Reader(label, unknown, warnings)
    for root, line in shell.statements(text, label, warnings):
        reader.first_line = line
        reader.run(root)
    return reader.commands


class _Reader:
    """Each method that takes a statement returns what that would print, or None if that cannot be known."""

    def __init__(self, label: str, unknown: Callable[[str], str], warnings: list[str]) -> None:
        self.commands: list[Command] = []
        self.first_line = 1
        self._label, self._warnings, self._words = label, warnings, Words(unknown, self._block)
        self._files: dict[str, str] = {}
        self._functions: dict[str, tuple[Node, int]] = {}
        self._now, self._background = Moment(), Moment()
        self._timeout_s: float | None = None
        self._loops = self._depth = self._statements = 0

    def _where(self, node: Node) -> str:
        return f"{self._label}:{self.first_line + node.start_point.row}"

    def _warn(self, node: Node, message: str) -> None:
        if (text := f"{self._where(node)}: {message}") not in self._warnings:
            self._warnings.append(text)

    def run(self, node: Node, stdin: str | None = None, more_words: tuple[Node, ...] = ()) -> str | None:
        self._depth, self._statements = self._depth + 1, self._statements + 1
        try:
            if self._depth > _MOST_DEPTH or self._statements > _MOST_STATEMENTS or len(self.commands) > MOST_ITEMS:
                raise ValueError(
                    f"it nests or repeats past the limits of {_MOST_DEPTH} levels and {MOST_ITEMS:,} requests"
                )
            return self._statement(node, stdin, more_words)
        except ValueError as error:
            raise UsageError(f"{self._where(node)}: {error}") from None
        finally:
            self._depth -= 1

    def _statement(self, node: Node, stdin: str | None, more_words: tuple[Node, ...]) -> str | None:
        match node.type:
            case "command":
                nodes = [*node.children_by_field_name("name"), *node.children_by_field_name("argument"), *more_words]
                stdin = next((self._input(each) for each in node.children_by_field_name("redirect")), stdin)
                return self._call(node, [word for each in nodes for word in self._words.split(each)], stdin)
            case "variable_assignment":
                value = node.child_by_field_name("value")
                words = self._words.split(value) if value and value.type == "array" else [self._words.text(value)]
                self._words.variables[source(node.child_by_field_name("name"))] = words
            case "function_definition":
                self._functions[source(node.child_by_field_name("name"))] = node.named_children[-1], self.first_line
            case "redirected_statement":
                return self._redirected(node, stdin)
            case "pipeline":
                for part in node.named_children:
                    stdin = self.run(part, stdin)
                return stdin
            case "for_statement" | "c_style_for_statement":
                self._loop(node)
            case _:
                if node.type in _NOT_FOLLOWED and "curl" in source(node):
                    self._warn(node, f"{_NOT_FOLLOWED[node.type]} is not followed; its requests are each taken once")
                return self._block(node)
        return ""

    def _block(self, node: Node) -> str | None:
        outputs = []
        for child in node.named_children:
            if child.next_sibling and child.next_sibling.type == "&":
                with self._forked():
                    self.run(child)
            else:
                outputs.append(self.run(child))
        return None if None in outputs else "".join(filter(None, outputs))

    @contextmanager
    def _forked(self) -> Iterator[None]:
        before = self._now
        yield
        self._background, self._now = self._now if self._now != before else self._background, before

    def _input(self, redirect: Node) -> str | None:
        if redirect.type == "herestring_redirect":
            return self._words.text(redirect.named_children[-1]) + "\n"
        parts = {child.type: child for child in redirect.named_children}
        if redirect.type == "heredoc_redirect":
            body = source(parts.get("heredoc_body"))
            return body if re.search(r"['\"\\]", source(parts.get("heredoc_start"))) else self._words.filled(body)
        name = self._words.text(redirect.child_by_field_name("destination"))
        return self._files.get(name, FROM_FILE + name)

    def _redirected(self, node: Node, stdin: str | None) -> str | None:
        redirects = [*node.children_by_field_name("redirect")]
        redirects += [inner for each in redirects for inner in each.children_by_field_name("redirect")]
        written, more_words = None, list[Node]()
        for each in redirects:
            # The parser takes the words after a redirection for further destinations.
            destination, *rest = each.children_by_field_name("destination") or [each]
            more_words += [*rest, *each.children_by_field_name("argument")]
            if source(each).startswith("<"):
                stdin = self._input(each)
            elif re.match(r"1?>", source(each)):
                written = self._words.text(destination)
        body = node.child_by_field_name("body")
        output = self.run(body, stdin, tuple(more_words)) if body else stdin
        for pipeline in (child for each in redirects for child in each.named_children if child.type == "pipeline"):
            output = self.run(pipeline, output)
        if written is not None and output is not None:
            self._files = self._files | {written: output}
        return output if written is None else ""

    def _loop(self, node: Node) -> None:
        body, words = node.named_children[-1], self._words
        self._loops += 1
        for name, value in self._rounds(node):
            words.variables[name] = [value]
            self.run(body)
        self._loops -= 1

    def _rounds(self, node: Node) -> list[tuple[str, str]]:
        words = self._words
        if node.type == "for_statement":
            given = node.children_by_field_name("value")
            values = [word for each in given for word in words.split(each)]
            if any(each.type == "command_substitution" and self._block(each) is None for each in given):
                self._warn(
                    node, "the loop's list comes from a command that is not run; its requests are each taken once"
                )
            return [(source(node.child_by_field_name("variable")), value) for value in values]
        head = re.match(
            r"for\s*\(\(\s*(\w+)\s*=(.+?);\s*\1\s*<(=?)(.+?);\s*(?:\1\+\+|\+\+\1|\1\s*\+=\s*(\d+))", source(node)
        )
        if head:
            try:
                first, last = words.number(head[2]), words.number(head[4]) - (not head[3])
            except ValueError:
                pass
            else:
                return [(head[1], number) for number in counting(first, last, int(head[5] or 1))]
        self._warn(node, "the loop's bounds are not known; its requests are each taken once")
        return [("", "")]

    def _call(self, node: Node, words: list[str], stdin: str | None) -> str | None:
        while words and (words[0] in _WRAPPERS or re.match(r"\w+=", words[0]) or words[0].startswith("-")):
            words = words[1:]
        program, *given = words or [""]
        program = program.rpartition("/")[2].removesuffix(".exe")
        if program == "curl":
            if any(map(pasted.starts_with_a_curly_quote, given)):
                raise ValueError(pasted.CURLY_ADVICE)
            where, is_repeated = self._where(node), self._loops > 0
            self.commands.append(Command(where, given, stdin, self._files, self._now, self._timeout_s, is_repeated))
            self._now = Moment(len(self.commands) - 1)
        elif program in self._functions:
            self._words.variables |= {str(number): [word] for number, word in enumerate(given, 1)}
            line, (body, self.first_line) = self.first_line, self._functions[program]
            self.run(body)
            self.first_line = line
        elif program == "timeout" and (rest := _without_options(given)[1]):
            self._timeout_s = _seconds(rest[0])
            self._call(node, rest[1:], stdin)
            self._timeout_s = None
        elif program == "sleep" and given:
            self._now = self._now._replace(delay=self._now.delay + (_seconds(given[0]) or 0))
        elif program == "wait":
            self._now = max(self._now, self._background, key=lambda each: -1 if each.after is None else each.after)
        elif program in ("xargs", "parallel"):
            self._fan_out(node, program, given, stdin)
        elif program in ("sh", "bash", "zsh") and given[:1] == ["-c"] and len(given) > 1:
            self._words.variables |= {str(number): [word] for number, word in enumerate(given[2:])}
            for root, _ in shell.statements(given[1], self._where(node), self._warnings):
                line, self.first_line = self.first_line, self.first_line + node.start_point.row
                self.run(root)
                self.first_line = line
        elif "curl" in given and "/v1/" in " ".join(given):
            self._warn(node, f"{program} is not followed; its curl command is taken once, as if run here")
            self._call(node, given[given.index("curl") :], stdin)
        else:
            return self._printed(program, given, stdin)
        return None

    def _printed(self, program: str, given: list[str], stdin: str | None) -> str | None:
        if program == "seq" and 0 < len(given) < 4 and all(each.isdecimal() for each in given):
            numbers = [1, *map(int, given)][len(given) > 1 :]
            return "\n".join(counting(numbers[0], numbers[-1], numbers[1] if len(given) == 3 else 1))
        if program == "echo":
            return " ".join(each for each in given if each not in ("-n", "-e")) + "\n"
        if program == "printf" and given and set(re.findall("%.", given[0])) <= {"%s", "%d"}:
            values = iter(given[1:])
            return re.sub("%[sd]", lambda _: next(values, ""), given[0])
        if program == "cat":
            return self._files.get(given[0], FROM_FILE + given[0]) if given else stdin
        if program == "read" and given and stdin is not None:
            self._words.variables[given[-1]] = [stdin.strip()]
        if program == "tee" and given and stdin is not None:
            self._files = self._files | {given[-1]: stdin}
        return None

    def _fan_out(self, node: Node, program: str, given: list[str], stdin: str | None) -> None:
        """Each item goes to the next of a few lanes, which run side by side."""
        options, rest = _without_options(given)
        items = (stdin or "").split() if stdin is not None and not stdin.startswith(FROM_FILE) else None
        if ":::" in rest:
            rest, items = rest[: rest.index(":::")], rest[rest.index(":::") + 1 :]
        if items is None:
            self._warn(node, f"the input of {program} is not known; its requests are each taken once")
        items, mark = items or ["1"], options.get("-I", "{}")
        stated = next((options[name] for name in ("-P", "-j", "--max-procs", "--jobs") if name in options), "")
        count = int(stated) if stated.isdecimal() else int(program == "xargs")
        lanes = [self._now] * min(count or len(items), len(items))
        self._loops += 1
        for number, item in enumerate(items):
            self._now = lanes[number % len(lanes)]
            words = [word.replace(mark, item) if "-I" in options or program == "parallel" else word for word in rest]
            self._call(node, ["sh", "-c", *words] if len(words) == 1 and " " in words[0] else words, None)
            lanes[number % len(lanes)] = self._now
        self._loops -= 1


def _without_options(words: list[str]) -> tuple[dict[str, str], list[str]]:
    options, rest = {}, list(words)
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        name, value = word.partition("=")[::2] if word.startswith("--") else (word[:2], word[2:])
        options[name] = value or (rest.pop(0) if name in _WITH_VALUE and rest else "")
    return options, rest


def _seconds(text: str) -> float | None:
    found = re.fullmatch(r"(\d*\.?\d+)([smh]?)", text)
    return float(found[1]) * _UNITS[found[2]] if found else None


def with_timeout(command: Command, seconds: str) -> Command:
    """curl's own limit counts too, if it is the shorter."""
    return replace(command, timeout_s=min(filter(None, (command.timeout_s, _seconds(seconds))), default=None))
