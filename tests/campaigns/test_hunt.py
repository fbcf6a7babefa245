import pytest
from harness import errors, run_on


@pytest.mark.slow
def test_a_hunt_finds_a_fault_with_no_hint(tmp_path):
    summary = run_on(tmp_path, ["--fault", "engine-dead"], "hunt", "hunt.stop_on_first=true", duration="3m")
    assert [finding.code for finding in errors(summary)] == ["crash"]


@pytest.mark.slow
def test_a_hunt_leaves_a_healthy_server_alone(tmp_path):
    summary = run_on(tmp_path, [], "hunt", duration="12s")
    assert (summary.verdict, summary.findings) == ("pass", [])
    assert any("plain" in pair for pair in summary.pairs.exercised)
