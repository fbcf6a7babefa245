"""Figures for each stage, and the search for capacity."""

import heapq
from random import Random

import pytest
from harness import assert_judged_alike, run_on
from judge.histories import STREAM, alive, coverage, ended, exchange, feed, found, judge_of, sent

from loadchaos.data import events
from loadchaos.data.finding import Symptom
from loadchaos.data.profile import Chaos, Workload
from loadchaos.judge.check import Occurrence
from loadchaos.report.stages import capacity_words
from loadchaos.traffic import capacity, groups
from loadchaos.traffic.recipe import Recipe

GENEROUS = [{"e2e": {"p95": 600.0}}]


def stage(judge, label, rate, served_per_s, seconds=10, *, faulty_every=0, slots=1, first="served", spread=0, **ends):
    """Requests arrive evenly, and wait in one queue for a slot.

    `first` says when a stream's first token comes: once it is `served`, `at once`, or `never` as it is not streamed.
    `spread` varies the replies' lengths. The stage may end after a `count` of requests, or in an `outage`.
    """
    at, rng, history = judge.view.now + 1, Random(rate), []
    is_open = label not in (capacity.IDLE, capacity.SATURATED)
    feed(judge, events.RoundBegan(at, 1, label=label, stages=[(seconds, rate)], is_open=is_open))
    free, clients = [at] * slots, [at] * int(rate)
    for number in range(ends.get("count", 10**6)):
        due = at + number / rate if is_open else heapq.heappop(clients)
        if due >= at + seconds:
            break
        end = max(heapq.heappop(free), due) + slots / served_per_s * rng.uniform(1 - spread, 1 + spread)
        heapq.heappush(free, end)
        heapq.heappush(clients, end)
        text = "!" * 30 if faulty_every and number % faulty_every == faulty_every - 1 else "1, 2, 3"
        first_at = {"served": end, "at once": due + 0.001, "never": None}[first]
        made = exchange(due, end, text, first=first_at, body=STREAM | {"stream": first != "never"})
        history += [sent(made), ended(made)]
    feed(judge, sorted(history, key=lambda event: event.at))
    if "outage" in ends:
        outage = Occurrence(Symptom(ends["outage"], "cause", "It refuses everything", "", ""), at, is_outage=True)
        judge.blame.take(events.Examined(at), [outage])
        feed(judge, events.LoadCleared(at))
    feed(judge, events.RoundEnded(max(free) + 0.1), alive(max(free) + 0.2))


def started(served_per_s, slo=(), slots=1, load=None, **server):
    judge = judge_of(mode="capacity", slo=list(slo), load=load or {})
    stage(judge, capacity.SATURATED, 4 * slots + 12, served_per_s, 2, slots=slots, **server)
    stage(judge, capacity.IDLE, 1, served_per_s, 3, slots=slots, **server)
    return judge


def search(judge, served_per_s, faulty_every=lambda rate: 0, **server):
    for _ in range(20):
        stages = judge.measurements().stages
        rate = capacity.next_rate(stages)
        if rate is None:
            return judge
        assert rate < 4 * served_per_s
        seconds = max(4, 1.1 * capacity.least_seconds(stages, rate, judge.view.profile.load))
        stage(judge, capacity.SEARCH, rate, served_per_s, seconds, faulty_every=faulty_every(rate), **server)
    raise AssertionError("the search does not end")


def searched(served_per_s, slo=(), **server):
    return search(started(served_per_s, slo, **server), served_per_s, **server)


@pytest.mark.parametrize("slo", [[], GENEROUS], ids=["default", "generous"])
@pytest.mark.parametrize("first", ["served", "at once", "never"])
@pytest.mark.parametrize("served_per_s", [3, 37])
def test_the_search_finds_where_the_queue_starts_to_grow(served_per_s, first, slo):
    judge = searched(served_per_s, slo=slo, first=first)
    assert judge.measurements().capacity.rate == pytest.approx(served_per_s, rel=0.12)
    assert (found(judge), judge.doubts()) == ([], [])


def test_long_replies_of_many_lengths_give_the_true_rate():
    judge = searched(8, slots=24, first="never", spread=0.8)
    assert judge.measurements().capacity.rate == pytest.approx(8, rel=0.15)


def test_the_search_starts_just_below_the_saturated_rate():
    assert 24 < capacity.next_rate(started(40, slots=8).measurements().stages) < 40


@pytest.mark.parametrize(("clients", "expected"), [(8, False), (128, True)])
def test_a_server_is_saturated_once_its_replies_slow_down(clients, expected):
    judge = started(40, slots=32)
    stage(judge, capacity.SATURATED, clients, 40, 2, slots=32)
    assert capacity.is_saturated(judge.measurements().stages) == expected


@pytest.mark.parametrize(
    ("rate", "seconds", "server"),
    [(80, 0.15, {}), (80, 1, {"slots": 100}), (80, 10, {"count": 20})],
    ids=["few requests", "shorter than a reply", "out of requests"],
)
def test_a_stage_too_short_to_show_a_queue_gives_no_capacity(rate, seconds, server):
    judge = started(40, GENEROUS, server.get("slots", 1))
    stage(judge, capacity.SEARCH, rate, 40, seconds, **server)
    assert (found(judge), judge.measurements().capacity.rate, judge.measurements().stages[-1].missed) == ([], 0, None)
    assert "no capacity was found" in judge.doubts()[0]


def test_a_stage_that_reaches_the_limit_of_open_requests_has_missed():
    judge = started(40, GENEROUS, load={"max_in_flight": 50})
    stage(judge, capacity.SEARCH, 80, 40, count=100)
    assert "load.max_in_flight held the others back" in judge.measurements().stages[-1].missed[0]


def test_a_run_without_a_search_says_what_it_lacked():
    judge = started(40, load={"requests": 100})
    assert found(judge) == []
    assert "ran out of its 100 requests" in judge.doubts()[0]


def test_the_saturated_stage_is_held_to_the_default_threshold():
    saturated, idle = started(40).measurements().stages
    assert ("ttft p95" in saturated.missed[0], idle.missed) == (True, [])
    assert started(40, first="never").measurements().stages[0].missed is None


@pytest.mark.parametrize(("faulty_every", "rate"), [(lambda rate: 30, 11), (lambda rate: 5 * (rate > 6), 6)])
def test_only_faults_that_come_with_load_set_the_capacity(faulty_every, rate):
    judge = started(11)
    stage(judge, capacity.IDLE, 1, 11, 10, faulty_every=faulty_every(1))
    search(judge, 11, faulty_every)
    assert judge.measurements().capacity.rate == pytest.approx(rate, rel=0.1)
    assert found(judge) == [("error", "degenerate", "bangs")]


def test_a_threshold_that_no_load_meets_is_the_only_error():
    judge = searched(5, slo=[{"ttft": {"p95": 0.01}}])
    stage(judge, capacity.RECOVERY, 2.5, 5, 20)  # A stored run has it, if it was made with a looser threshold.
    assert (found(judge), judge.measurements().capacity.recovered) == ([("error", "slo", "capacity")], None)


def test_a_search_that_ends_above_the_capacity_blames_nobody():
    judge = started(10, GENEROUS)
    stage(judge, capacity.SEARCH, 20, 10)
    assert found(judge) == []
    assert "no capacity was found: at 20 requests a second, the queue kept growing" in judge.doubts()[0]


@pytest.mark.parametrize(("served_per_s", "high"), [(10, 16), (20, None)])
def test_an_overload_that_misses_closes_a_search_that_ran_out_of_time(served_per_s, high):
    judge = started(served_per_s, GENEROUS)
    stage(judge, capacity.SEARCH, 8, served_per_s)
    stage(judge, capacity.OVERLOAD, 16, served_per_s)
    assert (found(judge), judge.measurements().capacity.interval) == ([], (8, high))
    assert ("the queue kept growing" in judge.measurements().capacity.limit, judge.doubts() == []) == (
        bool(high),
        bool(high),
    )
    assert any("between 8 and 16" in caveat for caveat in judge.caveats()) == bool(high)


def test_the_search_does_not_double_a_rate_that_is_near_the_saturated_one():
    judge = started(40, GENEROUS)
    for _ in range(2):
        stage(judge, capacity.SEARCH, capacity.next_rate(judge.measurements().stages), 50)
    assert capacity.next_rate(judge.measurements().stages) < 1.5 * 40


@pytest.mark.parametrize("scope", range(3, 9))
def test_each_stage_of_a_search_has_the_same_share_of_cancels(scope):
    recipe = Recipe(1, scope, workloads=[Workload("chat")], chaos=Chaos(cancel=0.1), is_even=True)
    leaves = [groups.group(recipe, index)[0].leave is not None for index in range(40)]
    assert [sum(leaves[start : start + 10]) for start in range(0, 40, 10)] == [1, 1, 1, 1]


@pytest.mark.parametrize("scope", range(3, 9))
def test_each_stage_of_a_search_has_the_same_mix(scope):
    workloads = [Workload("chat", name="chat", weight=8), Workload("structured", name="json", weight=2)]
    recipe = Recipe(1, scope, workloads=workloads, is_even=True)
    assert 7 <= sum(groups.group(recipe, index)[0].workload == "json" for index in range(40)) <= 9


def test_a_threshold_that_the_search_cannot_measure_is_a_doubt():
    judge = searched(10, slo=[{"ttft": {"p95": 1.0}}], first="never")
    assert (found(judge), judge.doubts()) == (
        [],
        ["the threshold on ttft p95 could not be checked: no request measured it"],
    )


def test_a_workloads_least_throughput_is_held_against_the_capacity():
    judge = searched(10, slo=[{"workload": "chat", "min_requests_per_s": 20}])
    assert found(judge) == [("error", "slo", "requests/s of chat")]


@pytest.mark.parametrize(("afterwards", "expected"), [(10, []), (3, [("error", "slowdown", "no recovery")])])
def test_recovery(afterwards, expected):
    judge = searched(10)
    stage(judge, capacity.RECOVERY, 5, afterwards, seconds=4.4)
    assert found(judge) == expected
    assert ("did not recover" in capacity_words(judge.measurements().capacity)) == bool(expected)


@pytest.mark.parametrize("label", [capacity.OVERLOAD, capacity.RECOVERY])
@pytest.mark.parametrize(("code", "expected"), [("leak", [("error", "slowdown", "no recovery")]), ("crash", [])])
def test_a_server_that_stops_serving_has_not_recovered(label, code, expected):
    judge = searched(10)
    stage(judge, label, 5, 10, outage=code)
    feed(judge, events.Finished(judge.view.now, complete=False))
    assert found(judge) == [("error", code, "cause"), *expected]
    assert coverage(judge, "recovers from overload").judged == 1
    assert capacity_words(judge.measurements().capacity).endswith("It did not recover from overload.")


def test_each_stage_has_its_figures_and_its_goodput(tmp_path):
    stages = "load.stages=[{duration: 1s, concurrency: 1}, {duration: 1s, concurrency: 6}]"
    summary = run_on(tmp_path, ["--step-ms", "0.5"], "throughput", stages, "probes=false", "slo={e2e: {p99: 1ms}}")
    assert [(each.concurrency, each.goodput_per_s, bool(each.missed)) for each in summary.stages] == [
        (1, 0, True),
        (6, 0, True),
    ]
    assert sum(each.requests.sent for each in summary.stages) == summary.requests.sent
    assert "goodput/s" in (tmp_path / "run/report.html").read_text()
    assert_judged_alike(tmp_path / "run")


@pytest.mark.slow
def test_a_search_on_the_simulator_ends_with_a_capacity_and_a_recovery(tmp_path):
    workloads = "workloads={kind: chat, max_tokens: 20, extra: {ignore_eos: true}}"
    flags = ["--slots", "4", "--step-ms", "20"]
    summary = run_on(tmp_path, flags, "capacity", workloads, "slo={ttft: {p95: 3s}}", duration="45s")
    assert (summary.verdict, summary.capacity.recovered) == ("pass", True)
    assert 0 < summary.capacity.rate < summary.capacity.interval[1]
