"""Does the server let go of requests that nobody waits for?"""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from loadchaos.apis import APIS
from loadchaos.checks.liveness.suspicions import ORPHAN, Suspicions
from loadchaos.data import events
from loadchaos.data.baseline import Baseline
from loadchaos.data.coverage import Check, Coverage
from loadchaos.data.events import Departure, Event, Held
from loadchaos.data.exchange import STAGE_WORDS, Exchange
from loadchaos.data.finding import Confidence, SentOp, Symptom
from loadchaos.data.op import Api
from loadchaos.data.record import Gauges
from loadchaos.judge.check import Excused, Occurrence, Said, ServerCheck, Standing, covered
from loadchaos.judge.gauges import KV_NOISE
from loadchaos.judge.occupancy import sequences
from loadchaos.judge.view import View, can_watch, excerpt
from loadchaos.traffic.per_api import conversing

DEPARTURES = (
    Departure(streamed=True, early=False, beside_neighbour=False),
    Departure(streamed=False, early=False, beside_neighbour=True),
    Departure(streamed=True, early=True, beside_neighbour=False),
    Departure(streamed=False, early=False, beside_neighbour=False),
    Departure(streamed=True, early=False, beside_neighbour=True),
    Departure(streamed=False, early=True, beside_neighbour=False),
    Departure(streamed=True, early=True, beside_neighbour=True),
)
"""Those that servers most often get wrong come first."""
KV_LEAK = "leak", "kv"
_KV_CERTAIN = 0.005
"""Below this share, a few blocks that the engine keeps for itself may explain it, so it is a warning."""
_RELEASED = "A request is dropped when its client leaves, and its slot is freed."
_NO_TIME = "the run ended before this was tried; it needs a run that lasts longer (--duration)"

GOES_IDLE = Check("The server goes idle once its clients are gone", "orphan", "no load ran to its end")
KV_RETURNS = Check(
    "The KV cache is given back when the server is idle",
    "leak",
    "the server has no KV gauge that returns to its idle level, so a leak would not show",
)
CAPACITY_RETURNS = Check("As many streams can start after a wave of cancels as before", "orphan", _NO_TIME)


def departures_of(baseline: Baseline) -> tuple[Departure, ...]:
    """Each API has handlers of its own that must notice a client leave. The stage and the company are the engine's."""
    further = [api for api in conversing(baseline) if api != baseline.api]
    plain = [departure for departure in DEPARTURES if not (departure.early or departure.beside_neighbour)]
    return (*DEPARTURES, *(replace(departure, api=api) for departure in plain for api in further))


def _through(api: Api | None) -> str:
    return f", through {APIS[api].title}" if api else ""


def describe(departure: Departure) -> str:
    stage = "in prefill" if departure.early else "in decode"
    company = "beside a neighbour" if departure.beside_neighbour else "alone"
    return f"{'streamed' if departure.streamed else 'not streamed'}, {stage}, {company}{_through(departure.api)}"


def _symptom(held: Held, title: str, when: str, promise: str = _RELEASED) -> Symptom:
    """An orphan if the server generates for nobody, and a leak if it only keeps the slot."""
    speed = f", generating {held.tokens_per_s:.0f} tokens/s" if held.tokens_per_s else ""
    seen = f"{when}; {held.requests:.0f} still running{speed} {held.waited_s:.0f} s later"
    if held.tokens_per_s != 0:
        return Symptom("orphan", ORPHAN[1], title, promise, seen)
    confidence: Confidence = "certain" if held.gauge_responds else "hint"
    title = "Slots stay taken with no client and no generation"
    return Symptom("leak", "slots", title, _RELEASED, seen, confidence)


def _of_probes(symptom: Symptom, exchanges: list[Exchange], log: str = "") -> Occurrence:
    traffic = sorted((SentOp(probe.op, probe.row) for probe in exchanges), key=lambda request: request.row.sent)
    return Occurrence.of(symptom, exchanges[0], traffic, log)


class Release(ServerCheck):
    reads = (
        events.IdleWatched, events.KvWatched, events.CancelWatched, events.CapacityCounted, events.Scraped,
        events.LoadCleared, events.RoundEnded,
    )  # fmt: skip

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._judged: Counter[Check | Departure] = Counter()
        self._why_not: dict[Departure, str] = {}
        self._orphan_in_round = self._stranger_in_round = 0
        self._has_seen_an_orphan = False
        self._suspicions = Suspicions(view)

    def take(self, event: Event) -> Iterator[Said]:
        match event:
            case events.IdleWatched() if event.after_load:
                yield from self._after_load(event.held)
            case events.KvWatched():
                yield from self._kv(event)
            case events.CancelWatched():
                yield from self._after_cancel(event)
            case events.CapacityCounted():
                yield from self._capacity(event)
            case events.LoadCleared() | events.RoundEnded():
                yield from self._suspicions.end_round()
            case events.Scraped() if event.gauges and self.view.round.began.only_scripts:
                yield from self._under_script(event.gauges, event.began)

    def _load_end(self) -> float:
        ends = (request.row.end or 0 for request in self.view.traffic.ended if not request.row.probe)
        return max(ends, default=self.view.round.last_output)

    def _after_load(self, held: Held | None) -> Iterator[Said]:
        view = self.view
        # A router that holds a request is at fault, but one that holds none may have left it with an engine.
        if held is not None or not view.gauges.of_router:
            self._judged[GOES_IDLE] += 1
        if held is None:
            return
        title, promise = "The server keeps generating after it has answered", "Generation ends with the reply."
        if view.round.outcomes["cancelled"]:
            title, promise = "The server keeps generating after its clients are gone", _RELEASED
        at = self._load_end()
        occurrence = Occurrence(_symptom(held, title, "no client is left", promise), at, log=excerpt(held.log, at))
        yield self._weighed(occurrence, held.repeat, newly_held=held.requests)

    def _kv(self, event: events.KvWatched) -> Iterator[Said]:
        before = self.view.gauges.kv_before
        self._judged[KV_RETURNS] += 1
        if event.in_use - before <= KV_NOISE:
            return
        seen = f"{event.in_use:.2%} in use {event.waited_s:.0f} s after the last request, against {before:.2%} before"
        title, promise = "The KV cache is not given back", "An idle server holds no KV blocks, as at the start."
        confidence: Confidence = "certain" if event.in_use >= _KV_CERTAIN else "hint"
        if event.waited_s < event.lease_s:
            seen += f". A prefill worker may keep blocks for {event.lease_s:.0f} s; a longer patience.drain would tell"
            confidence = "hint"
        yield Occurrence(Symptom("leak", "kv", title, promise, seen, confidence), self._load_end())

    def _after_cancel(self, event: events.CancelWatched) -> Iterator[Said]:
        departure, row = event.departure, event.exchanges[0].row
        if event.held and row.left:
            self._judged[departure] += 1
            title = f"The server keeps working for a client that left ({describe(departure)})"
            symptom = _symptom(event.held, title, f"the client left {STAGE_WORDS[row.left]}")
            occurrence = _of_probes(symptom, event.exchanges, excerpt(event.held.log, row.end or 0))
            yield self._weighed(occurrence, event.held.repeat)
        elif not row.left:
            self._why_not[departure] = "the reply ended or failed before its client could leave"
        elif departure.early and row.chunks:
            self._why_not[departure] = "the server's prefill is too quick for a client to leave during it"
        elif not event.outlasts_patience:
            self._why_not[departure] = (
                "replies end too quickly to see whether a cancel frees the slot; "
                "use a server that takes ignore_eos and has a long enough context, or set a shorter patience.drain"
            )
        else:
            self._judged[departure] += 1

    def _capacity(self, event: events.CapacityCounted) -> Iterator[Said]:
        self._judged[CAPACITY_RETURNS] += 1
        if event.after < event.before:
            seen = (
                f"{event.before} streams started at once; "
                f"{event.waited_s:.0f} s after {len(event.exchanges)} clients had left, {event.after} did"
            )
            how = f"{'' if event.streamed else 'not '}streamed{_through(event.api)}"
            title = f"Capacity does not come back after clients leave ({how})"
            symptom = Symptom("orphan", ORPHAN[1], title, _RELEASED, seen)
            yield self._weighed(_of_probes(symptom, event.exchanges), event.repeat)

    def _weighed(self, occurrence: Occurrence, repeat: str, newly_held: float = 0) -> Occurrence:
        """The view has already added `newly_held` to what the server holds for nobody."""
        if occurrence.key == ORPHAN:
            self._has_seen_an_orphan = True
        return self._suspicions.weigh(occurrence, repeat, held_before=self.view.gauges.stuck - newly_held)

    def _under_script(self, gauges: Gauges, at: float) -> Iterator[Said]:
        """A script has few clients, so the server's count can be held against ours while it runs."""
        view, number = self.view, self.view.round.number
        if view.round.load_ended or self._orphan_in_round == number or not self._is_gauge_fresh(at):
            return
        allowance, occupancy = view.allowance(at), view.gauges.occupancy
        within_s = allowance.release_s + gauges.lag_steps * allowance.pace_s
        if view.windows.disturbing(at - within_s, at):
            return  # A server that was stopped has had no time to notice that a client left.
        clients = sequences(request for request in view.traffic.since(at - within_s) if not request.row.probe)
        excess = (gauges.busy or 0) - view.gauges.stuck - clients
        abandoned = occupancy.abandoned(view.traffic)
        leavers = [request for request in abandoned if request.row.left and request.row.round == number]
        if excess <= 0 or not leavers:
            return
        if excess > sequences(leavers) or occupancy.others_at >= view.round.began.at:
            # The gauges are read again and again, so this is counted once in a round.
            if self._stranger_in_round != number:
                self._stranger_in_round = number
                yield Excused("other-clients")
            return
        seen = f"{excess:.0f} more running than there were clients in the last {within_s:.0f} s"
        symptom = Symptom("orphan", ORPHAN[1], "The server keeps working for a client that left", _RELEASED, seen)
        yield Occurrence(symptom, leavers[0].row.end or 0, leavers[0])
        self._orphan_in_round, self._has_seen_an_orphan = number, True

    def _is_gauge_fresh(self, at: float) -> bool:
        """A gauge is fresh only while the engine steps, and a probe of ours would be counted in it."""
        view = self.view
        has_no_probe = len(view.traffic.open) == view.traffic.in_flight
        return at - view.round.last_output < 1 and has_no_probe and view.gauges_show("live-gauge")

    def doubts(self, standing: Standing) -> Iterator[str]:
        if self._suspicions.is_open(standing):
            yield "the server went on working with no client of ours, and another client could not be ruled out"

    def coverage(self) -> Iterator[Coverage]:
        view, blind = self.view, self._why_blind()
        yield covered(GOES_IDLE, self._judged[GOES_IDLE], blind)
        yield covered(KV_RETURNS, self._judged[KV_RETURNS], blind or self._why_no_kv())
        for departure in departures_of(view.baseline):
            check = Check(f"A cancel frees its slot ({describe(departure)})", "orphan", _NO_TIME)
            why = self._why_no_cancels() or blind or self._why_no_trials() or self._why_not_left(departure)
            yield covered(check, self._judged[departure], why)
        if self._judged[CAPACITY_RETURNS] or (blind and view.profile.probes and not view.baseline.shared):
            why = self._why_no_cancels() or self._why_no_trials()
            yield covered(CAPACITY_RETURNS, self._judged[CAPACITY_RETURNS], why)

    # Each of these is empty if it is not the reason why something went untested.

    def _why_no_kv(self) -> str:
        if self.view.gauges.stuck:
            return "the server held requests for clients that had left"
        if self.view.gauges_show("kv-empties"):
            return GOES_IDLE.why_not
        return ""

    def _why_no_cancels(self) -> str:
        if not APIS[self.view.baseline.api].generates:
            return "the model generates no text"
        if not self.view.profile.chaos.cancel:
            return "the profile has chaos.cancel: 0"
        return ""

    def _why_no_trials(self) -> str:
        if self.view.profile.mode == "load" and not self.view.profile.workloads:
            return "the profile has only scripts"
        return ""

    def _why_not_left(self, departure: Departure) -> str:
        if departure.beside_neighbour and not can_watch(self.view, beside_others=True):
            return "the server has no gauge of running requests"
        if departure in self._why_not:
            return self._why_not[departure]
        if self._has_seen_an_orphan:
            return "an orphan was found first, and its request would distort this check"
        return ""

    def _why_blind(self) -> str:
        """Why the server's gauges cannot show what it holds; empty if they can."""
        view, gauges = self.view, self.view.baseline.features.get("gauges")
        if not view.profile.probes:
            return "the profile has probes: false"
        if view.baseline.shared:
            return "other clients use the server, so its gauges are not ours alone; test one that has no other traffic"
        if not view.gauges.sees_all:
            return "the gauges show one replica of several; list each replica's page in target.metrics_url"
        if view.gauges.of_router:
            return "the gauges are a router's own; list its workers' pages in target.metrics_url"
        if gauges is None or can_watch(view):
            return ""
        return f"the server has no usable gauges ({gauges.why}); turn on its metrics, or set target.metrics_url"
