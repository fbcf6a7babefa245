"""kill, terminate and freeze, on a launched simulator."""

import pytest
from actions.runs import history, load_rows, on_launched, run, story
from harness import assert_judged_alike, errors

from loadchaos.data.events import ActionBegan, ActionEnded

RESTARTED = ["ActionBegan", "Serving", "ActionUndone", "ActionEnded"]
SHORT_PATIENCE = {"first_token": 2, "token_gap": 2}


def test_a_killed_server_is_started_again_while_the_load_goes_on(tmp_path):
    profile = on_launched([{"do": "kill", "at": 0.5, "for": 1}], target={"max_restarts": 0}, seconds=6)
    summary = run(profile, tmp_path / "run")
    assert story(tmp_path / "run") == [*RESTARTED, "LoadEnded"]
    began, ended = history(tmp_path / "run", ActionBegan, ActionEnded)
    inside = [row for row in load_rows(tmp_path / "run") if began.at < row.sent < ended.at]
    assert 2 <= len(inside) <= 30 * (ended.at - began.at), "its two clients go on, and do not spin"
    assert errors(summary) == []
    assert_judged_alike(tmp_path / "run")


def test_terminate_lets_open_streams_finish(tmp_path):
    workloads = [{"stream": 1, "max_tokens": 300, "extra": {"ignore_eos": True}}]
    summary = run(on_launched([{"do": "terminate", "at": 0.3}], seconds=0.6, workloads=workloads), tmp_path)
    assert story(tmp_path) == [*RESTARTED, "LoadEnded"]
    (began,) = history(tmp_path, ActionBegan)
    assert [(row.outcome, row.end > began.at) for row in load_rows(tmp_path)] == [("completed", True)] * 2
    assert errors(summary) == []


def test_a_server_that_does_not_drain_in_time_is_killed(tmp_path):
    workloads = [{"stream": 1, "max_tokens": 20_000, "extra": {"ignore_eos": True}}]
    run(on_launched([{"do": "terminate", "at": 0.3}], seconds=1, workloads=workloads, patience={"drain": 1}), tmp_path)
    assert story(tmp_path) == [*RESTARTED, "LoadEnded"]
    assert {row.outcome for row in load_rows(tmp_path)} != {"completed"}


def test_overlapping_freezes_hold_until_the_later_one_is_undone(tmp_path):
    actions = [{"do": "freeze", "at": 0.3, "for": 1.5}, {"do": "freeze", "at": 0.8, "for": 2.5}]
    summary = run(on_launched(actions, "--variant", "engine-process", seconds=4, patience=SHORT_PATIENCE), tmp_path)
    began, _, _, ended = history(tmp_path, ActionBegan, ActionEnded)
    ends = [row.end for row in load_rows(tmp_path)]
    assert [end for end in ends if began.at + 0.5 < end < ended.at - 0.2] == []
    assert max(ends) > ended.at
    assert errors(summary) == []


def test_a_signal_waits_for_the_restart_after_another(tmp_path):
    actions = [
        {"do": "freeze", "at": 0.1, "for": 0.5},
        {"do": "kill", "at": 0.3, "for": 1},
        {"do": "freeze", "at": 0.9, "for": 0.2},
    ]
    summary = run(on_launched(actions, seconds=8), tmp_path)
    assert story(tmp_path)[-7:] == [*RESTARTED[1:], "ActionBegan", "ActionUndone", "ActionEnded", "LoadEnded"]
    assert [ended.took_effect for ended in history(tmp_path, ActionEnded)] == [True] * 3
    assert errors(summary) == []


@pytest.mark.slow
def test_a_freeze_without_for_is_a_hang_and_is_undone_before_the_restart(tmp_path):
    summary = run(on_launched([{"do": "freeze", "at": 0.3}], patience=SHORT_PATIENCE), tmp_path)
    assert story(tmp_path) == ["ActionBegan", "ActionEnded", "LoadCleared", "ActionUndone", "Disturbed", "Serving"]
    assert [finding.code for finding in errors(summary)] == ["hang"]


def test_a_kill_that_allows_nothing_is_a_crash(tmp_path):
    summary = run(on_launched([{"do": "kill", "at": 0.3, "for": 600, "allows": []}]), tmp_path)
    assert [finding.code for finding in errors(summary)] == ["crash"]
    assert story(tmp_path)[-1] in ("Serving", "LoadEnded")


def test_a_server_that_does_not_start_again_ends_the_run_with_the_reason(tmp_path):
    profile = on_launched([{"do": "kill", "at": 0.3}], seconds=60)
    profile["target"]["launch"] = f"mkdir {tmp_path}/once || exit 9; {profile['target']['launch']}"
    summary = run(profile, tmp_path / "run")
    assert summary.verdict != "pass"
    assert "after the action kill, the launch command exited with status 9" in " ".join(summary.reasons)


def test_a_process_fault_is_an_action_whose_window_covers_the_restart(tmp_path):
    chaos = {"cancel": 0, "processes": ["pause"]}
    profile = on_launched([], "--variant", "engine-process", seconds=0.3, chaos=chaos, patience={"token_gap": 1})
    summary = run(profile, tmp_path)
    assert story(tmp_path) == ["ActionBegan", "ActionUndone", "Serving", "ActionEnded"]
    (began,) = history(tmp_path, ActionBegan)
    assert (began.op.action.name, began.terms.allows) == ("freeze", ("refused", "cut", "silence"))
    assert [finding.title for finding in summary.findings] == ["/health stays green over a frozen engine"]
