"""An ingredient that aims at a state of the server counts only where the server showed that state."""

import pytest
from judge.histories import BASELINE, STREAM, coverage, ended, exchange, judge_of, sent
from msgspec.structs import replace

from loadchaos.data import events
from loadchaos.data.op import Cue, Op
from loadchaos.data.record import Gauges, Run

NO_GAUGES = replace(BASELINE, habits=set(), ttft_s=0.02)
TEXT = " ".join(map(str, range(16)))


def tagged(name, at=1.0, end=3.0, text=TEXT, start=None, **row):
    op = Op(STREAM, name="a", workload="chat", tags=(name, "streamed"), start=start or Cue())
    return exchange(at, end, text, op=op, **row)


def hunted(name, made, *gauges, baseline=BASELINE):
    """One round of these requests. The gauges are read at 1.5 s, 2.5 s and so on."""
    history = [event(each) for each in made for event in (sent, ended)]
    history += [events.Scraped(at + 1.5, at + 1.5, each) for at, each in enumerate(gauges)]
    history.sort(key=lambda event: event.at)
    return judge_of(events.Planned(0, [], [name]), history, events.RoundEnded(9), baseline=baseline, kind="hunt")


def count(name, *arguments, **options):
    return coverage(hunted(name, *arguments, **options), f"Requests with {name}").judged


@pytest.mark.parametrize(("running", "waiting", "expected"), [(50, 0, 0), (50, 3, 0), (4, 3, 8)])
def test_saturation_needs_a_queue_in_the_gauges(running, waiting, expected):
    # The first tokens are late either way, as they are in a large batch.
    made = [tagged("saturate", first=2.9) for _ in range(8)]
    assert count("saturate", made, Gauges(running, waiting), Gauges(running, waiting)) == expected


@pytest.mark.parametrize(("first", "expected"), [(1.6, 0), (2.9, 8)])
def test_one_reading_of_a_queue_needs_late_first_tokens_too(first, expected):
    assert (
        count("saturate", [tagged("saturate", first=first) for _ in range(8)], Gauges(4, 4), Gauges(8, 0)) == expected
    )


def test_a_slow_prefill_does_not_explain_waiting_out_a_neighbours_whole_reply():
    made = [tagged("saturate", end=2 + turn, first=1.1 + turn, prompt_tokens=100) for turn in range(6)]
    assert count("saturate", made, baseline=replace(NO_GAUGES, prefill_s=0.01)) == 5


def test_only_the_requests_around_a_refusal_count():
    made = [tagged("saturate"), tagged("saturate", 2, 2.1, "Busy", status=429), tagged("saturate", 4, 5)]
    assert count("saturate", made, Gauges(2, 0)) == 1


@pytest.mark.parametrize(
    ("firsts", "expected"),
    [([1.02] * 8, 0), ([1.4] * 8, 0), ([1.02] * 7 + [2.8], 0), ([1.02] * 2 + [2.5] * 6, 6)],
    ids=["prompt", "a slow batch", "one hiccup", "a queue"],
)
def test_without_gauges_the_first_tokens_show_the_queue(firsts, expected):
    assert count("saturate", [tagged("saturate", first=first) for first in firsts], baseline=NO_GAUGES) == expected


def test_a_state_that_was_never_seen_is_explained_and_meets_nothing():
    judge, run = hunted("saturate", [tagged("saturate")], Gauges(1, 0)), Run("", "", "", 1, "", "")
    run.pairs = [("plain", "saturate"), ("plain", "streamed")]
    judge.update_record(run)
    assert "no request was seen to wait" in coverage(judge, "Requests with saturate").why
    assert run.pairs == [("plain", "streamed")]


@pytest.mark.parametrize(
    ("later", "expected"), [(Gauges(kv=0.4, preempted=2), 0), (Gauges(kv=0.97), 1), (Gauges(preempted=3), 1)]
)
def test_an_overfilled_cache_is_seen_in_the_gauges(later, expected):
    assert count("overfill-cache", [tagged("overfill-cache")], Gauges(kv=0.2, preempted=2), later) == expected


@pytest.mark.parametrize(("cached", "counted", "expected"), [(None, 0, 0), (8, 0, 0), (64, 0, 3), (None, 70, 2)])
def test_a_shared_prefix_counts_where_it_hit(cached, counted, expected):
    made = [tagged("shared-prefix", cached_tokens=cached) for _ in range(3)]
    assert count("shared-prefix", made, Gauges(cache_hit=500), Gauges(cache_hit=500 + counted)) == expected


@pytest.mark.parametrize(("prefilled", "expected"), [(1.1, 0), (None, 0), (1.5, 1)])
def test_a_short_request_must_arrive_during_the_prefill(prefilled, expected):
    long, short = tagged("during-prefill", first=prefilled), tagged("during-prefill", 1.2, start=Cue("sent", of="a"))
    short.row.key = long.row.group + ".b"
    assert count("during-prefill", [long, short]) == expected


@pytest.mark.parametrize(("left", "expected"), [("waiting", 1), ("reply", 0)])
def test_only_a_stream_shows_that_a_cancel_came_in_its_prefill(left, expected):
    made = tagged("cancelled-prefills", text="", ending="left", left=left, status=0)
    assert count("cancelled-prefills", [made]) == expected
