import json
import os
import shlex
import sqlite3
import subprocess
import sys
import zlib
from base64 import b64encode
from contextlib import closing

from apis.replies import chunk
from drive.servers import CHAT, STREAM, profile_for

# No digits: a finding's cause drops words that have them, which would hide a leak.
SECRETS = {
    "key": "sk-KqzvWxbnJhtrPlmdYcfgRswaUeoi",
    "header": "HdvnQpxzLkwjBtrm/CysfGaeuNoiX",
    "password": "PwzkVbqxMjhnTrldCsgyFwea",
    "query": "QyxjZkvbWnqpHmtlRdcsGfua",
    "launch": "LnchXqzjKvwbMptrYdsfGhce",
}
BASIC = b64encode(f"me:{SECRETS['password']}".encode()).decode()


def test_no_secret_is_written_or_printed(serve, tmp_path):
    out, started, log = tmp_path / "run", tmp_path / "started", tmp_path / "engine.log"
    echo = " ".join([*SECRETS.values(), BASIC])

    def gate(request):
        # Until the launch command has run, nothing may answer at the server's address.
        return not started.exists()

    def load(request):
        kind, headers = request.name.split("-")[0], {"X-Request-Id": SECRETS["key"], "X-Pod": SECRETS["header"]}
        with log.open("a") as file:
            print(f"CUDA error for {request.path} {dict(request.headers)} {echo}", file=file)
        # Excerpts are cut at many lengths, so secrets are repeated until every cut falls inside one.
        text = "." * int(request.name.split("-")[1]) + f" {echo}" * 60
        if kind == "error":
            return request.refuse(500, text, headers)
        if kind == "frame":
            return request.reply(chunk(content=text) + f"event: error\ndata: {text}\n\n".encode(), headers=headers)
        if kind == "garbage":
            return request.reply(text.encode() + b" \xff", headers=headers)
        return request.reply(request.healthy_body([text] if kind == "long" else [echo]), headers=headers)

    server = serve(load, gate)
    kinds = {"error": CHAT, "frame": STREAM, "garbage": CHAT, "long": STREAM, "short": CHAT}
    steps = [{"name": f"{kind}-{shift}", "body": body} for kind, body in kinds.items() for shift in (0, 11)]
    script = f'echo "$@" "$OPENAI_API_KEY"; touch {shlex.quote(str(started))}; exec sleep 300'
    target = {
        "headers": {"X-Api-Key": SECRETS["header"]},
        "replica_header": "X-Pod",
        "launch": f"sh -c {shlex.quote(script)} engine --api-key {SECRETS['launch']}",
        "log": str(log),
    }
    url = server.url.replace("://", f"://me:{SECRETS['password']}@") + f"/v1?api_key={SECRETS['query']}"
    (tmp_path / "profile.yaml").write_text(json.dumps(profile_for(url, target, scripts=[{"steps": steps}])))
    done = subprocess.run(
        [sys.executable, "-m", "loadchaos", "run", tmp_path / "profile.yaml", "--out", out],
        env=os.environ | {"OPENAI_API_KEY": SECRETS["key"]},
        capture_output=True,
        timeout=240,
    )
    assert (done.returncode, len(server.loads)) == (1, len(steps)), done.stderr
    assert server.loads[0].headers["X-Api-Key"] == SECRETS["header"] and SECRETS["query"] in server.loads[0].path
    assert "engine --api-key ${" in (out / "profile.yaml").read_text()
    assert "${OPENAI_API_KEY}" in (out / "server.log").read_text()

    places = {path.name: path.read_bytes() for path in out.iterdir()} | {"stdout": done.stdout, "stderr": done.stderr}
    with closing(sqlite3.connect(out / "run.db")) as database:
        for kind, number, blob in database.execute("SELECT * FROM documents"):
            places[f"{kind} {number}"] = zlib.decompress(blob)
    assert {"report.html", "summary.json", "run.db", "finding 1"} <= set(places)
    leaks = {
        (place, name): data[max(0, at - 50) : at + 30]
        for name, secret in (SECRETS | {"basic": BASIC}).items()
        for part in (secret[:10], secret[-10:])
        for place, data in places.items()
        if (at := data.find(part.encode())) >= 0
    }
    assert not leaks, "\n".join(f"{where}: {text}" for where, text in leaks.items())
