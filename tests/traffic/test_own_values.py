"""Neighbours get different values, so that a swap between them shows."""

import zlib
from base64 import b64decode

from msgspec.structs import replace
from traffic.test_groups import firsts, recipe_of

from loadchaos import apis
from loadchaos.data.baseline import Feature
from loadchaos.traffic.groups import group
from loadchaos.traffic.known import image_url

WORDS = {7: " cat", 8: " owl", 9: " fox"}


def groups_with(*ingredients, count=30, **workload):
    recipe = recipe_of({"ingredients": dict.fromkeys(ingredients, 1)} | workload)
    features = {"cache_salt": Feature("enforced")}
    baseline = replace(recipe.baseline, forced_token=7, forced_text=" cat", more_forced=WORDS, features=features)
    return [group(replace(recipe, baseline=baseline), index) for index in range(count)]


def test_neighbours_force_and_stop_at_different_tokens():
    for ingredient in ("logit-bias", "stop-token"):
        bodies = [ops[0].body for ops in groups_with(ingredient, count=4)]
        assert [list(body["logit_bias"]) for body in bodies] == [["7"], ["8"], ["9"], ["7"]]
    assert [body["stop_token_ids"] for body in bodies] == [[7], [8], [9], [7]]
    assert groups_with("logit-bias", "stop-string")[1][0].body["stop"][0] == " owl owl"


def test_a_request_has_a_stop_of_its_own_that_its_neighbours_answer_holds():
    ops = [ops[0] for ops in groups_with("stop-string", kind="structured", formats=["choice"])]
    stops = [op.body["stop"][-1] for op in ops]
    assert len(set(stops)) == len(ops)
    for stop, op, following in zip(stops, ops, ops[1:], strict=False):
        assert stop in str(following.body["structured_outputs"]) and stop not in str(op.body["structured_outputs"])
    assert max(len(ops[0].body["stop"]) for ops in groups_with("stop-string", "special-characters")) == 4


def test_no_two_seeds_are_the_same():
    seeds = {op.body["seed"] for op in firsts({"ingredients": {"seed": 1}})}
    assert len(seeds) == 200 and max(seeds) < 2**31


def test_neighbours_pictures_differ_clearly():
    def pixels(number):
        return zlib.decompress(b64decode(image_url(number).partition(",")[2]).partition(b"IDAT")[2][:-16])

    for number in range(100):
        gaps = [abs(one - other) for one, other in zip(pixels(number), pixels(number + 1), strict=True)]
        assert sum(gaps) / len(gaps) > 25
    assert len({apis.turns_of(op)[-1].media[0].value for op in firsts({"ingredients": {"image": 1}})}) == 200


def test_a_salted_prompt_fills_several_blocks_and_is_owed_no_shared_hit():
    for first, second in groups_with("across-salts", "shared-prefix", prompt_tokens=8):
        assert apis.turns_of(first) == apis.turns_of(second)
        assert len(" ".join(apis.texts_of(first)).split()) > 64
        assert "shared-prefix" not in first.tags + second.tags
