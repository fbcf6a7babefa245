"""poisoned, the controls that decide between model and server, server-log and slo."""

import pytest
from check.server.histories import alive, asked, coverage, feed, found, judge_of, probe, requests

from loadchaos.data import events, histogram
from loadchaos.data.record import Window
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


def controlled(alone):
    judge = judge_of(requests(20, LEAKED), requests(20, start=2), events.LoadEnded(3))
    (question,) = asked(judge, 4)
    sent = [events.SentAlone(5, probe(4, 5, text)) for text in alone(len(question.ops))]
    return feed(judge, events.ControlsBegan(4, question.code, question.cause), sent, events.ControlsEnded(6))


@pytest.mark.parametrize(
    ("alone", "severity"),
    [
        (lambda needed: ["fine"] * needed, "error"),
        (lambda needed: [LEAKED] * needed, "warning"),
        (lambda _: ["fine"], "warning"),
    ],
    ids=["only under load", "alone too", "too few controls"],
)
def test_what_a_model_could_do_is_an_error_only_if_it_needs_the_load(alone, severity):
    judge = controlled(alone)
    assert (asked(judge, 7), found(judge)) == ([], [(severity, "markup-leak", "content")])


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
    return [*requests(1), events.Measured(2, Window(1, 2, {"chat": tally}), loop_lag=lag), events.RoundEnded(2, 1)]


@pytest.mark.parametrize(("ttft_s", "lag_s", "expected"), [(3, 0.001, ["error"]), (1, 0.001, []), (3, 2, ["warning"])])
def test_a_threshold_is_an_error_unless_the_tester_lagged(ttft_s, lag_s, expected):
    judge = judge_of(measured(ttft_s, lag_s), slo=[{"ttft": {"p99": 2}}])
    assert found(judge) == [(severity, "slo", "ttft p99") for severity in expected]
    assert (coverage(judge, "ttft p99").judged, bool(judge.doubts())) == (1, lag_s > 1)


def test_a_threshold_that_nothing_measured_is_not_passed():
    judge = judge_of(measured(1), slo=[{"itl": {"p99": 2}}])
    assert (found(judge), coverage(judge, "itl p99").judged, len(judge.doubts())) == ([], 0, 1)


def test_a_required_feature():
    assert found(judge_of(require=["health", "stop"])) == [("error", "slo", "require stop")]
