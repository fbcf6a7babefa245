"""Do two addresses lead to one server, as an alias, a second interface or a forwarded port does?"""

from msgspec.structs import replace

from loadchaos.data.errors import InconclusiveError
from loadchaos.data.same_server import ADVICE, is_same_address
from loadchaos.target.target import Target


async def refuse_one_server(new: Target, old: Target) -> None:
    """One server with two models is a fair comparison. The baselines have settled which models these are."""
    if new.baseline.model != old.baseline.model:
        return
    ours, theirs = (replace(side.profile.target, model="") for side in (new, old))
    if is_same_address(ours, theirs):
        sign = "they have one address and one model"
    elif ours.extra == theirs.extra and await _counts_for_both(new, old):
        sign = "a request to the new one shows in the token counter of the old one"
    else:
        return
    raise InconclusiveError(f"the new server and the old one are the same: {sign}; {ADVICE}")


async def _counts_for_both(new: Target, old: Target) -> bool:
    """Other clients may move the old server's counter too, but not to the very same value."""
    if not all("live-counter" in side.baseline.habits for side in (new, old)):
        return False
    if new.profile.target.metrics_url and new.profile.target.metrics_url == old.profile.target.metrics_url:
        return False
    before = await old.monitor.scrape()
    await new.ping()
    ours, theirs = await new.monitor.scrape(), await old.monitor.scrape()
    if before is None or ours is None or theirs is None:
        return False
    has_risen = (theirs.generated or 0) > (before.generated or 0)
    return has_risen and (ours.generated, ours.started) == (theirs.generated, theirs.started)
