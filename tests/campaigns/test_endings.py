"""However a run ends, what it saw is kept and nothing is left running."""

import signal
import subprocess
from contextlib import contextmanager

import psutil
import pytest
from cli.in_process import invoke
from harness import COMMAND, launched, read_summary, requests_recorded, simulator, wait_until

from loadchaos.keeper import is_alive


@contextmanager
def soak(folder, url, *sets, **options):
    """A run that is under way, with its child processes."""
    sets = [word for each in ("workloads.0.max_tokens=16", *sets) for word in ("--set", each)]
    command = [*COMMAND, "run", "throughput", "--url", url, "--concurrency", "4", "--duration", "4m", "--out", folder]
    with subprocess.Popen(
        [*command, *sets], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    ) as run:
        try:
            wait_until(lambda: requests_recorded(folder) >= 4)
            yield run, psutil.Process(run.pid).children(recursive=True)
        finally:
            run.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_writes_the_reports(number, tmp_path):
    with soak(tmp_path, *launched()) as (run, children):
        run.send_signal(number)
        output, _ = run.communicate()
    summary = read_summary(tmp_path)
    assert (run.returncode, summary["verdict"], summary["findings"]) == (3, "inconclusive", [])
    assert summary["requests"]["sent"] >= 4
    assert {"report.html", "junit.xml", "summary.md", "profile.yaml"} <= {path.name for path in tmp_path.iterdir()}
    assert "Traceback" not in output
    assert not any(map(is_alive, children))


def test_after_sigkill_nothing_runs_on_and_report_rebuilds(tmp_path):
    with soak(tmp_path, *launched("--variant", "engine-process")) as (run, children):
        assert invoke("report", tmp_path).returncode == 0
        assert not read_summary(tmp_path)["cut_short"]
        before = requests_recorded(tmp_path)
        run.kill()
    wait_until(lambda: not any(map(is_alive, children)))
    assert invoke("report", tmp_path).returncode == 0
    summary = read_summary(tmp_path)
    assert (summary["cut_short"], summary["verdict"]) == (True, "inconclusive")
    assert summary["requests"]["sent"] >= before


def test_a_dead_worker_is_the_testers_fault(tmp_path):
    with simulator(tmp_path) as sim, soak(tmp_path / "run", sim.url) as (run, children):
        children[-1].kill()
        output, _ = run.communicate()
    summary = read_summary(tmp_path / "run")
    assert (run.returncode, summary["findings"]) == (3, [])
    assert "the tester's fault" in output
    assert summary["requests"]["completed"] >= 4


@pytest.mark.parametrize(("number", "code"), [(signal.SIGKILL, "crash"), (signal.SIGSTOP, "hang")])
@pytest.mark.slow
def test_a_server_that_is_killed_or_stopped(number, code, tmp_path):
    patience = ("patience.token_gap=3s", "patience.first_token=3s")
    with simulator(tmp_path) as sim, soak(tmp_path / "run", sim.url, *patience) as (run, _):
        sim.process.send_signal(number)
        run.communicate()
    assert run.returncode == 1
    assert [finding["code"] for finding in read_summary(tmp_path / "run")["findings"]] == [code]


def test_a_full_disk_gives_a_clear_message_and_keeps_the_record(tmp_path):
    with simulator(tmp_path) as sim, soak(tmp_path / "run", sim.url) as (run, _):
        psutil.Process(run.pid).rlimit(psutil.RLIMIT_FSIZE, (1, 1))
        output, _ = run.communicate()
    assert run.returncode == 3
    assert "cannot write" in output
    assert "Traceback" not in output
    assert requests_recorded(tmp_path / "run") >= 4
    for done in invoke("report", tmp_path / "run"), invoke("judge", tmp_path / "run", "--out", tmp_path / "again"):
        said = " ".join((done.stdout + done.stderr).split())
        assert (done.returncode, "disk is full" in said, "killed" in said) == (3, True, False)


@pytest.mark.slow
def test_a_restart_command_brings_back_a_server_run_by_something_else(tmp_path):
    url, launch = launched("--step-ms", "1")
    command, pid_file = launch.removeprefix("target.launch="), tmp_path / "pid"
    restart = f"target.restart={command} >/dev/null 2>&1 & echo $! >{pid_file}"
    with simulator(tmp_path, "--port", url.rpartition(":")[2], "--fault", "disconnect-crash"):
        try:
            sets = ["--set", restart, "--set", "probes=false", "--seed", 1, "--concurrency", 4]
            done = invoke("run", "mixed", "--url", url, "--requests", 60, *sets, "--out", tmp_path / "run")
        finally:
            psutil.Process(int(pid_file.read_text())).kill()
    summary = read_summary(tmp_path / "run")
    assert (done.returncode, summary["requests"]["sent"]) == (1, 60)
    assert [incident["kind"] for incident in summary["incidents"]] == ["restart"]
    assert "This profile runs a command (restart)" in done.stderr
