"""Ranks, split workers, routers, gateways and launch commands, each against the simulator or a small server."""

import asyncio
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import psutil
import pytest
from drive.servers import assert_clean, run
from harness import errors, launched, simulator

import loadchaos
from loadchaos.store.database import read_record

BRIEF = {"load": {"requests": 4, "concurrency": 2}, "workloads": [{"max_tokens": 16}], "chaos": {"cancel": 0}}
CANCELLING = BRIEF | {"chaos": {"cancel": 0.01}}


def baseline_of(folder):
    return read_record(folder).run.baseline


@pytest.mark.parametrize(
    ("shape", "pages"), [("dp-ranks", ["/metrics"]), ("split-prefill", ["/prefill/metrics", "/decode/metrics"])]
)
@pytest.mark.slow
def test_an_orphan_is_found_by_the_gauges(shape, pages, tmp_path):
    with simulator(tmp_path, "--variant", shape, "--fault", "nonstream-cancel-ignored", "--step-ms", "2") as sim:
        target = {"url": sim.url, "metrics_url": [sim.url + page for page in pages]}
        summary = loadchaos.run(CANCELLING | {"target": target, "patience": {"drain": "2s"}}, out=tmp_path / "run")
    assert [(each.code, "beside a neighbour" in each.title) for each in errors(summary)] == [("orphan", True)]
    baseline = baseline_of(tmp_path / "run")
    assert (baseline.context, baseline.block_tokens, baseline.kv_tokens) == (32768, 16, 16 * 32768)


def test_a_launched_router_is_waited_for_until_its_workers_answer(serve, tmp_path):
    """Its /health and /v1/models say nothing of its workers."""
    refusals = iter(range(8))

    def gate(request):
        if not (tmp_path / "launched").exists():
            return True
        if request.path == "/health":
            return request.reply(b"OK")
        return request.method == "POST" and next(refusals, None) is not None and request.refuse(503, "No workers")

    launch = f"touch {tmp_path / 'launched'}; sleep 600"
    assert_clean(run(serve(gate=gate).url, tmp_path / "run", {"launch": launch}))


def test_litellms_health_page_is_never_called(tmp_path):
    url, launch = launched("--variant", "litellm", "--step-ms", "1")
    summary = loadchaos.run(BRIEF | {"require": ["health"]}, url=url, sets=[launch], out=tmp_path)
    assert "billed" not in (tmp_path / "server.log").read_text()
    baseline = baseline_of(tmp_path)
    assert (errors(summary), baseline.software, baseline.context) == ([], "litellm", 32768)


def test_the_context_is_read_from_a_refusal(serve, tmp_path):
    def gate(request):
        too_long = (request.body or {}).get("max_tokens", 0) > 9000
        return too_long and request.refuse(400, "This model's maximum context length is 9000 tokens.")

    run(serve(gate=gate).url, tmp_path, probes=True)
    assert baseline_of(tmp_path).context == 9000


@pytest.mark.parametrize("detach", ["", "setsid"])
def test_a_server_launched_into_the_background_is_no_crash_and_is_stopped(detach, tmp_path):
    url, launch = launched("--step-ms", "20")
    command, pid = launch.removeprefix("target.launch="), tmp_path / "pid"
    # The command ends at the first status line, which the simulator logs a second after its first request.
    wait = f"until grep -qs Running {tmp_path}/log; do sleep 0.1; done"
    launch = f"{detach} {command} >{tmp_path}/log & echo $! >{pid}; {wait}"
    profile = BRIEF | {"probes": False, "load": {"duration": "2s"}, "target": {"url": url, "launch": launch}}
    try:
        assert errors(loadchaos.run(profile, out=tmp_path / "run")) == []
    finally:
        with suppress(psutil.NoSuchProcess):
            server = psutil.Process(int(pid.read_text()))
            status = server.status()
            server.kill()
            assert status == psutil.STATUS_ZOMBIE


@contextmanager
def far_away(url, one_way_s):
    """A relay to `url` that delays every byte, and the end of each connection."""

    async def forward(reader, writer):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                loop.call_later(one_way_s, lambda data=data: writer.is_closing() or writer.write(data))
        loop.call_later(one_way_s, writer.close)

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
        await asyncio.gather(forward(reader, far_writer), forward(far_reader, writer))

    async def serve_until_done():
        async with listener:
            await done.wait()

    with asyncio.Runner() as runner:
        loop, done = runner.get_loop(), asyncio.Event()
        listener = runner.run(asyncio.start_server(relay, "127.0.0.1", 0))
        (thread := threading.Thread(target=loop.run_until_complete, args=(serve_until_done(),))).start()
        try:
            yield f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        finally:
            loop.call_soon_threadsafe(done.set)
            thread.join()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--variant", "sglang"]])
def test_cancels_are_tested_and_not_blamed_across_a_slow_network(flags, tmp_path):
    with simulator(tmp_path, *flags) as sim, far_away(sim.url, 0.15) as url:
        summary = loadchaos.run(CANCELLING, url=url, out=tmp_path / "run")
    assert summary.findings == []
    assert baseline_of(tmp_path / "run").habits >= {"live-gauge", "live-counter"}
    assert sum("A cancel frees its slot" in line for line in summary.tested) >= 4, summary.untested


def test_an_api_under_another_path(serve, tmp_path):
    server = serve()
    assert_clean(run(server.url, tmp_path, {"api_path": "/v1beta/openai", "model": "tiny"}))
    assert {each.path for each in server.requests if each.method == "POST"} == {"/v1beta/openai/chat/completions"}
