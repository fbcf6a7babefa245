"""What the server's gauges show, and how far they can be trusted."""

from collections.abc import Iterable, Sequence
from math import inf

from loadchaos.apis import promises_of
from loadchaos.data.baseline import Baseline, Habit
from loadchaos.data.events import Scraped
from loadchaos.data.finding import SentOp
from loadchaos.data.profile import Target
from loadchaos.data.record import Gauges
from loadchaos.judge.occupancy import Occupancy
from loadchaos.judge.restarts import Processes, Restart

KV_NOISE = 0.0005
"""A KV gauge that is up by less than this share may only be rounded differently."""
_OTHERS_SHARE, _OTHERS_TOKENS = 0.3, 50
"""The prompt counter may exceed our own count by this much, for retries and for health checks."""
_SIGNS_OF_OTHER_CLIENTS = 2
"""One late step of a gauge may still be our own request."""


def counted_other_prompts(start: Gauges, end: Gauges, ours: Iterable[SentOp]) -> bool:
    """Whether the prompt counter rose by more than our requests explain."""
    tokens = 0
    for request in ours:
        # A request that ended without usage was counted too, unless it was refused.
        estimate = 0 if request.row.status >= 400 else request.cost
        tokens += (request.row.prompt_tokens or estimate) * promises_of(request.op).choices
    # With split prefill and decode, two workers count each prompt.
    allowed = (1 + _OTHERS_SHARE) * tokens * min(2, end.prompt_counters) + _OTHERS_TOKENS
    return bool(tokens) and (end.prompted or 0) - (start.prompted or 0) > allowed


def shows_other_clients(readings: Sequence[tuple[Gauges, Gauges]]) -> bool:
    """We sent nothing within each pair of readings, so new requests and new prompts are somebody else's."""
    if not readings:
        return False
    arrivals = sum((after.busy or 0) > (before.busy or 0) for before, after in readings)
    prompts = sum((after.prompted or 0) > (before.prompted or 0) and not before.waiting for before, after in readings)
    # SGLang counts a prompt when its request ends or is aborted, so each request that went explains one rise.
    ended = max(0, (readings[0][0].busy or 0) - (readings[-1][1].busy or 0))
    return max(arrivals, prompts - ended) >= _SIGNS_OF_OTHER_CLIENTS


class GaugeState:
    def __init__(self, target: Target) -> None:
        self.sees_all = target.replicas <= max(1, len(target.metrics_url))
        """False when one metrics URL is answered by any of several processes."""
        self.of_router = False
        """The gauges are a router's own, so they cannot show what its engines hold."""
        self.began_unix = 0.0
        self.reset(0)

    def reset(self, now: float) -> None:
        """The server is a new process."""
        self.last: Gauges | None = None
        self.last_at = self._counted_at = self._looked_at = now
        self._answers_under = -1
        """The most requests that were open while the server answered a scrape."""
        self.processes, self.occupancy = Processes(), Occupancy()
        self.restart: Restart | None = None
        self._least_busy = inf
        self.stuck = self.stuck_kv = 0.0
        """What the server is known to hold for nobody, so that only more of it is news."""
        self.kv_before = 0.0
        """`stuck_kv` as it was before the latest look at the idle server."""

    def end_baseline(self) -> None:
        """Only requests that were there all along are the idle level. Any more may be orphans of the baseline's own."""
        if self.last:
            self.stuck, self.stuck_kv = self._least_busy, self.last.kv or 0

    def take_idle_kv(self, in_use: float) -> None:
        self.kv_before = self.stuck_kv
        if in_use - self.stuck_kv > KV_NOISE:
            self.stuck_kv = in_use

    def shows(self, habit: Habit, baseline: Baseline) -> bool:
        """Whether the gauges follow our traffic in this way, and ours alone."""
        return habit in baseline.habits and self.sees_all and not baseline.shared

    def idle_s(self, baseline: Baseline) -> float:
        """How long the token counter is known to have stood still."""
        return max(0, self._looked_at - self._counted_at) if self.shows("live-counter", baseline) else 0

    def take(self, scrape: Scraped, *, in_flight: int, failing: bool) -> None:
        if self.sees_all and not self.restart:
            self.restart = self.processes.take(scrape, began_unix=self.began_unix, failing=failing)
            self.sees_all = not self.processes.share_a_page
        if (gauges := scrape.gauges) is None:
            if scrape.timed_out and in_flight <= self._answers_under:
                # It has answered under this much load before, so a full HTTP pool does not explain the silence.
                self._looked_at = scrape.at
            return
        if self.last is None or gauges.generated != self.last.generated:
            self._counted_at = scrape.at
        self.last, self.last_at, self._looked_at = gauges, scrape.began, scrape.began
        self.of_router = gauges.of_router
        self._least_busy = min(self._least_busy, gauges.busy or 0)
        self._answers_under = max(self._answers_under, in_flight)
        self.stuck, self.stuck_kv = min(self.stuck, gauges.busy or 0), min(self.stuck_kv, gauges.kv or 0)
