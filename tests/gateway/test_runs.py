"""The `gateway` profile from end to end, through a small gateway with planted faults."""

import shutil
import socket
import subprocess
import sys

import pytest
from gateway.gateways import command, found, ports, run_through, running
from harness import assert_judged_alike, cli, read_summary, simulator, slow_except

import loadchaos
from loadchaos.profile.load import load_profile

HIDDEN = {("altered", f"hidden {how}") for how in ("reset", "drop", "close")}
FAULTS = {
    "drops-strict": {("altered", "request tools.strict")},
    "four-stops": {("altered", "request stop")},
    "adds-penalty": {("altered", "request presence_penalty added")},
    "drops-falsy": {("altered", f"request {name}") for name in ("temperature", "seed", "parallel_tool_calls")},
    "ascii-prompt": {("altered", "request messages")},
    "last-turn-only": {("altered", "request messages")},
    "needs-parameters": {("server-error", "refused HTTP 422: missing field `parameters`")},
    "strips-blanks": {("altered", "reply content")},
    "drops-reasoning": {("altered", "reply reasoning")},
    "merges-calls": {("altered", "reply tool_calls")},
    "length-is-stop": {("altered", "reply finish length")},
    "recounts": {("altered", "reply usage")},
    "crosses": {("cross-talk", "reply marker")},
    "invents-stop": HIDDEN,
    "retries-often": {("duplicated", "retries"), ("duplicated", "retries after 429")},
    "restarts-streams": {("duplicated", "after output")},
    "keeps-going": {("orphan", "upstream reply")},
    "leaks-quota": {("leak", "capacity")},
    "breaker": {("poisoned", "breaker")},
}
NOT_OF_ONE_REQUEST = {"leaks-quota"}


@pytest.mark.parametrize("fault", slow_except(FAULTS))
def test_a_fault_is_named_and_shrinks_to_a_script_that_holds_both_ends(fault, tmp_path):
    summary, port, upstream = run_through(tmp_path, [fault])
    assert found(summary) == FAULTS[fault]
    assert_judged_alike(tmp_path / "run")
    if fault in NOT_OF_ONE_REQUEST:
        return
    shrunk, launch = tmp_path / "shrunk.yaml", f"target.launch={command(port, [upstream], fault)}"
    done = cli(
        "shrink",
        tmp_path / "run",
        "--finding",
        summary.errors[0].id,
        "--set",
        launch,
        "--out",
        shrunk,
        "--budget",
        "15s",
    )
    assert done.returncode == 0, done.stderr
    if fault != "breaker":
        assert len(load_profile(shrunk).profile.scripts[0].steps) == (2 if fault == "crosses" else 1)
    for faults, status in ([fault], 1), ([], 0):
        with running(command(port, [upstream], *faults), port) as url:
            script = subprocess.run([sys.executable, "-I", "-S", shrunk.with_suffix(".py"), url], capture_output=True)
        assert script.returncode == status, script.stdout.decode()


def test_several_faults_are_told_apart_and_replayed(tmp_path):
    faults = ["drops-strict", "merges-calls", "invents-stop", "keeps-going", "adds-penalty", "rewrites"]
    summary, port, upstream = run_through(tmp_path, faults)
    assert found(summary) == set().union(*(FAULTS.get(fault, ()) for fault in faults))
    strict = next(each for each in summary.findings if each.cause == "request tools.strict")
    assert strict.seen == 'the client sent {"decide": true}; the upstream got nothing'
    assert strict.rate.share == 1
    page = (tmp_path / "run/report.html").read_text()
    assert "The upstream got" in page and "team-blue" in page and "sk-upstream" not in page
    with running(command(port, [upstream], *faults), port):
        assert cli("replay", tmp_path / "run", "--finding", strict.id, "--times", 1).returncode == 1


@pytest.mark.parametrize("habits", slow_except(["", "rewrites retries", "limits", "slow"], "rewrites retries"))
def test_a_sound_gateway_passes_and_its_key_is_not_stored(habits, tmp_path):
    summary, _, _ = run_through(tmp_path, habits.split(), replicas=2)
    assert (summary.verdict, summary.findings) == ("pass", [])
    assert summary.gateway.most_tries == (3 if "retries" in habits else 1)
    assert [each.concurrency for each in summary.gateway.added_latency] == [1, 2, 16]
    assert b"sk-upstream" not in b"".join(path.read_bytes() for path in (tmp_path / "run").iterdir())
    history = repr(list(loadchaos.store.database.read_history(tmp_path / "run")))
    assert "sk-upstream" not in history and "hunter2" not in history


@pytest.mark.slow
def test_a_gateway_that_answers_most_requests_by_itself_does_not_pass(tmp_path):
    summary, _, _ = run_through(tmp_path, ["bypasses"], "upstream.exclude=[cancel, failure]")
    assert (summary.verdict, summary.findings) == ("inconclusive", [])
    assert "answered without reaching the scripted upstream" in summary.reasons[0]


@pytest.mark.slow
def test_a_gateway_that_buffers_gets_a_warning(tmp_path):
    summary, _, _ = run_through(tmp_path, ["buffers"], "chaos.cancel=0")
    assert (summary.verdict, found(summary, "warning")) == ("pass", {("slowdown", "buffered")})


@pytest.mark.slow
def test_a_client_leaves_a_slow_gateway_only_once_the_upstream_has_its_request(tmp_path):
    summary, _, _ = run_through(tmp_path, ["queues"], "upstream.exclude=[request, reply, failure]")
    judged = {each.check: each.judged for each in summary.coverage}
    assert judged["A client that leaves before the first token (leave-early)"]
    assert judged["A client that leaves a reply that is not streamed (leave-unstreamed)"]
    assert summary.findings == []


@pytest.mark.slow
def test_connections_that_pile_up_are_a_leak(tmp_path):
    summary, _, _ = run_through(tmp_path, ["keeps-connections"], "chaos.cancel=0", duration=None, requests=12_000)
    assert found(summary) == {("leak", "connections")}


@pytest.mark.parametrize("seed", slow_except(range(3)))
def test_nothing_in_between_gives_no_finding_and_no_pass(seed, tmp_path):
    (port,) = ports(1)
    sets = [f"upstream.port={port}"]
    url = f"{['localhost', '127.0.0.1', 'http://127.0.0.1'][seed]}:{port}/v1"
    summary = loadchaos.run("gateway", url=url, sets=sets, duration="8s", seed=seed, out=tmp_path)
    assert (summary.verdict, summary.findings) == ("inconclusive", [])
    assert [reason.partition(":")[0] for reason in summary.reasons] == ["no gateway was tested"]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nginx"), reason="needs nginx on PATH")
@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_nginx_without_buffering_passes(version, tmp_path):
    port, upstream = ports(2)
    temporary = "".join(f"{kind}_temp_path tmp;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    proxy = f"proxy_pass http://127.0.0.1:{upstream}; proxy_buffering off; proxy_http_version {version};"
    (tmp_path / "nginx.conf").write_text(
        f"daemon off; master_process off; pid nginx.pid; events {{}} "
        f"http {{ access_log off; {temporary} server {{ listen 127.0.0.1:{port}; location / {{ {proxy} }} }} }}"
    )
    sets = [f"upstream.port={upstream}", f"target.launch=nginx -p {tmp_path} -c nginx.conf -e stderr"]
    summary = loadchaos.run("gateway", url=f"127.0.0.1:{port}", sets=sets, duration="1s", out=tmp_path / "run")
    assert (summary.verdict, summary.findings) == ("pass", [])


def test_a_server_that_does_not_forward_is_inconclusive_and_shows_the_configuration(tmp_path):
    (port,) = ports(1)
    with simulator(tmp_path) as sim:
        done = cli("run", "gateway", "--url", sim.url, "--set", f"upstream.port={port}", "--out", tmp_path / "run")
    assert done.returncode == 3
    assert "no request reached the scripted upstream" in done.stderr
    assert f'api_base: "http://127.0.0.1:{port}/v1"' in done.stderr
    assert read_summary(tmp_path / "run")["requests"]["sent"] == 0


def test_a_port_that_is_taken_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        summary = loadchaos.run("gateway", url=f"127.0.0.1:{port}", sets=[f"upstream.port={port}"], out=tmp_path)
    assert summary.verdict == "inconclusive"
    assert f"cannot listen on 127.0.0.1 port {port}: Address already in use" in summary.reasons[0]
