"""`run --against`: each round goes to the new server and to the old one, in turn, so that drift cancels out."""

from collections.abc import Callable
from math import ceil, isfinite

from msgspec.structs import replace

from loadchaos.campaigns.campaign import USUAL_REPLY_TOKENS, Campaign, Mode
from loadchaos.campaigns.rounds import Played, Rounds
from loadchaos.checks.budget import IdleBudget
from loadchaos.compare import logprob_shift, paired, same_server
from loadchaos.data.baseline import Baseline
from loadchaos.data.errors import InconclusiveError
from loadchaos.data.finding import Finding
from loadchaos.data.op import Op
from loadchaos.data.profile import Chaos, Load, Script
from loadchaos.data.upgrade import Recheck, Upgrade
from loadchaos.judge import identity
from loadchaos.target import recovery
from loadchaos.traffic import common, script
from loadchaos.traffic.recipe import Recipe

_PAIRS, _LEAST_PAIRS, _LONGEST_SLICE_S = 10, 4, 30.0
_MOST_TRIALS, _MOST_RECHECKS = 8, 6
_LEAST_RECHECKS_S = 60.0
"""All rechecks together may take as long as the run did, or this long. An error that is left over stays unconfirmed."""
_REPLAYED_S = 10.0
"""Of a finding's traffic, at most this much from before it is sent again."""


class PairedCampaign(Campaign):
    """The new server's findings steer a hunt, and its rounds are planned for what both servers take."""

    def __init__(self, new: Rounds, old: Rounds, show_side: Callable[[Rounds], None], result: Upgrade) -> None:
        self._old, self._show_side, self._result = old, show_side, result
        self._is_up = {new: True, old: True}
        super().__init__(new)
        old.history.append(replace(self._planned, at=old.history.now()))

    def baseline_to_plan_by(self) -> Baseline:
        return common.common(self.rounds.target.baseline, self._old.target.baseline)

    async def _compute_references(self, seconds: float) -> None:
        for side in self.rounds, self._old:
            self._show_side(side)
            await side.idle.verifier.witnesses.prepare(seconds / 2)
        self._result.shift = await logprob_shift.measure(self.rounds.target, self._old.target)

    async def run(self, mode: Mode) -> None:
        await same_server.refuse_one_server(self.rounds.target, self._old.target)
        self._old.target.status.done_share = self.done_share
        if self.profile.mode == "hunt":
            self._old.idle.budget = IdleBudget(self._old.history.now, self.seconds)
        await super().run(mode)
        if self._is_up[self._old] and self.profile.mode == "hunt":
            self._is_up[self._old] = await self._old.check_once_more()
        await self._recheck_errors()

    def is_up(self, side: Rounds) -> bool:
        return self._is_up[side]

    async def play(self, recipe: Recipe, *, probes_cancels: bool = False) -> Played:
        """Each server goes first in every other pair, so that a steady drift favours neither."""
        sides, played = [self.rounds, self._old], dict[Rounds, Played]()
        probes_cancels = probes_cancels and self.may_probe_cancels()
        for side in sides[:: 1 if self._result.pairs % 2 else -1]:
            played[side] = await self._play_on(side, recipe, probes_cancels=probes_cancels)
        self._result.pairs += 1
        self.alive = all(self._is_up.values())
        return played[self.rounds]

    async def _play_on(self, side: Rounds, recipe: Recipe, *, probes_cancels: bool = False) -> Played:
        self._show_side(side)
        marks = common.common_marks(*(each.idle.verifier.marks_for(recipe) for each in self._is_up))
        own = common.for_side(replace(recipe, marks=marks), side.target.baseline, side.target.profile.target)
        played = await side.play(own, probes_cancels=probes_cancels)
        self._is_up[side] = played.can_go_on
        return played

    async def play_the_load(self) -> None:
        """The profile's load, in short slices. Cancel probes follow the last, since an orphan would slow later ones."""
        load, baseline, seconds = self.recipe.load, self.baseline, self.seconds
        reply_s = baseline.ttft_s + USUAL_REPLY_TOKENS * baseline.gap_s
        slice_s = min(max(seconds / _PAIRS / 2.5, 2 * reply_s), _LONGEST_SLICE_S, seconds / _LEAST_PAIRS / 2)
        for side in self._is_up if isfinite(seconds) else ():
            side.idle.budget = IdleBudget(side.history.now, seconds)
        while self.alive and self.requests_left != 0:
            began, left, share = self.now(), self.requests_left, self.done_share()[0] or 0
            requests = left and min(left, ceil((load.requests or 0) / _LEAST_PAIRS / 1.5))
            is_last = left == requests if left else self.seconds_left < 3 * slice_s
            is_last &= bool(left) or self._result.pairs + 1 >= _LEAST_PAIRS
            is_last |= self.seconds_left < -seconds
            part = common.slice_of(load, share, slice_s, requests)
            await self.play(
                replace(self.recipe, scope=self.history.view.round.number + 1, load=part), probes_cancels=is_last
            )
            if is_last or self.now() == began:
                return

    async def _recheck_errors(self) -> None:
        """A rare error of the new server may be one that both have, and two crashes that look alike may not."""
        new, old = self.rounds, self._old
        chances = paired.Chances(
            old.figures.total.sent, new.figures.total.sent, old.history.judge.coverage(), new.history.judge.coverage()
        )
        done: set[tuple[str, str]] = set()
        deadline = self.now() + max(_LEAST_RECHECKS_S, self.now())
        while len(done) < _MOST_RECHECKS and self.now() < deadline and await self._is_back(old):
            # One recheck may settle other errors too, so the two sides are paired anew after each.
            pairs = identity.paired(new.history.judge.findings(), old.history.judge.findings())
            undecided = (pair.new for pair in pairs if pair.new and paired.needs_recheck(pair, chances))
            finding = next((error for error in undecided if (error.code, error.cause) not in done), None)
            if finding is None:
                return
            done.add((finding.code, finding.cause))
            await self._recheck(finding, deadline)

    @staticmethod
    def _count(side: Rounds, finding: Finding) -> int:
        findings = side.history.judge.findings()
        found = identity.faults(findings) + identity.logged_faults(findings)
        return sum(each.count for each in found if identity.may_be_same(each, finding))

    async def _recheck(self, finding: Finding, deadline: float) -> None:
        """Larger parts of its traffic are tried until one shows it, and that one is repeated."""
        new, old, recheck = self.rounds, self._old, Recheck(finding.code, finding.cause)
        self._result.rechecks.append(recheck)
        lately = [each for each in finding.traffic if (each.row.end or finding.at) > finding.at - _REPLAYED_S]
        finding = replace(finding, traffic=lately or finding.traffic[-1:])
        whole = script.steps_of(finding, new.target.baseline.model)
        parts = [*script.suspects(finding, whole), whole] if await self._is_back(new) else [whole]
        for _ in range(_MOST_TRIALS):
            if self.now() >= deadline:
                break
            if await self._is_back(new):
                has_shown = await self._shows(new, parts[0], finding)
                recheck.on_new = recheck.on_new[0] + has_shown, recheck.on_new[1] + 1
                if not recheck.on_new[0] and len(parts) > 1:
                    del parts[0]
                    continue
            recheck.on_old = recheck.on_old[0] + await self._shows(old, parts[0], finding), recheck.on_old[1] + 1
            is_decided = recheck.on_old[0] or recheck.on_new[0] >= paired.RECURRENCES or not self._is_up[old]
            if is_decided or (not recheck.on_new[1] and recheck.on_old[1] >= paired.CLEAN_TRIALS):
                break
        await self._is_back(new)

    async def _is_back(self, side: Rounds) -> bool:
        """The restarts for these trials are not among those that `max_restarts` allows."""
        if not self._is_up[side] and side.target.process.can_restart:
            try:
                await recovery.restart(side.target, side.history)
            except InconclusiveError:
                return False
            self._is_up[side] = True
        return self._is_up[side]

    async def _shows(self, side: Rounds, steps: list[Op], finding: Finding) -> bool:
        before, label = self._count(side, finding), f"the traffic of {finding.id} again"
        side.idle.budget = IdleBudget(side.history.now)
        recipe = replace(self.recipe, kind="recheck", label=label, workloads=[], load=Load(), chaos=Chaos())
        await self._play_on(side, replace(recipe, scripts=[Script(steps, "recheck")]))
        return self._count(side, finding) > before
