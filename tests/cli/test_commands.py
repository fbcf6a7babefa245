import asyncio
import json
import subprocess
import sys

import pytest
import trio
from cli.in_process import invoke
from harness import cli, free_port, launched, read_summary, simulator

import loadchaos
from loadchaos.profile.catalog import bundled_profiles

QUICK = {"probes": False, "load": {"requests": 3}, "workloads": [{"max_tokens": 4}], "chaos": {"cancel": 0}}


@pytest.fixture(scope="module")
def sim(tmp_path_factory):
    with simulator(tmp_path_factory.mktemp("sim"), "--api-key", "the-right-key", "--step-ms", "1") as running:
        yield running


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "the-right-key")


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--url", "DEAD"], 3, "connection refused"),
        (["--url", "URL/wrong/path"], 3, "Check the URL's path"),
        (["--url", "URL", "--model", "nope"], 3, "It serves: sim"),
        (["--url", "URL", "--set", "workloads.0.model=nope"], 3, "refuses the model 'nope'"),
        (["--url", "URL", "--set", "target.api_key_env=HOME"], 3, "refuses the key"),
        (["--url", "URL", "--set", "target.launch=true"], 3, "already answers"),
        (["--url", "DEAD", "--set", "target.launch=echo no GPU; exit 7"], 3, "no GPU"),
        (["--url", "URL", "--set", "chaos.cancle=0"], 2, "cancel"),
        (["--url", "URL", "--concurrency", "100000000"], 2, "open files"),
        (["--url", "ftp://x"], 2, "http or https"),
        ([], 2, "--url"),
    ],
)
def test_a_mistake_gets_one_clear_message(arguments, status, words, sim, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = [word.replace("URL", sim.url).replace("DEAD", f"127.0.0.1:{free_port()}") for word in arguments]
    done = invoke("run", "smoke", *arguments, "--quiet")
    assert done.returncode == status
    assert words in done.stderr


def test_json_prints_the_summary_alone(sim, tmp_path):
    done = cli("run", "throughput", "--url", sim.url, "--requests", 5, "--json", "--out", tmp_path)
    summary = json.loads(done.stdout)
    assert (done.returncode, summary) == (0, read_summary(tmp_path))
    assert summary["requests"] == {"sent": 5, "completed": 5, "cancelled": 0, "shed": 0, "failed": 0}


def test_the_resolved_profile_runs_again_and_compares_with_the_first(sim, tmp_path):
    first = loadchaos.run(QUICK, url=sim.url, out=tmp_path / "first")
    done = invoke(
        "run", tmp_path / "first/profile.yaml", "--baseline", tmp_path / "first", "--out", tmp_path / "second"
    )
    assert done.returncode == 0
    assert read_summary(tmp_path / "second")["seed"] == first.seed


@pytest.mark.slow
def test_a_lost_capability_fails_a_run_with_a_baseline(tmp_path):
    statuses = []
    for name, flags, extra in (("old", [], []), ("new", ["--variant", "llama.cpp"], ["--baseline", tmp_path / "old"])):
        with simulator(tmp_path, "--step-ms", "1", *flags) as server:
            done = invoke(
                "run", "smoke", "--url", server.url, "--set", "chaos.cancel=0", "--out", tmp_path / name, *extra
            )
        statuses.append(done.returncode)
    assert statuses == [0, 1]
    assert "tool_named" in done.stdout


@pytest.mark.parametrize("name", bundled_profiles())
def test_validate_prints_the_same_for_one_seed(name):
    done = invoke("validate", name, "--seed", 7)
    assert (done.returncode, done.stdout) == (0, cli("validate", name, "--seed", 7).stdout)
    assert '"max_tokens"' in done.stdout


def test_validate_runs_no_command(tmp_path):
    assert invoke("validate", "smoke", "--set", f"target.launch=touch {tmp_path}/ran").returncode == 0
    assert not (tmp_path / "ran").exists()


def test_another_url_leaves_the_profiles_launch_out(sim, tmp_path):
    url, launch = launched()
    profile = QUICK | {"target": {"url": url, "launch": launch.partition("=")[2]}}
    assert loadchaos.run(profile, url=sim.url, out=tmp_path).verdict == "pass"


def test_the_api_works_inside_running_event_loops(sim, tmp_path):
    async def inside(name):
        return loadchaos.run(QUICK, url=sim.url, out=tmp_path / name).requests.completed

    async def from_a_thread():
        return await asyncio.to_thread(asyncio.run, inside("asyncio"))

    assert asyncio.run(from_a_thread()) == trio.run(inside, "trio") == 3
    with pytest.raises(loadchaos.UsageError, match="concurrency"):
        loadchaos.run(QUICK, url=sim.url, concurrency=0)


def test_help_loads_none_of_the_heavy_libraries():
    code = "import sys, loadchaos.cli; print({'aiohttp', 'trio', 'numpy', 'bokeh', 'msgspec'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
    assert cli("--version").stdout == f"loadchaos {loadchaos.__version__}\n"
