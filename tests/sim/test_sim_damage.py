"""The faults that damage one field of a reply, and those that swap values between neighbours."""

import json

import jsonschema_rs
import pytest

from loadchaos.sim.catalog import DAMAGE

LONG = {"ignore_eos": True, "max_tokens": 30_000}
SHOWN = {"temperature": 0, "logprobs": True, "return_token_ids": True}
SCHEMA = {
    "type": "object",
    "properties": {"mark": {"const": "a river"}, "size": {"type": "integer", "minimum": 1, "maximum": 9999}},
    "required": ["mark", "size"],
}
TOOLS = {"tools": [{"type": "function", "function": {"name": "keep", "parameters": SCHEMA}}], "tool_choice": "required"}


def fields(server, prompt="Tell me a story.", **body):
    reply = server.finish(server.send(prompt, **SHOWN | body))
    (choice,) = reply["choices"]
    return {
        "content": choice["message"]["content"],
        "reasoning": choice["message"].get("reasoning"),
        "calls": [call["function"] for call in choice["message"].get("tool_calls", [])],
        "ending": choice["finish_reason"],
        "usage": reply["usage"],
        "logprobs": choice["logprobs"]["content"],
        "ids": choice["token_ids"],
    }


@pytest.mark.parametrize("field", ["content", "reasoning", "calls", "ending", "usage", "ids"])
def test_only_the_named_field_is_damaged(bench, field):
    faulty, healthy = bench(f"damaged-{field}"), bench(variants=DAMAGE[field].needs)
    for n in range(10):
        got, expected = (
            fields(server, f"Go {n}.", **TOOLS if field == "calls" else {}) for server in (faulty, healthy)
        )
        assert [name for name in got if got[name] != expected[name]] == [field]
        usage = got["usage"]
        assert usage["total_tokens"] == usage["prompt_tokens"] + usage["completion_tokens"]
        assert all(jsonschema_rs.is_valid(SCHEMA, json.loads(call["arguments"])) for call in got["calls"])


def test_a_damaged_token_is_one_unlikely_token(bench):
    reply = fields(bench("damaged-token"))
    assert sum(token["logprob"] < -6 for token in reply["logprobs"]) == 1
    assert "".join(token["token"] for token in reply["logprobs"][:-1]) == reply["content"]


def test_damaged_logprobs_spare_the_scores_of_a_prompt(bench):
    faulty, healthy = bench("damaged-logprobs"), bench()
    assert fields(faulty, max_tokens=9)["logprobs"] != fields(healthy, max_tokens=9)["logprobs"]
    assert fields(faulty, prompt_logprobs=0) == fields(healthy, prompt_logprobs=0)


def test_rare_damage_hits_one_request_in_500(bench):
    server = bench("rarely-damaged-ending")
    assert 2 <= sum(fields(server, "Count from 1 to 5", max_tokens=1)["ending"] == "stop" for _ in range(3000)) <= 12


def test_the_salt_is_ignored_only_beside_other_requests(bench):
    server = bench("salt-ignored")

    def hits(*salts):
        usages = [fields(server, " river" * 99, cache_salt=salt, max_tokens=1)["usage"] for salt in salts]
        return [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages]

    assert hits("a", "b") == [0, 0]
    server.send(**LONG)
    assert hits("c", "d") == [0, 96]


def test_a_picture_is_sometimes_swapped_with_a_neighbours(bench):
    server = bench("swapped-pictures")

    def looking_at(url):
        return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]

    def answers():
        return [fields(server, messages=looking_at("a"), max_tokens=6)["content"] for _ in range(200)]

    server.send(**LONG)
    (right,) = set(answers())
    server.send(messages=looking_at("b"), **LONG)
    assert 3 <= sum(answer != right for answer in answers()) <= 20


def test_stops_and_forced_tokens_are_sometimes_a_neighbours(bench):
    server = bench("swapped-stops")
    server.send(stop=["3"], logit_bias={"1": 100}, **LONG)
    assert {fields(server, "Count from 1 to 9", stop=["5"])["content"] for _ in range(60)} == {"1, 2, ", "1, 2, 3, 4, "}
    assert {fields(server, logit_bias={"0": 100}, max_tokens=1)["content"] for _ in range(60)} == {" river", " stone"}
