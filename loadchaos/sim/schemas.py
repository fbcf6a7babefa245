"""Short values that fit a JSON Schema."""

import math
from random import Random
from typing import Any

from loadchaos.sim import words
from loadchaos.sim.patterns import GrammarError, from_regex

_TYPES = ("object", "array", "string", "integer", "number", "boolean", "null")
_FORMATS = {
    "date": "2024-05-17",
    "time": "09:30:00Z",
    "date-time": "2024-05-17T09:30:00Z",
    "email": "ada@example.com",
    "uri": "https://example.com/a",
    "ipv4": "192.0.2.1",
    "uuid": "3f2b8c1e-7a4d-4e9b-8c55-0d6f1a2b3c4d",
}
_FULL_DEPTH = 6  # Below this depth the smallest value is taken, so that recursive schemas end.
_MAX_SIZE = 20_000


class Sampler:
    def __init__(self, root: Any, rng: Random, multibyte: bool = False) -> None:
        self._root, self._rng, self._wide = root, rng, multibyte
        self._size = 0
        self.free: list[str] = []  # These are the sampled strings that the schema did not constrain, in order.

    def sample(self) -> Any:
        try:
            self._check(self._root)
            return self._value(self._root, 0)
        except GrammarError:
            raise
        except (TypeError, ValueError, AttributeError, LookupError, ArithmeticError, RecursionError) as error:
            raise GrammarError(f"invalid schema: {error}") from None

    def _check(self, schema: Any) -> None:
        """Refuse a broken schema even where sampling would not reach the broken part."""
        if isinstance(schema, bool):
            return
        if not isinstance(schema, dict):
            raise GrammarError(f"a schema must be an object, not {schema!r}")
        kinds = schema.get("type", [])
        for kind in kinds if isinstance(kinds, list) else [kinds]:
            if kind not in _TYPES:
                raise GrammarError(f"Invalid type: {kind}")
        for key in ("required", "enum", "anyOf", "oneOf", "allOf", "prefixItems"):
            if not isinstance(schema.get(key, []), list):
                raise GrammarError(f"{key} must be an array")
        if "$ref" in schema:
            self._resolve(schema["$ref"])
        named = [child for key in ("properties", "$defs", "definitions") for child in schema.get(key, {}).values()]
        listed = [child for key in ("anyOf", "oneOf", "allOf", "prefixItems") for child in schema.get(key, [])]
        for child in (*named, *listed, schema.get("items", True)):
            self._check(child)

    def _resolve(self, reference: str) -> Any:
        if not reference.startswith("#"):
            raise GrammarError(f"only local references are supported, not {reference}")
        node = self._root
        for part in reference.split("/")[1:]:
            node = node[int(part) if isinstance(node, list) else part.replace("~1", "/").replace("~0", "~")]
        return node

    def _grow(self, size: int) -> None:
        self._size += size
        if self._size > _MAX_SIZE:
            raise GrammarError("the schema demands too large a value")

    def _value(self, schema: Any, depth: int) -> Any:
        self._grow(1)
        schema = {} if schema is True else schema
        if "$ref" in schema:
            return self._value(_merge(schema, "$ref", [self._resolve(schema["$ref"])]), depth + 1)
        if "allOf" in schema:
            parts = [self._resolve(part["$ref"]) if "$ref" in part else part for part in schema["allOf"]]
            return self._value(_merge(schema, "allOf", parts), depth)
        if "const" in schema:
            return schema["const"]
        if "enum" in schema:
            return self._rng.choice(schema["enum"])
        for key in ("anyOf", "oneOf"):
            if key in schema:
                options = schema[key]
                option = self._rng.choice(options) if depth < _FULL_DEPTH else min(options, key=_weight)
                return self._value(_merge(schema, key, [option]), depth)
        kind = schema.get("type") or ("object" if "properties" in schema else "array" if "items" in schema else None)
        if isinstance(kind, list):
            kind = "null" if depth >= _FULL_DEPTH and "null" in kind else self._rng.choice(kind)
        match kind:
            case "object":
                return self._object(schema, depth)
            case "array":
                return self._array(schema, depth)
            case "integer" | "number":
                return self._number(schema, kind == "integer")
            case "boolean":
                return self._rng.random() < 0.5
            case "null":
                return None
        return self._string(schema)

    def _object(self, schema: dict[str, Any], depth: int) -> dict[str, Any]:
        properties, required = schema.get("properties", {}), schema.get("required", [])
        wanted = [name for name in properties if name in required or (depth < 3 and properties[name] is not False)]
        wanted += [name for name in required if name not in properties]
        other = schema.get("additionalProperties") or True
        return {name: self._value(properties.get(name, other), depth + 1) for name in wanted}

    def _array(self, schema: dict[str, Any], depth: int) -> list[Any]:
        values = [self._value(item, depth + 1) for item in schema.get("prefixItems", [])]
        low = schema.get("minItems", 0)
        length = low if depth >= _FULL_DEPTH or values else max(low, self._rng.randint(1, 3))
        if low > schema.get("maxItems", low):
            raise GrammarError("minItems exceeds maxItems")
        repeats = 0
        while len(values) < min(length, schema.get("maxItems", length)):
            value = self._value(schema.get("items", True), depth + 1)
            if not (schema.get("uniqueItems") and value in values):
                values.append(value)
            elif (repeats := repeats + 1) > 20 and len(values) >= low:
                break
        return values

    def _number(self, schema: dict[str, Any], whole: bool) -> float:
        lows = [schema[key] for key in ("minimum", "exclusiveMinimum") if key in schema]
        highs = [schema[key] for key in ("maximum", "exclusiveMaximum") if key in schema]
        low = max(lows) if lows else min([1, *(high - 99 for high in highs)])
        high = min([*highs, low + 999])
        step = schema.get("multipleOf", 1 if whole else 0.25)
        first, last = math.ceil(low / step), math.floor(high / step)
        first += first * step == schema.get("exclusiveMinimum")
        last -= last * step == schema.get("exclusiveMaximum")
        if first <= last:
            value: float = self._rng.randint(first, last) * step
            return value
        if whole or low > high or "multipleOf" in schema:
            raise GrammarError("no number fits the bounds")
        return float(low + high) / 2

    def _string(self, schema: dict[str, Any]) -> str:
        if "pattern" in schema:
            return from_regex(schema["pattern"], self._rng)
        if schema.get("format") in _FORMATS:
            return _FORMATS[schema["format"]]
        low = schema.get("minLength", 0)
        if low > schema.get("maxLength", low):
            raise GrammarError("minLength exceeds maxLength")
        self._grow(low)
        text = words.phrase(self._rng, self._wide)
        while len(text) < low:
            text += " " + words.phrase(self._rng, False)
        self.free.append(text[: schema.get("maxLength")])
        return self.free[-1]


def _merge(schema: dict[str, Any], without: str, parts: list[Any]) -> dict[str, Any]:
    merged = {key: value for key, value in schema.items() if key != without}
    for part in parts:
        for key, value in ({} if part is True else part).items():
            if key == "properties":
                value = merged.get(key, {}) | value
            elif key == "required":
                value = merged.get(key, []) + value
            merged[key] = value
    return merged


def _weight(schema: Any) -> tuple[bool, int]:
    return "$ref" in repr(schema), len(repr(schema))
