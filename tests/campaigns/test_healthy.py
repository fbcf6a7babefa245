"""A healthy server is never blamed, whatever its dialect or oddity."""

import pytest
from harness import errors, run_on, slow_except

from loadchaos.sim.catalog import VARIANTS

FAST = ["--step-ms", "2"]

# With thousands of reasoning tokens in each reply, one run would take longer than all the others together.
# The variants with no chat API are in test_apis.py.
WITH_CHAT = VARIANTS.keys() - {"slow-reasoning", "messages-only", "embeddings-only"}


@pytest.mark.parametrize("variant", slow_except(WITH_CHAT, "vllm-old", "tgi"))
def test_mixed_passes(variant, tmp_path):
    summary = run_on(tmp_path, ["--variant", variant, *FAST], "mixed", requests=50, concurrency=8)
    assert (summary.verdict, errors(summary), summary.reasons) == ("pass", [], [])
    assert summary.requests.sent == 50
    assert summary.requests.completed
    assert summary.requests.cancelled


@pytest.mark.parametrize(
    "profile", ["smoke", "throughput", "forced-tool", "stop-with-format", "long-context", "truncated-tool"]
)
@pytest.mark.slow
def test_each_bundled_profile_passes(profile, tmp_path):
    summary = run_on(tmp_path, FAST, profile, requests=26)
    assert (summary.verdict, summary.findings, summary.requests.failed) == ("pass", [], 0)


def test_a_reasoning_model_gets_a_budget_so_that_its_replies_are_judged(tmp_path):
    summary = run_on(tmp_path, ["--variant", "reasoning", "--step-ms", "0.5"], "smoke", "chaos.cancel=0")
    # One story in four is held to its limit, and may end in its reasoning.
    assert summary.judged >= 0.8 * summary.requests.sent


def test_what_is_refused_is_left_out_and_named(tmp_path):
    summary = run_on(tmp_path, ["--variant", "no-tool-parser", *FAST], "smoke", "chaos.cancel=0")
    assert set(summary.workloads) == {"chat", "structured"}
    assert any("--enable-auto-tool-choice" in line for line in summary.untested)


def test_a_required_feature_that_is_not_enforced_is_an_error(tmp_path):
    sets = ["require=[json_schema, tool_named]", "chaos.cancel=0"]
    (finding,) = errors(run_on(tmp_path, ["--variant", "llama.cpp", *FAST], "smoke", *sets))
    assert "tool_named" in finding.title


def test_replies_that_all_end_too_soon_prove_nothing(tmp_path):
    profile = {"workloads": [{"kind": "structured", "max_tokens": 2}], "chaos": {"cancel": 0}}
    summary = run_on(tmp_path, FAST, profile, requests=10)
    assert summary.verdict == "inconclusive"
    assert "raise its max_tokens" in summary.reasons[0]


def test_a_long_queue_is_not_a_stall(tmp_path):
    """Each request waits far longer than the patience, but in a queue that moves."""
    profile = {
        "workloads": [{"max_tokens": 40, "stream": 1}],
        "chaos": {"cancel": 0},
        "patience": {"first_token": "2s"},
    }
    summary = run_on(tmp_path, ["--slots", "1"], profile, requests=30, concurrency=30)
    assert (summary.verdict, summary.requests.completed) == ("pass", 30)
