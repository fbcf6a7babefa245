"""The profile's say in how severe a finding is."""

from collections.abc import Sequence

from msgspec.structs import replace

from loadchaos.data.finding import Finding, Severity
from loadchaos.data.profile import Rule


def rule_for(finding: Finding, rules: Sequence[Rule]) -> Rule | None:
    """The first rule that applies to the finding as it stands."""
    evidence = "\n".join((finding.title, finding.cause, finding.seen, finding.log, *finding.ingredients)).lower()
    matching = (rule for rule in rules if rule.code == finding.code and rule.matching.lower() in evidence)
    return next((rule for rule in matching if rule.mute or rule.severity or _tolerates(rule, finding)), None)


def _tolerates(rule: Rule, finding: Finding) -> bool:
    return rule.tolerate is not None and finding.out_of > 0 and finding.in_load / finding.out_of <= rule.tolerate


def rules_left(parts: Sequence[Finding], rules: Sequence[Rule]) -> list[Rule]:
    """For the parts of one finding. A tolerance does not apply if those that it would excuse exceed it together."""
    left = list(rules)
    for rule in rules:
        if rule.tolerate is None or rule.mute:
            continue
        excused = [part for part in parts if rule_for(part, left) is rule and _tolerates(rule, part)]
        if sum(part.in_load / part.out_of for part in excused) > rule.tolerate:
            left[left.index(rule)] = replace(rule, tolerate=None)
    return left


def ruling(finding: Finding, severity: Severity, rules: Sequence[Rule]) -> tuple[Severity, str]:
    """The severity under the rules, and the reason if a rule made it a warning."""
    if (rule := rule_for(finding, rules)) is None:
        return severity, ""
    if rule.mute:
        return "warning", rule.mute
    if _tolerates(rule, finding):
        return "warning", f"the profile tolerates a rate of {rule.tolerate:.2%}"
    lowered = rule.severity == "warning" and severity == "error"
    return rule.severity or severity, "the profile makes it a warning" if lowered else ""
