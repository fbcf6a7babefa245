"""The requests that compute a reply again, and the ids and scores that come back from vLLM and SGLang."""

import json

import pytest
from apis.replies import DONE, STREAMED, WHOLE, chunk, event, read
from checks.computation.computed import GREEDY, PROMPT_IDS, SCORES, reply
from msgspec.structs import replace

from loadchaos.apis import decoder_for, scoring
from loadchaos.apis.sampling import sampling_of
from loadchaos.data.op import Op

SGLANG = replace(SCORES, scoring="logprob_start_len", id_fields=scoring.ID_FIELDS[1])


def ranked(logprob, rank, text):
    return {"logprob": logprob, "rank": rank, "decoded_token": text}


POSITIONS = [
    None,
    {"6": ranked(-3.0, 1, "b")},
    {"7": ranked(-0.5, 1, " c"), "1": ranked(-1.5, 2, " x")},
    {"8": ranked(-9.0, 40, " d"), "2": ranked(-0.1, 1, " y")},
]
OF_THE_PROMPT = {"prompt_token_ids": [5, 6, 7, 8], "prompt_logprobs": POSITIONS}
MESSAGE = {"index": 0, "message": {"content": "."}, "finish_reason": "length"}
DOCUMENTS = {
    "completions": {"id": "c", "choices": [{"index": 0, "text": ".", "finish_reason": "length"} | OF_THE_PROMPT]},
    "chat": {"id": "c", "choices": [MESSAGE]} | OF_THE_PROMPT,
    "generate": {
        "text": ".",
        "meta_info": {
            "prompt_tokens": 4,
            "completion_tokens": 1,
            "finish_reason": {"type": "length"},
            "input_token_logprobs": [[None, 6, "b"], [-0.5, 7, " c"], [-9.0, 8, " d"]],
            "input_top_logprobs": [None, [[-0.5, 7, " c"], [-1.5, 1, " x"]], [[-0.1, 2, " y"], [-9.0, 8, " d"]]],
        },
    },
}


def decoded(api, document, scores_from=2):
    decoder = decoder_for(api, streamed=False, token_limit=1000)
    decoder.scores_from = scores_from
    decoder.feed(document if isinstance(document, bytes) else json.dumps(document).encode())
    return decoder.finish(intact=True)


@pytest.mark.parametrize("api", DOCUMENTS)
def test_each_wire_shape_gives_the_scores_of_the_prompts_end(api):
    got = decoded(api, DOCUMENTS[api])
    assert [(each.token, each.logprob, [top.token for top in each.top]) for each in got.prompt_scores] == [
        (" c", -0.5, [" c", " x"]),
        (" d", -9.0, [" y", " d"]),
    ]
    assert (got.flaws, got.first.finish) == ([], "length")
    assert decoded(api, DOCUMENTS[api], scores_from=0).prompt_scores == []
    assert decoded(api, DOCUMENTS[api], scores_from=9).prompt_scores == []


ODD_VALUES = [None, True, -1, 10**400, 1e308, float("nan"), "", "\ud800", [], [[]], [None], {}, {"x": {}}]


def damaged(value):
    """Each copy of it in which one part is left out, or is another value."""
    yield from ODD_VALUES
    if isinstance(value, dict):
        for key, member in value.items():
            yield {name: each for name, each in value.items() if name != key}
            yield from (value | {key: other} for other in damaged(member))
    elif isinstance(value, list):
        for place, item in enumerate(value):
            yield [*value[:place], *value[place + 1 :]]
            yield from ([*value[:place], other, *value[place + 1 :]] for other in damaged(item))


@pytest.mark.parametrize("api", DOCUMENTS)
def test_malformed_scores_never_raise(api):
    whole = json.dumps(DOCUMENTS[api]).encode()
    for document in [*damaged(DOCUMENTS[api]), *(whole[:end] for end in range(len(whole)))]:
        for score in decoded(api, document).prompt_scores:
            assert isinstance(score.token.encode(), bytes)
            assert score.logprob is None or isinstance(score.logprob, float)


def test_an_error_of_the_native_api_is_an_error():
    assert decoded("generate", {"error": {"message": "too long"}}).error.message == "too long"


def test_vllm_streams_the_ids_with_its_chunks():
    def with_ids(text, ids, **fields):
        return event({"id": "c1", "choices": [{"index": 0, "delta": {"content": text}, "token_ids": ids}]} | fields)

    pieces = [with_ids("", [], prompt_token_ids=[5, 6]), with_ids("a", [7]), with_ids("b", [8]), chunk("stop"), DONE]
    got = read(pieces, STREAMED).reply
    assert (got.prompt_ids, got.first.token_ids, got.flaws) == ([5, 6], [7, 8], [])


def test_sglang_gives_the_ids_beside_the_choices():
    ids = {"sglext": {"input_ids": [5, 6], "output_ids": [[7, 8]]}}
    whole = read([json.dumps({"id": "c", "choices": [MESSAGE]} | ids).encode()], WHOLE)
    streamed = read([chunk(content="ab"), chunk("stop"), event({"id": "c1", "choices": []} | ids), DONE], STREAMED)
    for got in whole.reply, streamed.reply:
        assert (got.prompt_ids, got.first.token_ids, got.flaws) == ([5, 6], [7, 8], [])


def original(**fields):
    made = reply(body=GREEDY | {"model": "base:tuned"} | fields)
    made.op = replace(made.op, headers={"X-Request-Id": "once", "X-Team": "a"})
    return made


def test_vllm_scores_the_ids_under_a_new_salt():
    op = scoring.of_ids(original(), [7, 8], SCORES, "new")
    assert (op.api, op.scores_from, op.headers) == ("completions", 100, {"X-Team": "a"})
    assert op.body == {
        "model": "base:tuned",
        "cache_salt": "new",
        "prompt": [*PROMPT_IDS, 7, 8],
        "max_tokens": 1,
        "prompt_logprobs": 5,
        "return_token_ids": True,
    }


@pytest.mark.parametrize(("cold_field", "start"), [("cache_salt", 99), ("", 0)])
def test_sglang_scores_from_the_start_unless_a_salt_keeps_the_cache_out(cold_field, start):
    op = scoring.of_ids(original(), [7, 8], replace(SGLANG, cold_field=cold_field), "new")
    assert (op.api, op.scores_from, op.body["input_ids"]) == ("generate", 100, [*PROMPT_IDS, 7, 8])
    assert (op.body["logprob_start_len"], op.body["lora_path"]) == (start, "tuned")


def test_a_text_is_scored_as_a_turn_that_goes_on_without_what_rules_tokens_out():
    op = scoring.of_text(original(response_format={"type": "json_object"}), "{}", SCORES, "new")
    assert op.body["messages"] == [*GREEDY["messages"], {"role": "assistant", "content": "{}"}]
    assert op.body["continue_final_message"]
    assert not op.body.keys() & {"response_format", "stream", "temperature"}


def test_a_repeat_keeps_the_sampling_and_asks_for_all_that_shows_the_computation():
    op = scoring.again(original(seed=3).op, SCORES, {"cache_salt": "new"}, streamed=False, wants_usage=True)
    wanted = {"seed": 3, "temperature": 0, "cache_salt": "new", "top_logprobs": 5, "return_token_ids": True}
    assert wanted.items() <= op.body.items()
    assert (bool(op.body.get("stream")), op.headers, op.verify) == (False, {"X-Team": "a"}, False)


@pytest.mark.parametrize(
    ("fields", "is_masked"),
    [
        ({"top_p": 0.5, "stop": ["a"], "presence_penalty": 1}, False),
        ({"response_format": {"type": "json_object"}}, True),
        ({"min_tokens": 5}, True),
        ({"a_field_of_tomorrow": 1}, True),
        ({"repetition_penalty": 1.2}, True),
    ],
)
def test_any_field_that_is_not_understood_may_rule_tokens_out(fields, is_masked):
    assert sampling_of(Op(GREEDY | fields)).is_masked == is_masked


@pytest.mark.parametrize("value", [None, True, "0", [], {}, 10**400, float("nan")])
def test_odd_sampling_values_make_no_request_greedy(value):
    sampling = sampling_of(Op(GREEDY | dict.fromkeys(("temperature", "presence_penalty", "frequency_penalty"), value)))
    assert not (sampling.is_greedy or sampling.is_penalized)
