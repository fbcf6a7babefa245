import random
from io import StringIO

import pytest
from report import records
from rich.console import Console

from loadchaos.data.baseline import Feature
from loadchaos.data.record import Record, Round
from loadchaos.report.compare import compare, print_comparison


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
    for window in new.windows:
        window.tallies["chat"] = records.tally(random.Random(1), failed=2)
    assert compare(records.passing(20), new).regressions == ["Failed: 0% to 9.1%"]


def test_reference_rounds_are_compared_where_both_have_them() -> None:
    old, new = records.passing(40), records.passing(40)
    new.windows[20:] = records.passing(40, speed=0.2).windows[20:]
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
    for part in ("REGRESSED", "json_schema was enforced and is now accepted", "chat template", "[bold red]"):
        assert part in output.getvalue()
