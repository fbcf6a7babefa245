"""The profile's control over the verdict."""

import pytest
from harness import errors, run_on

CUT = ["--fault", "stream-cut", "--step-ms", "1"]
STREAMS = {"workloads": [{"stream": 1, "max_tokens": 32}], "chaos": {"cancel": 0}, "load": {"requests": 100}}
COUNT = {"messages": [{"role": "user", "content": "Count from 1 to 10, separated by commas."}], "max_tokens": 60}


@pytest.mark.parametrize(
    ("rule", "verdict"),
    [
        ({"mute": "known, tracked upstream"}, "pass"),
        ({"mute": "another one", "matching": "no such words"}, "fail"),
        ({"tolerate": "90%"}, "pass"),
        ({"tolerate": "1%"}, "fail"),
        ({"severity": "warning"}, "pass"),
    ],
)
def test_a_rule_changes_the_severity_and_keeps_the_finding(rule, verdict, tmp_path):
    summary = run_on(tmp_path, CUT, STREAMS | {"findings": [{"code": "stream-cut", **rule}]})
    (finding,) = summary.findings
    assert (summary.verdict, bool(finding.muted)) == (verdict, verdict == "pass")


def test_only_missed_thresholds_are_errors(tmp_path):
    slo = [{"workload": "chat", "e2e": {"p50": "1ms", "p99": "1h"}}, {"max_error_rate": 0, "min_tokens_per_s": 1e9}]
    summary = run_on(tmp_path, [], STREAMS | {"slo": slo, "probes": False}, requests=10)
    assert [(each.code, each.cause) for each in errors(summary)] == [("slo", "e2e p50 of chat"), ("slo", "tokens/s")]


def test_a_users_own_expectations(tmp_path):
    kept = {"contains": "2, 3", "regex": r"9, \d+", "finish_reason": "stop", "status": 200}
    broken = [
        {"contains": "eleven"},
        {"regex": "^x"},
        {"schema": {"type": "object"}},
        {"finish_reason": "length"},
        {"status": 400},
    ]
    workloads = [{"kind": "custom", "body": COUNT, "expect": expect} for expect in (kept, *broken)]
    workloads.append({"kind": "custom", "body": COUNT | {"temperature": -1}, "expect": {"status": 400}})
    summary = run_on(
        tmp_path, ["--step-ms", "1"], {"workloads": workloads, "probes": False, "chaos": {"cancel": 0}}, requests=70
    )
    assert sorted(each.cause.split()[0] for each in errors(summary)) == sorted(
        f"expect.{next(iter(each))}" for each in broken
    )
    assert summary.workloads["custom"].flagged == summary.workloads["custom-7"].flagged == 0
