"""A Completions request with several prompts is owed `n` choices for each."""

import json

import pytest
from apis.replies import DONE, event, read

from loadchaos.checks.reply.verdict import judge
from loadchaos.data.baseline import Baseline, Feature
from loadchaos.data.op import Op

TWO = ["One cold night", "One warm day"]


def causes(body, choices, *, text=" it began to rain", tokens=4, enforces_n=True):
    op = Op({"max_tokens": 4} | body, api="completions")
    parts = [{"index": index, "text": text, "finish_reason": "length"} for index in range(choices)]
    usage = {"prompt_tokens": 6, "completion_tokens": tokens * choices, "total_tokens": 6 + tokens * choices}
    if body.get("stream"):
        pieces = [*(event({"choices": [part]}) for part in parts), event({"choices": [], "usage": usage}), DONE]
    else:
        pieces = [json.dumps({"choices": parts, "usage": usage}).encode()]
    baseline = Baseline(features={"n": Feature("enforced" if enforces_n else "accepted")})
    return [symptom.cause for symptom in judge(read(pieces, op), baseline).symptoms]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "owed"),
    [
        ({"prompt": TWO}, 2),
        ({"prompt": TWO, "n": 3}, 6),
        ({"prompt": [[5, 6], [7], [8, 9]]}, 3),
        ({"prompt": [5, 6, 7]}, 1),
        ({"prompt": [5, "cold night", 7]}, 1),
    ],
)
def test_each_prompt_is_owed_its_choices(body, owed, stream):
    body = body | {"stream": stream}
    assert causes(body, owed) == []
    assert causes(body, owed + 1) == ["index"]
    assert causes(body, owed, text=" it began to rain" * 2, tokens=8) == ["max-tokens"]


def test_a_server_may_ignore_n_but_not_a_prompt():
    assert causes({"prompt": TWO, "n": 3}, 2, enforces_n=False) == []
    assert causes({"prompt": TWO, "n": 3}, 1, enforces_n=False) == ["index"]
    assert causes({"prompt": TWO, "n": 3}, 2) == ["index"]


def test_an_echoed_prompt_is_not_generated_text():
    assert causes({"prompt": TWO, "echo": True}, 2, text="One cold night, " * 5 + "it began to rain") == []


def test_candidates_that_are_not_returned_are_counted():
    assert causes({"prompt": TWO, "best_of": 3}, 2, tokens=12) == []
    assert causes({"prompt": TWO, "best_of": 3}, 2, tokens=14) == ["max-tokens"]
