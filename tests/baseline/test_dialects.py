"""Settings that a model refuses are found by what it does, whatever it says."""

import pytest
from baseline.test_learning import generate, limit_of, untested
from harness import errors

PAIRED = [{"max_tokens": [2, 60], "ingredients": {"twin": 0.5, "cut-answer": 0.5}}]


def refusing(is_refused, status):
    return lambda request: request.refuse(status, "No.") if is_refused(request.body) else generate(request)


def assert_all_served(summary):
    assert summary.requests.completed and not summary.requests.failed
    assert not errors(summary)


@pytest.mark.parametrize("status", [400, pytest.param(500, marks=pytest.mark.slow)])
def test_a_fixed_temperature_and_a_least_limit_are_kept_to(learn, status):
    def is_refused(body):
        return "temperature" in body or "seed" in body or limit_of(body) < 21

    workloads = [PAIRED[0] | {"ingredients": PAIRED[0]["ingredients"] | {"seed": 1, "one-token": 0.5}}]
    summary, learnt, _ = learn(refusing(is_refused, status), workloads=workloads, load={"requests": 12})
    assert_all_served(summary)
    assert (learnt.dialect.least_limit, set(learnt.dialect.fixed)) == (21, {"temperature", "seed"})
    assert "temperature 0" in untested(summary, "Replies under load match")
    assert "temperature 0" in untested(summary, "A streamed reply agrees")
    assert [each.severity for each in summary.findings if each.code == "server-error"] == ["warning"] * (status == 500)


@pytest.mark.slow
def test_a_server_error_for_the_first_requests_temperature_warns(learn):
    summary, _, _ = learn(refusing(lambda body: "temperature" in body, 500), probes=False)
    assert [(each.severity, each.code) for each in summary.findings] == [("warning", "server-error")]


def test_the_ping_keeps_to_the_least_limit_without_probes_too(learn):
    summary, _, _ = learn(refusing(lambda body: limit_of(body) < 16, 422), probes=False)
    assert_all_served(summary)


def test_a_failure_that_does_not_come_again_is_no_dialect(learn):
    failed = []

    def is_refused(body):
        if "seed" in body and not failed:
            failed.append(body)
            return True
        return False

    summary, learnt, _ = learn(refusing(is_refused, 500))
    assert (learnt.dialects, [each.code for each in errors(summary)]) == ({}, ["server-error"])


def test_a_server_error_for_a_limit_of_one_alone_is_a_defect(learn):
    summary, learnt, _ = learn(refusing(lambda body: limit_of(body) == 1, 500))
    assert (learnt.dialects, [each.code for each in errors(summary)]) == ({}, ["server-error"])


def test_stop_token_ids_is_not_refused_with_the_bias(learn):
    _, learnt, _ = learn(refusing(lambda body: "logit_bias" in body, 400), require=["stop_token_ids"])
    assert (learnt.features["logit_bias"].support, learnt.features["stop_token_ids"].support) == ("refused", "accepted")


@pytest.mark.parametrize("status", [500, pytest.param(503, marks=pytest.mark.slow)])
def test_an_optional_feature_that_always_fails_is_refused(learn, status):
    workloads = [{"ingredients": {"image": 0.5, "logit-bias": 0.5}}]
    answer = refusing(lambda body: "image_url" in str(body) or "logit_bias" in body, status)
    summary, learnt, _ = learn(answer, workloads=workloads)
    assert_all_served(summary)
    assert learnt.refuses("images") and learnt.refuses("logit_bias")
