"""The last word on how severe a finding is: a gateway's own timer, and then the rules of the profile."""

from collections.abc import Sequence

from msgspec.structs import replace

from loadchaos.data.excuses import Excuse
from loadchaos.data.finding import Finding, Severity
from loadchaos.data.profile import Rule
from loadchaos.judge.causes import GATEWAY_TIMEOUT
from loadchaos.judge.entry import Entry

_SHORTEST_TIMEOUT_S, _TIMEOUT_SPREAD = 0.5, 1.15
"""504s come from a gateway's timer if all took at least this long, and the slowest at most this much longer."""


def apply(entries: Sequence[Entry], rules: Sequence[Rule]) -> None:
    """Give their final severity to entries that are one finding."""
    if len(entries) > 1:
        rules = _rules_left([entry.finding for entry in entries], rules)
    for entry in entries:
        finding, severity = entry.finding, entry.severity
        if _is_a_gateways_timer(entry):
            finding.title, severity = f"The gateway times out requests after {min(entry.waits):.1f} s (504)", "warning"
        elif finding.cause == GATEWAY_TIMEOUT and len(entry.waits) > 1:
            finding.title = "Valid requests failed with 504"
        finding.severity, finding.muted = _ruling(finding, severity, rules)


def excuse_of(entry: Entry) -> Excuse | None:
    """The rule by which an entry's symptoms are a warning for now, if there is one."""
    if entry.finding.severity == "error":
        return None
    if entry.severity == "error" and not _is_a_gateways_timer(entry):
        return "profile-rule"
    if entry.severity == "error":
        return "gateway-timer"
    if entry.needs_control:
        return "happens-alone" if entry.happens_alone else "awaits-control"
    return None


def _is_a_gateways_timer(entry: Entry) -> bool:
    if entry.finding.cause != GATEWAY_TIMEOUT or len(entry.waits) < 2:
        return False
    shortest_s = min(entry.waits)
    return shortest_s >= _SHORTEST_TIMEOUT_S and max(entry.waits) <= _TIMEOUT_SPREAD * shortest_s


def rule_for(finding: Finding, rules: Sequence[Rule]) -> Rule | None:
    """The first rule that applies to the finding as it stands."""
    if not rules:
        return None
    evidence = "\n".join((finding.title, finding.cause, finding.seen, finding.log, *finding.ingredients)).lower()
    matching = (rule for rule in rules if rule.code == finding.code and rule.matching.lower() in evidence)
    return next((rule for rule in matching if rule.mute or rule.severity or _tolerates(rule, finding)), None)


def _tolerates(rule: Rule, finding: Finding) -> bool:
    return rule.tolerate is not None and finding.out_of > 0 and finding.in_load / finding.out_of <= rule.tolerate


def _rules_left(parts: Sequence[Finding], rules: Sequence[Rule]) -> list[Rule]:
    """For the parts of one finding. A tolerance does not apply if those that it would excuse exceed it together."""
    left = list(rules)
    for rule in rules:
        if rule.tolerate is None or rule.mute:
            continue
        excused = [part for part in parts if rule_for(part, left) is rule and _tolerates(rule, part)]
        if sum(part.in_load / part.out_of for part in excused) > rule.tolerate:
            left[left.index(rule)] = replace(rule, tolerate=None)
    return left


def _ruling(finding: Finding, severity: Severity, rules: Sequence[Rule]) -> tuple[Severity, str]:
    """The severity under the rules, and the reason if a rule made it a warning."""
    rule = rule_for(finding, rules)
    if rule is None:
        return severity, ""
    if rule.mute:
        return "warning", rule.mute
    if _tolerates(rule, finding):
        return "warning", f"the profile tolerates a rate of {rule.tolerate:.2%}"
    lowered = rule.severity == "warning" and severity == "error"
    return rule.severity or severity, "the profile makes it a warning" if lowered else ""
