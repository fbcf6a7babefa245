"""The types in spec.py, reduced to what the reader, the writer and the JSON Schema need to know."""

import re
import sys
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import msgspec.inspect as types
from msgspec import NODEFAULT, Struct
from msgspec.structs import replace

from loadchaos.data.ingredients import ADDABLE, INGREDIENTS
from loadchaos.data.profile import Hunt, Profile, Target, Workload

Kind = Literal[
    "struct", "list", "map", "json", "span", "text", "command", "path", "choice", "duration", "share", "integer",
    "number", "boolean", "size",
]  # fmt: skip


class Shape(Struct, frozen=True):
    kind: Kind
    default: Any = ...
    cls: Any = None
    """What a struct or a list is built with."""
    fields: "dict[str, Shape]" = {}
    items: "tuple[Shape, ...]" = ()
    choices: tuple[str, ...] = ()
    """The values of a choice, or the keys of a map."""
    minimum: float | None = None
    above: float | None = None
    maximum: float | None = None
    switch: bool = False
    """A share that may be written as true or false."""

    @property
    def item(self) -> "Shape":
        """Of a list, a map or a span."""
        return self.items[0]

    @property
    def required(self) -> bool:
        return self.default is ...


_COMMAND = Shape("command")
_REFINEMENTS: dict[tuple[type, str], dict[str, Any]] = {
    (Target, "launch"): {"kind": "command"},
    (Target, "restart"): {"kind": "command"},
    (Target, "logs"): {"items": (_COMMAND,)},
    (Workload, "stream"): {"switch": True},
    (Workload, "ingredients"): {"choices": tuple(ADDABLE)},
    (Hunt, "exclude"): {"items": (Shape("choice", choices=tuple(INGREDIENTS)),)},
}
"""What the annotations cannot say."""


def _shape(info: types.Type) -> Shape:
    match info:
        case types.Metadata(type=inner, extra=extra):
            return replace(_shape(inner), kind=extra["unit"]) if extra else _shape(inner)
        case types.UnionType(types=members):
            shapes = [_shape(member) for member in members if not isinstance(member, types.NoneType)]
            if len(shapes) == 1:
                return shapes[0]
        case types.StructType(cls=cls, fields=fields):
            return Shape("struct", cls=cls, fields={field.name: _field(cls, field) for field in fields})
        case types.DictType(value_type=item):
            return Shape("json") if isinstance(item, types.AnyType) else Shape("map", items=(_shape(item),))
        case types.ListType(item_type=item):
            return Shape("list", cls=list, items=(_shape(item),))
        case types.VarTupleType(item_type=item) | types.TupleType(item_types=(item, _)):
            return Shape("list", cls=tuple, items=(_shape(item),))
        case types.LiteralType(values=values):
            return Shape("choice", choices=tuple(map(str, values)))
        case types.IntType() | types.FloatType():
            kind: Kind = "integer" if isinstance(info, types.IntType) else "number"
            return Shape(kind, minimum=info.ge, above=info.gt, maximum=info.le)
        case types.BoolType():
            return Shape("boolean")
        case types.StrType():
            return Shape("text")
    raise TypeError(f"a profile cannot hold {info}")


def _field(cls: type, field: types.Field) -> Shape:
    default = field.default if field.default_factory is NODEFAULT else field.default_factory()
    refinements = _REFINEMENTS.get((cls, field.name), {})
    return replace(_shape(field.type), default=... if field.required else default, **refinements)


PROFILE = _shape(types.type_info(Profile))
WORKLOAD = PROFILE.fields["workloads"].item


def describe(cls: type, name: str) -> str:
    """The docstring under an attribute."""
    return _docstrings(cls.__module__).get((cls.__name__, name), "")


def kinds_of(name: str) -> list[str]:
    """The kinds of workload that a key belongs to: those that its docstring starts with, or all."""
    kinds = WORKLOAD.fields["kind"].choices
    named = re.split(", | and ", describe(Workload, name).partition(": ")[0])
    return named if set(named) <= set(kinds) else list(kinds)


@cache
def _docstrings(module: str) -> dict[tuple[str, str], str]:
    import ast

    found = {}
    for cls in ast.parse(Path(str(sys.modules[module].__file__)).read_bytes()).body:
        for pair in pairwise(cls.body) if isinstance(cls, ast.ClassDef) else ():
            match cls, *pair:
                case ast.ClassDef(name=owner), ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(ast.Constant(text)):
                    found[owner, name] = " ".join(str(text).split())
    return found
