"""A client that starts after the baseline is not taken for an orphan."""

import json
import threading
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from harness import assert_judged_alike, errors, requests_recorded, simulator, wait_until

import loadchaos

PROFILE = {
    "load": {"duration": "2s", "concurrency": 2},
    "workloads": [{"max_tokens": 16}],
    "chaos": {"cancel": 0},
    "patience": {"drain": "1s"},
}


@pytest.mark.slow
def test_one_long_request_of_another_client_is_no_error(tmp_path):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 30_000, "ignore_eos": True}
    with simulator(tmp_path, "--step-ms", "2") as sim:
        other = HTTPConnection(urlsplit(sim.url).netloc)

        def come_late():
            wait_until(lambda: requests_recorded(tmp_path / "run"))
            other.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})

        (thread := threading.Thread(target=come_late)).start()
        summary = loadchaos.run(PROFILE, url=sim.url, out=tmp_path / "run")
        thread.join()
        other.close()
    assert errors(summary) == []
    assert [(each.code, "another client" in each.control) for each in summary.findings] == [("orphan", True)]
    assert_judged_alike(tmp_path / "run")
