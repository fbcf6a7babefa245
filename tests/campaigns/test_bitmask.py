"""The founding case: a crash that takes a cancel."""

import pytest
from harness import errors, launched, run_on

import loadchaos

FAULT = ["--fault", "bitmask"]


@pytest.mark.parametrize("profile", ["bitmask-cancel", "mixed"])
def test_one_crash_with_the_cancel_before_it_and_the_traceback(profile, tmp_path):
    (crash,) = run_on(tmp_path, FAULT, profile).findings
    assert (crash.code, crash.count) == ("crash", 1)
    assert crash.cancels_before
    assert crash.in_flight
    assert crash.casualties
    assert "apply_grammar_bitmask" in crash.log


@pytest.mark.parametrize(("flags", "sets"), [(FAULT, ["chaos.cancel=0"]), ([], [])], ids=["cancels off", "fault off"])
@pytest.mark.parametrize(("profile", "options"), [("bitmask-cancel", {}), ("mixed", {"requests": 80})])
@pytest.mark.slow
def test_it_takes_both_the_fault_and_a_cancel(profile, options, flags, sets, tmp_path):
    once = ["scripts.1.repeat=1"] if profile == "bitmask-cancel" else []
    assert run_on(tmp_path, [*flags, "--step-ms", "2"], profile, *sets, *once, **options).verdict == "pass"


@pytest.mark.slow
def test_a_launched_server_is_restarted_up_to_the_limit(tmp_path):
    url, launch = launched(*FAULT)
    summary = loadchaos.run("mixed", url=url, sets=[launch, "target.max_restarts=1"], duration="2m", out=tmp_path)
    (crash,) = errors(summary)
    assert (crash.count, [incident.kind for incident in summary.incidents]) == (2, ["restart"])
    assert "IndexError" in (tmp_path / "server.log").read_text()
