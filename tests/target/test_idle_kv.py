"""The KV cache of an idle server, watched on a virtual clock."""

from types import SimpleNamespace

import pytest
import trio
import trio.testing
from judge.histories import BASELINE, found, judge_of, probe

from loadchaos.checks.liveness import idle_trials
from loadchaos.data.events import Scraped
from loadchaos.data.record import Gauges
from loadchaos.judge.history import History


def watched(gauges_at, page="", kv_of_one_request=0.0, pings=None):
    """The findings for a server whose gauges are this function of the time since the load."""

    async def watch():
        began = trio.current_time()
        history = History(judge_of(), lambda: trio.current_time() - began)
        monitor = SimpleNamespace(latest=None, pages=[page], lag_s=0, kv_of_one_request=kv_of_one_request)

        async def scrape():
            monitor.latest = gauges_at(history.now())
            history.append(Scraped(history.now(), history.now(), monitor.latest))
            return monitor.latest

        async def ask(op):
            if pings is not None:
                pings.append(history.now())
            return probe(history.now(), history.now())

        monitor.scrape = scrape
        log = SimpleNamespace(catch_up=trio.lowlevel.checkpoint)
        allowance = history.view.allowance(0)
        target = SimpleNamespace(baseline=BASELINE, monitor=monitor, log=log, ask=ask, allowance=lambda: allowance)
        await idle_trials.watch_after_load(target, history)
        return found(history.judge)

    return trio.run(watch, clock=trio.testing.MockClock(autojump_threshold=0))


@pytest.mark.parametrize(("kept_s", "expected"), [(30, []), (3600, [("error", "leak", "kv")])])
def test_a_prefill_workers_lease_is_waited_out(kept_s, expected):
    assert watched(lambda now: Gauges(running=0, kv=0.2 if now < kept_s else 0)) == expected


def test_the_watchs_own_requests_take_a_lease_too():
    pings = [0]
    assert watched(lambda now: Gauges(running=0, kv=0.01 * sum(now - at < 30 for at in pings)), pings=pings) == []


def test_a_lease_may_end_only_when_the_engine_next_works():
    pings = [0]
    assert watched(lambda now: Gauges(running=0, kv=0.2 if pings[-1] < 30 else 0), pings=pings) == []


def test_a_lease_that_is_too_long_to_wait_for_makes_it_a_warning():
    page = "vllm:mooncake_num_kv_expired_reqs_total 0"
    assert watched(lambda now: Gauges(running=0, kv=0.2), page) == [("warning", "leak", "kv")]


def test_the_blocks_of_a_client_that_has_just_come_are_no_leak():
    assert watched(lambda now: Gauges(running=1 if now else 0, kv=0.2)) == []


def test_a_lagging_gauge_may_show_the_state_of_one_request():
    assert watched(lambda now: Gauges(running=0, kv=0.02, lag_steps=40), kv_of_one_request=0.02) == []
