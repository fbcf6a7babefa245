"""How often a fault showed."""

from msgspec import Struct

from loadchaos.data.finding import Finding
from loadchaos.data.stats import wilson


class Rate(Struct):
    """A share of the load's requests that could have failed, with its 95% interval."""

    count: int
    out_of: int
    share: float
    low: float
    high: float


def rate(count: int, out_of: int) -> Rate:
    low, high = wilson(count, out_of)
    return Rate(count, out_of, round(min(count / out_of, 1.0), 9), round(low, 9), round(high, 9))


def rate_of(finding: Finding) -> Rate | None:
    return rate(finding.in_load, finding.out_of) if finding.out_of else None
