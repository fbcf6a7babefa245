"""A server can word its errors in endless ways, and a report cannot list them all.

So only the first causes of a code become findings at once. A later one must recur, and the more findings there are,
the more often. Their number thus grows with the logarithm of the failures, and a frequent cause always gets its own.
The rest share one finding, which still names and counts each of them, so that two runs are compared cause by cause.
"""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field

from loadchaos.data.finding import OTHER_CAUSES, Finding, OtherCause, Severity

AT_ONCE = 16
"""So many causes of a code are listed when they first show. Each further 16 must have shown twice as often."""
MOST_KEPT = 1000
"""Beyond so many unlisted causes of a code, the one that has stayed away longest is forgotten but for its count."""
_QUOTED = 3


def count_to_be_listed(listed: int) -> int:
    """How often a cause must have shown, when its code has this many findings."""
    return 1 << (listed // AT_ONCE)


@dataclass
class Overflow:
    """The causes of one code that have no finding of their own."""

    finding: Finding
    members: dict[str, Finding] = field(default_factory=dict)
    """By cause; the one that showed last comes last."""
    forgotten: Counter[Severity] = field(default_factory=Counter)

    def sum_up(self, elsewhere: Container[str]) -> Finding | None:
        """The finding for the causes that are not shown elsewhere; None if there are none.

        The profile's rules have been applied to each member, so that a rule for one of them mutes no other.
        """
        members = [member for cause, member in self.members.items() if cause not in elsewhere]
        if not members:
            return None
        members.sort(key=lambda member: -member.count)
        finding = self.finding
        finding.others = [OtherCause(member.cause, member.severity, member.count) for member in members]
        finding.others += [OtherCause(OTHER_CAUSES, severity, count) for severity, count in self.forgotten.items()]
        finding.count = sum(other.count for other in finding.others)
        finding.probes = sum(member.probes for member in members)
        finding.last_at = max(member.last_at for member in members)
        finding.checked = max(member.checked for member in members)
        finding.out_of = max(finding.checked, finding.in_load) if finding.checked else 0
        errors = [member for member in members if member.severity == "error"]
        finding.severity = "error" if errors or self.forgotten["error"] else "warning"
        over = "Over " if self.forgotten else ""
        finding.title = f"{over}{len(members):,} further causes, each of them rare"
        if len(members) == 1:
            finding.title = members[0].title
        finding.seen = "; ".join(member.title for member in (errors or members)[:_QUOTED])
        return finding
