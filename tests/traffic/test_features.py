import pytest

from loadchaos import apis
from loadchaos.campaigns.preview import willing_server
from loadchaos.data.exchange import Call, Choice, Exchange, Logprob, Reply, Row
from loadchaos.traffic.features import FEATURES, features_of, trial
from loadchaos.traffic.known import KNOWN

SERVER = willing_server("m", 4096)
CHATTER = Choice("Hello there, it is a fine day to be out on the water.", finish="stop")
WORKING = {
    "json_object": [Choice('{"a"', finish="length")],
    "json_schema": [Choice(f'{{"code": "{KNOWN}"}}', finish="stop")],
    "tools": [Choice(calls=[Call("1", "get_time", "{}")])],
    "tool_required": [Choice(calls=[Call("1", "get_time", "{}")])],
    "tool_named": [Choice(calls=[Call("1", "get_weather", "{}")])],
    "stop": [Choice("Th", finish="stop")],
    "ignore_eos": [Choice("Yes yes", finish="length")],
    "logit_bias": [Choice("fig" + " fig" * 7, finish="length")],
    "n": [CHATTER, CHATTER],
    "logprobs": [Choice("Hi", logprobs=[Logprob("Hi", -0.1)])],
    "regex": [Choice(KNOWN)],
}


def works(name, *choices):
    reply = Reply(choices=dict(enumerate(choices)))
    return FEATURES[name].works(Exchange(trial(name, 0, SERVER)[0], Row("p", 0, "", 0, 0), reply))


@pytest.mark.parametrize("name", WORKING)
def test_a_feature_is_told_from_ordinary_text(name):
    assert (works(name, *WORKING[name]), works(name, CHATTER)) == (True, False)


@pytest.mark.parametrize("name", ["json_object", "json_schema", "tool_required", "tool_named", "strict"])
def test_a_reply_that_was_cut_before_any_output_shows_nothing(name):
    assert works(name, Choice(finish="length")) is None


def test_strict_needs_arguments_that_fit():
    calls = (Call("1", "get_time", f'{{"code": "{code}"}}') for code in (KNOWN, 7))
    assert [works("strict", Choice(calls=[call])) for call in calls] == [True, False]


@pytest.mark.parametrize("name", ["json_schema", "tool_required", "tool_named", "stop", "n", "grammar", "choice"])
def test_a_trial_uses_its_feature_and_its_control_does_not(name):
    op, control = trial(name, 0, SERVER)
    assert name in features_of(op)
    assert control is None or name not in features_of(control)


@pytest.mark.parametrize("name", [name for name, feature in FEATURES.items() if feature.tries])
def test_every_trial_has_a_limit(name):
    assert apis.promises_of(trial(name, 1, SERVER)[0]).max_tokens
