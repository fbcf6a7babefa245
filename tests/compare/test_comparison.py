import random
from io import StringIO

import pytest
from report import records
from rich.console import Console

from loadchaos.compare.comparison import compare, regressions_of
from loadchaos.data import histogram
from loadchaos.data.baseline import Feature
from loadchaos.data.coverage import Coverage
from loadchaos.data.record import Record, Round
from loadchaos.report.compare import print_comparison


def having(*findings: object) -> Record:
    record = records.passing(10)
    record.findings = list(findings)
    return record


@pytest.mark.parametrize("noise", [0.02, 0.5])
def test_noise_is_no_regression(noise: float) -> None:
    runs = [records.passing(20, seed=seed, noise=noise) for seed in range(12)]
    assert [c.regressions for old in runs[:3] for new in runs[3:] if (c := compare(old, new)).regressed] == []


@pytest.mark.parametrize(("speed", "judgement"), [(0.6, "worse"), (0.93, "within tolerance"), (1.5, "better")])
def test_a_change_of_speed_must_be_large_enough(speed: float, judgement: str) -> None:
    comparison = compare(records.passing(30), records.passing(30, seed=2, speed=speed))
    judged = {change.name: change.judgement for change in comparison.performance}
    assert judged["Output tokens/s"] == judged["Token gap p50"] == judgement
    assert comparison.regressed == (judgement == "worse")


def test_a_short_run_proves_nothing() -> None:
    comparison = compare(records.passing(2), records.passing(2, speed=0.5))
    assert {change.judgement for change in comparison.performance} == {"too little data"}


def test_more_failures_are_a_regression() -> None:
    new = records.passing(20)
    for window in new.slices:
        window.tallies["chat"] = records.tally(random.Random(1), failed=2)
    assert compare(records.passing(20), new).regressions == ["Failed: 0% to 9.1%"]


def test_reference_rounds_are_compared_where_both_have_them() -> None:
    old, new = records.passing(40), records.passing(40)
    new.slices[20:] = records.passing(40, speed=0.2).slices[20:]
    old.rounds = new.rounds = [Round(1, "reference", "", 2, 22, 22), Round(2, "load", "", 22, 42, 44)]
    comparison = compare(old, new)
    assert (comparison.basis, comparison.regressed) == ("reference rounds", False)


def test_another_load_is_not_judged_but_another_server_is() -> None:
    old, new = records.passing(20), records.passing(20, seed=2, speed=0.5)
    new.run.profile_yaml += "target: {url: 'http://127.0.0.1:9'}\n"
    assert compare(old, new).regressed and not compare(old, new).warnings
    new.run.profile_yaml = "load: {concurrency: 4}"
    comparison = compare(old, new)
    assert not comparison.regressed and "The profiles differ in load.concurrency." in comparison.warnings


def test_findings_match_by_code_and_cause() -> None:
    renumbered, other = records.crash(), records.crash()
    renumbered.id, other.cause = "F9", "OOM"
    assert not compare(having(records.crash()), having(renumbered)).regressed
    comparison = compare(having(records.crash(), records.bad_json()), having(renumbered, other))
    assert [(f.status, f.regressed) for f in comparison.findings] == [
        ("persisting", False),
        ("new", True),
        ("gone", False),
    ]


@pytest.mark.parametrize(
    ("was", "count", "regressed"), [("warning", 12, True), ("error", 16, False), ("error", 90, True)]
)
def test_a_persisting_finding_can_get_worse(was: str, count: int, regressed: bool) -> None:
    old, new = records.bad_json(), records.bad_json()
    old.severity, new.severity, new.count = was, "error", count
    assert compare(having(old), having(new)).regressed == regressed


def test_an_unfinished_or_brief_run_does_not_prove_a_finding_gone() -> None:
    for new in (records.cut_short(), records.passing(1)):
        assert [f.status for f in compare(having(records.bad_json()), new).findings] == ["unconfirmed"]


def test_lost_capabilities_and_prompt_tokens_are_printed() -> None:
    old, new, output = records.passing(10), records.hostile(), StringIO()
    new.run.baseline.features, new.run.baseline.prompt_tokens = {"json_schema": Feature("accepted")}, {"chat": 30}
    comparison = compare(old, new)
    print_comparison(Console(file=output), comparison)
    assert [change.name for change in comparison.lost] == ["json_schema"]
    assert comparison.prompt_tokens == {"chat": (21, 30)}
    for part in ("REGRESSED", "json_schema worked, and now has no visible effect", "chat template", "[bold red]"):
        assert part in output.getvalue()


@pytest.mark.parametrize("unfinished", [records.empty, records.cut_short])
def test_a_comparison_with_an_inconclusive_run_is_inconclusive(unfinished) -> None:
    assert compare(having(), having()).verdict == "pass"
    assert compare(having(), unfinished()).verdict == compare(unfinished(), having()).verdict == "inconclusive"
    assert compare(unfinished(), having(records.crash())).verdict == "fail"
    output = StringIO()
    print_comparison(Console(file=output), compare(having(), unfinished()))
    assert "INCONCLUSIVE" in output.getvalue() and "NO REGRESSION" not in output.getvalue()


def test_two_runs_that_failed_before_their_load_prove_nothing() -> None:
    run = having(records.crash())
    run.slices = []
    assert compare(run, run).verdict == "inconclusive"


@pytest.mark.parametrize(("seconds", "status", "verdict"), [(1, "unconfirmed", "inconclusive"), (9, "gone", "pass")])
def test_a_crash_is_gone_only_after_a_run_of_like_length(seconds, status, verdict) -> None:
    comparison = compare(having(records.crash()), records.passing(seconds))
    assert (comparison.findings[0].status, comparison.verdict) == (status, verdict)


def test_an_unconfirmed_warning_leaves_a_pass() -> None:
    assert compare(having(records.bad_json()), records.passing(1)).verdict == "pass"


@pytest.mark.parametrize("finding", [records.crash, records.bad_json])
def test_a_finding_is_not_gone_when_its_check_did_not_run(finding) -> None:
    old, new = having(finding()), having()
    old.run.coverage = new.run.coverage = [Coverage("Up", "crash", 1), Coverage("Parses", "bad-json", 9)]
    assert compare(old, new).findings[0].status == "gone"
    new.run.coverage = [Coverage("Up", "crash", 0, "no load"), Coverage("Parses", "bad-json", 0, "no JSON")]
    assert compare(old, new).findings[0].status == "unconfirmed"
    old.run.coverage = []
    assert compare(old, new).findings[0].status == "unconfirmed"


def test_speed_is_not_judged_on_a_crowded_machine_or_by_a_lagging_tester() -> None:
    crowded, lagging = records.passing(20, speed=0.5), records.passing(20, speed=0.5)
    crowded.run.tester.crowding = 2.0
    histogram.record(lagging.run.tester.loop_lag, [0.1] * 5)
    for new in (crowded, lagging):
        assert {change.judgement for change in compare(records.passing(20), new).performance} == {"not judged"}


def test_no_figure_can_fall_below_zero() -> None:
    performance = compare(records.passing(6, noise=1.5), records.passing(6, speed=0.05)).performance
    assert all(change.interval[0] >= -change.old for change in performance if change.interval)


def test_regressions_carry_both_values() -> None:
    old, new = records.passing(20), records.passing(20, speed=0.5)
    new.findings, new.run.baseline.features = [records.crash()], {"json_schema": Feature("accepted")}
    comparison = compare(old, new)
    finding, feature, figure, *_ = found = regressions_of(comparison)
    assert [each.text for each in found] == comparison.regressions
    assert (finding.kind, finding.name, finding.old, finding.new) == ("finding", "crash: KeyError", None, "error")
    assert (feature.kind, feature.old, feature.new) == ("feature", "enforced", "accepted")
    assert figure.kind == "figure" and figure.interval[0] < figure.new - figure.old < figure.interval[1] < 0


def test_a_killed_run_with_a_known_error_is_no_pass() -> None:
    new = having(records.crash())
    new.run.state = "killed"
    assert compare(having(records.crash()), new).verdict == "inconclusive"
