"""A server behind a gateway, as on Kubernetes: replicas, logs, outages and keys."""

import shlex
import subprocess
import sys
import time

import pytest
from drive.servers import assert_clean, run, wait_until

from loadchaos.store.database import read_record


def test_replicas_have_their_own_figures_and_pages_their_own_urls(serve, monkeypatch, tmp_path):
    def load(request):
        if int(request.key.split(".")[1]) % 4:
            return request.answer({"X-Pod": "good"})
        return request.refuse(500, "out of order", {"X-Pod": "bad"})

    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-the-target")
    server, side = serve(load), serve(gate=lambda request: request.reply(b"vllm:kv_cache_usage_perc 0.25\n"))
    target = {"replicas": 2, "replica_header": "x-pod"}
    target |= {"health_url": f"{side.url}/ready", "metrics_url": [f"{side.url}/0", f"{side.url}/1"]}
    summary = run(server.url, tmp_path, target, load={"requests": 12, "concurrency": 4}, require=["health"])

    figures = {name: (each.requests.completed, each.requests.failed) for name, each in summary.replicas.items()}
    assert figures == {"good": (9, 0), "bad": (0, 3)}
    (finding,) = summary.findings
    assert (finding.code, finding.by_replica["bad"].share, finding.by_replica["good"].share) == ("server-error", 1, 0)

    assert {request.path for request in side.requests} == {"/ready", "/0", "/1"}
    assert not {request.path for request in server.requests} & {"/health", "/metrics"}
    assert 0.25 in [window.gauges.kv for window in read_record(tmp_path).slices]
    assert {request.headers["Authorization"] for request in server.requests} == {"Bearer sk-for-the-target"}
    assert {request.headers["Authorization"] for request in side.requests} == {None}


def test_notes_are_in_the_reports(serve, tmp_path):
    run(serve().url, tmp_path, {"notes": {"image": "engine:v1.2.3"}})
    for name in ("summary.json", "report.html", "summary.md"):
        assert "engine:v1.2.3" in (tmp_path / name).read_text(), name


def test_logs_are_followed_through_reconnects_and_rotation(serve, tmp_path):
    out, log, pod = tmp_path / "run", tmp_path / "engine.log", tmp_path / "pod.log"
    log.write_text("CUDA error from last week\n")
    pod.write_text("pod started\n")

    def append(path, line):
        with path.open("a") as file:
            print(line, file=file)
        wait_until(lambda: line in (out / "server.log").read_text())

    def load(request):
        append(pod, "EngineCore encountered a fatal error")
        append(log, "the line before rotation")
        log.rename(tmp_path / "engine.log.1")
        append(log, "the line after rotation")
        log.write_text("")
        append(log, "truncated")
        request.answer()

    # Like `kubectl logs`, the command ends, and prints its old lines again when it is run anew.
    target = {"log": str(log), "logs": {"pod-0": f"cat {shlex.quote(str(pod))}"}}
    summary = run(serve(load).url, out, target, load={"requests": 1})
    assert (out / "server.log").read_text().splitlines() == [
        "[pod-0] pod started",
        "[pod-0] EngineCore encountered a fatal error",
        "the line before rotation",
        "the line after rotation",
        "truncated",
    ]
    assert [(each.code, each.cause) for each in summary.findings] == [
        ("server-log", "EngineCore encountered a fatal error")
    ]


def test_shedding_under_load_is_no_finding(serve, tmp_path):
    def load(request):
        status = (200, 429, 503)[int(request.key.split(".")[1]) % 3]
        return request.answer() if status == 200 else request.refuse(status, "busy")

    summary = run(serve(load).url, tmp_path, load={"requests": 60, "concurrency": 2})
    assert (summary.requests.completed, summary.requests.shed) == (20, 40)
    assert_clean(summary)


def failing_from_the_fourth(serve, status, message):
    server = serve(gate=lambda request: len(server.loads) > 3 and request.refuse(status, message))
    return server.url


def test_a_503_that_persists_in_the_calm_is_an_outage(serve, tmp_path):
    summary = run(failing_from_the_fourth(serve, 503, "no healthy upstream"), tmp_path, patience={"drain": "0.5s"})
    (finding,) = summary.findings
    assert (summary.verdict, finding.severity) == ("fail", "error")
    assert "outage" in finding.title and "no healthy upstream" in finding.seen


def test_a_key_that_expires_mid_run_is_inconclusive(serve, tmp_path):
    summary = run(failing_from_the_fourth(serve, 401, "token expired"), tmp_path)
    assert (summary.verdict, summary.findings) == ("inconclusive", [])
    assert any("key" in reason and "token expired" in reason for reason in summary.reasons)


def test_504s_at_a_fixed_time_are_named_as_the_gateways_timeout(serve, tmp_path):
    def load(request):
        if int(request.key.split(".")[1]) % 2:
            return request.answer()
        time.sleep(4)  # Long, so that the delays of a busy machine are a small part of it.
        return request.reply(b"<html><h1>504 Gateway Time-out</h1></html>", 504)

    (finding,) = run(serve(load).url, tmp_path, load={"requests": 4, "concurrency": 4}).findings
    assert (finding.code, finding.count) == ("server-error", 2)
    assert finding.title.startswith("The gateway times out requests after")


@pytest.mark.usefixtures("serve")
def test_completions_and_vendor_constraints_against_the_simulator(tmp_path):
    workloads = [{"name": "completions", "api": "completions", "max_tokens": 16}]
    workloads += [{"name": name, "kind": "structured", "formats": [name]} for name in ("regex", "choice", "grammar")]
    command = [sys.executable, "-m", "loadchaos.sim", "--step-ms", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as simulator:
        try:
            url = simulator.stdout.readline().split()[-1]
            summary = run(url, tmp_path, probes=True, workloads=workloads, load={"requests": 24, "concurrency": 4})
        finally:
            simulator.kill()
    assert_clean(summary)
    for name in ("completions", "regex", "choice", "grammar"):
        assert summary.features[name].support == "enforced", name
        assert summary.workloads[name].judged == summary.workloads[name].requests.sent > 0, name
