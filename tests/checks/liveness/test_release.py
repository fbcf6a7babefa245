"""orphan, and the leaks that show on an idle server."""

from itertools import pairwise

import pytest
from judge.histories import BASELINE, coverage, found, judge_of, probe, request
from msgspec.structs import replace

from loadchaos.checks.liveness.release import DEPARTURES, departures_of, describe
from loadchaos.data import events
from loadchaos.data.baseline import Feature
from loadchaos.data.events import Held
from loadchaos.data.finding import Symptom
from loadchaos.data.record import Gauges
from loadchaos.judge import gauges

CANCEL = request(1, 2, ending="left")


@pytest.mark.parametrize(
    ("held", "expected"),
    [
        (None, []),
        (Held(1, 7, tokens_per_s=40), [("error", "orphan", "idle")]),
        (Held(1, 7, tokens_per_s=0, gauge_responds=True), [("error", "leak", "slots")]),
        (Held(1, 7, tokens_per_s=0), [("warning", "leak", "slots")]),
    ],
    ids=["idle", "generating", "slot kept", "gauge may be stale"],
)
def test_what_the_server_holds_after_the_load(held, expected):
    judge = judge_of(CANCEL, events.IdleWatched(9, held))
    assert (found(judge), coverage(judge, "goes idle").judged) == (expected, 1)


@pytest.mark.parametrize(("in_use", "expected"), [(0.2, ["error"]), (0.002, ["warning"]), (0.0001, [])])
def test_the_kv_cache_of_an_idle_server(in_use, expected):
    assert found(judge_of(CANCEL, events.KvWatched(9, in_use, 7))) == [(each, "leak", "kv") for each in expected]


def test_a_cancel_probe_names_the_way_in_which_its_client_left():
    judge = judge_of(events.CancelWatched(9, DEPARTURES[1], [probe(1, 2, ending="left")], Held(1, 7)))
    assert found(judge) == [("error", "orphan", "idle")]
    assert "not streamed, in decode, beside a neighbour" in judge.findings()[0].title


def test_each_further_api_owes_its_own_cancel_probes():
    has = {"messages": Feature("enforced"), "responses": Feature("absent"), "embeddings": Feature("enforced")}
    baseline = replace(BASELINE, features=BASELINE.features | has)
    streamed, whole = departures_of(baseline)[len(DEPARTURES) :]
    watched = events.CancelWatched(9, whole, [probe(1, 2, ending="left")], Held(1, 7))
    judge = judge_of(watched, baseline=baseline)
    assert "(not streamed, in decode, alone, through Messages)" in judge.findings()[0].title
    assert [coverage(judge, f"({describe(each)})").judged for each in (DEPARTURES[3], streamed, whole)] == [0, 0, 1]


@pytest.mark.parametrize(("ending", "outlasts", "judged"), [("left", True, 1), ("left", False, 0), ("whole", True, 0)])
def test_a_release_counts_only_if_the_generation_would_have_gone_on(ending, outlasts, judged):
    judge = judge_of(events.CancelWatched(9, DEPARTURES[0], [probe(1, 2, ending=ending)], None, outlasts))
    assert (found(judge), coverage(judge, f"({describe(DEPARTURES[0])})").judged) == ([], judged)


@pytest.mark.parametrize(("after", "expected"), [(1, [("error", "orphan", "idle")]), (4, [])])
def test_without_gauges_capacity_must_come_back(after, expected):
    assert found(judge_of(events.CapacityCounted(9, True, 4, after, 7, [probe(1, 2, ending="left")]))) == expected


@pytest.mark.parametrize(("running", "shared", "expected"), [(2, False, ["orphan"]), (1, False, []), (2, True, [])])
def test_under_a_script_the_servers_count_is_held_against_ours(running, shared, expected):
    history = [events.RoundBegan(0, 1, "script", only_scripts=True), *CANCEL, request(0.5, 99)[0]]
    history += [events.Flowed(20, 20), events.Scraped(20, 20, Gauges(running=running))]
    assert [code for _, code, _ in found(judge_of(history, baseline=replace(BASELINE, shared=shared)))] == expected


@pytest.mark.parametrize(
    "counts", [{0.6: 2, 3: 2}, {0.6: 1, 3: 1, 5: 2}], ids=["it came before ours left", "it came after ours was dropped"]
)
def test_under_a_script_another_clients_request_is_no_orphan(counts):
    scrapes = [events.Scraped(at, at, Gauges(running=count)) for at, count in (counts | {20: 2}).items()]
    history = [events.RoundBegan(0, 1, "script", only_scripts=True), request(0, 99)[0], scrapes[0]]
    assert found(judge_of(history, request(1.5, 2, ending="left"), events.Flowed(20, 20), scrapes[1:])) == []


@pytest.mark.parametrize(
    ("repeat", "severity", "is_open"),
    [("held", "error", False), ("released", "warning", False), ("unseen", "warning", True)],
)
def test_held_work_is_an_error_only_once_another_client_is_ruled_out(repeat, severity, is_open):
    judge = judge_of(CANCEL, events.IdleWatched(9, Held(1, 7, 40, repeat=repeat)))
    assert found(judge) == [(severity, "orphan", "idle")]
    assert any("another client" in doubt for doubt in judge.doubts()) == is_open


def test_work_that_a_garbled_round_left_behind_needs_no_repeat():
    garbled = request(1, 2, "one")
    garbled[1].symptoms = (Symptom("degenerate", "garbage", "", "", ""),)
    judge = judge_of(garbled, events.IdleWatched(9, Held(1, 7, 40, repeat="released")), events.RoundEnded(10))
    assert ("error", "orphan", "idle") in found(judge)
    assert "another client" not in judge.findings()[-1].seen


def test_an_idle_router_does_not_show_that_its_engines_are_idle():
    scraped = events.Scraped(8, 8, Gauges(running=0, of_router=True))
    entry = coverage(judge_of(CANCEL, scraped, events.IdleWatched(9)), "goes idle")
    assert (entry.judged, "target.metrics_url" in entry.why) == (0, True)


@pytest.mark.parametrize(
    ("busy", "prompted", "expected"),
    [([4, 4, 3, 1], [0, 50, 90, 200], False), ([2, 2, 2, 2], [0, 50, 90, 200], True), ([1, 2, 1, 3], [0] * 4, True)],
    ids=["prompts counted as our requests end", "new prompts", "new requests"],
)
def test_other_clients_are_told_from_our_own_last_requests(busy, prompted, expected):
    readings = [Gauges(running=count, prompted=tokens) for count, tokens in zip(busy, prompted, strict=True)]
    assert gauges.shows_other_clients(list(pairwise(readings))) == expected
