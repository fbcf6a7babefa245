import json
import re
from collections import Counter

import jsonschema_rs
import msgspec
import pytest

from loadchaos.apis import promises_of
from loadchaos.campaigns.preview import willing_server
from loadchaos.data.baseline import Baseline
from loadchaos.data.exchange import Call, Choice, Exchange, Reply, Row
from loadchaos.data.op import Op
from loadchaos.profile.load import load_profile
from loadchaos.traffic import schemas
from loadchaos.traffic.groups import allotment, continued, group
from loadchaos.traffic.ingredients import INGREDIENTS
from loadchaos.traffic.marker import marker, markers_in
from loadchaos.traffic.recipe import first_recipe

KINDS = [{"kind": kind} for kind in ("chat", "structured", "tools")]


def recipe_of(*workloads, seed=7, **profile):
    loaded = load_profile({"seed": seed, "workloads": list(workloads), **profile}, need_url=False)
    return first_recipe(loaded.profile, Baseline(model="m", context=4096, constraint_style="structured_outputs"))


def firsts(*workloads, count=200, **profile):
    recipe = recipe_of(*workloads, **profile)
    return [group(recipe, index)[0] for index in range(count)]


def prompt(op):
    return op.body["messages"][-1]["content"]


def test_the_seed_fixes_each_body_and_cancel_point_by_index():
    recipe, again = recipe_of(*KINDS), recipe_of(*KINDS, load={"concurrency": 99})
    forwards = [group(recipe, index) for index in range(100)]
    assert forwards == [group(again, index) for index in reversed(range(100))][::-1]
    assert any(ops[0].leave for ops in forwards)
    assert all(ops[0].body != other.body for ops, other in zip(forwards, firsts(*KINDS, seed=8), strict=False))


def test_weights_and_shares():
    workloads = {"name": "a", "weight": 3, "stream": 0.5}, {"name": "b", "stream": 0.5}
    ops = firsts(*workloads, count=2000, chaos={"cancel": 0.4, "reset": 0.25})
    counts = [sum(op.workload == "a" for op in ops), sum(promises_of(op).streamed for op in ops)]
    counts += [sum(op.leave is not None for op in ops), sum(op.how == "rst" for op in ops)]
    assert counts == pytest.approx([1500, 1000, 800, 200], abs=60)


def test_cancels_fall_at_every_stage_unless_they_are_off():
    stages = {(op.leave.event, promises_of(op).streamed) for op in firsts(*KINDS, chaos={"cancel": 1})}
    assert stages == {("sent", False), ("sent", True), ("token", True), ("tool", True)}
    assert not any(op.leave for op in firsts(*KINDS, chaos={"cancel": 0}))


def test_ranges_include_both_ends():
    ops = firsts({"max_tokens": [5, 8], "prompt_tokens": [10, 12], "turns": [1, 3]})
    assert {promises_of(op).max_tokens for op in ops} == {5, 6, 7, 8}
    assert {len(re.search("Notes: (.*)", prompt(op))[1].split()) for op in ops} == {10, 11, 12}
    assert {len(op.body["messages"]) for op in ops} == {1, 3, 5}


@pytest.mark.parametrize(
    ("language", "letters"),
    [("chinese", "一-鿿"), ("russian", "Ѐ-ӿ"), ("arabic", "\u0600-\u06ff"), ("hindi", "ऀ-ॿ"), ("emoji", "☕🇯-🫿")],
)
def test_languages(language, letters):
    assert all(re.search(f"[{letters}]", prompt(op)) for op in firsts({"languages": [language]}, count=20))


def test_a_prompt_has_its_own_marker_and_a_shared_prefix_has_none():
    ops = firsts({"ingredients": {"shared-prefix": 1}, "prefix_tokens": 100})
    assert [markers_in(json.dumps(op.body)) for op in ops] == [[marker(1, index)] for index in range(len(ops))]
    prefixes = {op.body["messages"][0]["content"] for op in ops}
    assert len(prefixes) == 3 and all(100 <= len(prefix.split()) < 105 for prefix in prefixes)


def test_a_workloads_extras_lie_over_the_targets():
    extra = {"top_k": 5, "options": {"b": 2}, "max_tokens": None}
    target = {"extra": {"top_k": 1, "user": "me", "options": {"a": 1}}}
    (op,) = firsts({"extra": extra, "headers": {"X-Team": "red"}, "model": "lora"}, count=1, target=target)
    assert [op.body[key] for key in ("top_k", "user", "options", "model")] == [5, "me", {"a": 1, "b": 2}, "lora"]
    assert (op.headers, promises_of(op).max_tokens) == ({"X-Team": "red"}, None)


def test_a_custom_body_is_sent_as_written():
    body = {"messages": [{"role": "user", "content": "Hi"}], "top_k": 3}
    assert firsts({"kind": "custom", "body": body}, count=1)[0].body == body | {"model": "m"}


def test_sweeps_step_through_their_range_again_and_again():
    steps = {"start": 100, "stop": 300, "step": 100}
    limits, prompts = (firsts({"sweep": {"over": over, **steps}}, count=6) for over in ("max_tokens", "prompt_tokens"))
    assert (
        [promises_of(op).max_tokens for op in limits]
        == [prompt(op).count("river") for op in prompts]
        == [100, 200, 300] * 2
    )
    assert [op.level for op in prompts] == [100, 200, 300] * 2


@pytest.mark.parametrize(
    ("arguments", "roles"), [('{"a": 1}', ["assistant", "tool"]), ('{"a": ', ["assistant", "user"])]
)
def test_a_second_turn_answers_only_a_whole_call(arguments, roles):
    first, second = group(recipe_of({"kind": "tools", "second_turn": 1}), 0)
    reply = Reply(choices={0: Choice(calls=[Call("call-7", "f", arguments)])})
    turn = continued(second, Exchange(first, Row("a", 1, "tools", 0, 0), reply), Baseline())
    *earlier, answer, result = turn.body["messages"]
    assert (second.follows, earlier, [answer["role"], result["role"]]) == ("a", first.body["messages"], roles)
    assert result.get("tool_call_id") == ("call-7" if "tool" in roles else None)
    assert "tool_choice" not in turn.body


@pytest.mark.parametrize("requests", [1, 2, 3, 50, 51])
def test_the_allotment_adds_up_exactly(requests):
    workloads = {"kind": "tools", "second_turn": 0.7}, {"ingredients": {"twin": 0.3, "retry": 0.3}}
    recipe = recipe_of(*workloads, load={"requests": requests})
    assert sum(len(group(recipe, index)[:size]) for index, size in allotment(recipe)) == requests


def test_generated_schemas_are_valid_satisfiable_and_partly_reused():
    ops = firsts({"kind": "structured", "formats": ["json_schema"], "depth": [1, 5]}, {"kind": "tools"})
    found = [op.body["response_format"]["json_schema"]["schema"] for op in ops if "response_format" in op.body]
    found += [tool["function"]["parameters"] for op in ops for tool in op.body.get("tools", ())]
    for schema in found:
        assert jsonschema_rs.meta.is_valid(schema)
        assert jsonschema_rs.is_valid(schema, schemas.example(schema))
        assert not jsonschema_rs.is_valid(schema, {"code": "another"})
    uses = Counter(json.dumps(schema) for schema in found if schema["properties"]).values()
    assert min(uses) == 1 and max(uses) > 5


@pytest.mark.parametrize("ingredient", [name for name, each in INGREDIENTS.items() if each.addable])
def test_every_ingredient_goes_with_every_kind_and_survives_storage(ingredient):
    workloads = [kind | {"ingredients": {ingredient: 1}} for kind in (*KINDS, {"api": "completions"})]
    recipe = recipe_of(*workloads)
    recipe.baseline.adapters = ["lora"]
    recipe.baseline.features = willing_server("m", 0).features
    ops = [group(recipe, index)[0] for index in range(16)]
    assert any(ingredient in op.tags for op in ops)
    for op in ops:
        assert msgspec.json.decode(msgspec.json.encode(op), type=Op) == op
