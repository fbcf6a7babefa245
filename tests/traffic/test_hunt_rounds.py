import pytest
from msgspec.structs import replace

from loadchaos.apis import promises_of, turns_of
from loadchaos.campaigns.preview import willing_server
from loadchaos.data.baseline import Baseline
from loadchaos.data.exchange import Row
from loadchaos.data.op import Op
from loadchaos.profile.load import load_profile
from loadchaos.target import identity
from loadchaos.traffic import hunt
from loadchaos.traffic.groups import group
from loadchaos.traffic.ingredients import INGREDIENTS, KINDS
from loadchaos.traffic.recipe import first_recipe


def server(context=4096, **fields):
    return replace(willing_server("m", context), **fields)


FAST = server(8192, gap_s=0.01, prefill_s=0.00016, ttft_s=0.02, kv_tokens=12_288, adapters=["lora"])
SLOW = server(2048, gap_s=0.06, prefill_s=0.026, ttft_s=1.0, slots=4)
DEEP = {name for name, each in INGREDIENTS.items() if each.family == "depth"}


def hunter(*sets, baseline=FAST, seed=1):
    profile = load_profile("hunt", sets, {"seed": seed}, need_url=False).profile
    coverage = hunt.Coverage()
    usable, omitted = hunt.available(profile, baseline, 10)
    return hunt.Hunter(first_recipe(profile, baseline), profile, usable, coverage, 10), coverage, usable, omitted


def play(recipe, coverage, groups=40):
    ops = [op for index in range(groups) for op in group(recipe, index)]
    for op in ops:
        tokens = promises_of(op).max_tokens or 9
        coverage.end_of(op, Row("k", 1, "w", 0, 0, end=1, outcome="completed", status=200, tokens=tokens, judged=True))
    return ops


def rounds(hunting, coverage, count):
    return [(recipe := hunting.next(scope, 600), play(recipe, coverage)) for scope in range(1, count + 1)]


def deep_round(name, *sets, baseline=FAST):
    hunting, *_ = hunter(*sets, baseline=baseline)
    return next(recipe for scope in range(1, 60) if name in (recipe := hunting.next(scope, 600)).ingredients)


def first_wave(recipe):
    return [group(recipe, index)[0] for index in range(recipe.load.concurrency)]


def words(op):
    return sum(len((turn.text or "").split()) for turn in turns_of(op))


def test_rounds_soon_use_every_ingredient():
    hunting, coverage, usable, _ = hunter()
    used = {tag for _, ops in rounds(hunting, coverage, 30) for op in ops for tag in op.tags}
    assert used == set(usable) == set(INGREDIENTS)


@pytest.mark.parametrize("seed", range(5))
def test_a_fast_server_gets_every_usual_ingredient_in_twelve_rounds_and_depth_early(seed):
    hunting, *_ = hunter(seed=seed)
    chosen = [set(hunting.next(scope, 600).ingredients) for scope in range(1, 16)]
    assert set().union(*chosen[:12]) >= set(INGREDIENTS) - DEEP
    assert chosen[2] & DEEP and set().union(*chosen) >= DEEP


def test_a_fast_server_gets_sizeable_requests_and_few_are_cancelled():
    ops, roomy = [], replace(FAST, context=32_768, kv_tokens=500_000, prefill_s=2e-5)
    for seed in (1, 2, 3):  # Only some rounds have long prompts, so the share varies much from one hunt to the next.
        played = rounds(*hunter(baseline=roomy, seed=seed)[:2], 40)
        ops += [op for recipe, sent in played if DEEP.isdisjoint(recipe.ingredients) for op in sent]
    assert 0.1 < sum(op.leave is not None for op in ops) / len(ops) < 0.3
    assert sum(words(op) > 2048 for op in ops) / len(ops) > 0.1
    free = [promises_of(op) for op in ops if "plain" in op.tags]
    assert sum(each.max_tokens or 0 for each in free if each.ignore_eos) / len(free) > 20


def test_a_slow_server_goes_broad_before_deep():
    hunting, coverage, *_ = hunter("load.duration=2h", baseline=SLOW)
    played, generating = rounds(hunting, coverage, 24), KINDS.keys() - {"embeddings"}
    assert set().union(*(recipe.ingredients for recipe, _ in played[:2])) >= generating
    assert max(words(op) for _, ops in played[:4] for op in ops if not op.expect.invalid) < 100
    first_deep = next(at for at, (recipe, _) in enumerate(played) if DEEP & set(recipe.ingredients))
    for kind in generating:
        met = set().union(*(recipe.ingredients for recipe, _ in played[:first_deep] if kind in recipe.ingredients))
        assert {"cut-short", "ignore-eos", "multibyte", "logprobs", "n", "stop-string"} <= met


def test_a_slow_servers_few_requests_try_most_kinds_with_most_modifiers():
    kinds = ["plain", "json-object", "json-schema", "tool-auto", "tool-required", "tool-named"]
    modifiers = ["special-characters", "ignore-eos", "logprobs", "penalties", "seed", "n"]
    tried = 0
    for seed in range(10):
        hunting, coverage, *_ = hunter("load.duration=20m", baseline=SLOW, seed=seed)
        ops = [op for scope in range(1, 11) for op in play(hunting.next(scope, 600), coverage, groups=11)]
        whole = [op.tags for op in ops if not any(INGREDIENTS[tag].may_hide_others for tag in op.tags)]
        tried += sum(any(kind in tags and name in tags for tags in whole) for kind in kinds for name in modifiers)
    assert tried / 10 > 0.45 * len(kinds) * len(modifiers)


def test_what_there_is_no_time_for_names_a_duration_that_is_enough():
    *_, omitted = hunter("load.duration=6m", baseline=SLOW)
    (line,) = (line for line in omitted if line.startswith("long-replies: "))
    minutes = int(line.rpartition(" ")[2].removesuffix("m"))
    assert "long-replies" in hunter(f"load.duration={minutes}m", baseline=SLOW)[2]
    assert "long-replies" not in hunter(f"load.duration={minutes - 1}m", baseline=SLOW)[2]


@pytest.mark.parametrize("slots", [0, 4, 8, 256])
def test_requests_fit_the_cache_at_first_and_then_outgrow_it(slots):
    ops = first_wave(deep_round("overfill-cache", baseline=replace(FAST, slots=slots)))
    prompts, replies = sum(words(op) + 30 for op in ops), sum(promises_of(op).max_tokens for op in ops)
    assert prompts < 0.9 * FAST.kv_tokens and prompts + replies > 1.1 * FAST.kv_tokens
    assert len(ops) <= (slots or 8) and all(promises_of(op).ignore_eos for op in ops)


def test_slots_that_may_share_one_context_get_more_than_it_holds():
    ops = first_wave(deep_round("overfill-cache", "load.duration=20m", baseline=SLOW))
    assert len(ops) == 4 and sum(map(words, ops)) > 2048 > max(map(words, ops))


def test_sessions_go_deep_and_pass_the_context_unless_it_is_too_large_for_the_time():
    long, full = deep_round("session").workloads
    assert long.turns[0] > 40 and (full.turns[0] - 1) * full.result_tokens[0] > FAST.context
    huge = replace(FAST, context=1_000_000, kv_tokens=0, gap_s=0.004, prefill_s=5e-5)
    (only,) = deep_round("session", "load.duration=90s", baseline=huge).workloads
    assert only.turns[0] > 40


def test_prompts_span_the_context():
    recipe = deep_round("whole-context")
    assert {words(group(recipe, index)[0]) * 4 // 8192 for index in range(6)} == {0, 1, 2, 3}


def test_long_replies_run_side_by_side_and_have_time_to_end():
    recipe = deep_round("long-replies")
    ops = first_wave(recipe)
    assert len(ops) > 2 and min(promises_of(op).max_tokens for op in ops) > 2048
    assert {("multibyte" in op.tags, turns_of(op)[0].text.isascii()) for op in ops} == {(True, False), (False, True)}
    assert recipe.drain_s > 2048 * FAST.gap_s


def test_a_suspicion_from_a_deep_round_gets_that_round_again():
    hunting, *_ = hunter()
    hunting.pursue(["plain", "long-replies", "multibyte"])
    assert "long-replies" in hunting.next(1, 600).ingredients


def test_a_suspicion_after_every_round_leaves_most_rounds_to_the_hunt():
    hunting, *_ = hunter()
    lead, played = ["json-object", "streamed"], []
    for scope in range(1, 21):
        hunting.pursue(lead)
        played.append(hunting.next(scope, 600).ingredients)
    assert played[0] == lead and 4 <= played.count(lead) <= 6
    assert {name for names in played for name in names} >= DEEP


def test_long_prefills_are_cancelled_before_they_end():
    played = play(deep_round("cancelled-prefills"), hunt.Coverage(), 40)
    retried = [op for op in played if op.leave and "retry" in op.tags]
    assert retried and all(400 <= words(op) < 1400 and op.leave.event == "sent" for op in retried)
    ops = [op for op in played if op.leave and op not in retried]
    assert len(ops) >= 8
    assert all(words(op) > 2048 and op.leave.delay < words(op) * FAST.prefill_s for op in ops)


def test_deep_rounds_obey_exclusions():
    hunting, coverage, *_ = hunter("hunt.exclude=[ignore-eos, multibyte, session, not-streamed]", "chaos.cancel=0")
    ops = [op for _, ops in rounds(hunting, coverage, 12) for op in ops]
    tags = {tag for op in ops for tag in op.tags}
    assert tags & DEEP == {"long-replies", "overfill-cache", "whole-context"}
    assert not {"ignore-eos", "multibyte"} & tags and not any(op.leave for op in ops)


@pytest.mark.parametrize(("known", "field"), [({}, "model"), ({"adapters": [], "lora_ids": [0, 1]}, "lora")])
def test_one_prompt_goes_across_adapters(known, field):
    recipe = deep_round("across-adapters", baseline=replace(FAST, **known))
    first, second = next(ops for index in range(99) if "across-adapters" in (ops := group(recipe, index))[0].tags)
    assert [key for key in first.body if first.body[key] != second.body[key]] == [field]


def test_adapters_listed_by_id():
    assert identity.lora_ids('[{"id": 0, "path": "a.gguf", "scale": 1.0}, {"id": 1}, {"id": "x"}, 3]') == [0, 1]
    assert identity.lora_ids("<html>") == identity.lora_ids('{"error": {}}') == []


def test_a_kind_whose_replies_cannot_be_checked_gets_fewer_requests():
    hunting, coverage, *_ = hunter()
    cut = Row("k", 1, "w", 0, 0, end=1, outcome="completed", status=200, tokens=9)
    for _ in range(20):
        coverage.end_of(Op({}, workload="json-object"), cut)
    weights = {each.name: each.weight for scope in range(1, 13) for each in hunting.next(scope, 600).workloads}
    assert weights["json-object"] < weights["plain"] / 5


def test_replies_shrink_when_streams_are_slower_than_predicted():
    def limit(gap_s):
        hunting, coverage, *_ = hunter("hunt.max_concurrency=2")
        hunting.next(1, 600)
        row = Row("k", 1, "w", 0, 0, first=1, end=1 + 100 * gap_s, outcome="completed", status=200, tokens=101)
        coverage.end_of(Op({}), row)
        return hunting.next(2, 600).sizes.long_output

    assert limit(0.2) < limit(0.01) / 2


def test_it_turns_away_from_a_trigger():
    hunting, coverage, *_ = hunter()
    hunting.learn(hunting.next(1, 10), [["json-schema", "ignore-eos"]])
    for scope in range(2, 60):
        play(recipe := hunting.next(scope, 10), coverage, 5)
        assert not {"json-schema", "ignore-eos"} <= set(recipe.ingredients)


def test_limits_for_a_shared_server_hold():
    limits = "hunt={exclude: [image, tool-auto], max_concurrency: 4, max_tokens: 20, max_prompt_tokens: 100}"
    hunting, coverage, *_ = hunter(limits)
    for scope in range(1, 40):
        recipe = hunting.next(scope, 10)
        assert recipe.load.concurrency * (1 + ("during-prefill" in recipe.ingredients)) <= 4
        for op in play(recipe, coverage, 10):
            assert promises_of(op).max_tokens <= 20
            assert not {"image", "tool-auto", "overlong"} & set(op.tags)
            assert len(str(op.body).split()) < 500


def test_only_what_the_baseline_found_is_used():
    *_, usable, omitted = hunter(baseline=Baseline())
    assert not {"logit-bias", "regex", "overlong"} & set(usable)
    assert "overlong: the context length is unknown; set target.context" in omitted
