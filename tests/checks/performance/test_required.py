"""`require` blames the server only for a feature that was probed."""

from judge.histories import BASELINE, coverage, found, judge_of, requests
from msgspec.structs import replace

from loadchaos.data import events
from loadchaos.data.baseline import Feature


def learned(support):
    return replace(BASELINE, features={"regex": Feature(support)})


def test_a_feature_that_was_never_probed_is_a_doubt():
    judge = judge_of(requests(30), require=["regex"])
    assert found(judge) == []
    assert [doubt.split(";")[0] for doubt in judge.doubts()] == ["the required feature regex was never probed"]
    assert coverage(judge, "required feature").judged == 0


def test_one_that_is_not_enforced_is_an_error_once():
    judge = judge_of(events.Learned(1, learned("accepted")), baseline=learned("accepted"), require=["regex"])
    assert (found(judge), judge.findings()[0].count) == ([("error", "slo", "require regex")], 1)


def test_a_probe_after_the_baseline_counts():
    works = judge_of(requests(30), events.Learned(2, learned("enforced")), require=["regex"])
    assert (found(works), works.doubts()) == ([], [])
    refused = judge_of(events.Learned(2, learned("refused")), require=["regex"])
    assert found(refused) == [("error", "slo", "require regex")]
