"""Measuring a command from outside, with every process counted, against metronome.c. Linux only; needs cc."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

import psutil

_SAMPLE_S, _FINE_S = 0.2, 0.004
_scratch = tempfile.TemporaryDirectory(prefix="cost-")


class Sample(NamedTuple):
    requests: int
    """That the server has had so far."""
    mb: float
    """PSS, so that shared pages count once."""
    worker_cpu_s: float
    supervisor_cpu_s: float
    at: float


class Cost(NamedTuple):
    cpu_s: float
    first_request_s: float
    samples: list[Sample]
    served: dict[str, int]
    folder: Path

    @property
    def peak_mb(self) -> float:
        return max(sample.mb for sample in self.samples)


def new_folder() -> Path:
    return Path(tempfile.mkdtemp(dir=_scratch.name))


@cache
def _binary() -> Path:
    binary = new_folder() / "metronome"
    subprocess.run(["cc", "-O2", "-o", binary, Path(__file__).with_name("metronome.c")], check=True)
    return binary


@contextmanager
def _metronome(first_ms: float, gap_ms: float) -> Iterator[int]:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with subprocess.Popen([_binary(), "0", str(first_ms), str(gap_ms)], stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout is not None
            yield int(server.stdout.readline().split()[1])
        finally:
            server.kill()


def _served(server: HTTPConnection) -> dict[str, int]:
    server.request("GET", "/stats")
    return dict(json.load(server.getresponse()))


def _sample(root: psutil.Process, requests: int, cpu_s: dict[psutil.Process, float]) -> Sample:
    memory = worker_cpu_s = 0.0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.Error):
            cpu_s[process] = sum(process.cpu_times()[:2])
            memory += process.memory_full_info().pss
            worker_cpu_s += cpu_s[process] if "loadchaos.campaigns.worker" in process.cmdline() else 0
    return Sample(requests, memory / 1e6, worker_cpu_s, cpu_s.get(root, 0), time.monotonic())


def measure(command: list[str], first_ms: float, gap_ms: float, limit_s: float = 120) -> Cost:
    """Run a command, in which {url} is a new metronome, in a new folder."""
    folder, first, samples = new_folder(), None, []
    cpu_s: dict[psutil.Process, float] = {}
    environment = os.environ | {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}
    with _metronome(first_ms, gap_ms) as port, closing(HTTPConnection("127.0.0.1", port)) as server:
        command = [word.replace("{url}", f"http://127.0.0.1:{port}") for word in command]
        waited, due = _waited_cpu_s(), (began := time.monotonic()) + _SAMPLE_S / 2
        with (folder / "output").open("w") as output:
            root = psutil.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
        try:
            while root.poll() is None and time.monotonic() < began + limit_s:
                requests, now = _served(server)["requests"], time.monotonic()
                first = first or (now - began if requests else None)
                if now >= due:
                    samples.append(_sample(root, requests, cpu_s))
                    due = now + _SAMPLE_S
                time.sleep(_SAMPLE_S if first else _FINE_S)
        finally:
            for process in {root, *cpu_s}:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        # loadchaos's 1 and 3 are verdicts. The table shows them.
        if (status := root.wait()) not in (0, 1, 3) or first is None:
            raise RuntimeError(f"{command[0]} ended with {status}:\n{(folder / 'output').read_text()[-3000:]}")
        # The kernel's total misses orphans, and the samples miss each process's last moments.
        return Cost(max(_waited_cpu_s() - waited, sum(cpu_s.values())), first, samples, _served(server), folder)


def _waited_cpu_s() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def seconds_and_mb(*arguments: str) -> tuple[float, float]:
    """How long a loadchaos command takes, and the peak resident memory of its main process."""
    began = time.monotonic()
    with subprocess.Popen([sys.executable, "-m", "loadchaos", *arguments], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"loadchaos {arguments[0]} ended with {os.waitstatus_to_exitcode(status)}")
    return time.monotonic() - began, usage.ru_maxrss / 1000


def seconds(*arguments: str) -> float:
    return seconds_and_mb(*arguments)[0]
