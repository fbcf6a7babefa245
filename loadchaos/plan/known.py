"""Small requests whose right answer is known on any model."""

import struct
import zlib
from base64 import b64encode

from msgspec.structs import replace

from loadchaos import apis
from loadchaos.apis.request import Request, user
from loadchaos.data.baseline import Baseline
from loadchaos.data.op import Api, Op
from loadchaos.plan.marker import marker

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


def adapted(op: Op, baseline: Baseline) -> Op:
    """The op in the fields that the server takes for its model. It must be the last change to the body."""
    if not (baseline.limit_field or baseline.others):
        return op
    return apis.with_limit_field(op, baseline.of(apis.promises_of(op).model).limit_field)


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
