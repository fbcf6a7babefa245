"""A feature's probe that always fails is a refusal only if the feature is optional and the server lives."""

import pytest
from judge.histories import STREAM, alive, found, judge_of, probe, request

from loadchaos.data import events
from loadchaos.data.baseline import Baseline, Feature

IMAGE = STREAM | {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]}
BIAS = STREAM | {"logit_bias": {"7": 100}}
SCHEMA = STREAM | {"response_format": {"type": "json_schema", "json_schema": {"schema": {}}}}


def failed(at, body):
    return events.Probed(at + 0.1, probe(at, at + 0.1, "Oops", status=500, body=body))


def severities(*history):
    return [severity for severity, _, _ in found(judge_of(*history))]


@pytest.mark.parametrize("pinged", [[], [alive(3)]], ids=["held", "filed"])
@pytest.mark.parametrize(
    ("name", "body", "severity"),
    [("images", IMAGE, "warning"), ("logit_bias", BIAS, "warning"), ("json_schema", SCHEMA, "error")],
)
def test_only_an_optional_feature_is_excused(name, body, severity, pinged):
    assert severities(failed(1, body), failed(2, body), pinged, events.FeatureTried(4, name, [])) == [severity]


def test_two_features_may_be_refused_in_the_same_words():
    images = [failed(1, IMAGE), alive(2), events.FeatureTried(2, "images", [])]
    assert severities(images, failed(3, BIAS), alive(4), events.FeatureTried(4, "logit_bias", [])) == ["warning"]


def test_a_feature_that_fails_only_at_times_is_an_error():
    served = probe(2, 2.1, body=IMAGE)
    assert severities(failed(1, IMAGE), alive(3), events.FeatureTried(4, "images", [served])) == ["error"]


@pytest.mark.parametrize("other", [[failed(0.5, STREAM)], request(0.5, 0.6, "Oops", status=500)], ids=["probe", "load"])
def test_another_request_that_fails_in_the_same_words_is_an_error(other):
    assert severities(other, failed(1, IMAGE), alive(3), events.FeatureTried(4, "images", [])) == ["error"]


def test_a_forced_stop_token_that_fails_is_an_error():
    history = failed(1, BIAS | {"stop_token_ids": [7]}), alive(3), events.FeatureTried(4, "stop_token_ids", [])
    judge = judge_of(*history, baseline=Baseline(features={"logit_bias": Feature("enforced")}))
    assert [severity for severity, _, _ in found(judge)] == ["error"]


def test_a_probe_that_kills_the_server_is_a_crash():
    death = [failed(1, IMAGE), events.Exited(1.2, "exited with status 1"), events.FeatureTried(2, "images", [])]
    assert [each[:2] for each in found(judge_of(death, events.LoadCleared(3, [])))] == [("error", "crash")]
