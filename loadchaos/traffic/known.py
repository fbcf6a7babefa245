"""Small requests whose right answer is known on any model."""

import struct
import zlib
from base64 import b64encode

from msgspec.structs import replace

from loadchaos import apis
from loadchaos.apis.request import Request, user
from loadchaos.data.baseline import Baseline
from loadchaos.data.op import Api, Op
from loadchaos.data.units import Json
from loadchaos.traffic.marker import marker

COUNTING_TASK = "Count from 1 to 10, separated by commas."
COUNTED = "2, 3"
KNOWN = marker(0, 100)
"""A text that no model can guess, so a reply holds it only if the server applied the constraint."""
FORCING_BIAS = 100
FORCED_TOKENS = (24242, 27182, 16180, 31415, 14142)
"""Tried in turn, until one is a word. They are rare in any vocabulary, so no model loops on them unaided."""
FORCED_LENGTH = 8


def question(baseline: Baseline, prompt: str, tokens: int, *, streamed: bool = True) -> Request:
    """A greedy request with room for `tokens` of answer after the model's reasoning."""
    return Request(
        turns=[user(prompt)],
        max_tokens=max(1, tokens + baseline.reasoning_tokens),
        temperature=0,
        streamed=streamed,
        wants_usage=not baseline.refuses("usage"),
    )


def encoded(request: Request, api: Api = apis.DEFAULT, **changes: object) -> Op:
    return apis.encode(replace(request, **changes), api)


def adapted(op: Op, baseline: Baseline, users_fields: Json | None = None) -> Op:
    """The op as its model takes it: with no setting of ours that it refuses, and with the limit where it wants it.

    Every request that loadchaos writes passes through here, as the last change to its body. `users_fields` is what
    the user wrote of that body, which is sent whatever the server makes of it.
    """
    if has_plain_dialect(baseline):
        return op
    promises = apis.promises_of(op)
    baseline, users_fields = baseline.of(promises.model), users_fields or {}
    if promises.model in baseline.adapter_names and users_fields.get("model") != promises.model:
        op = apis.with_model(op, baseline.adapter_names[promises.model])
    dialect, spec = baseline.dialect_on(op.api), apis.APIS[op.api]
    if spec.generates and not op.expect.invalid:
        body = {field: value for field, value in op.body.items() if field not in dialect.fixed}
        op = replace(op, body=body | {field: users_fields[field] for field in dialect.fixed if field in users_fields})
    limit = promises.max_tokens
    is_ours = all(users_fields.get(field) != limit for field in spec.limit_fields)
    if spec.generates and limit and limit < dialect.least_limit and is_ours:
        op = apis.with_limit(op, dialect.least_limit)
    return apis.with_limit_field(op, baseline.limit_field)


def has_plain_dialect(baseline: Baseline) -> bool:
    """Whether requests go out as they are planned, which spares most servers' requests a second reading."""
    return not (baseline.limit_field or baseline.dialects or baseline.others or baseline.adapter_names)


def forcing(baseline: Baseline, token: int, *, as_stop: bool = False) -> Op:
    """A request whose every token is this one."""
    return encoded(
        question(baseline, "Say hello.", 0),
        max_tokens=FORCED_LENGTH,
        logit_bias={str(token): FORCING_BIAS},
        stop_token_ids=[token] if as_stop else None,
    )


def image_url(shade: int) -> str:
    """A 32 by 32 PNG of one colour, as a data URL."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    pixels = zlib.compress((b"\0" + bytes((shade, 90, 160)) * 32) * 32)
    header = struct.pack(">IIBBBBB", 32, 32, 8, 2, 0, 0, 0)
    png = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")
    return "data:image/png;base64," + b64encode(png).decode()
