"""What becomes of open streams after SIGTERM."""

import pytest
from judge.histories import BASELINE, STREAM, coverage, found, judge_of, probe
from msgspec.structs import replace

from loadchaos.data import events
from loadchaos.data.exchange import Refusal

LONG = STREAM | {"max_tokens": 100, "ignore_eos": True}


def stream(tokens, finish=None, *, error=None, end=6, **options):
    made = probe(1, end, "word " * tokens, body=LONG, **options)
    made.reply.first.finish, made.reply.error = finish, error
    if made.ending != "left":
        made.row.outcome = "completed" if finish in ("stop", "length") else "failed"
    return made


def after_sigterm(*streams, control=None, baseline=BASELINE):
    history = [events.Disturbed(2), events.Exited(7, "was ended by SIGTERM"), events.Serving(9)]
    watched = events.ShutdownWatched(10, 2, list(streams), control)
    # A later fault's restart must not wipe the finding.
    return judge_of(history, watched, events.Serving(20), baseline=baseline, chaos={"processes": ["terminate"]})


@pytest.mark.parametrize(
    ("made", "expected"),
    [
        (stream(100, "length"), []),
        (stream(9, "abort"), [("warning", "stream-cut", "shutdown, told")]),
        (stream(9, error=Refusal("shutting down", 503)), [("warning", "stream-cut", "shutdown, told")]),
        (stream(9, ending="cut"), [("error", "stream-cut", "shutdown")]),
        (stream(9), [("error", "stream-cut", "shutdown")]),
        (stream(9, ending="left"), [("error", "stream-cut", "shutdown")]),
        (stream(9, "stop"), [("error", "stream-cut", "shutdown, passed off")]),
        (stream(9, "length"), [("error", "stream-cut", "shutdown, passed off")]),
    ],
)
def test_a_stream_is_finished_or_cut_and_the_exit_is_no_crash(made, expected):
    judge = after_sigterm(made, control=stream(100, "length"))
    assert (found(judge), coverage(judge, "SIGTERM").judged) == (expected, 1)


@pytest.mark.parametrize(
    "judge",
    [
        after_sigterm(stream(40, "length"), control=stream(40, "length")),
        after_sigterm(stream(9, "stop"), control=stream(100, "length"), baseline=replace(BASELINE, features={})),
        after_sigterm(stream(100, "length", end=1.5)),
        after_sigterm(probe(1, 3, "shutting down", status=503)),
    ],
    ids=["the server's own cap", "the model's own end", "over before the signal", "turned away"],
)
def test_an_end_that_the_signal_need_not_explain_tests_nothing(judge):
    assert (found(judge), coverage(judge, "SIGTERM").judged) == ([], 0)
