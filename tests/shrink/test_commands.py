import json
import shutil
import signal
import subprocess
import sys
from contextlib import closing

import pytest
from cli.in_process import invoke
from harness import errors, launched, read_summary, simulator

import loadchaos
from loadchaos.data.redact import Redactor
from loadchaos.profile.load import load_profile
from loadchaos.shrink.jobs import Shrinking
from loadchaos.shrink.recorded import report_paths
from loadchaos.store.database import Database, read_record

FAST = ("--step-ms", "1")
CRASHES = ("--fault", "disconnect-crash", "--step-ms", "2")
HOSTILE = "payroll of Zebediah ''' \"\"\" `id` $(id) \\ ${HOME_DIR} </script> ``` \x1b[31m 工资"


@pytest.mark.slow
def test_a_crash_among_six_requests_becomes_two_and_ctrl_c_keeps_the_best_so_far(tmp_path, monkeypatch):
    url, launch = launched(*CRASHES)
    profile = leaving_beside_a_stream({"event": "token", "count": 200}, beside=5) | {"probes": False}
    loadchaos.run(profile, url=url, sets=[launch, "target.max_restarts=0"], out=tmp_path)
    keep = Shrinking._keep

    def press_ctrl_c_once_it_is_small(job, steps, *rest):
        keep(job, steps, *rest)
        if len(steps) == 2:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Shrinking, "_keep", press_ctrl_c_once_it_is_small)
    done = invoke("shrink", tmp_path, "--finding", "F1", "--allow-commands", "--budget", "3m")
    assert (done.returncode, "interrupted" in done.stdout) == (0, True), done.stderr
    (script,) = load_profile(tmp_path / "F1.yaml").profile.scripts
    assert sorted(bool(step.leave) for step in script.steps) == [False, True]
    assert "request_finished" in (tmp_path / "F1.md").read_text()
    assert read_summary(tmp_path)["findings"][0]["shrunk"]


def leaving_beside_a_stream(leave, beside=1):
    """The streams are so long that no delay of the machine's lets one end before the other's client has left."""
    body = {"messages": [{"role": "user", "content": "Go on."}], "stream": True, "ignore_eos": True, "max_tokens": 900}
    staying = [{"name": f"S{number}", "body": body} for number in range(beside)]
    leaving = {"body": body, "start": {"event": "token", "of": "S0"}, "leave": leave}
    return {"scripts": [{"steps": [*staying, leaving]}]}


@pytest.fixture(scope="module")
def recorded_crash(tmp_path_factory):
    url, launch = launched(*CRASHES)
    profile = leaving_beside_a_stream({"event": "token", "count": 20}) | {"probes": False}
    loadchaos.run(profile, url=url, sets=[launch, "target.max_restarts=0"], out=(run := tmp_path_factory.mktemp("run")))
    return run


@pytest.fixture
def run(recorded_crash, tmp_path):
    return shutil.copytree(recorded_crash, tmp_path / "run")


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    with simulator(tmp_path_factory.mktemp("fixed"), "--step-ms", "0.5") as sim:
        yield sim


def test_a_shrunk_crash_is_a_regression_test_and_a_script_that_stands_alone(run, fixed, tmp_path):
    out = tmp_path / "crash.yaml"
    refused = invoke("shrink", run, "--finding", "F1")
    assert (refused.returncode, "--allow-commands" in refused.stderr) == (2, True)
    done = invoke("shrink", run, "--finding", "F1", "--allow-commands", "--out", out, "--budget", "0.1s")
    assert done.returncode == 0, done.stderr

    def standalone(sim):
        # -S leaves out every installed package.
        command = [sys.executable, "-I", "-S", out.with_suffix(".py"), sim.url]
        return subprocess.run(command, capture_output=True).returncode

    with simulator(tmp_path, *CRASHES) as faulty:
        assert (standalone(faulty), standalone(fixed)) == (1, 0)
    assert loadchaos.run(out, url=fixed.url, out=tmp_path / "regression").verdict == "pass"

    # Another shrink may replace these files, until somebody edits one.
    *_, report = report_paths(run, out)
    report.write_text(report.read_text().replace("## Steps", "## My steps"))
    with pytest.raises(loadchaos.UsageError, match=r"crash\.md"):
        report_paths(run, out)


@pytest.mark.slow
def test_without_a_way_to_restart_it_says_what_is_needed(run, fixed, tmp_path):
    with simulator(tmp_path, *CRASHES) as sim:
        done = invoke("replay", run, "--finding", "F1", "--url", sim.url, "--times", 5)
    assert done.returncode == 1
    assert "recurred 1 of" in done.stdout
    assert "target.launch" in done.stdout
    done = invoke("replay", run, "--finding", "F1", "--url", fixed.url, "--times", 1)
    assert (done.returncode, done.stdout.strip()) == (0, "F1 (crash) recurred 0 of 1 times.")


@pytest.mark.slow
def test_a_client_that_left_as_its_first_token_was_on_its_way(run, tmp_path):
    finding = read_record(run).findings[0]
    (leaver,) = (visit.row for visit in finding.traffic if visit.row.left)
    leaver.left, leaver.chunks, leaver.end = "waiting", 0, leaver.sent
    with closing(Database(run, Redactor({}), create=False)) as database:
        database.put(1, finding)
        database.commit()
    with simulator(tmp_path, *CRASHES) as sim:
        done = invoke("replay", run, "--finding", "F1", "--url", sim.url, "--times", 2)
    assert (done.returncode, "recurred 1 of" in done.stdout) == (1, True)


def test_a_warning_that_recurs_is_no_failure(tmp_path):
    invalid = {"steps": [{"body": {"messages": [{"role": "user", "content": "a " * 9000}], "max_tokens": 4}}]}
    with simulator(tmp_path, "--context", "512", *FAST) as sim:
        (finding,) = loadchaos.run({"scripts": [invalid], "probes": False}, url=sim.url, out=tmp_path / "run").findings
        done = invoke("replay", tmp_path / "run", "--finding", "F1", "--times", 1)
    assert (finding.severity, done.returncode, "recurred 1 of 1" in done.stdout) == ("warning", 0, True)


@pytest.mark.slow
def test_run_shrink_quotes_any_text_and_redact_removes_it(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-never-written-0123456789")
    body = {
        "messages": [{"role": "user", "content": HOSTILE.replace("${", "$${")}],
        "n": 2,
        "stream": True,
        "max_tokens": 8,
    }
    profile = tmp_path / "mine.yaml"
    profile.write_text(json.dumps({"workloads": [{"kind": "custom", "body": body}], "chaos": {"cancel": 0}}))
    run = tmp_path / "run"
    with simulator(tmp_path, "--fault", "wrong-index", "--api-key", key, *FAST) as sim:
        assert invoke("run", profile, "--url", sim.url, "--requests", 3, "--shrink", "--out", run).returncode == 1
        assert [each.code for each in errors(loadchaos.run(run / "F1.yaml", out=tmp_path / "again"))] == ["protocol"]
        assert "HTTP 200" in subprocess.run([sys.executable, run / "F1.py"], capture_output=True, text=True).stdout
        assert (
            invoke(
                "shrink", run, "--finding", "F1", "--redact", "--budget", "0.1s", "--out", tmp_path / "clean.yaml"
            ).returncode
            == 0
        )
    for suffix in (".yaml", ".py", ".md"):
        assert "payroll" in (run / f"F1{suffix}").read_text()
        assert key not in (run / f"F1{suffix}").read_text()
        assert "payroll" not in (tmp_path / f"clean{suffix}").read_text()


@pytest.mark.slow
def test_a_fault_that_needs_forty_turns_replays_and_shrinks(tmp_path, monkeypatch):
    session = "workloads=[{kind: session, turns: 44, prefix_tokens: 300, result_tokens: 9, max_tokens: 4, branch: 0}]"
    keep = Shrinking._keep

    def press_ctrl_c_once_it_is_one_request(job, steps, *rest):
        keep(job, steps, *rest)
        if len(steps) == 1 and len(steps[0].body["messages"]) < 80:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Shrinking, "_keep", press_ctrl_c_once_it_is_one_request)
    with simulator(tmp_path, "--fault", "turn-40-error", *FAST) as sim:
        sets, folder = [session, "probes=false", "chaos.cancel=0"], tmp_path / "run"
        summary = loadchaos.run("agents", url=sim.url, sets=sets, requests=44, concurrency=1, seed=1, out=folder)
        assert [finding.code for finding in errors(summary)] == ["server-error"]
        assert len([each for each in read_record(folder).findings[0].traffic if each.op.prefix]) >= 40
        assert invoke("replay", folder, "--finding", "F1", "--times", "1").returncode == 1
        assert invoke("shrink", folder, "--finding", "F1").returncode == 0
    (script,) = load_profile(folder / "F1.yaml").profile.scripts
    assert len(script.steps) == 1
