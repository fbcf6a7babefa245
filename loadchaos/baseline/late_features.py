"""The features that did not fit a hunt's baseline are tried beside its first rounds.

Trials go out only while a load is being played, and what they show enters the history between rounds, so that the
baseline never changes during a load. A feature that fails or has no effect beside the load is in doubt, since a fault
that needs neighbours would look the same. It is tried again on the idle server when there is time.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any

import trio
from msgspec.structs import replace

from loadchaos.apis import promises_of
from loadchaos.baseline import features
from loadchaos.baseline.learner import Learner
from loadchaos.baseline.trials import OutOfTimeError, Trials, is_failure
from loadchaos.data.baseline import Baseline, Feature, Habit
from loadchaos.data.events import Event, FeatureTried, Probed
from loadchaos.data.exchange import Exchange
from loadchaos.data.op import Op
from loadchaos.data.profile import Profile
from loadchaos.drive.pool.pool import WorkerPool
from loadchaos.judge.feature_verdicts import NO_EFFECT, Verdict, verdict_on
from loadchaos.judge.history import History
from loadchaos.target.target import Target
from loadchaos.traffic.features import FEATURES, trial
from loadchaos.traffic.ingredients import KINDS
from loadchaos.traffic.per_api import unqualified

_OWN_LANES, _AT_ONCE_IN_A_LANE = ("bad-json", "bad-tool-call"), 2
"""Features with these codes build on each other, so they are tried in turn. All the others make a third lane."""
MOST_AT_ONCE = (len(_OWN_LANES) + 1) * _AT_ONCE_IN_A_LANE
_TRIES_BESIDE_LOAD = 2
_POLL_S = 0.05
_LONGEST_WAIT_S = 4.0
"""When the server is needed idle, trials that go on for longer than this are left."""
_UNTRIED = Feature("absent", "there was no time to try the feature that it needs; give the run a longer --duration")


def may_try_beside_load(profile: Profile) -> bool:
    """Only a hunt can start without features: if it may send plain requests, and its cap leaves room for trials."""
    if profile.chaos.actions:
        return False  # A trial that an action cuts would be taken for a feature that the server cannot serve.
    has_plain = any(not kind.needs and name not in profile.hunt.exclude for name, kind in KINDS.items())
    return profile.mode == "hunt" and has_plain and profile.hunt.max_concurrency >= 2 * MOST_AT_ONCE


class _DisturbedError(Exception):
    """A trial failed, and the load may be the reason."""


class _LearnerBesideLoad(Learner):
    """It keeps what it learns until `publish`, so that the workers and the judge have one baseline in each round."""

    def __init__(self, target: Target, history: History, pool: WorkerPool) -> None:
        super().__init__(target, history, target.baseline.model)
        self._pool = pool
        self._fields: dict[str, Any] = {}
        self._habits: set[Habit] = set()
        self._verdicts: dict[str, Feature] = {}
        self._unpublished: list[Callable[[], None]] = []
        """They are done in order, so that the judge weighs each feature's trials with what was known at their end."""
        self.is_held = False
        self.batches: set[trio.CancelScope] = set()
        """The sets of trials that are under way. One that is cancelled is sent again beside the next load."""

    @property
    def baseline(self) -> Baseline:
        known = self.target.baseline
        return replace(
            known, **self._fields, features=known.features | self._verdicts, habits=known.habits | self._habits
        )

    @property
    def at_once(self) -> int:
        return min(_AT_ONCE_IN_A_LANE, super().at_once)

    def learn(self, *habits: Habit, **fields: Any) -> None:
        self._habits.update(habits)
        self._fields |= fields
        self._unpublished.append(partial(self.target.learn, *habits, **fields))

    def record(self, event: Event) -> None:
        if isinstance(event, FeatureTried):
            verdict = verdict_on(event, self.baseline)
            if verdict:
                self._verdicts[event.name] = verdict
        self._unpublished.append(lambda: self.history.append(replace(event, at=self.history.now())))

    def add_canary(self, op: Op, answer: str = "") -> None:
        self._unpublished.append(partial(super().add_canary, op, answer))

    def publish(self) -> None:
        for enter in self._unpublished:
            enter()
        self._fields, self._habits, self._verdicts, self._unpublished = {}, set(), {}, []

    async def _ask_beside_a_load(self, ops: list[Op]) -> list[Exchange]:
        judge = self.history.judge
        while True:
            while not self._pool.playing or self.is_held or self._pool.is_paused or judge.is_down:
                await trio.sleep(_POLL_S)
            with trio.CancelScope() as batch:
                self.batches.add(batch)
                try:
                    return await super().ask_together(ops)
                finally:
                    self.batches.remove(batch)

    async def ask_together(self, ops: list[Op]) -> list[Exchange]:
        exchanges = await self._ask_beside_a_load(ops)
        failures = list(filter(is_failure, exchanges))
        if failures:
            # The round finds out whether the server has died, and these are then among its casualties.
            for failure in failures:
                self.history.append(Probed(self.history.now(), failure))
            raise _DisturbedError
        return exchanges


class LateFeatures:
    def __init__(self, target: Target, history: History, pool: WorkerPool, names: list[str]) -> None:
        self._target, self._history, self._pool = target, history, pool
        self._learner = _LearnerBesideLoad(target, history, pool)
        self._open = {name: Trials(self._learner, name, inf) for name in names}
        """The features that have no final result, each with its latest trials."""
        self._doubtful: list[str] = []
        """These failed or had no effect beside the load. A fault that needs neighbours would look the same."""
        self._scope = trio.CancelScope()
        self.is_running = bool(names)

    @property
    def untried(self) -> set[str]:
        return self._open.keys() - self._target.baseline.features.keys()

    @property
    def has_doubts(self) -> bool:
        return bool(self._doubtful)

    @property
    def quiet_in_s(self) -> float:
        """About how long the trials under way may go on. Only a model's reasoning makes that long."""
        baseline = self._target.baseline
        return baseline.reasoning_tokens / 2 * baseline.gap_s if self._learner.batches else 0

    def baseline_to_plan_by(self) -> Baseline:
        """The server may refuse a feature that has not been tried, so the load does without it for now."""
        baseline = self._target.baseline
        return replace(baseline, features=baseline.features | dict.fromkeys(self.untried, _UNTRIED))

    async def run(self) -> None:
        """Trials start only while a load is being played."""
        lanes: defaultdict[str, list[str]] = defaultdict(list)
        for name in self._open:
            code = FEATURES[unqualified(name)[0]].code
            lanes[code if code in _OWN_LANES else ""].append(name)
        lanes[""].sort(key=self._waits_for_reasoning)
        with self._scope:
            async with trio.open_nursery() as nursery:
                for names in lanes.values():
                    nursery.start_soon(self._try_in_turn, names)
        self.is_running = False

    def _waits_for_reasoning(self, key: str) -> bool:
        baseline = self._target.baseline
        op, _ = trial(unqualified(key)[0], 0, baseline)
        return 0 < baseline.reasoning_tokens <= (promises_of(op).max_tokens or 0)

    async def _try_in_turn(self, names: list[str]) -> None:
        for name in names:
            verdict = await self._try(name)
            if verdict is None:
                self._doubtful.append(name)
            elif verdict.feature == NO_EFFECT:
                self._doubtful.append(name)
                self._open[name].record(is_in_doubt=True)
            else:
                features.conclude(self._open.pop(name))

    async def _try(self, name: str) -> Verdict | None:
        """None if a trial failed each time."""
        for _ in range(_TRIES_BESIDE_LOAD):
            self._open[name] = Trials(self._learner, name, inf)
            with suppress(_DisturbedError):
                return await features.send_trials(self._open[name])
        return None

    def publish(self) -> None:
        """Enter what has been learnt in the history. It must not be called during a load."""
        self._learner.publish()

    async def wait_until_quiet(self) -> None:
        for batch in self._learner.batches:
            batch.deadline = trio.current_time() + _LONGEST_WAIT_S
        while self._learner.batches:
            await trio.sleep(_POLL_S)
        self.publish()

    def hold(self, is_held: bool) -> None:
        """While they are held, no trial is open. Those that were are sent again afterwards."""
        self._learner.is_held = is_held
        if is_held:
            for batch in self._learner.batches:
                batch.cancel()

    def stop(self) -> None:
        """Leave the trials that are under way."""
        self._scope.cancel()
        self.is_running = False

    async def settle_a_doubt(self, deadline: float) -> None:
        """Try one feature again on the idle server. One that has no result at all goes first."""
        name = min(self._doubtful, key=lambda name: name not in self.untried)
        self._doubtful.remove(name)
        learner = Learner(self._target, self._history, self._learner.model)
        trials, earlier = Trials(learner, name, deadline, may_be_put_off=True), self._open.pop(name)
        try:
            await features.learn_alone(trials, self._pool)
        except OutOfTimeError:
            self._open[name] = earlier

    def finish(self) -> None:
        """Every feature that is still open is entered with what is known of it, which may be nothing."""
        self.stop()
        for trials in self._open.values():
            features.conclude(trials)
        self.publish()
