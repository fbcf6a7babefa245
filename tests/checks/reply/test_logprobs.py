"""Logprobs and token ids, from the bytes of a reply to the verdict."""

import json
import re

import pytest
from apis.replies import DONE, event, read

from loadchaos.checks.reply.verdict import judge
from loadchaos.data.baseline import Baseline, Feature
from loadchaos.data.op import Op

BASELINE = Baseline(features={"logprobs": Feature("enforced")})
TOKENS = re.findall(r" ?\S+", "The old boat came home to the mill, and the rain fell on the green hill near the town.")
LONG = [f" word{number}" for number in range(300)]
IDS = [100 + TOKENS.index(token) for token in TOKENS]


def entry(token, logprob=-0.5):
    return {"token": token, "logprob": logprob, "top_logprobs": []}


def scored(tokens, logprob=-0.5):
    return [(token, [entry(token, logprob)]) for token in tokens]


def found(steps, *, stream=False, tokens=None, ids=None, field="content", last=None, **body):
    """Each step is the text that one token adds, and its entries."""
    op = Op({"messages": [], "max_tokens": 400, "logprobs": True, "stream": stream} | body)
    count = tokens or len(steps)
    end = {"usage": {"prompt_tokens": 9, "completion_tokens": count, "total_tokens": 9 + count}} | (last or {})

    def choice(key, text, entries, **more):
        return {"choices": [{key: {field: text}, "logprobs": {"content": entries} if entries else None} | more]}

    if stream:
        pieces = [event(choice("delta", *step)) for step in steps]
        pieces += [event(choice("delta", "", [], finish_reason="stop", token_ids=ids) | end), DONE]
    else:
        text, entries = "".join(text for text, _ in steps), [each for _, listed in steps for each in listed]
        pieces = [json.dumps(choice("message", text, entries, finish_reason="stop", token_ids=ids) | end).encode()]
    return [f"{each.cause} {each.confidence}" for each in judge(read(pieces, op), BASELINE).symptoms]


def every_second(steps):
    return [(text, entries if at % 2 else []) for at, (text, entries) in enumerate(steps)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        (scored(TOKENS, 3.5), "logprob-positive"),
        (scored(LONG) + scored([" end"], 0.2), "logprob-positive"),
        ([(token, [entry(token) | {"top_logprobs": [entry("x", 2)]}]) for token in TOKENS], "logprob-positive"),
        (scored(TOKENS[:9]) + scored(TOKENS[9:], None), "logprob-null"),
        (every_second(scored(TOKENS)), "logprobs-text"),
        (every_second(scored([*TOKENS, " é"])), "logprobs-text"),
        (scored(LONG[:150]) + [(token, []) for token in LONG[150:]], "logprobs-text"),
        ([(token, [entry(other)]) for token, other in zip(TOKENS, TOKENS[::-1], strict=True)], "logprobs-text"),
        ([("", [entry("So ")]), *scored(TOKENS)], "logprobs-text"),
        ([*scored(TOKENS[:5]), ("", [entry(" soon")]), *scored(TOKENS[5:])], "logprobs-text"),
        ([*scored(TOKENS), ("", [entry(" End")])], "logprobs-text"),
        ([(token, [entry(" x")]) for token in TOKENS], "logprobs-text"),
        ([(token, entries * 2) for token, entries in scored(TOKENS)], "logprobs-count"),
        ([("".join(LONG[:40]), [entry("".join(LONG[at : at + 10])) for at in range(0, 40, 10)])] + [("", [])] * 39,
         "logprobs-count"),
    ],
)  # fmt: skip
def test_wrong_logprobs_are_an_error(steps, cause, stream):
    assert found(steps, stream=stream) == [f"{cause} certain"]


def test_a_broken_character_that_the_tokens_spell_is_one_fault():
    steps = [*scored(TOKENS), (" рек\ufffd", [entry(" река")]), *scored([" flows", "."])]
    assert found(steps) == ["replaced certain"]


def test_no_logprobs_at_all_may_be_a_dialect_only_in_a_stream():
    steps = [(token, []) for token in TOKENS]
    assert found(steps) == ["logprobs-absent certain"]
    assert found(steps, stream=True) == ["logprobs-absent control"]
    assert found(steps, logprobs=False) == []


def test_drafted_tokens_that_a_stream_leaves_out_only_warn():
    assert found(every_second(scored(TOKENS)), stream=True, last={"timings": {"draft_n": 8}}) == ["logprobs-text hint"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("steps", "body"),
    [
        (scored(LONG), {}),
        (scored(TOKENS, 1e-6), {}),
        ([*scored(TOKENS), ("", [entry("<|im_end|>")])], {}),
        ([*scored(TOKENS[:5]), ("", [entry("<|im_end|>")]), *scored(TOKENS[5:])], {"ignore_eos": True}),
        ([(token, [entry(token.replace(" ", "Ġ"))]) for token in TOKENS], {}),
        ([(token, [entry(f"token_id:{len(token)}")]) for token in TOKENS], {}),
        ([*scored(TOKENS), ("", [entry("bytes:\\xe6")]), ("", [entry("\ufffd")]), ("桥", [entry("")])], {}),
        ([*scored(TOKENS), *[("", []), ("", []), ("桥", [entry("桥")])] * 30], {"frequency_penalty": 0}),
        ([*scored(TOKENS), (" ne", [])], {"stop": ["xt "]}),
        ([*scored(TOKENS), ("", [entry(" next")])], {"stop": [" next"]}),
        ([("", [entry("```json")]), *scored(['{"a":', " 1}"])], {"response_format": {"type": "json_object"}}),
    ],
)
def test_the_ways_of_healthy_servers_pass(steps, body, stream):
    assert set(found(steps, stream=stream, **body)) <= {"loop control"}


@pytest.mark.parametrize(("end", "wanted"), [([], ["stop-at-limit certain"]), (["<|im_end|>"], []), ([""], [])])
def test_a_reply_that_says_stop_at_its_limit_ends_in_an_end_token(end, wanted):
    steps = scored(TOKENS[:7]) + [("", [entry(token)]) for token in end]
    assert found(steps, max_tokens=len(steps)) == wanted


def test_reasoning_may_have_no_logprobs():
    usage = {"completion_tokens": 319, "completion_tokens_details": {"reasoning_tokens": 300}}
    assert found(scored(TOKENS), last={"usage": usage}) == []
    assert found([(token, []) for token in LONG], field="reasoning", stop=["."]) == []


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("ids", "is_wrong"),
    [
        (IDS, False),
        (IDS[::2], True),
        (IDS * 2, True),
        ([7] * len(IDS), True),
        ([-1, *IDS[1:]], True),
        (list(range(len(IDS))), True),
        (IDS[1:] + IDS[:1], True),
    ],
)
def test_token_ids_agree_with_usage_and_with_the_tokens(ids, is_wrong, stream):
    assert found(scored(TOKENS), stream=stream, ids=ids) == (["token-ids certain"] if is_wrong else [])
