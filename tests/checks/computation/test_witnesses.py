"""What witnesses add: references from before the load, facts, and the habits of a server."""

from itertools import count, cycle
from random import Random

import pytest
from checks.computation.computed import (
    GREEDY,
    PROMPTS,
    REPLICAS,
    RIVAL,
    WORDS,
    doubts,
    entries,
    entry,
    healthy,
    limit_of,
    open_questions,
    plain,
    prepared,
    race,
    reply,
    reply_of,
    settled,
    under_load,
    witness,
    witnessed,
)
from judge.histories import began, closed, coverage, feed, found, judge_of
from msgspec.structs import replace

from loadchaos.data import events

ERROR = [("error", "corruption", "logprobs")]


@pytest.mark.parametrize(
    ("noise", "shift"), [(0.35, 2.8), (0.001, 0.1), (0, 2.8)], ids=["bfloat16", "float32", "exact"]
)
def test_a_race_in_one_witness_of_twenty_is_an_error(noise, shift):
    rng = Random(1)

    def usual():
        return noise * rng.uniform(0.3, 1)

    judge = under_load(prepared(gentle=lambda: reply(usual())), race(shift, usual))
    assert found(settled(judge)) == ERROR


def test_the_noise_of_bfloat16_is_no_doubt():
    judge = settled(under_load(prepared(gentle=lambda: reply(0.4)), healthy(200, 0.6)))
    assert (found(judge), doubts(judge)) == ([], [])


def test_stories_that_are_noisier_than_facts_are_no_fault():
    def told(number, noise=1.0):
        """The model is sure of the facts in three prompts of four."""
        return reply_of([entry("a", -1 - 0.2 * noise if number % 4 == 0 else -0.001 - 0.0002 * noise)])

    judge = judge_of([events.Referenced(0, witness(number), told(number, 0)) for number in range(PROMPTS)])
    feed(judge, *(witnessed(number % PROMPTS, told(number), "gentle") for number in range(24)))
    assert found(settled(under_load(judge, map(told, range(48))), lambda: told(0, 0))) == []


def test_replicas_that_answer_differently_are_not_blamed():
    judge = under_load(prepared(baseline=REPLICAS), race(2.8, every=12))
    assert found(settled(judge, *[reply] * 11, lambda: reply(2.8))) == []
    assert "vary even with no other load" in judge.caveats()[0]


def test_a_witness_is_not_held_to_the_reference_of_another_replica():
    assert found(settled(under_load(prepared(), healthy(20, 12, replica="b")))) == []


def test_new_weights_outdate_the_references():
    judge = feed(prepared(), began(1.5, changes=("weights",)), closed(1.6))
    assert found(settled(under_load(judge, healthy(20, 12, sent_at=1.8)))) == []


def test_one_prompt_that_is_always_a_little_noisy_proves_nothing():
    judge = under_load(prepared(), [reply(0.9 if number % PROMPTS == 0 else 0.1) for number in range(240)])
    assert found(settled(judge)) == []


@pytest.mark.parametrize("shift", [1.5, 12])
def test_a_fault_that_reaches_the_gentle_batches_cannot_hide_under_the_limit(shift):
    shifts = cycle([shift, shift - 0.1, 0.0001])
    judge = prepared(gentle=lambda: reply(next(shifts)))
    assert limit_of(judge) <= 0.6
    assert found(settled(under_load(judge, [reply(next(shifts)) for _ in range(60)]))) == ERROR


def test_damage_that_lasts_is_held_against_the_reference():
    judge = settled(under_load(prepared(), healthy(6, 12)), lambda: reply(12))
    assert found(judge) == ERROR
    (finding,) = judge.findings()
    assert "the damage lasts" in repr(finding)
    assert finding.examples[0].reference.exchange.reply.first.logprobs == entries()


def test_the_finding_names_the_conditions_that_it_needs():
    judge = under_load(prepared(), healthy(100))
    under_load(judge, healthy(4, 3, sent_at=5, cached_tokens=90), manner="retry")
    assert found(settled(judge)) == ERROR
    assert judge.findings()[0].title.endswith("it needs a cache hit and a cancel and retry")


def choosing(word, gap, **how):
    """Its only token is the rival or the code, which is listed `gap` under the rival."""
    listed = entry(" 4821", -0.1 - gap, rival=-0.1)
    return reply_of([replace(listed, token=RIVAL, logprob=-0.1) if word == RIVAL else listed], **how)


@pytest.mark.parametrize(("gap", "causes"), [(0.02, []), (4.01, []), (3.1, ["penalties"])])
def test_a_penalized_reply_may_change_only_at_a_tie(gap, causes):
    body = GREEDY | {"frequency_penalty": 2, "presence_penalty": 2}

    def right():
        return choosing(" 4821", gap, body=body)

    replies = [right() if number % 5 else choosing(RIVAL, gap, body=body) for number in range(60)]
    judge = under_load(prepared(right, lambda: choosing(" 4821", gap + 0.01, body=body), kind="penalized"), replies)
    assert found(settled(judge, right)) == [("error", "corruption", cause) for cause in causes]


def test_a_default_penalty_that_the_references_show_raises_no_question():
    body = {field: value for field, value in GREEDY.items() if field != "repetition_penalty"}

    def penalized():
        return choosing(" 4821", 2, body=body)

    judge = under_load(prepared(penalized, penalized), [penalized() for _ in range(30)])
    assert (open_questions(judge), found(judge)) == ([], [])


def drawn(word=" 4821"):
    top = tuple(entry(each, -0.7) for each in (" 4821", RIVAL))
    listed = [*entries(words=WORDS[:3]), replace(entry(word, -0.7), top=top)]
    return reply_of(listed, body=GREEDY | {"temperature": 1, "seed": 7})


def test_seeds_that_are_lost_under_load():
    judge = under_load(prepared(drawn, drawn, kind="long"), [drawn(RIVAL) for _ in range(8)], kind="long")
    assert found(settled(judge, drawn)) == [("error", "corruption", "seed")]


def test_seeds_that_are_always_ignored_do_not_make_the_server_look_unrepeatable():
    numbers = count()

    def ignored():
        return drawn(f" w{next(numbers)}")

    judge = under_load(prepared(ignored, ignored, kind="long"), [ignored() for _ in range(24)], kind="long")
    assert (found(settled(judge, ignored)), judge.caveats()) == ([], [])


def misread():
    return plain("The code is 4899 for the old harbor")


def test_without_logprobs_a_wrong_fact_shows():
    judge = under_load(prepared(plain, plain), [plain() if number % 5 else misread() for number in range(40)])
    assert found(settled(judge, plain)) == [("error", "corruption", "facts")]


def test_a_model_that_misreads_facts_in_its_references_is_not_held_to_them():
    judge = under_load(prepared(misread, misread), [misread() for _ in range(40)])
    assert (open_questions(judge), found(judge)) == ([], [])


def test_a_model_that_misreads_new_prompts_with_no_load_too_is_not_blamed():
    judge = prepared(plain, plain)
    for number in range(40):
        feed(judge, witnessed(-1 - number, plain() if number % 5 else misread()))
    assert open_questions(judge)
    assert (found(settled(judge, misread)), judge.caveats()) == ([], [])


def told(place, word="river"):
    words = [f"word{number}" for number in range(40)]
    return plain(" ".join([*words[:place], word, *words[place:]]))


@pytest.mark.parametrize(("place", "expected"), [(0, [("error", "corruption", "text")]), (35, [])])
def test_without_logprobs_only_texts_that_part_early_rule_out_near_ties(place, expected):
    def right():
        return told(place)

    replies = [told(place, "stream") if number % 2 else right() for number in range(24)]
    assert found(settled(under_load(prepared(right, right, kind="long"), replies, kind="long"), right)) == expected


def test_without_logprobs_text_that_also_drifts_under_gentle_load_is_no_fault():
    words = cycle(["river", "stream"])
    judge = prepared(lambda: told(2), lambda: told(2, next(words)), kind="long")
    under_load(judge, [told(2, "stream") for _ in range(20)], kind="long")
    assert found(settled(judge, lambda: told(2))) == []


def test_without_logprobs_the_coverage_says_what_would_have_been_seen():
    entry = coverage(under_load(prepared(plain, plain), [plain() for _ in range(9)]), "match a second computation")
    assert (entry.judged, entry.note) == (9, "without usable logprobs, only a changed text would have been seen")


@pytest.mark.parametrize(
    ("inserted", "code"),
    [("<|im_end|> and", "markup-leak"), ("\ufffd\ufffd and", "bad-encoding"), (" and", "corruption")],
)
def test_a_fault_that_a_reply_check_names_is_one_finding(inserted, code):
    replies = [reply(text=f"The code is{inserted} 4821 for the old harbor") for _ in range(6)]
    assert [each[:2] for each in found(settled(under_load(prepared(), replies)))] == [("error", code)]


def test_a_named_fault_does_not_hide_a_corruption_beside_it():
    replies = [reply(text="The code is<|im_end|> 4821 for the old harbor") for _ in range(6)] + healthy(6, 3)
    assert {each[1] for each in found(settled(under_load(prepared(), replies)))} == {"markup-leak", "corruption"}
