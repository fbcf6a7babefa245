"""The words of a parsed shell command, with the variables that the pasted text sets filled in. Nothing is run."""

import ast
import operator
import re
from collections.abc import Callable
from typing import Any

from tree_sitter import Node

from loadchaos.data.credentials import looks_secret
from loadchaos.data.units import NAME
from loadchaos.traffic.inputs.pasted import with_plain_dashes

SUBSTITUTION = "COMMAND_OUTPUT"
"""The variable that stands for a `$(...)` whose output cannot be worked out."""
MOST_ITEMS = 100_000

_IN_TEXT = re.compile(
    r"\\(?P<escaped>[$`\\\n])|\$\(\((?P<sum>[^()]*)\)\)|(?P<command>\$\([^)]*\))"
    rf"|\$(?:\{{(?P<braced>{NAME}|\d)(?::?-(?P<default>[^{{}}]*))?\}}|(?P<bare>{NAME}|\d))"
)
_ANSI_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|(.))", re.DOTALL)
_ANSI = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\", "'": "'", '"': '"'}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.floordiv,
    ast.Mod: operator.mod, ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
}  # fmt: skip


def source(node: Node | None) -> str:
    return (node.text or b"").decode() if node else ""


def counting(first: int, last: int, step: int = 1) -> list[str]:
    numbers = range(first, last + (1 if step > 0 else -1), step or 1)
    if len(numbers) > MOST_ITEMS:
        raise ValueError(f"it counts past the limit of {MOST_ITEMS:,}; set load.requests in the profile instead")
    return list(map(str, numbers))


class Words:
    def __init__(self, unknown: Callable[[str], str], output_of: Callable[[Node], str | None]) -> None:
        """`unknown` gives the text that stands for a variable, and `output_of` what some commands would print."""
        self.variables: dict[str, list[str]] = {}
        self._unknown, self._output_of = unknown, output_of

    def text(self, node: Node | None) -> str:
        return " ".join(self.split(node, is_quoted=True)) if node else ""

    def split(self, node: Node, *, is_quoted: bool = False) -> list[str]:
        """The words that one argument becomes."""
        written = source(node)
        if found := re.fullmatch(rf'"?\$\{{({NAME})\[[@*]\]\}}"?', written):
            return self.variables.get(found[1], [self._unknown(found[1])])
        if found := re.fullmatch(r"\{(\d+)\.\.(\d+)(?:\.\.(\d+))?\}", written):
            return counting(int(found[1]), int(found[2]), int(found[3] or 1))
        match node.type:
            case "array":
                return [word for child in node.named_children for word in self.split(child)]
            case "concatenation" | "command_name":
                return ["".join(map(self.text, node.children))]
            case "raw_string":
                return [written[1:-1]]
            case "ansi_c_string":
                return [_ANSI_ESCAPE.sub(_ansi, written[2:-1])]
            case "string":
                return [self._quoted(node)]
            case "command_substitution" | "simple_expansion" | "expansion" | "arithmetic_expansion":
                text = self._expansion(node)
                return [text] if is_quoted else text.split()
        return [with_plain_dashes(re.sub(r"\\\n|\\(.)", lambda found: found[1] or "", written))]

    def filled(self, text: str) -> str:
        """A here-document, or any text in which only `$` and a backslash are special."""

        def fill(found: re.Match[str]) -> str:
            if found["escaped"]:
                return found["escaped"].strip("\n")
            if found["sum"] is not None:
                return self._sum_or_unknown(found["sum"])
            name = found["braced"] or found["bare"] or SUBSTITUTION
            if name in self.variables:
                return next(iter(self.variables[name]), "")
            # The default is what the author ran with, unless it is a secret.
            return found["default"] if found["default"] and not looks_secret(name) else self._unknown(name)

        return _IN_TEXT.sub(fill, text)

    def number(self, text: str) -> int:
        """The value of shell arithmetic. Raises ValueError if it is not made of known numbers and the usual signs."""

        def value(node: ast.expr) -> int:
            match node:
                case ast.Constant(int(number)):
                    return number
                case ast.Name(name) if name in self.variables:
                    return int(self.variables[name][0])
                case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]) if type(sign) in _OPERATORS:
                    return int(_OPERATORS[type(sign)](value(left), value(right)))
            raise ValueError(text)

        try:
            return value(ast.parse(re.sub(r"[${}]", "", text).strip(), mode="eval").body)
        except (SyntaxError, ZeroDivisionError, RecursionError, IndexError):
            raise ValueError(text) from None

    def _sum_or_unknown(self, text: str) -> str:
        try:
            return str(self.number(text))
        except ValueError:
            return self._unknown(SUBSTITUTION)

    def _quoted(self, node: Node) -> str:
        """The parser leaves line breaks out of a string's parts, so the text between its expansions is taken whole."""
        data, at, parts = node.text or b"", 1, []
        for child in (each for each in node.named_children if each.type != "string_content"):
            start = child.start_byte - node.start_byte + len(source(child)) - len(source(child).lstrip())
            parts += [_unescaped(data[at:start]), self._expansion(child)]
            at = child.end_byte - node.start_byte
        return "".join([*parts, _unescaped(data[at:-1])])

    def _expansion(self, node: Node) -> str:
        written = source(node).lstrip()
        if node.type == "command_substitution":
            output = self._output_of(node)
            return self._unknown(SUBSTITUTION) if output is None else output.rstrip("\n")
        if found := re.fullmatch(rf"\$\{{({NAME})\[(.+)\]\}}", written):
            items, index = self.variables.get(found[1], []), self._sum_or_unknown(found[2])
            return items[int(index)] if index.isdecimal() and int(index) < len(items) else self._unknown(found[1])
        return self.filled(written) if _IN_TEXT.fullmatch(written) else self._unknown(SUBSTITUTION)


def _unescaped(data: bytes) -> str:
    return re.sub(r'\\([$`"\\\n])', lambda found: found[1].strip("\n"), data.decode())


def _ansi(found: re.Match[str]) -> str:
    return _ANSI.get(found[3], found[0]) if found[3] else chr(int(found[1] or found[2], 16))
