"""A tree becomes a Profile. A value that is wrong gives way to its default, so that the rest can still be checked."""

import os
import re
from collections.abc import Callable, Iterator
from copy import copy
from typing import Any

from loadchaos.data.profile import Profile
from loadchaos.profile import spelling
from loadchaos.profile.mistakes import Key, Mistakes, Place, suggest
from loadchaos.profile.shapes import PROFILE, Shape
from loadchaos.profile.sugar import desugar
from loadchaos.profile.tree import Node
from loadchaos.profile.variables import escape, expand, names_in

_READERS: dict[str, Callable[[str], Any]] = {
    "duration": spelling.read_duration,
    "size": spelling.read_size,
    "share": spelling.read_share,
    "integer": spelling.read_integer,
    "number": spelling.read_number,
    "boolean": spelling.read_boolean,
}
_BLANKS: dict[str, Any] = {"list": [], "map": {}, "json": {}, "span": (1, 1), "duration": 1.0, "integer": 1}
_NO_KEY_HERE = "keys stay out of profiles; export OPENAI_API_KEY, or name another variable in target.api_key_env"


class Reading:
    """A profile, and what is known about how it was written."""

    def __init__(self, tree: Node, mistakes: Mistakes) -> None:
        self.mistakes = mistakes
        self.places: dict[Key, Place] = {(): tree.place}
        """Of every key that was given."""
        self.templates: dict[Key, str] = {}
        """The text of each value that holds a variable."""
        self.failed: set[Key] = set()
        self.profile: Profile = self._value(tree, PROFILE, ())

    def place(self, key: Key) -> Place:
        return self.places.get(key) or self.place(key[:-1])

    def refuse(self, key: Key, message: str) -> None:
        """Report a mistake, unless it may only follow from a value that could not be read."""
        if not any(key[: len(bad)] == bad or bad[: len(key)] == key for bad in self.failed):
            self.mistakes.add(self.place(key), key, message)

    def _fail(self, place: Place, key: Key, message: str) -> None:
        self.failed.add(key)
        self.mistakes.add(place, key, message)

    def _value(self, node: Node, shape: Shape, key: Key) -> Any:
        if node.null and not shape.required:
            return copy(shape.default)
        self.places[key] = node.place
        try:
            if node.null:
                raise ValueError("has no value; give one, or remove it")
            return self._read(desugar(node, shape, key[-1] if key else ""), shape, key)
        except ValueError as error:
            self._fail(node.place, key, str(error))
            return _stand_in(shape)

    def _read(self, node: Node, shape: Shape, key: Key) -> Any:
        value = node.value
        match shape.kind, value:
            case "struct", dict(members):
                return self._struct(members, shape, key)
            case "map", dict(members):
                return self._map(members, shape, key)
            case "json", dict():
                return self._json(node, key)
            case "list", list(items):
                return shape.cls(self._value(item, shape.item, (*key, index)) for index, item in enumerate(items))
            case "span", list(items) if len(items) in (1, 2):
                ends = [self._value(item, shape.item, (*key, index)) for index, item in enumerate(items)]
                if ends[0] > ends[-1] and (*key, 1) not in self.failed:
                    raise ValueError("the low end comes first; swap the two")
                return ends[0], ends[-1]
            case "span", _:
                if not isinstance(value, str) or re.fullmatch(r"\d+\s*(-|–|\.\.|to|,)\s*\d+", value):
                    raise ValueError("write one number, or a range as [low, high]")
                return (self._scalar(value, node.place, shape.item, key),) * 2
            case "struct", _:
                raise ValueError(f"needs keys under it, as `key: value`, out of {', '.join(shape.fields)}")
            case "map" | "json", _:
                raise ValueError('needs a mapping without quotes around it, as in {"name": "value"}')
            case _, str(text):
                return self._scalar(text, node.place, shape, key)
        raise ValueError("takes one value, not a list or a mapping; quote text that starts with [ or { or holds ': '")

    def _struct(self, members: dict[str, Node], shape: Shape, key: Key) -> Any:
        values = {}
        for name, node in members.items():
            if name in shape.fields:
                values[name] = self._value(node, shape.fields[name], (*key, name))
            elif key or name != "$schema":
                self.mistakes.add(node.place, (*key, name), f"unknown key; {_unknown_key_fix(name, shape, key)}")
        for name, field in shape.fields.items():
            if field.required and name not in values:
                self._fail(self.places[key], (*key, name), "is missing; add it")
                values[name] = _stand_in(field)
        return shape.cls(**values)

    def _map(self, members: dict[str, Node], shape: Shape, key: Key) -> dict[str, Any]:
        values = {}
        for written, node in members.items():
            try:
                name = spelling.read_choice(written, shape.choices) if shape.choices else written
            except ValueError as error:
                self._fail(node.place, (*key, written), f"unknown name; {error}")
                continue
            if name in values:
                self._fail(node.place, (*key, name), "duplicate key; keep only one")
            elif not node.null:
                values[name] = self._value(node, shape.item, (*key, name))
            elif not node.value:
                self._fail(node.place, (*key, name), "has no value; write `name: value`, or null to drop it")
        return values

    def _json(self, node: Node, key: Key) -> Any:
        if isinstance(node.value, dict):
            return {name: self._json(item, (*key, name)) for name, item in node.value.items()}
        if isinstance(node.value, list):
            return [self._json(item, (*key, index)) for index, item in enumerate(node.value)]
        try:
            text = expand(node.value, "body")
            if any(name.isupper() or name in os.environ for name in names_in(node.value)):
                self.templates[key] = node.value
            return spelling.read_unquoted(text) if node.plain and (text or not node.value) else text
        except ValueError as error:
            self._fail(node.place, key, str(error))
            return None

    def _scalar(self, written: str, place: Place, shape: Shape, key: Key) -> Any:
        text = expand(written, "command" if shape.kind == "command" else "setting").strip()
        if "\0" in text or re.search("[\ud800-\udfff]", text):
            raise ValueError("holds a NUL or bytes that are not UTF-8; remove them")
        if names_in(written):
            self.templates[key] = written.strip()
        if shape.kind in ("text", "command"):
            return text
        if shape.kind == "path":
            text = os.path.expanduser(text)
            if key in self.templates and text and not os.path.isabs(text):
                self.templates[key] = os.path.join(escape(str(place.folder)), self.templates[key])
            return text and os.path.normpath(place.folder / text)
        try:
            return _bounded(_parse(text, shape), shape)
        except ValueError as error:
            # Only what is too short or too plain to be a key pasted in the wrong place is repeated.
            shown = written if re.fullmatch(r"[^\n]{1,12}|[a-z_ -]{1,20}|\$\{\w+\}", written) else "this value"
            raise ValueError(f"cannot use {shown}: {error}") from None


def _parse(text: str, shape: Shape) -> Any:
    if shape.kind == "choice":
        return spelling.read_choice(text, shape.choices)
    if shape.switch and text.lower() in spelling.TRUTHS:
        return float(spelling.read_boolean(text))
    return _READERS[shape.kind](text)


def _bounded(value: Any, shape: Shape) -> Any:
    if shape.minimum is not None and value < shape.minimum:
        raise ValueError(f"it must be at least {shape.minimum}")
    if shape.above is not None and value <= shape.above:
        raise ValueError(f"it must be more than {shape.above}")
    if shape.maximum is not None and value > shape.maximum:
        raise ValueError(f"it must be at most {shape.maximum}")
    return value


def _stand_in(shape: Shape) -> Any:
    if not shape.required:
        return copy(shape.default)
    if shape.kind == "struct":
        return shape.cls(**{name: _stand_in(field) for name, field in shape.fields.items()})
    return copy(_BLANKS.get(shape.kind, ""))


def _unknown_key_fix(name: str, shape: Shape, key: Key) -> str:
    if "\xa0" in name:
        return "it holds a no-break space, as in text copied from a web page; use plain spaces"
    if ":" in name or "=" in name:
        return "write `key: value`, with a space after the colon"
    if name.lower().replace("-", "_") in ("api_key", "apikey", "key", "token"):
        return _NO_KEY_HERE
    if name == "extends":
        return "it belongs at the top of a profile's file"
    if "." in name:
        return "dotted keys are for --set; in a file, indent each part under the one before"
    fix = suggest(name, shape.fields)
    homes = sorted(_homes(name, PROFILE, ()), key=len)
    if homes and (not key or not fix.startswith("did you mean")):
        return f"it belongs {'under ' + '.'.join(homes[0]) if homes[0] else 'at the top level'}"
    if "body" in shape.fields and not fix.startswith("did you mean"):
        return f"a request's own fields go under {'extra or ' if 'extra' in shape.fields else ''}body; or {fix}"
    return fix


def _homes(name: str, shape: Shape, key: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """The sections that do have a key of this name."""
    if name in shape.fields:
        yield key
    for section, field in shape.fields.items():
        yield from _homes(name, field.item if field.items else field, (*key, section))
