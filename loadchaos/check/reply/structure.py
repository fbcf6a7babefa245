"""Structured output: JSON, schemas and the vendors' constraints."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, cast

import msgspec

from loadchaos.apis.constraints import constraint_in_style
from loadchaos.data.baseline import Baseline, FeatureName
from loadchaos.data.exchange import Choice, Exchange, clip
from loadchaos.data.finding import Confidence, Symptom
from loadchaos.data.op import Op
from loadchaos.data.units import Json

_CORE_KEYWORDS = {"type", "const", "enum", "required", "additionalProperties"}
"""Every grammar engine enforces these; the others, such as `pattern` or `minimum`, only some do."""
_TRAILING_BLANKS = 64
_DECODER = json.JSONDecoder(strict=False)


class Misfit(msgspec.Struct, frozen=True):
    message: str
    is_core: bool


def leading_value(text: str) -> tuple[Any, str] | None:
    """The JSON value that the text starts with and the text after it, if there is a whole one."""
    text = text.lstrip()
    try:
        value, end = _DECODER.raw_decode(text)
    except (ValueError, RecursionError):
        return None
    return value, text[end:]


def misfit(value: Any, schema: Json) -> Misfit | None:
    """The first way in which a value breaks a schema. A schema that cannot be used objects to nothing."""
    if (validator := _validator(msgspec.json.encode(schema))) is None:
        return None
    try:
        error = next(iter(validator.iter_errors(value)), None)
    except (ValueError, RecursionError):
        return Misfit("the value is too deep, or holds half a character", is_core=False)
    if error is None:
        return None
    path = "".join(f"/{step}" for step in error.instance_path) or "the top level"
    return Misfit(clip(f"{error.message} (at {path})", 300), bool(_CORE_KEYWORDS.intersection(error.schema_path[-1:])))


@lru_cache(maxsize=256)
def _validator(schema: bytes) -> Any:
    import jsonschema_rs

    def refuse(uri: str) -> Any:
        raise ValueError(f"references are not followed: {uri}")

    try:
        return jsonschema_rs.validator_for(msgspec.json.decode(schema), retriever=refuse)
    except (ValueError, jsonschema_rs.ReferencingError):
        return None


def json_format(body: Json) -> tuple[FeatureName, Json] | None:
    """The kind of JSON that a body asks for, and its schema."""
    wanted = body.get("response_format")
    if not isinstance(wanted, dict) or wanted.get("type") not in ("json_object", "json_schema"):
        return None
    holder = wanted.get("json_schema")
    schema = holder.get("schema") if isinstance(holder, dict) else None
    return wanted["type"], schema if isinstance(schema, dict) else {}


def is_constrained(body: Json, baseline: Baseline) -> bool:
    return (wanted := json_format(body)) is not None and baseline.enforces(wanted[0])


def was_cut(op: Op, choice: Choice) -> bool:
    """Whether the request itself may have ended the reply in the middle."""
    stopped = op.body.get("stop") or op.body.get("stop_token_ids")
    return choice.finish in ("length", "content_filter", "repetition") or bool(stopped)


def check(exchange: Exchange, choice: Choice, baseline: Baseline) -> Iterator[Symptom]:
    op, wanted = exchange.op, json_format(exchange.op.body)
    if wanted and baseline.enforces(wanted[0]) and not choice.calls:
        yield from _json(op, choice, wanted[1])
    elif baseline.constraint_style and (constraint := constraint_in_style(op.body, baseline.constraint_style)):
        kind, pattern = constraint
        judgeable = baseline.enforces(cast(FeatureName, kind)) and not was_cut(op, choice)
        # The validator's regex engine bounds its own backtracking, which Python's does not.
        if judgeable and misfit(choice.content.strip(), {"pattern": rf"^\s*(?:{pattern})\s*$"}):
            title, promise = f"A reply breaks its {kind} constraint", f"It matches {clip(pattern, 120)}"
            yield Symptom("bad-json", kind, title, promise, clip(choice.content, 200), where="content")


def _json(op: Op, choice: Choice, schema: Json) -> Iterator[Symptom]:
    text, cut = choice.content, was_cut(op, choice)
    promise = "The reply is one JSON value" + (" that fits the schema." if schema else ".")

    def symptom(cause: str, title: str, seen: str, confidence: Confidence = "certain", mark: str = "") -> Symptom:
        return Symptom("bad-json", cause, title, promise, seen, confidence, "content", mark)

    if (found := leading_value(text)) is None:
        if text.strip() and text.lstrip()[0] not in '{["-0123456789tfn':
            yield symptom("not-json", "Structured output is not JSON", clip(text, 200), mark=text[:80])
        elif not cut:
            # A model may end its turn while it still reasons, before the grammar applies.
            confidence: Confidence = "control" if choice.reasoning and not text.strip() else "certain"
            seen = f"finish_reason `{choice.finish}` after {'…' * (len(text) > 160) + text[-160:]!r}"
            yield symptom("not-json", "Structured output is not JSON", seen, confidence, text[-40:])
        return
    value, rest = found
    if not op.body.get("ignore_eos") and (
        rest.strip() or (len(rest) >= _TRAILING_BLANKS and choice.finish == "length")
    ):
        seen = f"after the value came {clip(rest, 120)!r}"
        title = "Generation went on after the JSON value was finished"
        yield Symptom("runaway", "json", title, promise, seen, where="content", mark=rest[:2000])
    elif schema and isinstance(value, dict | list if cut else object) and (wrong := misfit(value, schema)):
        if "\ufffd" in wrong.message + text and wrong.message.find("was expected") > 0:
            yield split_constant(text, "content")
        cause = "schema" if wrong.is_core else "keyword"
        yield symptom(
            cause, "Structured output breaks its schema", wrong.message, "certain" if wrong.is_core else "control"
        )


def split_constant(text: str, where: str) -> Symptom:
    title, promise = "A character of a known answer came as U+FFFD", "A character that spans tokens arrives whole."
    return Symptom("bad-encoding", "replaced", title, promise, clip(text, 200), where=where, mark="\ufffd")
