"""The JSON Schema of a profile, short forms included, for editors."""

import inspect
from typing import Any

from msgspec import to_builtins

from loadchaos.data.op import Cue
from loadchaos.data.units import Json
from loadchaos.profile.shapes import PROFILE, Shape, describe
from loadchaos.profile.spelling import write_duration
from loadchaos.profile.sugar import NOTES_LABEL

_NUMBER = r"[0-9]*\.?[0-9]+"
_VARIABLE = {"$ref": "#/$defs/Variable"}
_SCALARS: dict[str, Json] = {
    "Variable": {"type": "string", "pattern": r"\$\{[A-Za-z_]", "description": "${VAR} or ${VAR:-default}"},
    "Duration": {
        "type": ["number", "string"],
        "minimum": 0,
        "pattern": rf"^({_NUMBER} *([MSHDmshd][A-Za-z]*)? *)+$|\$\{{",
        "examples": ["500ms", "90s", "1h30m"],
    },
    "Share": {
        "type": ["number", "string"],
        "minimum": 0,
        "maximum": 1,
        "pattern": rf"^{_NUMBER} *%$|\$\{{",
        "examples": [0.3, "30%"],
    },
}


def profile_schema() -> Json:
    definitions = dict(_SCALARS)
    root = _object(PROFILE, definitions)
    root["properties"] = {
        "$schema": {"type": "string"},
        "extends": {"type": "string", "description": "A file or a bundled profile whose keys this one inherits."},
        **root["properties"],
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "loadchaos profile",
        **root,
        "$defs": dict(sorted(definitions.items())),
    }


def _object(shape: Shape, definitions: Json) -> Json:
    properties = {}
    for name, field in shape.fields.items():
        schema = _schema(field, definitions)
        if name == NOTES_LABEL:
            schema = _any_of(schema, {"type": "string"})
        if not field.required:
            schema = _any_of(schema, {"type": "null"})
        if description := describe(shape.cls, name):
            schema = {"description": description, **schema}
        if not field.required and field.kind != "struct" and field.default not in (None, "", [], {}, ()):
            default = write_duration(field.default) if field.kind == "duration" else field.default
            schema = {**schema, "default": list(default) if field.kind == "span" else to_builtins(default)}
        properties[name] = schema
    required = [name for name, field in shape.fields.items() if field.required]
    return {
        "description": inspect.getdoc(shape.cls),
        "type": "object",
        "properties": properties,
        **({"required": required} if required else {}),
        "additionalProperties": False,
    }


def _schema(shape: Shape, definitions: Json) -> Json:
    match shape.kind:
        case "struct":
            definitions[shape.cls.__name__] = _object(shape, definitions)
            return _any_of(_reference(shape.cls.__name__), *([_reference("Duration")] if shape.cls is Cue else []))
        case "list" | "span":
            item = _schema(shape.item, definitions)
            length = {"minItems": 1, "maxItems": 2} if shape.kind == "span" else {}
            return _any_of({"type": "array", "items": item, **length}, item)
        case "map":
            mapping = {"type": "object", "additionalProperties": _schema(shape.item, definitions)}
            if not shape.choices:
                return mapping
            name = {"enum": list(shape.choices)}
            mapping["propertyNames"] = name
            return _any_of(mapping, {"type": "array", "items": _any_of(name, mapping)}, name)
        case "json":
            return {"type": "object"}
        case "choice":
            return _any_of({"enum": list(shape.choices)}, _VARIABLE)
        case "duration" | "share":
            return _any_of(_reference(shape.kind.title()), *([{"type": "boolean"}] if shape.switch else []))
        case "integer" | "number" | "boolean":
            bounds = {"minimum": shape.minimum, "exclusiveMinimum": shape.above, "maximum": shape.maximum}
            given = {name: bound for name, bound in bounds.items() if bound is not None}
            return _any_of({"type": shape.kind, **given}, _VARIABLE)
    return {"type": ["string", "number", "boolean"]}


def _reference(name: str) -> Json:
    return {"$ref": f"#/$defs/{name}"}


def _any_of(*schemas: Any) -> Json:
    flat = [member for schema in schemas for member in schema.get("anyOf", [schema])]
    return {"anyOf": flat} if len(flat) > 1 else dict(flat[0])
