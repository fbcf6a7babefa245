"""What can be tested without Ray, and the door to the tests that need it."""

import os
import queue
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from itertools import accumulate, chain, repeat
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from loadchaos import __version__
from loadchaos.data.address import parse_address
from loadchaos.data.errors import UsageError
from loadchaos.drive import messages
from loadchaos.drive.ray import actor, bridge, cluster
from loadchaos.profile.load import load_profile

# When the first process of a PID namespace ends, the kernel ends all the others.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
ISOLATED += ["sh", "-c", 'ip link set lo up && "$@"', "sh"]


@pytest.fixture
def no_ray(monkeypatch):
    monkeypatch.setattr(cluster, "find_spec", lambda name: None)
    return load_profile("smoke", options={"target.url": "127.0.0.1:1"}).profile


@pytest.mark.parametrize("address", ["", "local", "head", "ray://head:10001", "local://", "head:port"])
async def test_only_a_running_cluster_can_be_named(address, no_ray):
    with pytest.raises(UsageError, match="HOST:PORT"):
        async with cluster.ray_workers(address, no_ray):
            pass


async def test_a_missing_extra_is_named(no_ray):
    with pytest.raises(UsageError, match=r"loadchaos\[ray\]"):
        async with cluster.ray_workers("auto", no_ray):
            pass


def test_the_supervisor_does_not_import_ray():
    code = "import sys, loadchaos.drive.ray.cluster; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_loopback_url_is_refused_for_a_node_elsewhere():
    assert all(parse_address(url).is_loopback for url in ["localhost:80", "http://127.0.0.2", "[::1]:80", "0.0.0.0:80"])
    assert not any(parse_address(url).is_loopback for url in ["https://llm.example/v1", "192.0.2.1:8000"])
    here = actor.Node("b", actor.network(), __version__, "", {})
    bridge.check_node(here, {}, loopback=True)
    bridge.check_node(here._replace(network="another"), {}, loopback=False)
    with pytest.raises(bridge.NodeError, match="loopback"):
        bridge.check_node(here._replace(network="another"), {}, loopback=True)


def test_clocks_are_aligned_by_the_quickest_ping():
    slow, quick = (0, 9, 1), (0, 1, 1)
    clock = accumulate(chain(slow, slow, quick, chain.from_iterable(repeat(slow))))
    assert bridge.clock_offset(lambda: next(clock) + 1000, lambda: next(clock)) == 1000


def test_only_impossible_stamps_are_drift():
    assert bridge.drift(100, 104, 105, 110) == 0
    assert bridge.drift(100, 100.25, 110.25, 110) == 0.25
    assert bridge.drift(100, 99.75, 109.75, 110) == -0.25
    with pytest.raises(bridge.NodeError, match=r"jumped by \+1\.0 s"):
        bridge.drift(100, 101, 111, 110)


def test_a_worker_whose_clock_drifts_is_told_its_new_origin():
    written, set_up = queue.SimpleQueue(), threading.Event()

    def read():
        """The clock has gained 0.2 s. The worker ends once it has been told something."""
        set_up.wait()
        lines, now = [] if written.empty() else [b""], time.monotonic() + 1000.2
        return lines, now, now

    calls = {"clock": lambda: time.monotonic() + 1000, "start": lambda: None, "write": written.put, "read": read}
    handle = SimpleNamespace(**{name: SimpleNamespace(remote=call) for name, call in calls.items()})
    supervisor, peer = socket.socketpair()
    with supervisor, peer, ThreadPoolExecutor(1) as pool:
        ended = pool.submit(bridge.Relay(SimpleNamespace(get=lambda value, timeout: value), handle, peer).run)
        supervisor.sendall(msgspec.json.encode(messages.Setup(messages.Endpoint(parse_address("a:1")), 7)) + b"\n")
        setup = msgspec.json.decode(written.get(), type=messages.Setup)
        set_up.set()
        assert "its process ended" in ended.result()
    assert setup.origin < msgspec.json.decode(written.get(), type=messages.Align).origin


@pytest.mark.skipif(os.environ.get("LOADCHAOS_SLOW_TESTS") != "1", reason="slow: set LOADCHAOS_SLOW_TESTS=1")
@pytest.mark.skipif(not find_spec("ray"), reason="needs the extra loadchaos[ray]")
def test_on_a_cluster_of_two_nodes():
    """Ray reaches for the machine's address and for cloud metadata, so it only ever gets a network of loopback."""
    path = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"])
    if not shutil.which("unshare", path=path):
        pytest.skip("needs Linux's unshare, to make a network namespace")
    if (tried := subprocess.run([*ISOLATED, "true"], env={"PATH": path}, capture_output=True, text=True)).returncode:
        pytest.skip(f"cannot make a network namespace with loopback: {tried.stderr.strip()}")
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # Short, because Ray's sockets go in it.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = {"PATH": path, "HOME": home, "TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0"}
        tests = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", Path(__file__).with_name("two_nodes.py")]
        tests += ["-o", "addopts=--import-mode=importlib"]  # One at a time: they share the cluster.
        assert subprocess.run([*ISOLATED, *tests], env=environment, timeout=900).returncode == 0
