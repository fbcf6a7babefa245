"""The vendors' own constraint fields: regex, choice and grammar."""

import json
import re
from typing import Any, cast

from loadchaos.apis.promises import Constraint
from loadchaos.data.units import Json

KINDS = ("regex", "choice", "grammar")
STYLES = ("structured_outputs", "guided", "top-level", "ebnf")
"""vLLM; Dynamo and old vLLM; llama.cpp and SGLang's regex; SGLang's grammar."""

_ALTERNATIVES = re.compile(r'root ::= ("[^"\\]*"(?: \| "[^"\\]*")*)')


def constrain(kind: str, style: str, answers: list[str]) -> Json:
    """The fields that allow only these answers, which must hold no regex syntax."""
    value: object = answers
    if kind == "regex":
        value = "(" + "|".join(answers) + ")"
    elif kind == "grammar":
        value = "root ::= " + " | ".join(json.dumps(answer, ensure_ascii=False) for answer in answers)
    if style == "structured_outputs":
        return {style: {kind: value}}
    if style == "guided":
        return {f"guided_{kind}": value}
    return {"ebnf" if style == "ebnf" and kind == "grammar" else kind: value}


_FIELDS = frozenset(field for kind in KINDS for style in STYLES for field in constrain(kind, style, []))


def constraint_in_style(body: Json, style: str) -> tuple[str, str] | None:
    """The kind of a body's constraint in this style and a regex of what it allows, where one can be given."""
    for kind in KINDS:
        ((field, sample),) = constrain(kind, style, [""]).items()
        value = body.get(field)
        if isinstance(sample, dict):
            value = value.get(kind) if isinstance(value, dict) else None
        if kind == "regex" and isinstance(value, str):
            return kind, value
        if kind == "choice" and isinstance(value, list):
            return kind, "|".join(re.escape(str(answer)) for answer in value)
        if kind == "grammar" and isinstance(value, str) and (found := _ALTERNATIVES.fullmatch(value)):
            return kind, "|".join(map(re.escape, re.findall('"([^"]*)"', found[1])))
    return None


def constraint_in(body: Json) -> Constraint | None:
    if _FIELDS.isdisjoint(body):
        return None
    for style in STYLES:
        if found := constraint_in_style(body, style):
            return Constraint(cast(Any, found[0]), style, found[1])
    return None
