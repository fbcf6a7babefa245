"""The baseline learns how a server treats reasoning, and a fault of that server is still found."""

import pytest
from harness import errors, run_on


def chat(**settings):
    workload = {"kind": "chat", "max_tokens": 16, **settings}
    return {"load": {"requests": 40, "concurrency": 8}, "workloads": [workload], "chaos": {"cancel": 0}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "fault", "profile", "code"),
    [
        ("limit-on-answer", "overrun", chat(), "runaway"),
        ("unstated-reasoning", "usage-mismatch", chat(), "protocol"),
        ("always-thinks", "stop-ignored", chat(max_tokens=64, ingredients={"stop-string": 1}), "runaway"),
    ],
)
def test_a_habit_hides_no_fault(variant, fault, profile, code, tmp_path):
    summary = run_on(tmp_path, ["--variant", variant, "--fault", fault, "--step-ms", "0.5"], profile)
    assert {finding.code for finding in errors(summary)} == {code}
