"""Which rounds a run is made of: the profile's load, a hunt, or a night."""

from math import inf, isfinite

from msgspec.structs import replace

from loadchaos.apis import APIS
from loadchaos.baseline import late_features
from loadchaos.campaigns.rounds import Played, Rounds
from loadchaos.checks.after_load import LAST_ROUND_S
from loadchaos.checks.budget import IdleBudget
from loadchaos.data.baseline import Baseline
from loadchaos.data.errors import InconclusiveError
from loadchaos.data.events import Planned, WitnessesLeftOut
from loadchaos.data.profile import Chaos, Load, Workload
from loadchaos.data.questions import DoesItNeedThisRound, IsItALeak
from loadchaos.traffic import hunt, repeats, schedule
from loadchaos.traffic.deep_rounds import DEFAULT_S
from loadchaos.traffic.fit import fit_scripts, fit_workloads
from loadchaos.traffic.ingredients import INGREDIENTS, KINDS
from loadchaos.traffic.models import models_notes
from loadchaos.traffic.recipe import Recipe, first_recipe
from loadchaos.traffic.resizing import size_notes

_CYCLES, _CYCLE_S = (12, 96), 10.0
_OVERTIME = 0.3
"""A night may run over by this share of its duration, to get its fewest cycles."""
_PURSUED_UP_TO, _REPEATED_FOR_WITNESSES = 24, 6
_USUAL_REPLY_TOKENS = 64
_REFERENCE_SHARE = 0.25
_REFERENCE_SCOPE = 26**5


class Campaign:
    def __init__(self, rounds: Rounds) -> None:
        self._rounds, self._history, self._judge = rounds, rounds.history, rounds.history.judge
        profile = self._profile = rounds.history.view.profile
        self._baseline, self._now = self._baseline_to_plan_by(), rounds.history.now
        workloads, omitted = fit_workloads(profile, self._baseline)
        scripts, omitted_scripts = fit_scripts(profile, self._baseline)
        self._omitted = [*omitted, *omitted_scripts]
        names = [each.name for each in workloads] + [
            step.workload or each.name for each in scripts for step in each.requests
        ]
        self._planned = Planned(self._now(), self._omitted, workloads=names)
        self._history.append(self._planned)
        self._recipe = replace(first_recipe(profile, self._baseline), workloads=workloads, scripts=scripts)
        rounds.target.status.messages += models_notes(profile, self._baseline) + size_notes(profile, self._baseline)
        self._began = self._now()
        self._seconds = profile.load.duration or (inf if profile.load.requests else DEFAULT_S.get(profile.mode, inf))
        if profile.mode == "load" and workloads:
            self._seconds = schedule.duration_s(profile.load)
        self.alive = True
        """False once the server is down for good."""
        self._hunter: hunt.Hunter | None = None
        self._repeated = 0
        self._usable: list[str] = []

    async def run(self) -> None:
        mode, recipe = self._profile.mode, self._recipe
        if not self._generates:
            self._history.append(WitnessesLeftOut(self._now(), "the run has no model that generates text"))
        elif self._profile.probes and (recipe.workloads or mode != "load"):
            await self._prepare_witnesses(min(self._seconds, self._seconds_for_requests))
            self._began = self._now()
        self._rounds.target.status.done_share = self._done_share
        if mode == "load":
            self._require_load()
        if mode == "hunt":
            self._rounds.idle.budget = IdleBudget(self._now, self._seconds)
            await self._hunt(until=self._began + self._seconds)
            self.alive = self.alive and await self._rounds.check_once_more()
            self._rounds.idle.late.finish()
            self._plan_ingredients(is_final=True)
        elif mode == "nightly":
            await self._night()
        elif recipe.workloads:
            await self._load()
        else:
            await self._scripts()
        await self._explain_memory()

    def _baseline_to_plan_by(self) -> Baseline:
        return self._rounds.idle.late.baseline_to_plan_by()

    async def _prepare_witnesses(self, seconds: float) -> None:
        await self._rounds.idle.witnesses.prepare(seconds)

    def _require_load(self) -> None:
        if not (self._recipe.workloads or self._recipe.scripts):
            raise InconclusiveError("the server refuses all that this profile sends: " + "; ".join(self._omitted))

    @property
    def _generates(self) -> bool:
        """Witnesses and cancel probes need a model that generates text."""
        return APIS[self._baseline.api].generates

    @property
    def _seconds_left(self) -> float:
        return self._began + self._seconds - self._now()

    @property
    def _seconds_for_requests(self) -> float:
        """A rough guess at how long a load takes that ends after a count of requests."""
        load, baseline = self._profile.load, self._baseline
        reply_s = baseline.ttft_s + _USUAL_REPLY_TOKENS * baseline.gap_s
        per_s = schedule.peak(load) / (1 if schedule.is_open(load) else reply_s)
        return load.requests / per_s if load.requests and per_s else inf

    @property
    def _requests_left(self) -> int | None:
        requests = self._profile.load.requests
        return requests and max(0, requests - self._rounds.figures.total.sent)

    def _goes_on(self) -> bool:
        found = self._profile.hunt.stop_on_first and any(each.severity == "error" for each in self._judge.findings())
        return self.alive and self._seconds_left > 0.2 and self._requests_left != 0 and not found

    def _done_share(self) -> tuple[float | None, float | None]:
        spent = self._now() - self._began
        shares = [spent / self._seconds] if isfinite(self._seconds) else []
        shares += [self._rounds.figures.total.sent / requests] if (requests := self._profile.load.requests) else []
        share = min(1.0, max(shares)) if shares else None
        return share, spent * (1 - share) / share if share else None

    async def _round(self, recipe: Recipe, *, probes_cancels: bool = False) -> Played:
        probes_cancels = probes_cancels and self._generates and bool(self._profile.chaos.cancel)
        played = await self._rounds.play(recipe, probes_cancels=probes_cancels)
        self.alive = played.can_go_on
        return played

    def _next(self, recipe: Recipe, seconds: float) -> Recipe:
        """The recipe with requests of its own, for at most this long."""
        load = replace(recipe.load, duration=seconds if isfinite(seconds) else None, requests=self._requests_left)
        return replace(recipe, scope=self._history.view.round.number + 1, load=load)

    async def _load(self) -> None:
        recipe = self._recipe
        while True:
            played = await self._round(recipe, probes_cancels=True)
            if played.outage is None or not self._goes_on():
                return
            recipe = self._next(recipe, self._seconds_left)

    async def _scripts(self) -> None:
        """Each repeat is a round, so that damage is pinned to it. With a duration or a count, they go round again."""
        load = self._profile.load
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
        if self._hunter is None:
            self._plan_ingredients()
            if not set(KINDS).intersection(self._usable):
                raise InconclusiveError("hunt.exclude leaves no kind of request that this server takes")
            base = replace(self._recipe, scripts=[], baseline=self._baseline_to_plan_by())
            self._hunter = hunt.Hunter(base, self._profile, self._usable, self._rounds.figures.pairs, self._round_s)
        while self._goes_on() and (left_s := until - self._now()) > LAST_ROUND_S:
            # A round too short for any reply to end would judge nothing.
            seconds = min(max(left_s, self._hunter.round_s / 2), self._seconds_left)
            self._plan_ingredients()
            recipe = self._beside_trials(self._hunter.next(self._history.view.round.number + 1, seconds))
            counts = {finding.id: finding.count for finding in self._judge.findings()}
            played = await self._round(self._next(recipe, schedule.duration_s(recipe.load)), probes_cancels=True)
            may_repeat = self._repeated < _REPEATED_FOR_WITNESSES and not self._has("corruption")
            if may_repeat and self._judge.question(DoesItNeedThisRound):
                self._repeated += 1
                self._hunter.pursue(recipe.ingredients)
            self._hunter.learn(recipe, self._suspects(counts, played))
            for finding in self._judge.blame.controls.undecided():
                if counts.get(finding.id, 0) < finding.count < _PURSUED_UP_TO:
                    self._hunter.pursue(finding.ingredients)

    def _has(self, code: str) -> bool:
        return any(each.code == code and each.severity == "error" for each in self._judge.findings())

    @property
    def _round_s(self) -> float:
        return hunt.round_seconds(self._baseline, min(self._seconds, 36_000) if isfinite(self._seconds) else 600)

    def _plan_ingredients(self, *, is_final: bool = False) -> None:
        """An ingredient that waits for a feature's trial is listed as left out only when the hunt is over."""
        late = self._rounds.idle.late
        omitted = hunt.omissions(self._profile, self._baseline_to_plan_by(), self._round_s)
        usable = [name for name in INGREDIENTS if name not in omitted]
        if is_final or usable != self._usable:
            waiting = {name for name, each in INGREDIENTS.items() if late.untried.intersection(each.needs)}
            lines = [f"{name}: {why}" for name, why in omitted.items() if is_final or name not in waiting]
            self._rounds.figures.run.ingredients = self._usable = usable
            if self._hunter:
                self._hunter.allow(usable)
            self._history.append(Planned(self._now(), lines, usable))

    def _beside_trials(self, recipe: Recipe) -> Recipe:
        """The round with all that has been learnt so far. While trials go on, it leaves them room under the cap."""
        late, load = self._rounds.idle.late, recipe.load
        if late.is_running and load.concurrency:
            per_client = 2 if any(INGREDIENTS[name].overlaps for name in recipe.ingredients) else 1
            room = (self._profile.hunt.max_concurrency - late_features.MOST_AT_ONCE) // per_client
            load = replace(load, concurrency=min(load.concurrency, room))
        return replace(recipe, baseline=self._baseline_to_plan_by(), load=load)

    def _suspects(self, counts: dict[str, int], played: Played) -> list[list[str]]:
        """For each error of the last round, the ingredients that it may be owed to."""
        errors = [
            each for each in self._judge.findings() if each.severity == "error" and each.count > counts.get(each.id, 0)
        ]
        suspects = [finding.ingredients for finding in errors if finding.out_of and finding.ingredients]
        if played.outage and played.outage.traffic:
            at = played.outage.at
            around = [request.op.tags for request in played.outage.traffic if (request.row.end or at) > at - 1]
            suspects.append([tag for tags in around for tag in tags])
        return suspects

    async def _night(self) -> None:
        """Cycles of a fixed reference load, the profile's mix and a hunt. Trends compare the references alone."""
        seconds = self._seconds if isfinite(self._seconds) else DEFAULT_S["nightly"]
        shortest_s = max(_CYCLE_S, 4 * hunt.round_seconds(self._baseline, seconds))
        cycle_s = seconds / min(max(seconds // shortest_s, _CYCLES[0]), _CYCLES[1])
        cycles = 0
        while self._goes_on():
            await self._round(self._reference(cycle_s * _REFERENCE_SHARE))
            cycles += 1
            # The end of the night goes to the repeats that explain a growth of memory.
            is_late = self._now() - self._began > (1 - repeats.SHARE_OF_RUN) * seconds
            if is_late and self._judge.question(IsItALeak):
                return
            end = self._began + cycles * cycle_s
            # Short cycles have room for only one of the two.
            turns = ("mix", "hunt") if cycle_s > 6 * _CYCLE_S else ("mix",) if cycles % 2 else ("hunt",)
            if "mix" in turns and self._recipe.workloads and self._goes_on():
                mix_s = max(cycle_s / 10, (end - self._now()) / len(turns) * 0.8)
                await self._round(self._next(self._recipe, min(mix_s, self._seconds_left)), probes_cancels=True)
            if "hunt" in turns:
                await self._hunt(until=max(end - cycle_s / 10, self._now() + cycle_s / 10))
            if cycles < _CYCLES[0] and self._seconds_left < cycle_s:
                self._seconds = min(self._now() - self._began + cycle_s, (1 + _OVERTIME) * seconds)

    async def _explain_memory(self) -> None:
        """If memory has kept growing, see whether it goes on under requests that the server has seen before."""
        question = self._judge.question(IsItALeak)
        if question is None:
            return
        load = self._recipe if self._recipe.workloads else self._reference(0)
        recipe = repeats.recipe(load, self._rounds.figures.total.sent, question.bytes_per_request)
        for _ in range(repeats.ROUNDS):
            left = self._requests_left
            if not self.alive or (left is not None and left < (recipe.load.requests or 0)):
                return
            await self._round(recipe)

    def _reference(self, seconds: float) -> Recipe:
        """The same requests every time, streamed, and nobody leaves."""
        load = self._profile.load
        clients = 8 if schedule.is_open(load) else int(schedule.peak(load))
        same = Workload("chat", name="reference", stream=1, max_tokens=(48, 48), prompt_tokens=(16, 16))
        return replace(
            self._recipe,
            scope=_REFERENCE_SCOPE,
            kind="reference",
            label="reference",
            workloads=[replace(same, api=self._baseline.api) if self._generates else replace(same, kind="embeddings")],
            scripts=[],
            load=Load(duration=seconds, concurrency=clients, requests=self._requests_left),
            chaos=Chaos(cancel=0),
        )
