"""Reading and changing literal bodies, and the parts of a reply beside its text."""

import json

import pytest
from apis.replies import WHOLE, event, read

from loadchaos import apis
from loadchaos.apis import messages_reply, script_readers
from loadchaos.apis.logprobs import MAX_LOGPROBS
from loadchaos.apis.request import Part, Request, user
from loadchaos.apis.sse import Framer
from loadchaos.data.baseline import Baseline
from loadchaos.data.exchange import Choice, Logprob
from loadchaos.data.op import Op
from loadchaos.traffic.past_turns import next_turn

ODD_MESSAGES = [7, {"role": "user", "content": [{"type": "text", "text": "a"}]}, {"content": "b", "name": "c"}]


@pytest.mark.parametrize(
    "body", [{"messages": ODD_MESSAGES}, {"messages": "x"}, {"prompt": "a", "logprobs": True}, {"prompt": [1, 2]}]
)
def test_a_body_whose_texts_are_unchanged_is_unchanged(body):
    op = Op(body, api=apis.api_of(body))
    assert apis.map_texts(op, str) == op


@pytest.mark.parametrize("api", ["chat", "completions"])
def test_a_body_promises_what_was_encoded_and_then_changed(api):
    op = apis.encode(Request(turns=[user("Hi")], model="a", max_tokens=5, streamed=True, stops=["x"], choices=2), api)
    found = apis.promises_of(op)
    assert (apis.api_of(op.body), found.model, found.max_tokens, found.streamed) == (api, "a", 5, True)
    found = apis.promises_of(apis.with_streaming(apis.with_limit(apis.with_model(op, "b"), None), False))
    assert (found.model, found.max_tokens, found.streamed, found.stops, found.choices) == ("b", None, False, ("x",), 2)


def test_a_completions_next_turn_lengthens_its_prompt():
    op = next_turn(Op({"prompt": "Once"}, api="completions"), Choice("upon"), Baseline())
    assert op.body == {"prompt": "Once\nupon\nGo on.\n"}


def test_events_keep_their_names():
    assert Framer().feed(b"event: ping\ndata: 1\n\ndata: 2\n\n") == [("ping", b"1"), ("message", b"2")]


@pytest.mark.parametrize(
    ("extra", "counts"),
    [
        ({"completion_tokens_details": {"reasoning_tokens": 3}, "prompt_tokens_details": {"cached_tokens": 2}}, (3, 2)),
        ({"reasoning_tokens": 3, "prompt_tokens_details": None}, (3, None)),
        ({"completion_tokens_details": "odd"}, (None, None)),
    ],
)
def test_reasoning_and_cached_tokens(extra, counts):
    reply = read([event({"choices": [], "usage": {"completion_tokens": 5, **extra}})]).reply
    assert ((reply.usage.reasoning_tokens, reply.usage.cached_tokens), reply.flaws) == (counts, [])


@pytest.mark.parametrize(
    "logprobs",
    [
        {"content": [{"token": "a", "logprob": -1, "top_logprobs": [{"token": "\ud83d", "logprob": -1e999}]}] * 200},
        {"tokens": ["a"] * 200, "token_logprobs": [-1] * 200, "top_logprobs": [{"\ud83d": None}] * 200},
    ],
)
def test_logprobs_are_bounded_and_storable(logprobs):
    reply = read([json.dumps({"choices": [{"text": "a", "logprobs": logprobs}]}).encode()], WHOLE).reply
    assert reply.first.logprobs == [Logprob("a", -1, (Logprob("?", None),))] * MAX_LOGPROBS


def test_an_image_at_a_url_stays_one_on_messages():
    op = apis.encode(Request(turns=[user("What is it?", Part("image", "https://example.com/a.png"))]), "messages")
    assert {"type": "url", "url": "https://example.com/a.png"} in [
        each.get("source") for each in op.body["messages"][0]["content"]
    ]


def test_a_null_limit_does_not_hide_the_other():
    assert apis.promises_of(Op({"messages": [], "max_tokens": None, "max_completion_tokens": 9})).max_tokens == 9


def test_the_script_reads_each_ending_of_messages_as_the_tester_does():
    assert script_readers.FINISHES.items() >= messages_reply._FINISHES.items()
