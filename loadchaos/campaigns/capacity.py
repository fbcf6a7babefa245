"""The rounds of a search for capacity: the search, an overload, and the recovery from it."""

from msgspec.structs import replace

from loadchaos.campaigns.campaign import Campaign
from loadchaos.checks.budget import IdleBudget
from loadchaos.data.profile import Load
from loadchaos.data.record import StageUse
from loadchaos.traffic import capacity as plan

_DEFAULT_S = 600.0
_LEAST_STEPS = 5
"""These are taken even if the checks between stages have used up the time. Later ones leave room for the end."""
_LAST_STAGES = 3
_OVERTIME = 0.5
"""Until one rate has held and one has failed there is no result, so the search may take this share more."""
_MARGIN = 1.1
"""A stage ends with its last reply, which may come a little before its time is over."""
_CLIENTS, _OVERLOAD, _RECOVERY = 32, 2.0, 0.5
_MORE_CLIENTS, _MOST_CROWDS, _MOST_CLIENTS = 4, 3, 512
"""A server that is not saturated gets this many times the clients, this often, up to a large engine's batch."""


async def run(campaign: Campaign) -> None:
    await _Search(campaign).run()


class _Search:
    def __init__(self, campaign: Campaign) -> None:
        self._campaign = campaign

    async def run(self) -> None:
        campaign = self._campaign
        campaign.require_load()
        campaign.seconds = campaign.profile.load.duration or _DEFAULT_S
        campaign.start_clock()
        campaign.rounds.idle.budget = IdleBudget(campaign.now, campaign.seconds)
        # A cold server compiles grammars and kernels, which would pass for its idle speed if that were measured first.
        clients = self._clients(self._usual_s / 2)
        await self._stage(plan.SATURATED, Load(self._usual_s / 2, concurrency=clients))
        await self._stage(plan.IDLE, Load(self._usual_s, concurrency=1))
        await self._saturate(clients)
        await self._search()
        found = campaign.judge.measurements().capacity
        if found and found.rate:
            await self._overload(found.rate)
        campaign.alive = campaign.alive and await campaign.rounds.check_once_more()

    async def _saturate(self, clients: int) -> None:
        """More clients, while the server has room to spare. They reach its limit sooner than the search's steps."""
        load = self._campaign.profile.load
        most = min(load.concurrency or _MOST_CLIENTS, load.max_in_flight)
        for _ in range(_MOST_CROWDS):
            if not self._may_send or clients >= most or plan.is_saturated(self._stages):
                return
            clients = min(_MORE_CLIENTS * clients, most)
            await self._stage(plan.SATURATED, Load(self._usual_s / 2, concurrency=clients))

    async def _search(self) -> None:
        steps = 0
        while self._may_send:
            stages = self._stages
            rate = plan.next_rate(stages)
            if rate is None:
                return
            load = self._open_loop(plan.SEARCH, rate)
            seconds = load.duration or 0
            overtime_s = 0 if plan.is_bracketed(stages) else _OVERTIME * self._campaign.seconds
            if seconds > self._usual_s and seconds > self._campaign.seconds_left + overtime_s:
                return
            if steps >= _LEAST_STEPS and self._campaign.seconds_left < _LAST_STAGES * seconds:
                return
            await self._stage(plan.SEARCH, load)
            steps += 1

    async def _overload(self, capacity: float) -> None:
        await self._stage(plan.OVERLOAD, self._open_loop(plan.OVERLOAD, _OVERLOAD * capacity))
        for _ in range(2):
            await self._stage(plan.RECOVERY, self._open_loop(plan.RECOVERY, _RECOVERY * capacity))
            if self._stages[-1].missed == []:
                return

    @property
    def _stages(self) -> list[StageUse]:
        return self._campaign.judge.measurements().stages

    @property
    def _usual_s(self) -> float:
        return self._campaign.seconds / plan.STAGES

    @property
    def _may_send(self) -> bool:
        return self._campaign.alive and self._campaign.requests_left != 0

    def _clients(self, seconds: float) -> int:
        """Enough to fill the server, and few enough that a slow one answers each of them in the time."""
        baseline = self._campaign.baseline
        affordable = int(seconds / (baseline.ttft_s + 16 * baseline.gap_s))
        return max(2, min(self._campaign.profile.load.concurrency or 2 * baseline.slots or _CLIENTS, affordable))

    def _open_loop(self, label: str, rate: float) -> Load:
        """A stage that is long enough to have a verdict."""
        least_s = plan.least_seconds(self._stages, rate, self._campaign.profile.load, label)
        usual_s = self._usual_s / _OVERLOAD if label == plan.OVERLOAD else self._usual_s
        seconds = max(usual_s, _MARGIN * least_s)
        return replace(self._campaign.profile.load, duration=seconds, rate=rate, concurrency=None, stages=[])

    async def _stage(self, label: str, load: Load) -> None:
        if self._may_send:
            recipe = replace(self._campaign.recipe, label=label, load=load, scripts=[], is_even=True)
            await self._campaign.play(self._campaign.next(recipe, load.duration or 0))
