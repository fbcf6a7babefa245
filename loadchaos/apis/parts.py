"""The parts of a body that the shrinker may drop."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from loadchaos.apis import APIS
from loadchaos.apis.request import Request
from loadchaos.data.op import Op
from loadchaos.data.units import Json


@dataclass(frozen=True)
class Parts:
    items: list[Any]
    keeping: Callable[[list[Any]], Json | None]
    """The body with only these of the items; None if that would be no valid request."""


def fields(op: Op, *, keep_streaming: bool) -> Parts:
    spec, body = APIS[op.api], op.body
    switch, *options = spec.stream_fields
    fixed = (*spec.essential_fields, switch) if keep_streaming else spec.essential_fields

    def keeping(kept: list[str]) -> Json | None:
        smaller = {key: value for key, value in body.items() if key in fixed or key in kept}
        return None if switch not in smaller and any(option in smaller for option in options) else smaller

    return Parts([key for key in body if key not in fixed], keeping)


def list_names(op: Op) -> tuple[str, ...]:
    """The lists, such as messages and tools, that `list_items` takes."""
    return APIS[op.api].list_fields


def list_items(op: Op, name: str) -> Parts:
    """A tool's result goes with the call before it, since a server may refuse either without the other."""
    spec, items = APIS[op.api], op.body.get(name)
    turns = spec.turns(op.body) if name == spec.input_field else []
    results = {id(turn.original) for turn in turns if turn.role == "tool"}
    runs: list[list[Any]] = []
    for item in items if isinstance(items, list) else []:
        if runs and id(item) in results:
            runs[-1].append(item)
        else:
            runs.append([item])
    return Parts(runs, lambda kept: op.body | {name: [item for run in kept for item in run]} if kept else None)


def content_parts(op: Op) -> Parts:
    """The texts and media of the messages that have several parts. Each message keeps at least one."""
    spec = APIS[op.api]
    turns = spec.turns(op.body)
    places = [
        (turn_at, part_at)
        for turn_at, turn in enumerate(turns)
        # A message of results must answer every call before it.
        if len(turn.parts) > 1 and turn.role != "tool"
        for part_at, part in enumerate(turn.parts)
        if part.kind != "other"
    ]

    def keeping(kept: list[tuple[int, int]]) -> Json | None:
        dropped, smaller = set(places).difference(kept), list(turns)
        for turn_at in {turn_at for turn_at, _ in dropped}:
            left = [part for part_at, part in enumerate(turns[turn_at].parts) if (turn_at, part_at) not in dropped]
            if not left:
                return None
            smaller[turn_at] = replace(turns[turn_at], content=tuple(left))
        return spec.encode(Request(turns=smaller or None), op.body)

    return Parts(places, keeping)


def schema_properties(op: Op) -> Parts:
    """The property names of the body's schemas, at every depth. One is always left, so that it asks for something."""
    schemas = {key: op.body[key] for key in APIS[op.api].schema_fields if key in op.body}
    names = list(dict.fromkeys(_property_names(schemas)))
    return Parts(names, lambda kept: op.body | _pruned(schemas, kept) if kept else None)


def _property_names(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(properties := value.get("properties"), dict):
        yield from properties
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _property_names(inner)


def _pruned(value: Any, kept: list[str]) -> Any:
    if isinstance(value, list):
        return [_pruned(inner, kept) for inner in value]
    if not isinstance(value, dict):
        return value
    if isinstance(properties := value.get("properties"), dict):
        value = value | {"properties": {name: schema for name, schema in properties.items() if name in kept}}
        if isinstance(required := value.get("required"), list):
            value["required"] = [name for name in required if name in kept]
    return {key: _pruned(inner, kept) for key, inner in value.items()}
