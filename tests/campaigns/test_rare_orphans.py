"""An orphan that a few requests do not bring back, against a made-up engine on a virtual clock."""

from math import inf
from types import SimpleNamespace

import pytest
import trio
import trio.testing
from judge.histories import BASELINE, STREAM, judge_of, probe
from msgspec.structs import replace

from loadchaos.checks.liveness import idle_trials, repeat_trials
from loadchaos.data.events import Held, Scraped
from loadchaos.data.op import Cue, Op
from loadchaos.data.record import Gauges
from loadchaos.judge.history import History

TOKENS_PER_S = 200


def outcome(*, strands_every=inf, ends_at=inf, context=100_000, gets_prompts=False):
    """One request is held until `ends_at`. Of the clients that leave from now on, some strand another."""
    baseline, leavers = replace(BASELINE, context=context), []

    async def rule_out():
        began = trio.current_time()
        history = History(judge_of(baseline=baseline), lambda: trio.current_time() - began)
        monitor = SimpleNamespace(latest=None, lag_s=0)

        async def scrape():
            now = history.now()
            running = (now < ends_at) + len(leavers) // strands_every
            prompted = 100 + now // 40 * gets_prompts
            monitor.latest = Gauges(running=running, generated=TOKENS_PER_S * now, prompted=prompted)
            history.append(Scraped(now, now, monitor.latest))
            return monitor.latest

        async def ask(op, within_s, as_is=False):
            await trio.sleep(0.05)
            if op.leave:
                leavers.append(op)
            return probe(history.now(), history.now())

        async def leave(*probes):
            return []

        monitor.scrape = scrape
        target = SimpleNamespace(
            baseline=baseline, profile=history.view.profile, monitor=monitor, status=SimpleNamespace(),
            prober=SimpleNamespace(ask=ask, leave=leave), patience_s=lambda op: 10,
            allowance=lambda: history.view.allowance(0),
        )  # fmt: skip
        suspects = [Op(STREAM, leave=Cue("token", count=3))]
        held = await repeat_trials.with_repeat(
            target, history, Held(1, 7, TOKENS_PER_S), idle_trials.wait_for_release, suspects
        )
        return held.repeat

    return trio.run(rule_out, clock=trio.testing.MockClock(autojump_threshold=0))


@pytest.mark.parametrize(("strands_every", "expected"), [(1, "held"), (40, "held"), (inf, "released")])
def test_a_rare_race_is_brought_back_by_many_requests(strands_every, expected):
    assert outcome(strands_every=strands_every) == expected


@pytest.mark.parametrize(
    ("server", "expected"),
    [({}, "held"), ({"ends_at": 40}, "released"), ({"gets_prompts": True}, "released")],
    ids=["it never ends", "it fills its context and ends", "one request follows another"],
)
def test_no_client_can_ask_for_more_than_the_context(server, expected):
    assert outcome(context=40 * TOKENS_PER_S, **server) == expected
