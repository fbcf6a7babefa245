"""stalled, and the slowdown of one request that stops all others."""

import pytest
from judge.histories import BASELINE, alive, asked, ended, exchange, feed, found, judge_of, probe, request, sent
from msgspec.structs import replace

from loadchaos.checks.liveness.silence import Silences
from loadchaos.data import events, questions
from loadchaos.data.record import Gauges


def served_until(at):
    return [*request(at - 0.5, at), events.Flowed(at, at)]


def fell_silent(*before, **profile):
    """A request that was sent at 1 s and is overtaken. Returns the judge with the load paused for it."""
    judge = judge_of(sent(exchange(1, 99)), *before, served_until(20), **profile)
    (question,) = asked(judge, 20)
    return feed(judge, events.FellSilent(20, question.silences))


def test_a_request_that_stays_silent_while_a_ping_is_served_is_stalled():
    judge = fell_silent()
    assert asked(judge, 22) == [questions.AreTheyLost(all_silent=False)]
    lost = judge.find_check(Silences).still_silent(probe(22, 22.1), 23, all_silent=False)
    assert found(feed(judge, events.StayedSilent(23, lost, True), alive(24))) == [("error", "stalled", "silent")]


@pytest.mark.parametrize(("prefilled", "finding"), [(30, ("error", "silent")), (2000, ("warning", "prefill"))])
def test_a_silent_server_is_not_blamed_if_it_then_counts_the_prompts(prefilled, finding):
    def scraped(at, prompted):
        return events.Scraped(at, at, Gauges(generated=5, prompted=prompted))

    waiting = exchange(1, 61, "", status=0, ending="left")
    silences = [events.Silence(waiting.row.key, 59, 50, 0, overtaken=False)]
    baseline = replace(BASELINE, habits=[*BASELINE.habits, "live-counter"])
    judge = judge_of(sent(waiting), scraped(1, 100), scraped(59, 100), baseline=baseline)
    feed(judge, events.FellSilent(60, silences), events.StayedSilent(61, silences, False), ended(waiting))
    feed(judge, scraped(62, 100 + prefilled), alive(63))
    assert [(severity, cause) for severity, _, cause in found(judge)] == [finding]


def test_a_request_in_a_moving_queue_is_not_asked_about():
    earlier = exchange(0.5, 60)
    judge = judge_of(sent(earlier), sent(exchange(1, 99)), ended(earlier), events.Flowed(60, 60))
    assert asked(judge, 60) == []


def test_a_request_that_was_passed_over_and_then_served_is_no_finding():
    judge = fell_silent()
    (key,) = judge.find_check(Silences).suspects
    feed(judge, events.Snapshot(21, "w", [events.Headway(key, 21, 21, 1)]), events.Flowed(21, 21))
    assert asked(judge, 21) == [questions.ResumeLoad()]
    assert found(feed(judge, events.MovedAgain(21))) == []


@pytest.mark.parametrize(("patience", "severity"), [({}, "warning"), ({"token_gap": 5}, "error")])
def test_a_stream_that_stood_still_and_went_on_breaks_only_the_profiles_own_limit(patience, severity):
    made = exchange(1, 99)
    snapshot = events.Snapshot(20, "w", [events.Headway(made.row.key, 1.1, 1.2, 5)])
    judge = judge_of(sent(made), snapshot, served_until(20), patience=patience)
    feed(judge, events.FellSilent(20, asked(judge, 20)[0].silences), events.MovedAgain(21))
    assert found(judge) == [(severity, "stalled", "starved")]


def standstill(size, scores_from=0):
    stream, newcomer = exchange(0.1, 9), exchange(1, 6, "too long", status=400 if size < 10_000 else 200, first=6)
    newcomer.op = replace(newcomer.op, scores_from=scores_from)
    history = [sent(stream), events.Flowed(1, 1), sent(newcomer, size), events.Flowed(6, 6), ended(stream)]
    return judge_of(history, events.LoadEnded(9))


def test_a_standstill_that_a_long_prefill_explains_raises_no_question():
    assert [type(each) for each in asked(standstill(100), 10)] == [questions.DoesItFreezeOthers]
    assert asked(standstill(50_000), 10) == []
    assert asked(standstill(100, scores_from=20), 10) == []


@pytest.mark.parametrize(("gaps", "expected"), [((4, 4), [("error", "slowdown", "freeze")]), ((4, 0.1), [])])
def test_a_request_must_stop_a_stream_twice_more(gaps, expected):
    judge = standstill(100)
    for gap in gaps:
        (bystander := probe(10, 15)).longest_gap = gap
        feed(judge, events.SentBeside(15, probe(11, 15), bystander, 100, 5))
    assert found(judge) == expected


@pytest.mark.parametrize(("half_gap_s", "expected"), [(2, []), (1, []), (0.1, ["slowdown"]), (4, ["slowdown"])])
def test_a_standstill_that_scales_with_the_prompt_is_its_prefill(half_gap_s, expected):
    (bystander := probe(10, 15)).longest_gap = 4
    judge = feed(standstill(100), [events.SentBeside(15, probe(11, 15), bystander, 100, 5, half_gap_s)] * 2)
    assert [code for _, code, _ in found(judge)] == expected
