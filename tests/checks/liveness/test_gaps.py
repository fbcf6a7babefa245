"""Stalls that only the stored timings show."""

import pytest
from harness import cli, launched
from judge.histories import alive, began, closed, ended, exchange, found, judge_of, sent

import loadchaos
from loadchaos.data import events
from loadchaos.data.exchange import Gap
from loadchaos.store.database import read_record


def stream_with(gap, *meanwhile, ending="whole", **profile):
    made = exchange(1, gap.until, ending=ending)
    end = ended(made)
    end.gap = gap
    return judge_of(sent(made), *meanwhile, end, alive(gap.until + 5), **profile)


NEWER_IS_SERVED = events.Flowed(6, 6, newest_served=5)


@pytest.mark.parametrize(("ending", "cause"), [("whole", "starved"), ("left", "silent")])
def test_a_long_gap_while_newer_requests_were_served_is_a_warning(ending, cause):
    assert found(stream_with(Gap(2, 30, 3), NEWER_IS_SERVED, ending=ending)) == [("warning", "stalled", cause)]


def test_a_gap_within_the_patience_or_of_the_whole_server_is_none():
    assert found(stream_with(Gap(2, 10, 3), NEWER_IS_SERVED)) == []
    assert found(stream_with(Gap(2, 30, 3))) == []


def test_the_profiles_patience_is_a_promise_but_not_in_a_window_of_silence():
    patience = {"token_gap": 2}
    assert found(stream_with(Gap(2, 8, 3), patience=patience)) == [("error", "stalled", "starved")]
    assert found(stream_with(Gap(2, 8, 3), began(2, "silence"), closed(8), patience=patience)) == []


def test_a_request_that_the_run_looked_into_is_not_reported_twice():
    made = exchange(1, 30)
    end, silence = ended(made), events.Silence(made.row.key, 11, 10, chunks=3)
    end.gap = Gap(2, 30, 3)
    judge = judge_of(sent(made), NEWER_IS_SERVED, events.FellSilent(13, [silence]), events.MovedAgain(30), end)
    assert [finding.count for finding in judge.findings()] == [1]


def test_judge_finds_a_stall_that_the_run_had_the_patience_for(tmp_path):
    freeze = "chaos.actions=[{do: freeze, at: 0.5s, for: 2.5s, allows: []}]"
    sets = ["load.duration=3.5s", "probes=false", "chaos.cancel=0", "record.exchanges=0", freeze]
    url, launch = launched()
    assert loadchaos.run("throughput", url=url, sets=[launch, *sets], out=tmp_path / "run").verdict == "pass"
    again = cli("judge", tmp_path / "run", "--out", tmp_path / "again", "--set", "patience.token_gap=0.5s")
    assert again.returncode == 1
    assert [(finding.code, finding.cause) for finding in read_record(tmp_path / "again").findings] == [
        ("stalled", "starved")
    ]
