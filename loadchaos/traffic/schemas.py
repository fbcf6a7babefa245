"""JSON schemas and tools, in the subset that every grammar engine takes."""

from random import Random

from loadchaos.apis.promises import Tool
from loadchaos.data.units import Json

_FIELDS = ("city", "colour", "size", "owner", "status", "route", "cargo", "season")
_CHOICES = (["north", "south", "east"], ["low", "high"], ["red", "green", "blue"], ["open", "closed"])
TOOL_NAMES = ("get_weather", "get_time", "book_room", "send-note", "find_route", "save_file")


def record(properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def constant(text: str) -> Json:
    return {"type": "string", "const": text}


def random_schema(rng: Random, depth: int, known: str) -> Json:
    """An object whose first field can only be `known`, so that the right answer is the same on any model."""
    return record({"code": constant(known), **_fields(rng, depth)})


def _fields(rng: Random, depth: int) -> Json:
    names = rng.sample(_FIELDS, 2)
    fields = {names[0]: _leaf(rng)}
    if depth > 1:
        inner = record(_fields(rng, depth - 1))
        fields[names[1]] = {"type": "array", "items": inner} if rng.random() < 0.4 else inner
    return fields


def _leaf(rng: Random) -> Json:
    # Mostly closed sets: a small model rambles on in a free string until the limit, and cannot be judged.
    draw = rng.random()
    if draw < 0.2:
        return {"type": "string"}
    if draw < 0.4:
        return {"type": "boolean"}
    if draw < 0.5:
        return {"type": "integer", "enum": [1, 2, 3]}
    return {"type": "string", "enum": rng.choice(_CHOICES)}


def example(schema: Json) -> object:
    """A value that fits a schema made here."""
    if "const" in schema:
        return schema["const"]
    if "enum" in schema:
        return schema["enum"][0]
    if schema["type"] == "object":
        return {name: example(field) for name, field in schema["properties"].items()}
    if schema["type"] == "array":
        return [example(schema["items"])]
    return True if schema["type"] == "boolean" else "Lisbon"


def offer(name: str, parameters: Json, *, strict: bool) -> Tool:
    return Tool(name, parameters, name.replace("_", " ").capitalize(), strict)
