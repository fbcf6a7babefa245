"""Whether two findings, of two runs or two servers, are of one fault."""

from loadchaos.check.server.ledger import OTHER_CAUSES
from loadchaos.data.finding import Finding

WHOLE_SERVER = ("crash", "hang", "orphan", "poisoned")


def is_same(found: Finding, wanted: Finding) -> bool:
    """Without a log, one crash cannot be told from another; with one, the traceback must match."""
    logged = found.cause_is_logged and wanted.cause_is_logged
    # In a script, only the one comparison that it was written for can find a corruption.
    any_cause = (
        wanted.cause == OTHER_CAUSES or wanted.code == "corruption" or (wanted.code in WHOLE_SERVER and not logged)
    )
    # A missed `expect` names its workload after the key, and a replay's steps are in none.
    causes = {each.cause.partition(" (")[0] if each.code == "slo" else each.cause for each in (found, wanted)}
    return found.code == wanted.code and (any_cause or len(causes) == 1)
