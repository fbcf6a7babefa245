"""What an action did to the figures is no regression."""

import pytest
from report import records

from loadchaos.compare.comparison import compare
from loadchaos.data.record import Round
from loadchaos.data.upgrade import Upgrade


@pytest.fixture(params=[None, Upgrade("old")], ids=["separate", "paired"])
def paired(request):
    return request.param


def in_rounds(**options):
    record = records.passing(200, **options)
    record.rounds = [
        Round(n + 1, "load", "mixed", 2 + 20 * n, 22 + 20 * n, 22 + 20 * n, [], 22 + 20 * n) for n in range(10)
    ]
    return record


def killed_in_each_round(refused, **options):
    record = in_rounds(**options)
    for second in range(5, 200, 20):
        record.run.windows.append(records.done("kill", second + 2.2, second + 3.5, "refused", "cut"))
        record.slices[second].tallies["chat"].failed = refused
    return record


def test_losses_that_a_window_allowed_are_not_counted(paired):
    comparison = compare(killed_in_each_round(10), killed_in_each_round(400, seed=2), paired)
    (failed,) = [change for change in comparison.performance if change.name == "Failed"]
    assert (comparison.verdict, failed.new, failed.judgement) == ("pass", 0, "no clear change")


def test_what_is_worse_between_the_windows_is_still_a_regression(paired):
    new = killed_in_each_round(10, seed=2, speed=0.5)
    for second in range(15, 200, 20):
        new.slices[second].tallies["chat"].failed = 100
    comparison = compare(killed_in_each_round(10), new, paired)
    assert {"Failed", "Output tokens/s"} <= {c.name for c in comparison.performance if c.judgement == "worse"}


def test_runs_with_other_actions_are_not_judged(paired):
    new = in_rounds(seed=2, speed=0.5)
    new.run.windows = [records.done("reset-cache", 30, 30)]
    comparison = compare(in_rounds(), new, paired)
    assert {change.judgement for change in comparison.performance} == {"not judged"} and not comparison.regressed
    assert "the actions differ (only the new run had reset-cache)" in comparison.differences[-1]


def test_a_fault_that_is_injected_after_the_load_excuses_no_slowdown(paired):
    new = in_rounds(seed=2, speed=0.5)
    new.run.windows = [records.done("kill", 203, 204, "cut")]
    assert compare(in_rounds(), new, paired).regressed
