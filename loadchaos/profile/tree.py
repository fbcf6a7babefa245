"""YAML or plain data as a tree that remembers where each value was written, and guesses no types."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.scanner import Scanner

from loadchaos.data.errors import UsageError
from loadchaos.profile.mistakes import Key, Mistakes, Place

MAX_DEPTH = 128
MAX_VALUES = 1_000_000
_CHARACTERS_PER_VALUE = 64
"""A long text counts as several values, so that aliases cannot multiply it either."""

# The parser refuses or rewrites characters that a JSON string may hold, and takes the braces of ${VAR} inside
# {...} for structure. Both are masked before parsing, and restored afterwards.
_MISREAD = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")
_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*(?::-[^{}\"'\n]*)?)\}")
_MASK = "\ufdd0\ufdef\ufdd1"
_MASKED = re.compile(_MASK + "([0-9a-f]{4})")
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff]")

_FIXES = {
    "mapping values are not allowed": "check the indentation, and quote a value that holds ': '",
    "could not find expected ':'": "write `key: value`, with a space after the colon",
    "unknown escape": "in double quotes a backslash starts an escape; use single quotes",
    "escape sequence": "in double quotes a backslash starts an escape; use single quotes",
    "end of stream": "close the quote",
    "expected ','": "a comma, a quote or a closing bracket is missing here or above",
    "cannot start any token": "quote the value",
}


class Node(Struct):
    value: "str | list[Node] | dict[str, Node]"
    place: Place
    plain: bool = False
    """Written without quotes, so that it may stand for a number, a truth value or null."""
    single_quoted: bool = False

    @property
    def null(self) -> bool:
        return self.plain and self.value in ("", "~", "null", "Null", "NULL")

    @property
    def members(self) -> "dict[str, Node]":
        """The members of a mapping, or none for any other value."""
        return self.value if isinstance(self.value, dict) else {}

    @property
    def items(self) -> "list[Node]":
        """The items of a list. Any other value counts as a list of one."""
        return self.value if isinstance(self.value, list) else [self]


def parse_yaml(text: str, place: Place, mistakes: Mistakes) -> Node:
    """Raises UsageError where reading cannot go on. A `place` at line 0 is a flag, which has no lines."""
    builder = _Builder(place, mistakes)
    if control := _CONTROL.search(text):
        where = builder.at(text.count("\n", 0, control.start()))
        raise UsageError(f'{where}: a control character; remove it, or write "\\u{ord(control[0]):04x}"')
    if text.lstrip().startswith("```"):
        # The text was copied from a Markdown page together with its code fence.
        text = re.sub(r"(?m)^```\w* *$", "", text)
    masked = _MISREAD.sub(lambda match: _mask(match[0]), text)
    masked = _VARIABLE.sub(lambda match: f"${_mask('{')}{match[1]}{_mask('}')}", masked)
    yaml = YAML(typ="safe", pure=True)
    yaml.Scanner = _TabScanner
    try:
        return builder.document(yaml.parse(masked))
    except MarkedYAMLError as error:
        raise UsageError(_explain(error, text, builder)) from None
    except (AssertionError, ValueError, OverflowError):
        raise UsageError(f"{place.source}: not valid YAML; check its % directives and \\U escapes") from None


def from_data(value: Any, place: Place, mistakes: Mistakes, key: Key = ()) -> Node:
    """The tree of a profile given as Python data."""
    if len(key) > MAX_DEPTH:
        raise UsageError(f"{place}: nested deeper than the limit of {MAX_DEPTH} levels")
    if isinstance(value, Mapping):
        items = {_scalar(name): item for name, item in value.items()}
        return Node({name: from_data(item, place, mistakes, (*key, name)) for name, item in items.items()}, place)
    if isinstance(value, list | tuple):
        return Node([from_data(item, place, mistakes, (*key, index)) for index, item in enumerate(value)], place)
    if isinstance(value, str | os.PathLike):
        return Node(os.fsdecode(value), place)
    if value is not None and not isinstance(value, int | float):
        mistakes.add(place, key, f"a {type(value).__name__} cannot be used; give text, a number, a list or a mapping")
        value = None
    return Node(_scalar(value), place, plain=True)


def _scalar(value: object) -> str:
    if isinstance(value, bool | float):
        return str(value).lower().replace("inf", ".inf").replace("nan", ".nan")
    return "null" if value is None else str(value)


def _mask(character: str) -> str:
    return f"{_MASK}{ord(character):04x}"


def _explain(error: MarkedYAMLError, text: str, builder: "_Builder") -> str:
    """Describes a syntax error without the parser's own excerpt of the line, which may hold a secret."""
    problem = str(error.problem)
    if "'\\t'" in problem:
        tabbed = [index for index, line in enumerate(text.split("\n")) if re.match(r" *\t\s*[^\s#]", line)]
        first, *others = [index for index in tabbed if index >= error.problem_mark.line] or [error.problem_mark.line]
        also = f" (also on lines {', '.join(str(index + 1) for index in others[:20])})" if others else ""
        return f"{builder.at(first)}: a tab in the indentation{also}; indent with spaces"
    unclosed = error.context_mark and re.search("end of stream|stream end|could not find", problem)
    mark = error.context_mark if unclosed else error.problem_mark
    fix = next((fix for clue, fix in _FIXES.items() if clue in problem), "check the indentation and the quotes")
    if space := re.search(r"(?m)^ *(?:-|[\w-]+:)? *\xa0", text):
        line = builder.at(text.count("\n", 0, space.start()))
        return f"{line}: a no-break space, as in text copied from a web page; replace it with a plain space"
    return f"{builder.at(mark.line)}: not valid YAML: {problem}; {fix}"


class _TabScanner(Scanner):
    """YAML 1.2 forbids tabs only as indentation; the parser's scanner forbids them between words too."""

    def scan_to_next_token(self) -> None:
        reader = self.reader
        super().scan_to_next_token()
        while reader.peek() == "\t":
            before = reader.buffer[reader.pointer - reader.column : reader.pointer]
            if not before.strip() and re.compile(r"[ \t]*[^\s#\0]").match(reader.buffer, reader.pointer):
                return
            while reader.peek() in " \t":
                reader.forward()
            super().scan_to_next_token()


class _Builder:
    def __init__(self, place: Place, mistakes: Mistakes) -> None:
        self._place = place
        self._mistakes = mistakes
        self._anchors: dict[str, Node] = {}
        self._extents: dict[str, tuple[int, int]] = {}
        """The values and the levels that each anchor holds."""
        self._values = 0
        self._deepest = 0

    def at(self, line_index: int) -> Place:
        return replace(self._place, line=line_index + 1) if self._place.line else self._place

    def document(self, stream: Iterator[Any]) -> Node:
        roots = [self._node(event, stream, ()) for event in stream if isinstance(event, events.NodeEvent)]
        roots = [root for root in roots if not root.null]
        if len(roots) > 1:
            raise UsageError(f"{roots[1].place}: a second YAML document; remove the --- above it")
        return roots[0] if roots else Node("", self._place, plain=True)

    def _node(self, event: Any, stream: Iterator[Any], key: Key) -> Node:
        place = self.at(event.start_mark.line)
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise UsageError(f"{place}: an alias with no finished anchor above it; quote text that starts with *")
            values, levels = self._extents[event.anchor]
            self._count(values, len(key) + levels, place)
            return replace(self._anchors[event.anchor])
        values_before, deepest_before, self._deepest = self._values, self._deepest, 0
        self._count(1 + len(getattr(event, "value", "")) // _CHARACTERS_PER_VALUE, len(key), place)
        tag = str(event.tag or "").removeprefix("tag:yaml.org,2002:")
        if tag not in ("", "str", "int", "float", "bool", "null", "seq", "map"):
            self._mistakes.add(place, key, "YAML tags are not supported; quote text that starts with !")
        if isinstance(event, events.ScalarEvent):
            node = Node(self._text(event.value, place, key), place, plain=not event.style and tag != "str")
            node.single_quoted = event.style == "'"
        elif isinstance(event, events.SequenceStartEvent):
            node = Node([self._node(item, stream, (*key, i)) for i, item in enumerate(_members(stream))], place)
        else:
            node = Node(self._mapping(stream, key), place)
        if event.anchor:
            self._anchors[event.anchor] = node
            self._extents[event.anchor] = (self._values - values_before, self._deepest - len(key))
        self._deepest = max(self._deepest, deepest_before)
        return node

    def _mapping(self, stream: Iterator[Any], key: Key) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for event in _members(stream):
            name = self._node(event, stream, (*key, "?"))
            if not isinstance(name.value, str):
                raise UsageError(f"{name.place}: a key must be text; quote a value that starts with {{ or [")
            item = replace(self._node(next(stream), stream, (*key, name.value)), place=name.place)
            if name.plain and name.value == "<<":
                for part in item.items:
                    if isinstance(part.value, dict):
                        merged = part.value | merged
                    else:
                        self._mistakes.add(name.place, key, "<< takes a mapping, as in `<<: *anchor`")
            elif name.value in own:
                first = own[name.value].place.line
                also = f" (first on line {first})" if first else ""
                self._mistakes.add(name.place, (*key, name.value), f"duplicate key{also}; keep only one")
            else:
                own[name.value] = item
        return merged | own

    def _text(self, text: str, place: Place, key: Key) -> str:
        if text.isascii():
            return text
        text = _MASKED.sub(lambda match: chr(int(match[1], 16)), text)
        try:
            # JSON writes an emoji as two escapes, which the parser leaves apart.
            return text.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError:
            self._mistakes.add(place, key, "a \\uD800-\\uDFFF escape without its other half; remove it")
            return ""

    def _count(self, values: int, depth: int, place: Place) -> None:
        self._values += values
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise UsageError(f"{place}: nested deeper than the limit of {MAX_DEPTH} levels")
        if self._values > MAX_VALUES:
            raise UsageError(f"{place}: more than the limit of {MAX_VALUES:,} values once aliases are expanded")


def _members(stream: Iterator[Any]) -> Iterator[Any]:
    while not isinstance(event := next(stream), events.CollectionEndEvent):
        yield event
