"""Against the real vllm-router, in a network namespace that has only loopback."""

import os
import subprocess
import sys

import pytest
from harness import COMMAND, read_summary

pytestmark = pytest.mark.skipif(
    not os.environ.get("LOADCHAOS_SLOW_TESTS"),
    reason="it installs vllm-router; set LOADCHAOS_SLOW_TESTS=1, as .ci/run does",
)
ISOLATED = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def test_the_routers_three_known_defects_are_named_and_nothing_else(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "router"], check=True)
    subprocess.run([tmp_path / "router/bin/pip", "install", "-q", "--no-compile", "vllm-router==0.1.17"], check=True)
    launch = f"{tmp_path}/router/bin/vllm-router --host 127.0.0.1 --port 4000 --worker-urls http://127.0.0.1:9100"
    options = ["--url", "127.0.0.1:4000", "--duration", "5s", "--seed", "1", "--out", tmp_path / "run"]
    done = subprocess.run([*ISOLATED, *COMMAND, "run", "gateway", *options, "--set", f"target.launch={launch}"])
    assert done.returncode == 1
    errors = [each for each in read_summary(tmp_path / "run")["findings"] if each["severity"] == "error"]
    assert {(each["code"], each["cause"].split(" Failed")[0]) for each in errors} == {
        ("altered", "request tools.strict"),
        ("server-error", "refused HTTP 422:"),
        ("poisoned", "breaker"),
    }
