import json
import signal
import subprocess
import sys

from harness import COMMAND, cli, errors, launched, read_summary, run_on, simulator

import loadchaos
from loadchaos.data.redact import Redactor
from loadchaos.profile.load import load_profile
from loadchaos.shrink.recorded import attach, open_finding
from loadchaos.store.database import read_record

HOSTILE = "payroll of Zebediah ''' \"\"\" `id` $(id) \\ ${HOME_DIR} </script> ``` \x1b[31m 工资"


def test_a_crash_in_mixed_load_becomes_two_requests_and_a_script_that_stands_alone(tmp_path):
    url, launch = launched("--fault", "bitmask")
    run, out = tmp_path / "run", tmp_path / "crash.yaml"
    loadchaos.run("mixed", url=url, sets=[launch, "target.max_restarts=0"], seed=1, out=run)

    refused = cli("shrink", run, "--finding", "F1")
    assert refused.returncode == 2
    assert "--allow-commands" in refused.stderr

    done = cli("shrink", run, "--finding", "F1", "--allow-commands", "--out", out, "--budget", "3m")
    assert done.returncode == 0, done.stderr
    (script,) = load_profile(out).profile.scripts
    assert len(script.steps) <= 3
    assert sum(step.leave is not None for step in script.steps) == 1
    assert "apply_grammar_bitmask" in out.with_suffix(".md").read_text()
    assert read_summary(run)["findings"][0]["shrunk"]

    def standalone(*flags):
        with simulator(tmp_path, *flags) as sim:
            # -S leaves out every installed package. It is a race, so it gets a few tries.
            command = [sys.executable, "-I", "-S", out.with_suffix(".py"), sim.url]
            return any(subprocess.run(command, capture_output=True).returncode for _ in range(3))

    assert standalone("--fault", "bitmask")
    assert not standalone()
    with simulator(tmp_path) as fixed:
        assert loadchaos.run(out, url=fixed.url, out=tmp_path / "regression").verdict == "pass"


def leaving_beside_a_stream(leave):
    """The streams are so long that no delay of the machine's lets one end before the other's client has left."""
    body = {"messages": [{"role": "user", "content": "Go on."}], "stream": True, "ignore_eos": True, "max_tokens": 900}
    steps = [{"name": "A", "body": body}, {"body": body, "start": {"event": "token", "of": "A"}, "leave": leave}]
    return {"scripts": [{"steps": steps}]}


def test_without_a_way_to_restart_it_says_what_is_needed(tmp_path):
    run_on(tmp_path, ["--fault", "disconnect-crash"], leaving_beside_a_stream({"event": "token", "count": 20}))
    with simulator(tmp_path, "--fault", "disconnect-crash") as sim:
        done = cli("replay", tmp_path / "run", "--finding", "F1", "--url", sim.url, "--times", 5)
    assert done.returncode == 1
    assert "recurred 1 of" in done.stdout
    assert "target.launch" in done.stdout
    with simulator(tmp_path, "--step-ms", "1") as fixed:
        done = cli("replay", tmp_path / "run", "--finding", "F1", "--url", fixed.url, "--times", 2)
    assert (done.returncode, done.stdout.strip()) == (0, "F1 (crash) recurred 0 of 2 times.")


def test_a_client_that_left_as_its_first_token_was_on_its_way(tmp_path):
    fault, run = ["--fault", "disconnect-crash"], tmp_path / "run"
    run_on(tmp_path, fault, leaving_beside_a_stream({"event": "token", "count": 20}))
    finding = read_record(run).findings[0]
    (leaver,) = (visit.row for visit in finding.traffic if visit.row.left)
    leaver.left, leaver.chunks, leaver.end = "waiting", 0, leaver.sent
    attach(run, finding, None, Redactor({}))
    with simulator(tmp_path, *fault) as sim:
        done = cli("replay", run, "--finding", "F1", "--url", sim.url, "--times", 2)
    assert (done.returncode, "recurred 1 of" in done.stdout) == (1, True)


def test_a_warning_that_recurs_is_no_failure(tmp_path):
    invalid = {"steps": [{"body": {"messages": [{"role": "user", "content": "a " * 9000}], "max_tokens": 4}}]}
    with simulator(tmp_path, "--context", "512") as sim:
        (finding,) = loadchaos.run({"scripts": [invalid]}, url=sim.url, out=tmp_path / "run").findings
        done = cli("replay", tmp_path / "run", "--finding", "F1", "--times", 1)
    assert (finding.severity, done.returncode, "recurred 1 of 1" in done.stdout) == ("warning", 0, True)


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
    with simulator(tmp_path, "--fault", "wrong-index", "--api-key", key) as sim:
        assert cli("run", profile, "--url", sim.url, "--requests", 3, "--shrink", "--out", run).returncode == 1
        assert [each.code for each in errors(loadchaos.run(run / "F1.yaml", out=tmp_path / "again"))] == ["protocol"]
        assert "HTTP 200" in subprocess.run([sys.executable, run / "F1.py"], capture_output=True, text=True).stdout
        assert cli("shrink", run, "--finding", "F1", "--redact", "--out", tmp_path / "clean.yaml").returncode == 0
    for suffix in (".yaml", ".py", ".md"):
        assert "payroll" in (run / f"F1{suffix}").read_text()
        assert key not in (run / f"F1{suffix}").read_text()
        assert "payroll" not in (tmp_path / f"clean{suffix}").read_text()


def test_ctrl_c_keeps_the_best_so_far(tmp_path):
    url, launch = launched("--fault", "disconnect-crash")
    loadchaos.run("mixed", url=url, sets=[launch, "target.max_restarts=0"], seed=1, out=tmp_path)
    command = [*COMMAND, "shrink", tmp_path, "--finding", "F1", "--allow-commands"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as shrink:
        assert any("down to" in line for line in shrink.stderr)
        shrink.send_signal(signal.SIGINT)
        output, _ = shrink.communicate()
    assert "interrupted" in output
    assert load_profile(tmp_path / "F1.yaml").profile.scripts


def test_a_typed_command_does_not_let_the_recorded_ones_run(tmp_path):
    run_on(tmp_path, ["--fault", "node-id"], "smoke", "target.logs.recorded=true", "target.restart=true")
    loaded, *_ = open_finding(tmp_path / "run", "F1", None, ["target.logs.mine=echo"], allow_commands=False)
    assert (loaded.profile.target.logs, loaded.profile.target.restart) == ({"mine": "echo"}, "")
