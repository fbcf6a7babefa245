"""A condition counts as tested only where the server showed that it took effect."""

import pytest
from checks.cache.test_cache import scraped, send
from checks.computation.computed import prepared, reply, witnessed
from judge.histories import BASELINE, coverage, feed, judge_of, request
from msgspec.structs import replace

from loadchaos.data import events
from loadchaos.data.events import PrefixTrial
from loadchaos.data.op import Op
from loadchaos.traffic.known import adapted
from loadchaos.traffic.models import without_unproven_adapters

BY_COUNTER = [PrefixTrial([send(100, counted=0), send(100, counted=96)], 0.01)]
BY_TIME = [PrefixTrial([send(100, wait=1), send(100, wait=0.1)], 0.1, 100)] * 2
NO_HIT = [PrefixTrial([send(100, counted=0), send(100, counted=0)], 0.01)]


def resent(judge, replies, manner="warm"):
    for number, made in enumerate(replies):
        *before, last = witnessed(number, made, manner=manner)
        feed(judge, before, replace(last, is_repeat=True))
    return judge


def uncounted(wait=0.01):
    made = reply(cached_tokens=None)
    made.row.first = made.row.sent + wait
    return made


def hits(judge):
    return coverage(judge, "after a cache hit").judged


def test_hits_are_counted_by_usage():
    assert hits(resent(prepared(), [reply(cached_tokens=count) for count in (96, 0, 16, 80)])) == 2


@pytest.mark.parametrize(
    ("trials", "rise", "expected"), [(BY_COUNTER, 9000, 5), (BY_COUNTER, 0, 0), (BY_COUNTER, 100, 2), (NO_HIT, 9000, 0)]
)
def test_without_usage_hits_are_counted_as_far_as_the_counter_rose(trials, rise, expected):
    judge = feed(prepared(), events.WitnessResent(0, trials), scraped(0.5, cache_hit=500))
    assert hits(feed(resent(judge, [uncounted() for _ in range(5)]), scraped(2, cache_hit=500 + rise))) == expected


@pytest.mark.parametrize(("trials", "expected"), [(BY_TIME, 2), (BY_TIME[:1], 0), (NO_HIT, 0)])
def test_without_counters_hits_are_counted_by_early_first_tokens(trials, expected):
    judge = feed(prepared(), events.WitnessResent(0, trials))
    assert hits(resent(judge, [uncounted(wait) for wait in (0.1, 0.9, 0.2, 3)])) == expected


@pytest.mark.parametrize(("replicas", "expected"), [(1, 2), (3, 0)])
def test_no_more_witnesses_count_as_preempted_than_the_counter_rose_by(replicas, expected):
    judge = feed(prepared(), scraped(0.5, preempted=0))
    judge.view.gauges.sees_all = replicas == 1
    feed(resent(judge, [reply() for _ in range(9)]), scraped(2, preempted=2))
    assert coverage(judge, "after a preemption").judged == expected


@pytest.mark.parametrize(("stage", "expected"), [("stream", 1), ("upload", 0), ("waiting", 0)])
def test_a_cancel_counts_if_the_server_had_begun_its_reply(stage, expected):
    judge = resent(feed(prepared(), request(0.5, 0.9, ending="left", left=stage)), [reply()])
    (entry,) = (each for each in judge.coverage() if each.check.endswith("after a cancel"))
    assert entry.judged == expected


@pytest.mark.parametrize(("names", "expected"), [({}, 0), ({"tuned": "m:tuned"}, 1)])
def test_an_adapter_counts_if_it_was_seen_to_change_a_reply(names, expected):
    baseline = replace(BASELINE, adapters=["tuned"], adapter_names=names)
    assert coverage(resent(prepared(baseline=baseline), [reply()], "adapter"), "another adapter").judged == expected
    op = adapted(Op({"model": "tuned", "messages": []}), baseline)
    assert op.body["model"] == names.get("tuned", "tuned")
    assert len(without_unproven_adapters({"other-model"}, op, baseline)) == expected


def test_nothing_counts_without_witnesses():
    assert hits(feed(judge_of(), scraped(0, cache_hit=0), scraped(1, cache_hit=900))) == 0
