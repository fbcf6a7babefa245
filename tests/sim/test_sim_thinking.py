"""How a model's reasoning is shown, counted and limited, and what hosted models refuse."""

import pytest

from loadchaos.sim.request import Refusal

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
STORY = "Tell me a long story about a river and a mill."


def ask(bench, *variants, prompt=STORY, **body):
    engine = bench(variants=variants)
    reply = engine.finish(engine.send(prompt, **{"seed": 1} | body))
    return reply["choices"][0] | reply["choices"][0]["message"] | reply["usage"]


def history(call_id, **fields):
    call = {"id": call_id, "function": {"name": "look", "arguments": "{}"}}
    return [
        {"role": "user", "content": "Look."},
        {"role": "assistant", "tool_calls": [call], **fields},
        {"role": "tool", "content": "Nothing."},
    ]


def test_a_stop_string_ends_the_reasoning_and_a_near_miss_stays_in_it(bench):
    whole = ask(bench, "reasoning")
    stopped = ask(bench, "reasoning", stop=".")
    assert (stopped["reasoning"], stopped["content"]) == (whole["reasoning"].partition(".")[0], None)
    assert ask(bench, "reasoning", stop=whole["reasoning"][-3:] + "§") == whole


def test_a_template_that_opens_the_reasoning_has_no_switch_and_forced_tokens_stay_inside(bench):
    assert "reasoning" not in ask(bench, "reasoning", reasoning_effort="none")
    assert ask(bench, "always-thinks", reasoning_effort="none")["reasoning"]
    forced = ask(bench, "always-thinks", logit_bias={"0": 100}, max_tokens=3)
    assert (forced["reasoning"], forced["content"]) == (" river" * 3, None)
    assert forced["completion_tokens_details"] == {"reasoning_tokens": 3}


def test_an_adaptive_model_answers_an_easy_question_at_once(bench):
    assert "reasoning" not in ask(bench, "adaptive-thinking", prompt="Please count from 1 to 10 for me, slowly.")
    assert ask(bench, "adaptive-thinking")["reasoning"]


@pytest.mark.parametrize(("variant", "opener"), [("think-in-content", "<think>"), ("no-reasoning-parser", "")])
def test_reasoning_that_stays_in_the_content(bench, variant, opener):
    json_mode = {"response_format": {"type": "json_object"}}
    parsed, raw = ask(bench, "reasoning", **json_mode), ask(bench, variant, **json_mode)
    assert raw["content"] == f"{opener}{parsed['reasoning']}</think>{parsed['content']}"
    assert "reasoning" not in raw


def test_only_a_header_that_the_limit_cuts_is_shown(bench):
    assert ask(bench, "channel-headers", max_tokens=2)["content"] == "<|channel|>analysis"
    assert "<|" not in ask(bench, "channel-headers")["content"]


def test_ways_to_count_the_reasoning(bench):
    json_mode = {"response_format": {"type": "json_object"}}
    usual = ask(bench, "always-thinks", **json_mode)
    thought = usual["completion_tokens_details"]["reasoning_tokens"]
    prompt, answer = usual["prompt_tokens"], usual["completion_tokens"] - thought
    expected = {
        "reasoning-counted-apart": (prompt, answer),
        "two-passes": (prompt + thought, answer),
        "unstated-reasoning": (prompt, answer + thought),
    }
    assert 100 <= thought <= 300
    for variant, counts in expected.items():
        reply = ask(bench, variant, **json_mode)
        assert (reply["prompt_tokens"], reply["completion_tokens"]) == counts
        assert reply["total_tokens"] == usual["total_tokens"]
        assert ("reasoning" in reply) == (variant != "unstated-reasoning")


def test_a_limit_on_the_answer_alone(bench):
    reply = ask(bench, "limit-on-answer", prompt="Count from 1 to 10", max_tokens=3)
    assert (reply["content"], reply["finish_reason"]) == ("1, 2", "length")
    assert reply["completion_tokens"] > 100


@pytest.mark.parametrize(
    ("variant", "refused", "served", "status"),
    [
        ("fixed-sampling", {"temperature": 0}, {"temperature": 1}, 400),
        ("least-limit", {"max_tokens": 15}, {"max_tokens": 16}, 400),
        ("no-logit-bias", {"logit_bias": {"1": 100}}, {"stop_token_ids": [1]}, 400),
        ("unparsable-forced-token", {"logit_bias": {"1": 100}}, {"logit_bias": {"1": -100}}, 500),
        ("needs-past-reasoning", {"messages": history("a")}, {"messages": history("a", reasoning_content="So.")}, 400),
    ],
)
def test_what_is_refused(bench, variant, refused, served, status):
    assert ask(bench, variant, **served)["finish_reason"]
    with pytest.raises(Refusal) as refusal:
        ask(bench, variant, **refused)
    assert refusal.value.status == status


def test_a_model_that_copies_call_ids_loses_its_call_after_a_foreign_one(bench):
    forced = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    (call,) = ask(bench, "copies-call-ids", messages=history("functions.look:0"), **forced)["tool_calls"]
    assert call["id"] == "functions.look:1"
    assert "tool_calls" not in ask(bench, "copies-call-ids", messages=history("call00001"), **forced)


def test_an_ignored_seed_gives_another_reply_each_time(bench):
    engine = bench(variants=("ignores-seed",))
    first, second = (engine.finish(engine.send(seed=1))["choices"] for _ in range(2))
    assert first != second
