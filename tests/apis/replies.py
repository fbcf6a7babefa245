"""Responses, made up or recorded, and a way to read them as a worker does."""

import gzip
import json
from functools import cache
from pathlib import Path

from loadchaos.apis import decoder_for, promises_of
from loadchaos.data.exchange import Exchange, Row
from loadchaos.data.op import Op

CAPTURES = Path(__file__).parent.parent / "checks/reply/captures"
STREAMED = Op({"messages": [], "stream": True, "max_tokens": 100})
WHOLE = Op({"messages": [], "max_tokens": 100})
DONE = b"data: [DONE]\n\n"


def event(document):
    return b"data: " + json.dumps(document, ensure_ascii=False).encode() + b"\n\n"


def chunk(finish=None, **delta):
    return event({"id": "c1", "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})


def read(pieces, op=STREAMED, status=200, ending="whole"):
    decoder = decoder_for(
        op.api,
        streamed=promises_of(op).streamed,
        token_limit=promises_of(op).choices * (promises_of(op).max_tokens or 2048),
        status=status or 200,
    )
    for piece in pieces:
        decoder.feed(piece)
        if decoder.flooded:
            ending = "flood"
            break
    row = Row("1.0.a", 1, "chat", 0, 0, status=status, chunks=decoder.chunks)
    return Exchange(op, row, decoder.finish(intact=ending == "whole"), ending, raw=decoder.raw)


@cache
def captures(server):
    lines = gzip.decompress((CAPTURES / f"{server}.jsonl.gz").read_bytes()).splitlines()
    return {capture["name"]: capture for capture in map(json.loads, lines)}


def captured_log(server):
    return gzip.decompress((CAPTURES / f"{server}.log.gz").read_bytes()).decode().splitlines()
