"""Traffic for large servers, for several models, and with awkward text."""

import json
import re

import pytest
from msgspec.structs import replace
from traffic.test_hunt_rounds import hunter, play

from loadchaos import apis
from loadchaos.campaigns.preview import willing_server
from loadchaos.checks.reply.verdict import judge
from loadchaos.data.baseline import Baseline
from loadchaos.data.exchange import Call, Choice, Exchange, Refusal, Reply, Row
from loadchaos.profile.load import load_profile
from loadchaos.traffic import groups, hunt
from loadchaos.traffic.known import COUNTING_TASK
from loadchaos.traffic.models import models_notes
from loadchaos.traffic.recipe import first_recipe

HELLO = {"messages": [{"role": "user", "content": "Hi"}]}


def server(context=4096, **fields):
    return replace(willing_server("m", context), **fields)


def profile_of(workload, **keys):
    return load_profile({"seed": 1, "workloads": [workload], "chaos": {"cancel": 0}, **keys}, need_url=False).profile


def planned(workload, baseline, count=40, **keys):
    recipe = first_recipe(profile_of(workload, **keys), baseline)
    return [op for index in range(count) for op in groups.group(recipe, index)]


def rounds(baseline, *sets, count=40):
    hunting, *_ = hunter(*sets, baseline=baseline)
    return [hunting.next(scope, 10) for scope in range(1, count)]


def exchange(op, reply, status=200, tokens=0):
    return Exchange(op, Row("1.0.a", 1, "w", 0, 0, status=status, tokens=tokens), reply)


def test_saturation_fills_the_slots_or_is_omitted():
    filled = [each for each in rounds(server(slots=256), "hunt.max_concurrency=300") if "saturate" in each.ingredients]
    assert filled and all(256 < each.load.concurrency <= 300 for each in filled)
    assert any(
        re.match("saturate: .*256.*hunt.max_concurrency", line) for line in hunter(baseline=server(slots=256))[3]
    )


def test_a_hunts_shared_prefix_spans_several_blocks():
    sharing = [each for each in rounds(server(131_072, block_tokens=512)) if "shared-prefix" in each.ingredients]
    assert sharing and all(each.workloads[0].prefix_tokens > 3 * 512 for each in sharing)


def test_long_prompts_grow_with_the_context_and_the_speed():
    def longest(prefill_s):
        ops = planned({"ingredients": {"long-prompt": 1}}, server(1_000_000, prefill_s=prefill_s), 10)
        return max(map(apis.prompt_tokens, ops))

    assert longest(1e-5) > 50_000 and longest(0.01) < 1700


@pytest.mark.parametrize(("prefill_s", "top"), [(1e-5, 1_000_001), (5e-4, 120_001), (0.1, 12_001)])
def test_a_sweep_with_more_steps_than_requests_is_spread_as_far_as_the_speed_allows(prefill_s, top):
    sweep = {"sweep": {"over": "prompt_tokens", "start": 1, "stop": 1_000_001, "step": 1000}}
    levels = [op.level for op in planned(sweep, server(2**20, prefill_s=prefill_s), 26, load={"requests": 26})]
    assert levels[:13] == levels[13:] == sorted(set(levels)) and (levels[0], levels[-1]) == (1, top)


def test_the_context_edge_is_met_from_both_sides():
    ops = planned({"ingredients": {"context-edge": 1, "long-prompt": 0.5}}, server(prompt_tokens={"chat": 40}), 80)
    prompts = [40 + len(" ".join(apis.texts_of(op)).split()) - len(COUNTING_TASK.split()) for op in ops]
    totals = {prompt + op.body["max_tokens"] - 4096 for prompt, op in zip(prompts, ops, strict=True)}
    assert {-1, 0, 1} <= totals and min(totals) >= -4 and min(prompts) >= 4096 - 16


def test_bodies_that_fill_a_huge_context_are_rationed():
    recipe = next(each for each in rounds(server(1_000_000)) if "overlong" in each.ingredients)
    assert sum("overlong" in groups.group(recipe, index)[0].tags for index in range(300)) == 1


def test_a_hunts_own_sizing_is_never_held_against_the_server():
    hunting, coverage, *_ = hunter(baseline=server(1024, prefill_s=1e-5))
    ops = [op for scope in range(1, 40) for op in play(hunting.next(scope, 10), coverage, 10)]
    blamed = [op for op in ops if judge(exchange(op, Reply(error=Refusal("too long", 400)), 400), Baseline()).symptoms]
    assert blamed and all(apis.prompt_tokens(op) + apis.promises_of(op).max_tokens <= 1024 for op in blamed)


def test_other_models_are_adapters_or_named_and_get_their_own_baseline():
    other = Baseline(model="b", reasoning_tokens=500, limit_field="max_completion_tokens")
    baseline = server(models=["m", "lora", "b", "paid"], adapters=["lora"], others={"b": other})
    ops = planned({"max_tokens": 8, "ingredients": {"other-model": 1}}, baseline)
    limits = {(op.body["model"], op.body.get("max_tokens"), op.body.get("max_completion_tokens")) for op in ops}
    assert limits == {("lora", 8, None), ("b", None, 508)}
    ops = planned({"ingredients": {"other-model": 1, "logit-bias": 1}}, baseline)
    assert {op.body["model"] for op in ops} == {"lora"}
    assert "other-model" not in hunter(baseline=server(models=["m", "paid"]))[2]


@pytest.mark.parametrize(
    ("named", "workload", "target", "sent"),
    [("b", {}, {}, "b"), ("gone", {}, {}, "m"), ("b", {"model": "c"}, {}, "c"), ("b", {}, {"model": "m"}, "m")],
)
def test_a_custom_body_keeps_a_listed_model(named, workload, target, sent):
    baseline, workload = server(models=["m", "b", "c"]), {"kind": "custom", "body": HELLO | {"model": named}} | workload
    assert planned(workload, baseline, 1, target=target)[0].body["model"] == sent
    notes = " ".join(models_notes(profile_of(workload, target=target), baseline))
    assert ("keep the model" in notes, "does not list gone" in notes) == (sent == "b", named == "gone")


@pytest.mark.parametrize("kind", ["choice", "regex"])
def test_special_characters_reach_a_constraint_that_is_still_checked(kind):
    baseline = server()
    ops = planned({"kind": "structured", "formats": [kind], "ingredients": {"special-characters": 1}}, baseline)
    twins = planned({"kind": "structured", "formats": ["choice"], "ingredients": {"special-characters": 1}}, baseline)
    answers = [op.body["structured_outputs"]["choice"][0] for op in twins]
    assert set('\n"\\(*') <= set("".join(answers))
    for op, answer in zip(ops, answers, strict=True):
        for text, is_wrong in ((answer, False), (answer[1:], True)):
            reply = Reply(choices={0: Choice(text, finish="stop")})
            assert any(each.code == "bad-json" for each in judge(exchange(op, reply), baseline).symptoms) == is_wrong


@pytest.mark.parametrize(
    ("workload", "field"),
    [
        ({"kind": "tools"}, "tools"),
        ({"kind": "structured", "formats": ["json_schema"]}, "response_format"),
        ({}, "stop"),
    ],
)
def test_special_characters_reach_schemas_and_stops(workload, field):
    ops = planned(workload | {"ingredients": {"special-characters": 1}}, server())
    assert all(each in json.dumps([op.body.get(field) for op in ops]) for each in ("\\n", '\\"', "\\\\", "("))


def test_a_cut_lands_in_the_arguments_after_any_reasoning():
    workload = {"kind": "tools", "second_turn": 0, "ingredients": {"cut-answer": 1}}
    first, second = planned(workload, server(reasoning_tokens=1024), 1)
    choice = Choice(reasoning="Hm. " * 300, calls=[Call("c", "f", "x" * 60)], finish="tool_calls")
    cut = groups.continued(second, exchange(first, Reply(choices={0: choice}), tokens=640), Baseline())
    assert 620 <= cut.body["max_tokens"] < 640 and cut.body["messages"] == first.body["messages"]
    assert "cut-answer" in cut.tags
    assert "cut-answer" not in groups.continued(second, exchange(first, Reply()), Baseline()).tags


@pytest.mark.parametrize("seed", [1, 4, 6])
def test_a_short_hunt_on_a_slow_server_cuts_forced_calls(seed):
    """Twelve rounds of ten groups are ten minutes on a CPU."""
    profile = load_profile("hunt", [], {"seed": seed}, need_url=False).profile
    baseline = server(2048, gap_s=0.11, prefill_s=0.01, ttft_s=0.5, call_tokens=20)
    usable, _ = hunt.available(profile, baseline, 30)
    hunting = hunt.Hunter(first_recipe(profile, baseline), profile, usable, coverage := hunt.Coverage(), 30)
    ops = [op for scope in range(1, 13) for op in play(hunting.next(scope, 30), coverage, 10)]
    forced = [op for op in ops if {"tool-required", "tool-named"} & set(op.tags) and not op.leave]
    assert sum("cut-short" in op.tags or ("cut-answer" in op.tags and op.name == "b") for op in forced) >= 3
