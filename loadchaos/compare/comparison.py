"""Is the new run worse than the old? The one answer, for `compare`, `--baseline` and `--against`.

`compare` sets the findings, the features and the figures of two records side by side. A regression in any of them fails
the comparison, and without one, any doubt makes it inconclusive.

The steps are the same for any two runs. Only the strength of their evidence differs: `separate.py` weighs two runs
that were made apart, and `paired.py` the two halves of `run --against`, which got the same requests.
"""

from msgspec import Struct
from msgspec.structs import replace

from loadchaos.compare.features import FeatureChange, feature_changes
from loadchaos.compare.findings import FindingChange, finding_changes
from loadchaos.compare.paired import PairedRuns
from loadchaos.compare.separate import SeparateRuns
from loadchaos.compare.settings import differing_keys
from loadchaos.data import text
from loadchaos.data.baseline import Baseline
from loadchaos.data.record import Record, Regression, Verdict, cautions
from loadchaos.data.upgrade import Change, LogprobShift, Sides, Status, Upgrade

_LISTED_KEYS = 12


class Side(Struct):
    verdict: Verdict
    profile: str
    started: str
    subject: str


class Comparison(Struct):
    """This is what `compare --json` prints."""

    verdict: Verdict
    regressed: bool
    regressions: list[str]
    reasons: list[str]
    """What stands in the way of a pass, regressions aside."""
    old: Side
    new: Side
    differences: list[str]
    """What differs between the servers without being worse, and what could not be compared."""
    warnings: list[str]
    """The differences, and all else that calls for care in reading the comparison."""
    findings: list[FindingChange]
    lost: list[FeatureChange]
    gained: list[FeatureChange]
    prompt_tokens: dict[str, tuple[int, int]]
    """Old and new, for each fixed request that both runs sent."""
    basis: str
    """The rounds that `performance` rests on."""
    performance: list[Change]
    is_paired: bool


def compare(old: Record, new: Record, paired: Upgrade | None = None) -> Comparison:
    """`paired` is given for the two halves of `run --against`. It holds what that run saw beyond its two records."""
    evidence = PairedRuns(old, new, paired.rechecks) if paired else SeparateRuns(old, new)
    findings = finding_changes(old.findings, new.findings, evidence)
    features = feature_changes(old.run.baseline, new.run.baseline)
    figures = evidence.figures()
    differences = _differences(old.run.baseline, new.run.baseline, paired.shift if paired else None)
    if figures.why_not_judged:
        differences.append(figures.why_not_judged)
    comparison = Comparison(
        verdict="pass",
        regressed=False,
        regressions=[],
        reasons=evidence.doubts(findings, figures.changes),
        old=_side(old),
        new=_side(new),
        differences=differences,
        warnings=differences + _warnings(old, new, is_paired=paired is not None),
        findings=findings,
        lost=[change for change in features if change.is_loss],
        gained=[change for change in features if change.is_gain],
        prompt_tokens=_prompt_tokens(old.run.baseline, new.run.baseline),
        basis=figures.basis,
        performance=figures.changes,
        is_paired=paired is not None,
    )
    comparison.regressions = [regression.text for regression in regressions_of(comparison)]
    if comparison.regressions:
        comparison.verdict, comparison.regressed = "fail", True
    elif comparison.reasons or new.state() != "finished":
        comparison.verdict = "inconclusive"
    return comparison


def regressions_of(comparison: Comparison) -> list[Regression]:
    """What got worse, in the form that a run stores."""
    found = [_finding_regression(change, comparison.is_paired) for change in comparison.findings if change.regressed]
    for feature in comparison.lost:
        found.append(Regression("feature", feature.name, feature.words, feature.old, feature.new))
    for figure in comparison.performance:
        if figure.judgement == "worse":
            words = f"{figure.label}: {figure.shown(figure.old)} to {figure.shown(figure.new)}"
            found.append(Regression("figure", figure.name, words, figure.old, figure.new, figure.interval))
    return found


def as_upgrade(comparison: Comparison, old: Record, paired: Upgrade) -> Upgrade:
    """The comparison in the form that `run --against` stores, and that summary.json shows as `against`."""
    gains = [f"The feature {feature.words}." for feature in comparison.gained]
    return replace(
        paired,
        old_url=old.run.url,
        old_server=old.run.baseline.software,
        findings=[_sides(change) for change in comparison.findings],
        changes=comparison.differences + gains,
        figures=comparison.performance,
        doubts=comparison.reasons,
    )


def _sides(change: FindingChange) -> Sides:
    status: Status
    if change.regressed:
        status = "new"
    elif change.status == "persisting":
        status = "shared"
    else:
        status = change.status
    return Sides(
        status,
        change.code,
        change.cause,
        change.severity,
        change.title,
        new_id=change.id if change.is_in_new_run else "",
        old_id=change.old_id,
        new_count=change.new_count,
        old_count=change.old_count,
        why=change.note,
    )


def _finding_regression(change: FindingChange, is_paired: bool) -> Regression:
    """The values are the counts if both got the same requests, else the rates if both have one, else the severities."""
    words = f"{change.id} {change.code}: {change.title} ({change.note or 'new'})"
    regression = Regression("finding", f"{change.code}: {change.cause}", words)
    if is_paired:
        regression.old, regression.new = change.old_count, change.new_count
    elif change.old_rate and change.new_rate:
        regression.old, regression.new = change.old_rate.share, change.new_rate.share
    elif change.status == "new":
        regression.new = change.severity
    else:
        regression.old, regression.new = "warning", change.severity
    return regression


def _side(record: Record) -> Side:
    run = record.run
    subject = text.subject(run.baseline.model, run.baseline.software, run.url)
    return Side(record.verdict, run.profile_name, run.started, subject)


def _prompt_tokens(old: Baseline, new: Baseline) -> dict[str, tuple[int, int]]:
    return {
        name: (count, new.prompt_tokens[name]) for name, count in old.prompt_tokens.items() if name in new.prompt_tokens
    }


def _differences(old: Baseline, new: Baseline, shift: LogprobShift | None) -> list[str]:
    found = []
    if old.model != new.model:
        found.append(f"The models' names differ: {old.model or 'unknown'}, and now {new.model or 'unknown'}.")
    counts = [f"{name}: {was} to {now}" for name, (was, now) in _prompt_tokens(old, new).items() if was != now]
    if counts:
        listed = "; ".join(counts)
        found.append(f"The chat template or the tokenizer has changed. Prompt tokens of one request: {listed}.")
    if old.context and new.context and old.context != new.context:
        found.append(f"The context was {old.context:,} tokens, and is now {new.context:,}.")
    if shift and 2 * shift.shifted >= shift.prompts:
        found.append(
            f"The logprobs have shifted for {shift.shifted} of {shift.prompts} prompts, by {shift.median:.2g} at the "
            f"median, where the two servers' own noise explains {shift.limit:.2g}. Check the replies' quality."
        )
    return found


def _warnings(old: Record, new: Record, *, is_paired: bool) -> list[str]:
    warnings = []
    # The two halves of one run share a profile.
    keys = [] if is_paired else differing_keys(old.run, new.run)
    if keys:
        more = " and more" if len(keys) > _LISTED_KEYS else ""
        warnings.append(f"The profiles differ in {', '.join(keys[:_LISTED_KEYS])}{more}.")
    for label, record in ("Old", old), ("New", new):
        of_figures = cautions(record.run.tester.warnings, is_shared=record.run.baseline.shared)
        warnings += [f"{label} run: {warning}" for warning in record.reasons() + of_figures]
    return warnings
