"""A small server on a raw loopback socket, which sees how each client leaves, and ways to send to it."""

import asyncio
import json
import os
import socket
import socketserver
import sqlite3
import threading
import time
from contextlib import ExitStack, closing, suppress
from http.client import parse_headers

import pytest
import uvloop
from apis.replies import DONE, chunk, event

import loadchaos
from loadchaos.campaigns.worker import HOOKS
from loadchaos.data.address import parse_address
from loadchaos.data.baseline import Baseline
from loadchaos.drive.group import Group, OpenRequests
from loadchaos.drive.http import OP_HEADER, Client
from loadchaos.drive.messages import Endpoint, Get
from loadchaos.drive.meter import Meter

WAIT_S = 60
"""For an event that is certain to come."""
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16}
STREAM = CHAT | {"stream": True}
WORDS = ("one ", "two ", "three")


class Request(socketserver.StreamRequestHandler):
    """One request a connection. The server's `load` answers the load; probes and pages get a healthy reply."""

    timeout = WAIT_S
    disable_nagle_algorithm = True

    def handle(self):
        if not (line := self.rfile.readline()):
            return
        self.method, self.path, _ = line.decode().split()
        self.headers = parse_headers(self.rfile)
        self.key = self.headers.get(OP_HEADER, "")
        self.name, self.is_load = self.key.split(".")[-1], bool(self.key) and self.key.split(".")[1][0] != "p"
        self.body, self.left, self.gone = None, "", threading.Event()
        self.holding = threading.Event()
        size = int(self.headers.get("Content-Length", 0))
        try:
            data = self.rfile.read(size)
            self.body, self.left = (json.loads(data or "{}"), "") if len(data) == size else (None, "fin")
        except ConnectionResetError:
            self.left = "rst"
        self.server.note(self)
        try:
            if not self.left and not self.server.gate(self):
                (self.server.load if self.is_load else Request.answer)(self)
        finally:
            self.gone.set()

    def send(self, data):
        self.connection.sendall(data)

    def start(self, status=200, headers=None):
        lines = "".join(f"{name}: {value}\r\n" for name, value in ({"Connection": "close"} | (headers or {})).items())
        self.send(f"HTTP/1.1 {status} X\r\n{lines}\r\n".encode())

    def reply(self, body, status=200, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.start(status, {"Content-Length": len(data)} | (headers or {}))
        self.send(data)
        return True

    def refuse(self, status, message, headers=None):
        return self.reply({"error": {"message": message}}, status, headers)

    def healthy_body(self, words=WORDS):
        usage = {"prompt_tokens": 5, "completion_tokens": len(words), "total_tokens": 5 + len(words)}
        if self.body.get("stream"):
            return b"".join([*(chunk(content=word) for word in words), chunk("stop"), event({"usage": usage}), DONE])
        choice = {"message": {"content": "".join(words)}, "finish_reason": "stop"}
        return json.dumps({"choices": [choice], "usage": usage}).encode()

    def answer(self, headers=None):
        if self.method == "POST":
            return self.reply(self.healthy_body(), headers=headers)
        return self.reply({"data": [{"id": "tiny"}]}) if "/v1/models" in self.path else self.refuse(404, "no page")

    def hold(self):
        """Say no more until the client leaves, and note how it did."""
        self.holding.set()
        try:
            self.left = "data" if self.connection.recv(1) else "fin"
        except ConnectionResetError:
            self.left = "rst"


class Server(socketserver.ThreadingTCPServer):
    """`gate` sees every request first, and returns True if it has answered."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, load=Request.answer, gate=lambda request: False, tls=None, host="127.0.0.1"):
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, 0), Request)
        self.load, self.gate, self._tls = load, gate, tls
        self.port = self.server_address[1]
        self.url = f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{self.port}"
        self.requests, self._changed = [], threading.Condition()

    def finish_request(self, request, client_address):
        # Clients here leave rudely, and refuse certificates, on purpose.
        with suppress(OSError), self._tls.wrap_socket(request, server_side=True) if self._tls else request as sock:
            super().finish_request(sock, client_address)

    def note(self, request):
        with self._changed:
            self.requests.append(request)
            self._changed.notify_all()

    @property
    def loads(self):
        return [request for request in self.requests if request.is_load]

    def seen(self, name):
        """The request of this step, once it has come."""
        with self._changed:
            found = self._changed.wait_for(lambda: [each for each in self.loads if each.name == name], WAIT_S)
        return found[0]

    def departure(self, name):
        request = self.seen(name)
        assert request.gone.wait(WAIT_S)
        return request.left


@pytest.fixture
def serve(monkeypatch):
    """Starts servers. No proxy or key of the user's takes part."""
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name == "OPENAI_API_KEY":
            monkeypatch.delenv(name)
    with ExitStack() as stack:

        def start(*args, **options):
            server = stack.enter_context(Server(*args, **options))
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            stack.callback(server.shutdown)
            return server

        yield start


def wait_until(condition):
    """Files give no event to wait on."""
    deadline = time.monotonic() + WAIT_S
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)


def profile_for(url, target=None, **keys):
    """Patient enough for any busy machine, and without probes or cancels unless they are asked for."""
    patience = {"first_token": WAIT_S, "token_gap": WAIT_S} | keys.pop("patience", {})
    load = {"load": {"requests": 6, "concurrency": 2}, "workloads": [{"kind": "chat"}], "chaos": {"cancel": 0}}
    plain = {"seed": 1, "probes": False, "workers": 1, "patience": patience, **({} if "scripts" in keys else load)}
    return plain | keys | {"target": {"url": url, **(target or {})}}


def run(url, out, target=None, **keys):
    return loadchaos.run(profile_for(url, target, **keys), out=out)


def assert_clean(summary):
    # A busy machine may make a run inconclusive, and that is not what these tests are about.
    objections = [*summary.findings, *(reason for reason in summary.reasons if "overloaded" not in reason)]
    assert not objections, objections
    assert summary.requests.sent and not summary.requests.failed, summary.requests


def rows(out):
    """The load's rows, by the name of their step."""
    with closing(sqlite3.connect(out / "run.db")) as database:
        database.row_factory = sqlite3.Row
        return {
            row["key"].split(".")[-1]: dict(row) for row in database.execute("SELECT * FROM requests WHERE NOT probe")
        }


def in_process(url, work, **endpoint):
    """Await `work(open_requests)` with no supervisor or worker process, in a hundredth of the time of a run."""

    async def main():
        client = Client(Endpoint(parse_address(url), **endpoint))
        async with client.session, asyncio.timeout(WAIT_S):
            return await work(OpenRequests(client, Meter(time.monotonic()), HOOKS, lambda step: None))

    return uvloop.run(main())


def group_of(open_requests, *ops):
    return Group(open_requests, list(ops), Baseline(), round=1, label="0", planned=open_requests.meter.now())


def send(url, op, **endpoint):
    return in_process(url, lambda open_requests: group_of(open_requests, op).run(), **endpoint)[0]


def get(url, page_url, **endpoint):
    return in_process(url, lambda open_requests: open_requests.client.get(Get(1, page_url, WAIT_S)), **endpoint)
