"""The server's own account of itself: its health page and its metrics."""

import os

from loadchaos.data.address import Address
from loadchaos.data.events import Scraped
from loadchaos.data.profile import Target
from loadchaos.data.record import Gauges
from loadchaos.store.history import History
from loadchaos.target.metrics import combine, read_metrics
from loadchaos.target.prober import Prober

_METRICS_PATHS = ("/metrics", "/prometheus/metrics")
_SCRAPE_S, _HEALTH_S = 15.0, 5.0


class Monitor:
    def __init__(self, target: Target, address: Address, prober: Prober, history: History) -> None:
        self._target, self._address, self._prober, self._history = target, address, prober, history
        self._urls: list[str] = []
        self.latest: Gauges | None = None
        """The result of the last scrape."""

    def crowding(self) -> float:
        """How many tasks wait for each core of a machine that the server shares with us; at least 1."""
        is_here = self._target.launch or self._address.is_loopback
        return max(1.0, os.getloadavg()[0] / (os.cpu_count() or 1)) if is_here else 1.0

    async def discover(self) -> Gauges | None:
        """Find the metrics pages, and return their gauges."""
        usual = [[self._address.url(path)] for path in _METRICS_PATHS]
        for urls in [self._target.metrics_url] if self._target.metrics_url else usual:
            self._urls = urls
            if gauges := await self.scrape():
                return gauges
        self._urls = []
        return None

    async def health(self, within_s: float = _HEALTH_S) -> int:
        """The status of the health page; 0 when it did not answer."""
        return (await self._prober.get(self._target.health_url or self._address.url("/health"), within_s)).status

    async def is_ready(self) -> bool:
        status = await self.health()
        if status and status < 500 and status != 200:
            status = (await self._prober.get(self._address.url("/v1/models"), _HEALTH_S)).status
        return 0 < status < 500

    async def scrape(self) -> Gauges | None:
        """The gauges now, or None without them."""
        began, pages = self._history.now(), [await self._prober.get(url, _SCRAPE_S) for url in self._urls]
        gauges = combine([read_metrics(page.text) for page in pages if all(each.status == 200 for each in pages)])
        self.latest = None if gauges == Gauges() else gauges
        timed_out = any(page.timed_out for page in pages)
        self._history.append(Scraped(self._history.now(), began, self.latest, timed_out, self.crowding()))
        return self.latest
