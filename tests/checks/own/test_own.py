"""A run passes only if each of the team's checks ran on most of the replies that it applies to."""

import pytest
from judge.histories import found, judge_of, requests

from loadchaos.data.events import OwnChecksRan

RAISED = ("mine", "it raised KeyError")
DROPPED = ("mine", "it ended its process or did not return within 5 s, and was not run again")


@pytest.mark.parametrize(
    ("judged", "rest", "doubt"),
    [
        (100, {}, ""),
        (60, {"broken": [RAISED] * 40}, ""),
        (40, {"broken": [RAISED] * 60}, "only 40 of 100 replies"),
        (40, {"unchecked": 60}, "only 40 of 100 replies"),
        (40, {"broken": [RAISED] * 30, "unchecked": 30}, "only 40 of 100 replies"),
        (1, {"broken": [DROPPED], "missed": {"mine": 98}}, "only 1 of 100 replies"),
        (99, {"broken": [DROPPED], "missed": {"mine": 0}}, ""),
        (0, {"skipped": {"mine": 100}}, "skipped every reply"),
        (0, {"unchecked": 100}, "only 0 of 100 replies"),
        (0, {}, "no reply came whole"),
        # A check for a rare workload skips most replies, and would have skipped most of those that it did not get.
        (5, {"skipped": {"mine": 85}, "unchecked": 10}, ""),
        (2, {"skipped": {"mine": 90}, "broken": [RAISED] * 8}, "only 2 of 10 replies"),
    ],
)
def test_a_check_that_mostly_did_not_run_is_a_doubt(judged, rest, doubt):
    judge = judge_of(requests(30), OwnChecksRan(2, {"mine": judged}, **rest))
    assert found(judge) == []
    assert [doubt in each for each in judge.doubts()] == ([True] if doubt else [])


def test_each_check_is_held_to_it_alone():
    judge = judge_of(requests(30), OwnChecksRan(2, {"other": 100, "mine": 10}, broken=[RAISED] * 90))
    assert found(judge) == []
    assert [doubt.split()[2] for doubt in judge.doubts()] == ["mine"]
