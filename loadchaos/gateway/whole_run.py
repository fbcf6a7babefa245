"""A gateway over the whole run: what it leaks, what it adds to latency, and which cases it was tried with."""

from collections import Counter
from collections.abc import Iterator

from loadchaos.apis import APIS, CONVERSING
from loadchaos.data import events, histogram
from loadchaos.data.codes import Code
from loadchaos.data.coverage import Check, Coverage
from loadchaos.data.events import Event
from loadchaos.data.finding import Symptom
from loadchaos.data.op import Api, Op
from loadchaos.data.record import AddedLatency, GatewayUse
from loadchaos.data.upstream import Transit
from loadchaos.gateway import plan
from loadchaos.gateway.cases import CASES, Family
from loadchaos.gateway.reply import REPLACED
from loadchaos.judge.check import Excused, Measurements, Occurrence, Said, ServerCheck, Standing, covered
from loadchaos.judge.view import View
from loadchaos.traffic import per_api

QUOTA = Check("The gateway serves as many at once as at the start", "leak", "the run ended before it was counted again")
CONNECTIONS = Check("Connections to the upstream do not pile up", "leak", "it takes a longer --duration")
BREAKER = Check("The gateway serves again after the upstream's outage", "poisoned", "the run had no outage")

_RELEASE_S, _RATE_WINDOW_S = 8.0, 65.0
"""Lost capacity is counted again after this long; the longer wait is for a rate limit, which counts by the minute."""
_LEAST_ROUNDS = 4
_POOL_SLACK = 2
"""Pools may grow by this many times the most requests that were open at once, as each process has its own."""
_MOST_BYPASSED = 0.1
"""If a larger share of the answers came from elsewhere, the upstream's replies say too little about the gateway."""
_UNTRIED = "the gateway refused it or had not passed it on when its client left, or the run ended first"
_CODES: dict[Family, Code] = {"request": "altered", "reply": "altered", "failure": "altered", "cancel": "orphan"}


def _grows_steadily(gains: list[int]) -> bool:
    """A pool fills early and stays level. A leak has a third of its growth, in several steps, in the later half."""
    late_steps = [gain for gain in gains[len(gains) // 2 :] if gain]
    return len(gains) >= _LEAST_ROUNDS and len(late_steps) >= 2 and 3 * sum(late_steps) >= sum(gains)


class Gateway(ServerCheck):
    reads = (events.Ended, events.RoundEnded, events.UpstreamCounted)

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self.figures = GatewayUse()
        self.tried: set[tuple[str, Api]] = set()
        """The cases whose requests have reached the upstream, each with its API."""
        self.recount_in_s = 0.0
        """Above 0 while the gateway serves fewer at once than at the start, and may only be slow to let go."""
        self._cases: Counter[str] = Counter()
        self._apis: Counter[Api] = Counter()
        self._beside, self._is_rate_limited = 0, False
        self._crowds: list[int] = []
        self._most_connections = 0
        self._growth: list[tuple[int, int]] = []
        """For each ordinary round: the connections beyond any earlier count, and the most requests open at once."""
        self._leaks_connections = False
        self._outages = self._bypassed = 0

    def take(self, event: Event) -> Iterator[Said]:
        label = self.view.round.began.label
        match event:
            case events.Ended() if event.transit:
                self._count(event.transit, is_checked=bool(event.checked))
            case events.UpstreamCounted():
                yield from self._count_connections(event, is_ordinary=label not in (plan.CROWD, plan.LATENCY))
            case events.RoundEnded() if label == plan.CROWD and not self.view.round.went_down:
                yield from self._count_crowd(event.at)
            case events.RoundEnded() if label == plan.OUTAGE:
                self._outages += 1

    def _count(self, transit: Transit, *, is_checked: bool) -> None:
        op = self.view.traffic.ended[-1].op
        self._beside = max(self._beside, transit.beside)
        if transit.rate_limited:
            self._is_rate_limited = True
        if is_checked:
            self._cases.update(op.tags)
        if transit.is_bypassed:
            self._bypassed += 1
        if transit.tries:
            self._count_forwarded(op, transit)

    def _count_forwarded(self, op: Op, transit: Transit) -> None:
        began, figures = self.view.round.began, self.figures
        figures.forwarded += 1
        figures.most_tries = max(figures.most_tries, transit.tries)
        if transit.waited is not None:
            figures.honours_retry_after = transit.waited and figures.honours_retry_after is not False
        self._apis[op.api] += 1
        self.tried.update((name, op.api) for name in op.tags)
        if began.label == plan.LATENCY and transit.added_s:
            added = figures.added.setdefault(began.clients, AddedLatency())
            for into, seconds in zip((added.first, added.gap, added.longest_gap), transit.added_s, strict=True):
                histogram.record(into, (seconds,))

    def _count_crowd(self, at: float) -> Iterator[Said]:
        served, waited_s = self._beside, self.recount_in_s
        self._crowds.append(served)
        self.recount_in_s = 0
        if served < self._crowds[0] and not waited_s:
            usual_s = _RATE_WINDOW_S if self._is_rate_limited else _RELEASE_S
            self.recount_in_s = self.view.profile.patience.drain or usual_s
        elif served < self._crowds[0]:
            seen = (
                f"of {self.view.round.began.clients} requests, it let {self._crowds[0]} through at once at the start, "
                f"and {served} after the cancels and failures, even after {waited_s:.0f} s of rest"
            )
            title, promise = "The gateway loses capacity", "A request that has ended gives its place back."
            yield Occurrence(Symptom("leak", "capacity", title, promise, seen), at, traffic=[])
        elif waited_s:
            yield Excused("not-lasting")
        self._beside, self._is_rate_limited = 0, False

    def _count_connections(self, event: events.UpstreamCounted, *, is_ordinary: bool) -> Iterator[Said]:
        """A pool that fills grows ever more slowly, and a leak does not."""
        gained = max(0, event.connections - self._most_connections)
        self._most_connections += gained
        if not is_ordinary or self._leaks_connections:
            return
        self._growth.append((gained, event.most_open))
        gains, peak = [gain for gain, _ in self._growth], max(most_open for _, most_open in self._growth)
        if _grows_steadily(gains) and sum(gains) > _POOL_SLACK * peak:
            seen = (
                f"it holds {event.connections} connections with no request open. They grew by {sum(gains)} "
                f"over {len(gains)} rounds that had at most {peak} requests open at once"
            )
            title, promise = "The gateway leaks connections to the upstream", "A connection is reused or closed."
            self._leaks_connections = True
            yield Occurrence(Symptom("leak", "connections", title, promise, seen), event.at, traffic=[])

    def measure(self, into: Measurements) -> None:
        into.gateway = self.figures

    def coverage(self) -> Iterator[Coverage]:
        profile, baseline = self.view.profile, self.view.baseline
        if profile.mode != "gateway":
            return
        yield covered(QUOTA, len(self._crowds[1:]))
        yield covered(CONNECTIONS, len(self._growth[_LEAST_ROUNDS - 1 :]))
        if plan.OUTAGE in profile.upstream.exclude:
            yield covered(BREAKER, self._outages, "it is in upstream.exclude")
        else:
            yield covered(BREAKER, self._outages)
        for api in CONVERSING:
            why = per_api.absence(baseline, api) or "no request through it reached the upstream"
            yield covered(Check(f"The gateway serves the {APIS[api].title} API", "altered", why), self._apis[api])
        for name, case in CASES.items():
            why = plan.obstacle(name, baseline.api, profile) or _UNTRIED
            check = Check(f"{case.description[0].upper()}{case.description[1:]} ({name})", _CODES[case.family], why)
            yield covered(check, self._cases[name])

    def doubts(self, standing: Standing) -> Iterator[str]:
        finished = self.view.finished
        if finished and finished.complete and not self.figures.forwarded:
            yield "no request of the load reached the scripted upstream"
        elif self._is_often_bypassed:
            yield f"{self._bypass_words}; have the gateway send this model nowhere else, and turn its cache off"
        if self.view.baseline.refuses(plan.GATEWAY):
            yield f"no gateway was tested: {self.view.baseline.features[plan.GATEWAY].why}"
        for finding in standing.findings:
            is_replaced = (finding.code, per_api.unqualified(finding.cause)[0]) == ("altered", REPLACED)
            if is_replaced and (finding.code, finding.cause) not in standing.accepted:
                yield (
                    f"the replies of {finding.id} may be a fallback's answers or hidden failures; "
                    "turn fallbacks off, or point them at the scripted upstream"
                )

    def caveats(self) -> Iterator[str]:
        if self._bypassed and not self._is_often_bypassed:
            yield f"{self._bypass_words}, so they were not checked."

    @property
    def _is_often_bypassed(self) -> bool:
        return self._bypassed > _MOST_BYPASSED * (self._bypassed + self.figures.forwarded)

    @property
    def _bypass_words(self) -> str:
        answered = self._bypassed + self.figures.forwarded
        return f"{self._bypassed:,} of {answered:,} requests were answered without reaching the scripted upstream"
