"""Witnesses from end to end, on a small server whose model always thinks."""

import json
import re
import threading
import time
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from harness import assert_judged_alike, errors

import loadchaos

CLIENTS, CROWD = 10, 6
PROFILE = {"load": {"concurrency": CLIENTS}, "workloads": [{"kind": "chat", "max_tokens": 32}], "chaos": {"cancel": 0}}


class Thinker(BaseHTTPRequestHandler):
    """Like llama.cpp, it streams no logprob for `<think>`. Like SGLang, it applies its adapter only as `m:tuned`."""

    def log_message(self, *arguments):
        pass

    def reply(self, status, kind, text):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        models = {"data": [{"id": "m", "max_model_len": 8192}, {"id": "tuned", "parent": "m"}]}
        self.reply(200 if self.path == "/v1/models" else 404, "application/json", json.dumps(models))

    def tokens(self, body, is_crowded):
        """Each is its field in the reply and its text."""
        asked = body["messages"][-1]["content"]
        thought = [("reasoning_content", f" w{zlib.crc32(f'{place}{asked}'.encode()) % 997}") for place in range(140)]
        if body.get("model") == "m:tuned":
            thought.reverse()
        names = re.findall(r"(?:Give|and) the (\w+) code", asked)
        answer = [" " + re.search(rf"The {name} code is (\d+)", asked)[1] for name in names] or [" Yes", "."]
        if self.server.swaps and is_crowded and names:
            answer[0] = " 0000"
        return [(None, "<think>"), *thought, (None, "</think>"), *(("content", text) for text in answer)]

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.server.running.append(self)
        is_crowded = len(self.server.running) > CROWD
        time.sleep(0.03)
        self.server.running.remove(self)
        planned = self.tokens(body, is_crowded)
        tokens = planned[: body["max_tokens"]]
        listed = [text for field, text in tokens if field or not body.get("stream")]
        tops = [[{"token": text, "logprob": -0.01}, {"token": " or", "logprob": -9}] for text in listed]
        part = {field: "".join(text for own, text in tokens if own == field) for field, _ in tokens if field}
        choice = {
            "index": 0,
            "delta" if body.get("stream") else "message": {"role": "assistant", **part},
            "finish_reason": "stop" if tokens == planned else "length",
            "logprobs": {"content": [top[0] | {"top_logprobs": top} for top in tops]} if body.get("logprobs") else None,
        }
        usage = {"prompt_tokens": 100, "completion_tokens": len(tokens), "total_tokens": 100 + len(tokens)}
        document = json.dumps({"id": f"c{time.monotonic_ns()}", "choices": [choice], "usage": usage})
        if body.get("stream"):
            self.reply(200, "text/event-stream", f"data: {document}\n\ndata: [DONE]\n\n")
        else:
            self.reply(200, "application/json", document)


@contextmanager
def thinker(*, swaps):
    server = type("Server", (ThreadingHTTPServer,), {"request_queue_size": 64})(("127.0.0.1", 0), Thinker)
    server.swaps, server.bodies, server.running = swaps, [], []
    threading.Thread(target=server.serve_forever).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


@pytest.mark.slow
def test_a_wrong_answer_after_reasoning_that_cannot_be_turned_off(tmp_path):
    with thinker(swaps=True) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        summary = loadchaos.run(PROFILE, url=url, out=tmp_path / "run", seed=1, duration="12s")
    assert [finding.code for finding in errors(summary)] == ["corruption"]
    assert errors(summary)[0].cause == "logprobs"
    assert_judged_alike(tmp_path / "run")

    witnesses = [body for body in server.bodies if "Record" in body["messages"][-1]["content"]]
    assert {body["model"] for body in witnesses} == {"m", "m:tuned"}
    # One reasoning witness is streamed to learn that its logprobs have gaps, and two to compare the two ways.
    streamed = {
        body["messages"][-1]["content"] for body in witnesses if body.get("stream") and body["max_tokens"] > 150
    }
    assert len(streamed) <= 3
