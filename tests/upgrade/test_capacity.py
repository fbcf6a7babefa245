"""Figures for each stage, and the search for capacity."""

import pytest
from check.server.histories import feed, found, judge_of, request
from harness import assert_judged_alike, run_on

from loadchaos.data import events
from loadchaos.plan import capacity


def stage(judge, label, rate, served_per_s, seconds=10, faulty_every=0):
    """Requests arrive evenly, and wait in one queue."""
    at = judge.state.now + 1
    feed(judge, events.RoundBegan(at, 1, label=label, stages=[(seconds, rate)], is_open=label != capacity.IDLE))
    free = at
    for number in range(int(rate * seconds)):
        sent = at + number / rate
        free = max(free, sent) + 1 / served_per_s
        is_faulty = faulty_every and number % faulty_every == faulty_every - 1
        feed(judge, request(sent, free + 0.01, "!" * 30 if is_faulty else "1, 2, 3", first=free))
    feed(judge, events.RoundEnded(max(free, at + seconds) + 0.1))


def searched(served_per_s, faulty_every=lambda rate: 0, **profile):
    judge = judge_of(mode="capacity", **profile)
    stage(judge, capacity.IDLE, 2, served_per_s)
    while (rate := capacity.next_rate(judge.stages.stages)) is not None:
        stage(judge, capacity.SEARCH, rate, served_per_s, faulty_every=faulty_every(rate))
    return judge


@pytest.mark.parametrize("slo", [[], [{"ttft": {"p95": 60.0}}]], ids=["default", "generous"])
@pytest.mark.parametrize("served_per_s", [3, 11, 37])
def test_the_search_finds_where_the_queue_starts_to_grow(served_per_s, slo):
    judge = searched(served_per_s, slo=slo)
    assert judge.stages.capacity.rate == pytest.approx(served_per_s, rel=0.1)
    assert found(judge) == []


@pytest.mark.parametrize(("faulty_every", "rate"), [(lambda rate: 40, 11), (lambda rate: 5 * (rate > 6), 6)])
def test_only_faults_that_come_with_load_set_the_capacity(faulty_every, rate):
    judge = searched(11, faulty_every)
    assert judge.stages.capacity.rate == pytest.approx(rate, rel=0.1)
    assert found(judge) == [("error", "degenerate", "bangs")]


def test_a_threshold_that_no_load_meets_is_an_error():
    assert found(searched(5, slo=[{"ttft": {"p95": 0.01}}])) == [("error", "slo", "capacity")]


@pytest.mark.parametrize(("afterwards", "expected"), [(10, []), (3, [("error", "slowdown", "no recovery")])])
def test_recovery(afterwards, expected):
    judge = searched(10)
    stage(judge, capacity.RECOVERY, 5, afterwards)
    assert found(judge) == expected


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
