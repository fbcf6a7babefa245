"""A run of `!` is what NaN logits give, and a model may write one too. It is an error only with evidence."""

import pytest
from checks.reply.test_replies import BASELINE, FORCED, FORMAT, MARKER, after, asking, said
from judge.histories import STREAM, exchange, feed, found, judge_of
from judge.histories import ended as ended_event
from judge.histories import sent as sent_event

from loadchaos.checks.reply.verdict import judge
from loadchaos.data import events
from loadchaos.data.exchange import Choice, Scores
from loadchaos.data.op import Op
from loadchaos.traffic.known import COUNTING_TASK

RUN = "!" * 30
YAHOO, PROSE = f"Mosh!  Yahhoo{RUN}", " ".join(f"word{number}" for number in range(30))
STORY = asking(f"Ticket {MARKER}. Tell a story.")


def with_scores(scores):
    return said(body={"logprobs": True}, tokens=34, choices={0: Choice(YAHOO, finish="stop", scores=scores)})


@pytest.mark.parametrize(
    ("made", "confidence"),
    [
        (said(YAHOO, "length", body=STORY | {"max_tokens": 34}), "control"),
        (said(RUN, tokens=30, body=asking("Write 30 exclamation marks.")), "control"),
        (said(RUN, tokens=30, body=asking("Schreibe dreißig Ausrufezeichen.")), "control"),
        (said('{"code": "' + RUN, "length", body=FORMAT | {"max_tokens": 34}), "control"),
        (with_scores(Scores(34, YAHOO)), "control"),
        (with_scores(Scores(34, YAHOO, unscored=30)), "certain"),
        (said('{"code": ' + RUN, "length", body=FORMAT | {"max_tokens": 34}), "certain"),
        (said(" cat" + RUN, "length", body=FORCED | {"max_tokens": 31}), "certain"),
        (said(RUN, tokens=30, body=asking(COUNTING_TASK)), "certain"),
        (said(RUN, tokens=30, body=STORY), "certain"),
    ],
)
def test_one_reply_is_an_error_only_if_no_model_could_have_written_it(made, confidence):
    assert [(each.cause, each.confidence) for each in judge(made, BASELINE).symptoms] == [("bangs", confidence)]


@pytest.mark.parametrize(
    ("earlier", "start", "temperature", "confidence"),
    [
        ("Once upon a time there was", "Once", 0, "certain"),
        ("Once upon a time there was", "Once", 1, "control"),
        ("Long ago there was a king", "Once", 0, "control"),
        ("Wow! That is a long story", "Wow", 0, "control"),
        ("Once upon a time there was a king", "Once upon a time", 0, "control"),
    ],
)
def test_the_same_greedy_request_is_a_control(earlier, start, temperature, confidence):
    body = STORY | {"temperature": temperature}
    pair = after(said(earlier, body=body), said(start + RUN, "length", body=body | {"max_tokens": 34}))
    assert [(each.cause, each.confidence) for each in judge(*pair).symptoms] == [("bangs", confidence)]


@pytest.mark.parametrize(("bad", "expected"), [(range(0, 30, 5), "error"), (range(0, 300, 50), "warning")])
def test_runs_that_come_only_beside_one_kind_of_request_are_an_error(bad, expected):
    run = judge_of()
    neighbour = exchange(0, 30, PROSE, op=Op(STREAM, name="a", workload="json", tags=("json-schema",)))
    feed(run, sent_event(neighbour), ended_event(neighbour))
    for number in range(300):
        op = Op(STREAM, name="a", workload="chat", tags=("plain",))
        made = exchange(number, number + 0.5, YAHOO if number in bad else PROSE, op=op)
        feed(run, sent_event(made), ended_event(made))
    assert found(feed(run, events.LoadEnded(300))) == [(expected, "degenerate", "bangs")]


def severity_after(replies, kind="chat"):
    """Each reply is the length of its prompt, whether it turns into `!`, and its ingredients."""
    run = judge_of(workloads=[{"name": "chat", "kind": kind} | ({"body": STREAM} if kind == "custom" else {})])
    for number, (prompt_tokens, is_bad, *tags) in enumerate(replies):
        op = Op(STREAM, name="a", workload="chat", tags=tuple(tags))
        made = exchange(number, number + 0.5, YAHOO if is_bad else PROSE, op=op, prompt_tokens=prompt_tokens)
        feed(run, sent_event(made), ended_event(made))
    ((severity, _, _),) = found(feed(run, events.LoadEnded(len(replies))))
    return severity


SWEEP = [(tokens, tokens > 4000) for tokens in range(1, 8000, 1000)]


def test_most_replies_past_some_length_or_with_some_ingredient_are_an_error():
    assert severity_after(SWEEP) == "error"
    assert severity_after([(50, True)] * 3) == "error"
    assert severity_after([(50, False)] * 60 + [(50, True, "image")] * 3) == "error"


def test_a_few_among_many_are_the_models_own():
    assert severity_after([(50 + number, number % 20 == 0) for number in range(101)]) == "warning"
    assert severity_after(SWEEP[:6]) == "warning"


def test_the_users_prompts_may_ask_for_it_unless_only_the_long_ones_get_it():
    assert severity_after([(50, True)] * 30, "custom") == "warning"
    assert severity_after([(5000, True)] * 30, "custom") == "warning"
    assert severity_after([(10, False), (50, True)] * 15, "custom") == "warning"
    assert severity_after(SWEEP, "custom") == "error"
