"""slowdown and leak over a night of reference rounds."""

from random import Random

import pytest
from judge.histories import coverage, feed, found, judge_of, requests

from loadchaos.data import events
from loadchaos.data.record import Gauges, Run, TimeSlice
from loadchaos.data.tally import Tally

USUAL = {"crowding": 1, "clients": 8, "prompt": 9, "running": None, "shed": 0}


def night(server, rounds=48, restart_at=None, **varying):
    """`server(share)` gives the tokens a second and the memory when that share of the night has passed.

    Each round has 1,000 requests. `varying` holds further figures, each as a function of the share.
    """
    history = []
    for number in range(rounds):
        at, share = 600.0 * number, number / rounds
        now = USUAL | {name: figure(share) for name, figure in varying.items()}
        speed, memory = server(share)
        shed, prompts = int(now["shed"]), int(now["prompt"]) * 1000
        tally = Tally(completed=1000 - shed, shed=shed, tokens=int(100 * speed), prompt_tokens=prompts)
        window = TimeSlice(at, at + 100, {"reference": tally}, now["clients"], Gauges(now["running"], memory=memory))
        history += [events.Serving(at)] if share == restart_at else []
        history += [events.RoundBegan(at, number + 1, "reference"), events.Scraped(at, at, crowding=now["crowding"])]
        history += [events.Measured(at + 100, window, steady=True), events.RoundEnded(at + 101, 100)]
    return judge_of(history, mode="nightly")


def repeated(judge, memory, growths, requests=1000):
    """Rounds of the same requests, in each of which the memory grows by so much."""
    for growth in growths:
        at, memory = judge.view.now + 1, memory + growth
        window = TimeSlice(at, at + 10, {"chat": Tally(completed=requests)})
        feed(judge, events.RoundBegan(at, 99, "recheck", label="the same requests again"))
        feed(judge, events.Measured(at + 10, window), events.RoundEnded(at + 11, 10, gauges=Gauges(memory=memory)))
    return judge


def trend_doubts(judge):
    found(judge)
    return [doubt for doubt in judge.doubts() if not doubt.startswith("nothing was tested")]


@pytest.mark.parametrize("rounds", [12, 96])
def test_decay_and_growth_are_found_through_noise(rounds):
    rng = Random(1)
    judge = night(lambda share: (1000 * (1 - share / 2) * rng.uniform(0.97, 1.03), 2e9 * (1 + share)), rounds)
    repeated(judge, 4e9, [2e9 / rounds] * 5)
    assert found(judge) == [("error", "slowdown", "throughput"), ("error", "leak", "memory")]


@pytest.mark.parametrize(
    ("growths", "severity", "is_open"),
    [
        ([20e6] * 5, "error", False),
        ([20e6, 0, 1e6, -1e6, 0], "warning", False),
        ([16e6, 12e6, 10e6, 8e6, 6e6], "warning", True),
        ([0, 0, 100e6, 0, 0], "warning", True),
        ([], "warning", True),
    ],
    ids=["a leak", "a cache of requests", "growth that slows", "one jump", "no repeats"],
)
def test_growth_is_a_leak_only_if_it_goes_on_under_the_same_requests(growths, severity, is_open):
    judge = repeated(night(lambda share: (1000, 2e9 + 960e6 * share)), 2.96e9, growths)
    assert found(judge) == [(severity, "leak", "memory")]
    assert bool(trend_doubts(judge)) == is_open


@pytest.mark.parametrize(
    ("growth", "expected", "is_open"),
    [(0, [], False), (4e6, [("warning", "leak", "memory")], True), (20e6, [("error", "leak", "memory")], False)],
)
def test_a_short_night_follows_up_a_small_rise(growth, expected, is_open):
    judge = repeated(night(lambda share: (1000, 800e6 + 48e6 * share), rounds=12), 848e6, [growth] * 5)
    assert (found(judge), bool(trend_doubts(judge))) == (expected, is_open)


@pytest.mark.parametrize(("wander", "severity"), [(0, "error"), (3e6, "warning")])
def test_a_small_leak_is_an_error_where_memory_is_otherwise_steady(wander, severity):
    rng = Random(1)
    judge = night(lambda share: (1000, 200e6 + 72e6 * share + rng.uniform(-wander, wander)))
    assert found(repeated(judge, 272e6, [1.5e6] * 5)) == [(severity, "leak", "memory")]


def test_a_leak_that_begins_late_is_found():
    judge = repeated(night(lambda share: (1000, 2e9 + 4e9 * max(0, share - 0.6))), 3.6e9, [80e6] * 5)
    assert found(judge) == [("error", "leak", "memory")]


@pytest.mark.parametrize("seed", range(5))
def test_noise_and_a_cache_that_fills_are_not_trends(seed):
    rng = Random(seed)
    judge = night(lambda share: (1000 * rng.uniform(0.6, 1.4), 2e9 * (1 + min(share, 0.45)) * rng.uniform(0.98, 1.02)))
    assert [each for each in found(judge) if each[0] == "error"] == []
    assert coverage(judge, "Memory").judged == 1


def test_a_leak_is_not_hidden_by_a_restart():
    judge = night(lambda share: (1000, 2e9 * (1 + 2 * (share % 0.5))), restart_at=0.5)
    assert found(repeated(judge, 4e9, [80e6] * 5)) == [("error", "leak", "memory")]


@pytest.mark.parametrize(
    "cause",
    [
        {"crowding": lambda share: 1 + 2 * share},
        {"prompt": lambda share: 800 + 900 * share},
        {"running": lambda share: 8 + 8 * share},
        {"shed": lambda share: 500 * share},
    ],
    ids=lambda cause: next(iter(cause)),
)
def test_a_slowdown_with_another_cause_is_neither_an_error_nor_a_pass(cause):
    judge = night(lambda share: (1000 * (1 - share / 2), 2e9), **cause)
    assert found(judge) == [("warning", "slowdown", "throughput")]
    assert "the server slowed down, but" in trend_doubts(judge)[0]


def test_a_machine_that_grows_crowded_excuses_a_steady_run_too():
    judge = judge_of(requests(100))
    for at in range(3, 33):
        window = TimeSlice(at, at + 1, {"chat": Tally(completed=9, tokens=1000 - 20 * at)})
        feed(judge, events.Scraped(at, at, crowding=1 + at / 5), events.Measured(at + 1, window, steady=True))
    assert found(feed(judge, events.RoundEnded(34))) == [("warning", "slowdown", "throughput")]


def test_an_embedding_model_slows_down_by_its_inputs():
    judge = night(lambda share: (0, 2e9), prompt=lambda share: 100 * (1 - share / 2))
    assert found(judge) == [("error", "slowdown", "throughput")]


@pytest.mark.parametrize(("rounds", "restart_at"), [(9, None), (16, 0.5)])
def test_a_night_with_too_few_references_is_inconclusive(rounds, restart_at):
    judge = night(lambda share: (1000 * (1 - share), 2e9), rounds, restart_at)
    assert (found(judge), coverage(judge, "Speed holds").judged) == ([], 0)
    assert "it takes 10 reference rounds" in trend_doubts(judge)[0]


def test_a_night_that_cannot_see_memory_says_so():
    judge, run = night(lambda share: (1000, None)), Run("", "", "", 1, "", "")
    assert (found(judge), trend_doubts(judge)) == ([], [])
    judge.update_record(run)
    assert run.caveats[0].startswith("This night could not have found a memory leak")


def test_a_growing_queue_tests_no_trend():
    judge = night(lambda share: (1000, 2e9 * (1 + share)), clients=lambda share: int(8 + 200 * share))
    assert (found(judge), coverage(judge, "Memory").judged) == ([], 0)
    assert "queue kept growing" in coverage(judge, "Memory").why
    assert "queue kept growing" in trend_doubts(judge)[0]
