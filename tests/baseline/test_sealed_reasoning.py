"""Reasoning that a server signs or encrypts goes back to it unchanged."""

import json

import pytest
from apis.replies import event
from harness import errors

from loadchaos import apis
from loadchaos.data.op import Op

THOUGHT = {"type": "thinking", "thinking": "Because.", "signature": "signed"}
REDACTED = {"type": "redacted_thinking", "data": "hidden"}
ITEM = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "hidden"}


def sealed_in(api, *events):
    decoder = apis.decoder_for(api, streamed=True, token_limit=100)
    decoder.feed(b"".join(map(event, events)))
    return decoder.finish().first.sealed


def test_a_streamed_block_is_kept_with_its_signature():
    def delta(**fields):
        return {"type": "content_block_delta", "index": 0, "delta": fields}

    events = [
        {"type": "message_start", "message": {}},
        {"type": "content_block_start", "index": 0, "content_block": THOUGHT | {"thinking": "", "signature": ""}},
        delta(type="thinking_delta", thinking="Because."),
        delta(type="signature_delta", signature="signed"),
        {"type": "content_block_start", "index": 1, "content_block": REDACTED},
    ]
    assert sealed_in("messages", *events) == [THOUGHT, REDACTED]
    assert sealed_in("messages", *events[:3]) == []


def test_a_streamed_item_is_kept_as_it_was_done():
    added = {"type": "response.output_item.added", "item": ITEM | {"encrypted_content": "hid"}}
    assert sealed_in("responses", added, {"type": "response.output_item.done", "item": ITEM}) == [ITEM]


def test_a_shared_script_holds_no_sealed_reasoning():
    past = {"messages": [{"role": "assistant", "content": [THOUGHT, REDACTED]}]}
    for op in Op(past, api="messages"), Op({"input": [ITEM]}, api="responses"):
        shared = str(apis.anonymized(op, lambda text: "river", "").body)
        assert "signed" not in shared and "hidden" not in shared


@pytest.mark.parametrize("insists", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_server_that_checks_signatures_gets_its_own_blocks_back(learn, insists):
    def answer(request):
        body = request.body
        past = [turn["content"] for turn in body["messages"] if isinstance(turn["content"], list)]
        is_forged = any(block != THOUGHT for blocks in past for block in blocks if block["type"] == "thinking")
        is_bare = any(blocks[-1]["type"] == "tool_use" and blocks[0] != THOUGHT for blocks in past)
        if is_forged or (insists and is_bare):
            return request.refuse(400, "No.")
        said, reason = {"type": "text", "text": "Hello."}, "end_turn"
        if "tools" in body:
            said, reason = {"type": "tool_use", "id": "t", "name": body["tools"][0]["name"], "input": {}}, "tool_use"
        usage = {"input_tokens": len(json.dumps(body["messages"])) // 4, "output_tokens": min(4, body["max_tokens"])}
        return request.reply({"content": [THOUGHT, said], "stop_reason": reason, "usage": usage})

    tools = {"kind": "tools", "tool_choice": ["auto"], "no_parameters": 1, "second_turn": 1}
    summary, learnt, server = learn(answer, workloads=[tools | {"api": "messages", "stream": 0}], load={"requests": 12})
    assert (learnt.enforces("tools"), summary.requests.failed) == (True, 0)
    assert not [finding for finding in errors(summary) if finding.code == "server-error"]
    last_turns = [request.body["messages"][-2] for request in server.loads if request.name == "b"]
    assert last_turns and all(turn["content"][0] == THOUGHT for turn in last_turns)
