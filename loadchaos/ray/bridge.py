"""The process that talks to Ray, which takes over the signal handlers of whatever process connects to it.

Its standard input is a socket. The supervisor sends one more socket over it for each worker that it wants, and each
gets a Greeting and then the worker's lines. The bridge exits when its input closes, and Ray then ends its actors.
"""

import os
import queue
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from loadchaos import __version__
from loadchaos.drive import messages
from loadchaos.ray import actor

_PINGS = 20
_SILENCE_S = 20.0
_REACH_S = 10.0
_REALIGN_S, _MOST_JUMP_S = 0.0005, 0.5
_PAGE = b'{"type":"Page"'


class Order(msgspec.Struct):
    address: str
    within_s: float
    files: list[str]
    """Those that workers open."""
    loopback: bool
    """The server's address means something else on another machine."""


class Greeting(msgspec.Struct):
    trouble: str = ""
    cpus: int = 0


class Trouble(Exception):
    """Its message is for the user."""


def check_node(node: actor.Node, digests: dict[str, str], *, loopback: bool) -> None:
    where = f"the Ray node {node.name}"
    if not node.version:
        raise Trouble(f"{where} cannot run loadchaos ({node.complaint}): install {__version__} in Ray's Python there")
    if node.version != __version__:
        raise Trouble(f"{where} has loadchaos {node.version}, and this is {__version__}: install the same on each")
    if loopback and node.network != actor.network():
        raise Trouble(f"the server's URL is a loopback address, and {where} is elsewhere: use one that all nodes reach")
    for path, expected in digests.items():
        if node.digests[path] != expected:
            fault = "has other contents in" if node.digests[path] else "cannot read"
            raise Trouble(f"{where} {fault} {path}: put the same file at that path on every node")


def clock_offset(theirs: Callable[[], float], ours: Callable[[], float] = time.monotonic) -> float:
    """How far their clock is ahead, to within half of the quickest round trip."""
    pings = [(ours(), theirs(), ours()) for _ in range(_PINGS)]
    asked, read, answered = min(pings, key=lambda ping: ping[2] - ping[0])
    return read - (asked + answered) / 2


def drift(asked: float, began: float, ended: float, answered: float) -> float:
    """How far their aligned clock must be ahead, or behind if negative: no call begins before it is asked for, or
    ends after its answer has come. A slow network therefore never shows as drift."""
    ahead = max(0, ended - answered) - max(0, asked - began)
    if abs(ahead) > _MOST_JUMP_S:
        raise Trouble(f"its clock jumped by {ahead:+.1f} s, as that of a suspended machine does")
    return ahead


class Relay:
    """Carries one worker's lines between its actor and the supervisor."""

    def __init__(self, ray: Any, handle: Any, peer: socket.socket) -> None:
        self._ray, self._actor, self._peer = ray, handle, peer
        self._pages: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._endings: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._offset = clock_offset(lambda: self._call("clock"))
        self._origin: float | None = None
        """The supervisor's, once the worker has been told."""
        self._call("start")

    def run(self) -> str:
        """Returns why the worker was lost, or nothing if the supervisor let it go."""
        for job in (self._commands, self._reports):
            _in_thread(self._carry, job)
        return self._endings.get()

    def _carry(self, job: Callable[[], None]) -> None:
        try:
            with suppress(BrokenPipeError, ConnectionResetError):
                job()
            self._endings.put("")
        except Exception as error:
            self._endings.put(_words(error))

    def _call(self, method: str, *arguments: bytes) -> Any:
        try:
            return self._ray.get(getattr(self._actor, method).remote(*arguments), timeout=_SILENCE_S)
        except self._ray.exceptions.GetTimeoutError:
            raise Trouble(f"it has not answered for {_SILENCE_S:.0f} s") from None

    def _send(self, command: messages.Command) -> None:
        self._call("write", msgspec.json.encode(command) + b"\n")

    def _commands(self) -> None:
        with self._peer.makefile("rb") as lines:
            if not (first := lines.readline()):
                return
            setup, reached = msgspec.json.decode(first, type=messages.Setup), False
            self._send(messages.Setup(setup.endpoint, setup.origin + self._offset))
            self._origin = setup.origin
            for line in lines:
                # Not sooner than the first round, because a launched server is not up before.
                reached = reached or self._reach(setup.endpoint)
                self._call("write", line)

    def _reach(self, endpoint: messages.Endpoint) -> bool:
        """A node's firewall or resolver must not be taken for a failing server."""
        self._send(messages.Get(0, endpoint.address.url("/v1/models"), _REACH_S))
        if trouble := msgspec.json.decode(self._pages.get(), type=messages.Page).trouble:
            raise Trouble(f"it cannot reach {endpoint.address.root}: {trouble}")
        return True

    def _realign(self, ahead: float) -> None:
        """In small steps, since a latency that spans one is wrong by as much."""
        if abs(ahead) > _REALIGN_S and self._origin is not None:
            self._offset += ahead
            self._send(messages.Align(self._origin + self._offset))

    def _reports(self) -> None:
        while True:
            asked = time.monotonic()
            lines, began, ended = self._call("read")
            self._realign(drift(asked, began - self._offset, ended - self._offset, time.monotonic()))
            for line in lines:
                if not line:
                    raise Trouble("its process ended; Ray's logs on that node may say why")
                if line.startswith(_PAGE):
                    self._pages.put(line)
                else:
                    self._peer.sendall(line)


def _keep_worker(ray: Any, kind: Any, order: Order, digests: dict[str, str], peer: socket.socket) -> None:
    with peer, suppress(OSError):
        try:
            handle = kind.remote()
            node = ray.get(handle.survey.remote(order.files), timeout=order.within_s)
            check_node(node, digests, loopback=order.loopback)
            relay = Relay(ray, handle, peer)
        except ray.exceptions.GetTimeoutError:
            trouble = f"Ray did not start a worker within {order.within_s:.0f} s. Each needs a free CPU: see ray status"
        except Exception as error:
            trouble = str(error) if isinstance(error, Trouble) else f"Ray could not start a worker: {_words(error)}"
        else:
            trouble = ""
        _greet(peer, Greeting(trouble))
        if trouble:
            return
        if why := relay.run():
            with suppress(OSError):
                print(f"The worker on the Ray node {node.name} is lost: {why}", flush=True)
        with suppress(OSError):
            peer.shutdown(socket.SHUT_RDWR)  # Closing alone would wait for the thread that reads it.
        ray.kill(handle)


def _serve(order: Order, control: socket.socket, wanted: "queue.SimpleQueue[socket.socket]") -> None:
    try:
        import ray

        ray.init(address=order.address, log_to_driver=False)
        ray.cloudpickle.register_pickle_by_value(actor)
        # Two threads, so that a command need not wait for a `read`.
        kind = ray.remote(num_cpus=1, max_concurrency=2, scheduling_strategy="SPREAD")(actor.LoadchaosWorker)
        cpus = int(ray.cluster_resources().get("CPU", 0))
    except Exception as error:
        return _greet(control, Greeting(f"cannot join the Ray cluster at {order.address}: {_words(error)}"))
    _greet(control, Greeting(cpus=cpus))
    digests = {path: actor.digest(path) for path in order.files}
    while True:
        _in_thread(_keep_worker, ray, kind, order, digests, wanted.get())


def _take_orders(control: socket.socket, wanted: "queue.SimpleQueue[socket.socket]") -> None:
    with suppress(OSError):
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            wanted.put(socket.socket(fileno=descriptors[0]))
    os._exit(0)  # The supervisor is gone, and ray.init may be retrying still.


def _greet(peer: socket.socket, greeting: Greeting) -> None:
    peer.sendall(msgspec.json.encode(greeting) + b"\n")


def _words(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _in_thread(job: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=job, args=arguments, daemon=True).start()


def main() -> None:
    control = socket.socket(fileno=0)
    wanted: queue.SimpleQueue[socket.socket] = queue.SimpleQueue()
    _in_thread(_take_orders, control, wanted)
    _serve(msgspec.json.decode(sys.argv[1], type=Order), control, wanted)


if __name__ == "__main__":
    main()
