"""Held work that cannot be repeated is an error once the rest of the run rules out another client."""

import pytest
from judge.histories import BASELINE, feed, found, judge_of, request

from loadchaos.campaigns.judging import judge_for
from loadchaos.data import events
from loadchaos.data.events import Held
from loadchaos.data.record import Gauges


def scrapes(at, *counts, prompted=None):
    """One a second."""
    totals = prompted or [0] * len(counts)
    readings = [Gauges(running=count, prompted=total) for count, total in zip(counts, totals, strict=True)]
    return [events.Scraped(at + second, at + second, gauges) for second, gauges in enumerate(readings)]


def round_that_leaves_one(at, *, remaining):
    held = events.IdleWatched(at + 9, Held(1, 7, 40, repeat="released"))
    return [*request(at, at + 1, ending="left"), held, *scrapes(at + 10, remaining), events.RoundEnded(at + 11)]


def severity(*history):
    ((severity, code, _),) = found(judge_of(*history))
    assert code == "orphan"
    return severity


@pytest.mark.parametrize(("rounds", "expected"), [(2, "warning"), (3, "error")])
def test_a_rare_race_comes_again(rounds, expected):
    assert severity(*(round_that_leaves_one(20 * number, remaining=0) for number in range(rounds))) == expected


def test_a_rare_race_piles_up():
    assert severity(round_that_leaves_one(0, remaining=1), round_that_leaves_one(20, remaining=2)) == "error"


@pytest.mark.parametrize(
    ("silence", "expected"),
    [
        (scrapes(13, 0, 1, 1, 0), "warning"),
        (scrapes(13, 0, 0, 0, 0, prompted=[0, 30, 30, 30]), "warning"),
        ([*scrapes(13, 0), *request(13.5, 14.5), *scrapes(14, 1, 0, 0)], "error"),
    ],
    ids=["a request arrives", "a prompt is counted", "the request is ours"],
)
def test_a_client_that_is_seen_to_arrive_may_explain_every_time(silence, expected):
    first, *later = (round_that_leaves_one(20 * number, remaining=0) for number in range(3))
    assert severity(first, silence, *later) == expected


@pytest.mark.parametrize(("at_start", "stuck"), [(0, 0), (1, 1)])
def test_work_that_the_baseline_leaves_behind_is_not_the_servers_idle_level(at_start, stuck):
    judge = judge_for(judge_of().view.profile)
    feed(judge, events.Learned(0, BASELINE), events.Serving(0), scrapes(1, at_start, 1), events.BaselineEnded(3))
    assert judge.view.gauges.stuck == stuck
