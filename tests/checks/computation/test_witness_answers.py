"""Witnesses of a model that thinks first: what is compared, and what counts as tested."""

import pytest
from judge.histories import STREAM, asked, coverage, feed, found, judge_of, probe, sent
from msgspec.structs import replace

from loadchaos.data import events, questions
from loadchaos.data.events import Witness
from loadchaos.data.exchange import Logprob
from loadchaos.data.op import Op
from loadchaos.judge.deviation import deviation

PROMPTS = 6
THOUGHT = [" hmm"] * 150


def thinking(answer="4821", thought=THOUGHT, logprobs=True, hidden=False):
    """An empty answer stands for a reply that its limit cut inside the reasoning."""
    tokens = [*thought, "", answer] if answer else thought
    made = probe(1, 1.01, "x", tokens=len(tokens), prompt_tokens=100, op=Op(STREAM | {"max_tokens": 999}))
    made.op = replace(made.op, all_logprobs=True)
    choice = made.reply.first
    choice.content, choice.finish = answer, "stop" if answer else "length"
    choice.reasoning = "" if hidden else "".join(thought)
    for token in tokens if logprobs else ():
        choice.logprobs.append(Logprob(token, -0.01, (Logprob(token, -0.01), Logprob("x", -9))))
    return made


def witness(number, reasoning="whole"):
    return Witness(number, "facts", Op(STREAM), ("4821",), reasoning=reasoning)


def witnessed(number, made, company="load", reasoning="whole"):
    response, end = events.Response.of(made, raw=False), events.Ended(made.row.end, made.row)
    return [
        sent(made),
        end,
        events.Witnessed(end.at, witness(number, reasoning), "cold", company, made.row.key, response),
    ]


def run(right, replies, reasoning="whole", new_prompt=None):
    """References and repeats are `right()`, and the replies under load are given."""
    judge = judge_of([events.Referenced(0, witness(n, reasoning), right()) for n in range(PROMPTS)])
    for number in range(PROMPTS):
        feed(judge, witnessed(number, right(), "gentle", reasoning))
    for number, made in enumerate(replies):
        feed(judge, witnessed(number % PROMPTS, made, reasoning=reasoning))
    for question in asked(feed(judge, events.LoadEnded(2)), 2):
        if isinstance(question, questions.IsItRepeatable):
            for number in range(question.repeats + 3):
                feed(judge, witnessed(question.sent[number % 3][0].id, right(), "alone", reasoning))
            for number in range(question.new_prompts):
                made = new_prompt(number) if new_prompt else right()
                feed(judge, witnessed(-1 - number, made, "alone", reasoning))
            feed(judge, events.RepeatsEnded(3))
    return judge


def matching(judge):
    return coverage(judge, "match those computed")


def rethought(number):
    return [*THOUGHT[:40], f" or{number}", *THOUGHT[:60]]


def test_a_wrong_answer_after_long_reasoning_shows_in_its_logprobs():
    judge = run(thinking, [thinking(str(1000 + number)) for number in range(PROMPTS)])
    assert found(judge) == [("error", "corruption", "logprobs")]
    assert "at token 152" in judge.findings()[0].seen


def test_a_wrong_token_late_in_the_reasoning_shows_too():
    judge = run(thinking, [thinking(thought=[*THOUGHT[:140], " no", *THOUGHT[141:]]) for _ in range(PROMPTS)])
    assert found(judge) == [("error", "corruption", "logprobs")]


def test_witnesses_that_end_inside_the_reasoning_are_not_counted_as_tested():
    def cut():
        return thinking("", THOUGHT[:6])

    entry = matching(run(cut, [cut() for _ in range(20)], "cut"))
    assert entry.judged == 0
    assert "only the reasoning of 20" in entry.why
    assert found(run(cut, [thinking("", [" no"] * 6) for _ in range(6)], "cut")) == [
        ("error", "corruption", "logprobs")
    ]


@pytest.mark.parametrize("hidden", [False, True])
def test_where_noise_changes_the_reasoning_the_answer_still_owes_its_facts(hidden):
    def right():
        return thinking(logprobs=False, hidden=hidden)

    def under_load(wrong_every):
        answers = ("4821" if number % wrong_every else "1111" for number in range(1, 41))
        return [thinking(answer, rethought(n), False, hidden) for n, answer in enumerate(answers)]

    healthy = run(right, under_load(100))
    assert [each for each in found(healthy) if each[0] == "error"] == []
    assert matching(healthy).judged == 40
    assert found(run(right, under_load(5))) == [("error", "corruption", "facts")]


def test_a_model_that_also_gets_new_facts_wrong_with_no_load_is_not_blamed():
    def answering(number):
        return thinking("4821" if number % 5 else "1111", logprobs=False, hidden=True)

    judge = run(lambda: answering(1), [answering(number) for number in range(40)], new_prompt=answering)
    assert found(judge) == []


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
