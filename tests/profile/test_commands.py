"""`profiles`, `init` and `init --from-curl`."""

from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from loadchaos.cli.profiles import init, profiles
from loadchaos.data.errors import UsageError
from loadchaos.profile import catalog
from loadchaos.profile.load import load_profile

REPORT = r"""
It doesn't work. I've tried curl with two bodies:

```bash
$ curl -sSk -X POST http://localhost:8000/api/v1/chat/completions \
    -H 'Content-Type: application/json' -H "Authorization: Bearer sk-0123456789" \
    -H 'X-Api-Key: abc' -H "X-Team: $TEAM" \
    -d '{"model": "m", "n": 1, "n": 2,
         "messages": [{"role": "user", "content": "it'\''s ${HOME} of '"$TEAM"'"}]}' 2>&1 | jq . && touch ran
curl localhost:8000/v1/models
curl -HX-Api-Key:abc --data-binary @body.json localhost:8000/api/v1/completions &
curl "localhost:8000/api/v1/completions" --json @- <<'EOF'
{"prompt": "$(touch ran)"}
EOF
```
"""


def invoke(*arguments: str, stdin: str | None = None) -> str:
    app = typer.Typer()
    app.command()(init)
    app.command()(profiles)
    return CliRunner().invoke(app, list(arguments), input=stdin, catch_exceptions=False).output


@pytest.fixture
def bundled(tmp_path, monkeypatch):
    folder = tmp_path / "bundled"
    folder.mkdir()
    (folder / "mixed.yaml").write_text("description: The mix.\n# Why.\nseed: 5\n")
    (folder / "block.yaml").write_text("extends: mixed\ntarget:\n    # How long.\n    context: 9\n")
    (folder / "flow.yaml").write_text("extends: mixed\ndescription: Flow.\ntarget: {context: 9}\n")
    monkeypatch.setattr(catalog, "_IN_WHEEL", folder)


def test_profiles_lists_descriptions(bundled):
    assert invoke("profiles").splitlines() == ["block  The mix.", "flow   Flow.", "mixed  The mix."]


@pytest.mark.parametrize("name", ["mixed", "block", "flow"])
def test_init_copies_a_bundled_profile(bundled, name):
    invoke("init", "--from", name, "--url", "[::1]:8000")
    assert load_profile("loadchaos.yaml").profile == load_profile(name, options={"target.url": "[::1]:8000"}).profile


def test_init_never_overwrites_silently(bundled):
    Path("loadchaos.yaml").write_text("mine")
    with pytest.raises(UsageError, match="--force"):
        invoke("init")
    assert Path("loadchaos.yaml").read_text() == "mine"
    invoke("init", "--force")
    assert "# Why." in Path("loadchaos.yaml").read_text()


def test_from_curl(monkeypatch):
    Path("body.json").write_text('{"prompt": "from a file"}')
    output = invoke("init", "--from-curl", "-", stdin=REPORT)
    assert 'standard input:5: "n" is repeated' in output
    assert "standard input:10: skipped" in output
    assert "sk-0123456789" not in Path("loadchaos.yaml").read_text() + output
    assert not Path("ran").exists()

    monkeypatch.setenv("TEAM", "red")
    monkeypatch.setenv("X_API_KEY", "new")
    profile = load_profile("loadchaos.yaml").profile
    target, (chat, from_file, from_document) = profile.target, profile.workloads
    assert (target.url, target.model, target.insecure) == ("http://localhost:8000/api", "m", True)
    assert chat.headers == {"X-Api-Key": "new", "X-Team": "red"}
    assert chat.body == {"model": "m", "n": 2, "messages": [{"role": "user", "content": "it's ${HOME} of red"}]}
    assert (from_file.api, from_file.body) == ("completions", {"prompt": "from a file"})
    assert from_document.body == {"prompt": "$(touch ran)"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ('-H "Authorization: Bearer ${MY_KEY}" h/v1/completions', "api_key_env: MY_KEY"),
        ("-u me:hunter2-pw http://h/v1/completions", "http://${SERVER_LOGIN}@h"),
        ("'http://h/v1/completions?key=hunter2-pw'", "http://h?key=${LOADCHAOS_SECRET_1}"),
        ('"$BASE/v1/completions" -H "X-Id: $(date)"', "${COMMAND_OUTPUT}"),
    ],
)
def test_from_curl_turns_keys_into_variables(options, expected):
    output = invoke("init", "-", "--from-curl", "-", stdin=f"""curl {options} -d $'{{"prompt": "a"}}'""")
    assert expected in output
    assert "hunter2" not in output


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("wget h", "no curl command"),
        ("curl h/v1/completions -d '{", "never closed"),
        ("\ncurl h/v1/completions -d '{\"prompt\": NaN}'", "input:2: the body is not valid JSON"),
        ("curl h/v1/completions -d @gone.json", "gone.json: cannot be read"),
    ],
)
def test_from_curl_explains_what_it_cannot_import(text, told):
    with pytest.raises(UsageError, match=told):
        invoke("init", "--from-curl", "-", stdin=text)
