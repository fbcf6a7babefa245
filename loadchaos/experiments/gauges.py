"""What can the server's gauges be trusted with? They are watched across one request of our own."""

import trio

from loadchaos.data.baseline import Feature, Habit
from loadchaos.data.record import Gauges
from loadchaos.plan import probes
from loadchaos.store.history import History
from loadchaos.target.target import Target

_OTHERS_SHARE, _OTHERS_TOKENS = 0.3, 50
"""The prompt counter may exceed our own count by this much, for retries and for replies that had no usage."""


async def learn_gauges(target: Target, history: History, at_start: Gauges | None, since: float) -> None:
    """`at_start` was scraped at the time `since`, before most of the baseline."""
    baseline, monitor = target.baseline, target.monitor
    target.status.phase = "baseline: gauges"
    if at_start is None or (before := await monitor.scrape()) is None:
        target.learn_feature("gauges", Feature("absent", "no metrics page with a known gauge"))
        return
    ours = sum(each.row.prompt_tokens for each in history.state.traffic.ended if each.row.sent >= since)
    counted = (before.prompted or 0) - (at_start.prompted or 0)
    others_prompted = bool(ours) and counted > (1 + _OTHERS_SHARE) * ours + _OTHERS_TOKENS
    during = await _scrape_during_a_request(target)
    after = await monitor.scrape()
    for _ in range(5):
        if after and (after.busy or (after.kv or 0) > (at_start.kv or 0)):
            await trio.sleep(0.2)
            after = await monitor.scrape()
    await trio.sleep(0.1)
    later = await monitor.scrape()
    if not after or not later:
        target.learn_feature("gauges", Feature("absent", "the metrics page stopped answering"))
        return
    habits: list[Habit] = []
    if len({gauges.generated for gauges in during}) > 1:
        habits.append("live-counter")
    if any((gauges.busy or 0) > (later.busy or 0) for gauges in during):
        habits.append("live-gauge")
    feature = Feature("enforced") if habits else Feature("accepted", "they do not follow a request as it runs")
    if later.kv is not None and later.kv <= (at_start.kv or 0) < max((gauges.kv or 0 for gauges in during), default=0):
        habits.append("kv-empties")
    if shared := others_prompted or (later.generated or 0) > (after.generated or 0) + 1:
        feature = Feature("accepted", "other clients use the server")
    elif not history.state.gauges.sees_all:
        feature = Feature("accepted", "they show one replica of several; set target.metrics_url")
    target.learn(*habits, shared=shared, features=baseline.features | {"gauges": feature})


async def _scrape_during_a_request(target: Target) -> list[Gauges]:
    baseline, during = target.baseline, []
    probe = target.prober.start(probes.long_generation(baseline, max(16, min(256, int(0.5 / baseline.gap_s)))))
    with trio.move_on_after(target.allowance().first_token_s + 5):
        await probe.output.wait()
        while (gauges := await target.monitor.scrape()) and not probe.done.is_set():
            during.append(gauges)
            await trio.sleep(max(0.03, 3 * baseline.gap_s))
    await target.prober.leave(probe)
    return during
