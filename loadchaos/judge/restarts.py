"""Restarts, as the metrics pages show them. Each page is followed by itself, so that a replica can be named."""

from dataclasses import dataclass

from loadchaos.data.events import ReplicaPage, Scraped

_START_TIME_JITTER_S = 0.05
"""A process computes its start time from the boot time, which moves a little as the clock is adjusted."""


@dataclass(frozen=True)
class Restart:
    sign: str
    last_seen: float = 0.0
    """When the old process last answered; 0 if no page showed it."""
    replica: str = ""
    """The URL of its page, where there are several."""
    down_at: float | None = None
    """When its page first gave no answer; None if it was back before anyone asked."""
    back_at: float = 0.0


@dataclass
class Process:
    """The last that was seen of the process behind one page."""

    page: ReplicaPage
    seen_at: float
    down_at: float | None = None
    refused_at: float | None = None
    """The latest refusal since it was seen. A page that only times out may belong to a busy server."""


class Processes:
    def __init__(self) -> None:
        self._by_url: dict[str, Process] = {}
        self.share_a_page = False
        """Several processes take turns to answer one URL."""

    @property
    def replicas(self) -> list[Process]:
        """Empty where the server has only one page."""
        return [process for url, process in self._by_url.items() if url]

    @property
    def missing(self) -> list[Process]:
        """The replicas whose pages answered before, and are now refused."""
        return [process for process in self.replicas if process.refused_at is not None]

    def take(self, scrape: Scraped, *, began_unix: float, failing: bool) -> Restart | None:
        restart = None
        for page in scrape.replicas or [_only_page(scrape)]:
            known = self._by_url.get(page.url)
            if page.answer == "served":
                sign = self._sign_of_restart(known, page, began_unix, failing) if known else ""
                if known and sign:
                    restart = Restart(sign, known.seen_at, page.url, known.down_at, scrape.at)
                self._by_url[page.url] = Process(page, scrape.began)
            elif known:
                known.down_at = known.down_at or scrape.began
                if page.answer == "refused":
                    known.refused_at = scrape.began
        return restart

    def _sign_of_restart(self, known: Process, page: ReplicaPage, began_unix: float, failing: bool) -> str:
        moved_s = page.started - known.page.started if page.started and known.page.started else 0
        went_back = (page.generated or 0) < (known.page.generated or 0)
        was_down = failing or known.refused_at is not None
        if moved_s > _START_TIME_JITTER_S and (was_down or (page.started or 0) > began_unix):
            return "its process start time changed"
        if abs(moved_s) > _START_TIME_JITTER_S or (went_back and not was_down):
            self.share_a_page = True
            return ""
        return "its token counter went back" if went_back else ""


def _only_page(scrape: Scraped) -> ReplicaPage:
    if scrape.gauges is None:
        return ReplicaPage("", "timed out" if scrape.timed_out else "refused")
    return ReplicaPage("", started=scrape.gauges.started, generated=scrape.gauges.generated)


def describe_return(restart: Restart, outage_began: float) -> str:
    """`outage_began` is the first sign of the outage. If that is the restart itself, only a bound is known."""
    who = f"The replica at {restart.replica}" if restart.replica else "The server"
    if outage_began < restart.back_at:
        return f"{who} came back by itself, after an outage of {restart.back_at - outage_began:.1f} s"
    return f"{who} came back by itself, after an outage of at most {restart.back_at - restart.last_seen:.1f} s"
