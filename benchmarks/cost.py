"""What loadchaos costs and how exactly it times, against a server that keeps exact time. Use a quiet machine.

    python benchmarks/cost.py                                  # every part but `million`
    python benchmarks/cost.py tokens --peer aiperf --tokenizer DIR
    python benchmarks/cost.py million                          # needs Playwright and chromium
    python benchmarks/cost.py --scale 0.02                     # only to see that it works

Prints a Markdown table, and exits 1 if a target is missed.
"""

import argparse
import json
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from itertools import repeat
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from rig import Cost, Sample, measure, new_folder, seconds, seconds_and_mb

FIRST_MS, GAP_MS, TOKENS = 100, 20, 256
# By default it asks GPU exporters on localhost, and the server's /metrics.
AIPERF = "profile -m metronome --url {url} --endpoint-type chat --streaming --no-gpu-telemetry --no-server-metrics"
AIPERF += f" --isl 64 --osl {TOKENS} --ui none --artifact-dir out --tokenizer local/tokenizer"

Given = argparse.Namespace
Json = dict[str, Any]


class Row(NamedTuple):
    what: str
    measured: str
    target: str = ""
    met: bool | None = None


class Client(NamedTuple):
    us_a_token: float
    peak_mb: float
    growth_mb: float
    first_request_s: float
    ttft_p50_error_ms: float
    ttft_p99_error_ms: float


DOUBTS: list[Row] = []
"""Runs of the current part that did not pass, which makes its figures suspect."""


def under(what: str, value: float, limit: float, unit: str) -> Row:
    return Row(what, f"{value:,.2f} {unit}", f"at most {limit:,.4g} {unit}", value <= limit)


def scaled(given: Given, count: int) -> int:
    return max(2, round(count * float(given.scale)))


def run(
    load: Json,
    tokens: int,
    first_ms: float = 0,
    gap_ms: float = 0,
    prompt: int = 48,
    limit_s: float = 120,
    workers: int = 1,
    **keys: Any,
) -> tuple[Cost, Json]:
    """The bundled `throughput` at another size: its cost and its summary."""
    workload = {"kind": "chat", "stream": 1, "max_tokens": tokens, "prompt_tokens": prompt} | keys
    profile: Json = {"load": load, "workloads": [workload], "target": {"context": 1_000_000}}
    profile |= {"chaos": {"cancel": 0}, "probes": False}
    (path := new_folder() / "cost.json").write_text(json.dumps(profile))
    command = [sys.executable, "-m", "loadchaos", "run", str(path), "--url", "{url}", "--out", "run", "--seed", "1"]
    cost = measure([*command, "--workers", str(workers)], first_ms, gap_ms, limit_s)
    summary = json.loads((cost.folder / "run/summary.json").read_text())
    if summary["verdict"] != "pass" or summary["requests"]["completed"] != load["requests"]:
        doubts = [*summary["reasons"], *(finding["title"] for finding in summary["findings"])]
        DOUBTS.append(Row(f"The run of {load}", f"{summary['verdict']}: {'; '.join(doubts)}", "a whole pass", False))
    return cost, summary


def run_bare(streams: int, requests: int, tokens: int, first_ms: float = 0, gap_ms: float = 0) -> Cost:
    command = [sys.executable, str(Path(__file__).resolve().with_name("bare.py")), "{url}"]
    return measure([*command, str(streams), str(requests), str(tokens)], first_ms, gap_ms)


def offline(tokenizer: Path) -> list[str]:
    """A prefix that keeps aiperf from the model hub. Then it loads only from the hub's cache, so make it one."""
    hub, commit = new_folder(), "0" * 40
    model = hub / "models--local--tokenizer"
    shutil.copytree(tokenizer, model / "snapshots" / commit, ignore=shutil.ignore_patterns("*.safetensors", "*.gguf"))
    (model / "refs").mkdir()
    (model / "refs/main").write_text(commit)
    return ["env", "HF_HUB_OFFLINE=1", "HF_HUB_DISABLE_TELEMETRY=1", f"HF_HUB_CACHE={hub}"]


def client(streams: int, send: Callable[[int], tuple[Cost, Json]]) -> Client:
    """The difference between a short run and a long one leaves start-up out."""
    (short, _), (long, ttft) = send(2 * streams), send(6 * streams)
    if long.served["tokens"] < 6 * streams * TOKENS:
        raise RuntimeError(f"too few tokens were served: {(long.folder / 'output').read_text()[-3000:]}")
    us = (long.cpu_s - short.cpu_s) / (long.served["tokens"] - short.served["tokens"]) * 1e6
    errors = abs(ttft["p50"] - FIRST_MS), abs(ttft["p99"] - FIRST_MS)
    return Client(us, long.peak_mb, long.peak_mb - short.peak_mb, long.first_request_s, *errors)


def tokens(given: Given) -> Iterator[Row]:
    streams, gaps = scaled(given, 256), []

    def loadchaos(requests: int) -> tuple[Cost, Json]:
        cost, summary = run({"concurrency": streams, "requests": requests}, TOKENS, FIRST_MS, GAP_MS)
        gaps.append(summary["itl_ms"]["p50"])
        return cost, summary["ttft_ms"]

    def aiohttp(requests: int) -> tuple[Cost, Json]:
        cost = run_bare(streams, requests, TOKENS, FIRST_MS, GAP_MS)
        return cost, json.loads((cost.folder / "ttft.json").read_text())

    def aiperf(requests: int) -> tuple[Cost, Json]:
        command = [*offline(given.tokenizer), *shlex.split(given.peer), *AIPERF.split()]
        command += ["--concurrency", str(streams), "--request-count", str(requests)]
        cost = measure(command, FIRST_MS, GAP_MS, limit_s=240)
        return cost, json.loads((cost.folder / "out/profile_export_aiperf.json").read_text())["time_to_first_token"]

    # They take turns, so that a slow minute of the machine's falls on all alike.
    senders = [loadchaos, aiohttp, *([aiperf] if given.peer else [])]
    turns = [[client(streams, send) for send in senders] for _ in range(given.repeats)]
    ours, bare, *peers = (Client(*map(median, zip(*runs, strict=True))) for runs in zip(*turns, strict=True))
    peer = peers[0] if peers else None
    for name, each in {"loadchaos": ours, "Bare aiohttp": bare, "aiperf": peer}.items():
        if each:
            figures = "{:.1f} µs a token; {:.0f} MB ({:+.0f}); first request {:.2f} s; TTFT error {:.1f} / {:.1f} ms"
            yield Row(f"{name}, {streams} streams (growth from 2 to 6 rounds; p50 / p99)", figures.format(*each))
    yield Row("CPU a token in each turn", "; ".join(", ".join(f"{c.us_a_token:.1f}" for c in turn) for turn in turns))
    yield under("CPU a token, against 1.4 times bare aiohttp's", ours.us_a_token, 1.4 * bare.us_a_token, "µs")
    if peer:
        yield under("CPU a token, against a quarter of aiperf's", ours.us_a_token, peer.us_a_token / 4, "µs")
        limit = peer.ttft_p99_error_ms / 4
        yield under("p99 first-token error, against a quarter of aiperf's", ours.ttft_p99_error_ms, limit, "ms")
    yield under("Median first-token error", ours.ttft_p50_error_ms, 2, "ms")
    yield under("Median gap error", abs(gaps[-1] - GAP_MS), 2, "ms")
    yield under("Peak memory", ours.peak_mb, 150, "MB")


def apis(given: Given) -> Iterator[Row]:
    """The APIs take turns, as the clients of `tokens` do."""
    streams, names = scaled(given, 256), ("chat", "messages", "responses")

    def us_a_token(api: str) -> float:
        def send(requests: int) -> tuple[Cost, Json]:
            cost, summary = run({"concurrency": streams, "requests": requests}, TOKENS, FIRST_MS, GAP_MS, api=api)
            return cost, summary["ttft_ms"]

        return client(streams, send).us_a_token

    turns = [[us_a_token(api) for api in names] for _ in range(given.repeats)]
    chat, *others = map(median, zip(*turns, strict=True))
    for api, us in zip(names[1:], others, strict=True):
        yield under(f"CPU a token on {api} ({us:.1f} µs), against chat's ({chat:.1f} µs)", us / chat, 1.5, "times")


def start(given: Given) -> Iterator[Row]:
    tries = range(scaled(given, 5))
    firsts = [run({"concurrency": 1, "requests": 1}, 1)[0].first_request_s for _ in tries]
    yield under("Command to first request (median)", median(firsts), 1, "s")
    yield under("`--help` (median)", median(seconds("--help") for _ in tries), 0.3, "s")


def streams(given: Given) -> Iterator[Row]:
    count = scaled(given, 10_000)
    cost, summary = run({"concurrency": count, "requests": count}, scaled(given, 40), FIRST_MS, 500)
    counted, served = summary["output_tokens"] + summary["probes"]["output_tokens"], cost.served["tokens"]
    peak = cost.served["peak_streams"]
    yield Row("Open streams at 2 tokens/s", f"{peak:,}", f"{count:,}", peak >= count)
    yield Row("Their tokens counted, with the probes'", f"{counted:,}", f"the server's {served:,}", counted == served)
    yield under("Their peak memory", cost.peak_mb, 600, "MB")


def sessions(given: Given) -> Iterator[Row]:
    count, turns = scaled(given, 1000), 6
    load = {"concurrency": count, "requests": count * turns}
    sizes = {"turns": turns, "prefix_tokens": 28_000, "result_tokens": 400, "branch": 0}
    cost, _ = run(load, scaled(given, 16), FIRST_MS, 500, limit_s=300, kind="session", **sizes)
    peak = cost.served["peak_streams"]
    yield Row("Open sessions, growing from 28,000 shared tokens to 30,000", f"{peak:,}", f"{count:,}", peak >= count)
    yield under("Their peak memory", cost.peak_mb, 500, "MB")


def requests(given: Given) -> Iterator[Row]:
    count = max(5_000, scaled(given, 40_000))
    cost, _ = run({"concurrency": 64, "requests": count}, 1)
    first, *_, last = (sample for sample in cost.samples if 64 < sample.requests < count)
    rate = (last.requests - first.requests) / (last.worker_cpu_s - first.worker_cpu_s)
    yield Row("One-token requests for each CPU-second of a worker", f"{rate:,.0f}", "at least 2,500", rate >= 2500)
    yield Row("The same, with every process and start-up counted", f"{count / cost.cpu_s:,.0f}")
    yield Row("The same for bare aiohttp", f"{count / run_bare(64, count, 1).cpu_s:,.0f}")


def supervisor(given: Given) -> Iterator[Row]:
    """Its two costs: for each request, and for each worker's reports."""

    def steady(cost: Cost, clients: int) -> tuple[Sample, Sample]:
        first, *_, last = (each for each in cost.samples if 2 * clients < each.requests < cost.served["requests"])
        return first, last

    first, last = steady(run({"concurrency": 64, "requests": max(5_000, scaled(given, 40_000))}, 1)[0], 64)
    us = (last.supervisor_cpu_s - first.supervisor_cpu_s) / (last.requests - first.requests) * 1e6
    yield Row("The supervisor's CPU for each request", f"{us:.0f} µs")
    shares = []
    for workers in (1, 16):
        first, last = steady(run({"concurrency": 64, "requests": 384}, TOKENS, FIRST_MS, GAP_MS, workers=workers)[0], 0)
        shares.append((last.supervisor_cpu_s - first.supervisor_cpu_s) / (last.at - first.at))
    more = (shares[1] - shares[0]) / 15
    yield Row("The supervisor's share of a core at 64 streams", f"{shares[0]:.1%}, and {more:.2%} for each more worker")


def lateness(given: Given) -> Iterator[Row]:
    _, summary = run({"rate": 1000, "requests": scaled(given, 10_000)}, 4, FIRST_MS, GAP_MS)
    yield under("p99 lateness, open loop at 1,000 a second, 4 tokens each", summary["lateness_ms"]["p99"], 5, "ms")


def scaling(given: Given) -> Iterator[Row]:
    shapes: dict[str, tuple[int, Callable[[int], tuple[Cost, Json]]]] = {
        "streams": (300, lambda n: run({"concurrency": n, "requests": n}, 50, FIRST_MS, 150)),
        "requests": (10_000, lambda n: run({"concurrency": 64, "requests": n}, 1)),
        "prompt length": (10_000, lambda n: run({"concurrency": 8, "requests": 500}, 1, prompt=n)),
        "reply length": (1_000, lambda n: run({"concurrency": 16, "requests": 80}, n, gap_ms=1)),
    }
    fixed = median(run({"concurrency": 1, "requests": 1}, 1)[0].cpu_s for _ in range(3))
    for name, (size, send) in shapes.items():
        size = scaled(given, size)
        small, large = (max(0.01, send(n)[0].cpu_s - fixed) for n in (size, 10 * size))
        measured = f"{large / small:.1f} times ({small:.2f} to {large:.2f} s)"
        # Start-up varies from run to run: allow for that, and give no verdict where it would drown the figures.
        met = large <= 12 * small if small > 0.2 else None
        yield Row(f"CPU beyond start-up, {name} {size:,} to {10 * size:,}", measured, "about 10 (at most 12)", met)


def export(given: Given) -> Iterator[Row]:
    """`validate` on a gateway's log. Memory is compared with that for a tenth of the file."""
    turns = [{"role": role, "content": "The printer is offline again. " * 20} for role in ("system", "user")]
    record = {"id": "r1", "call_type": "acompletion", "startTime": 1777000000.1, "model": "m", "messages": turns}
    record |= {"model_parameters": {"max_tokens": 64}, "response": {"choices": [{"message": turns[1]}]}}
    line, path = json.dumps(record) + "\n", new_folder() / "log.jsonl"

    def check(mb: int) -> tuple[float, float]:
        with path.open("w") as file:
            file.writelines(repeat(line, mb * 1_000_000 // len(line)))
        workload = f"workloads={json.dumps([{'kind': 'custom', 'file': str(path)}])}"
        return seconds_and_mb("validate", "throughput", "--url", "127.0.0.1:1", "--set", workload)

    size_mb = scaled(given, 1000)
    (_, small_mb), (spent_s, large_mb) = check(max(1, size_mb // 10)), check(size_mb)
    what, speed = f"Checking a log of {size_mb:,} MB, in lines of {len(line):,} bytes", size_mb / spent_s
    yield Row(what, f"{speed:,.0f} MB/s", "at least 50 MB/s", speed >= 50)
    yield Row("Its peak memory", f"{large_mb:.0f} MB, and {small_mb:.0f} MB for a tenth of it")


def million(given: Given) -> Iterator[Row]:
    count = max(10_000, scaled(given, 1_000_000))
    cost, _ = run({"concurrency": 64, "requests": count}, 1, limit_s=3600)
    memory, folder = [each.mb for each in cost.samples if count / 10 <= each.requests < count], cost.folder / "run"
    growth = f"{max(memory) - memory[0]:+.1f} MB at most, from {memory[0]:.0f} MB; {memory[-1]:.0f} MB at the end"
    yield Row(f"{count:,} one-token requests: memory after the first tenth", growth)
    yield Row("Peak memory, with the reports", f"{cost.peak_mb:.0f} MB")
    yield Row("run.db", f"{(folder / 'run.db').stat().st_size / count:.0f} bytes a request")
    yield Row("`loadchaos report`", f"{seconds('report', str(folder)):.2f} s")
    yield Row("report.html", f"{(folder / 'report.html').stat().st_size / 1e6:.2f} MB")
    yield Row("Opening it in headless Chromium, until the charts are drawn", f"{opening_s(folder):.2f} s")


def opening_s(folder: Path) -> float:
    from playwright.sync_api import sync_playwright

    flags = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=flags) as browser:
        page = browser.new_page(offline=True)
        began = time.monotonic()
        page.goto((folder / "report.html").as_uri())
        page.wait_for_selector("#charts[data-drawn]")
        return time.monotonic() - began


def main() -> None:
    every = tokens, apis, start, streams, sessions, requests, lateness, scaling, supervisor, export, million
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--peer", metavar="COMMAND", help="aiperf 0.13, on PATH or by its absolute path")
    parser.add_argument("--tokenizer", type=Path, metavar="DIR", help="a folder with any tokenizer, for aiperf")
    parser.add_argument("--repeats", type=int, default=1, help="of `tokens` and `apis`, which then give medians")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the sizes")
    given = parser.parse_args()
    if unknown := set(given.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    if given.peer and not (given.tokenizer and given.tokenizer.is_dir()):
        parser.error("--peer needs --tokenizer, a folder")
    print("| What | Measured | Target | Met |\n|---|---|---|---|", flush=True)
    missed = False
    for name in given.parts or list(parts)[:-1]:
        for row in [*parts[name](given), *DOUBTS]:
            met = {True: "yes", False: "**no**", None: ""}[row.met]
            print(f"| {row.what} | {row.measured} | {row.target} | {met} |", flush=True)
            missed |= row.met is False
        DOUBTS.clear()
    sys.exit(missed)


if __name__ == "__main__":
    main()
