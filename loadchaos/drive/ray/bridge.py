"""The process that talks to Ray. It is separate because Ray replaces the signal handlers of a process that connects.

Its standard input is a socket, over which the supervisor passes one more socket for each worker that it wants. The
first line on each socket is a StartResult, and the worker's lines follow. The bridge exits when its input closes, and
Ray then ends its actors.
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
from loadchaos.drive.ray import actor

_PINGS = 20
_CALL_TIMEOUT_S = 20.0
_REACH_TIMEOUT_S = 10.0
_REALIGN_S = 0.0005
"""A node's clock is corrected once it has drifted by this much."""
_MAX_JUMP_S = 0.5
"""A clock that moves by more than this between two reads has jumped, so its timings cannot be trusted."""
_PAGE = b'{"type":"Page"'


class BridgeSettings(msgspec.Struct):
    address: str
    within_s: float
    files: list[str]
    """The files that workers open, which must be the same on every node."""
    loopback: bool
    """The server has a loopback address, which a worker on another machine cannot use."""


class StartResult(msgspec.Struct):
    """Whether the cluster was joined, or a worker was started. `error` is empty on success."""

    error: str = ""
    cpus: int = 0


class NodeError(Exception):
    """A node or a worker cannot be used. The message is written for the user."""


def check_node(node: actor.Node, digests: dict[str, str], *, loopback: bool) -> None:
    where = f"the Ray node {node.name}"
    if not node.version:
        raise NodeError(
            f"{where} cannot run loadchaos ({node.import_error}): install {__version__} in Ray's Python there"
        )
    if node.version != __version__:
        raise NodeError(f"{where} has loadchaos {node.version}, and this is {__version__}: install the same on each")
    if loopback and node.network != actor.network():
        raise NodeError(
            f"the server's URL is a loopback address, and {where} is elsewhere: use one that all nodes reach"
        )
    for path, expected in digests.items():
        if node.digests[path] != expected:
            fault = "has other contents in" if node.digests[path] else "cannot read"
            raise NodeError(f"{where} {fault} {path}: put the same file at that path on every node")


def clock_offset(theirs: Callable[[], float], ours: Callable[[], float] = time.monotonic) -> float:
    """How far the node's clock is ahead of ours, to within half of the quickest round trip."""
    pings = [(ours(), theirs(), ours()) for _ in range(_PINGS)]
    asked, read, answered = min(pings, key=lambda ping: ping[2] - ping[0])
    return read - (asked + answered) / 2


def drift(asked: float, began: float, ended: float, answered: float) -> float:
    """The least by which a node's aligned clock is ahead of ours. It is negative if the clock is behind.

    `asked` and `answered` are our times for one call, and `began` and `ended` are the node's. A call cannot begin
    before it is made or end after its answer has come. Only such times count, so a slow network never shows as drift.
    """
    ahead = max(0, ended - answered) - max(0, asked - began)
    if abs(ahead) > _MAX_JUMP_S:
        raise NodeError(f"its clock jumped by {ahead:+.1f} s, as that of a suspended machine does")
    return ahead


class Relay:
    """Carries one worker's lines between its actor and the supervisor."""

    def __init__(self, ray: Any, handle: Any, peer: socket.socket) -> None:
        self._ray, self._actor, self._peer = ray, handle, peer
        self._pages: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._end_reasons: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._offset = clock_offset(lambda: self._call("clock"))
        self._origin: float | None = None
        """The start of the run on the supervisor's clock. It is None until the worker has been set up."""
        self._call("start")

    def run(self) -> str:
        """Relay until the end. Return why the worker was lost, or an empty string if the supervisor closed it."""
        for job in (self._forward_commands, self._forward_output):
            _in_thread(self._run_direction, job)
        return self._end_reasons.get()

    def _run_direction(self, job: Callable[[], None]) -> None:
        try:
            with suppress(BrokenPipeError, ConnectionResetError):
                job()
            self._end_reasons.put("")
        except Exception as error:
            self._end_reasons.put(_first_line(error))

    def _call(self, method: str, *arguments: bytes) -> Any:
        try:
            return self._ray.get(getattr(self._actor, method).remote(*arguments), timeout=_CALL_TIMEOUT_S)
        except self._ray.exceptions.GetTimeoutError:
            raise NodeError(f"it has not answered for {_CALL_TIMEOUT_S:.0f} s") from None

    def _send(self, command: messages.Command) -> None:
        self._call("write", msgspec.json.encode(command) + b"\n")

    def _forward_commands(self) -> None:
        with self._peer.makefile("rb") as lines:
            if not (first := lines.readline()):
                return
            setup, reached = msgspec.json.decode(first, type=messages.Setup), False
            self._send(msgspec.structs.replace(setup, origin=setup.origin + self._offset))
            self._origin = setup.origin
            for line in lines:
                # The check waits for the first command, because a server that we launch is not up before then.
                reached = reached or self._check_reachable(setup.endpoint)
                self._call("write", line)

    def _check_reachable(self, endpoint: messages.Endpoint) -> bool:
        """Check that the node can reach the server, so that a firewall or DNS error is not blamed on the server."""
        self._send(messages.Get(0, endpoint.address.url("/v1/models"), _REACH_TIMEOUT_S))
        if trouble := msgspec.json.decode(self._pages.get(), type=messages.Page).trouble:
            raise NodeError(f"it cannot reach {endpoint.address.root}: {trouble}")
        return True

    def _realign(self, ahead: float) -> None:
        """Correct the worker's clock early, because a latency that spans a correction is wrong by its size."""
        if abs(ahead) > _REALIGN_S and self._origin is not None:
            self._offset += ahead
            self._send(messages.Align(self._origin + self._offset))

    def _forward_output(self) -> None:
        while True:
            asked = time.monotonic()
            lines, began, ended = self._call("read")
            self._realign(drift(asked, began - self._offset, ended - self._offset, time.monotonic()))
            for line in lines:
                if not line:
                    raise NodeError("its process ended; Ray's logs on that node may say why")
                if line.startswith(_PAGE):
                    self._pages.put(line)
                else:
                    self._peer.sendall(line)


def _run_worker(
    ray: Any, actor_class: Any, settings: BridgeSettings, digests: dict[str, str], peer: socket.socket
) -> None:
    with peer, suppress(OSError):
        try:
            handle = actor_class.remote()
            node = ray.get(handle.describe_node.remote(settings.files), timeout=settings.within_s)
            check_node(node, digests, loopback=settings.loopback)
            relay = Relay(ray, handle, peer)
        except ray.exceptions.GetTimeoutError:
            failure = (
                f"Ray did not start a worker within {settings.within_s:.0f} s. Each needs a free CPU: see ray status"
            )
        except Exception as error:
            failure = (
                str(error) if isinstance(error, NodeError) else f"Ray could not start a worker: {_first_line(error)}"
            )
        else:
            failure = ""
        _send_result(peer, StartResult(failure))
        if failure:
            return
        if why := relay.run():
            with suppress(OSError):
                print(f"The worker on the Ray node {node.name} is lost: {why}", flush=True)
        with suppress(OSError):
            peer.shutdown(socket.SHUT_RDWR)  # Closing alone would wait for the thread that reads it.
        ray.kill(handle)


def _serve(settings: BridgeSettings, control: socket.socket, wanted: "queue.SimpleQueue[socket.socket]") -> None:
    try:
        import ray

        ray.init(address=settings.address, log_to_driver=False)
        ray.cloudpickle.register_pickle_by_value(actor)
        # The actor has two threads, so that a command need not wait for a `read`.
        actor_class = ray.remote(num_cpus=1, max_concurrency=2, scheduling_strategy="SPREAD")(actor.LoadchaosWorker)
        cpus = int(ray.cluster_resources().get("CPU", 0))
    except Exception as error:
        return _send_result(
            control, StartResult(f"cannot join the Ray cluster at {settings.address}: {_first_line(error)}")
        )
    _send_result(control, StartResult(cpus=cpus))
    digests = {path: actor.digest(path) for path in settings.files}
    while True:
        _in_thread(_run_worker, ray, actor_class, settings, digests, wanted.get())


def _receive_sockets(control: socket.socket, wanted: "queue.SimpleQueue[socket.socket]") -> None:
    with suppress(OSError):
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            wanted.put(socket.socket(fileno=descriptors[0]))
    os._exit(0)  # The supervisor is gone. Exit at once, because ray.init may still be retrying.


def _send_result(peer: socket.socket, result: StartResult) -> None:
    peer.sendall(msgspec.json.encode(result) + b"\n")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _in_thread(job: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=job, args=arguments, daemon=True).start()


def main() -> None:
    control = socket.socket(fileno=0)
    wanted: queue.SimpleQueue[socket.socket] = queue.SimpleQueue()
    _in_thread(_receive_sockets, control, wanted)
    _serve(msgspec.json.decode(sys.argv[1], type=BridgeSettings), control, wanted)


if __name__ == "__main__":
    main()
