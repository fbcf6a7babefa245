"""The verdicts that the judge draws from a feature's trials, beside those that `Learned` events state."""

import json

import pytest
from judge.histories import BASELINE, coverage, feed, found, judge_of, probe
from msgspec.structs import replace

from loadchaos.data import events
from loadchaos.data.baseline import Baseline, Feature
from loadchaos.judge.feature_verdicts import weigh
from loadchaos.traffic.features import FEATURES, Attempt, token_probe, trial
from loadchaos.traffic.known import KNOWN

FITS = json.dumps({"code": KNOWN})


def stating(name, support, baseline=BASELINE):
    return replace(baseline, features=baseline.features | {name: Feature(support)})


def replies(name, *texts):
    return [probe(at, at + 0.1, text, op=trial(name, at, BASELINE)[0]) for at, text in enumerate(texts)]


def defiant(number, text):
    return probe(10, 11, text, op=FEATURES["json_schema"].defiance(Attempt(BASELINE, number)))


def support(judge, name, model=""):
    feature = judge.view.baseline.of(model).features.get(name)
    return feature and feature.support


def test_a_later_copy_of_the_baseline_does_not_bring_a_wrong_verdict_back():
    wrong = stating("json_schema", "enforced")
    tried = events.FeatureTried(1, "json_schema", replies("json_schema", *["Hello."] * 6))
    judge = judge_of(tried, events.Learned(2, replace(wrong, context=8192)), baseline=wrong)
    assert (support(judge, "json_schema"), judge.view.baseline.context) == ("accepted", 8192)


@pytest.mark.parametrize(
    ("stated", "name", "texts", "expected"),
    [
        ("enforced", "json_object", ["{}"] * 3, "enforced"),  # Its controls are not there.
        ("accepted", "json_object", ["{}"] * 3, "accepted"),
        ("refused", "json_schema", [], "refused"),
        ("refused", "json_schema", ["Hello."] * 3, "refused"),
        ("enforced", "json_schema", ["Hello."] * 3, "accepted"),
        ("accepted", "regex", [KNOWN], "enforced"),
    ],
)
def test_a_stated_verdict_stands_unless_the_trials_say_otherwise(stated, name, texts, expected):
    baseline = replace(stating(name, stated), constraint_style="guided")
    judge = judge_of(events.FeatureTried(1, name, replies(name, *texts)), baseline=baseline)
    assert support(judge, name) == expected


@pytest.mark.parametrize(("again", "expected"), [(FITS, "enforced"), ("River.", "accepted")])
def test_a_breach_of_the_schema_counts_only_if_it_comes_again(again, expected):
    defiances = [defiant(0, "River."), *(defiant(number, FITS) for number in (1, 2, 3))]
    trials = [*replies("json_schema", FITS, FITS, FITS), *defiances, defiant(0, again), defiant(0, again)]
    assert support(judge_of(events.FeatureTried(1, "json_schema", trials)), "json_schema") == expected


def test_a_verdict_is_that_of_its_own_model_and_api():
    baseline = replace(BASELINE, others={"other": Baseline(model="other")})
    refusal = probe(0, 1, "no stops here", status=400)
    judge = judge_of(events.FeatureTried(1, "stop on messages", [], "other", refusals=[refusal]), baseline=baseline)
    assert judge.view.baseline.of("other").features == {"stop on messages": Feature("refused", "no stops here")}
    assert judge.view.baseline.features == BASELINE.features


def test_one_token_shows_nothing_of_a_feature():
    judge = judge_of(events.FeatureTried(1, "tools", [probe(0, 1, "It", op=token_probe("tools", BASELINE))]))
    assert (support(judge, "tools"), "Not probed" in coverage(judge, "feature tools ").why) == (None, True)


def test_a_token_that_cannot_be_forced_after_all_is_forgotten():
    wrong = replace(stating("logit_bias", "enforced"), forced_token=7, forced_text="sea")
    tried = events.FeatureTried(1, "logit_bias", replies("logit_bias", *["Hello there, friend."] * 3))
    assert judge_of(tried, baseline=wrong).view.baseline.forced_text == ""


def test_trials_beside_a_load_are_overruled_by_those_that_follow_alone():
    beside_load = events.FeatureTried(1, "regex", replies("regex", "Hello."), is_in_doubt=True)
    judge = judge_of(beside_load, baseline=replace(BASELINE, constraint_style="guided"), require=["regex"])
    assert support(judge, "regex") == "accepted"
    feed(judge, events.FeatureTried(2, "regex", replies("regex", KNOWN)))
    assert (support(judge, "regex"), coverage(judge, "The feature regex ").judged, found(judge)) == ("enforced", 1, [])


def test_a_required_feature_that_is_tried_after_the_baseline_is_still_required():
    tried = events.FeatureTried(1, "regex", [], brought_server_down=True)
    assert found(judge_of(tried, require=["regex"])) == [("error", "slo", "require regex")]


def test_coverage_leaves_out_the_styles_of_a_constraint_that_were_ignored():
    ops = [
        trial("regex", 0, replace(BASELINE, constraint_style=style))[0] for style in ("structured_outputs", "guided")
    ]
    tried = events.FeatureTried(3, "regex", [probe(0, 1, "Hello.", op=ops[0]), probe(1, 2, KNOWN, op=ops[1])])
    assert coverage(judge_of(tried), "The feature regex ").judged == 1


def test_trials_side_by_side_keep_their_order_whichever_left_first():
    """The first one's prompt tokens are compared between runs."""
    trials = [probe(2 - number, 3, FITS, op=trial("json_schema", number, BASELINE)[0]) for number in range(3)]
    tried = events.FeatureTried(12, "json_schema", [*trials, *(defiant(number, FITS) for number in range(4))])
    assert weigh(tried, BASELINE).bound == trials
