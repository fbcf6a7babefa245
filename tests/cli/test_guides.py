"""The guides' commands, as written but for the ports and the length of the work. The simulator stands in for vLLM."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from gateway.gateways import command, ports, running
from harness import read_summary, simulator

GUIDES = Path(__file__).parents[2] / "docs/guides"
FAST = ("--step-ms", "1")
SHORTER = {"run": " --seed 1 --requests 120", "shrink": " --budget 1s"}

pytestmark = pytest.mark.slow


def program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def stand_in(path, *flags):
    """Its fourth argument is the port: `vllm serve MODEL --port PORT`."""
    program(path, f'exec {shlex.join([sys.executable, "-m", "loadchaos.sim", *FAST, *flags])} --port "$4"')


def follow(name, folder, new_ports, files=(), shorter=SHORTER):
    """Saves the guide's files, and returns the exit status of each of its commands that needs no install."""
    text = (GUIDES / name).read_text(encoding="utf-8")
    text = re.sub(r"\b\d{4}\b", lambda number: str(new_ports.get(int(number[0]), number[0])), text)
    for body, file in re.findall(r"```yaml\n(# (\S+\.yaml)\n.*?)```", text, re.DOTALL):
        (folder / file).write_text(body)
    for file, language in dict(files).items():
        (folder / file).write_text(re.search(rf"```{language}\n(.*?)```", text, re.DOTALL)[1])
    program(folder / "bin/loadchaos", f'exec {shlex.quote(sys.executable)} -m loadchaos "$@"')
    environment = os.environ | {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}"}
    statuses = []
    for line in "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).splitlines():
        if line.startswith(("loadchaos ", "python3 ")):
            line = re.sub(r" --duration \w+", "", line) + shorter.get(line.split()[1], "")
            done = subprocess.run(line, shell=True, cwd=folder, env=environment, capture_output=True, text=True)
            print(line, done.stdout[:1500], done.stderr[-1500:], sep="\n")
            statuses.append(done.returncode)
    return statuses


def port_of(sim):
    return int(sim.url.rpartition(":")[2])


def test_every_guide_is_followed():
    assert [path.name for path in GUIDES.iterdir() if f'"{path.name}"' not in Path(__file__).read_text()] == []


def test_gate_an_upgrade(tmp_path):
    with simulator(tmp_path, *FAST, "--fault", "usage-mismatch") as new, simulator(tmp_path, *FAST) as old:
        moved = {8000: port_of(new), 8001: port_of(old)}
        assert follow("gate-an-upgrade.md", tmp_path, moved, {"requests.jsonl": "jsonl"}) == [1, 1, 1, 1]
    assert read_summary(tmp_path / "reports/upgrade")["findings"][0]["status"] == "new"


def test_soak_every_night(tmp_path):
    stand_in(tmp_path / "bin/vllm", "--fault", "usage-mismatch")
    checked, *nights, compared, listed = follow("soak-every-night.md", tmp_path, {8000: ports(1)[0]})
    assert (checked, nights, listed) == (0, [1, 1], 0)
    assert compared in (0, 1, 3)  # Such short nights differ by chance.
    assert "tuesday" in (tmp_path / "reports/index.html").read_text()


def test_test_a_gateway(tmp_path):
    port, upstream = ports(2)
    with running(command(port, [upstream], "four-stops"), port):
        shorter = {"run": " --seed 1 --duration 1s --concurrency 16"}
        assert follow("test-a-gateway.md", tmp_path, {4000: port, 9100: upstream}, shorter=shorter) == [1]


def test_reproduce_a_report(tmp_path):
    with simulator(tmp_path, "--fault", "stream-cut") as sim:
        statuses = follow("reproduce-a-report.md", tmp_path, {8000: port_of(sim)}, {"report.txt": "text"})
    assert statuses[:5] == [0, 0, 1, 1, 0]
    assert statuses[5] in (0, 1)  # The fault hits one stream in five.
    assert "stream-cut" in (tmp_path / "small.md").read_text()


def test_test_a_pull_request(tmp_path):
    stand_in(tmp_path / "branch/bin/vllm", "--fault", "usage-mismatch")
    stand_in(tmp_path / "base/bin/vllm")
    moved = dict(zip((8000, 8001), ports(2), strict=True))
    assert follow("test-a-pull-request.md", tmp_path, moved) == [1, 0, 1]
