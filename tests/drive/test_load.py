import json
import shutil
import subprocess
import sys
import threading
import time
from http.client import HTTPConnection
from pathlib import Path

import pytest
from drive.servers import WAIT_S, assert_clean, run


def test_one_worker_and_three_send_the_same_requests(serve, tmp_path):
    workloads = [{"kind": "chat"}, {"kind": "structured"}, {"kind": "tools", "second_turn": 0.5}]
    sent = []
    for workers in (1, 3):
        server = serve()
        load = {"requests": 41, "concurrency": 6}
        summary = run(server.url, tmp_path / str(workers), workers=workers, workloads=workloads, load=load)
        assert (summary.tester.workers, summary.requests.completed, len(server.loads)) == (workers, 41, 41)
        sent.append({request.key: request.body for request in server.loads})
    assert sent[0] == sent[1]


def test_a_closed_loop_keeps_its_clients_busy(serve, tmp_path):
    together, room = threading.Barrier(4, timeout=WAIT_S), threading.Semaphore(4)

    def load(request):
        if not room.acquire(blocking=False):
            return request.refuse(500, "a fifth client")
        together.wait()
        room.release()
        return request.answer()

    summary = run(serve(load).url, tmp_path, load={"requests": 12, "concurrency": 4})
    assert (summary.requests.completed, summary.output_tokens, summary.prompt_tokens) == (12, 36, 60)
    assert_clean(summary)


def test_a_send_that_had_to_wait_is_recorded_as_late(serve, tmp_path):
    def load(request):
        time.sleep(0.1)
        request.answer()

    open_loop = {"requests": 4, "rate": 1000, "arrivals": "constant", "max_in_flight": 1}
    summary = run(serve(load).url, tmp_path, load=open_loop)
    # The last was due after 3 ms and stood behind three replies. A busy machine only makes it later.
    assert (summary.lateness_ms.count, summary.requests.completed) == (4, 4)
    assert summary.lateness_ms.max > 290


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="the metronome needs Linux and cc")
@pytest.mark.usefixtures("serve")
def test_load_and_probe_tokens_equal_the_servers_own_count(tmp_path):
    source, program = Path(__file__).parents[2] / "benchmarks" / "metronome.c", tmp_path / "metronome"
    subprocess.run(["cc", "-o", program, source], check=True)
    with subprocess.Popen([program, "0", "5", "1"], stdout=subprocess.PIPE) as metronome:
        try:
            port = int(metronome.stdout.readline().split()[1])
            keys = {"load": {"requests": 64, "concurrency": 32}, "workloads": [{"max_tokens": [10, 60]}]}
            summary = run(f"127.0.0.1:{port}", tmp_path / "run", **keys)
            (connection := HTTPConnection("127.0.0.1", port)).request("GET", "/stats")
            truth = json.load(connection.getresponse())
            connection.close()
        finally:
            metronome.kill()
    assert summary.output_tokens + summary.probes.output_tokens == truth["tokens"]
    assert summary.requests.completed + summary.probes.requests == truth["requests"]
    assert (summary.requests.completed, summary.estimated_tokens) == (64, 0)


@pytest.mark.parametrize(("workers", "level"), [(2, {"concurrency": 4}), (1, {"rate": 400})])
def test_sessions_send_their_turns_in_order_and_as_many_as_asked(serve, tmp_path, workers, level):
    server, workloads = serve(), [{"kind": "session", "turns": 6, "prefix_tokens": 50, "branch": 0}]
    summary = run(server.url, tmp_path, workers=workers, workloads=workloads, load={"requests": 27} | level)
    assert_clean(summary)
    turns = {}
    for request in server.loads:
        turns.setdefault(request.key.split(".")[1], []).append(request.name)
    whole = [f"t{number}" for number in range(1, 7)]
    assert turns == {"0": whole, "1": whole, "2": whole, "3": whole, "4": whole[:3]}
