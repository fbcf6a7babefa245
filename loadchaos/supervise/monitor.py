"""The server's own account of itself: /health, /metrics, its log's counts and its processes."""

import time
from collections.abc import Callable

import trio

from loadchaos.data.address import Address
from loadchaos.data.profile import Target
from loadchaos.data.record import Gauges
from loadchaos.supervise.logbook import ServerLog
from loadchaos.supervise.prober import Prober
from loadchaos.supervise.recorder import Recorder
from loadchaos.target.metrics import combine, read_metrics

_METRICS_PATHS = ("/metrics", "/prometheus/metrics")
_SCRAPE_S, _HEALTH_S = 15.0, 5.0
_LOG_FRESH_S = 12.0


class Monitor:
    def __init__(
        self,
        target: Target,
        address: Address,
        prober: Prober,
        recorder: Recorder,
        logbook: ServerLog,
        now: Callable[[], float],
    ) -> None:
        self._target, self._address, self._prober = target, address, prober
        self._recorder, self._logbook, self._now = recorder, logbook, now
        self.usage: Callable[[], tuple[float, float] | None] = lambda: None
        self.urls: list[str] = []
        self.sees_all = target.replicas <= max(1, len(target.metrics_url))
        """False when one metrics URL is answered by any of several replicas."""
        self._began = time.time()
        self.forget()

    def distrust(self) -> None:
        """The gauges do not describe our traffic alone, or not all of it."""
        self._recorder.run.baseline.habits -= {"live-counter", "live-gauge", "kv-empties"}

    def forget(self) -> None:
        """The server has been restarted."""
        self.last: Gauges | None = None
        self.last_at = self._counted_at = self._looked_at = self._now()
        self._answers_under = -1
        """The most requests that were open while it answered a scrape."""
        self.restart: tuple[float, str] | None = None
        """When the server was last seen as its old self, and the sign that it is new."""
        self.stuck = self.stuck_kv = 0.0
        """What the server is known to hold for nobody, so that only more of it is news."""

    @property
    def idle_s(self) -> float:
        """How long its token counter is known to have stood still."""
        return max(0, self._looked_at - self._counted_at) if "live-counter" in self._recorder.run.baseline.habits else 0

    async def discover(self) -> None:
        for urls in (
            [self._target.metrics_url] if self._target.metrics_url else [[self._address.url(p)] for p in _METRICS_PATHS]
        ):
            self.urls = urls
            if await self.scrape():
                return
        self.urls = []

    async def health(self, within_s: float = _HEALTH_S) -> int:
        """The status of /health; 0 when it did not answer."""
        return (await self._prober.get(self._target.health_url or self._address.url("/health"), within_s)).status

    async def is_ready(self) -> bool:
        status = await self.health()
        if status and status < 500 and status != 200:
            status = (await self._prober.get(self._address.url("/v1/models"), _HEALTH_S)).status
        return 0 < status < 500

    async def scrape(self) -> Gauges | None:
        """The gauges now, or None without them."""
        began, pages = self._now(), [await self._prober.get(url, _SCRAPE_S) for url in self.urls]
        gauges = (
            combine([read_metrics(page.text) for page in pages]) if all(p.status == 200 for p in pages) else Gauges()
        )
        if found := gauges != Gauges():
            self._compare(gauges, began)
            self._looked_at, self._answers_under = began, max(self._answers_under, self._recorder.in_flight)
        elif self._recorder.in_flight <= self._answers_under and any(page.trouble == "timeout" for page in pages):
            self._looked_at = self._now()  # It has answered under this load before, so a full HTTP pool is no excuse.
        self._show(gauges)
        return gauges if found else None

    def _compare(self, gauges: Gauges, began: float) -> None:
        last = self.last
        if last and self.sees_all and not self.restart:
            failing, moved = bool(self._recorder.ledger.held), (gauges.started or 0) - (last.started or 0)
            other_process = bool(last.started and gauges.started and abs(moved) > 0.05)
            if other_process and moved > 0 and (failing or (gauges.started or 0) > self._began):
                self.restart = self.last_at, "its process start time changed"
            elif other_process or (gauges.generated or 0) < (last.generated or 0):
                if failing and not other_process:
                    self.restart = self.last_at, "its token counter went back"
                else:
                    self.sees_all = False  # Several processes take turns to answer.
                    self.distrust()
        if last is None or gauges.generated != last.generated:
            self._counted_at = self._now()
        self.last, self.last_at = gauges, began
        self.stuck, self.stuck_kv = min(self.stuck, gauges.busy or 0), min(self.stuck_kv, gauges.kv or 0)

    def _show(self, gauges: Gauges) -> None:
        shown, counts = combine([gauges]), self._logbook.counts
        if shown.running is None and counts and self._now() - counts[0] < _LOG_FRESH_S:
            shown.running, shown.waiting = counts[1].running, counts[1].waiting
        if usage := self.usage():
            # /metrics knows one process only, so the larger figure is the one that covers the engine.
            shown.memory = max(shown.memory or 0, usage[0] - self._logbook.cache_bytes)
            shown.descriptors = max(shown.descriptors or 0, usage[1])
        self._recorder.gauges = shown

    async def poll(self) -> None:
        """During load only: in the calm, polling would itself be traffic."""
        while True:
            await self.scrape()
            await trio.sleep(1)
