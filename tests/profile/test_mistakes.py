"""Each mistake is told with its file, line, key and fix."""

import subprocess
import sys
from pathlib import Path

import pytest

from loadchaos.data.errors import UsageError
from loadchaos.profile.load import load_profile


def steps(*members: str) -> str:
    return "scripts: {steps: [" + ", ".join(f"{{body: {{}}, {member}}}" for member in members) + "]}"


def custom(members: str) -> str:
    return f"workloads: {{kind: custom, body: {{prompt: x}}, {members}}}"


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("seed: 1\nseed: 2", "p.yaml:2: seed: duplicate key (first on line 1)"),
        ("load:\n\trate: 2\n\tduration: 3", "p.yaml:2: a tab in the indentation (also on lines 3)"),
        ("seed:\xa07\nmode: load", "p.yaml:1: a no-break space"),
        ("seed: 1\ndescription: 'open\n\n", "p.yaml:2: not valid YAML"),
        ("seed: 1\n---\nseed: 2", "a second YAML document"),
        ("description: !!python/name:os.getcwd x", "tags are not supported"),
        ("- a", "`key: value` lines"),
        ("duration: 5m", "it belongs under load"),
        ("workloads: {temperature: 0}", "go under extra"),
        ("workloads: {max_tokens: 32-512}", "[low, high]"),
        ("workloads: {max_tokens: [9, 3]}", "swap"),
        ("workloads: {ingredients: [plain]}", "ingredients.plain: unknown name"),
        ("workloads: {kind: chat, parallel: 1}", "set kind: tools"),
        ("workloads: {kind: custom}", "exactly one of body and file"),
        ("workloads: {kind: custom, file: gone.jsonl}", "no such file"),
        ("workloads: [{name: a}, {name: a}]", "workloads.1.name: item 0 has this name too"),
        ("hunt: {exclude: [logprob]}", "did you mean logprobs?"),
        ("probes: false\nslo: {max_kl: 0.01}", "max_kl: this is measured on verified replies, and `probes: false`"),
        ("verify: {share: 0}\nslo: {max_logprob_diff: 0.01}", "set verify.share above 0"),
        ("mode: capacity\nslo: {max_kl: 0.01}", "set verify.share above 0"),
        ("probes: false\nverify: {share: 0.5}", "verify.share: `probes: false` turns verification off"),
        ("mode: gateway\nupstream: {port: 9100}\nverify: {share: 1}", "verify.share: a gateway's test has no model"),
        ("load: {rate: .nan}", "write a number"),
        ("load: {rate: 1e999}", "write a number"),
        ("load: {requests: '1,000'}", "ambiguous"),
        ("load: {requests: true}", "whole number"),
        ("load: {concurrency: 0}", "at least 1"),
        ("load: {duration: 0s}", "longer than 0"),
        ("load: {duration: 1h30}", "write a duration"),
        ("load: {rate: 1, concurrency: 2}", "keep only one"),
        ("load: {stages: [{duration: 1, rate: 1}, {duration: 1, concurrency: 1}]}", "load.stages.1: stages cannot mix"),
        ("load: {stages: [{rate: 1}]}", "load.stages.0.duration: is missing"),
        ("target: {url: 'ftp://h'}", "http or https"),
        ("target: {headers: {'a b': c}}", "not a header's name"),
        ('target: {headers: {a: "b\\nc"}}', "line break"),
        ("target: {extra: {t: .inf}}", "JSON has no infinity"),
        ("target: {api_key_env: MY_KEY}", "MY_KEY is not set"),
        ("target: {model: '${NOT_THERE}'}", "NOT_THERE is not set"),
        ("target: {launch: 'serve ${NOT_THERE}'}", "NOT_THERE is not set"),
        ("chaos: {processes: kill}", "set target.launch"),
        ("slo: {workload: tool}", "did you mean tools?"),
        ("findings: {code: leak}", "changes nothing"),
        (custom("expect: {regex: '('}"), "not a regular expression"),
        (custom("expect: {schema: {type: strng}}"), "not a valid JSON Schema"),
        (steps("follows: ghost"), "no step of that name"),
        (steps("name: a, follows: b", "name: b, start: {of: a}"), "break the cycle"),
        (steps("name: a, twin: a"), "break the cycle"),
        (steps("start: {event: token}"), "name another step with `of`"),
        (steps("name: a", "leave: {of: a, event: upload}"), "only for a step's own leave"),
        (steps("leave: {event: tick}"), "multiple of delay"),
    ],
)
def test_one_mistake_gets_one_message(refusal, text, told):
    message = refusal(text)
    assert told in message
    assert message.startswith("p.yaml:")
    assert "\n" not in message


def test_all_mistakes_come_at_once(refusal):
    text = "chaos:\n  cancel: 30\nlaod: {}\nworkloads:\n  - {kind: costum, body: {prompt: x}}\nslo: {workload: z}\n"
    assert refusal(text, rate=-1).splitlines() == [
        "5 mistakes:",
        "  --rate: load.rate: cannot use -1: it must be more than 0",
        "  p.yaml:2: chaos.cancel: cannot use 30: a share is at most 1; did you mean 30% or 0.3?",
        "  p.yaml:3: laod: unknown key; did you mean load?",
        "  p.yaml:5: workloads.0.kind: cannot use costum: did you mean custom?",
        "  p.yaml:6: slo.0.workload: no workload has that name; use one of chat",
    ]


def test_legal_keys_do_not_depend_on_docstrings():
    Path("p.yaml").write_text("workloads: {kind: chat, turns: 2, parallel: 1}")
    program = "from loadchaos.profile.load import load_profile; load_profile('p.yaml', need_url=False)"
    done = subprocess.run([sys.executable, "-OO", "-c", program], capture_output=True, text=True, check=False)
    assert done.stderr.endswith(
        "UsageError: p.yaml:1: workloads.0.parallel: a chat workload has no such key; remove it, or set kind: tools\n"
    )


def test_a_schema_reference_is_never_retrieved(refusal, tmp_path):
    (tmp_path / "s.json").write_text('{"type": "string"}')
    assert "not a valid JSON Schema" in refusal(custom(f"expect: {{schema: {{$ref: '{tmp_path.as_uri()}/s.json'}}}}"))


def test_limits(refusal):
    aliases = "".join(f"a{level + 1}: &a{level + 1} [{f'*a{level}, ' * 9}]\n" for level in range(12))
    assert "once aliases are expanded" in refusal("a0: &a0 x\n" + aliases)
    assert "128 levels" in refusal("a: " + "[" * 200 + "]" * 200)
    assert "128 levels" in refusal("a: &a " + "[" * 99 + "]" * 99 + "\nb: " + "[" * 99 + "*a" + "]" * 99)
    assert "no finished anchor" in refusal("a: &a [*a]")
    assert "32 MiB" in refusal("#" * (32 * 2**20 + 1))


@pytest.mark.parametrize(
    ("source", "told"),
    [({}, "add --url"), ("latin.yml", "did you mean latin.yaml"), ("latin.yaml", "latin.yaml:2: this is not UTF-8")],
)
def test_sources_that_cannot_be_used(source, told):
    Path("latin.yaml").write_bytes(b"seed: 1\ndescription: caf\xe9")
    with pytest.raises(UsageError, match=told):
        load_profile(source)
