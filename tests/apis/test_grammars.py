"""The streams of Messages and Responses, as the judge and the standalone script read them."""

import gzip
import json

import pytest
from apis import streams
from apis.replies import CAPTURES, read

from loadchaos.apis.script_readers import FLAWS
from loadchaos.checks.reply.verdict import judge
from loadchaos.data.baseline import Baseline, Feature
from loadchaos.data.exchange import Call, Usage
from loadchaos.data.op import Op
from loadchaos.shrink import standalone


def without(*places):
    return lambda events: [each for at, each in enumerate(events) if at not in places]


def inserted(at, *more):
    return lambda events: [*events[:at], *more, *events[at:]]


def ordered(*places):
    return lambda events: [events[at] for at in places]


def changed(at, path, value):
    def change(events):
        *steps, last = [int(step) if step.isdigit() else step for step in path.split(".")]
        inner = events[at]
        for step in steps:
            inner = inner[step]
        inner[last] = value
        return events

    return change


def pieces_of(api, edit):
    events = edit(getattr(streams, api)())
    return streams.wire(streams.numbered(events) if api == "responses" else events)


def symptoms(exchange, baseline=None):
    return [f"{s.code} {s.cause} {s.confidence}" for s in judge(exchange, baseline or Baseline()).symptoms]


def script_reads(api, pieces):
    reply = standalone.Reply()
    for piece in pieces:
        name, data = piece.decode().split("\n")[:2]
        standalone.read_document(data.removeprefix("data: ").encode(), reply, api, name.removeprefix("event: "))
    return reply


@pytest.mark.parametrize("api", ["messages", "responses"])
def test_a_sound_stream_gives_the_neutral_reply(api):
    exchange = read(pieces := pieces_of(api, list), streams.OPS[api])
    choice, usage = exchange.reply.first, exchange.reply.usage
    assert (choice.content, choice.finish) == ("Grüß dich.", "tool_calls")
    assert choice.calls == [Call("c1", "look", streams.ARGUMENTS)]
    assert usage == Usage(25, 30, usage.total_tokens, None, 20)
    assert symptoms(exchange) == []
    theirs = script_reads(api, pieces)
    assert (theirs.flaws, theirs.usage[:2], theirs.choices[0]["content"]) == (set(), [25, 30], choice.content)
    assert list(theirs.choices[0]["calls"].values()) == [{"name": "look", "arguments": streams.ARGUMENTS}]


STOP_REASON = {"type": "message_delta", "delta": {}, "usage": {"output_tokens": 1}}
CASES = [
    ("messages", inserted(5, {"type": "ping"}, {"type": "news", "delta": 7}), ""),
    ("messages", ordered(0, 1, 2, 4, 5, 6, 8, 9, 10, 3, 7, 11, 12, 13), ""),
    ("messages", without(0), "protocol order certain"),
    ("messages", without(7), "protocol order certain"),
    ("messages", ordered(0, 1, 2, 3, 4, 5, 7, 6, *range(8, 14)), "protocol order certain"),
    ("messages", changed(4, "index", 0), "protocol block-index certain"),
    ("messages", changed(1, "content_block.type", "text"), "protocol delta-type hint"),
    ("messages", without(13), "protocol no-terminal certain"),
    ("messages", without(12), "stream-cut cut certain"),
    ("messages", ordered(*range(14), 13), "protocol after-terminal certain"),
    ("messages", inserted(13, STOP_REASON), "protocol usage-fell certain"),
    ("messages", changed(12, "delta.stop_reason", "tool_calls"), "protocol finish certain"),
    ("messages", changed(5, "delta.text", 7), "protocol wrong-type certain"),
    ("messages", inserted(6, {"type": "error", "error": {"message": "Oops"}}), "server-error Oops certain"),
    ("responses", inserted(3, {"type": "response.news", "delta": {}}), ""),
    ("responses", without(10), ""),
    ("responses", without(9, 10), ""),
    ("responses", without(12), "stream-cut cut certain"),
    ("responses", without(2), "protocol order certain"),
    ("responses", without(11), "protocol order certain"),
    ("responses", ordered(0, 1, 2, 3, 4, 5, 6, 7, 4, *range(8, 13)), "protocol order certain"),
    ("responses", without(0), "protocol first-event hint"),
    ("responses", without(4), "protocol sum hint"),
    ("responses", changed(4, "sequence_number", 9), "protocol sequence hint"),
    ("responses", changed(4, "sequence_number", None), "protocol unnumbered certain"),
    ("responses", changed(4, "content_index", 1), "protocol list-index hint"),
    ("responses", changed(9, "output_index", 0), "protocol list-index hint"),
    ("responses", changed(12, "response.output.0.id", "m2"), "protocol item-id hint"),
    ("responses", changed(12, "response.id", "r2"), "protocol response-id hint"),
    ("responses", changed(12, "response.output.1.call_id", "c2"), "protocol call-id certain"),
    ("responses", changed(12, "response.output.1.arguments", "{}"), "protocol item-changed certain"),
    ("responses", changed(12, "response.output.1.arguments", '{"city":"K\\u00f6ln"}'), "same"),
    ("responses", changed(11, "item.status", "incomplete"), "protocol cut-item certain"),
    ("responses", changed(12, "response.error", {"message": "Oops"}), "server-error Oops certain"),
]


@pytest.mark.parametrize(("api", "edit", "wanted"), CASES)
def test_each_breach_of_the_grammar_is_one_symptom(api, edit, wanted):
    pieces = pieces_of(api, edit)
    found = symptoms(read(pieces, streams.OPS[api]))
    assert [each for each in found if "early-length" not in each] == ([wanted] if " " in wanted else [])
    if not wanted:
        assert script_reads(api, pieces).flaws == set()
    elif " " in wanted and (cause := wanted.split()[1]) in FLAWS:
        assert cause in script_reads(api, pieces).flaws


def test_an_events_name_must_be_its_type():
    pieces = [piece.partition(b"\n")[2] for piece in pieces_of("messages", list)]
    assert symptoms(read(pieces, streams.OPS["messages"])) == ["protocol event-name certain"]


def test_a_client_that_leaves_is_owed_no_ending():
    for api in ("messages", "responses"):
        pieces = pieces_of(api, list)
        assert not any(symptoms(read(pieces[:at], streams.OPS[api], ending="left")) for at in range(len(pieces)))


def real_symptoms(server, cuts):
    """For each captured reply that has any, on a server that was seen to mark its cuts or not."""
    found, features = {}, {"cuts on responses": Feature(cuts)}
    for capture in map(json.loads, gzip.decompress((CAPTURES / f"{server}.apis.jsonl.gz").read_bytes()).splitlines()):
        exchange = read([capture["reply"].encode()], Op(capture["body"], api=capture["api"]), capture["status"])
        exchange.row.tokens = exchange.reply.usage.completion_tokens if exchange.reply.usage else 0
        name = f"{capture['api']} {capture['name']}" + ".stream" * capture["body"]["stream"]
        found |= {name: each} if (each := symptoms(exchange, Baseline(features=features))) else {}
    return found


def test_llama_cpp_hides_the_cut_of_a_response():
    cut = ["stream-cut hidden-cut certain"]
    found = real_symptoms("llama.cpp-9222", "absent")
    assert found["responses cut"] == found["responses cut.stream"] == cut
    assert all(name.startswith("responses") and each == cut for name, each in found.items())
    assert real_symptoms("llama.cpp-9222", "enforced") == {}


def test_vllm_ends_a_cut_response_with_the_wrong_event():
    status, ids = "protocol terminal-status hint", "protocol item-id hint"
    assert real_symptoms("vllm-0.28.0", "enforced") == {
        "messages cut-call.stream": ["bad-tool-call cut certain"],
        "responses text.stream": [ids],
        "responses cut.stream": [status, ids],
        "responses call.stream": ["protocol call-id certain"],
        "responses cut-call.stream": [status, "protocol sum hint"],
    }
