"""Tests on a real Ray cluster. test_cluster.py runs them in namespaces of their own; anywhere else they skip."""

import json
import os
import shutil
import signal
import socket
import sqlite3
import ssl
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import msgspec
import psutil
import pytest
import trustme

from loadchaos.data.address import Address
from loadchaos.data.errors import InconclusiveError
from loadchaos.drive import messages
from loadchaos.drive.ray.cluster import ray_workers
from loadchaos.profile.load import load_profile

HOME = Path.home()
if [name for _, name in socket.if_nameindex()] != ["lo"] or not (HOME / "ray_bootstrap_config.yaml").exists():
    pytest.skip("Ray may start only where there is nothing but loopback", allow_module_level=True)

HEAD = "127.0.0.2:6379"
SHADOW = HOME / "shadow"
"""First on the second node's import path."""
UNSHARED = HOME / "unshared"
"""Empty, as the second node sees it."""


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return result


def running(word, under=None):
    found = []
    for process in under.children(recursive=True) if under else psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] if any(word in part for part in process.cmdline()) else []
    return found


def workers(node=None):
    return running("loadchaos.campaigns.worker", node)


@pytest.fixture(scope="module")
def nodes():
    def start(name, *command, **environment):
        with (log := HOME / f"{name}.log").open("w") as output:
            sizes = ["--num-cpus=2", "--object-store-memory=80000000", "--disable-usage-stats", "--block"]
            node = psutil.Popen([*command, *sizes], env=os.environ | environment, stdout=output, stderr=output)
        wait_for(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None)
        assert node.poll() is None, log.read_text()
        return node

    SHADOW.mkdir(), UNSHARED.mkdir()
    ray = [sys.executable, "-m", "ray.scripts.scripts", "start"]
    subprocess.run([*ray[:-1], "get-auth-token", "--generate"], check=True, capture_output=True)
    head = start("head", *ray, "--head", "--node-ip-address=127.0.0.2", "--port=6379", "--include-dashboard=false")
    # Like another machine, the second node has files of its own and, where the kernel allows, a clock of its own.
    skew = ["--time", "--monotonic=5000", "--fork"]
    skew = skew if subprocess.run(["unshare", *skew, "true"]).returncode == 0 else []
    apart = ["unshare", "--mount", *skew, "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', UNSHARED]
    ports = ["--min-worker-port=20000", "--max-worker-port=20999"]
    joining = [f"--address={HEAD}", "--node-ip-address=127.0.0.3", *ports]
    return head, start("second", *apart, *ray, *joining, PYTHONPATH=str(SHADOW))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200 if self.path == "/v1/models" else 404, "application/json", '{"data": [{"id": "m"}]}')

    def do_POST(self):
        body, key = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.headers["X-Loadchaos-Op"]
        if not key.split(".")[1].startswith("p"):
            self.server.load[key] = body
            self.server.gate.wait()
        choice = {"index": 0, "delta": {"role": "assistant", "content": "Hello."}, "finish_reason": "stop"}
        usage = {"prompt_tokens": 9, "completion_tokens": 1, "total_tokens": 10}
        chunk = {"id": key, "object": "chat.completion.chunk", "model": "m", "choices": [choice], "usage": usage}
        self.reply(200, "text/event-stream", f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n")

    def reply(self, status, kind, text):
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@contextmanager
def serving(tls=None):
    """Keeps the load's bodies by key, and holds its replies until the gate opens."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True) if tls else server.socket
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        server.load, server.gate = {}, threading.Event()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.gate.set()
            server.shutdown()


def profile(url="127.0.0.1:1", *, workers=2, file=None, **target):
    workloads = [{"kind": "chat", "stream": 1}] + ([{"kind": "custom", "stream": 1, "file": str(file)}] if file else [])
    load = {"requests": 40, "concurrency": 4}
    settings = {"seed": 7, "probes": False, "chaos": {"cancel": 0}, "patience": {"first_token": 600}}
    return {"target": {"url": url, **target}, "load": load, "workloads": workloads, "workers": workers, **settings}


def start_run(server, folder, *options, **settings):
    """Returns once each of its four clients has a request open."""
    (path := folder.with_suffix(".json")).write_text(json.dumps(profile(server.url, **settings)))
    command = [sys.executable, "-m", "loadchaos", "run", path, "--out", folder, "--quiet", *options]
    run = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    wait_for(lambda: len(server.load) >= 4 or run.poll() is not None)
    assert run.poll() is None, run.communicate()[0]
    return run


@pytest.fixture(autouse=True)
def nothing_is_left():
    yield
    wait_for(lambda: not (workers() or running("loadchaos.drive.ray.bridge") or running("ray::LoadchaosWorker")))


def test_one_seed_sends_the_same_requests_as_a_local_run(nodes, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.configure_trust(tls)
    tls.verify_mode = ssl.CERT_REQUIRED
    files = {name: str(tmp_path / name) for name in ("file", "ca_file", "client_cert")}
    Path(files["file"]).write_text("First prompt\nSecond prompt\n")
    authority.cert_pem.write_to_path(files["ca_file"])
    authority.issue_cert("client.example").private_key_and_cert_chain_pem.write_to_path(files["client_cert"])
    with serving(tls) as local, serving(tls) as remote:
        runs = [start_run(local, tmp_path / "local", workers=1, **files)]
        runs += [start_run(remote, tmp_path / "ray", "--ray", HEAD, **files)]
        assert [len(workers(node)) for node in nodes] == [1, 1]
        local.gate.set(), remote.gate.set()
        for run in runs:
            output = run.communicate()[0]
            assert run.returncode == 0, output
    assert len(local.load) == 40 and remote.load == local.load
    summary = json.loads((tmp_path / "ray/summary.json").read_text())
    assert summary["ttft_ms"]["count"] == 40 and summary["tester"]["workers"] == 2
    with closing(sqlite3.connect(tmp_path / "ray/run.db")) as database:
        first, last = database.execute("SELECT min(sent), max(end) FROM requests WHERE NOT probe").fetchone()
    assert 0 < first < last < 2500  # The second node's clock is 5,000 s ahead.


async def refusal(address=HEAD, within_s=120, **settings):
    with pytest.raises(InconclusiveError) as raised:
        async with ray_workers(address, load_profile(profile(**settings)).profile, within_s):
            pass
    return str(raised.value)


async def test_auto_never_starts_a_cluster(nodes, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    assert "has 4, and this run needs 5" in await refusal("auto", workers=5)


async def test_an_address_where_nothing_listens():
    assert "cannot join the Ray cluster at 127.0.0.2:1" in await refusal("127.0.0.2:1", within_s=5)


async def test_a_cluster_with_no_free_cpu(nodes):
    async with ray_workers(HEAD, load_profile(profile(workers=4)).profile):
        assert "Each needs a free CPU" in await refusal(workers=1, within_s=20)


async def test_a_late_worker_that_cannot_reach_the_server_is_lost(nodes, capfd):
    setup = messages.Setup(messages.Endpoint(Address("http://127.0.0.1:1")), time.monotonic())
    async with (
        ray_workers(HEAD, load_profile(profile(workers=1)).profile) as source,
        source.worker(),
        source.worker() as stream,
    ):
        await stream.send_all(msgspec.json.Encoder().encode_lines([setup, messages.Steer("pause")]))
        assert b"".join([piece async for piece in stream]) == b'{"type":"Hello"}\n'
    assert "cannot reach http://127.0.0.1:1: connection refused" in capfd.readouterr().err


async def test_a_node_without_a_file(nodes):
    (file := UNSHARED / "prompts.txt").write_text("Hello\n")
    assert f"(127.0.0.3) cannot read {file}" in await refusal(file=file, workers=3)


@pytest.mark.parametrize(
    ("source", "words"),
    [("raise ModuleNotFoundError('none here')", "cannot run loadchaos"), ("__version__ = '0.0'", "has loadchaos 0.0")],
)
async def test_a_node_without_this_loadchaos(nodes, source, words):
    (package := SHADOW / "loadchaos/campaigns").mkdir(parents=True)
    (package / "worker.py").touch()
    (package.parent / "__init__.py").write_text(source)
    try:
        assert f"(127.0.0.3) {words}" in await refusal(workers=3)
    finally:
        shutil.rmtree(package.parent)


def test_a_killed_supervisor_leaves_no_worker(nodes, tmp_path):
    with serving() as server, start_run(server, tmp_path / "run", "--ray", HEAD) as run:
        run.kill()
        wait_for(lambda: not workers())


# The second node does not come back, so this comes last.
@pytest.mark.parametrize("loss", ["actor", "frozen actor", "node"])
def test_a_loss_is_the_testers_fault(nodes, tmp_path, loss):
    with serving() as server:
        run = start_run(server, tmp_path / "run", "--ray", HEAD)
        victims = nodes[1].children(recursive=True) if loss == "node" else [workers(nodes[1])[0].parent()]
        for victim in victims:
            with suppress(psutil.NoSuchProcess):
                victim.send_signal(signal.SIGSTOP if loss == "frozen actor" else signal.SIGKILL)
        output = run.communicate(timeout=180)[0]
        with suppress(psutil.NoSuchProcess):
            victims[0].kill()
    assert run.returncode == 3 and "(127.0.0.3) is lost" in output, output
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert "the tester's fault" in " ".join(summary["reasons"]) and not summary["findings"]
    assert (tmp_path / "run/report.html").exists()
