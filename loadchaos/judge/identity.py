"""Is this the same fault? The one answer, for `compare`, `--baseline`, `--against`, `judge`, `replay` and `shrink`.

A finding is known by its code and its cause, as in the ledger. `likeness` compares two findings so, and then tries the
rules for causes that cannot be compared letter for letter: those that say too little, those that were cut short, and
those that hold free text. Two bugs may give one cause, so it then asks whether the two have unrelated triggers, by the
same table (`features.py`) by which the ledger splits a cause within a run. Its answer is "unknown" where the evidence
cannot tell.

`paired` matches all the findings of two runs. It first splits them into faults, since a finding may hold several
causes. `second_fault` tells when a fault is still there, and its cause has gained another that was not split off.
"""

from collections import Counter, defaultdict
from collections.abc import Collection
from itertools import product
from typing import Literal, NamedTuple

from msgspec.structs import replace

from loadchaos.apis import CONVERSING
from loadchaos.data.codes import Code
from loadchaos.data.finding import API, OTHER_CAUSES, QUOTES, WORKLOAD, Finding
from loadchaos.data.redact import PLACEHOLDER
from loadchaos.data.wording import GAP, failure_skeleton, gist
from loadchaos.judge import free_text, splits
from loadchaos.judge.features import AREAS
from loadchaos.judge.free_text import RECURRING
from loadchaos.judge.relations import COMPUTED_WRONGLY
from loadchaos.traffic.per_api import qualified

Likeness = Literal["same", "unknown", "different"]

_UNEXPLAINED = {("crash", "gone"), ("crash", "restarted"), ("orphan", "idle")}
"""These causes say only that it happened, so any other cause of their code may be the same fault seen more closely."""
_WRONG_COMPUTATION = {relation.cause for relation in COMPUTED_WRONGLY}
"""These causes of a corruption say how it showed. One fault gets whichever of them the server lets us read."""
_CHANCE_OF_SPREAD = 0.0005
"""The accepted chance of seeing a second fault under a cause that has only one."""
_CHANCE_OF_DOUBT = 0.05
"""Triggers that differ by less than that, but by more than this, leave it open."""


class Pair(NamedTuple):
    """One fault in two runs. A side is None if that run does not have it."""

    new: Finding | None
    old: Finding | None
    is_certain: bool = True
    """False if the two may just as well be different faults."""


def likeness(one: Finding, other: Finding) -> Likeness:
    if one.code != other.code:
        return "different"
    if one.split and one.cause == other.cause:
        return "same"
    answer = _by_cause(_unsplit(one), _unsplit(other))
    if answer == "different" or one.code not in splits.CODES:
        return answer
    by_trigger = _by_trigger(one, other)
    return answer if by_trigger == "same" else by_trigger


def _by_cause(one: Finding, other: Finding) -> Likeness:
    if one.code == "corruption":
        if _needs_contradict(one, other):
            return "different"
        if one.cause != other.cause and {one.cause, other.cause} <= _WRONG_COMPUTATION:
            return "unknown"
    if one.partial_cause or other.partial_cause:
        answer = _by_partial_causes(one, other)
        if answer:
            return answer
    if OTHER_CAUSES in (one.cause, other.cause):
        # Only causes that stayed rare are forgotten.
        named = [finding for finding in (one, other) if finding.cause != OTHER_CAUSES]
        return "different" if any(finding.count >= RECURRING for finding in named) else "unknown"
    if one.cause == other.cause or _names_workload(one, other) or _names_workload(other, one):
        return "same"
    if _is_part_of(one, other) or _differ_in_a_secret(one.cause, other.cause):
        return "same"
    if _is_a_wording_of(one, other) or _is_a_wording_of(other, one):
        return "unknown"
    if (one.code, one.cause) in _UNEXPLAINED or (other.code, other.cause) in _UNEXPLAINED:
        return "unknown"
    return "unknown" if one.cause_is_logged != other.cause_is_logged else "different"


def may_be_same(one: Finding, other: Finding) -> bool:
    """For a finding whose own traffic was sent again. That traffic speaks for it where the cause cannot."""
    return likeness(one, other) != "different"


def may_be_reworded(finding: Finding, original: Finding, unquoted_cause: str) -> bool:
    """For the original's traffic, sent again with other prompts.

    `unquoted_cause` is the original's plain cause, with a gap for each quote from its prompts.
    """
    if unquoted_cause == original.plain_cause or finding.code != original.code:
        return False
    # A cause is clipped, so what follows a longer quote may be gone from it.
    start = unquoted_cause.partition(GAP)[0].rstrip()
    return finding.plain_cause.startswith(start) and _by_trigger(finding, original) != "different"


def counterpart(finding: Finding, others: list[Finding]) -> Finding | None:
    """The finding as another judgement of the same run has it, where its cause may be worded otherwise."""
    for other in others:
        if (other.code, other.cause) == (finding.code, finding.cause):
            return other
    return next((other for other in others if likeness(finding, other) == "same"), None)


def in_any_workload(finding: Finding) -> Finding:
    """A missed `expect` without the name of its workload, for a replay, whose steps are in none."""
    if finding.code == "slo" and finding.cause.startswith("expect."):
        return replace(finding, cause=finding.cause.partition(" (")[0])
    return finding


def is_blind(finding: Finding) -> bool:
    """Whether two different faults would get this very cause."""
    return finding.code == "hang" or (finding.code == "crash" and not finding.cause_is_logged)


def faults(findings: list[Finding]) -> list[Finding]:
    """The findings, with one for each cause or wording that a finding holds. These have that finding's id."""
    found = []
    for finding in findings:
        if not finding.others:
            found.append(finding)
        for other in finding.others:
            title = f"Among the rare causes: {other.cause}"
            fields = {"cause": other.cause, "severity": other.severity, "count": other.count, "title": title}
            found.append(replace(finding, **fields, probes=0, others=[], traits={}, trigger=[]))
    return found


def logged_faults(findings: list[Finding]) -> list[Finding]:
    """The errors in the log that are evidence for a failure. They tell two bugs with one message apart."""
    found: dict[str, Finding] = {}
    for finding in findings:
        for cause, count in finding.logged.items():
            if cause not in found:
                found[cause] = Finding(
                    finding.id, "server-log", cause, finding.severity, f"{finding.title}; the log says: {cause}", "",
                    "", finding.at, finding.round, count=0, traffic=finding.traffic,
                )  # fmt: skip
            found[cause].count += count
    return list(found.values())


def paired(new: list[Finding], old: list[Finding]) -> list[Pair]:
    """Each fault of the new run with its counterpart, and then those that only the old run has."""
    new_log, old_log = logged_faults(new), logged_faults(old)
    new_faults, old_faults = faults(new), faults(old)
    # The log of one server may not have been read.
    if new_log and old_log:
        new_faults, old_faults = new_faults + new_log, old_faults + old_log
    # An error is preferred to a warning, and a frequent finding to a rare one.
    candidates = sorted(old_faults, key=lambda finding: (finding.severity != "error", -finding.count))
    pairs = [_with_counterpart(finding, candidates) for finding in new_faults]
    settled = {id(side) for pair in pairs if pair.old and pair.is_certain for side in (pair.new, pair.old)}
    free_text_pairs, in_families = [], set()
    for code in free_text.CODES:
        sides = [[fault for fault in side if fault.code == code] for side in (new_faults, old_faults)]
        for family in free_text.families(_wording_counts([*sides[0], *sides[1]])):
            new_members, old_members = (_members(family, side, settled) for side in sides)
            in_families |= {id(member) for member in (*new_members, *old_members)}
            free_text_pairs += _family_pairs(_by_finding(new_members, new), _by_finding(old_members, old))
    pairs = [pair for pair in pairs if id(pair.new) not in in_families]
    matched = in_families | {id(pair.old) for pair in pairs}
    left = [finding for finding in old_faults if id(finding) not in matched]
    return free_text_pairs + pairs + [Pair(None, finding) for finding in left if not _is_still_there(finding, pairs)]


def second_fault(now: Finding, was: Finding) -> str:
    """What shows that a cause of both runs has another fault behind it in the new one; empty if nothing does."""
    if was.trigger and _has_left(was.trigger, now, was):
        return "it now hits a kind of request that it spared"
    quoted = [trait for trait in was.traits if trait.startswith(QUOTES)]
    if len(quoted) == 1 and was.traits[quoted[0]] == was.in_load and _has_left(quoted, now, was):
        return "its message quotes something else now"
    return ""


def _unsplit(finding: Finding) -> Finding:
    return replace(finding, cause=finding.plain_cause, split=None) if finding.split else finding


def _by_trigger(one: Finding, other: Finding) -> Likeness:
    """For two findings with one cause. They are the same unless their triggers say otherwise."""
    for part, whole in (one, other), (other, one):
        logged = {splits.log_mark(cause) for cause in whole.logged}
        if part.split and part.split.logged and logged and part.split.logged not in logged:
            return "different"
    if _is_untagged(one) or _is_untagged(other):
        return "same"
    has_a_part = bool(one.split or other.split)
    if not has_a_part and not (one.trigger and other.trigger):
        return "same"
    chance = max(_chance_of_lacking(one, other), _chance_of_lacking(other, one))
    for part, whole in (one, other), (other, one):
        if part.split and part.split.traits and whole.traits and not _having(_related(part.split.traits), whole):
            # Not one of the other's failures had this trigger, whatever they did have.
            chance = min(chance, _chance_all_new(whole.in_load, whole.in_load, part.in_load))
    if chance < _CHANCE_OF_SPREAD:
        return "different"
    return "unknown" if has_a_part and chance < _CHANCE_OF_DOUBT else "same"


def _is_untagged(finding: Finding) -> bool:
    """The steps of a replay name no ingredients, so their failures say nothing of a trigger."""
    return not finding.ingredients and all(trait.startswith((WORKLOAD, API, QUOTES)) for trait in finding.traits)


def _related(traits: list[str]) -> set[str]:
    return {trait for features in AREAS.values() if not features.keys().isdisjoint(traits) for trait in features}


def _having(traits: Collection[str], finding: Finding) -> int:
    """At most so many of its failures had one of the traits."""
    if finding.traits:
        return min(finding.in_load, sum(finding.traits.get(trait, 0) for trait in traits))
    # Without counts, it is known what all its failures had, and of the rest what its examples show.
    examples = [example.exchange.op for example in finding.examples]
    having = [op for op in examples if any(trait in traits for trait in (API + op.api, *op.tags))]
    if not examples:
        return finding.in_load if any(tag in traits for tag in finding.ingredients) else 0
    return finding.in_load * len(having) // len(examples)


def _chance_of_lacking(finding: Finding, other: Finding) -> float:
    """If all of a finding's failures used one area, the chance that so many of the other's would not."""
    chances = [1.0]
    for features in AREAS.values():
        if finding.traits:
            is_shared = _having(features, finding) == finding.in_load
        else:
            is_shared = any(tag in features for tag in finding.ingredients)
        if is_shared:
            lacking = other.in_load - _having(features, other)
            chances.append(_chance_all_new(lacking, other.in_load, finding.in_load))
    return min(chances)


def _has_left(traits: list[str], now: Finding, was: Finding) -> bool:
    """Every old failure had one of these traits. Do more of the new ones lack them than chance explains?"""
    if not now.traits:
        return False
    lacking = now.in_load - sum(now.traits.get(trait, 0) for trait in traits)
    return lacking > 0 and _chance_all_new(lacking, now.in_load, was.in_load) < _CHANCE_OF_SPREAD


def _chance_all_new(lacking: int, new_count: int, old_count: int) -> float:
    """Fisher's exact test: how often all the failures that lack a trait would fall into the new run."""
    chance = 1.0
    for drawn in range(lacking):
        chance *= (new_count - drawn) / (new_count + old_count - drawn)
        if chance == 0:
            break
    return chance


def _with_counterpart(finding: Finding, others: list[Finding]) -> Pair:
    for other in others:
        if other.cause == finding.cause and likeness(finding, other) == "same":
            return Pair(finding, other)
    alike: dict[Likeness, list[Finding]] = defaultdict(list)
    for other in others:
        alike[likeness(finding, other)].append(other)
    parts = [other for other in alike["same"] if other.split]
    if len(parts) > 1 and not finding.split:
        # Both bugs are still there, and the new run has too few failures to tell them apart.
        return Pair(finding, free_text.summed(parts))
    if alike["same"]:
        return Pair(finding, alike["same"][0])
    # The old run explained its faults of this code when it could, so its unexplained one is no cover for another.
    explained = any(other.code == finding.code and other.cause != OTHER_CAUSES for other in alike["different"])
    covers = [other for other in alike["unknown"] if not explained or (other.code, other.cause) not in _UNEXPLAINED]
    return Pair(finding, covers[0], is_certain=False) if covers else Pair(finding, None)


def _is_still_there(old: Finding, pairs: list[Pair]) -> bool:
    return any(pair.new and likeness(old, pair.new) == "same" for pair in pairs)


def _wordings(finding: Finding) -> set[str]:
    """The whole causes that a finding is known to stand for."""
    if finding.partial_cause and finding.partial_cause.known:
        return set(finding.partial_cause.known)
    return {finding.cause}


def _wording_counts(findings: list[Finding]) -> Counter[str]:
    """Both runs are counted together, since a wording that is in each of them has come again."""
    counts: Counter[str] = Counter()
    for finding in findings:
        wordings = _wordings(finding)
        counts.update(dict.fromkeys(wordings, finding.count if len(wordings) == 1 else 1))
    return counts


def _members(family: free_text.Family, findings: list[Finding], settled: set[int]) -> list[Finding]:
    wordings = set(family.wordings)
    return [finding for finding in findings if id(finding) not in settled and _wordings(finding) <= wordings]


def _by_finding(members: list[Finding], findings: list[Finding]) -> list[Finding]:
    """One for each finding that holds some of the members. A finding of free text stands for itself, as a whole."""
    whole = {(finding.id, finding.code): finding for finding in findings if finding.has_free_text}
    held: dict[tuple[str, Code], list[Finding]] = defaultdict(list)
    for member in members:
        held[member.id, member.code].append(member)
    return [whole.get(key) or free_text.summed(parts) for key, parts in held.items()]


def _family_pairs(new: list[Finding], old: list[Finding]) -> list[Pair]:
    """One or two wordings that fit the other run's free text may just as well be a fault of their own."""
    if not (new and old):
        return [Pair(finding, None) for finding in new] + [Pair(None, finding) for finding in old]
    all_old = free_text.summed(old)
    is_certain = min(sum(finding.count for finding in new), all_old.count) >= RECURRING
    return [Pair(finding, all_old, is_certain) for finding in new]


def _differ_in_a_secret(one: str, other: str) -> bool:
    """A key with no digit stays in a live run's cause, as its variable. Judging that run again leaves a gap there."""
    has_a_secret = PLACEHOLDER.search(one) or PLACEHOLDER.search(other)
    return bool(has_a_secret) and gist(one) == gist(other)


def _is_a_wording_of(finding: Finding, family: Finding) -> bool:
    return family.has_free_text and free_text.fits(finding.cause, family.cause)


def _names_workload(longer: Finding, shorter: Finding) -> bool:
    """A missed `expect` names its workload after its key. One that names none stands for any."""
    return shorter.cause.startswith("expect.") and longer.cause.startswith(f"{shorter.cause} (")


def _is_part_of(part: Finding, whole: Finding) -> bool:
    """A gateway's fault is named for a translated API only until it shows on chat, so one run may have both names.

    A finding without traits does not say on which APIs it showed, so it stands for all of them.
    """
    return any(
        part.cause == qualified(whole.cause, api) and (API + api in whole.traits or not whole.traits)
        for api in CONVERSING
    )


def _needs_contradict(one: Finding, other: Finding) -> bool:
    """What a corruption needs is not part of its cause, since a short run may not learn it."""
    shared = one.needs.keys() & other.needs.keys()
    return any(one.needs[condition] != other.needs[condition] for condition in shared)


def _by_partial_causes(one: Finding, other: Finding) -> Likeness | None:
    """For two findings of which at least one has a cause that was cut short. None if the causes will do."""
    for ours, theirs in product(_wordings(one) - {OTHER_CAUSES}, _wordings(other)):
        if ours == theirs or _differ_in_a_secret(ours, theirs):
            return "same"
    sides = [(cut.partial_cause, _openings(rest)) for cut, rest in ((one, other), (other, one)) if cut.partial_cause]
    if any(_starts_any(openings, partial.sure_starts) for partial, openings in sides):
        return "same"
    if any(_starts_any(openings, partial.possible_starts) for partial, openings in sides):
        return "unknown"
    if OTHER_CAUSES in (one.cause, other.cause):
        return "unknown"
    if _is_a_wording_of(one, other) or _is_a_wording_of(other, one):
        return "unknown"
    if any(partial.known for partial, _ in sides):
        # The examples show other messages, even if what is left of the two causes is equal.
        return "different"
    return None


def _openings(finding: Finding) -> list[str]:
    """The texts by whose start a fault may be known: its cause, and the messages of its examples."""
    failed = [example.exchange for example in finding.examples if example.exchange.reply.error]
    if finding.cause == OTHER_CAUSES or finding.code != "server-error":
        return [finding.cause]
    return [finding.cause, *map(failure_skeleton, failed)]


def _starts_any(texts: list[str], starts: list[str]) -> bool:
    return any(text.startswith(tuple(starts)) for text in texts)
