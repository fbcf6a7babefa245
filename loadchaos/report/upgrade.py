"""May the new server ship? The verdict on two runs that got the same rounds, and its words."""

from collections.abc import Iterator

from loadchaos.compare.upgrade import shares_by_check, side_by_side
from loadchaos.data.record import Record, Regression
from loadchaos.data.tally import total
from loadchaos.data.upgrade import Sides, Upgrade
from loadchaos.report import compare
from loadchaos.report.performance import SPEED, paired_changes, paired_periods

_ENOUGH_REPLIES = 20
"""With fewer, a fault that hits one reply in seven stays unseen in more than 5% of runs."""


def judged(new: Record, old: Record, upgrade: Upgrade) -> tuple[Upgrade, list[Regression]]:
    """`upgrade` holds what the run saw beyond its two records."""
    ours, theirs = (total(each.by_workload().values()) for each in (new, old))
    share = (ours.sent + 1) / (ours.sent + theirs.sent + 2)
    pairs = paired_periods(old, new)
    made = Upgrade(old.run.url, old.run.baseline.software, upgrade.pairs, upgrade.rechecks, upgrade.shift)
    shares = shares_by_check(new.run.coverage, old.run.coverage)
    made.findings = side_by_side(new.findings, old.findings, upgrade.rechecks, share, shares)
    made.figures = paired_changes(pairs)
    features = compare.feature_changes(old.run.baseline.features, new.run.baseline.features)
    regressions = [_regression(each) for each in made.findings if (each.status, each.severity) == ("new", "error")]
    regressions += compare.other_regressions([each for each in features if each.is_loss], made.figures)
    gains = [f"The feature {compare.feature_words(each)}." for each in features if each.is_gain]
    made.changes = [*_changes(new, old, made), *gains]
    if not made.figures and not any(round.kind in ("load", "reference") for round in new.rounds):
        made.changes.append("Speed was not compared, since the run had no steady load. `mixed` compares it.")
    made.doubts = list(_doubts(new, old, made))
    return made, regressions


def _regression(finding: Sides) -> Regression:
    text = f"{finding.new_id} {finding.code}: {finding.title} ({finding.why})"
    return Regression("finding", f"{finding.code}: {finding.cause}", text, finding.old_count, finding.new_count)


def _changes(new: Record, old: Record, upgrade: Upgrade) -> Iterator[str]:
    was, now = old.run.baseline, new.run.baseline
    if was.model != now.model:
        yield f"The models' names differ: {was.model}, and now {now.model}."
    counts = {name: (count, now.prompt_tokens.get(name, count)) for name, count in was.prompt_tokens.items()}
    if differing := [f"{name}: {before} to {after}" for name, (before, after) in counts.items() if before != after]:
        yield f"The chat template or the tokenizer has changed. Prompt tokens of one request: {'; '.join(differing)}."
    if was.context != now.context and was.context and now.context:
        yield f"The context was {was.context:,} tokens, and is now {now.context:,}."
    if (shift := upgrade.shift) and 2 * shift.shifted >= shift.prompts:
        yield (
            f"The logprobs have shifted for {shift.shifted} of {shift.prompts} prompts, by {shift.median:.2g} at the "
            f"median, where the two servers' own noise explains {shift.limit:.2g}. Check the replies' quality."
        )


def _doubts(new: Record, old: Record, upgrade: Upgrade) -> Iterator[str]:
    yield from (shared := [doubt for doubt in new.run.doubts if doubt in old.run.doubts])
    for side, record in ("new", new), ("old", old):
        yield from (f"on the {side} server, {doubt}" for doubt in record.run.doubts if doubt not in shared)
        if record.run.stopped_early:
            yield f"the {side} server went down and stayed down; give it a launch or restart command to go on"
    checked = min(total(each.by_workload().values()).judged for each in (new, old))
    profile = new.run.judged_by
    if checked < _ENOUGH_REPLIES and not (profile and profile.scripts and not profile.workloads):
        yield f"one server had only {checked} replies checked, and a comparison needs {_ENOUGH_REPLIES}; run for longer"
    for each in upgrade.findings:
        if (each.status, each.severity) == ("unconfirmed", "error") and each.new_id:
            yield f"{each.new_id} ({each.code}) may be new: {each.why}; run for longer"
    is_steady = any(round.kind in ("load", "reference") for round in new.rounds)
    if is_steady and not any(each.interval for each in upgrade.figures if each.name in SPEED):
        yield "there were too few rounds to compare the speed; run for longer"
