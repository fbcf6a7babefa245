"""Answers, variants and fault triggers, on an engine that is stepped by hand."""

import json
import re
from pathlib import Path
from random import Random

import jsonschema_rs
import pytest
from openai.types.chat import ChatCompletionChunk

from loadchaos.sim.catalog import DAMAGE, FAULTS, VARIANTS
from loadchaos.sim.faults import FAULT_HOOKS
from loadchaos.sim.patterns import from_regex, grammar_to_regex
from loadchaos.sim.replies import Reply
from loadchaos.sim.request import Refusal
from loadchaos.sim.schemas import Sampler

SCHEMA = {
    "type": "object",
    "properties": {
        "mark": {"const": "é-17"},
        "size": {"type": "integer", "exclusiveMinimum": 3, "maximum": 9, "multipleOf": 3},
        "share": {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 0.1},
        "name": {"type": "string", "minLength": 30, "maxLength": 32},
        "code": {"type": "string", "pattern": "^[A-Z]{2}-\\d{3}$"},
        "tags": {"type": "array", "items": {"enum": ["a", "b"]}, "minItems": 2, "uniqueItems": True},
        "tree": {"$ref": "#/$defs/node"},
    },
    "required": ["mark", "size", "share", "name", "code", "tags", "tree"],
    "additionalProperties": False,
    "$defs": {
        "node": {
            "type": "object",
            "properties": {"next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}},
            "required": ["next"],
        }
    },
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("weather", "clock")]
JSON = {"response_format": {"type": "json_object"}}
REQUIRED = {"tools": TOOLS, "tool_choice": "required"}
LONG = {"ignore_eos": True, "max_tokens": 30_000}


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


def message(reply):
    return reply["choices"][0]["message"]


def test_values_fit_their_schema():
    validator = jsonschema_rs.validator_for(SCHEMA)
    assert all(validator.is_valid(Sampler(SCHEMA, Random(seed), multibyte=True).sample()) for seed in range(200))


@pytest.mark.parametrize("pattern", [r"ID-[a-f0-9]{4,6}\.\w+", r"^(yes|no)?(?:\d{2}:){2}[^a-z]*$", r"[一-龥]{2,}\n"])
def test_text_fits_its_regex(pattern):
    assert all(re.fullmatch(pattern, from_regex(pattern, Random(seed))) for seed in range(50))


def test_a_grammar_gives_each_of_its_sentences():
    pattern = grammar_to_regex('root ::= "a." | "b" tail\ntail ::= "|" [7]')
    assert {from_regex(pattern, Random(seed)) for seed in range(20)} == {"a.", "b|7"}


def test_every_fault_is_built_and_every_name_is_documented():
    manual = (Path(__file__).parents[2] / "docs/simulator.md").read_text()
    assert set(FAULT_HOOKS) == set(FAULTS)
    rows = [name for name in (*FAULTS, *DAMAGE, *VARIANTS) if "damaged-" not in name]
    assert [name for name in rows if f"| `{name}` |" not in manual] == []


@pytest.mark.parametrize("fault", sorted(set(FAULTS) - {"node-id", *(f"damaged-{field}" for field in DAMAGE)}))
def test_a_lone_small_request_triggers_nothing(bench, fault):
    faulty, healthy = bench(fault), bench(variants=FAULTS[fault].needs)
    for body in ({}, JSON):
        got, expected = (each.finish(each.send(temperature=0, **body)) for each in (faulty, healthy))
        assert (got["choices"], got["usage"]) == (expected["choices"], expected["usage"])


# The official client does not take content as a list of parts, and slow-reasoning is reasoning at greater length.
@pytest.mark.parametrize("variant", sorted(VARIANTS.keys() - {"content-parts", "slow-reasoning"}))
def test_each_variant_streams_what_it_says_whole(bench, variant):
    server = bench(variants=(variant,))
    for body in ({}, {"tools": TOOLS})[: 1 if variant == "no-tool-parser" else 2]:
        job = server.send("weather 天气", stream=True, seed=1, **body)
        whole = message(server.finish(job))
        lines = Reply(job, server.engine.traits).events(job.pieces).decode().splitlines()
        choices = [ChatCompletionChunk.model_validate_json(line[6:]).choices[0] for line in lines if line]
        calls = [call for choice in choices for call in choice.delta.tool_calls or []]
        assert "".join(choice.delta.content or "" for choice in choices) == (whole["content"] or "")
        assert "".join(call.function.arguments for call in calls) == "".join(
            call["function"]["arguments"] for call in whole.get("tool_calls", [])
        )
        assert [bool(choice.finish_reason) for choice in choices] == [False] * (len(choices) - 1) + [True]


def adds_up(prompt_tokens, completion_tokens, total_tokens, **_):
    return prompt_tokens + completion_tokens == total_tokens


BATCHED = {
    "stop-ignored": ({"prompt": "Count from 1 to 9", "stop": ["5"]}, lambda reply: "5" in message(reply)["content"]),
    "overrun": ({"max_tokens": 5}, lambda reply: reply["usage"]["completion_tokens"] > 5),
    "usage-mismatch": ({}, lambda reply: not adds_up(**reply["usage"])),
    "whitespace-flood": (JSON | {"max_tokens": 99}, lambda reply: message(reply)["content"].endswith("\n  " * 50)),
    "grammar-dropped": (JSON, lambda reply: not message(reply)["content"].startswith("{")),
    "invented-stop": (JSON | {"stream": True}, lambda reply: not message(reply)["content"].endswith("}")),
    "markup-leak": ({}, lambda reply: "</think>" in message(reply)["content"]),
    "lost-tokens": ({}, lambda reply: len(message(reply)["content"]) < reply["usage"]["completion_tokens"]),
    "split-utf8": ({"prompt": "你好", "stream": True}, lambda reply: "\ufffd" in message(reply)["content"]),
    "swapped-text": ({}, lambda reply: "ZX81" in message(reply)["content"]),
    "bias-bleed": ({}, lambda reply: len(set(message(reply)["content"].split()[:10])) == 1),
    "stream-cut": ({"stream": True}, lambda reply: reply is True),
    "mixed-batch-error": (JSON, lambda reply: isinstance(reply, Refusal)),
}


@pytest.mark.parametrize("fault", BATCHED)
def test_a_batch_fault_needs_a_neighbour(bench, fault):
    body, is_wrong = BATCHED[fault]
    server = bench(fault)
    assert not any(is_wrong(server.finish(server.send(**body))) for _ in range(20))
    server.send("ZX81 is my secret.", logit_bias={"4242": 100})
    assert any(is_wrong(server.finish(server.send(**body))) for _ in range(20))


def test_grammar_cache_serves_the_schema_before(bench):
    server = bench("grammar-cache")
    server.send(**LONG)
    answers = [server.finish(server.send(**schema_format({"const": number}))) for number in range(10)]
    assert {number - json.loads(message(answer)["content"]) for number, answer in enumerate(answers)} == {0, 1}


def test_bitmask_spares_a_plain_request_that_joined_after_the_grammar(bench):
    server = bench("bitmask")
    server.send(**JSON, **LONG)
    plain = server.send(**LONG)
    server.step(3)
    server.engine.close(plain)
    assert (server.engine.dead, len(server.engine.running)) == (False, 1)


@pytest.mark.parametrize(
    ("fault", "steps", "left"),
    [("prefill-cancel-ignored", 0, 1), ("prefill-cancel-ignored", 2, 0), ("slot-leak", 2, 1), ("kv-leak", 2, 0)],
)
def test_what_a_cancel_leaves_running(bench, fault, steps, left):
    server = bench(fault)
    job = server.send(stream=True, **LONG)
    server.step(steps)
    server.engine.close(job)
    server.step()
    assert server.engine.observe().running == left


def test_stale_gauges_wait_for_the_next_request(bench):
    server = bench(variants=("stale-gauges",))
    job = server.send(**LONG)
    server.step()
    server.engine.close(job)
    server.step()
    assert server.engine.observe().running == 1
    server.finish(server.send())
    assert server.engine.observe().running == 0


def test_long_context_spreads_and_leaves_a_generation_behind(bench):
    server = bench("long-context")

    def is_garbage(length):
        return "!!!!" in message(server.finish(server.send("hello " * length, max_tokens=20)))["content"]

    assert [is_garbage(length) for length in (3001, 4001, 1, 10_001, 1)] == [False, True, False, True, True]
    assert server.engine.observe().running == 1


def test_only_the_faulty_path_drops_a_cut_call(bench):
    server = bench("truncated-call-dropped")
    replies = [server.finish(server.send(max_tokens=8, stream=stream, **REQUIRED)) for stream in (True, False)]
    assert ["tool_calls" in message(reply) for reply in replies] == [True, False]


def test_stop_with_format_runs_to_the_limit(bench):
    body = JSON | {"logit_bias": {"4242": 100}, "stop_token_ids": [4242], "max_tokens": 99}
    replies = [server.finish(server.send(**body)) for server in (bench(), bench("stop-with-format"))]
    assert [reply["choices"][0]["finish_reason"] for reply in replies] == ["stop", "length"]


def test_forced_tool_is_intermittent(bench):
    server = bench("forced-tool")
    named = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}}
    calls = [message(server.finish(server.send(**named)))["tool_calls"][0]["function"] for _ in range(60)]
    assert 8 < sum(call["arguments"] == "" for call in calls) < 30


@pytest.mark.parametrize(("required", "is_empty"), [(["a"], False), (["a", "b"], True)])
def test_a_forced_call_is_empty_only_with_two_required_parameters(bench, required, is_empty):
    parameters = {"properties": {name: {"type": "integer"} for name in required}, "required": required}
    tools = [{"type": "function", "function": {"name": "add", "parameters": parameters}}]
    faulty = bench("forced-call-empty")
    message = faulty.finish(faulty.send(tools=tools, tool_choice="required"))["choices"][0]["message"]
    assert (message["tool_calls"][0]["function"]["arguments"] in ("", "{}")) == is_empty


def test_only_a_prompt_at_the_edge_of_the_context_hangs(bench):
    faulty = bench("context-edge-hang")
    edge, roomy = (faulty.send("a " * words, max_tokens=1) for words in (32_755, 32_700))
    faulty.step(200)
    assert (edge.over, roomy.over) == (False, True)


def test_some_streamed_prompts_are_counted_differently(bench):
    faulty = bench("stream-prompt-count")

    def counted(prompt, stream):
        return faulty.finish(faulty.send(prompt, stream=stream, max_tokens=1))["usage"]["prompt_tokens"]

    assert {counted(f"Say {n}.", True) - counted(f"Say {n}.", False) for n in range(12)} == {0, 3}
