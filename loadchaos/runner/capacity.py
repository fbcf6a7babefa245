"""The rounds of a search for capacity: the search, an overload, and the recovery from it."""

from msgspec.structs import replace

from loadchaos.data.profile import Load
from loadchaos.experiments.budget import IdleBudget
from loadchaos.plan import capacity as plan
from loadchaos.runner.campaign import Campaign

_DEFAULT_S = 600.0
_STAGES = 13
"""A stage takes this part of the duration. Two go to the start, and about two and a half to the end."""
_LEAST_STEPS = 5
_CLIENTS, _OVERLOAD, _RECOVERY = 32, 2.0, 0.5


class CapacityCampaign(Campaign):
    async def run(self) -> None:
        self._require_load()
        self._seconds = self._profile.load.duration or _DEFAULT_S
        self._rounds.target.status.done_share = self._done_share
        self._rounds.idle.budget = IdleBudget(self._now, self._seconds)
        stage_s, check = self._seconds / _STAGES, self._history.judge.stages
        # A cold server compiles grammars and kernels, which would pass for its idle speed if that were measured first.
        await self._stage(plan.SATURATED, Load(stage_s / 2, concurrency=self._clients(stage_s / 2)))
        await self._stage(plan.IDLE, Load(stage_s, concurrency=1))
        steps = 0
        while self._may_send and (steps < _LEAST_STEPS or self._seconds_left > 3 * stage_s):
            if (rate := plan.next_rate(check.stages)) is None:
                break
            await self._stage(plan.SEARCH, self._open_loop(rate, stage_s))
            steps += 1
        if (found := check.capacity) and found.rate:
            await self._stage(plan.OVERLOAD, self._open_loop(_OVERLOAD * found.rate, stage_s / 2))
            for _ in range(2):
                await self._stage(plan.RECOVERY, self._open_loop(_RECOVERY * found.rate, stage_s))
                if not check.stages[-1].missed:
                    break
        self.alive = self.alive and await self._rounds.check_once_more()

    @property
    def _may_send(self) -> bool:
        return self.alive and self._requests_left != 0

    def _clients(self, seconds: float) -> int:
        """Enough to fill the server, and few enough that a slow one answers each of them in the time."""
        baseline = self._baseline
        affordable = int(seconds / (baseline.ttft_s + 16 * baseline.gap_s))
        return max(2, min(self._profile.load.concurrency or 2 * baseline.slots or _CLIENTS, affordable))

    def _open_loop(self, rate: float, seconds: float) -> Load:
        return replace(self._profile.load, duration=seconds, rate=rate, concurrency=None, stages=[])

    async def _stage(self, label: str, load: Load) -> None:
        if self._may_send:
            await self._round(self._next(replace(self._recipe, label=label, load=load, scripts=[]), load.duration or 0))
