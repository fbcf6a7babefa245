"""What the server's gauges can be trusted with."""

import trio

from loadchaos.data.baseline import Feature
from loadchaos.data.op import Op
from loadchaos.data.record import Gauges
from loadchaos.plan import probes
from loadchaos.plan.recipe import merged
from loadchaos.supervise.session import Session


async def learn_gauges(session: Session, at_start: Gauges | None, prompted_before: int) -> None:
    """Watch the gauges across one request of our own, to learn what they can be trusted with."""
    baseline, monitor = session.baseline, session.monitor
    session.phase = "baseline: gauges"
    if at_start is None or (before := await monitor.scrape()) is None:
        baseline.features["gauges"] = Feature("absent", "no metrics page with a known gauge")
        return
    ours = session.run.probes.prompt_tokens - prompted_before
    others_prompted = bool(ours) and (before.prompted or 0) - (at_start.prompted or 0) > 1.3 * ours + 50
    fields = {"max_tokens": max(16, min(256, int(0.5 / baseline.gap_s)))}
    probe = session.prober.start(Op(merged(probes.long_generation(baseline, 0).body, fields)))
    during: list[Gauges] = []
    with trio.move_on_after(session.allowance().first_token_s + 5):
        await probe.output.wait()
        while (gauges := await monitor.scrape()) and not probe.done.is_set():
            during.append(gauges)
            await trio.sleep(max(0.03, 3 * baseline.gap_s))
    await session.prober.leave(probe)
    after = await monitor.scrape()
    for _ in range(5):
        if after and (after.busy or (after.kv or 0) > (at_start.kv or 0)):
            await trio.sleep(0.2)
            after = await monitor.scrape()
    await trio.sleep(0.1)
    later = await monitor.scrape()
    if not after or not later:
        baseline.features["gauges"] = Feature("absent", "the metrics page stopped answering")
        return
    baseline.shared = others_prompted or (later.generated or 0) > (after.generated or 0) + 1
    if len({gauges.generated for gauges in during}) > 1:
        baseline.habits.add("live-counter")
    if any((gauges.busy or 0) > (later.busy or 0) for gauges in during):
        baseline.habits.add("live-gauge")
    if later.kv is not None and later.kv <= (at_start.kv or 0) < max((gauges.kv or 0 for gauges in during), default=0):
        baseline.habits.add("kv-empties")
    monitor.stuck, monitor.stuck_kv = later.busy or 0, later.kv or 0
    why = "they do not follow a request as it runs"
    if baseline.shared or not monitor.sees_all:
        why = (
            "other clients use the server"
            if baseline.shared
            else "they show one replica of several; set target.metrics_url"
        )
        monitor.distrust()
    trusted = baseline.habits & {"live-counter", "live-gauge"}
    baseline.features["gauges"] = Feature("enforced") if trusted else Feature("accepted", why)
