"""Against real llama.cpp with a real model. `tests/real/serve` installs both."""

import json
import os
import signal
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest
from harness import COMMAND, cli, free_port, read_summary, requests_recorded, wait_until

from loadchaos.profile.load import load_profile
from loadchaos.traffic.ingredients import INGREDIENTS

SERVE = Path(__file__).with_name("serve")

pytestmark = pytest.mark.skipif(
    not os.environ.get("LOADCHAOS_SLOW_TESTS"),
    reason="it installs llama.cpp and a model and takes minutes; set LOADCHAOS_SLOW_TESTS=1, as .ci/run does",
)


def is_up(url):
    try:
        with urllib.request.urlopen(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False


def install(name):
    subprocess.run([SERVE, "--install", name], check=True)


@contextmanager
def llama(name):
    install(name)
    url = f"http://127.0.0.1:{(port := free_port())}"
    with subprocess.Popen([SERVE, name, str(port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: is_up(url))
            yield url, server
        finally:
            server.kill()


def loadchaos(*arguments):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=2400)


def codes(folder):
    return [each["code"] for each in read_summary(folder)["findings"] if each["severity"] == "error"]


# The longest test comes first and a short one next, so that the other test process takes all the rest.
def test_a_hunted_crash_shrinks_to_one_request_that_only_9222_dies_of(tmp_path):
    install("llama.cpp-9222")
    port, run, shrunk = free_port(), tmp_path / "hunt", tmp_path / "crash.yaml"
    # A whole hunt can take a quarter of an hour on this server, so this one has only the cheap ingredients.
    cheap = {
        "plain",
        "json-object",
        "json-schema",
        "ignore-eos",
        "seed",
        "penalties",
        "logprobs",
        "streamed",
        "not-streamed",
    }
    sets = ["--set", f"target.launch={SERVE} llama.cpp-9222 {port}", "--set", "target.max_restarts=0"]
    sets += ["--set", f"hunt.exclude={sorted(set(INGREDIENTS) - cheap)}", "--set", "chaos.cancel=0"]
    loadchaos("run", "hunt", "--url", f"127.0.0.1:{port}", *sets, "--duration", "20m", "--seed", 1, "--out", run)
    (crash,) = (finding["id"] for finding in read_summary(run)["findings"] if finding["code"] == "crash")

    assert loadchaos("shrink", run, "--finding", crash, "--allow-commands", "--out", shrunk).returncode == 0
    assert len(load_profile(shrunk).profile.scripts[0].steps) == 1

    assert cli("run", shrunk, "--out", tmp_path / "9222").returncode == 1
    assert codes(tmp_path / "9222") == ["crash"]
    with llama("llama.cpp-7700") as (url, server):
        cli("run", shrunk, "--url", url, "--out", tmp_path / "7700")
        assert server.poll() is None
    assert read_summary(tmp_path / "7700")["requests"]["sent"]
    assert "crash" not in codes(tmp_path / "7700")


def test_embeddings_pass_on_a_real_model(tmp_path, monkeypatch):
    monkeypatch.setenv("LOADCHAOS_EMBEDDINGS", "1")
    profile = tmp_path / "embeddings.yaml"
    profile.write_text("{load: {requests: 60, concurrency: 6}, chaos: {cancel: 20%}, workloads: {kind: embeddings}}")
    with llama("llama.cpp-9222") as (url, _):
        loadchaos("run", profile, "--url", url, "--seed", 1, "--out", tmp_path / "run")
    summary = read_summary(tmp_path / "run")
    assert (summary["verdict"], summary["findings"]) == ("pass", [])
    (compared,) = (each["judged"] for each in summary["coverage"] if "solo vector" in each["check"])
    assert compared >= 20


def test_mixed_completes_every_kind_and_blames_no_living_server(tmp_path):
    size = ["--concurrency", 4, "--requests", 20, "--set", "workloads.0.max_tokens=[16, 48]"]
    with llama("llama.cpp-7700") as (url, _):
        loadchaos("run", "mixed", "--url", url, *size, "--seed", 1, "--out", tmp_path)
    summary = read_summary(tmp_path)
    assert all(summary["workloads"][kind]["requests"]["completed"] for kind in ("chat", "structured", "tools"))
    assert summary["requests"]["cancelled"]
    assert not {"crash", "hang", "stalled"} & {finding["code"] for finding in summary["findings"]}


@pytest.mark.parametrize(("number", "code"), [(signal.SIGKILL, "crash"), (signal.SIGSTOP, "hang")])
def test_a_killed_or_stopped_server(number, code, tmp_path):
    with llama("llama.cpp-7700") as (url, server):
        command = [*COMMAND, "run", "mixed", "--url", url, "--concurrency", "4", "--duration", "2m", "--out", tmp_path]
        command += ["--set", "workloads=[{kind: chat}]"]  # Probing tools and schemas would take this server a minute.
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
            wait_until(lambda: requests_recorded(tmp_path) >= 2, within_s=1100)
            server.send_signal(number)
    assert run.returncode == 1
    assert code in codes(tmp_path)
    assert (tmp_path / "report.html").exists()


def test_a_hidden_cut_on_responses_shrinks_to_one_request(tmp_path):
    profile, run, shrunk = tmp_path / "apis.yaml", tmp_path / "run", tmp_path / "cut.yaml"
    workloads = [{"api": api, "max_tokens": 16, "prompt_tokens": 4} for api in ("messages", "responses")]
    profile.write_text(json.dumps({"load": {"requests": 8}, "chaos": {"cancel": 0}, "workloads": workloads}))
    with llama("llama.cpp-9222") as (url, _):
        loadchaos("run", profile, "--url", url, "--concurrency", 2, "--seed", 1, "--out", run)
        assert codes(run) == ["stream-cut"]
        cut = read_summary(run)["findings"][0]["id"]
        assert loadchaos("shrink", run, "--finding", cut, "--budget", "20s", "--out", shrunk).returncode == 0
        script = subprocess.run([sys.executable, shrunk.with_suffix(".py"), url], capture_output=True, text=True)
    (step,) = load_profile(shrunk).profile.scripts[0].steps
    assert step.api == "responses"
    assert script.returncode == 1, script.stdout


@pytest.mark.parametrize(("lasts", "status", "errors"), [(", for: 5s", 0, []), ("", 1, ["hang"])])
def test_a_freeze_passes_only_if_it_is_undone(lasts, status, errors, tmp_path):
    """The patience is shorter than the freeze, so only its window can excuse the silence."""
    install("llama.cpp-9222")
    port = free_port()
    sets = [f"target.launch={SERVE} llama.cpp-9222 {port}", "target.max_restarts=0", "probes=false", "chaos.cancel=0"]
    sets += ["load={duration: 10s, concurrency: 2}", "workloads=[{kind: chat, stream: 1, max_tokens: 24}]"]
    sets += ["patience={token_gap: 4s, first_token: 15s}", f"chaos.actions=[{{do: freeze, at: 3s{lasts}}}]"]
    options = [word for assignment in sets for word in ("--set", assignment)]
    result = loadchaos("run", "mixed", "--url", f"127.0.0.1:{port}", "--out", tmp_path / "run", *options)
    assert (result.returncode, codes(tmp_path / "run")) == (status, errors), result.stdout
    assert not is_up(f"http://127.0.0.1:{port}")
