from report import records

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


def test_a_lone_outlier_stays_visible_in_a_distribution() -> None:
    heights = [height for height, _ in series.distribution({900: 1_000_000, 1500: 1}).bars]
    assert [height for height in heights if height] == [100, 2]
