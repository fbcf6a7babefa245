"""Findings as `run --against` sets them side by side."""

from report import records

from loadchaos.compare.comparison import as_upgrade, compare
from loadchaos.data.upgrade import Upgrade


def side_by_side(new, old, rechecks=()):
    """Both servers got as many requests."""
    runs, paired = (records.passing(10), records.passing(10)), Upgrade("old", rechecks=list(rechecks))
    runs[0].findings, runs[1].findings = old, new
    return as_upgrade(compare(*runs, paired), runs[0], paired).findings
