"""What witnesses make of noise, ignored seeds, faults that have another name, and faults that they cannot prove."""

import pytest
from checks.computation.test_corruption import PROMPTS, confirmed, prepared, race, reply, under_load, witness, witnessed
from judge.histories import BASELINE, asked, coverage, feed, found, judge_of
from msgspec.structs import replace

from loadchaos.checks.computation.corruption import Corruption
from loadchaos.data import events, questions
from loadchaos.data.exchange import Logprob


def own_doubts(judge):
    found(judge)
    return list(judge.find_check(Corruption).doubts(judge.blame.standing()))


def test_a_fault_that_raises_the_limit_and_hides_under_it_is_no_pass():
    shifts = iter([1.5, 1.4, 0.0001] * 50)
    judge = under_load(prepared(lambda: next(shifts)), [reply(next(shifts)) for _ in range(60)])
    assert found(confirmed(judge)) == [("warning", "corruption", "noise")]
    assert "would settle it" in own_doubts(judge)[0]


def test_a_rule_accepts_such_noise():
    references = [events.Referenced(0, witness(n), reply()) for n in range(PROMPTS)]
    gentle = [witnessed(n, reply(1.5), "gentle") for n in range(PROMPTS)]
    assert own_doubts(judge_of(references, *gentle))
    assert not own_doubts(judge_of(references, *gentle, findings=[{"code": "corruption", "mute": "FP8"}]))


def test_a_server_that_varies_as_much_when_idle_is_no_doubt_and_its_logprobs_test_nothing():
    judge = prepared(lambda: 1.5, kind="long")
    feed(judge, *(witnessed(0, reply(1.5 * (n % 2)), "idle", kind="long") for n in range(6)))
    under_load(judge, [reply(1.5) for _ in range(20)], kind="long")
    assert (found(judge), own_doubts(judge), coverage(judge, "match those computed").judged) == ([], [], 0)


def test_the_noise_of_bfloat16_is_no_doubt():
    assert own_doubts(under_load(prepared(lambda: 0.4), [reply(0.6) for _ in range(40)])) == []


def test_a_suspicion_that_stays_open_is_no_pass():
    assert "longer --duration" in own_doubts(under_load(prepared(), race(2.8, lambda: 0.2)))[0]


def test_stories_that_are_noisier_than_facts_are_held_to_their_own_noise():
    def told(number, noise=1.0):
        """The model is sure of the facts in three prompts of four."""
        made, logprob = reply(tokens=("a",)), -1 - 0.2 * noise if number % 4 == 0 else -0.001 - 0.0002 * noise
        made.reply.first.logprobs = [Logprob("a", logprob, (Logprob("a", logprob), Logprob("x", -900)))]
        return made

    judge = judge_of([events.Referenced(0, witness(n), told(n, 0)) for n in range(PROMPTS)])
    feed(judge, *(witnessed(n % PROMPTS, told(n), "gentle") for n in range(24)))
    assert found(confirmed(under_load(judge, [told(n) for n in range(48)]))) == []


def test_a_rare_unlike_replica_gets_as_many_repeats_as_its_rate_calls_for():
    judge = under_load(prepared(baseline=replace(BASELINE, habits=set())), race(2.8, lambda: 0.2, count=400))
    (question,) = (each for each in asked(feed(judge, events.LoadEnded(2)), 2) if hasattr(each, "repeats"))
    assert question.repeats >= 75


def sampled(number):
    made = reply(tokens=("a",), text=f"story {number}")
    made.reply.first.logprobs = [replace(made.reply.first.logprobs[0], token=f"w{number}", logprob=-900)]
    return made


def test_seeds_that_are_ignored_when_idle_raise_no_question():
    judge = prepared(lambda: 1e-4, "seeded", tokens=("a",))
    feed(judge, *(witnessed(n, sampled(n), "idle", kind="seeded") for n in range(3)))
    under_load(judge, [sampled(n) for n in range(12)], kind="seeded")
    assert not [
        each for each in asked(feed(judge, events.LoadEnded(2)), 2) if isinstance(each, questions.IsItRepeatable)
    ]
    assert judge.find_check(Corruption).usable() == []


def test_seeds_that_turn_out_to_be_ignored_do_not_make_the_server_look_unrepeatable():
    numbers = iter(range(1000))
    judge = under_load(prepared(lambda: 1e-4, "seeded", tokens=("a",)), map(sampled, range(12)), kind="seeded")
    assert found(confirmed(judge, lambda: sampled(next(numbers)), "seeded")) == []
    assert list(judge.caveats()) == []


@pytest.mark.parametrize(
    ("inserted", "code"),
    [("<|im_end|> and", "markup-leak"), ("\ufffd\ufffd and", "bad-encoding"), (" and", "corruption")],
)
def test_a_fault_that_a_reply_check_names_is_one_finding(inserted, code):
    # Every third is cut inside what was inserted, where no check of single replies can see it.
    replies = [reply(3, tokens=("48", inserted[: None if number % 3 else 4])) for number in range(12)]
    assert [each[:2] for each in found(confirmed(under_load(prepared(), replies)))] == [("error", code)]


def test_a_named_fault_does_not_hide_a_corruption_beside_it():
    replies = [reply(3, tokens=("48", "<|im_end|> and" if number % 2 else "21")) for number in range(12)]
    assert {each[1] for each in found(confirmed(under_load(prepared(), replies)))} == {"markup-leak", "corruption"}


def test_markup_that_only_streams_have_is_not_a_corruption_too():
    ways = events.SentBothWays(1, [reply(text="one two")] * 2, [reply(text="one <|im_end|> two")] * 2)
    assert [each[:2] for each in found(judge_of(ways, ways))] == [("error", "markup-leak")]


@pytest.mark.parametrize(("place", "severity"), [(0, "error"), (35, "warning")])
def test_without_logprobs_only_texts_that_part_early_rule_out_near_ties(place, severity):
    def told(word="river"):
        words = [f"word{number}" for number in range(40)]
        return reply(text=" ".join([*words[:place], word, *words[place:]]), logprobs=False)

    judge = judge_of([events.Referenced(0, witness(n, "long"), told()) for n in range(PROMPTS)])
    feed(judge, *(witnessed(n % PROMPTS, told(), "gentle", kind="long") for n in range(24)))
    confirmed(under_load(judge, [told("stream") for _ in range(20)], kind="long"), told, "long")
    assert found(judge) == [(severity, "corruption", "text")]
    assert bool(own_doubts(judge)) == (severity == "warning")


def test_two_faults_in_one_load_are_both_confirmed():
    replies = [*(reply(text="48 21") for _ in range(6)), *(reply(3) for _ in range(6))]
    assert {each[::2] for each in found(confirmed(under_load(prepared(), replies)))} == {
        ("error", "detokenizer"),
        ("error", "logprobs"),
    }
