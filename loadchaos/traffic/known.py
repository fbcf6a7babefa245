"""Small requests whose right answer is known on any model."""

import colorsys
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
MORE_FORCED_TOKENS = (17320, 22360, 23025, 19129, 20794, 21972, 18171)
"""Tried once a token can be forced. They lie below the first, so a vocabulary that has that one has these too."""
FORCED_LENGTH = 8
_CELLS, _CELL_PIXELS = 4, 8
"""A picture is a square of this many cells a side, each this wide."""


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


def image_url(number: int) -> str:
    """A small PNG of two colours, as a data URL. Numbers that are close differ in both colours and in the pattern."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    # Steps of the golden ratio keep the hues of any few neighbours far apart.
    hue = number * (5**0.5 - 1) / 2 % 1
    bright, dark = (
        bytes(round(255 * share) for share in colorsys.hsv_to_rgb(*colour)) * _CELL_PIXELS
        for colour in ((hue, 1, 1), ((hue + 0.4) % 1, 1, 0.4))
    )
    pattern, rows = zlib.crc32(str(number).encode()), b""
    for row in range(_CELLS):
        cells = [bright if pattern >> (row * _CELLS + column) & 1 else dark for column in range(_CELLS)]
        rows += (b"\0" + b"".join(cells)) * _CELL_PIXELS
    side = _CELLS * _CELL_PIXELS
    header = struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    png = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return "data:image/png;base64," + b64encode(png).decode()
