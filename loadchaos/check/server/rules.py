"""The profile's say in how severe a finding is."""

from collections.abc import Sequence

from loadchaos.data.finding import Finding, Severity
from loadchaos.data.profile import Rule


def ruling(finding: Finding, severity: Severity, rules: Sequence[Rule]) -> tuple[Severity, str]:
    """The severity after the first rule that applies, and the reason if that rule made it a warning."""
    evidence = "\n".join((finding.title, finding.cause, finding.seen, finding.log, *finding.ingredients)).lower()
    for rule in rules:
        if rule.code != finding.code or rule.matching.lower() not in evidence:
            continue
        if rule.mute:
            return "warning", rule.mute
        if rule.tolerate is not None and finding.out_of and finding.count / finding.out_of <= rule.tolerate:
            return "warning", f"the profile tolerates a rate of {rule.tolerate:.2%}"
        if rule.severity:
            lowered = rule.severity == "warning" and severity == "error"
            return rule.severity, "the profile makes it a warning" if lowered else ""
    return severity, ""
