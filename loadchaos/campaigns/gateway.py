"""The rounds of a gateway's test. Those that may open a circuit breaker come last."""

import trio
from msgspec.structs import replace

from loadchaos.campaigns.rounds import Rounds
from loadchaos.data.events import Serving
from loadchaos.data.exchange import answered
from loadchaos.gateway import plan
from loadchaos.gateway.baseline import wait_for_route
from loadchaos.gateway.whole_run import Gateway
from loadchaos.judge.causes import BREAKER
from loadchaos.traffic.recipe import Sweep, first_recipe

_DEFAULT_S = 120.0
_LATENCY_SHARE, _LATENCY_S = 0.04, (1.0, 20.0)
_MIX_SHARE, _MIX_S = 1 / 12, (1.0, 60.0)
_LAST_ROUNDS_SHARE = 0.1


def _within(seconds: float, limits: tuple[float, float]) -> float:
    return min(max(seconds, limits[0]), limits[1])


class GatewayCampaign:
    """Each case is sent once, however short the duration. Random mixes of them fill the rest."""

    def __init__(self, rounds: Rounds) -> None:
        self._rounds, self._history, self._check = rounds, rounds.history, rounds.history.judge.find_check(Gateway)
        self._profile, self._baseline = rounds.target.profile, rounds.target.baseline
        self._seconds, self._began = self._profile.load.duration or _DEFAULT_S, rounds.history.now()
        self.alive = True

    async def run(self) -> None:
        profile, baseline = self._profile, self._baseline
        self._rounds.target.status.done_share = lambda: (min(1, self._spent_s / self._seconds), None)
        await self._play(plan.crowd(profile, baseline))
        await self._sweep("requests and replies", plan.sweep(profile, baseline, "request", "reply"))
        for each in plan.latency(profile, baseline, _within(_LATENCY_SHARE * self._seconds, _LATENCY_S)):
            await self._play(each)
        await self._sweep("cancels", plan.sweep(profile, baseline, "cancel"))
        await self._sweep("failures", plan.sweep(profile, baseline, "failure"))
        mix = plan.mix(profile, baseline, _within(_MIX_SHARE * self._seconds, _MIX_S))
        while mix.sweep and self._may_send and self._spent_s < (1 - _LAST_ROUNDS_SHARE) * self._seconds:
            await self._play(mix)
        await self._play(plan.crowd(profile, baseline))
        if self._check.recount_in_s and self._may_send:
            self._rounds.target.status.phase = "resting, since the gateway serves fewer at once than at the start"
            await trio.sleep(self._check.recount_in_s)
            await self._play(plan.crowd(profile, baseline))
        if not {plan.OUTAGE, "failure", "500"}.intersection(profile.upstream.exclude):
            await self._play(plan.outage(baseline))

    @property
    def _spent_s(self) -> float:
        return self._history.now() - self._began

    @property
    def _requests_left(self) -> int | None:
        requests = self._profile.load.requests
        return requests and max(0, requests - self._rounds.figures.total.sent)

    @property
    def _may_send(self) -> bool:
        return self.alive and self._requests_left != 0

    async def _sweep(self, label: str, entries: Sweep) -> None:
        """The cases that a breaker or a rate limit kept from the upstream get one more chance."""
        shed = self._rounds.figures.total.shed
        await self._play(plan.once_each(label, entries, self._profile, self._baseline))
        if self._rounds.figures.total.shed > shed:
            missed = [each for each in entries if each[:2] not in self._check.tried]
            await self._play(plan.once_each(label, missed, self._profile, self._baseline))

    async def _play(self, planned: plan.Planned) -> None:
        load, left, history = planned.load, self._requests_left, self._history
        if not (planned.sweep and self._may_send) or (
            planned.label == plan.CROWD and (load.requests or 0) > (left or 1e9)
        ):
            return
        planned = planned._replace(load=replace(load, requests=min(filter(None, (load.requests, left)), default=None)))
        base, scope = first_recipe(self._profile, self._baseline), history.view.round.number + 1
        recipe = plan.recipe_of(base, planned, scope, plan.forwarding_s(self._check.figures.added.values()))
        played = await self._rounds.play(recipe, recover=planned.label != plan.OUTAGE)
        self.alive = played.can_go_on
        is_breaker = played.outage is not None and played.outage.symptom.cause == BREAKER
        if is_breaker and not self.alive and planned.label != plan.OUTAGE:
            self.alive = answered(await wait_for_route(self._rounds.target))
            if self.alive:
                history.append(Serving(history.now()))
