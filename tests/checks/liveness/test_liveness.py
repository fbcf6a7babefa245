"""crash, hang, and the outages that are a leak or a poisoning."""

import pytest
from judge.histories import alive, asked, ended, exchange, feed, found, judge_of, probe, request, requests, sent

from loadchaos.checks.liveness.alive import Liveness
from loadchaos.checks.liveness.canaries import Canaries
from loadchaos.data import events, questions
from loadchaos.data.exchange import Choice
from loadchaos.data.record import Gauges

CUT = request(1, 5, "one two", ending="cut")
DEATH = events.LogEntry("traceback", "IndexError in step", "IndexError: 3", "Traceback…", ("core.py",))


def failing_pings(text="", **options):
    return [events.Pinged(6 + n, probe(5.9 + n, 6 + n, text, **options), n + 1, 5.9) for n in range(6)]


def examined(*pings, **seen):
    return [*pings, events.Examined(20, **seen), events.LoadCleared(21)]


def test_an_exit_is_one_crash_and_the_cut_streams_are_its_casualties():
    judge = judge_of(CUT, request(2, 5.1, "one", ending="cut"), events.Exited(5.2, "was ended by SIGSEGV"))
    assert judge.is_down
    assert found(feed(judge, events.LoadCleared(6))) == [("error", "crash", "was ended by SIGSEGV")]
    assert (judge.findings()[0].at, judge.findings()[0].casualties) == (5, 2)


def test_an_exit_that_we_caused_is_no_crash():
    assert found(judge_of(events.Disturbed(4), events.Exited(5, "was ended by SIGKILL"), events.Serving(9))) == []


def test_the_log_names_the_cause_of_a_crash():
    judge = judge_of(events.Logged(4.9, DEATH), CUT, events.Exited(5.2, "exited with status 1"), events.LoadCleared(6))
    assert found(judge) == [("error", "crash", "IndexError in step")]
    assert judge.findings()[0].cause_is_logged


def test_a_cut_stream_on_a_server_that_lives_is_its_own_finding():
    assert found(judge_of(CUT, alive(6))) == [("error", "stream-cut", "cut")]


def test_failures_with_nothing_served_since_raise_the_question():
    assert asked(judge_of(CUT), 6) == [questions.IsItAlive()]
    assert asked(judge_of(CUT, request(5.1, 5.5), events.Flowed(5.5, 5.5)), 9) == []


def test_a_server_is_examined_only_after_pings_have_failed_for_a_while():
    judge, pings = judge_of(CUT), failing_pings(status=0, ending="refused")
    assert [feed(judge, ping).find_check(Liveness).next_step(ping) for ping in pings] == ["retry"] * 5 + ["examine"]
    assert found(feed(judge, examined())) == [("error", "crash", "gone")]


@pytest.mark.parametrize(
    ("status", "message", "health", "expected"),
    [
        (500, "boom", 503, [("error", "crash", "gone")]),
        (503, "no upstream", 200, [("error", "poisoned", "HTTP 503: no upstream")]),
        (429, "too many concurrent requests", 200, [("error", "leak", "quota")]),
        (429, "the daily budget is spent", 200, []),
    ],
)
def test_an_idle_server_that_fails_every_ping(status, message, health, expected):
    judge = judge_of(examined(*failing_pings(message, status=status), health=health))
    assert (found(judge), bool(judge.find_check(Liveness).obstacle)) == (expected, not expected)


def silent_ping():
    return events.Pinged(19, probe(2, 19, "", status=0, ending="left"), 1, 2)


def test_silence_with_no_other_client_is_a_hang():
    assert found(judge_of(examined(silent_ping(), health=200))) == [("error", "hang", "hang")]


@pytest.mark.parametrize("chunks", [0, 3])
def test_requests_that_fell_silent_before_a_hang_are_its_casualties(chunks):
    waiting = exchange(0.1, 1.5, "", status=0, ending="left")
    silences = [events.Silence(waiting.row.key, 1, 0.5, chunks, overtaken=False)]
    stall = [sent(waiting), events.FellSilent(1, silences), events.StayedSilent(1.4, silences, False), ended(waiting)]
    judge = judge_of(stall, events.LoadResumed(2), examined(silent_ping()))
    assert (found(judge), judge.findings()[0].casualties) == ([("error", "hang", "hang")], 1)
    assert [code for _, code, _ in found(judge_of(stall, alive(3)))] == ["stalled"]


def test_a_ping_that_waits_behind_our_own_requests_proves_nothing():
    judge = judge_of(request(1, 30)[0], ping := silent_ping())
    assert (judge.find_check(Liveness).next_step(ping), found(judge)) == ("done", [])


BUSY = {"before": Gauges(running=4, generated=10), "after": Gauges(running=4, generated=50)}


@pytest.mark.parametrize(("leavers", "expected"), [(4, [("error", "orphan", "idle")]), (1, [])])
def test_a_silent_server_that_still_generates_works_for_orphans_or_for_others(leavers, expected):
    judge = judge_of(requests(leavers, ending="left"), examined(silent_ping(), **BUSY))
    assert (found(judge), bool(judge.find_check(Liveness).obstacle)) == (expected, not expected)


def test_a_server_that_is_full_of_other_clients_has_not_leaked_its_quota():
    judge = judge_of(examined(*failing_pings("too many concurrent requests", status=429), **BUSY))
    assert (found(judge), "other clients" in judge.find_check(Liveness).obstacle) == ([], True)


def test_a_429_may_be_a_rate_limit_unless_the_profile_bounds_its_window():
    refusals = examined(*failing_pings("Rate limit reached", status=429))
    assert found(judge := judge_of(refusals)) == []
    assert "patience.drain" in judge.find_check(Liveness).obstacle
    assert found(judge_of(refusals, patience={"drain": 5})) == [("error", "leak", "quota")]


@pytest.mark.parametrize(
    ("content", "finish", "is_wrong"), [("1, 2, 3", "stop", False), ("Blue.", "stop", True), ("", "length", True)]
)
def test_a_canary_is_right_only_if_its_answer_is(content, finish, is_wrong):
    canary = probe(1, 2)
    canary.reply.choices[0] = Choice(content, "The list is 1, 2, 3.", finish=finish)
    assert bool(judge_of().find_check(Canaries).objection(canary, "2, 3")) == is_wrong


@pytest.mark.parametrize(("started", "expected"), [(2000, [("error", "crash", "restarted")]), (500, [])])
def test_a_new_start_time_is_a_restart_and_an_older_one_is_another_replica(started, expected):
    scrapes = [events.Scraped(at, at, Gauges(running=0, started=when)) for at, when in ((1, 900), (2, started))]
    assert found(judge_of(scrapes, events.LoadCleared(3))) == expected


@pytest.mark.parametrize(
    ("healthy", "serves", "expected"), [(True, False, ["crash"]), (False, False, []), (True, True, [])]
)
def test_after_we_kill_the_engine_only_the_conduct_is_judged(healthy, serves, expected):
    judge = judge_of(events.Disturbed(1), events.FaultWatched(9, "kill", 8, True, healthy, serves))
    assert [code for _, code, _ in found(judge)] == expected
