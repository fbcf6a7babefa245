"""Probes go through a worker of their own, so that a saturated load cannot make the server look dead."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import trio
from msgspec.structs import replace

from loadchaos.data.baseline import Baseline
from loadchaos.data.exchange import Exchange
from loadchaos.data.finding import Symptom
from loadchaos.data.op import Op
from loadchaos.data.units import Json
from loadchaos.drive import messages
from loadchaos.plan.recipe import merged
from loadchaos.supervise.link import Link


@dataclass
class Result:
    exchange: Exchange
    symptom: Symptom | None

    @property
    def timed_out(self) -> bool:
        return self.exchange.ending == "left"

    @property
    def answered(self) -> bool:
        """An engine worked on it, whatever the reply was worth."""
        row = self.exchange.row
        return row.chunks > 0 or (row.outcome == "completed" and row.status == 200)


@dataclass
class Probe:
    """One request under way."""

    key: str
    output: trio.Event = field(default_factory=trio.Event)
    """Set at its first output, or at its end."""
    done: trio.Event = field(default_factory=trio.Event)
    answer: Result | None = None

    async def result(self) -> Result:
        await self.done.wait()
        assert self.answer is not None
        return self.answer


class Prober:
    def __init__(self, link: Link, extra: Json, context: Callable[[], tuple[int, Baseline]]) -> None:
        self._link, self._extra, self._context = link, extra, context
        self._ids = itertools.count()
        self._probes: dict[str, Probe] = {}
        self._pages: dict[int, trio.MemorySendChannel[messages.Page]] = {}

    def heard(self, report: messages.Report) -> None:
        if isinstance(report, messages.Output):
            self._probes[report.key].output.set()
        elif isinstance(report, messages.Answer):
            for exchange in report.exchanges:
                probe = self._probes.pop(exchange.row.key)
                probe.answer = Result(exchange, report.symptoms.get(probe.key))
                probe.done.set()
        elif isinstance(report, messages.Page) and (channel := self._pages.pop(report.id, None)):
            channel.send_nowait(report)

    def start(self, op: Op, *, as_is: bool = False) -> Probe:
        """`as_is`: the op comes from the load, and already has the model and the profile's extra fields."""
        number, (round, baseline) = next(self._ids), self._context()
        body = op.body if as_is else merged({"model": baseline.model} | op.body, self._extra)
        op = replace(op, body=body, name="a", workload="probe", sweep="")
        probe = Probe(f"{round}.p{number}.a")
        self._probes[probe.key] = probe
        self._link.send(messages.Send(number, round, [op], baseline))
        return probe

    async def leave(self, *probes: Probe) -> list[Result]:
        self._link.send(messages.Abort([probe.key for probe in probes]))
        return [await probe.result() for probe in probes]

    def leave_all(self) -> None:
        self._link.send(messages.Abort())

    @property
    def busy(self) -> bool:
        return bool(self._probes)

    async def ask(self, op: Op, within_s: float, *, as_is: bool = False) -> Result:
        """Send a request, and leave if it is not over in time."""
        probe = self.start(op, as_is=as_is)
        try:
            with trio.move_on_after(within_s):
                await probe.done.wait()
        finally:
            if not probe.done.is_set():
                self._link.send(messages.Abort([probe.key]))
        return await probe.result()

    async def get(self, url: str, within_s: float) -> messages.Page:
        number = next(self._ids)
        self._pages[number], receive = trio.open_memory_channel[messages.Page](1)
        self._link.send(messages.Get(number, url, within_s))
        return await receive.receive()
