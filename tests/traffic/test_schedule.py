from collections import Counter
from itertools import islice, pairwise
from math import inf, sqrt
from statistics import mean, stdev

import pytest

from loadchaos.data.profile import Load, Stage
from loadchaos.traffic import schedule
from loadchaos.traffic.marker import marker, markers_in


def arrivals(seed=1, **load):
    return list(islice(schedule.arrivals(Load(**load), seed), 5000))


def test_constant_arrivals():
    assert arrivals(rate=4, duration=2, arrivals="constant") == [n / 4 for n in range(8)]


def test_bursts_keep_the_mean_rate():
    assert Counter(arrivals(rate=10, duration=2, arrivals="bursts", burst=5)) == {0: 5, 0.5: 5, 1: 5, 1.5: 5}


def test_poisson_gaps_are_exponential_and_fixed_by_the_seed():
    times = arrivals(rate=50, requests=5000)
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert (mean(gaps), stdev(gaps)) == pytest.approx((0.02, 0.02), rel=0.06)
    assert times == arrivals(rate=50, requests=5000) != arrivals(seed=2, rate=50, requests=5000)


def test_rates_ramp_up_hold_and_ramp_down():
    stages = [Stage(10, rate=20, ramp=True), Stage(10, rate=20), Stage(10, rate=2, ramp=True)]
    times = arrivals(stages=stages, arrivals="constant")
    assert times == sorted(times)
    assert times[:100] == pytest.approx([sqrt(n) for n in range(100)])
    assert Counter(at // 10 for at in times) == {0: 100, 1: 200, 2: 110}


def test_clients_ramp_and_step():
    load = Load(stages=[Stage(4, concurrency=8, ramp=True), Stage(2, concurrency=3)])
    assert [schedule.clients_at(schedule.stretches(load), at) for at in range(7)] == [1, 2, 4, 6, 3, 3, 0]
    assert (schedule.peak(load), schedule.is_open(load)) == (8, False)


def test_a_duration_scales_the_stages():
    load = Load(duration=8, stages=[Stage(30, rate=1), Stage(10, rate=2)])
    assert (schedule.stretches(load), schedule.is_open(load)) == ([(6, 1, 1), (2, 2, 2)], True)


def test_a_request_count_alone_sets_no_end():
    assert (schedule.duration_s(Load()), schedule.duration_s(Load(requests=5))) == (60, inf)
    assert schedule.clients_at(schedule.stretches(Load(requests=5, concurrency=3)), 1e9) == 3


def test_markers_are_unique_and_found_in_text():
    markers = [marker(scope, index) for scope in (0, 1, 27, 10**6) for index in (*range(700), 10**10)]
    assert len(set(markers)) == len(markers)
    assert markers_in("x".join(markers)) == markers


def test_a_miscopied_marker_is_nobodys():
    own = marker(1, 12345)
    copies = {own[:at] + letter + own[at + 1 :] for at in range(len(own)) for letter in ("", "a", "q", "z")} - {own}
    assert markers_in(" ".join(copies)) == []
