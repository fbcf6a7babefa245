"""Gateways in front of the scripted upstream."""

import shlex
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from harness import free_port, wait_until

import loadchaos

FAULTY = Path(__file__).with_name("faulty.py")


def ports(count):
    """Consecutive free ports."""
    first = free_port()
    while True:
        try:
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            first += count
            continue
        return list(range(first, first + count))


def command(port, upstreams, *faults):
    return shlex.join([sys.executable, str(FAULTY), str(port), ",".join(map(str, upstreams)), *faults])


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running(line, port):
    with subprocess.Popen(shlex.split(line), stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: listens(port))
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def run_through(tmp_path, faults, *sets, replicas=1, **options):
    """A short run through a gateway that was started first. Returns its summary, and the two ports."""
    port, *upstreams = ports(1 + replicas)
    sets = [f"upstream.port={upstreams[0]}", f"upstream.replicas={replicas}", "patience.drain=2s", *sets]
    options = {"duration": "1s", "concurrency": 16, "seed": 1} | options
    with running(command(port, upstreams, *faults), port) as url:
        return loadchaos.run("gateway", url=url, sets=sets, out=tmp_path / "run", **options), port, upstreams[0]


def found(summary, severity="error"):
    return {(each.code, each.cause) for each in summary.findings if each.severity == severity}
