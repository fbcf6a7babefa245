"""What the baseline learns of models that think, and of the histories that they want."""

import json

import pytest
from apis.replies import DONE, chunk, event
from baseline.test_learning import CALL, REQUIRED, generate, limit_of
from harness import errors

from loadchaos.traffic.known import KNOWN


def asked(request):
    return str(request.body["messages"][-1]["content"])


def respond(request, tokens, finish="stop", *, reasoning_tokens=None, prompt_tokens=5, **message):
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": tokens, "total_tokens": prompt_tokens + tokens}
    if reasoning_tokens is not None:
        usage["completion_tokens_details"] = {"reasoning_tokens": reasoning_tokens}
    if request.body.get("stream"):
        return request.reply(chunk(**message) + chunk(finish) + event({"usage": usage}) + DONE)
    return request.reply({"choices": [{"message": message, "finish_reason": finish}], "usage": usage})


def test_a_model_that_thinks_only_about_harder_tasks_gets_room(learn):
    _, learnt, _ = learn(lambda request: generate(request, thinks=0 if "Count" in asked(request) else 200))
    assert (learnt.enforces("reasoning"), learnt.reasoning_tokens) == (True, 512)


def test_the_room_is_for_the_longest_of_uneven_thoughts(learn):
    _, learnt, _ = learn(lambda request: generate(request, thinks=400 if "code" in asked(request) else 20))
    assert learnt.reasoning_tokens >= 1024


def test_a_closing_tag_with_no_opener_is_reasoning(learn):
    def answer(request):
        words = [*(f"w{number}" for number in range(150)), "</think>", "1,", "2,", "3"]
        kept = words[: limit_of(request.body)]
        return respond(request, len(kept), "stop" if kept == words else "length", content=" ".join(kept))

    _, learnt, _ = learn(answer)
    assert ("thinks-from-prompt" in learnt.habits, learnt.reasoning_tokens) == (True, 512)


def test_reasoning_that_only_usage_states_gets_room(learn):
    def answer(request):
        thought = min(limit_of(request.body) - 1, 3 if "Count" in asked(request) else 100)
        return respond(request, thought + 1, reasoning_tokens=thought, content="1")

    _, learnt, _ = learn(answer)
    assert "thinks-unseen" in learnt.habits and learnt.reasoning_tokens >= 256


@pytest.mark.parametrize(
    ("needed", "refused", "read", "field"),
    [
        ("reasoning_content", [], "", "reasoning_content"),
        ("", [], "reasoning", "reasoning"),
        ("", ["reasoning_content", "reasoning"], "", ""),
    ],
)
def test_past_reasoning_goes_where_the_server_takes_it(learn, needed, refused, read, field):
    def answer(request):
        past = [message for message in request.body["messages"] if message["role"] == "assistant"]
        if any((needed and needed not in message) or message.keys() & refused for message in past):
            return request.refuse(400, "No.")
        if "tools" not in request.body:
            return generate(request, thinks=10)
        name, prompt_tokens = request.body["tools"][0]["function"]["name"], 5 + sum(read in each for each in past)
        calls = [CALL | {"function": {"name": name, "arguments": "{}"}}]
        return respond(request, 4, "tool_calls", prompt_tokens=prompt_tokens, reasoning="mine", tool_calls=calls)

    summary, learnt, server = learn(answer, workloads=[REQUIRED[0] | {"second_turn": 1}])
    assert (learnt.enforces("tools"), summary.requests.failed) == (True, 0)
    last_turns = [each.body["messages"][-2] for each in server.loads if each.name == "b"]
    carried = [{key: turn[key] for key in turn if "reasoning" in key} for turn in last_turns]
    assert carried == [{field: "mine"} if field else {}] * 2


def test_made_up_calls_have_ids_in_the_form_of_the_servers_own(learn):
    def answer(request):
        ids = [call["id"] for message in request.body["messages"] for call in message.get("tool_calls", ())]
        if "tools" not in request.body or not all(each.startswith("functions.") for each in ids):
            return generate(request)
        return generate(request, call=CALL | {"id": f"functions.get_time:{len(ids)}"})

    _, learnt, _ = learn(answer, require=["tools"])
    assert learnt.enforces("tools")


def test_arguments_that_a_thinking_model_generated_and_lost_are_an_error(learn):
    def answer(request):
        if request.body.get("tool_choice") != "required":
            return generate(request, thinks=40)
        tool = request.body["tools"][0]["function"]
        tokens = 40 + 10 + (60 if request.is_load else 0)
        calls = [CALL | {"function": {"name": tool["name"], "arguments": "{}"}}]
        return respond(request, tokens, "tool_calls", reasoning_tokens=40, reasoning="hm " * 40, tool_calls=calls)

    summary, learnt, _ = learn(answer, workloads=[REQUIRED[0] | {"no_parameters": 0, "stream": 1}])
    assert learnt.call_tokens == 10
    assert [each.title for each in errors(summary)] == ["A call has empty arguments"]


@pytest.mark.parametrize("is_only_in_the_prompt", [True, False])
def test_a_schema_is_enforced_only_if_the_model_cannot_be_talked_out_of_it(learn, is_only_in_the_prompt):
    def answer(request):
        if "response_format" not in request.body:
            return generate(request)
        is_talked_out = is_only_in_the_prompt and "schema" in asked(request)
        return respond(request, 12, content=f"Not {KNOWN}." if is_talked_out else json.dumps({"code": KNOWN}))

    _, learnt, _ = learn(answer, require=["json_schema"])
    assert learnt.features["json_schema"].support == ("accepted" if is_only_in_the_prompt else "enforced")
