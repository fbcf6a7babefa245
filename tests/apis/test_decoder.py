import itertools
import json
import sys
import tracemalloc

import msgspec
import pytest
from apis import bodies
from apis.replies import DONE, STREAMED, WHOLE, chunk, event, read
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from loadchaos.apis import promises_of
from loadchaos.apis.chat_reply import decode_frame
from loadchaos.apis.decoder import MAX_HELD_BYTES
from loadchaos.checks.reply.verdict import judge
from loadchaos.data.baseline import Baseline, Feature
from loadchaos.data.exchange import Call, Choice, Exchange, Refusal, Usage
from loadchaos.data.op import Op
from loadchaos.traffic import schemas

patient = settings(deadline=None, database=None, derandomize=True, suppress_health_check=list(HealthCheck))

BASELINE = Baseline(
    features={name: Feature("enforced") for name in ("json_schema", "tool_required", "strict", "stop", "n")}
)
SCHEMA = schemas.record({"code": schemas.constant("x")})
REQUESTS = [
    {"max_tokens": 100, "stop": ["e"]},
    {"response_format": bodies.schema_format(SCHEMA)},
    {"tools": [bodies.tool("f", SCHEMA, strict=True)], "tool_choice": "required", "n": 2},
]
OPS = [Op({"messages": [], "stream": stream, **fields}) for fields in REQUESTS for stream in (True, False)]


def split(data, cuts):
    edges = [0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]
    return [data[start:end] for start, end in itertools.pairwise(edges)]


def causes(exchange):
    return [(symptom.code, symptom.cause) for symptom in judge(exchange, BASELINE).symptoms]


def assert_survives(pieces, op, status=200, ending="whole"):
    """It is judged, and both it and the verdict can be sent to the supervisor."""
    exchange = read(pieces, op, status, ending)
    judgement = judge(exchange, BASELINE)
    assert judgement.outcome != "open"
    assert msgspec.json.decode(msgspec.json.encode(exchange), type=Exchange).reply == exchange.reply
    assert msgspec.json.encode(judgement)


@patient
@given(
    parts=st.lists(st.tuples(st.sampled_from(["content", "reasoning_content", "arguments"]), st.text(min_size=1))),
    noise=st.sampled_from([b"", b": keep-alive\n\n", b":\n", b"id: 1\nretry: 5\nevent: message\n", b"\n"]),
    newline=st.sampled_from([b"\n", b"\r\n", b"\r"]),
    cuts=st.lists(st.integers(0, 9999)),
)
@pytest.mark.slow
def test_any_split_with_any_line_ending_gives_the_same_reply(parts, noise, newline, cuts):
    events = [
        chunk(tool_calls=[{"index": 0, "function": {kind: text}}]) if kind == "arguments" else chunk(**{kind: text})
        for kind, text in parts
    ]
    events += [chunk("stop"), event({"choices": [], "usage": {"completion_tokens": 7}}), DONE]
    stream = b"".join(noise + each for each in events).replace(b"\n", newline)
    content, reasoning, arguments = (
        "".join(text for kind, text in parts if kind == wanted)
        for wanted in ("content", "reasoning_content", "arguments")
    )
    for pieces in (events, split(stream, cuts), [bytes([byte]) for byte in stream]):
        exchange = read(pieces)
        reply = exchange.reply
        assert reply.choices == {0: Choice(content, reasoning, [Call("", "", arguments)] if arguments else [], "stop")}
        assert (reply.usage, reply.flaws, reply.done) == (Usage(completion_tokens=7), [], True)
        assert exchange.row.chunks == len(parts)


SHAPES = [
    b'data: {"id":"a","choices":[{"index":0,"delta":{"content":"%s"}}]}\n\n',
    b'data: {"id":"a","choices":[{"index":1,"delta":{"content":"%s"}}]}\n\n',
    b'data: {"id":"b","choices":[{"index":0,"delta":{"content": "%s", "reasoning": "r"}}]}\n\n',
    b'data: {"id":"a","choices":[{"index":0,"delta":{"content":"%s"},"finish_reason":"stop"}]}\n\n',
    b'data: {"id":"a","choices":[{"index":0,"delta":{"content":"x"},"logprobs":{"content":"%s"}}]}\n\n',
    b'event: error\ndata: {"id":"a","choices":[{"index":0,"delta":{"content":"%s"}}]}\n\n',
    b"data: %s\n",
]
odd_texts = st.sampled_from([b"x", b" word", b"", b'"', b'a","role":"b', b"\\n", b"\\", b"\xff", b"\n\n", "é".encode()])


@patient
@given(st.lists(st.tuples(st.sampled_from(SHAPES), st.lists(odd_texts | st.just(b"x"), min_size=1))))
def test_events_that_differ_only_in_their_text_read_as_they_do_when_decoded(runs):
    events = [chunk(role="assistant"), *(shape % text for shape, texts in runs for text in texts)]
    one_by_one, together = read(events), read([b"".join(events)])
    assert (one_by_one.reply, one_by_one.row.chunks) == (together.reply, together.row.chunks)


def test_such_events_are_not_decoded(monkeypatch):
    decoded = []
    monkeypatch.setattr(
        "loadchaos.apis.chat_reply.decode_frame", lambda data: decoded.append(data) or decode_frame(data)
    )
    reply = read([SHAPES[0] % str(number).encode() for number in range(50)]).reply
    assert (reply.first.content, len(decoded)) == ("".join(map(str, range(50))), 2)


FRAGMENTS = [b"data: ", b"error:", b"event: error", b"\n", b"\n\n", b"\r", b"[DONE]", b"{", b"\xff", b'"\\ud800"']
soup = st.lists(st.binary(max_size=8) | st.sampled_from([*FRAGMENTS, chunk(content="é"), chunk("stop")])).map(b"".join)


@patient
@given(soup, st.lists(st.integers(0, 999)), st.sampled_from(OPS), st.sampled_from([200, 200, 302, 400, 503]))
def test_arbitrary_bytes_never_raise_however_they_are_split(data, cuts, op, status):
    for ending in ("whole", "cut", "left"):
        assert_survives(split(data, cuts), op, status, ending)
    assert read(split(data, cuts), op, status).reply == read([data], op, status).reply


numbers = st.integers(-2, 300) | st.sampled_from([2**64, 10**400, -(10**400)])
leaves = st.none() | st.booleans() | numbers | st.floats() | st.text(max_size=6) | st.just("\ud800")
anything = st.recursive(
    leaves,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["code", "message", "\udc00"]), inner),
    max_leaves=4,
)


def shaped(**fields):
    return st.fixed_dictionaries({}, optional=fields)


texts = st.text(max_size=9) | anything.map(json.dumps)
calls = shaped(index=numbers, id=texts, function=shaped(name=st.sampled_from("fg"), arguments=texts | anything))
deltas = shaped(content=texts, reasoning=texts, tool_calls=st.lists(calls, max_size=2))
finishes = st.sampled_from(["stop", "length", "tool_calls", "abort", "?", None])
choices = st.fixed_dictionaries({"finish_reason": finishes, "delta": deltas}, optional={"index": numbers})
usages = shaped(prompt_tokens=numbers, completion_tokens=numbers, total_tokens=numbers)
frames = st.fixed_dictionaries({"choices": st.lists(choices, min_size=1, max_size=2)}, optional={"usage": usages})
misshapen = shaped(id=anything, choices=anything, usage=anything, error=anything, message=anything)


@settings(patient, max_examples=200)
@given(st.lists(frames, min_size=1, max_size=2), st.lists(misshapen | anything, max_size=1))
@pytest.mark.slow
def test_json_of_any_shape_never_raises(plausible, odd):
    documents = [json.dumps(document).encode() for document in plausible + odd]
    for op in OPS:
        assert_survives(
            [b"data: %s\n\n" % each for each in documents] if promises_of(op).streamed else documents[-1:], op
        )
    assert_survives(documents[-1:], WHOLE, 500)


def test_a_count_too_large_for_a_float_is_a_finding():
    usage = event({"usage": {"completion_tokens": 10**400}})
    unlimited = Op({"messages": [], "stream": True})
    assert causes(read([chunk("stop", content="hi"), usage], unlimited)) == [("protocol", "wrong-type")]


def test_nesting_just_around_the_recursion_limit_never_raises():
    # What could be decoded a few frames up the stack may be too deep to encode or to validate.
    for depth in range(sys.getrecursionlimit() - 120, sys.getrecursionlimit()):
        nest = b'{"a":' * depth + b"1" + b"}" * depth
        call = (
            b'{"choices":[{"finish_reason":"stop","delta":{"tool_calls":[{"function":{"name":"f","arguments":%s}}]}}]}'
        )
        assert_survives([b"data: " + call % nest + b"\n\n"], OPS[4])
        assert_survives([b'data: {"error":%s}\n\n' % nest], STREAMED)
        assert_survives([chunk("stop", content=nest.decode())], OPS[2])


def forever(start, piece):
    return itertools.chain([start], itertools.repeat(piece, 100_000))


BLOCK = b"x" * 65536
HOSTILE = {
    "endless line": (lambda: forever(b"data: ", BLOCK), STREAMED, "oversize"),
    "endless event": (lambda: forever(b"", b"data: " + BLOCK + b"\n"), STREAMED, "oversize"),
    "endless comments": (lambda: forever(b"", b":" + BLOCK + b"\n\n"), STREAMED, "oversize"),
    "endless blanks": (lambda: forever(b"", b" " * 65536), STREAMED, "oversize"),
    "endless document": (lambda: forever(b'{"id":"', BLOCK), WHOLE, "oversize"),
    "endless words": (lambda: forever(b"", chunk(content="more ")), STREAMED, "endless"),
    "endless letters": (lambda: forever(b"", chunk(content="m")), STREAMED, "endless"),
    "endless choices": (lambda: (event({"choices": [{"index": n}]}) for n in range(9999)), STREAMED, "oversize"),
    "endless calls": (lambda: (chunk(tool_calls=[{"index": n}]) for n in range(9999)), STREAMED, "oversize"),
    "deep document": (lambda: [b'{"x":' + b"[" * 100_000 + b"]" * 100_000 + b"}"], WHOLE, "too-deep"),
    "deep event": (lambda: [b"data: " + b"[" * 100_000 + b"\n\n"], STREAMED, "too-deep"),
    "page for a stream": (lambda: [b"<html>\n<h1>Sign in</h1>\n</html>"], STREAMED, "not-json"),
    "page": (lambda: [b"<html>\n<h1>Sign in</h1>\n</html>"], WHOLE, "not-json"),
    "number for text": (lambda: [chunk(content=5), chunk("stop")], STREAMED, "wrong-type"),
    "list for a reply": (lambda: [b"[1]"], WHOLE, "wrong-type"),
    "no choices": (lambda: [b"{}"], WHOLE, "no-choices"),
    "broken UTF-8": (lambda: [chunk("stop", content="é").replace(b"\xa9", b"")], STREAMED, "encoding"),
    "half a pair": (lambda: [chunk("stop", content="@").replace(b"@", b"\\ud83d")], STREAMED, "encoding"),
    "stray line": (lambda: [b"Traceback\n", chunk("stop", content="hi")], STREAMED, "stray-line"),
    "late text": (lambda: [chunk("stop", content="a"), chunk(content="b")], STREAMED, "after-end"),
    "two finishes": (lambda: [chunk("stop", content="a"), chunk("length")], STREAMED, "two-finishes"),
    "new id": (lambda: [chunk(content="a"), chunk("stop").replace(b"c1", b"c2")], STREAMED, "id-changed"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_response_is_one_finding(name):
    pieces, op, cause = HOSTILE[name]
    assert [found for _, found in causes(read(pieces(), op))] == [cause]


@pytest.mark.parametrize(
    "pieces",
    [
        lambda: forever(b"data: ", BLOCK),
        lambda: forever(b"", chunk(content=BLOCK.decode())),
        lambda: (event({"choices": [{"index": n, "finish_reason": "x" * 300_000}]}) for n in range(300)),
    ],
    ids=["line", "text", "finish reasons"],
)
def test_memory_is_bounded_even_with_a_huge_token_limit(pieces):
    tracemalloc.start()
    try:
        assert read(pieces(), Op({"stream": True, "max_tokens": 10**6})).ending == "flood"
        assert tracemalloc.get_traced_memory()[1] < 3 * MAX_HELD_BYTES
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("size", [1, 100, 2999, 5000, 50_000])
def test_raw_is_a_true_start_and_a_true_end(size):
    body = " ".join(map(str, range(10_000))).encode()
    raw = read([body[at : at + size] for at in range(0, len(body), size)], status=500).raw
    head, tail = raw.split("…")[0], raw.split("…")[-1]
    assert head.startswith("0 1 2") and body.startswith(head.encode())
    assert tail.endswith("9999") and body.endswith(tail.encode())


def test_calls_merge_by_index_or_else_by_name():
    def opening(name, **index):
        return chunk(tool_calls=[{**index, "id": name, "function": {"name": name, "arguments": "{"}}])

    def closing(**index):
        return chunk(tool_calls=[{**index, "function": {"arguments": "}"}}])

    indexed = [opening("f", index=0), opening("g", index=1), closing(index=1), closing(index=0)]
    for pieces in (indexed, [opening("f"), closing(), opening("g"), closing()]):
        assert read(pieces).reply.first.calls == [Call("f", "f", "{}"), Call("g", "g", "{}")]


def test_a_torn_last_event_is_a_cut_and_no_more():
    assert causes(read([chunk(content="a"), chunk(content="b")[:30]], ending="cut")) == [("stream-cut", "cut")]


def test_the_last_event_needs_no_blank_line():
    assert causes(read([chunk("stop", content="hi").rstrip()])) == []


def test_nan_in_logprobs_is_let_pass():
    piece = event({"choices": [{"text": "hi", "logprobs": [float("nan"), float("-inf")], "finish_reason": "stop"}]})
    assert (read([piece]).reply.first.content, causes(read([piece]))) == ("hi", [])


FLAT = {"object": "error", "message": "no", "type": "BadRequestError", "param": None, "code": 400}


@pytest.mark.parametrize(
    "body",
    [
        pytest.param({"error": {"message": "no", "type": "BadRequestError", "param": None, "code": 400}}, id="vllm"),
        pytest.param(FLAT, id="sglang"),
        pytest.param({"message": "no", "type": "Bad Request", "code": 400}, id="dynamo"),
        pytest.param({"error": {"message": "no", "type": "api_error", "param": None, "code": None}}, id="ollama"),
        pytest.param({"error": {"message": "no", "code": "invalid_api_key"}}, id="openai"),
        pytest.param({"error": "no", "error_type": "validation"}, id="tgi"),
        pytest.param({"detail": "no"}, id="transformers"),
        pytest.param("no", id="string"),
    ],
)
def test_error_bodies(body):
    assert read([json.dumps(body).encode()], status=422).reply.error == Refusal("no", 422)


def test_an_error_page_is_one_line_of_bounded_length():
    message = read([b"<html>\r\n<h1>502 Bad Gateway</h1>\r\n" + BLOCK], status=502).reply.error.message
    assert message.startswith("<html> <h1>502 Bad Gateway</h1>") and len(message) <= 4001


@pytest.mark.parametrize(
    ("frame", "code"),
    [
        pytest.param(event({"error": {"message": "no", "code": 500}}) + DONE, 500, id="vllm"),
        pytest.param(event({"error": FLAT | {"code": 503}}) + DONE, 503, id="sglang"),
        pytest.param(event(FLAT), 400, id="old vllm"),
        pytest.param(event({"error": {"message": "no", "http_status_code": 422}}), 422, id="tgi"),
        pytest.param(b'error: {"code":500,"message":"no"}\n\n', 500, id="old llama.cpp"),
        pytest.param(b"event: error\ndata: no\n\n", 0, id="old dynamo"),
    ],
)
def test_errors_after_a_200(frame, code):
    reply = read([chunk(content="hi"), frame]).reply
    assert (reply.error, reply.first.content, reply.flaws) == (Refusal("no", code), "hi", [])
