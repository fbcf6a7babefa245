"""A pass is earned, and the tester's own faults are never the server's."""

from collections import Counter

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from judge.histories import (
    STREAM,
    alive,
    asked,
    coverage,
    ended,
    exchange,
    feed,
    found,
    judge_of,
    probe,
    request,
    requests,
    sent,
)  # fmt: skip
from msgspec.structs import replace

from loadchaos.checks.liveness.alive import Liveness
from loadchaos.checks.liveness.silence import Silences
from loadchaos.data import events, questions
from loadchaos.data.op import Expect, Op
from loadchaos.data.record import Record, Run
from loadchaos.report.summary import summarize

INVALID = Op(STREAM, name="a", workload="chat", expect=Expect(invalid=True), tags=("bad-values",))
KINDS = {
    "served": {},
    "cancelled": {"ending": "left"},
    "shed": {"text": "busy", "status": 429},
    "refused": {"text": "no", "status": 400},
    "gateway timeout": {"text": "late", "status": 504},
    "invalid": {"text": "no", "status": 400, "op": INVALID},
    "bangs": {"text": "!" * 30},
    "marker leak": {"text": "one </think> two"},
}


def load(**counts):
    """Each request takes one second, so that 504s look like a gateway's timer."""
    kinds = [name.replace("_", " ") for name, count in counts.items() for _ in range(count)]
    return [event for at, kind in enumerate(kinds, 1) for event in request(at, at + 1, **KINDS[kind])]


def record_of(judge):
    found(judge)
    judge.update_record(run := Run("", "", "", 1, "", "", state="finished"))
    return Record(run, findings=judge.findings())


@pytest.mark.parametrize(
    ("counts", "verdict"),
    [
        ({"refused": 30}, "inconclusive"),
        ({"served": 1, "shed": 1892}, "inconclusive"),
        ({"served": 30, "gateway_timeout": 300}, "inconclusive"),
        ({"served": 14, "shed": 86}, "inconclusive"),
        ({"served": 3, "shed": 6}, "inconclusive"),
        ({"served": 2, "invalid": 50, "shed": 3}, "inconclusive"),
        ({"served": 20, "shed": 500}, "pass"),
        ({"served": 3, "shed": 3, "cancelled": 40, "invalid": 9}, "pass"),
        ({"served": 90, "gateway_timeout": 10}, "pass"),
    ],
)
def test_the_verdict_rule(counts, verdict):
    assert record_of(judge_of(load(**counts))).verdict == verdict


def test_failures_that_a_rule_covers_do_not_stand_in_the_way():
    judge = judge_of(load(served=30, refused=30), findings=[{"code": "server-error", "mute": "known"}])
    assert record_of(judge).verdict == "pass"


@pytest.mark.parametrize(("kind", "verdict"), [("load", "inconclusive"), ("hunt", "pass")])
def test_outside_a_hunt_each_workload_must_have_a_reply_to_check(kind, verdict):
    other = requests(5, "busy", status=429, op=Op(STREAM, name="a", workload="tools"), start=50)
    assert record_of(judge_of(load(served=30), other, kind=kind)).verdict == verdict


def test_credit_that_runs_out_is_no_finding_and_no_pass():
    record = record_of(judge_of(load(served=100), request(200, 201, "Payment required", status=402)))
    assert (record.verdict, record.findings) == ("inconclusive", [])


def test_what_was_planned_and_never_sent_is_not_tested():
    planned = events.Planned(0, ingredients=["plain", "seed", "n"], workloads=["chat", "rare"])
    tagged = Op(STREAM, name="a", workload="chat", tags=("plain", "seed"))
    shed = requests(1, "busy", status=429, op=Op(STREAM, name="a", workload="chat", tags=("n",)))
    judge = judge_of(planned, requests(3, op=tagged), shed, workloads=[{"name": "chat"}, {"name": "rare"}])
    assert [coverage(judge, words).judged for words in ("workload rare", "with seed", "Requests with n")] == [0, 3, 0]


def test_a_thin_hunt_says_how_long_a_fuller_one_would_take():
    tagged = Op(STREAM, name="a", workload="plain", tags=("plain",))
    history = [events.Planned(0, ingredients=["plain", "seed"]), *requests(5, op=tagged), events.Finished(360)]
    (caveat,) = record_of(judge_of(history, kind="hunt", mode="hunt")).run.caveats
    assert "1 of its 2" in caveat
    assert "24 min" in caveat


def test_a_warning_and_an_error_of_one_cause_count_alike_in_either_order():
    def count(*confidences):
        judge, history = judge_of(), []
        for confidence in confidences:
            end = ended(made := exchange(1, 2, "!" * 30))
            end.symptoms = (replace(end.symptoms[0], confidence=confidence),)
            history += [sent(made), end]
        return [(each.severity, each.count) for each in feed(judge, history).findings()]

    assert count("hint", "certain") == count("certain", "hint") == [("error", 2)]


def test_requests_that_a_dead_server_failed_are_in_no_rate():
    dead = requests(50, "", status=0, ending="refused", start=30)
    judge = judge_of(load(served=9, bangs=1), dead, events.Exited(30, "was ended by SIGKILL"), events.LoadCleared(40))
    assert [(each.code, each.out_of) for each in judge.findings()] == [("degenerate", 10), ("crash", 0)]


@seed(1)
@settings(max_examples=60, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.sampled_from(sorted(KINDS)), st.integers(1, 3), st.integers(1, 12)), max_size=8), st.randoms()
)
def test_generated_histories(batches, rng):
    """Each batch is some requests of one kind that all end at one of three moments."""
    made = [(kind, exchange(end - 1, end, **KINDS[kind])) for kind, end, count in batches for _ in range(count)]

    def judged():
        rng.shuffle(made)
        history = [*(sent(each) for _, each in made), *(ended(each) for _, each in made)]
        return record_of(judge_of(sorted(history, key=lambda event: event.at), alive(9)))

    record, reordered, kinds = judged(), judged(), Counter(kind for kind, _ in made)
    run = summarize(record)
    assert len({each.check for each in run.coverage}) == len(run.coverage) == len(run.tested) + len(run.untested)
    for each in run.coverage:
        listed = [any(line.startswith(f"{each.check}: ") for line in lines) for lines in (run.tested, run.untested)]
        assert listed == [each.judged > 0, each.judged == 0]
        assert bool(each.why) == (each.judged == 0)
    if record.verdict == "pass":
        valid, checked = kinds.total() - kinds["invalid"], kinds["served"] + kinds["marker leak"]
        assert checked >= 20 or 2 * checked >= valid - kinds["cancelled"]
        assert 10 * (kinds["refused"] + kinds["gateway timeout"]) <= valid
        assert valid
    counts = [
        {(f.code, f.cause): (f.severity, f.count, f.out_of) for f in each.findings} for each in (record, reordered)
    ]
    assert (counts[0], run.coverage, record.verdict) == (counts[1], reordered.run.coverage, reordered.verdict)


def stream(last, at):
    made = exchange(1, 99)
    return made, [
        sent(made),
        events.Flowed(last, last),
        events.Snapshot(at, "w", [events.Headway(made.row.key, 1, last, 500)]),
    ]


def test_nothing_is_silent_while_its_worker_does_not_report():
    assert asked(judge_of(stream(last=2, at=2)[1]), 32) == []


def test_our_own_pause_is_no_silence_and_what_broke_during_it_is_no_error():
    made, history = stream(last=2, at=32)
    judge = judge_of(history[:2], events.Paused(32, 2), history[2])
    assert asked(judge, 32.1) == []
    cut = exchange(1, 32.2, "one two", ending="cut")
    cut.row.key = made.row.key
    assert found(feed(judge, ended(cut), alive(40))) == [("warning", "stream-cut", "cut")]


def test_a_server_that_answers_nothing_for_20_s_and_recovers_gets_a_warning_that_says_so():
    _, history = stream(last=2, at=14)
    judge = judge_of(history)
    feed(judge, events.FellSilent(14, asked(judge, 14)[0].silences), replace(history[2], at=18))
    assert (
        judge.find_check(Silences).still_silent(probe(14, 17, "", status=0, ending="left"), 18, all_silent=True) == []
    )
    assert found(feed(judge, events.MovedAgain(22))) == [("warning", "stalled", "starved")]
    assert "others were served" not in judge.findings()[0].title


def test_one_silent_ping_does_not_call_an_idle_server_hung():
    judge = judge_of(events.LoadEnded(2))
    pings = [
        events.Pinged(2 + 15.1 * n, probe(15 * n - 13, 2 + 15 * n, "", status=0, ending="left"), n, 2) for n in (1, 2)
    ]
    assert [feed(judge, ping).find_check(Liveness).next_step(ping) for ping in pings] == ["retry", "examine"]


def test_the_profiles_own_patience_is_never_doubled():
    judge = judge_of(events.MovedAgain(1), stream(last=2, at=8)[1], patience={"token_gap": 5})
    assert questions.DoTheyMove in map(type, asked(judge, 8))
