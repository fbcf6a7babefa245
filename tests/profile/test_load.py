"""Spellings, short forms, defaults and encodings."""

from pathlib import Path

import pytest

from loadchaos.data.op import Cue
from loadchaos.profile.load import load_profile

CLEAN = "seed: 7\ndescription: café\ntarget:\n  url: localhost:8000\nchaos: {cancel: 0.25}\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\r\n", "\r", "\t\n\n"])
def test_encodings_and_line_ends_give_the_clean_result(load, encoding, newline):
    Path("прóфиль.yaml").write_bytes(CLEAN.replace("\n", newline).encode(encoding))
    loaded = load_profile("прóфиль.yaml")
    assert (loaded.profile, loaded.name) == (load(CLEAN).profile, "прóфиль")


@pytest.mark.parametrize("text", [f"```yaml\n{CLEAN}```\n", f"---\n{CLEAN}---\n", CLEAN.replace(": ", ":\t")])
def test_pasted_text_gives_the_clean_result(load, text):
    assert load(text).profile == load(CLEAN).profile


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("90s", 90), ("1.5h", 5400), ("1h30m", 5400), ("2 Min", 120), ("250ms", 0.25)]
)
def test_durations(load, text, seconds):
    assert load(f"load: {{duration: {text}}}").profile.load.duration == seconds


@pytest.mark.parametrize(("text", "size"), [("null", 10**8), ("0", 0), ("1.5 GB", 15 * 10**8), ("512KiB", 2**19)])
def test_sizes(load, text, size):
    assert load(f"record: {{exchanges: {text}}}").profile.record.exchanges == size


def test_short_forms(load):
    profile = load("""
target: {metrics_url: "http://a/metrics", notes: vllm 0.28, headers: {X-Version: 1.10}}
chaos: {cancel: 30 %}
workloads:
  - {kind: CHAT, stream: false, max_tokens: 64, ingredients: [Stop_String, {n: 10%}], languages: hindi}
slo: {ttft: {p99: 500ms}}
scripts:
  steps:
    - {name: a, start: 1s, leave: {event: token, count: 3}, body: {prompt: x}}
    - {start: {of: a}, leave: 5s, body: {prompt: y}}
""").profile
    (chat,), (first, second) = profile.workloads, profile.scripts[0].steps
    assert profile.target.metrics_url == ["http://a/metrics"]
    assert (profile.target.notes, profile.target.headers) == ({"notes": "vllm 0.28"}, {"X-Version": "1.10"})
    assert (profile.chaos.cancel, profile.slo[0].ttft.p99) == (0.3, 0.5)
    assert (chat.kind, chat.stream, chat.max_tokens, chat.languages) == ("chat", 0, (64, 64), ["hindi"])
    assert chat.ingredients == {"stop-string": 1, "n": 0.1}
    assert (first.start, first.leave) == (Cue(delay=1), Cue("token", count=3))
    assert (second.name, second.start, second.leave) == ("step-2", Cue("end", "a"), Cue(delay=5))


def test_bodies_keep_to_json(load):
    body = r"""{"prompt": "\ud83d\ude00 ${a.b} ${name} RAW", day: 2024-01-02, word: no, zip: 007, t: 1e-3,
      logit_bias: {123: -100}, none: null, "on": true}""".replace("RAW", "\x7f\x85\u2028")
    assert load(f"workloads: [{{kind: custom, body: {body}}}]").profile.workloads[0].body == {
        "prompt": "😀 ${a.b} ${name} \x7f\x85\u2028",
        "day": "2024-01-02",
        "word": "no",
        "zip": "007",
        "t": 0.001,
        "logit_bias": {"123": -100},
        "none": None,
        "on": True,
    }


def test_defaults_are_filled_in(load):
    profile = load("").profile
    assert isinstance(profile.seed, int)
    assert [(each.name, each.weight) for each in profile.workloads] == [("chat", 6), ("structured", 2), ("tools", 2)]
    assert load("mode: hunt").profile.workloads == []
    assert load("scripts: {steps: {body: {}}}").profile.workloads == []


def test_names_avoid_those_given(load):
    workloads = load("workloads: [{}, {name: chat-2}, {}]").profile.workloads
    assert [workload.name for workload in workloads] == ["chat", "chat-2", "chat-3"]


def test_anchors_and_merge_keys(load):
    workloads = load("workloads:\n- &a {kind: tools, weight: 2}\n- {<<: *a, weight: 3}").profile.workloads
    assert [(workload.kind, workload.weight) for workload in workloads] == [("tools", 2), ("tools", 3)]


def test_python_data(tmp_path):
    body = {"prompt": "12", "logit_bias": {7: 1.5}}
    source = {"target": {"url": "h:1", "log": Path("s.log")}, "workloads": [{"kind": "custom", "body": body}]}
    profile = load_profile(source).profile
    assert profile.target.log == str(tmp_path / "s.log")
    assert profile.workloads[0].body == {"prompt": "12", "logit_bias": {"7": 1.5}}


def test_no_warning_shows_a_secret(load):
    (warning, *_) = load("target: {extra: {api_key: sk-abcdef123456, stop: None}}").warnings
    assert "None" in warning and "abcdef123456" not in warning


def test_the_old_servers_commands_are_left_out_when_another_is_named():
    profile = {"against": {"url": "127.0.0.1:1", "launch": "serve"}}
    assert load_profile(profile, [], {"target.url": "h:3", "against.url": "127.0.0.1:1"}).profile.against.launch
    assert not load_profile(profile, [], {"target.url": "h:3", "against.url": "127.0.0.1:2"}).profile.against.launch
