"""What a window excuses, for how long, and what it does not."""

import pytest
from judge.histories import (
    alive,
    asked,
    began,
    closed,
    cut,
    ended,
    exchange,
    feed,
    found,
    judge_of,
    probe,
    refused,
    request,
    requests,
    scraped,
    sent,
)

from loadchaos.checks.liveness.alive import Liveness
from loadchaos.data import events
from loadchaos.data.questions import DoTheyMove, IsItAlive


@pytest.mark.parametrize(
    ("allows", "left"),
    [
        ((), ["crash"]),
        (("silence",), ["crash"]),
        (("refused",), ["stream-cut"]),
        (("cut",), ["server-error"]),
        (("refused", "cut"), []),
    ],
)
def test_a_window_excuses_what_it_allows_and_counts_all_that_met_it(allows, left):
    judge = judge_of(began(10, *allows), cut(9, 10.1), refused(11), closed(12), request(12.1, 12.6), alive(20))
    assert [code for _, code, _ in found(judge)] == left
    assert judge.blame.excused().get("action-window", 0) == len({"refused", "cut"}.intersection(allows))
    (window,) = judge.view.windows.all
    assert (window.name, window.refused, window.cut, round(window.recovered_s, 2)) == ("post", 1, 1, 0.11)


@pytest.mark.parametrize(("at", "is_excused"), [(9, False), (10.5, True), (16.9, True), (17.1, False)])
def test_it_excuses_from_its_start_until_the_server_should_have_recovered(at, is_excused):
    history = [began(10, "refused", recover_within=5), closed(12), *refused(at)]
    judge = judge_of(sorted(history, key=lambda event: event.at), alive(30))
    assert bool(found(judge)) != is_excused


def test_a_restart_keeps_the_failures_from_before_it_and_excuses_those_in_it():
    before, during = request(1, 2, "boom", status=500), refused(4)
    judge = judge_of(before, events.Disturbed(3), during, events.Serving(5))
    assert found(judge) == [("error", "server-error", "boom")]
    assert judge.blame.excused() == {"restart-window": 1}


def test_our_kill_is_no_crash_but_an_exit_in_a_harmless_action_is():
    for allows, is_down in (("cut", "refused"), False), (("refused",), True), ((), True):
        assert judge_of(began(10, *allows), events.Exited(10.1, "was killed")).is_down == is_down


def test_a_restart_that_the_metrics_show_is_a_crash_only_outside_a_window():
    action = [began(10, "cut", "refused", recover_within=30), closed(11)]
    assert not judge_of(
        scraped(9, running=0, started=100),
        action,
        scraped(35, running=0, started=200),
        scraped(50, running=0, started=200),
    ).is_down
    assert judge_of(
        scraped(9, running=0, started=100),
        action,
        scraped(45, running=0, started=100),
        scraped(50, running=0, started=200),
    ).is_down


def test_nobody_asks_whether_it_lives_until_it_should_have_recovered():
    judge = judge_of(began(10, "refused", recover_within=5), closed(11), refused(12))
    assert asked(judge, 15) == []
    ping = events.Pinged(15, probe(14.9, 15, "", status=0, ending="refused"), 99, 12)
    assert feed(judge, ping).find_check(Liveness).next_step(ping) == "start again"
    assert asked(feed(judge, refused(17)), 18) == [IsItAlive()]


def test_silence_counts_from_the_end_of_a_window_that_allows_it():
    def is_suspect(now, *history):
        judge = judge_of(sent(exchange(1, 99)), *history, patience={"first_token": 2})
        return any(isinstance(question, DoTheyMove) for question in asked(judge, now))

    assert is_suspect(20, began(2, "refused"))
    assert not is_suspect(20, began(2, "silence"))
    assert not is_suspect(22.5, began(2, "silence"), closed(20))
    assert is_suspect(23.5, began(2, "silence"), closed(20))


def test_allowed_losses_are_in_no_error_rate_and_no_doubt():
    lost = [event for number in range(40) for event in refused(10 + number / 100)]
    judge = judge_of(requests(30), began(10, "refused"), lost, closed(11), alive(20))
    assert found(judge) == []
    assert judge.doubts() == []


def test_a_finding_holds_the_actions_before_it():
    later = began(15, key="1.a.1")
    judge = judge_of(began(10), closed(10.1), request(9, 11, "boom", status=500), later, alive(20))
    (finding,) = judge.findings()
    assert [(action.key, action.start, action.end) for action in finding.actions] == [("1.a.0", 10, 10.1)]


def test_an_undo_stays_owed_until_it_is_done():
    judge = judge_of(began(1, undo_owed="POST /resume"), closed(2), events.ActionUndone(3, "1.a.0", "HTTP 500"))
    (window,) = judge.view.windows.all
    assert (window.undo_owed, window.trouble) == ("POST /resume", "HTTP 500")
    feed(judge, events.ActionUndone(4, "1.a.0"))
    assert window.undo_owed == ""


def test_pauses_that_several_workers_report_are_one_window():
    made = exchange(1, 9, ending="cut")
    judge = judge_of(sent(made), events.Paused(8, 2), events.Paused(8.1, 2.1), ended(made), alive(20))
    assert [(window.kind, window.start, window.end) for window in judge.view.windows.all] == [("tester paused", 2, 8.1)]
    assert [severity for severity, _, _ in found(judge)] == ["warning"]
    assert judge.blame.excused() == {"tester-paused": 1}


def test_the_profiles_rules_and_a_crash_are_counted_as_excuses():
    judge = judge_of(requests(3, "boom", status=500), alive(9), findings=[{"code": "server-error", "mute": "known"}])
    feed(judge, cut(9, 10), cut(9, 10), events.Exited(10, "died"), events.LoadCleared(11))
    assert [code for _, code, _ in found(judge)] == ["server-error", "crash"]
    assert judge.blame.excused() == {"crash-casualty": 2, "profile-rule": 3}
