"""One request with response_format and without."""

import pytest

from loadchaos.check.reply import twin
from loadchaos.data.exchange import Choice, Exchange, Reply, Row
from loadchaos.data.op import Op

MODELS_OWN = {"stop_token_ids": [7]}
FORCED = MODELS_OWN | {"logit_bias": {"7": 100}}
LONG = '{"story": "' + "and then more " * 40


def completed(body, text, finish):
    row = Row("1.0.a", 1, "structured", 0, 0, status=200, outcome="completed")
    return Exchange(Op({"messages": []} | body), row, Reply("1", {0: Choice(text, finish=finish)}))


def symptom(stop, text):
    formatted = completed(stop | {"response_format": {"type": "json_object"}}, text, "length")
    return twin.compare(formatted, completed(stop, "", "stop"))


@pytest.mark.parametrize("stop", [MODELS_OWN, FORCED])
@pytest.mark.parametrize("text", ["", '{"season": "green",', '{"done": true}', '{"done": true}\n'])
def test_a_limit_that_came_before_the_chance_to_stop_is_no_runaway(stop, text):
    assert symptom(stop, text) is None


def test_a_forced_stop_that_the_grammar_never_allowed_is_no_runaway():
    assert symptom(FORCED, LONG) is None


@pytest.mark.parametrize(("stop", "text"), [(FORCED, '{"done": true}' + " " * 20), (MODELS_OWN, LONG)])
def test_a_reply_that_had_the_chance_and_went_on_is_one(stop, text):
    assert symptom(stop, text).code == "runaway"
