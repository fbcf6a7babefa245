"""Variables, and the secrets that must reach no output."""

import json
import subprocess
from base64 import b64encode

import pytest

from loadchaos.profile.recorded import recorded_redactor
from loadchaos.profile.write import dump_profile, quote

SECRET = "s3cr3t-Value-0123456789"


def shell(command: str) -> str:
    return subprocess.run(command, shell=True, capture_output=True, text=True, check=True).stdout


def test_variables_expand_and_stay_in_the_yaml(load, monkeypatch, tmp_path):
    for name, value in {"HOST": "h", "N": "12", "EMPTY": "", "LOG": "s.log"}.items():
        monkeypatch.setenv(name, value)
    loaded = load("""
description: $${HOST} ${EMPTY:-none}
target: {url: http://${HOST}:${PORT:-81}, log: ${LOG}, extra: {a: ${N}, b: "${N}"}}
workloads: {max_tokens: [1, ${N}], weight: ${W:-1}}
""")
    profile = loaded.profile
    assert (profile.description, profile.target.url) == ("${HOST} none", "http://h:81")
    assert (profile.target.extra, profile.workloads[0].max_tokens) == ({"a": 12, "b": "12"}, (1, 12))
    for kept in ("${PORT:-81}", "${W:-1}", f"{tmp_path}/${{LOG}}"):
        assert kept in loaded.yaml
    assert load(loaded.yaml).profile == profile


def test_the_shell_expands_a_commands_variables(load, monkeypatch):
    monkeypatch.setenv("MODEL", 'a"; echo b')
    loaded = load('target:\n  launch: for i in 1; do echo "${MODEL}" $${i}; done')
    assert shell(loaded.profile.target.launch) == 'a"; echo b 1\n'
    assert load(loaded.yaml).profile == loaded.profile


PLACES = [
    "target: {headers: {Authorization: Bearer @@}}",
    "workloads: {headers: {x-api-key: @@}}",
    "scripts: {steps: {body: {}, headers: {Cookie: session=@@}}}",
    "target: {url: 'https://me:@@@host/v1'}",
    "target: {metrics_url: 'https://host/metrics?a=b&access_token=@@'}",
    "target: {launch: serve --api-key @@ --port 1}",
    "target: {restart: HF_TOKEN=@@ serve}",
    """target: {logs: {a: 'get -H "Authorization: Bearer @@" https://host'}}""",
    "target: {notes: run with --api-key=@@}",
    "target: {extra: {auth: {apiKey: @@}}}",
    "workloads: {kind: custom, body: {input: Hi, tools: [{type: mcp, authorization: @@}]}}",
    "scripts: {steps: {body: {input: Hi, tools: [{type: mcp, headers: {X-Api-Key: @@}}]}}}",
    "notify: {webhook: 'https://hooks.example/T0/@@'}",
]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("written", [SECRET, "${PLAIN}", f"${{UNSET:-{SECRET}}}"])
def test_secrets_are_hidden(load, monkeypatch, place, written):
    monkeypatch.setenv("PLAIN", SECRET)
    loaded = load(place.replace("@@", written, 1))
    echo = loaded.redactor.text(f"refused https://hooks.example/T0/{SECRET}" if "hook" in place else f"bad {SECRET}")
    assert SECRET not in loaded.yaml + echo + repr(loaded) + dump_profile(loaded.profile, loaded.redactor)


@pytest.mark.parametrize("place", PLACES)
def test_placeholders_load_back(load, monkeypatch, place):
    loaded = load(place.replace("@@", SECRET, 1))
    assert "LOADCHAOS_SECRET_1" in loaded.warnings[0]
    monkeypatch.setenv("LOADCHAOS_SECRET_1", loaded.redactor.restore("${LOADCHAOS_SECRET_1}"))
    again = load(loaded.yaml)
    assert loaded.redactor.restore(again.profile) == loaded.profile
    assert again.yaml == loaded.yaml


def test_a_placeholder_steps_out_of_single_quotes(load, monkeypatch):
    yaml = load(f"target:\n  launch: echo --api-key '{SECRET}'").yaml
    monkeypatch.setenv("LOADCHAOS_SECRET_1", SECRET)
    assert shell(load(yaml).profile.target.launch) == f"--api-key {SECRET}\n"


def test_the_key_and_basic_credentials(load, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f" {SECRET}\n")
    loaded = load("target: {url: 'http://admin:p%40ss@h'}")
    basic = b64encode(b"admin:p@ss").decode()
    assert loaded.api_key == SECRET
    assert loaded.redactor.text(f"Bearer {SECRET}") == "Bearer ${OPENAI_API_KEY}"
    assert basic not in loaded.redactor.text(f"Basic {basic}")


def test_ordinary_values_are_not_secrets(load):
    loaded = load("""
target:
  launch: serve --max-tokens 1000000 --tokenizer some/model --ssl-keyfile server.key --api-key-file keys.txt
  extra: {eos_token: <|endoftext|>, prompt_cache_key: team-cache}
  headers: {Idempotency-Key: abcdefgh}
workloads:
  - {kind: custom, body: {messages: [{role: user, content: "Read https://a.example/?token=abcdefghijkl"}]}}
  - {kind: custom, body: {input: Hi, instructions: "Read https://a.example/?token=abcdefghijkl"}}
""")
    assert "${" not in loaded.yaml


@pytest.mark.parametrize(
    "text",
    [
        "target: {api_key: @@}",
        "target: {api_key_env: @@}",
        "target: {url: 'ftp://a:@@@h'}",
        "target: {headers: {Authorization:Bearer @@}}",
        "target:\n  headers:\n    Authorization: Bearer: @@",
        "target: {insecure: @@}",
    ],
)
def test_mistakes_do_not_repeat_a_secret(refusal, text):
    assert "s3cr3t" not in refusal(text.replace("@@", SECRET, 1))


@pytest.mark.parametrize(
    "command",
    [
        "vllm serve m --api-key first-key-01 @@ --port 8000",
        "vllm serve m --api-key first-key-01 \\\n '@@'",
        "llama-server -hft @@",
        "serve $${HF_TOKEN:-@@}",
        "curl -u admin:@@ http://h/restart",
        "curl -sSu 'admin:@@' http://h",
        "curl http://h --user=admin:@@",
        "sshpass -p @@ ssh -p 2222 h",
        "sshpass -v -p@@ ssh h",
        "docker login -u me -p @@ registry.example",
        'ssh h "podman login registry.example -p \\"@@\\""',
        "echo @@ | docker login --password-stdin",
        "mysql -u me -p@@",
        "redis-cli -a @@ flushall",
    ],
)
@pytest.mark.parametrize("secret", [SECRET, "sesame"])
def test_a_password_in_a_command_is_hidden(load, command, secret):
    loaded = load(json.dumps({"target": {"restart": command.replace("@@", secret)}}))
    assert secret not in loaded.yaml + loaded.redactor.text(f"refused {secret}")


@pytest.mark.parametrize(
    "command",
    [
        "mkdir -p /var/log/engine && docker run -u 1000:1000 -p 8000:8000 image -p 8000",
        "docker login --password-stdin registry.example <file; docker run -p 8000:8000 image",
        "sshpass -e ssh login mkdir -p /var/log/engine",
        "curl http://h/stop | python -u server.py",
        "mysql -p database",
        "pip install git+ssh://git@example.com/engine # It needs no bearer token.",
    ],
)
def test_the_same_letters_elsewhere_are_no_password(load, command):
    assert "${" not in load(json.dumps({"target": {"restart": command}})).yaml


@pytest.mark.parametrize("key", ["sk-no-key-required", "required", "structured"])
def test_a_key_that_is_like_an_ordinary_word_leaves_the_profile_whole(load, monkeypatch, key):
    text = "seed: 1\nworkloads: [{kind: structured}, {kind: tools, tool_choice: [required], extra: {a: required}}]"
    plain = load(text).yaml
    monkeypatch.setenv("OPENAI_API_KEY", key)
    assert load(text).yaml == plain


def test_a_secret_as_a_key_is_hidden(load, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    assert SECRET not in load(f"target: {{extra: {{{SECRET}: 1}}, headers: {{{SECRET}: a}}}}").yaml


ASK = {"messages": [{"role": "user", "content": "Hi"}]}
IMAGE = {"type": "image_url", "image_url": {"url": f"https://h/a.png?X-Amz-Signature={SECRET}"}}
FILES = {
    "lines.jsonl": json.dumps(ASK) + "\n" + json.dumps(ASK | {"api_key": SECRET}),
    "array.json": json.dumps([ASK | {"sources": [{"parameters": {"authentication": {"key": SECRET}}}]}]),
    "batch.jsonl": json.dumps({"url": "/v1/chat/completions", "body": ASK | {"api_base": f"https://u:{SECRET}@h"}}),
    "pairs.jsonl": json.dumps(ASK | {"headers": [{"name": "Authorization", "value": f"Bearer {SECRET}"}]}),
    "text.jsonl": json.dumps(ASK | {"settings": json.dumps({"api_key": SECRET})}),
    "message.jsonl": json.dumps({"messages": [{"role": "user", "content": "Hi", "access_token": SECRET}]}),
    "image.jsonl": json.dumps({"messages": [{"role": "user", "content": [IMAGE]}]}),
}


@pytest.mark.parametrize("name", FILES)
def test_a_secret_in_a_requests_file(load, tmp_path, name):
    (tmp_path / name).write_text(FILES[name])
    loaded = load(f"workloads: {{kind: custom, file: {name}}}")
    assert loaded.redactor.text(f"bad {SECRET}") == "bad ${LOADCHAOS_SECRET_IN_FILE_1}"
    assert recorded_redactor(loaded.yaml).restore("${LOADCHAOS_SECRET_IN_FILE_1}") == SECRET


@pytest.mark.parametrize(
    "value", [f"postgres://app:{SECRET}@db/app", f"--port 1 --api-key {SECRET}", f"a=1;password={SECRET}"]
)
@pytest.mark.parametrize("launch", ["serve ${SETTING}", "serve $SETTING", "serve"])
def test_a_secret_inside_a_variable(load, monkeypatch, value, launch):
    monkeypatch.setenv("SETTING", value)
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # It holds the value too.
    redactor = load(f"target:\n  launch: {launch}").redactor
    assert redactor.text(value) == value.replace(SECRET, "${LOADCHAOS_SECRET_IN_SETTING}")


@pytest.mark.parametrize("place", PLACES[:-1])
def test_a_short_key_is_hidden_in_the_profile(load, place):
    loaded = load(place.replace("@@", "qz", 1))
    assert "qz" not in loaded.yaml and "LOADCHAOS_SECRET_1" in loaded.yaml


def test_a_key_of_digits_loads_back_as_a_number(load, monkeypatch):
    loaded = load("target: {extra: {api_key: 87654321, seed: 87654321}}")
    assert "api_key: ${LOADCHAOS_SECRET_1}" in loaded.yaml.replace('"', "")
    monkeypatch.setenv("LOADCHAOS_SECRET_1", "87654321")
    assert load(loaded.yaml).profile == loaded.profile


@pytest.mark.parametrize("command", ["serve --api-key=@@ model", "serve --api-key @@ 2>&1"])
def test_the_word_after_a_key_is_no_key(load, command):
    loaded = load(json.dumps({"target": {"launch": command.replace("@@", SECRET)}}))
    assert command.replace("@@", "${LOADCHAOS_SECRET_1}") in loaded.yaml


@pytest.mark.parametrize("flags", ["--speculate 3", "-tp=2", "--enforce-eager"])
def test_flags_that_a_variable_adds_after_a_key_are_no_key(load, monkeypatch, flags):
    monkeypatch.setenv("FLAGS", flags)
    assert load(f"target:\n  launch: serve --api-key {SECRET} $FLAGS").redactor.text(flags) == flags


def test_an_empty_default_is_no_key(load):
    assert "serve ${HF_TOKEN:-} ${FLAGS:-}" in load("target:\n  launch: serve ${HF_TOKEN:-} ${FLAGS:-}").yaml


def test_a_switch_is_no_short_key(load):
    assert "${" not in load("target: {launch: USE_AUTH=1 serve --auth none --workers 1}").yaml


@pytest.mark.parametrize("server", ["http://h.example:8000", "http://h.example:8000/team-7/llm"])
@pytest.mark.parametrize("path", ["", "/", "/hook", f"/hooks/{SECRET}", f"?token={SECRET}"])
def test_a_webhook_beside_the_server_leaves_the_servers_url_public(load, server, path):
    loaded = load(json.dumps({"target": {"url": server}, "notify": {"webhook": server + path}}))
    assert f"url: {quote(server)}\n" in loaded.yaml and SECRET not in loaded.yaml
    assert loaded.redactor.text(server) == server


@pytest.mark.parametrize(
    "value",
    [
        "Server=db;Uid=app;Pwd=@@;",
        "app:@@@tcp(db:3306)/app",
        "app:@@@db:5432/app",
        "postgres://app:ab/@@@db/app",
        "postgres://app:ab#@@@db/app",
        "postgres://app:ab?@@@db/app",
        "postgres://app:it's@@@db/app",
        "amqp://app:first-one@a,amqp://app:@@@b",
        "my-db.v2://app:@@@db",
    ],
)
def test_a_password_in_any_connection_string(load, monkeypatch, value):
    monkeypatch.setenv("DATABASE", value.replace("@@", SECRET, 1))
    redactor = load("target: {launch: serve $DATABASE}").redactor
    assert "s3cr3t" not in redactor.text("connecting to " + value.replace("@@", SECRET, 1))


@pytest.mark.parametrize(
    "flags",
    [
        "--image-token image_pad --cache-type-key q8_0 --think-end-token THINK_END --mask-token <mask_1>",
        "--hub http://mirror:8080/models/llama@main --notify https://h:443?to=ops@example.com",
        "--image registry:5000/vllm@sha256:0a1b2c3d --base vllm:v0.26@sha256:0a1b2c3d --from me@host:/models/a",
    ],
)
def test_flags_that_hold_no_secret_are_recorded(load, monkeypatch, flags):
    monkeypatch.setenv("FLAGS", flags)
    monkeypatch.setenv("PWD", "/no/longer/there-1")
    text = f"{flags} /no/longer/there-1"
    assert load("target: {launch: cd $PWD; serve $FLAGS}").redactor.text(text) == text


@pytest.mark.parametrize(
    "fields", [{"db_pwd": SECRET}, {"secrets": {"openai": SECRET}}, {"api_keys": {"team": [SECRET]}}]
)
def test_more_fields_that_hold_secrets(load, fields):
    ordinary = {"credentials": {"type": "service_account", "region": "us-east-1"}}
    loaded = load(json.dumps({"workloads": [{"kind": "custom", "body": ASK | fields | ordinary}]}))
    assert SECRET not in loaded.yaml and "service_account" in loaded.yaml and "us-east-1" in loaded.yaml
