"""Two runs side by side: two nights, or two deployments of one model."""

from typing import Any, Literal

from msgspec import Struct
from rich.console import Console
from rich.text import Text

from loadchaos.compare.upgrade import LEAST_RISE
from loadchaos.data.baseline import SUPPORT_RANK, Feature, Support
from loadchaos.data.codes import Code
from loadchaos.data.finding import WORKLOAD, Finding, Severity
from loadchaos.data.histogram import percentile_s
from loadchaos.data.record import Record, Regression, RoundKind, Verdict
from loadchaos.data.upgrade import Change
from loadchaos.judge.identity import is_blind, paired, second_fault
from loadchaos.report import ship, words
from loadchaos.report.performance import changes, periods, steady_windows
from loadchaos.report.summary import Rate, Summary, rate, rate_of, summarize, worst_first
from loadchaos.report.terminal import STYLES, banner, print_list, print_table
from loadchaos.report.text import counted, line, milliseconds, number, percent

# Profile keys, by prefix: those that are meant to differ between runs, and those that set the speed.
_INCIDENTAL = ("seed", "description", "notify", "target")
_SHAPING = ("mode", "load", "workloads", "scripts", "chaos", "target.extra")
_LENGTH = ("load.duration", "load.requests")
_EXPECTED_TO_MISS = 3
"""A fault that should have come this many times stays away by chance in 5% of runs."""
_LEAST_SHARE_OF_REQUESTS, _FEWEST_REQUESTS = 0.5, 20
"""A finding with no rate, such as a crash, may just not have come yet in a run that is this much shorter or smaller."""
_CROWDED = 1.5
"""With more runnable tasks than this for each core, the figures show the machine's other work and not the server."""
_LAGGING_S = 0.05
"""Timers this late at p99 shift the latencies by as much as their tolerances."""
_WAS: dict[Support, str] = {
    "enforced": "worked",
    "accepted": "was taken without error",
    "refused": "was refused",
    "absent": "was absent",
}
_IS: dict[Support, str] = {
    "enforced": "works",
    "accepted": "has no visible effect",
    "refused": "is refused",
    "absent": "is absent",
}


Rates = tuple[Rate | None, Rate | None]
"""Of one finding, in the old run and in the new."""


class Side(Struct):
    verdict: Verdict
    profile: str
    started: str
    subject: str


class FindingChange(Struct):
    status: Literal["new", "persisting", "gone", "unconfirmed"]
    """`unconfirmed`: not seen again, by a run that could have missed it; or seen, and perhaps not the same fault."""
    id: str
    """In the new run, or in the old one if it is only there."""
    code: Code
    cause: str
    severity: Severity
    title: str
    old_rate: Rate | None
    new_rate: Rate | None
    regressed: bool = False
    note: str = ""
    is_in_new_run: bool = False
    """Of an unconfirmed finding."""


class FeatureChange(Struct):
    name: str
    old: Support
    new: Support
    why: str

    @property
    def is_loss(self) -> bool:
        return SUPPORT_RANK[self.new] < SUPPORT_RANK[self.old]

    @property
    def is_gain(self) -> bool:
        return SUPPORT_RANK[self.new] > SUPPORT_RANK[self.old]


class Comparison(Struct):
    verdict: Verdict
    regressed: bool
    regressions: list[str]
    reasons: list[str]
    """What stands in the way of a pass, regressions aside."""
    old: Side
    new: Side
    warnings: list[str]
    findings: list[FindingChange]
    lost: list[FeatureChange]
    gained: list[FeatureChange]
    prompt_tokens: dict[str, tuple[int, int]]
    """Old and new, for each fixed request that both runs sent."""
    basis: str
    """The rounds that `performance` rests on."""
    performance: list[Change]


def compare(old: Record, new: Record) -> Comparison:
    before, after = summarize(old), summarize(new)
    differing = _differing_keys(old.run.profile_yaml, new.run.profile_yaml)
    basis, kinds = _basis(old, new)
    unfair = _unfair(old, new, differing, kinds)
    performance = changes(periods(steady_windows(old, kinds)), periods(steady_windows(new, kinds)), judge=not unfair)
    findings = _findings(old, new, before, after)
    features = feature_changes(before.features, after.features)
    lost = [change for change in features if change.is_loss]
    counts = new.run.baseline.prompt_tokens
    prompt_tokens = {name: (n, counts[name]) for name, n in old.run.baseline.prompt_tokens.items() if name in counts}
    regressions = [each.text for each in _regressions(findings, lost, performance)]
    doubts = _doubts(before, after, findings)
    warnings = _warnings(before, after, differing)
    if any(was != now for was, now in prompt_tokens.values()):
        warnings.append("The same requests count other prompt tokens: the chat template or the tokenizer differs.")
    if unfair or not performance:
        warnings.append(f"Performance is not judged: {unfair or 'a run has too little steady load'}.")
    return Comparison(
        verdict="fail" if regressions else "inconclusive" if doubts else "pass",
        reasons=doubts,
        regressed=bool(regressions),
        regressions=regressions,
        old=_side(before),
        new=_side(after),
        warnings=warnings,
        findings=findings,
        lost=lost,
        gained=[change for change in features if change.is_gain],
        prompt_tokens=prompt_tokens,
        basis=basis,
        performance=performance,
    )


def feature_changes(old: dict[str, Feature], new: dict[str, Feature]) -> list[FeatureChange]:
    """Of the features that were tried on both."""
    return [
        FeatureChange(name, was.support, new[name].support, new[name].why) for name, was in old.items() if name in new
    ]


def regressions_of(comparison: Comparison) -> list[Regression]:
    """What got worse, in the form that a run stores."""
    return _regressions(comparison.findings, comparison.lost, comparison.performance)


def _regressions(findings: list[FindingChange], lost: list[FeatureChange], figures: list[Change]) -> list[Regression]:
    return [_finding_regression(each) for each in findings if each.regressed] + other_regressions(lost, figures)


def other_regressions(lost: list[FeatureChange], figures: list[Change]) -> list[Regression]:
    found = [Regression("feature", each.name, feature_words(each), each.old, each.new) for each in lost]
    for change in figures:
        if change.judgement == "worse":
            text = f"{ship.label(change)}: {ship.value(change, change.old)} to {ship.value(change, change.new)}"
            found.append(Regression("figure", change.name, text, change.old, change.new, change.interval))
    return found


def _finding_regression(change: FindingChange) -> Regression:
    """The values are the two rates where both runs have one, and otherwise the severities."""
    name, text = f"{change.code}: {change.cause}", f"{change.id} {change.code} ({change.note or 'new'}): {change.title}"
    if change.old_rate and change.new_rate:
        return Regression("finding", name, text, change.old_rate.share, change.new_rate.share)
    return Regression("finding", name, text, None if change.status == "new" else "warning", change.severity)


def feature_words(change: FeatureChange) -> str:
    return f"{change.name} {_WAS[change.old]}, and now {_IS[change.new]}" + f" ({change.why})" * bool(change.why)


def print_comparison(console: Console, comparison: Comparison) -> None:
    console.print()
    if comparison.regressed:
        console.print(banner("REGRESSED", "red", f"{counted(len(comparison.regressions), 'thing')} got worse"))
    elif comparison.verdict == "inconclusive":
        console.print(banner("INCONCLUSIVE", "yellow", "These two runs cannot show that nothing got worse"))
    else:
        console.print(banner("NO REGRESSION", "green", "Nothing is shown to be worse"))
    for label, side in (("Old", comparison.old), ("New", comparison.new)):
        text = f"{label}: {side.verdict}; {side.profile}, {words.started(side.started)}; {side.subject}"
        console.print(Text(line(text)), soft_wrap=True)
    print_list(console, "Regressions", comparison.regressions)
    print_list(console, "What the comparison cannot show", comparison.reasons)
    print_list(console, "Warnings", comparison.warnings)
    for status in ("new", "persisting", "gone", "unconfirmed"):
        listed = [_describe(finding) for finding in comparison.findings if finding.status == status]
        print_list(console, f"{status.title()} findings", listed, most=100)
    for heading, features in (("Capabilities lost", comparison.lost), ("Capabilities gained", comparison.gained)):
        print_list(console, heading, [feature_words(feature) for feature in features])
    if comparison.prompt_tokens:
        rows = [[name, *map(number, counts)] for name, counts in comparison.prompt_tokens.items()]
        print_table(console, [["Prompt tokens", "old", "new"], *rows])
    if comparison.performance:
        print_table(console, ship.figures_table(f"In {comparison.basis}", comparison.performance))


def print_outcome(console: Console, comparison: Comparison, run: Summary, status: int) -> None:
    """The last lines of `run --baseline`, whose exit status is the run's own and not the comparison's."""
    advice = ""
    if comparison.regressed:
        why = f"{counted(len(comparison.regressions), 'regression')} against the baseline run"
    elif run.errors:
        why = f"no regression, but this run has {counted(len(run.errors), 'error')} that the baseline run has too"
        if any(change.is_in_new_run for change in comparison.findings):
            why = f"no regression is shown, but this run has {counted(len(run.errors), 'error')}"
        advice = (
            "An error fails a run, with or without --baseline. To fail only on what got worse, use `loadchaos compare`,"
            " or mute the known errors under `findings`."
        )
    elif run.verdict == "inconclusive":
        why = "no regression is shown, but this run is inconclusive"
    elif comparison.verdict == "inconclusive":
        why = "this run has no error, though the comparison is inconclusive"
    else:
        why = "no error and no regression"
    console.print()
    console.print(banner(run.verdict.upper(), STYLES[run.verdict], f"Exit status {status}: {why}"), soft_wrap=True)
    if advice:
        console.print(Text(advice), soft_wrap=True)


def _side(summary: Summary) -> Side:
    return Side(summary.verdict, summary.profile, summary.started, words.subject(summary))


def _findings(old: Record, new: Record, before: Summary, after: Summary) -> list[FindingChange]:
    by_id: dict[tuple[str, str], list[FindingChange]] = {}
    for now, was, is_certain in paired(worst_first(new.findings), worst_first(old.findings)):
        if now is not None:
            rates = _like_rates(was, now, before, after) if was else (None, rate_of(now))
            by_id.setdefault(("new", now.id), []).append(_in_new_run(now, was, is_certain, rates))
        elif was is not None:
            doubt = _could_have_missed(was, before, after)
            fields = (was.id, was.code, was.cause, was.severity, was.title, rate_of(was), None)
            change = FindingChange("unconfirmed" if doubt else "gone", *fields, note=doubt)
            by_id.setdefault(("old", was.id), []).append(change)
    # A finding that holds several faults is shown by the gravest of them.
    return [min(changes, key=_gravity) for changes in by_id.values()]


def _gravity(change: FindingChange) -> tuple[bool, bool, bool]:
    return not change.regressed, change.severity != "error", change.status != "unconfirmed"


def _in_new_run(now: Finding, was: Finding | None, is_certain: bool, rates: Rates) -> FindingChange:
    fields = (now.id, now.code, now.cause, now.severity, now.title, *rates)
    if was is None:
        return FindingChange("new", *fields, regressed=now.severity == "error")
    if worse := _worsening(was, now, rates):
        return FindingChange("persisting", *fields, regressed=now.severity == "error", note=worse)
    if not is_certain:
        note = f"nothing that was seen tells whether it is the old run's {was.id}; `run --against` can settle that"
        return FindingChange("unconfirmed", *fields, note=note, is_in_new_run=True)
    note = "nothing in the log tells one such fault from another" if is_blind(now) else ""
    return FindingChange("persisting", *fields, note=note)


def _worsening(was: Finding, now: Finding, rates: Rates) -> str:
    if (was.severity, now.severity) == ("warning", "error"):
        return "was a warning"
    old, new = rates
    if old and new and new.low > old.high and new.share >= LEAST_RISE * old.share:
        return "more frequent"
    return second_fault(now, was)


def _like_rates(was: Finding, now: Finding, before: Summary, after: Summary) -> Rates:
    """The two rates over the same kind of request. One run may have proven a trigger, and the other not."""
    if was.checked and now.checked and was.trigger != now.trigger:
        return rate(was.in_load, was.checked), rate(now.in_load, now.checked)
    if was.has_coarse_rate != now.has_coarse_rate:
        return _rate_as_in_format_2(was, before), _rate_as_in_format_2(now, after)
    return rate_of(was), rate_of(now)


def _rate_as_in_format_2(finding: Finding, run: Summary) -> Rate | None:
    """It was over all the requests of the workloads that showed the finding, and the probes that showed it."""
    workloads = [figures.requests for name, figures in run.workloads.items() if WORKLOAD + name in finding.traits]
    if not workloads:
        return rate_of(finding)
    return rate(
        finding.count, max(finding.in_load, sum(each.completed + each.failed for each in workloads)) + finding.probes
    )


def _could_have_missed(was: Finding, before: Summary, after: Summary) -> str:
    """Why the new run is no proof that a finding of the old one is gone; empty if it is."""
    sent_before, sent = before.requests.sent, after.requests.sent
    if after.reasons:
        return f"the new run was {'inconclusive' if after.state == 'finished' else after.state}"
    chances = next((entry.judged for entry in after.coverage if entry.check == was.check), None)
    if was.checked and chances is not None:
        if not chances:
            return f"the new run did not test this: {was.check}"
        is_too_rare = was.in_load * chances < _EXPECTED_TO_MISS * was.checked
        return "too rare for the new run's length" if is_too_rare else _unsent_trigger(was, after)
    if was.out_of and was.count * sent < _EXPECTED_TO_MISS * sent_before:
        return "too rare for the new run's length"
    if not was.out_of and sent < max(_LEAST_SHARE_OF_REQUESTS * sent_before, _FEWEST_REQUESTS):
        return f"the new run sent only {counted(sent, 'request')}, and the old one {sent_before:,}"
    tested = {each.check for each in after.coverage if each.code == was.code and each.judged}
    if before.coverage and after.coverage:
        dropped = [c.check for c in before.coverage if c.code == was.code and c.judged and c.check not in tested]
    else:
        dropped = [] if tested else [each.check for each in after.coverage if each.code == was.code]
    # This finding does not name its check. One with no rate may have been set off by any part of the old run.
    if dropped and not (was.out_of and tested):
        return f"the new run did not test this: {dropped[0]}"
    return ""


def _unsent_trigger(was: Finding, after: Summary) -> str:
    workloads = [trait.removeprefix(WORKLOAD) for trait in was.trigger if trait.startswith(WORKLOAD)]
    if workloads and not any(name in after.workloads for name in workloads):
        return f"the new run sent no request of {' or '.join(workloads)}"
    return ""


def _doubts(before: Summary, after: Summary, findings: list[FindingChange]) -> list[str]:
    doubts = []
    for label, run in (("old", before), ("new", after)):
        if not run.requests.sent:
            doubts.append(f"The {label} run sent no load.")
        elif run.verdict == "inconclusive" or (run.reasons and not run.errors):
            doubts.append(f"The {label} run is inconclusive.")
        elif run is after and run.state != "finished":
            doubts.append(f"The new run was {run.state}, and may have missed a new fault.")
    for change in findings:
        if (change.status, change.severity) != ("unconfirmed", "error"):
            continue
        if change.is_in_new_run:
            doubts.append(f"{change.id} ({change.code}) may be new: {change.note}.")
        else:
            doubts.append(f"The old run's {change.id} ({change.code}) may still be there: {change.note}.")
    return doubts


def _basis(old: Record, new: Record) -> tuple[str, tuple[RoundKind, ...]]:
    """The most alike load that both runs have."""
    choices: dict[str, tuple[RoundKind, ...]] = {"reference rounds": ("reference",), "load rounds": ("load", "script")}
    for name, kinds in choices.items():
        if steady_windows(old, kinds) and steady_windows(new, kinds):
            return name, kinds
    return "all rounds", ("load", "script", "hunt", "reference")


def _unfair(old: Record, new: Record, differing: list[str], kinds: tuple[RoundKind, ...]) -> str:
    if any(key.startswith(_SHAPING) and key not in _LENGTH for key in differing) or _levels_differ(old, new):
        return "the profiles send different loads"
    if "hunt" in kinds and any(round.kind != "load" for round in old.rounds + new.rounds):
        return "the runs have no steady load in common"
    if old.run.doubts or new.run.doubts:
        return "a run's own figures are in doubt"
    for label, tester in (("old", old.run.tester), ("new", new.run.tester)):
        if tester.crowding > _CROWDED:
            return f"the machine was crowded in the {label} run ({tester.crowding:.1f} runnable tasks for each core)"
        if (lag_s := percentile_s(tester.loop_lag, 99) or 0) > _LAGGING_S:
            return f"the tester lagged in the {label} run (its timers were {milliseconds(lag_s * 1000)} late at p99)"
    return ""


def _levels_differ(old: Record, new: Record) -> bool:
    """Profiles that read alike may have taken their level of load from a variable."""
    profiles = filter(None, (old.run.judged_by, new.run.judged_by))
    return len({(each.load.concurrency, each.load.rate, each.chaos.cancel) for each in profiles}) > 1


def _warnings(before: Summary, after: Summary, differing: list[str]) -> list[str]:
    warnings = []
    if differing:
        warnings.append(f"The profiles differ in {', '.join(differing[:12])}{' and more' * (len(differing) > 12)}.")
    if before.model != after.model:
        warnings.append(f"The models differ: {before.model or 'unknown'} and {after.model or 'unknown'}.")
    for label, summary in (("Old", before), ("New", after)):
        warnings += [f"{label} run: {text}" for text in summary.reasons + words.cautions(summary)]
    return warnings


def _differing_keys(old_yaml: str, new_yaml: str) -> list[str]:
    old, new = _settings(old_yaml), _settings(new_yaml)
    keys = sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key))
    return [key for key in keys if key.startswith(_SHAPING) or not key.startswith(_INCIDENTAL)]


def _settings(profile_yaml: str) -> dict[str, Any]:
    """By dotted key, two levels deep."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    try:
        profile = YAML(typ="safe", pure=True).load(profile_yaml)
    except YAMLError:
        profile = None  # Redaction can break the quoting.
    if not isinstance(profile, dict):
        return {"load": profile_yaml}
    flat: dict[str, Any] = {}
    for key, value in profile.items():
        flat |= (
            {f"{key}.{name}": item for name, item in value.items()} if isinstance(value, dict) else {str(key): value}
        )
    return flat


def _describe(finding: FindingChange) -> str:
    rates = {"was": finding.old_rate, "now": finding.new_rate}
    details = [f"{when} {percent(r.share)} ({percent(r.low)} to {percent(r.high)})" for when, r in rates.items() if r]
    title = f"{finding.id} {finding.severity} {finding.code}: {finding.title}"
    return "; ".join(filter(None, [title, *details, finding.note]))
