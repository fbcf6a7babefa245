"""Simulators and commands for the end-to-end tests."""

import json
import shlex
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
from msgspec.structs import replace

import loadchaos
from loadchaos.campaigns.rejudge import judge_folder
from loadchaos.store.database import read_record

COMMAND = [sys.executable, "-m", "loadchaos"]


@dataclass
class Sim:
    url: str
    log: Path
    process: subprocess.Popen


@contextmanager
def simulator(folder, *flags):
    log = folder / f"sim-{time.monotonic_ns()}.log"
    command = [sys.executable, "-m", "loadchaos.sim", *flags]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process,
        log.open("wb", 0) as file,
    ):
        copier = threading.Thread(target=lambda: file.writelines(process.stdout))
        try:
            url = process.stdout.readline().decode().split()[-1]
            copier.start()
            yield Sim(url, log, process)
        finally:
            process.kill()
            copier.join()


def free_port():
    """Below the range that the kernel hands out, so that no client socket takes it during a restart."""
    for port in range(20_000 + threading.get_native_id() * 17 % 12_000, 32_768):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
            return port
    raise AssertionError("no free port")


def launched(*flags):
    """The URL and the `--set` of a simulator that loadchaos starts itself."""
    port = free_port()
    command = shlex.join([sys.executable, "-m", "loadchaos.sim", "--port", str(port), *flags])
    return f"http://127.0.0.1:{port}", f"target.launch={command}"


def run_on(tmp_path, flags, profile, *sets, **options):
    with simulator(tmp_path, *flags) as sim:
        sets = [f"target.log={sim.log}", *sets]
        return loadchaos.run(profile, url=sim.url, sets=sets, out=tmp_path / "run", **{"seed": 1} | options)


def slow_except(names, *quick):
    """Parameters of which only a few run with the README's test command."""
    assert set(quick) <= set(names)
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in sorted(names)]


def errors(summary):
    return [finding for finding in summary.findings if finding.severity == "error"]


def cli(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=280, **options)


def read_summary(folder):
    return json.loads((folder / "summary.json").read_text())


def wait_until(condition, within_s=120):
    """For what another process does and cannot signal. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + within_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def requests_recorded(folder):
    try:
        return sum(tally.sent for tally in read_record(folder).by_workload().values())
    except loadchaos.UsageError:
        return 0


def assert_judged_alike(folder):
    """The stored history alone gives the findings and the coverage of the live run."""
    live, again = (read_record(each) for each in (folder, judge_folder(folder, folder.with_name("judged"), [])))

    def essence(finding):
        requests = [(each.row.key, each.op) for each in finding.traffic]
        examples = [(each.symptom, each.exchange.row.key) for each in finding.examples]
        return replace(finding, traffic=requests, examples=examples)

    assert list(map(essence, again.findings)) == list(map(essence, live.findings))
    assert (again.verdict, again.run.doubts, again.run.coverage) == (live.verdict, live.run.doubts, live.run.coverage)
