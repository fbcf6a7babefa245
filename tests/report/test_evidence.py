import pytest
from msgspec.structs import replace
from report import records

from loadchaos.data.exchange import Call, Choice, Refusal
from loadchaos.data.record import Incident
from loadchaos.report import evidence, series


def test_a_mark_deep_in_a_long_reply_stays_in_view() -> None:
    excerpt = evidence.excerpt("Content", "a" * 9000 + "!!!" + "b" * 9000, "!!!", 600)
    assert excerpt.mark == "!!!" and excerpt.before.endswith("aaa") and excerpt.after.startswith("bbb")
    assert len(excerpt.before + excerpt.after) < 600


def test_thinning_keeps_the_culprit_and_the_last_cancel() -> None:
    finding = records.bad_json()
    finding.traffic = [records.visit(index, finding.at) for index in range(300)]
    lanes = evidence.lanes(finding, 10)
    assert lanes and (len(lanes.lanes), lanes.omitted) == (10, 290)
    assert {"1.2.a", "1.1.a"} <= {lane.row.key for lane in lanes.lanes}
    assert all(0 <= lane.start <= lane.first <= lane.end <= 100 for lane in lanes.lanes)


def test_charts_are_rates_and_leave_out_what_the_server_does_not_say() -> None:
    charts = {chart.title: chart for chart in series.timeline(records.passing(3, noise=0), 7).charts}
    assert charts["Output"].series[0].values == [1000, 1000, 1000]
    assert "KV cache in use" in charts and "Server file descriptors" not in charts


def test_a_very_short_window_makes_no_spike() -> None:
    record = records.passing(3, noise=0)
    first, second, third = record.slices
    border = second.start + 0.001
    record.slices = [first, replace(second, end=border), replace(third, start=border)]
    assert series.timeline(record, 7).charts[0].series[0].values == pytest.approx([2000, 500], rel=0.01)


def test_a_lone_outlier_stays_visible_in_a_distribution() -> None:
    heights = [height for height, _ in series.distribution({900: 1_000_000, 1500: 1}).bars]
    assert [height for height in heights if height] == [100, 2]


@pytest.mark.parametrize(
    ("calls", "where", "mark", "marked"),
    [
        ([Call("1", "get", '{"a": 7}')], "tool_calls", "", '{"a": 7}'),
        ([Call("1", "get", '{"a": 7}')], "tool_calls", "text that was trimmed away", '{"a": 7}'),
        ([Call("1", "get7", '{"a": 7}')], "tool_calls", "7", "7"),
        ([Call("1", "get", '{"get": 7}')], "tool_calls", "get", "get"),
        ([Call("1", "get", "")], "tool_calls", "", "(empty)"),
        ([Call("1", "get", ""), Call("2", "get", "{}")], "tool_calls", "", "(empty)"),
        ([], "tool_calls", "", "(the reply holds no tool call)"),
        ([], "content", "", "It is 7."),
        ([], "reasoning", "", "(empty)"),
    ],
)
def test_the_offending_part_is_marked_once(calls, where, mark, marked) -> None:
    example = records.bad_json().examples[0]
    example.symptom = replace(example.symptom, where=where, mark=mark)
    example.exchange.reply.choices = {0: Choice("It is 7.", calls=calls)}
    assert [part.mark for part in evidence.shown(example, 2000).reply if part.mark] == [marked]


def test_a_failure_that_names_no_part_has_its_error_marked() -> None:
    example = records.bad_json().examples[0]
    example.symptom = replace(example.symptom, where="", mark="")
    example.exchange.reply.error = Refusal("The engine is dead", 500)
    assert [part.mark for part in evidence.shown(example, 2000).reply if part.mark] == ["The engine is dead"]


def test_a_crash_shows_the_requests_nearest_to_it() -> None:
    crash = records.crash()
    near = [records.visit(4 * index, crash.at) for index in range(5)]
    earlier = [records.visit(4 * index + 2, crash.at - 1) for index in range(20)]
    for each in earlier:
        each.row.flagged = True
    crash.traffic = earlier + near
    assert {lane.row.key for lane in evidence.lanes(crash, 5).lanes} == {each.row.key for each in near}


def test_gauges_end_when_the_server_exits_and_resume_with_it() -> None:
    record = records.passing(10)
    record.findings = [records.crash(at=5.8)]
    record.incidents = [Incident(10.0, "restart", "Restarted")]
    charts = {chart.title: chart for chart in series.timeline(record, 14).charts}
    for title in ("KV cache in use", "Server memory"):
        assert [value is None for value in charts[title].series[0].values] == [False] * 4 + [True] * 4 + [False] * 2
