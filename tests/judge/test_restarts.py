"""One replica of several goes away, and may come back."""

import pytest
from judge.histories import feed, found, judge_of, request

from loadchaos.data import events
from loadchaos.data.events import ReplicaPage
from loadchaos.data.record import Gauges

TARGET = {"replicas": 2, "metrics_url": ["http://a/metrics", "http://b/metrics"]}
OLD, NEW, GONE = {"started": 900}, {"started": 2000}, {"answer": "refused"}
UNEXPLAINED = [("warning", "crash", "replica gone unexplained")]


def scraped(at, b):
    pages = [ReplicaPage("http://a/metrics", started=900, generated=at * 1000), ReplicaPage("http://b/metrics", **b)]
    return events.Scraped(at, at, None if "answer" in b else Gauges(running=0), replicas=pages)


def away(*during, old=OLD, new=NEW):
    """Replica b is down from 2 s to 8.5 s, while a goes on serving."""
    served = [*request(6, 7), events.Flowed(7, 7)]
    history = [scraped(1, old), *during, scraped(2, GONE), served, scraped(7.5, GONE)]
    return judge_of(*history, [scraped(8.5, new), events.LoadCleared(8.7)] if new else [], target=TARGET)


@pytest.mark.parametrize(("old", "new"), [(OLD, NEW), ({"generated": 500}, {"generated": 3})])
def test_it_is_named_and_its_outage_is_timed(old, new):
    judge = away(request(1.5, 2, "one two", ending="cut"), old=old, new=new)
    assert found(judge) == [("error", "crash", "restarted")]
    (crash,) = judge.findings()
    assert (crash.title, crash.at, crash.casualties) == ("The replica at http://b/metrics restarted", 2, 1)
    assert "an outage of 6.5 s" in crash.seen


def test_a_restart_that_failed_no_request_may_be_a_rollout():
    judge = away()
    assert found(judge) == UNEXPLAINED
    assert any("may be a crash" in doubt for doubt in judge.doubts())


def test_a_restart_is_a_crash_if_clients_were_turned_away_or_the_log_says_so():
    assert found(away(request(1.5, 2, "no upstream", status=503))) == [("error", "crash", "restarted")]
    death = events.Logged(1.8, events.LogEntry("fatal", "CUDA error", "CUDA error: no", "CUDA error: no"))
    assert found(away(death)) == [("error", "crash", "CUDA error: no")]


def test_a_replica_that_never_comes_back_is_no_pass():
    judge = away(new=None)
    assert found(judge) == UNEXPLAINED
    assert "http://b/metrics" in judge.findings()[0].title


def test_failures_are_their_own_if_only_the_page_was_away():
    judge = away(request(1.5, 2, "one two", ending="cut"), new=OLD)
    assert found(feed(judge, events.Flowed(12, 12))) == [("error", "stream-cut", "cut")]


def test_a_replica_that_cuts_its_clients_and_never_comes_back_has_crashed():
    judge = away(request(1.5, 2, "one two", ending="cut"), new=None)
    assert found(judge) == [("error", "crash", "gone")]
    (crash,) = judge.findings()
    assert ("http://b/metrics" in crash.title, crash.at, crash.casualties) == (True, 2, 1)


def test_failures_wait_for_a_page_that_hangs_while_its_replica_is_down():
    cut, served = request(1.5, 2, "one two", ending="cut"), [*request(6, 7), events.Flowed(7, 7)]
    judge = judge_of(scraped(1, OLD), cut, served, scraped(8.5, NEW), events.LoadCleared(8.7), target=TARGET)
    assert found(judge) == [("error", "crash", "restarted")]
    assert "an outage of 6.5 s" in judge.findings()[0].seen
