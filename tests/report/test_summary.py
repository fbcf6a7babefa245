import pytest
from report import records

from loadchaos.data import text
from loadchaos.report.summary import summarize


def test_counts_the_load_apart_from_the_probes() -> None:
    summary = summarize(records.passing(10, noise=0))
    assert (summary.verdict, summary.state, summary.cut_short, summary.reasons) == ("pass", "finished", False, [])
    assert (summary.requests.sent, summary.requests.completed, summary.requests.cancelled) == (200, 140, 60)
    assert (summary.output_tokens, summary.output_tokens_per_s, summary.requests_per_s) == (10_000, 1000, 14)
    assert (summary.probes.requests, summary.probes.output_tokens) == (12, 96)
    assert (summary.cancels, summary.workloads["chat"].judged) == ({"stream": 40, "waiting": 20}, 70)
    assert summary.ttft_ms.p50 == pytest.approx(100, rel=0.1)


def test_errors_come_first_with_what_surrounded_them() -> None:
    crash, bad_json = summarize(records.failing()).findings
    assert (crash.code, crash.rate, crash.in_flight_count) == ("crash", None, 6)
    assert [request.key for request in crash.cancels_before] == ["1.1.a", "1.5.a", "1.9.a"]
    assert bad_json.rate and bad_json.rate.low < bad_json.rate.share == 0.03 < bad_json.rate.high


def test_a_killed_run_keeps_the_speed_of_its_unrecorded_round() -> None:
    summary = summarize(records.cut_short())
    assert (summary.verdict, summary.state, summary.cut_short) == ("inconclusive", "cut short", True)
    assert (summary.seconds, summary.load_seconds) == (12, 10)
    assert summary.output_tokens_per_s == pytest.approx(1000, rel=0.1)


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        (text.percent(0), "0%"),
        (text.percent(0.0000031), "0.00031%"),
        (text.percent(0.0999), "10%"),
        (text.percent(1), "100%"),
        (text.number(999.7), "1,000"),
        (text.milliseconds(None), "–"),
        (text.milliseconds(1234), "1.23 s"),
        (text.duration(59.7), "1 min"),
        (text.duration(28_860), "8 h 1 min"),
        (text.clock(7447), "2:04:07"),
        (text.plain("a\x1b[0m\r\n\u202e\ud800é"), "a\\x1b[0m\n\\u202e\\ud800é"),
    ],
)
def test_formats(shown: str, expected: str) -> None:
    assert shown == expected
