"""Everything that a run holds open: workers, the server, its log, and the record."""

import os
import ssl
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TextIO

import trio
from msgspec.structs import replace

from loadchaos import __version__
from loadchaos.check.server.ledger import Hit, Ledger
from loadchaos.check.server.silence import Allowance, prefill_s
from loadchaos.data import histogram
from loadchaos.data.address import parse_address
from loadchaos.data.baseline import Baseline
from loadchaos.data.errors import UsageError
from loadchaos.data.finding import SentOp
from loadchaos.data.op import Op
from loadchaos.data.progress import Progress
from loadchaos.data.record import Run
from loadchaos.drive import messages
from loadchaos.profile.load import Loaded
from loadchaos.store.database import Database
from loadchaos.store.folder import write_profile
from loadchaos.supervise.crew import WorkerPool
from loadchaos.supervise.link import THIS_MACHINE, Link, WorkerSource
from loadchaos.supervise.logbook import ServerLog
from loadchaos.supervise.monitor import Monitor
from loadchaos.supervise.prober import Prober, Result
from loadchaos.supervise.recorder import Recorder
from loadchaos.supervise.server import Server

Show = Callable[[Progress], None]

_SHOW_EVERY_S = 0.25
_BACKLOG_WINDOW_S, _MOST_CROWDING = 60.0, 3


class Session:
    def __init__(
        self, loaded: Loaded, nursery: trio.Nursery, show: Show, database: Database | None, log_file: TextIO | None
    ) -> None:
        self.profile, self.redactor = loaded.profile, loaded.redactor
        target = self.profile.target
        self.address = parse_address(target.url)
        self._began = trio.current_time()
        self._setup = messages.Setup(_endpoint(loaded), origin=time.monotonic())
        self._nursery, self._show = nursery, show
        started = datetime.now(UTC).isoformat(timespec="seconds")
        seed = self.profile.seed or 0
        self.run = Run(
            __version__, loaded.name, loaded.yaml, seed, started, self.address.root, target.launch, target.notes
        )
        self.recorder = Recorder(self.run, self.profile.findings, database, loaded.redactor, self.now)
        self.logbook = ServerLog(self.recorder, loaded.redactor, self.now, log_file)
        self.crew = WorkerPool()
        self.links: list[Link] = []
        self.canaries: list[tuple[Op, str]] = []
        """Small requests that the server got right at the start, each with a text that its reply held."""
        self.restarts = 0
        self.crowding_at_baseline = 1.0
        self.phase = "starting"
        self.done_share: Callable[[], tuple[float | None, float | None]] = lambda: (None, None)
        """The share of the load that is done, and the seconds left."""
        self._messages: list[str] = []

    async def connect(self, source: WorkerSource) -> None:
        """Start the probe worker and the first load worker, side by side."""
        link = await self._nursery.start(self._keep_worker, "the probe worker", THIS_MACHINE, True)
        self.prober = Prober(link, self.profile.target.extra, lambda: (self.ledger.round, self.baseline))
        self.monitor = Monitor(self.profile.target, self.address, self.prober, self.recorder, self.logbook, self.now)
        self.server = Server(self.profile.target, self._nursery, self.logbook, self.monitor.is_ready)
        self.monitor.usage, self.source = self.server.usage, source
        await self._hire(1)

    @property
    def baseline(self) -> Baseline:
        return self.run.baseline

    @property
    def ledger(self) -> Ledger:
        return self.recorder.ledger

    def now(self) -> float:
        return trio.current_time() - self._began

    def say(self, message: str) -> None:
        self._messages.append(self.redactor.text(message))
        self.show()

    def untested(self, *lines: str) -> None:
        self.run.untested += [line for line in lines if line not in self.run.untested]

    def tested(self, *lines: str) -> None:
        self.run.tested += [line for line in lines if line not in self.run.tested]

    def crowding(self) -> float:
        """How many tasks wait for each core of a machine that the server shares with us; at least 1."""
        is_here = self.profile.target.launch or self.address.is_loopback
        return max(1.0, os.getloadavg()[0] / (os.cpu_count() or 1)) if is_here else 1.0

    def allowance(self) -> Allowance:
        """How patient to be now, given what the server has been asked to do."""
        traffic, pulse, now = self.recorder.traffic, self.recorder.pulse, self.now()
        # A prompt is prefilled to its end even when its client has left.
        unserved = [
            visit.size
            for visit in traffic.since(now - _BACKLOG_WINDOW_S)
            if visit.row.first is None
            and not visit.op.expect.invalid
            and (
                visit.row.end is None
                or (visit.row.left and now - visit.row.end < prefill_s([visit.size] * 4, self.baseline))
            )
        ]
        gap_s = histogram.percentile_s(pulse.tally.itl, 50) or 0
        token_cost_s = pulse.token_cost_s or self.baseline.gap_s * min(8, len(traffic.open))
        slowed = min(_MOST_CROWDING, max(1, self.crowding() / self.crowding_at_baseline))
        backlog_s = prefill_s(unserved, self.baseline) * slowed
        return Allowance(self.profile.patience, self.baseline, backlog_s, gap_s, token_cost_s, self.monitor.idle_s)

    async def ask(self, op: Op, *, as_is: bool = False) -> Result:
        """Send one probe with the patience that a request like it deserves."""
        allowance = self.allowance()
        generating_s = 3 * allowance.pace_s * min(op.max_tokens or 2048, 8192)
        within_s = allowance.first_token_s + prefill_s([len(str(op.body))], self.baseline) + generating_s
        return await self.prober.ask(op, within_s, as_is=as_is)

    def file(self, result: Result) -> None:
        """Enter a probe's symptom, if it has one."""
        if result.symptom:
            exchange = result.exchange
            self.ledger.add(Hit(result.symptom, exchange.row.end or 0, SentOp(exchange.op, exchange.row), exchange))

    async def staff(self, count: int) -> None:
        """Have this many load workers, ready to send."""
        await self._hire(count)
        for link in self.crew.links:
            await link.ready.wait()
        self.run.tester.workers = len(self.crew.links)

    def show(self) -> None:
        recorder, (share, left) = self.recorder, self.done_share()
        said, self._messages = self._messages, []
        findings = [replace(each, title=self.redactor.text(each.title)) for each in self.ledger.findings]
        recent, recent_s = recorder.recent()
        self._show(
            Progress(
                self.phase, self.now(), share, left, recorder.in_flight, recorder.total, recent, recent_s,
                recorder.gauges, findings, said,
            )
        )  # fmt: skip

    async def keep_books(self) -> None:
        while True:
            self.show()
            await trio.sleep(_SHOW_EVERY_S)
            self.show()
            await trio.sleep(_SHOW_EVERY_S)
            self.recorder.flush()

    async def _hire(self, count: int) -> None:
        while (number := len(self.crew.links) + 1) <= count:
            self.crew.links.append(await self._nursery.start(self._keep_worker, f"worker {number}", self.source, False))

    async def _keep_worker(
        self, name: str, source: WorkerSource, probes: bool, task_status: trio.TaskStatus[Link]
    ) -> None:
        async with source.worker() as stream:
            self.links.append(link := Link(name, stream))
            link.send(self._setup)
            task_status.started(link)
            await link.pump(partial(self._heard, link, probes))

    def _heard(self, link: Link, probes: bool, report: messages.Report) -> None:
        if isinstance(report, messages.Batch):
            self.recorder.take(report, "" if probes else link.name)
            self.crew.heard(link, report)
        elif not isinstance(report, messages.Hello):
            self.prober.heard(report)


def _endpoint(loaded: Loaded) -> messages.Endpoint:
    target = loaded.profile.target
    address = parse_address(target.url)
    authorization = address.authorization or (f"Bearer {loaded.api_key}" if loaded.api_key else "")
    own = any(name.lower() == "authorization" for name in target.headers)
    headers = ({"Authorization": authorization} if authorization and not own else {}) | target.headers
    endpoint = messages.Endpoint(
        address, headers, target.replica_header, target.ca_file, target.client_cert, target.client_key, target.insecure
    )
    try:
        endpoint.tls()
    except (ssl.SSLError, OSError) as error:
        keys = "target.ca_file, client_cert or client_key"
        raise UsageError(
            f"{keys} cannot be used: {error}. They must be PEM files, the key without a password"
        ) from None
    return endpoint


@asynccontextmanager
async def open_session(
    loaded: Loaded, show: Show, folder: Path | None = None, source: WorkerSource = THIS_MACHINE
) -> AsyncIterator[Session]:
    """Without a folder nothing is written. Errors of its background tasks come out in an ExceptionGroup."""
    target = loaded.profile.target
    async with AsyncExitStack() as stack:
        database = log_file = None
        if folder:
            write_profile(folder, loaded.yaml)
            stack.callback((database := Database(folder, loaded.redactor)).close)
            if target.launch or target.log or target.logs or target.restart:
                log_file = stack.enter_context((folder / "server.log").open("w", encoding="utf-8", buffering=1))
        nursery = await stack.enter_async_context(trio.open_nursery())
        stack.callback(nursery.cancel_scope.cancel)
        session = Session(loaded, nursery, show, database, log_file)
        await session.connect(source)
        session.recorder.flush(everything=True)
        for key, command in {"launch": target.launch, "restart": target.restart, **target.logs}.items():
            if command:
                session.say(f"This profile runs a command ({key}): {command}")
        for warning in loaded.warnings:
            session.say(warning)
        nursery.start_soon(session.keep_books)
        if target.log:
            nursery.start_soon(session.logbook.follow_file, target.log)
        for label, command in target.logs.items():
            nursery.start_soon(session.logbook.follow_command, label, command)
        yield session
