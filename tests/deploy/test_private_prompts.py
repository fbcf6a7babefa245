"""A prompt that the server quotes stays in the run folder."""

import json
import subprocess
import sys
from urllib.parse import quote

import pytest
from cli.in_process import invoke
from drive.servers import profile_for, run

from loadchaos.data.op import Op
from loadchaos.shrink.anonymize import without_prompts

PRIVATE = "Marmalade Ötter has\na cold"
BODY = {"messages": [{"role": "user", "content": PRIVATE}], "max_tokens": 31}
WORKLOADS = [{"kind": "custom", "body": BODY}]


def assert_private(text):
    assert not [word for word in ("Marmal", "tter ", "tter%", "cold") if word in text], text


def failing(log, *, only_private=False):
    def gate(request):
        if request.body.get("max_tokens") != 31:
            return False
        prompt = request.body["messages"][0]["content"]
        if only_private and prompt != PRIVATE:
            return False
        with log.open("a") as file:
            print(f"INFO got {json.dumps(prompt)} as {quote(prompt)}, from {prompt[:7]}...", file=file)
        return request.refuse(500, f"cannot handle {prompt}")

    return gate


def test_a_prompt_in_a_vendors_own_field_is_reworded():
    fields = {"chat_template_kwargs": {"system_prompt": PRIVATE}, "documents": [PRIVATE], "query": PRIVATE}
    reworded = without_prompts(Op(BODY | fields | {"stop": ["the end"], "reasoning_effort": "low"})).body
    assert_private(json.dumps(reworded))
    assert (reworded["stop"], reworded["reasoning_effort"]) == (["the end"], "low")


def test_the_webhook_gets_no_prompt(serve, tmp_path):
    def load(request):
        return request.refuse(500, f"cannot handle {PRIVATE!a}") if len(request.server.loads) % 2 else request.answer()

    listener, check = serve(gate=lambda request: request.reply({})), tmp_path / "checks.py"
    check.write_text("def check_it(request, reply):\n    raise KeyError(request.messages[0].text.split()[-1])\n")
    keys = {"workloads": WORKLOADS, "checks": [str(check)], "notify": {"webhook": f"{listener.url}/hook"}}
    summary = run(serve(load).url, tmp_path / "run", **keys)
    assert "Marmalade" in summary.findings[0].title
    (post,) = listener.requests
    assert post.body["findings"][0]["title"] == "A valid request failed: cannot handle …"
    assert_private(json.dumps(post.body))


@pytest.mark.slow
def test_nor_does_it_in_a_regression(serve, tmp_path):
    listener = serve(gate=lambda request: request.reply({}))
    for name, server in ("old", serve()), ("new", serve(gate=failing(tmp_path / "engine.log"))):
        profile = profile_for(server.url, workloads=WORKLOADS, notify={"webhook": f"{listener.url}/hook"})
        (tmp_path / "profile.yaml").write_text(json.dumps(profile))
        baseline = ["--baseline", tmp_path / "old"] if name == "new" else []
        invoke("run", tmp_path / "profile.yaml", "--out", tmp_path / name, *baseline)
    assert "Regression: F1" in listener.requests[-1].body["text"]
    assert_private(json.dumps(listener.requests[-1].body))


@pytest.mark.slow
@pytest.mark.parametrize("only_private", [False, True])
def test_a_redacted_reproduction_holds_no_prompt(serve, tmp_path, only_private):
    log, profile = tmp_path / "engine.log", tmp_path / "profile.yaml"
    server = serve(gate=failing(log, only_private=only_private))
    target = {"log": str(log), "extra": {"system": "You have a cold."}}
    profile.write_text(json.dumps(profile_for(server.url, target, workloads=WORKLOADS)))
    assert invoke("run", profile, "--out", tmp_path / "run").returncode == 1
    out = tmp_path / "bug.yaml"
    done = invoke("shrink", tmp_path / "run", "--finding", "F1", "--redact", "--budget", "0.1s", "--out", out)
    assert done.returncode == (3 if only_private else 0), done.stderr
    for suffix in ".yaml", ".py", ".md":
        assert_private(out.with_suffix(suffix).read_text())
        assert "cannot handle" in out.with_suffix(suffix).read_text()
    if not only_private:
        assert subprocess.run([sys.executable, out.with_suffix(".py"), server.url], capture_output=True).returncode == 1
