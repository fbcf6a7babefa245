"""The script of a corruption. A wrong reply shows only beside a right one, so the script computes its own reference."""

from collections.abc import Iterator
from itertools import pairwise
from statistics import median
from typing import cast, get_args

from msgspec.structs import replace

from loadchaos import apis
from loadchaos.data.errors import UsageError
from loadchaos.data.finding import Finding, SentOp
from loadchaos.data.op import Cue, Expect, Op, Same
from loadchaos.judge import noise
from loadchaos.judge.deviation import deviation
from loadchaos.judge.relations import RELATIONS
from loadchaos.shrink.action_steps import changes_weights
from loadchaos.shrink.anonymize import without_prompts
from loadchaos.traffic import script

REFERENCE = "reference"
_COPIES = 4
_NEAREST = 3
_LONGEST_PAUSE_S = 0.2
_TAIL = ((1, 0.015), (2, 0.003), (4, 0.0006))
"""Noise has rare large jumps. Of healthy replies, these shares may pass these multiples of the limit."""
_TEXT_NOISE, _MOST_NOISE = 0.3, 0.5
"""Batching alone may change a healthy server's text this often, so only a text that nearly always changes counts."""


class Comparison:
    """The steps here leave the reference out, so that the search cannot drop it. `whole` puts it in."""

    def __init__(self, finding: Finding, model: str) -> None:
        if not (culprit := script.culprit_of(finding)):
            raise UsageError(f"the request that showed {finding.id} was not kept, so there is nothing to compare")
        example, self._finding = finding.examples[0], finding
        reference = example.reference.exchange if example.reference else example.exchange
        same = cast(Same, finding.cause if finding.cause in get_args(Same) else "text")
        within, self._noise = _limit(finding) if same == "logprobs" else (0, _share_of(same))
        recorded = script.steps_of(finding, model)
        self._visits, self._timeline = script.requests_by_name(finding), script.timeline_of(finding)
        self._culprit = self._visits[culprit]
        self._requests = []
        for step in script.requests_in(recorded):
            if step.name == culprit:
                self._requests.append(replace(step, twin="", expect=Expect(same=same, within=within)))
            elif self._visits[step.name].row.key != reference.row.key:
                self._requests.append(replace(step, twin="", expect=replace(step.expect, same="")))
        # New weights rightly change a reply, so none may come between the reference and the step that is compared.
        place = [step.name for step in recorded].index(culprit)
        self._actions = [step for step in recorded[:place] if step.action]
        self._actions += [step for step in recorded[place:] if step.action and not changes_weights(step)]
        self.steps = self._timeline.cued([*self._requests, *self._actions])
        self._checked = next(step for step in self.steps if step.expect.same)
        self._kin = {name for name, visit in self._visits.items() if apis.share_a_cache(visit.op, self._culprit.op)}
        body = script.for_any_model(reference.op, model).body
        alone = Op(body, REFERENCE, reference.op.api, reference.op.headers, all_logprobs=reference.op.all_logprobs)
        self._reference = apis.with_salt_suffix(alone, "-alone")

    def is_frozen(self, step: Op) -> bool:
        """Whether its body must stay as it is, since it is compared or fills the cache for one that is."""
        return bool(step.expect.same) or step.name in self._kin

    def anonymized(self, steps: list[Op]) -> list[Op]:
        """A witness and its kin stay, since loadchaos wrote them. Otherwise the reference changes with its twin."""
        if self._culprit.row.probe:
            return [step if self.is_frozen(step) else without_prompts(step) for step in steps]
        self._reference = without_prompts(self._reference)
        return list(map(without_prompts, steps))

    def noise(self, steps: list[Op]) -> float:
        """The share of sends in which a healthy server may deviate; 0 if no step is compared."""
        return min(_MOST_NOISE, 1 - (1 - self._noise) ** sum(bool(step.expect.same) for step in steps))

    def whole(self, steps: list[Op]) -> list[Op]:
        """The steps with the reference, which has a cache of its own: first, or after the last change of weights."""
        steps = [replace(step, twin=REFERENCE) if step.expect.same else step for step in steps]
        swaps = [place for place, step in enumerate(steps) if changes_weights(step)]
        if not swaps:
            return [self._reference, *_after_reference(steps, Cue())]
        cut = swaps[-1] + 1
        swapped = Cue("end", of=steps[cut - 1].name)
        return [*steps[:cut], replace(self._reference, start=swapped), *_after_reference(steps[cut:], swapped)]

    def suspects(self) -> list[list[Op]]:
        """The scripts to try, the cheapest first. Each leaves out another part of what the wrong reply met."""
        culprit, visits = self._culprit.row, self._visits
        kin = [step for step in self._requests if step.name in self._kin and visits[step.name].row.sent <= culprit.sent]
        kin = kin or [self._checked]
        others = [step for step in self._requests if step not in kin]
        beside = [step for step in others if _overlap(visits[step.name], self._culprit) > 0]
        beside.sort(key=lambda step: -_overlap(visits[step.name], self._culprit))
        cancels = [visit.row.key for visit in self._finding.cancels_before]
        left = [step for key in cancels for step in others if visits[step.name].row.key == key]
        scripts = [
            *self._one_by_one(kin),
            [
                apis.with_salt_suffix(replace(self._checked, name=f"copy{n}", start=Cue()), f"-{n}")
                for n in range(_COPIES)
            ],
            self._as_recorded([*kin[-2:], self._checked, *beside[:_NEAREST], *left[:1]]),
            self._as_recorded([*kin, *beside, *left[:8]]),
            self._as_recorded(self._requests),
        ]
        if self._actions:
            chosen = [kin, [*kin, *beside, *left[:8]], self._requests]
            scripts += [self._timeline.cued([*part, *self._actions], skips_all_idling=True) for part in chosen]
        return [steps for index, steps in enumerate(scripts) if steps not in scripts[:index]]

    def _one_by_one(self, kin: list[Op]) -> Iterator[list[Op]]:
        """Those that share the wrong reply's cache, with no other load. Prefill is then quicker, so cancels move up."""
        chain = [replace(kin[0], start=Cue())]
        for before, step in pairwise(kin):
            pause_s = self._visits[step.name].row.sent - (self._visits[before.name].row.end or 0)
            cue = Cue("end", of=before.name, delay=round(min(_LONGEST_PAUSE_S, max(0, pause_s)), 3))
            chain.append(replace(step, start=cue))
        yield from script.variations(chain).values()
        for _ in range(3):
            yield (chain := list(map(script.earlier, chain)))

    def _as_recorded(self, chosen: list[Op]) -> list[Op]:
        """With their recorded timing, but for the times in which none of them was open."""
        names, steps = {step.name for step in chosen}, list[Op]()
        skipped_s = busy_until = 0.0
        for step in (step for step in self._requests if step.name in names):
            row = self._visits[step.name].row
            skipped_s += max(0, row.sent - busy_until - _LONGEST_PAUSE_S) if steps else row.sent
            busy_until = max(busy_until, row.end or self._finding.at)
            steps.append(replace(step, start=Cue(delay=round(max(0, row.sent - skipped_s), 3))))
        return steps


def _after_reference(steps: list[Op], moment: Cue) -> list[Op]:
    """The reference starts at this moment, so the steps that count from it now count from the reference's end."""
    moved = []
    for step in steps:
        if step.start.of == moment.of:
            step = replace(step, start=Cue("end", of=REFERENCE, delay=step.start.delay))
        moved.append(step)
    return moved


def _overlap(one: SentOp, other: SentOp) -> float:
    ends = (each.row.end or float("inf") for each in (one, other))
    return min(ends) - max(one.row.sent, other.row.sent)


def _limit(finding: Finding) -> tuple[float, float]:
    """The shift that counts, and the share of healthy replies that may pass it.

    A script repeats one prompt, and so may repeat one jump of noise. The limit is therefore raised towards the fault.
    """
    compared = [(each.reference, each.exchange) for each in finding.examples if each.reference]
    limit = max((reference.limit for reference, _ in compared), default=0) or noise.LEAST_LIMIT
    seen = median([deviation(reference.exchange, exchange).shift or 0 for reference, exchange in compared] or [0])
    times = min(_TAIL[-1][0], max(1, seen / 2 / limit))
    return float(f"{times * limit:.3g}"), min(share for multiple, share in _TAIL if multiple <= times)


def _share_of(same: Same) -> float:
    return RELATIONS[same].tolerated or _TEXT_NOISE
