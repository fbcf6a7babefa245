"""poisoned, the controls that decide between model and server, server-log and slo."""

import pytest
from judge.histories import STREAM, alive, asked, coverage, feed, found, judge_of, probe, request, requests

from loadchaos.apis import texts_of
from loadchaos.checks.reply.control_trials import uncached
from loadchaos.data import events, histogram
from loadchaos.data.op import Expect, Op
from loadchaos.data.record import Run, TimeSlice
from loadchaos.data.tally import Tally

BANGS, LEAKED = "!" * 30, "one </think> two"


def canaries(*texts, **options):
    first, *again = (probe(5 + n, 5.1 + n, text, **options) for n, text in enumerate(texts))
    repeated = events.CanaryRepeated(20, again, "2, 3")
    return [events.CanaryAsked(5.1, first, "2, 3"), repeated, events.CanariesEnded(21), events.LoadCleared(22)]


def test_a_canary_that_is_wrong_every_time_is_a_poisoning():
    assert found(judge_of(canaries(*[BANGS] * 7))) == [("error", "poisoned", "degenerate")]


def test_one_bad_canary_is_that_replys_fault_and_another_answer_is_none():
    assert found(judge_of(canaries(BANGS, "1, 2, 3"))) == [("error", "degenerate", "bangs")]
    assert found(judge_of(canaries("one, two", "1, 2, 3"))) == []


def controlled(alone, prompts=40):
    """Half of 40 requests leak markup under load. `alone` gives the replies to the controls, while it lasts."""
    bodies = [STREAM | {"messages": [{"role": "user", "content": f"Prompt {n % prompts}"}]} for n in range(40)]
    load = [request(1, 2, LEAKED if n % 2 else "fine", body=body) for n, body in enumerate(bodies)]
    judge = judge_of(*load, events.LoadEnded(3))
    return send_controls(judge, alone)


def send_controls(judge, alone):
    (question,) = asked(judge, 4)
    feed(judge, events.ControlsBegan(4, question.code, question.cause, question.count, question.peers))
    for text in alone:
        if judge.blame.controls.still_needed()[0]:
            feed(judge, events.SentAlone(5, probe(4, 5, text)))
    return feed(judge, events.ControlsEnded(6)), question


@pytest.mark.parametrize(
    ("alone", "severity"),
    [
        (["fine"] * 99, "error"),
        ([LEAKED] + ["fine"] * 99, "error"),
        ([LEAKED, "fine"] * 50, "warning"),
        (["fine"], "warning"),
    ],
    ids=["only under load", "once alone", "as often alone", "too few controls"],
)
def test_what_a_model_could_do_is_an_error_only_if_it_is_rarer_with_no_other_load(alone, severity):
    judge, _ = controlled(alone)
    assert (asked(judge, 7), found(judge)) == ([], [(severity, "markup-leak", "content")])


def test_a_refusal_that_does_not_recur_alone_is_an_error_but_is_not_put_down_to_load():
    judge = judge_of(*requests(10), request(1, 2, "not a dictionary", status=400), alive(2.9), events.LoadEnded(3))
    judge, _ = send_controls(judge, ["fine"] * 9)
    (case,) = judge.blame.ledger.entries.values()
    assert case.severity == "error"
    assert case.finding.control.endswith("0 of 2 with no other load: the server took the same request, so it is valid.")


def test_controls_that_ran_out_of_time_go_on_after_the_next_round_and_add_up():
    judge, first = controlled(["fine"] * 9)
    assert found(judge) == [("warning", "markup-leak", "content")]
    feed(judge, events.RoundBegan(3, 2, "hunt"), events.LoadEnded(3))
    judge, second = send_controls(judge, ["fine"] * 9)
    assert second.ops[0] == first.ops[9]
    assert found(judge) == [("error", "markup-leak", "content")]


def test_controls_of_any_kind_do_not_count_once_the_fault_is_tied_to_one_kind():
    def load(count, text, *tags):
        return [request(1, 2, text, op=Op(STREAM, name="a", workload="chat", tags=tags)) for _ in range(count)]

    judge = judge_of(*load(30, "fine", "plain"), *load(7, LEAKED, "plain", "long-prompt"), events.LoadEnded(3))
    judge, _ = send_controls(judge, ["fine"] * 9)
    feed(judge, events.RoundBegan(3, 2, "hunt"), *load(6, LEAKED, "plain", "long-prompt"), events.LoadEnded(3))
    feed(judge, events.ControlsBegan(4, "markup-leak", "content", 13, 13))
    feed(judge, events.SentAlone(5, probe(4, 5, "fine")), events.ControlsEnded(6))
    assert found(judge) == [("warning", "markup-leak", "content")]


def test_a_control_that_is_refused_is_not_a_clean_one():
    judge, _ = controlled([])
    feed(judge, events.ControlsBegan(4, "markup-leak", "content", 20, 40))
    too_long = Op(STREAM, name="a", expect=Expect(may_refuse="too-long"))
    for _ in range(30):
        feed(judge, events.SentAlone(5, probe(4, 5, "over the context length", status=400, op=too_long)))
    assert found(feed(judge, events.ControlsEnded(6))) == [("warning", "markup-leak", "content")]


def test_one_prompt_with_more_or_less_padding_is_sent_again_as_it_is():
    bodies = [STREAM | {"messages": [{"role": "user", "content": "Count." + " river" * n}]} for n in range(1, 9)]
    judge = judge_of(*(request(1, 2, LEAKED, body=body) for body in bodies), events.LoadEnded(3))
    assert [question.is_fresh for question in asked(judge, 4)] == [False]


def test_controls_get_prompts_that_no_cache_holds_unless_one_prompt_is_all_that_fails():
    (_, varied), (_, fixed) = controlled([]), controlled([], prompts=2)
    assert (varied.is_fresh, fixed.is_fresh) == (True, False)
    assert len({texts_of(uncached(varied.ops[0]))[0].split()[0] for _ in range(5)}) > 1


def traceback(exception, file="core.py"):
    return events.Logged(2, events.LogEntry("traceback", f"{exception} in f", f"{exception}: 3", "…", (file,)))


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ([traceback("KeyError")], ["error"]),
        ([traceback("KeyError", "tool_parser.py")], ["warning"]),
        ([traceback("CancelledError")], []),
        ([events.RoundBegan(1, 2, sends_invalid=True), traceback("ValueError")], []),
        ([events.Disturbed(1), traceback("KeyError")], []),
    ],
)
def test_which_tracebacks_count(history, expected):
    assert [severity for severity, code, _ in found(judge_of(history, alive(9))) if code == "server-log"] == expected


def measured(ttft_s, lag_s=0.001):
    tally, lag = Tally(completed=1), {}
    histogram.record(tally.ttft, [ttft_s])
    histogram.record(lag, [lag_s])
    return [*requests(1), events.Measured(2, TimeSlice(1, 2, {"chat": tally}), loop_lag=lag), events.RoundEnded(2, 1)]


@pytest.mark.parametrize(("ttft_s", "lag_s", "expected"), [(3, 0.001, ["error"]), (1, 0.001, []), (3, 2, ["warning"])])
def test_a_threshold_is_an_error_unless_the_tester_lagged(ttft_s, lag_s, expected):
    judge = judge_of(measured(ttft_s, lag_s), slo=[{"ttft": {"p99": 2}}])
    assert found(judge) == [(severity, "slo", "ttft p99") for severity in expected]
    assert (coverage(judge, "ttft p99").judged, bool(judge.doubts())) == (1, lag_s > 1)


@pytest.mark.parametrize(("held_s", "warns"), [(0.2, False), (7, True)])
def test_a_load_that_waited_for_the_supervisor_gives_a_warning(held_s, warns):
    judge_of([events.Measured(9, TimeSlice(1, 9), held_s=held_s)]).update_record(run := Run("1", "p", "", 1, "", ""))
    assert any("started none for 7 s" in each for each in run.tester.warnings) == warns


def test_a_threshold_that_nothing_measured_is_not_passed():
    judge = judge_of(measured(1), slo=[{"itl": {"p99": 2}}])
    assert (found(judge), coverage(judge, "itl p99").judged, len(judge.doubts())) == ([], 0, 1)


def test_a_required_feature():
    assert found(judge_of(require=["health"])) == []
