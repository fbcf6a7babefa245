from loadchaos.apis import promises_of
from loadchaos.data.baseline import Baseline
from loadchaos.data.exchange import Row
from loadchaos.plan import hunt
from loadchaos.plan.groups import group
from loadchaos.plan.ingredients import INGREDIENTS
from loadchaos.plan.preview import willing_server
from loadchaos.plan.recipe import first_recipe
from loadchaos.profile.load import load_profile


def hunter(*sets, baseline=None):
    profile = load_profile("hunt", sets, {"seed": 1}, need_url=False).profile
    baseline, coverage = baseline or willing_server("m", 4096), hunt.Coverage()
    usable, omitted = hunt.available(profile, baseline, 10)
    return hunt.Hunter(first_recipe(profile, baseline), profile, usable, coverage, 10), coverage, usable, omitted


def play(recipe, coverage, groups=40):
    ops = [op for index in range(groups) for op in group(recipe, index)]
    for op in ops:
        tokens = promises_of(op).max_tokens or 9
        coverage.end_of(op, Row("k", 1, "w", 0, 0, end=1, outcome="completed", status=200, tokens=tokens, judged=True))
    return ops


def test_rounds_soon_use_every_ingredient():
    hunting, coverage, usable, _ = hunter()
    used = {tag for scope in range(1, 40) for op in play(hunting.next(scope, 10), coverage) for tag in op.tags}
    assert used == set(usable) == set(INGREDIENTS) - {"other-model"}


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
