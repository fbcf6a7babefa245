"""A secret is planted in each place where one can enter, and no byte that any command writes may hold it.

The secrets are random, and a seed fixes them. The server repeats all of them, in every encoding, in its errors, its
replies, its headers and its log. What is searched for is any stretch of their letters, so an escaped or clipped one
counts as well.
"""

import html
import json
import os
import random
import re
import shlex
import sqlite3
import string
import subprocess
import sys
import textwrap
import traceback
import zlib
from base64 import b64encode
from contextlib import closing
from urllib.parse import quote, quote_plus

import pytest
from apis.replies import chunk
from drive.servers import CHAT, STREAM, profile_for
from harness import COMMAND

import loadchaos
from loadchaos.campaigns import supervisor

TELLING = 9
"""So many letters of a secret in a row are a leak. Random ones cannot turn up by chance."""
PLAIN_PLACES = [
    "key", "old key", "old query", "launch flag", "restart flag", "logs header", "flags variable", "named variable",
    "webhook path", "webhook query", "note", "table", "curl key", "curl header", "curl login", "curl body",
    "curl query",
]  # fmt: skip
PUNCTUATED_PLACES = [
    "header", "workload header", "cookie", "password", "query", "extra", "body", "step", "set", "metrics password",
    "metrics query", "health query", "old password", "url variable", "inherited variable", "inherited url", "lines",
    "array", "batch", "log record",
]  # fmt: skip


def planted(seed):
    draw = random.Random(seed)

    def letters(count):
        # No digits: a finding's cause drops words that have them, which would hide a leak.
        return "".join(draw.choices(string.ascii_letters, k=count))

    secrets = {place: letters(draw.randint(16, 40)) for place in PLAIN_PLACES}
    for place in PUNCTUATED_PLACES:
        secrets[place] = "".join(draw.choice("/+=&<>'\"@:") * bool(part) + letters(11) for part in range(3))
    return secrets


def encodings(secret):
    yield from (secret, quote(secret, safe=""), quote_plus(secret), html.escape(secret), repr(secret.encode()))
    yield json.dumps(json.dumps(secret)).replace("/", "\\\\/")
    yield b64encode(f"me:{secret}".encode()).decode()
    yield secret[:-3] + "..."
    yield "\n    ".join(textwrap.wrap(secret, 14))


def stretches(secret):
    # The ends of Base64 depend on the neighbouring bytes too.
    encoded = [b64encode(b"." * shift + secret.encode()).decode()[4:-4] for shift in range(3)]
    for word in re.findall("[A-Za-z]+", secret):
        yield from (word[at : at + TELLING] for at in range(len(word) - TELLING + 1))
    yield from (word[at : at + 2 * TELLING] for word in encoded for at in range(len(word) - 2 * TELLING + 1))


def written_under(folder):
    """Each file's bytes, and each compressed cell of a run.db."""
    for path in filter(os.path.isfile, folder.rglob("*")):
        yield str(path), path.read_bytes()
        if path.name == "run.db":
            with closing(sqlite3.connect(path)) as database:
                for (table,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
                    cells = [cell for row in database.execute(f"SELECT * FROM {table}") for cell in row]
                    yield f"{path}: {table}", b"\n".join(zlib.decompress(cell) for cell in cells if type(cell) is bytes)


def assert_no_leak(secrets, outputs):
    wanted = {stretch.encode(): place for place, secret in secrets.items() for stretch in stretches(secret)}
    leaks = {}
    for where, data in outputs:
        for word in set(re.findall(rb"[A-Za-z0-9+/]{%d,}" % TELLING, data)):
            found = {word[at : at + size] for size in (TELLING, 2 * TELLING) for at in range(len(word))} & wanted.keys()
            for stretch in found:
                at = data.find(stretch)
                leaks[where, wanted[stretch]] = data[max(0, at - 60) : at + 40]
    assert not leaks, "\n".join(f"{place} in {where}: {text}" for (where, place), text in list(leaks.items())[:20])


class Bench:
    """A profile with a secret in each place, the servers that repeat them, and all that the commands have written."""

    def __init__(self, folder, serve, seed):
        self.secrets, self.given, self.out = planted(seed), folder / "given", folder / "out"
        self.given.mkdir()
        self.out.mkdir()
        self.printed, self.repeated, self.kinds_of_failure = [], [], 12
        self.log, self.started = self.given / "engine.log", self.given / "started"
        # Until the launch command has run, nothing may answer at the server's address.
        self.server = serve(self.fail, lambda request: not self.started.exists())
        self.old, self.listener = serve(self.fail), serve(gate=lambda request: request.reply({}))
        self.env = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ} | self.variables()
        self.profile = self.write("profile.yaml", json.dumps(self.keys()))

    def write(self, name, text):
        (self.given / name).write_text(text)
        return str(self.given / name)

    def login(self, place, server):
        return server.url.replace("://", f"://me:{self.quoted(place)}@")

    def quoted(self, place):
        return quote(self.secrets[place], safe="")

    def variables(self):
        return {
            "OPENAI_API_KEY": self.secrets["key"],
            "FLAGS": f"--speculate 3 --api-key {self.secrets['flags variable']}",
            "CHOSEN": self.secrets["named variable"],
            "DATABASE": f"postgres://app:{self.quoted('url variable')}@db/app",
            "DB_PASSWORD": self.secrets["inherited variable"],
            "BROKER": f"amqp://app:{self.quoted('inherited url')}@queue",
        }

    def keys(self):
        secret, url = self.secrets, self.server.url
        nested = {"sources": [{"authentication": {"key": secret["array"]}}]}
        files = {
            "lines.jsonl": json.dumps(CHAT | {"api_key": secret["lines"]}),
            "array.json": json.dumps([STREAM | nested], indent=1),
            "batch.jsonl": json.dumps({"url": "/v1/chat/completions", "body": CHAT | {"password": secret["batch"]}}),
            "log.jsonl": json.dumps({"request": json.dumps(CHAT | {"headers": {"X-Auth": secret["log record"]}})}),
            "table.csv": f"prompt,max_tokens,api_key\nHello,16,{secret['table']}\n",
        }
        workloads = [{"kind": "custom", "file": self.write(name, text)} for name, text in files.items()]
        workloads.append({"kind": "custom", "body": CHAT | {"metadata": {"access_token": secret["body"]}}})
        workloads.append({"kind": "chat", "headers": {"X-Team-Token": secret["workload header"]}})
        script = f'echo "$@"; env; touch {shlex.quote(str(self.started))}; exec sleep 300'
        flags = f'--api-key {secret["launch flag"]} ${{FLAGS:-}} --hf-token "$CHOSEN" --db "${{DATABASE}}"'
        target = {
            "headers": {"X-Api-Key": secret["header"], "Cookie": f"session={secret['cookie']}"},
            "extra": {"auth": {"apiKey": secret["extra"]}},
            "replica_header": "X-Pod",
            "launch": f"sh -c {shlex.quote(script)} engine {flags}",
            "restart": f"true --password={secret['restart flag']}",
            "logs": {"proxy": f"echo 'Authorization: Bearer {secret['logs header']}'; exec sleep 300"},
            "log": str(self.log),
            "metrics_url": [
                f"{self.login('metrics password', self.server)}/metrics?token={self.quoted('metrics query')}"
            ],
            "health_url": f"{url}/health?key={self.quoted('health query')}",
            "notes": {"started with": f"HF_TOKEN={secret['note']} serve"},
        }
        check = "import os\ndef check_reply(request, reply):\n    return f'{dict(os.environ)} {request.body}'\n"
        check += (
            "def check_key(request, reply):\n    raise KeyError(os.environ['OPENAI_API_KEY'], os.environ['BROKER'])\n"
        )
        return profile_for(
            f"{self.login('password', self.server)}/v1?api_key={self.quoted('query')}",
            target,
            load={"requests": 24, "concurrency": 2},
            chaos={"cancel": 0},
            workloads=workloads,
            scripts=[{"steps": [{"body": CHAT | {"client_secret": secret["step"]}}]}],
            checks=[self.write("checks.py", check)],
            notify={"webhook": f"{self.listener.url}/hooks/{secret['webhook path']}?sig={secret['webhook query']}"},
        )

    def fail(self, request):
        """Each request brings other secrets to the front, where titles and excerpts are cut."""
        number = len(request.server.loads) % self.kinds_of_failure
        forms = [form for place in self.repeated for form in encodings(self.secrets[place])]
        random.Random(number).shuffle(forms)
        text = f"{'.' * (number % 13)} {' '.join(forms)} {request.path} {dict(request.headers)} {request.body}"
        with self.log.open("a") as file:
            print(f"CUDA error: {text}", file=file)
        headers = {"X-Request-Id": self.secrets["key"], "X-Pod": self.secrets["header"]}
        if "api_key" in request.body:
            error = {"message": f"no such key {request.body['api_key']}", "param": text}
            return request.reply({"error": error}, 500, headers)
        return [
            lambda: request.refuse(500, text, headers),
            lambda: request.reply(chunk(content=text) + f"event: error\ndata: {text}\n\n".encode(), headers=headers),
            lambda: request.reply(text.encode() + b" \xff", headers=headers),
            lambda: request.reply(request.healthy_body([text]), headers=headers),
        ][number % 4]()

    def repeat_all_but(self, *starts):
        """A server cannot repeat what a command was never given."""
        self.repeated = [place for place in self.secrets if not place.startswith(starts)]

    def call(self, *arguments, program=COMMAND):
        self.started.unlink(missing_ok=True)
        command = [*program, *map(str, arguments)]
        done = subprocess.run(command, env=self.env, cwd=self.out, capture_output=True, timeout=240)
        self.printed.append((f"the output of {arguments[0]}", done.stdout + done.stderr))
        return done

    def run(self, *arguments):
        self.repeat_all_but("old", "curl", "table")
        given = f"target.headers.X-Signature={json.dumps(self.secrets['set'])}"
        return self.call("run", self.profile, "--set", given, *arguments)

    def assert_no_leak(self):
        posts = [("the webhook", json.dumps(request.body).encode()) for request in self.listener.requests]
        assert_no_leak(self.secrets, [*self.printed, *posts, *written_under(self.out)])


def test_a_run_writes_no_secret(serve, tmp_path):
    bench = Bench(tmp_path, serve, seed=0)
    assert bench.run("--out", "run").returncode == 1, bench.printed
    sent = " ".join(f"{request.path} {request.headers.values()} {request.body}" for request in bench.server.requests)
    for place in "header", "query", "extra", "body", "step", "set", "lines", "array", "batch", "log record":
        assert bench.secrets[place][:TELLING] in sent, place
    assert bench.listener.requests and "${OPENAI_API_KEY}" in (bench.out / "run" / "server.log").read_text()
    bench.assert_no_leak()


@pytest.mark.slow
def test_no_command_writes_a_secret(serve, tmp_path):
    bench = Bench(tmp_path, serve, seed=1)
    secret, run = bench.secrets, bench.out / "run"
    assert bench.run("--out", run, "--json").returncode == 1, bench.printed
    old = f"{bench.login('old password', bench.old)}?key={secret['old query']}"
    sides = ["--against", old, "--set", "against.api_key_env=OLD_SERVER", "--set", "checks=[]"]
    # Rare failures would each be sent to both servers again, which takes long.
    bench.env["OLD_SERVER"], bench.kinds_of_failure = secret["old key"], 1
    assert bench.run("--out", "both", *sides, "--duration", "1s").returncode in (0, 1, 3), bench.printed[-1]
    assert bench.old.loads
    del bench.env["OLD_SERVER"]

    headers = f"-H 'Authorization: Bearer {secret['curl key']}' -H 'X-Api-Key: {secret['curl header']}'"
    body = json.dumps(CHAT | {"api_key": secret["curl body"]})
    url = f"http://h/v1/chat/completions?key={secret['curl query']}"
    curl = f"curl -u me:{secret['curl login']} '{url}' {headers} -d '{body}'"
    for status, *arguments in [
        (0, "validate", bench.profile),
        (0, "init", "pasted.yaml", "--from-curl", bench.write("curl.txt", curl)),
        (2, "init", "-", "--from-curl", bench.write("broken.txt", curl.replace("}'", "'"))),
        (0, "init", "-", "--url", old),
        (1, "judge", run, "--allow-commands", "--out", "judged", "--json"),
        (0, "report", run),
        (None, "compare", run, "judged"),
        (0, "history", bench.out),
        (2, "validate", bench.profile, old),
        (2, "validate", bench.profile, "--set", f"target.insecure={secret['key']}", "--set", secret["key"]),
        (2, "report", old),
    ]:
        done = bench.call(*arguments)
        assert done.returncode == status or (status is None and done.returncode != 4), done.stderr

    # The run's profile has variables in place of the secrets that were written in it. A user exports those.
    for name, value in written_secrets(bench).items():
        bench.env[name] = value
    findings = json.loads((run / "summary.json").read_text())["findings"]
    wanted = next(finding["id"] for finding in findings if "no such key" in finding["title"])
    before = len(bench.server.loads)
    done = bench.call("replay", run, "--finding", wanted, "--allow-commands", "--times", 1)
    assert done.returncode == 1, (done.stdout + done.stderr).decode()
    assert secret["lines"] in [request.body.get("api_key") for request in bench.server.loads[before:]]
    for name, *flags in ("plain",), ("redacted", "--redact"):
        done = bench.call(
            "shrink", run, "--finding", wanted, "--allow-commands", "--budget", "1s", "--out", f"{name}.yaml", *flags
        )
        assert done.returncode == 0, done.stderr
    assert "--speculate 3" in (bench.out / "plain.md").read_text()
    bench.assert_no_leak()


def written_secrets(bench):
    code = "import json, sys; from loadchaos.profile.load import load_profile; "
    code += "print(json.dumps(load_profile(sys.argv[1], sys.argv[2:]).redactor.placeholders))"
    given = f"target.headers.X-Signature={json.dumps(bench.secrets['set'])}"
    placeholders = json.loads(
        subprocess.check_output([sys.executable, "-c", code, bench.profile, given], env=bench.env)
    )
    return {name[2:-1]: secret for secret, name in placeholders.items() if re.search(r"SECRET_\d", name)}


BROKEN = """
import sys
from loadchaos import cli
from loadchaos.campaigns import supervisor

async def fail(loaded, *rest):
    raise ExceptionGroup("failed", [KeyError(loaded.profile.target.headers), ValueError(loaded.api_key)])

supervisor.run = fail
cli.main()
"""


def test_a_traceback_shows_no_secret(tmp_path, monkeypatch):
    secrets = planted(2)
    monkeypatch.setenv("OPENAI_API_KEY", secrets["key"])
    profile = {"target": {"url": "127.0.0.1:1", "headers": {"X-Api-Key": secrets["header"]}}}
    (tmp_path / "profile.yaml").write_text(json.dumps(profile))
    done = subprocess.run([sys.executable, "-c", BROKEN, "run", "profile.yaml"], cwd=tmp_path, capture_output=True)
    assert done.returncode == 4 and b"ValueError: ${OPENAI_API_KEY}" in done.stderr

    async def fail(loaded, *rest):
        raise loadchaos.UsageError("refused") from KeyError(loaded.profile.target.headers)

    monkeypatch.setattr(supervisor, "run", fail)
    with pytest.raises(loadchaos.UsageError, match="refused") as caught:
        loadchaos.run(profile, out=tmp_path / "run")
    raised = "".join(traceback.format_exception(caught.value)).encode()
    assert_no_leak(secrets, [("the command line", done.stderr), ("the Python API", raised)])
