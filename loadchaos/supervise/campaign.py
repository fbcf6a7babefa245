"""Which rounds a run is made of: the profile's load, a hunt, or a night."""

from collections.abc import Awaitable, Callable
from math import inf, isfinite

from msgspec.structs import replace

from loadchaos.check.server import trend
from loadchaos.check.server.ledger import Hit
from loadchaos.data.errors import InconclusiveError
from loadchaos.data.ingredients import KINDS
from loadchaos.data.profile import Chaos, Load, Workload
from loadchaos.plan import hunt, schedule
from loadchaos.plan.fit import fit_scripts, fit_workloads
from loadchaos.plan.recipe import Recipe, first_recipe
from loadchaos.supervise.release import DEPARTURES, Departure
from loadchaos.supervise.rounds import Played, play
from loadchaos.supervise.session import Session

Play = Callable[[Session, Recipe, tuple[Departure, ...]], Awaitable[Played]]

_TREND_LEAST_S, _TREND_LEAST_REQUESTS = 20.0, 100
_CYCLES, _CYCLE_S = (12, 96), 10.0
_PURSUED_UP_TO = 24
_REFERENCE_SHARE = 0.25
_REFERENCE_SCOPE = 26**5
_DEFAULT_S = {"hunt": 600.0, "nightly": 8 * 3600.0}


class Campaign:
    def __init__(self, session: Session, play: Play = play) -> None:
        self._session, self._play = session, play
        profile = session.profile
        workloads, omitted = fit_workloads(profile, session.baseline)
        scripts, omitted_scripts = fit_scripts(profile, session.baseline)
        session.untested(*omitted, *omitted_scripts)
        self._recipe = replace(first_recipe(profile, session.baseline), workloads=workloads, scripts=scripts)
        self._departures = DEPARTURES if profile.chaos.cancel else ()
        self._began, self._probed = session.now(), 0
        self._seconds = profile.load.duration or (inf if profile.load.requests else _DEFAULT_S.get(profile.mode, inf))
        if profile.mode == "load" and workloads:
            self._seconds = schedule.duration_s(profile.load)
        self.alive = True
        """False once the server is down for good."""
        self._hunter: hunt.Hunter | None = None
        session.done_share = self._done_share

    async def run(self) -> None:
        mode, recipe = self._session.profile.mode, self._recipe
        if mode == "load" and not (recipe.workloads or recipe.scripts):
            raise InconclusiveError(
                "the server refuses all that this profile sends: " + "; ".join(self._session.run.untested)
            )
        if mode == "hunt":
            await self._hunt(until=self._began + self._seconds)
        elif mode == "nightly":
            await self._night()
        elif recipe.workloads:
            await self._load()
        else:
            await self._scripts()

    @property
    def _seconds_left(self) -> float:
        return self._began + self._seconds - self._session.now()

    @property
    def _requests_left(self) -> int | None:
        requests = self._session.profile.load.requests
        return requests and max(0, requests - self._session.recorder.total.sent)

    def _goes_on(self) -> bool:
        session = self._session
        found = session.profile.hunt.stop_on_first and any(each.severity == "error" for each in session.ledger.findings)
        return self.alive and self._seconds_left > 0.2 and self._requests_left != 0 and not found

    def _done_share(self) -> tuple[float | None, float | None]:
        session, spent = self._session, self._session.now() - self._began
        shares = [spent / self._seconds] if isfinite(self._seconds) else []
        shares += [session.recorder.total.sent / requests] if (requests := session.profile.load.requests) else []
        share = min(1.0, max(shares)) if shares else None
        return share, spent * (1 - share) / share if share else None

    async def _round(self, recipe: Recipe, departures: tuple[Departure, ...] = ()) -> Played:
        played = await self._play(self._session, recipe, departures)
        self.alive = played.can_go_on
        return played

    def _next(self, recipe: Recipe, seconds: float) -> Recipe:
        """The recipe with requests of its own, for at most this long."""
        load = replace(recipe.load, duration=seconds if isfinite(seconds) else None, requests=self._requests_left)
        return replace(recipe, scope=self._session.ledger.round + 1, load=load)

    async def _load(self) -> None:
        session, recipe = self._session, self._recipe
        while True:
            played = await self._round(recipe, self._departures)
            pulse = session.recorder.pulse
            uneven = recipe.load.stages or recipe.scripts or any(each.sweep or each.file for each in recipe.workloads)
            if not uneven and pulse.tally.completed >= _TREND_LEAST_REQUESTS and len(pulse.readings) >= _TREND_LEAST_S:
                self._check_trends(pulse.readings)
            if played.outage is None or not self._goes_on():
                return
            recipe = self._next(recipe, self._seconds_left)

    async def _scripts(self) -> None:
        """Each repeat is a round, so that damage is pinned to it. With a duration or a count, they go round again."""
        load = self._session.profile.load
        while True:
            for script in self._recipe.scripts:
                for _ in range(script.repeat):
                    once = replace(self._recipe, kind="script", label=script.name, scripts=[replace(script, repeat=1)])
                    if (await self._round(once)).outage or self._seconds_left <= 0:
                        break
                if not self.alive:
                    return
            if not (load.duration or load.requests) or not self._goes_on():
                return

    async def _hunt(self, until: float) -> None:
        session = self._session
        if self._hunter is None:
            round_s = hunt.round_seconds(
                session.baseline, min(self._seconds, 36_000) if isfinite(self._seconds) else 600
            )
            session.run.ingredients, omitted = hunt.available(session.profile, session.baseline, round_s)
            session.untested(*omitted)
            if not set(KINDS).intersection(session.run.ingredients):
                raise InconclusiveError("hunt.exclude leaves no kind of request that this server takes")
            base = replace(self._recipe, scripts=[])
            self._hunter = hunt.Hunter(
                base, session.profile, session.run.ingredients, session.recorder.coverage, round_s
            )
        while self._goes_on() and (left_s := until - session.now()) > 0.5:
            # A round too short for any reply to end would judge nothing.
            seconds = min(max(left_s, self._hunter.round_s / 2), self._seconds_left)
            recipe = self._hunter.next(session.ledger.round + 1, seconds)
            counts = {finding.id: finding.count for finding in session.ledger.findings}
            played = await self._round(self._next(recipe, schedule.duration_s(recipe.load)), self._next_departures())
            self._hunter.learn(recipe, self._suspects(counts, played))
            for case in session.ledger.cases.values():
                undecided = case.controlled_at and case.severity == "warning" and not case.happens_alone
                if (
                    undecided
                    and case.finding.count > counts.get(case.finding.id, 0)
                    and case.finding.count < _PURSUED_UP_TO
                ):
                    self._hunter.pursue(case.finding.ingredients)

    def _next_departures(self) -> tuple[Departure, ...]:
        """One a round until each has been tried, and then one in ten rounds; none once an orphan is known."""
        due = self._probed < len(self._departures) or self._session.ledger.round % 10 == 0
        if not due or not self._departures or ("orphan", "idle") in self._session.ledger.cases:
            return ()
        self._probed += 1
        return (self._departures[(self._probed - 1) % len(self._departures)],)

    def _suspects(self, counts: dict[str, int], played: Played) -> list[list[str]]:
        """For each error of the last round, the ingredients that it may be owed to."""
        session = self._session
        errors = [
            each for each in session.ledger.findings if each.severity == "error" and each.count > counts.get(each.id, 0)
        ]
        suspects = [finding.ingredients for finding in errors if finding.out_of and finding.ingredients]
        if played.outage and played.outage.hit.traffic:
            at = played.outage.hit.at
            around = [visit.op.tags for visit in played.outage.hit.traffic if (visit.row.end or at) > at - 1]
            suspects.append([tag for tags in around for tag in tags])
        return suspects

    async def _night(self) -> None:
        """Cycles of a fixed reference load, the profile's mix and a hunt. Trends compare the references alone."""
        session, series = self._session, list[trend.Reading]()
        seconds = self._seconds if isfinite(self._seconds) else _DEFAULT_S["nightly"]
        shortest_s = max(_CYCLE_S, 4 * hunt.round_seconds(session.baseline, seconds))
        cycle_s = seconds / min(max(seconds // shortest_s, _CYCLES[0]), _CYCLES[1])
        restarts, cycles = session.restarts, 0
        while self._goes_on():
            if session.restarts != restarts:
                # A new process starts afresh: its memory and speed do not continue the old one's.
                self._check_trends(series)
                series, restarts = [], session.restarts
            await self._round(self._reference(cycle_s * _REFERENCE_SHARE))
            series += self._reference_reading()
            cycles += 1
            end = self._began + cycles * cycle_s
            # Short cycles have room for only one of the two.
            turns = ("mix", "hunt") if cycle_s > 6 * _CYCLE_S else ("mix",) if cycles % 2 else ("hunt",)
            if "mix" in turns and self._recipe.workloads and self._goes_on():
                mix_s = max(cycle_s / 10, (end - session.now()) / len(turns) * 0.8)
                await self._round(self._next(self._recipe, min(mix_s, self._seconds_left)), self._next_departures())
            if "hunt" in turns:
                await self._hunt(until=max(end - cycle_s / 10, session.now() + cycle_s / 10))
        self._check_trends(series)

    def _reference(self, seconds: float) -> Recipe:
        """The same requests every time, streamed, and nobody leaves."""
        load = self._session.profile.load
        clients = 8 if schedule.is_open(load) else int(schedule.peak(load))
        return replace(
            self._recipe,
            scope=_REFERENCE_SCOPE,
            kind="reference",
            label="reference",
            workloads=[Workload("chat", name="reference", stream=1, max_tokens=(48, 48), prompt_tokens=(16, 16))],
            scripts=[],
            load=Load(duration=seconds, concurrency=clients, requests=self._requests_left),
            chaos=Chaos(cancel=0),
        )

    def _reference_reading(self) -> list[trend.Reading]:
        recorder = self._session.recorder
        if not recorder.pulse.readings or recorder.pulse.tally.failed:
            return []
        reading, idle = trend.pooled(recorder.pulse.readings), recorder.gauges
        reading.values["crowding"] = self._session.crowding()
        if idle.kv is not None and "kv-empties" in self._session.baseline.habits:
            reading.values["kv"] = idle.kv
        return [reading]

    def _check_trends(self, series: list[trend.Reading]) -> None:
        session = self._session
        if len(series) < trend.MIN_POINTS:
            session.untested(f"slow trends: they need {trend.MIN_POINTS} reference rounds between restarts")
            return
        names = ["speed", *(name for name in ("memory", "descriptors", "kv") if name in series[-1].values)]
        session.tested(f"slow trends of {', '.join(names)}")
        excuse = "other clients use the server" if session.baseline.shared else ""
        excuse = excuse or ("the tester was at its limit" if session.run.tester.cpu > 0.9 else "")
        excuse = excuse or ("its machine grew crowded" if trend.grew_crowded(series) else "")
        for symptom in trend.check(series):
            if excuse and (symptom.code == "slowdown" or session.baseline.shared):
                symptom = replace(symptom, seen=f"{symptom.seen}; but {excuse}", confidence="hint")
            session.ledger.add(Hit(symptom, series[-1].at, traffic=[]))
