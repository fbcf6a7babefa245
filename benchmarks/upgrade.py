"""Whether `run --against` and `capacity` give the known answer on the simulator. Both depend on timing.

    python benchmarks/upgrade.py against [--seeds N] [--jobs N]    # a minute for each case and seed
    python benchmarks/upgrade.py capacity

Prints a row for each run, and exits 1 if one is wrong.
"""

import argparse
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import product

import loadchaos
from loadchaos.sim.engine import PREFILL_TOKENS_PER_S

STEP = ["--step-ms", "20"]
CASES = {
    "equal": (STEP, STEP, "pass"),
    "shared defect": ([*STEP, "--fault", "swapped-text"], [*STEP, "--fault", "swapped-text"], "pass"),
    "drifting machine": (STEP, STEP, "pass"),
    "new defect": ([*STEP, "--fault", "stream-cut"], STEP, "fail"),
    "lost feature": ([*STEP, "--variant", "transformers"], STEP, "fail"),
    "25% slower": (["--step-ms", "25"], STEP, "fail"),
}
"""The new server's flags, the old one's, and the right verdict."""

SLOTS, TOKENS = 8, 24
STEP_S = 0.02 * (1 + 0.02 * (SLOTS - 1))
"""In the simulator, each further request of a batch adds 2% to a step."""


@contextmanager
def simulator(flags: list[str]) -> Iterator[tuple[str, subprocess.Popen[str]]]:
    with subprocess.Popen([sys.executable, "-m", "loadchaos.sim", *flags], stdout=subprocess.PIPE, text=True) as sim:
        assert sim.stdout is not None
        port = int(sim.stdout.readline().rpartition(":")[2])
        threading.Thread(target=sim.stdout.read, daemon=True).start()
        try:
            yield f"127.0.0.1:{port}", sim
        finally:
            sim.kill()


def slow_down(sims: list[subprocess.Popen[str]]) -> None:
    """Stops both servers for a share of the time that grows to about half, until one of them ends."""
    began = time.monotonic()
    while all(sim.poll() is None for sim in sims):
        stopped_s = min(0.05, 0.0006 * (time.monotonic() - began))
        for number, wait_s in (signal.SIGSTOP, stopped_s), (signal.SIGCONT, 0.1 - stopped_s):
            for sim in sims:
                sim.send_signal(number)
            time.sleep(wait_s)


def compare(job: tuple[int, str]) -> bool:
    seed, case = job
    new_flags, old_flags, right = CASES[case]
    with simulator(new_flags) as new, simulator(old_flags) as old, tempfile.TemporaryDirectory() as folder:
        if case == "drifting machine":
            threading.Thread(target=slow_down, args=([new[1], old[1]],), daemon=True).start()
        summary = loadchaos.run("mixed", url=new[0], against=old[0], duration="60s", seed=seed, out=folder)
    why = [each.text for each in summary.regressions] + summary.reasons
    print(f"| {case} | {seed} | {summary.verdict} | {'; '.join(why)[:200]} |", flush=True)
    return summary.verdict == right


def capacity() -> bool:
    """Each request holds a slot for a step for each token, and its prefill delays the whole batch."""
    workload = f"{{kind: chat, prompt_tokens: 10, max_tokens: {TOKENS}, extra: {{ignore_eos: true}}}}"
    sets = [f"workloads={workload}", "chaos.cancel=0"]
    with simulator(["--slots", str(SLOTS), *STEP]) as (url, _), tempfile.TemporaryDirectory() as folder:
        summary = loadchaos.run("capacity", url=url, sets=[*sets, "slo={ttft: {p95: 2s}}"], duration="90s", out=folder)
    prefill_s = summary.prompt_tokens / summary.requests.completed / PREFILL_TOKENS_PER_S
    known = 1 / (TOKENS * STEP_S / SLOTS + prefill_s)
    found = summary.capacity.rate or 0 if summary.capacity else 0
    print(f"| capacity | known {known:.1f} a second | found {found:.1f} | {summary.verdict} |")
    return abs(found / known - 1) <= 0.1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["against", "capacity"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=3)
    given = parser.parse_args()
    if given.what == "capacity":
        return int(not capacity())
    with ProcessPoolExecutor(given.jobs) as pool:
        results = list(pool.map(compare, product(range(1, given.seeds + 1), CASES)))
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
