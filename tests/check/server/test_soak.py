"""slowdown and leak over a night of reference rounds."""

from random import Random

import pytest
from check.server.histories import coverage, found, judge_of

from loadchaos.data import events
from loadchaos.data.record import Gauges, Window
from loadchaos.data.tally import Tally


def night(
    server, rounds=48, restart_at=None, crowding=lambda share: 1, clients=lambda share: 8, prompt=lambda share: 9
):
    """`server(share)` gives the tokens a second and the memory when that share of the night has passed."""
    history = []
    for number in range(rounds):
        at, share = 600.0 * number, number / rounds
        speed, memory = server(share)
        tally = Tally(completed=1, tokens=int(100 * speed), prompt_tokens=int(prompt(share)))
        window = Window(at, at + 100, {"reference": tally}, clients(share), Gauges(memory=memory))
        history += [events.Serving(at)] if share == restart_at else []
        history += [events.RoundBegan(at, number + 1, "reference"), events.Scraped(at, at, crowding=crowding(share))]
        history += [events.Measured(at + 100, window, steady=True), events.RoundEnded(at + 101, 100)]
    return judge_of(history, mode="nightly")


@pytest.mark.parametrize("rounds", [12, 96])
def test_decay_and_growth_are_found_through_noise(rounds):
    rng = Random(1)
    judge = night(lambda share: (1000 * (1 - share / 2) * rng.uniform(0.97, 1.03), 2e9 * (1 + share)), rounds)
    assert found(judge) == [("error", "slowdown", "throughput"), ("error", "leak", "memory")]


@pytest.mark.parametrize("seed", range(5))
def test_noise_and_a_cache_that_fills_are_not_trends(seed):
    rng = Random(seed)
    judge = night(lambda share: (1000 * rng.uniform(0.6, 1.4), 2e9 * (1 + min(share, 0.45)) * rng.uniform(0.98, 1.02)))
    assert [each for each in found(judge) if each[0] == "error"] == []
    assert coverage(judge, "Memory").judged == 1


def test_a_leak_is_not_hidden_by_a_restart():
    assert found(night(lambda share: (1000, 2e9 * (1 + 2 * (share % 0.5))), restart_at=0.5)) == [
        ("error", "leak", "memory")
    ]


def test_a_machine_that_grows_crowded_excuses_a_slowdown():
    judge = night(lambda share: (1000 * (1 - share / 2), 2e9), crowding=lambda share: 1 + 7 * share)
    assert found(judge) == [("warning", "slowdown", "throughput")]


def test_prompts_that_grow_excuse_a_slowdown():
    judge = night(lambda share: (1000 * (1 - share / 2), 2e9), prompt=lambda share: 800 + 900 * share)
    assert found(judge) == [("warning", "slowdown", "throughput")]


def test_a_short_night_tests_no_trend():
    judge = night(lambda share: (1000 * (1 - share), 2e9), rounds=5)
    assert (found(judge), coverage(judge, "Speed holds").judged) == ([], 0)


def test_a_growing_queue_tests_no_trend():
    judge = night(lambda share: (1000, 2e9 * (1 + share)), clients=lambda share: int(8 + 200 * share))
    assert (found(judge), coverage(judge, "Memory").judged) == ([], 0)
    assert "queue kept growing" in coverage(judge, "Memory").why
