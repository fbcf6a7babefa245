"""One reply beside its scores, or beside a second reply."""

import math

import pytest
from checks.computation.computed import (
    GREEDY,
    RIVAL,
    SCORES,
    WORDS,
    entries,
    entry,
    plain,
    reply,
    reply_of,
    scores,
    scores_of,
)
from msgspec.structs import replace

from loadchaos.checks.computation.comparison import compare, one_choice
from loadchaos.data.exchange import Choice, Logprob
from loadchaos.judge.noise import Floor

SAMPLED = GREEDY | {"temperature": 1}
JSON = GREEDY | {"response_format": {"type": "json_object"}}


def shown(made, again, means=SCORES):
    """For each cause, the positions that are off and by how much."""
    return {each.cause: each.sizes for each in compare(made, again, means, 0.05).deviations}


def beside_scores(decoded, scored, means=SCORES, **how):
    made = reply_of(decoded, **how)
    return shown(made, scores_of(made, scored), means)


def test_scores_reach_every_token_of_a_sampled_reply():
    comparison = compare(reply(2, at=(1, 7), body=SAMPLED), scores(), SCORES, 0.05)
    assert (comparison.tokens, [each.sizes for each in comparison.deviations]) == (8, [{1: 2, 7: 2}])


def test_a_likely_alternative_counts_and_a_rare_one_does_not():
    assert beside_scores([entry("a", rival=-2.5)], [entry("a", rival=-4.5)]) == {"logprobs": {0: 2}}
    assert beside_scores([entry("a", rival=-9)], [entry("a", rival=-14)]) == {}


def test_a_token_that_was_ruled_out_overflows_nothing():
    made = reply_of([entry("a", -9999)], body=SAMPLED)
    comparison = compare(made, scores_of(made, [entry("a")]), SCORES, 0.05)
    assert comparison.largest_shift == 50
    assert math.isfinite(comparison.mismatch.k3)


def test_a_drafted_token_without_a_logprob_is_passed_over():
    assert beside_scores([entry("a"), Logprob(" b", 0.0)], [entry("a"), entry(" b", -2)], body=SAMPLED) == {}


def test_logprobs_with_some_left_out_are_not_lined_up():
    made = reply(body=SAMPLED)
    made.reply.first.logprobs = entries(5)[2:]
    comparison = compare(made, scores(), SCORES, 0.05)
    assert (comparison.tokens, comparison.deviations) == (0, [])


def test_the_scores_of_another_prompt_are_not_compared():
    other = scores(5)
    other.reply.prompt_ids = [7, *other.reply.prompt_ids[1:]]
    assert compare(reply(), other, SCORES, 0.05).tested == ()


def test_a_text_that_is_split_into_other_tokens_is_compared_only_until_then():
    split = scores_of(reply(), entries(5, (*WORDS[:3], " 48", "21")))
    comparison = compare(reply(ids=False), split, SCORES, 0.05)
    assert (comparison.tokens, comparison.deviations) == (3, [])


@pytest.mark.parametrize(
    ("decoded", "expected"),
    [
        (entry("a", -0.1, rival=-2.1), {}),
        (entry("a", -0.01, rival=-9999), {}),
        (entry("a", -9, rival=-11), {"logprobs": {0: 3}}),
        (entry("a", -0.1, rival=-8.1), {"logprobs": {0: 3}}),
    ],
    ids=["all rise alike", "the rival is ruled out", "it fell", "its lead changed"],
)
def test_a_grammar_may_only_raise_all_allowed_tokens_by_one_amount(decoded, expected):
    assert beside_scores([decoded], [entry("a", -6, rival=-8)], body=JSON) == expected


def test_a_grammar_may_force_a_token_that_is_not_the_likeliest():
    forced = [entry("a", -9, rival=-0.1)]
    assert beside_scores(forced, forced, body=JSON) == {}
    assert beside_scores(forced, forced).keys() == {"sampling"}


@pytest.mark.parametrize(
    ("reported", "fields", "is_compared"),
    [
        ("raw", {"temperature": 0.5}, True),
        ("tempered", {"temperature": 1}, True),
        ("tempered", {"temperature": 0.5}, False),
        ("tempered", {"temperature": None}, False),
        ("tempered", {"temperature": 1, "presence_penalty": 1}, False),
        ("tempered", {"temperature": 1, "logit_bias": {"5": 9}}, False),
        ("tempered", {"temperature": 1, "repetition_penalty": 1.3}, False),
        ("truncated", {"temperature": 0.5}, False),
    ],
)
def test_logprobs_that_sampling_has_changed_are_not_held_to_scores(reported, fields, is_compared):
    means = replace(SCORES, reported=reported)
    assert bool(shown(reply(2, body=GREEDY | fields), scores(), means)) == is_compared


def test_truncated_logprobs_may_rise_and_not_fall():
    means, body = replace(SCORES, reported="truncated"), SAMPLED | {"top_k": 1}
    assert shown(reply(0, body=body), scores(2), means) == {}
    assert shown(reply(2, body=body), scores(0), means) == {"logprobs": {3: 2}}


@pytest.mark.parametrize(
    ("fields", "words", "expected"),
    [
        ({"presence_penalty": 2}, (" a", RIVAL), {}),
        ({"presence_penalty": 2}, (" a", " a"), {"penalties": {1: 0.5}}),
        ({"frequency_penalty": 1}, (" a", " a", RIVAL), {}),
        ({"frequency_penalty": 1}, (" a", " a", " a", " a"), {"penalties": {2: 0.5, 3: 1.5}}),
        ({"frequency_penalty": 1}, (" a", RIVAL), {"penalties": {1: 0.5}}),
    ],
)
def test_a_greedy_token_is_the_best_one_after_the_requests_penalties(fields, words, expected):
    usual = entry(" a", -0.2, rival=-1.7)
    listed = [usual if word == " a" else replace(usual, token=RIVAL, logprob=-1.7) for word in words]
    assert beside_scores(listed, listed, body=GREEDY | fields) == expected


@pytest.mark.parametrize(("ignore_eos", "causes"), [(True, set()), (False, {"sampling"})])
def test_only_ignore_eos_may_pass_over_the_end(ignore_eos, causes):
    listed = [Logprob("a", -5, (Logprob("<|im_end|>", -0.01), Logprob("a", -5)))]
    assert beside_scores(listed, listed, body=GREEDY | {"ignore_eos": ignore_eos}).keys() == causes


def test_two_replies_are_not_compared_past_the_first_token_that_differs():
    ours, theirs = entries(), entries(9, at=(4, 5))
    ours[2], theirs[2] = entry(" is", -0.7, rival=-0.7), replace(entry(" is", -0.7, rival=-0.7), token=RIVAL)
    assert shown(reply_of(ours), reply_of(theirs)) == {}


@pytest.mark.parametrize(("rival", "expected"), [(-0.12, {}), (-6.1, {"text": {3: 6}})])
def test_a_reply_without_logprobs_may_part_from_its_repeat_only_at_a_near_tie(rival, expected):
    again = reply_of([entry(word, rival=rival) for word in WORDS], ids=False)
    assert shown(plain("The code is other than that"), again) == expected


def test_two_texts_that_merely_differ_tell_nothing():
    assert shown(plain(), plain("The code is other than that")) == {}


def test_coarse_logits_raise_the_limit_to_their_steps():
    coarse = [Logprob("a", -1.0, (Logprob("a", -1.0), Logprob("b", -1.0), Logprob("c", -3.0)))] * 4
    made, floor = reply_of(coarse), Floor()
    floor.learn(compare(made, scores_of(made, coarse), SCORES, 0.05))
    assert floor.limit == 4


def test_any_one_of_several_choices_is_verified_with_its_own_tokens():
    made = reply(tokens=10)
    made.reply.choices[1] = Choice("No.", token_ids=[1, 2])
    assert [one_choice(made, number).row.tokens for number in (4, 5)] == [8, 2]
    assert one_choice(made, 5).reply.first.content == "No."
