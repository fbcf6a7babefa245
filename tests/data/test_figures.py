from math import ceil
from random import Random

import pytest

from loadchaos.data import histogram
from loadchaos.data.exchange import Row
from loadchaos.data.stats import chance_of_rise, slope, wilson
from loadchaos.data.tally import Tally, total


@pytest.mark.parametrize("percent", [1, 50, 90, 99, 100])
def test_merged_percentiles_are_within_one_percent(percent):
    rng, merged, other = Random(1), {}, {}
    values = [rng.lognormvariate(-3, 2) for _ in range(1000)]
    histogram.record(merged, values[:300])
    histogram.record(other, values[300:])
    histogram.merge(merged, other)
    assert histogram.percentile_s(merged, percent) == pytest.approx(sorted(values)[ceil(percent * 10) - 1], rel=0.01)


def test_histograms_of_nothing_and_of_no_time():
    assert histogram.percentile_s({}, 50) is None
    histogram.record(instant := {}, [0, -0.001])
    assert instant == {0: 2}


@pytest.mark.parametrize(
    ("count", "out_of", "interval"),
    [(0, 10, (0, 0.2775)), (5, 10, (0.2366, 0.7634)), (10, 10, (0.7225, 1)), (12, 10, (0.7225, 1)), (0, 0, (0, 1))],
)
def test_wilson(count, out_of, interval):
    assert wilson(count, out_of) == pytest.approx(interval, abs=1e-4)


def test_an_outlier_does_not_move_the_slope():
    assert slope([(x, 1000 if x == 9 else 2 * x) for x in range(10)]) == 2
    assert slope([(1, 1), (1, 5)]) == slope([]) == 0


def test_only_a_steady_rise_is_unlikely():
    assert chance_of_rise(range(12)) < 1e-4
    assert min(map(chance_of_rise, ([5] * 12, range(12, 0, -1), [1, 2]))) > 0.5


def test_tallies_add_up_and_time_only_what_happened():
    rows = [
        Row("a", 1, "chat", 1, 2, first=2.5, end=4.5, outcome="completed", tokens=5, judged=True, prompt_tokens=9),
        Row("b", 1, "chat", 1, 1, first=1.5, end=2, outcome="cancelled", left="stream", tokens=3, estimated=True),
        Row("c", 1, "chat", 1, 1, end=2, outcome="shed"),
        Row("d", 1, "chat", 1, 1, end=2, outcome="failed", flagged=True),
    ]
    whole, parts = Tally(), [Tally() for _ in rows]
    for row, part in zip(rows, parts, strict=True):
        whole.count(row)
        part.count(row)
    assert total(parts) == whole
    assert (whole.sent, whole.judged, whole.flagged, whole.estimated, whole.left) == (4, 1, 1, 3, {"stream": 1})
    times = (whole.ttft, whole.tpot, whole.e2e, whole.lateness)
    assert [sum(each.values()) for each in times] == [2, 1, 1, 4]
    assert [histogram.percentile_s(each, 100) for each in times] == pytest.approx([0.5, 0.5, 2.5, 1], rel=0.01)
