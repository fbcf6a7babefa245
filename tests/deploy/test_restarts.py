"""What loadchaos cuts off after an outage or a silence is not counted against the server."""

import itertools
import time

import pytest
from drive.servers import run

from loadchaos.store.database import read_record


@pytest.mark.slow
def test_a_replica_that_restarts_is_named_and_the_others_requests_have_not_failed(serve, tmp_path):
    scrapes, started = itertools.count(), {"/a": 1000.0, "/b": 1000.0}

    def pages(request):
        if request.path not in started:
            return False
        if request.path == "/b" and server.loads and started["/b"] == 1000:
            if next(scrapes) < 2:
                return request.refuse(503, "no pod")
            started["/b"] = time.time()
        return request.reply(
            f"vllm:num_requests_running 0\nprocess_start_time_seconds {started[request.path]}".encode()
        )

    server = serve(lambda request: request.hold() if len(server.loads) <= 2 else request.answer(), pages)
    summary = run(server.url, tmp_path, {"replicas": 2, "metrics_url": [server.url + path for path in started]})

    assert (summary.requests.failed, summary.requests.cancelled, summary.requests.completed) == (0, 2, 4)
    (finding,), (incident,) = summary.findings, read_record(tmp_path).incidents
    assert f"{server.url}/b" in finding.title and f"{server.url}/b" in incident.text
    assert float(incident.text.split()[-2]) >= 2


@pytest.mark.slow
def test_requests_that_only_waited_on_a_full_server_have_not_failed(serve, tmp_path):
    def is_full(request):
        if request.method == "POST" and any(not load.gone.is_set() for load in server.loads):
            request.hold()
            return True
        return False

    server = serve(gate=is_full)
    summary = run(server.url, tmp_path, load={"requests": 2, "concurrency": 2}, patience={"first_token": "2s"})
    assert (summary.requests.failed, summary.requests.cancelled) == (0, 2)
