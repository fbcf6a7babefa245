"""`extends`, flags and `--set`."""

from pathlib import Path

import pytest

from loadchaos.data.profile import Load, Stage

STAGES = "load: {stages: [{duration: 1m, concurrency: 2}, {duration: 30s, concurrency: 4}]}"
TIMED = "load: {duration: 5m, concurrency: 32}"


@pytest.mark.parametrize(
    ("text", "options", "sets", "expected"),
    [
        (TIMED, {"rate": 2.5, "requests": None}, [], Load(duration=300, rate=2.5)),
        (TIMED, {"requests": 9}, [], Load(requests=9, concurrency=32)),
        (TIMED, {"duration": "90s"}, ["load.requests=9"], Load(duration=90, requests=9, concurrency=32)),
        (TIMED, {"concurrency": 2}, ["load.rate=3"], Load(duration=300, rate=3)),
        (TIMED, {}, ["load={rate: 3}"], Load(duration=300, rate=3)),
        (TIMED, {}, ["load.rate=null"], Load(duration=300, concurrency=32)),
        (TIMED, {}, ["load.stages=[{duration: 2s, rate: 1}]"], Load(stages=[Stage(2, rate=1)])),
        (STAGES, {"rate": 3}, [], Load(duration=90, rate=3)),
        (STAGES, {"rate": 3, "requests": 5}, [], Load(requests=5, rate=3)),
    ],
)
def test_overrides_displace_their_alternatives(load, text, options, sets, expected):
    assert load(text, *sets, **options).profile.load == expected


def test_set_reaches_everywhere(load):
    profile = load(
        "slo: {ttft: {p50: 1s}}",
        "workloads.1.weight=5",
        "workloads[3]={kind: chat, name: new}",
        "slo.0.itl.p99=20ms",
        "target.extra.logit_bias.42=-1",
        "target.launch=serve --config '{\"a\": 1}' # really",
        "target.model='007'",
    ).profile
    assert [workload.weight for workload in profile.workloads] == [6, 5, 2, 1]
    assert (profile.slo[0].ttft.p50, profile.slo[0].itl.p99) == (1, 0.02)
    assert profile.target.extra == {"logit_bias": {"42": -1}}
    assert (profile.target.launch, profile.target.model) == ("serve --config '{\"a\": 1}' # really", "007")


def test_set_leaves_an_alias_alone(load):
    workloads = load("workloads: [&a {weight: 2}, *a]", "workloads.0.weight=3").profile.workloads
    assert [workload.weight for workload in workloads] == [3, 2]


def test_mistakes_name_the_flag(refusal):
    message = refusal("", "seed", "workloads.9.weight=1", "chaos.cancl=0", "load.burst=[", rate=1, concurrency=1)
    for told in ("KEY=VALUE", "a list of 3", "--set: chaos.cancl", "--set: load.burst: not valid", "--rate: load.rate"):
        assert told in message


def test_extends_merges_and_keeps_each_files_folder(load, tmp_path):
    Path("team").mkdir()
    Path("team/base.yaml").write_text(f"target: {{url: 'h:1', log: s.log, headers: {{A: b, C: d}}}}\n{STAGES}")
    profile = load("extends: team/base.yaml\ntarget: {model: m, headers: {C: null}}\nload: {rate: 4}").profile
    assert (profile.target.url, profile.target.model, profile.target.headers) == ("h:1", "m", {"A": "b"})
    assert profile.target.log == str(tmp_path / "team/s.log")
    assert profile.load == Load(duration=90, rate=4)


def test_extends_refuses_a_cycle_and_names_the_file_at_fault(refusal):
    Path("b.yaml").write_text("seed: x\nextends: p.yaml")
    message = refusal("extends: b.yaml")
    assert "b.yaml:2: extends: a cycle: p.yaml -> b.yaml -> p.yaml" in message
    assert "b.yaml:1: seed" in message
