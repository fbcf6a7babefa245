"""Witnesses of a model that thinks first: what is compared, and what counts as tested."""

import pytest
from checks.computation.computed import PROMPTS, entry, prepared, reply_of, settled, under_load, witnessed
from judge.histories import coverage, feed, found

from loadchaos.data import events
from loadchaos.data.verification import Means
from loadchaos.judge.deviation import deviation

THOUGHT = [" hmm"] * 150
ERROR = [("error", "corruption", "logprobs")]


def thinking(answer="4821", thought=THOUGHT, logprobs=True, hidden=False):
    """An empty answer stands for a reply that its limit cut inside the reasoning."""
    listed = [entry(token, -0.01, rival=-9) for token in ([*thought, "", answer] if answer else thought)]
    made = reply_of(listed, text=answer, logprobs=logprobs, ids=False, finish="stop" if answer else "length")
    made.reply.first.reasoning = "" if hidden else "".join(thought)
    return made


def before_load(right, reasoning="whole"):
    means = Means(hides_tokens=not right().reply.first.reasoning)
    return feed(prepared(right, right, reasoning=reasoning), events.MeansLearned(0, means))


def run(right, replies, reasoning="whole"):
    """References and repeats are `right()`, and the replies under load are given."""
    return settled(under_load(before_load(right, reasoning), replies, reasoning=reasoning), right)


def matching(judge):
    return coverage(judge, "match a second computation")


def rethought(number):
    return [*THOUGHT[:40], f" or{number}", *THOUGHT[: 60 + number]]


def test_a_wrong_answer_after_long_reasoning_shows_in_its_logprobs():
    judge = run(thinking, [thinking(str(1000 + number)) for number in range(PROMPTS)])
    assert found(judge) == ERROR
    assert "at token 152" in judge.findings()[0].seen


def test_a_wrong_token_late_in_the_reasoning_shows_too():
    replies = [thinking(thought=[*THOUGHT[:140], " no", *THOUGHT[141:]]) for _ in range(PROMPTS)]
    assert found(run(thinking, replies)) == ERROR


def test_witnesses_that_end_inside_the_reasoning_are_not_counted_as_tested():
    def cut():
        return thinking("", THOUGHT[:6])

    entry = matching(run(cut, [cut() for _ in range(20)], "cut"))
    assert entry.judged == 0
    assert "only reasoning could be compared" in entry.why
    assert found(run(cut, [thinking("", [" no"] * 6) for _ in range(6)], "cut")) == ERROR


@pytest.mark.parametrize("hidden", [False, True])
def test_where_noise_changes_the_reasoning_the_answer_still_owes_its_facts(hidden):
    def right():
        return thinking(logprobs=False, hidden=hidden)

    def replies(wrong_every):
        answers = ("4821" if number % wrong_every else "1111" for number in range(1, 41))
        return [thinking(answer, rethought(n), False, hidden) for n, answer in enumerate(answers)]

    healthy = run(right, replies(100))
    assert (found(healthy), matching(healthy).judged) == ([], 40)
    assert found(run(right, replies(5))) == [("error", "corruption", "facts")]


def test_a_model_that_gets_a_fact_wrong_now_and_then_with_no_load_is_not_blamed():
    def answering(answer):
        return lambda: thinking(answer, logprobs=False, hidden=True)

    judge = before_load(answering("4821"))
    for number in range(40):
        feed(judge, witnessed(-1 - number, answering("4821" if number % 5 else "1111")(), reasoning="whole"))
    assert found(settled(judge, *[answering("4821")] * 4, answering("1111"))) == []


def test_reasoning_that_runs_out_of_room_has_not_lost_a_fact():
    def right():
        return thinking(logprobs=False, hidden=True)

    judge = run(right, [thinking("", logprobs=False, hidden=True) for _ in range(20)])
    assert [each for each in found(judge) if each[2] == "facts"] == []


def test_logprobs_of_the_answer_alone_are_not_compared_after_other_reasoning():
    reference, other = thinking(), thinking("1111", rethought(1))
    for made in reference, other:
        made.reply.first.logprobs, made.row.tokens = made.reply.first.logprobs[-1:], 1
    assert deviation(reference, other).shift is None
