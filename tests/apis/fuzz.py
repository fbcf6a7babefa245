"""What must hold of the Messages, Responses and embeddings decoders on any bytes.

test_fuzz.py checks it on seeded mutations. For a longer search, with `pip install atheris`:

    PYTHONPATH=tests python tests/apis/fuzz.py -max_total_time=600 -max_len=8192
"""

import json
import sys
from itertools import pairwise
from random import Random

import msgspec

if __name__ == "__main__":
    import atheris

    with atheris.instrument_imports(include=["loadchaos"]):
        import loadchaos.checks.reply.verdict  # noqa: F401

from apis import streams
from apis.replies import read

from loadchaos.checks.reply.verdict import judge
from loadchaos.data.baseline import Baseline
from loadchaos.data.exchange import Exchange

ODD = [None, True, -1, 0, 1, 2**70, 1e308, "", "x", "\ud800", [], {}, [{}], [None], {"type": "text"}, float("nan")]
KEYS = ["type", "index", "id", "item_id", "delta", "item", "response", "error", "usage", "content", "logprobs", "input"]


def check(api, data, rng):
    """No exception, a reply that can be stored and is no larger than its bytes explain, and one reply for any split."""
    op = streams.OPS[api]
    whole = read([data], op)
    edges = sorted({0, len(data), *(rng.randrange(len(data) + 1) for _ in range(rng.choice((1, 5, 60))))})
    for pieces in [data[a:b] for a, b in pairwise(edges)], [each + b"\n\n" for each in data.split(b"\n\n")]:
        pieces = pieces if b"".join(pieces) == data else [*pieces[:-1], pieces[-1][:-2]]
        split = read(pieces, op)
        assert "flood" in (whole.ending, split.ending) or (split.reply, split.row) == (whole.reply, whole.row)
    stored = msgspec.json.encode(whole)
    assert judge(msgspec.json.decode(stored, type=Exchange), Baseline()) == judge(whole, Baseline())
    assert len(msgspec.json.encode(whole.reply)) < 30_000 + 30 * len(data)


def _mutate(value, rng):
    if isinstance(value, dict) and value and rng.random() < 0.9:
        key = rng.choice([*value, *value, rng.choice(KEYS)])
        rest = {name: item for name, item in value.items() if name != key}
        return rest if rng.random() < 0.15 else rest | {key: _mutate(value.get(key), rng)}
    if isinstance(value, list) and value and rng.random() < 0.8:
        at = rng.randrange(len(value))
        return [*value[:at], *[_mutate(value[at], rng)] * rng.choice((0, 1, 1, 2)), *value[at + 1 :]]
    return rng.choice(ODD)


def mutated(rng):
    """An API, and a reply of its own with events or bytes changed."""
    api = rng.choice(["messages", "responses"] * 2 + ["embeddings"])
    events = {"messages": streams.messages(), "responses": streams.numbered(streams.responses())}.get(api)
    if events is None or rng.random() < 0.2:
        blocks = [each["content_block"] for each in streams.messages() if "content_block" in each]
        message = {"id": "m1", "content": blocks, "stop_reason": "tool_use", "usage": {"input_tokens": 5}}
        document = {"messages": message, "responses": streams.responses()[-1]["response"]}.get(api, streams.VECTORS)
        for _ in range(rng.randrange(3)):
            document = _mutate(document, rng)
        data = json.dumps(document).encode()
    else:
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(events))
            moved = events.pop(at) if rng.random() < 0.3 else events[at]
            if rng.random() < 0.7:
                events[at : at + 1] = [_mutate(moved, rng)]
            else:
                events.insert(rng.randrange(len(events)), moved)
        end = rng.choice(("\n", "\n", "\r\n"))
        names = [each.get("type") if isinstance(each, dict) else "" for each in events]
        lines = (f"event: {name}{end}data: {json.dumps(e)}{end}{end}" for name, e in zip(names, events, strict=True))
        data = "".join(lines).encode(errors="replace")
    for _ in range(rng.choice((0, 0, 1, 3))):
        at = rng.randrange(len(data) + 1)
        data = data[:at] + rng.choice((b"", b"\n", b"\r", b"\xff", b'"', b"[" * 2000)) + data[at + rng.randrange(3) :]
    return api, data


def _one_input(given):
    """The first bytes seed a mutated reply, and the rest are spliced into it or stand alone."""
    rng, rest = Random(given[:4]), given[6:]
    api, data = mutated(rng)
    at = int.from_bytes(given[4:6]) % (len(data) + 1)
    check(api, data[:at] + rest + data[at:] if rng.random() < 0.9 else rest, rng)


if __name__ == "__main__":
    atheris.Setup(sys.argv, _one_input)
    atheris.Fuzz()
