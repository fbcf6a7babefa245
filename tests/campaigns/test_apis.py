"""Messages, Responses and embeddings from end to end: their dialects, their absence, and the way to a reproducer."""

import subprocess
import sys

import pytest
from campaigns.test_faults import CASES
from cli.in_process import invoke
from harness import assert_judged_alike, errors, run_on, simulator

import loadchaos
from loadchaos.profile.load import load_profile
from loadchaos.sim.catalog import FAULTS
from loadchaos.traffic.ingredients import INGREDIENTS

pytestmark = pytest.mark.slow

FAST = ["--step-ms", "0.5"]
PAIRED = {"across-apis": 0.3}
EVERY_API = {
    "load": {"requests": 80, "concurrency": 8},
    "workloads": [
        {"name": f"{api} {workload['kind']}", "api": api, **workload}
        for api in ("messages", "responses")
        for workload in (
            {"kind": "chat", "max_tokens": [16, 96], "turns": [1, 2], "ingredients": PAIRED | {"stop-string": 0.2}},
            {"kind": "tools", "depth": 1, "ingredients": PAIRED},
            {"kind": "structured", "depth": 1},
        )
    ]
    + [{"name": "embeddings", "kind": "embeddings"}],
    "chaos": {"cancel": 0},
}
ALL = {"messages", "responses", "embeddings"}
DIALECTS = {
    "sglang": ALL,
    "llama.cpp": ALL,
    "ollama": ALL,
    "litellm": ALL,
    "dynamo": ALL - {"messages"},
    "no-response-store bf16-noise": ALL,
    "extra-events raw-vectors keep-alive": ALL,
    "messages-only": {"messages"},
    "embeddings-only": {"embeddings"},
}
"""The variants of each server, and the APIs that it has."""


def variants(names):
    return [*(word for name in names.split() for word in ("--variant", name)), *FAST]


@pytest.mark.parametrize("names", DIALECTS)
def test_a_dialect_raises_nothing(names, tmp_path):
    summary = run_on(tmp_path, variants(names), EVERY_API)
    assert (summary.verdict, summary.findings) == ("pass", [])
    assert {name.split()[0] for name, figures in summary.workloads.items() if figures.judged} == DIALECTS[names]
    for api in ALL - DIALECTS[names]:
        assert any(f"/v1/{api} is not served" in line for line in summary.untested)
    assert_judged_alike(tmp_path / "run")


@pytest.mark.parametrize("variant", ["llama.cpp", "ollama"])
def test_a_dialect_of_reasoning_raises_nothing(variant, tmp_path):
    workloads = [{"name": api, "api": api, "max_tokens": 400, "stream": 1} for api in ("messages", "responses")]
    profile = {"workloads": workloads, "probes": False, "chaos": {"cancel": 0}}
    summary = run_on(tmp_path, variants(f"{variant} reasoning"), profile, requests=8)
    assert (summary.verdict, summary.findings) == ("pass", [])
    assert all(summary.workloads[api].judged for api in ("messages", "responses"))


def test_a_named_tool_that_is_read_as_any_tool_is_not_held_to_its_name(tmp_path):
    profile = {"workloads": [{"kind": "tools", "api": "messages", "depth": 1}], "chaos": {"cancel": 0}}
    features = run_on(tmp_path, variants("llama.cpp"), profile, requests=4).features
    assert (features["tool_required"].support, features["tool_named"].support) == ("enforced", "accepted")


def test_a_profile_for_only_a_missing_api_is_inconclusive(tmp_path):
    summary = run_on(tmp_path, variants("messages-only"), {"workloads": [{"api": "responses"}]}, requests=4)
    assert (summary.verdict, summary.findings, summary.requests.sent) == ("inconclusive", [], 0)
    assert "/v1/responses is not served" in summary.reasons[0]
    assert "the server has `api`: messages" in summary.reasons[0]


def hunt(tmp_path, flags, **load):
    """A hunt with the ingredients of the APIs and few others, so that its first rounds hold them."""
    kept = {"plain", "streamed", "not-streamed", "across-apis", "chain", *ALL}
    profile = {"extends": "hunt", "hunt": {"exclude": sorted(INGREDIENTS.keys() - kept), "stop_on_first": True}}
    return run_on(tmp_path, flags, profile, **load)


def test_a_hunt_discovers_the_apis_and_mixes_them(tmp_path):
    summary = hunt(tmp_path, FAST, duration="12s")
    assert (summary.verdict, summary.findings) == ("pass", [])
    assert {frozenset(pair) for pair in summary.pairs.exercised} >= {frozenset(ALL - {api}) for api in ALL}
    assert_judged_alike(tmp_path / "run")


@pytest.mark.parametrize("api", ["chat", "messages", "embeddings"])
def test_a_hunt_takes_the_one_api_there_is_and_lists_the_others_as_not_tested(api, tmp_path):
    summary = hunt(tmp_path, variants(f"{api}-only"), duration="5s")
    assert (summary.verdict, summary.findings) == ("pass", [])
    assert summary.judged
    for absent in ALL - {api}:
        assert any(f"/v1/{absent} is not served" in line for line in summary.untested)


def beside_a_stream(*steps):
    """The stream is so long that no delay of the machine's lets it end before the other steps."""
    body = {"messages": [{"role": "user", "content": "Go on."}], "stream": True, "ignore_eos": True, "max_tokens": 2000}
    start = {"event": "token", "of": "stream", "count": 200}
    script = {"steps": [{"name": "stream", "body": body}, *(step | {"start": start} for step in steps)]}
    return {"scripts": [script], "chaos": {"cancel": 0}}


LINK = {"api": "responses", "body": {"input": "Tell a story.", "max_output_tokens": 16}}
BATCH = {"api": "embeddings", "body": {"input": ["Seven painters borrow a ladder from the mill.", "Rain"]}}
REPRODUCED = {
    "tool-use-without-input": (*CASES["tool-use-without-input"], ["messages"]),
    "cut-says-completed": (*CASES["cut-says-completed"], ["responses"]),
    "chain-history-lost": (
        beside_a_stream(LINK | {"name": "first"}, LINK | {"continues": "first"}),
        ["chat", "responses", "responses"],
    ),
    "reordered-vectors": (beside_a_stream(BATCH), ["chat", "embeddings"]),
}
"""For each fault, a profile that shows it, and the APIs of the fewest steps that do."""


@pytest.mark.parametrize("fault", REPRODUCED)
def test_a_finding_is_replayed_and_shrunk_to_a_script_that_stands_alone(fault, tmp_path):
    (profile, apis), run, out = REPRODUCED[fault], tmp_path / "run", tmp_path / "case.yaml"
    with simulator(tmp_path, "--fault", fault, *FAST) as faulty, simulator(tmp_path, *FAST) as fixed:
        (finding,) = errors(loadchaos.run(profile, url=faulty.url, seed=1, out=run))
        assert finding.code == FAULTS[fault].code
        done = invoke("shrink", run, "--finding", finding.id, "--out", out, "--budget", "0.1s")
        assert done.returncode == 0, done.stdout + done.stderr
        (script,) = load_profile(out).profile.scripts
        assert [step.api for step in script.steps] == apis
        for sim, status in (faulty, 1), (fixed, 0):
            done = invoke("replay", run, "--finding", finding.id, "--url", sim.url, "--times", 1)
            assert done.returncode == status, done.stdout + done.stderr
            # -S leaves out every installed package.
            command = [sys.executable, "-I", "-S", out.with_suffix(".py"), sim.url]
            done = subprocess.run(command, capture_output=True, text=True)
            assert done.returncode == status, done.stdout + done.stderr
