"""Writes a release's files into the current folder: format1/ is from db186a7, and format2/ from 831950f.

Run it with the Python that has that release installed, and with its `loadchaos` on PATH. The stored files stand
for what users already have, so they are never written again with a later release.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import typer

import loadchaos.cli

COMMAND = [sys.executable, "-m", "loadchaos"]
CURL = """curl http://127.0.0.1:8000/v1/chat/completions -H 'Content-Type: application/json' \\
  -d '{"model": "m", "messages": [{"role": "user", "content": "Grüße, 世界"}], "n": 2, "stream": true}'
"""
TWO_CHOICES = {"messages": [{"role": "user", "content": "Grüße, 世界"}], "n": 2, "stream": True, "max_tokens": 8}
SEEDS = (1, 7, 20260301)
OWN_CHECK = """def check_short(request, reply):
    return None if len(reply.text) < 20 else "the reply is too long"
"""


def cli(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], stdout=subprocess.PIPE, text=True, **options).stdout


@contextmanager
def simulator(*faults, options=("--step-ms=1",)):
    flags = [f"--fault={fault}" for fault in faults]
    with subprocess.Popen([*COMMAND, "sim", "--port=0", *options, *flags], stdout=subprocess.PIPE) as process:
        try:
            yield process.stdout.readline().decode().split()[-1]
        finally:
            process.kill()


def write_runs():
    workloads = "workloads=" + json.dumps([{"kind": "custom", "body": TWO_CHOICES}])
    small = ["smoke", "--seed=1", "--workers=1", "--quiet"]
    with simulator() as url:
        cli("run", *small, "--url", url, "--out=runs/passed")
    with simulator("wrong-index") as url:
        failing = ["run", *small, "--url", url, "--set", workloads, "--set=chaos.cancel=0"]
        cli(*failing, "--requests=6", "--out=runs/failed")
        cli(*failing, "--requests=6", "--out=runs/shrunk", "--shrink")
        endless = ["--set=load={requests: null, concurrency: null, duration: 1m, rate: 4}", "--out=runs/killed"]
        with subprocess.Popen([*COMMAND, *failing, *endless]) as run:
            time.sleep(9)
            run.kill()
    # Reading a database can change its files, so the summary of the killed run comes from a copy.
    shutil.copytree("runs/killed", "copy")
    Path("runs/killed.summary.json").write_text(cli("report", "copy", "--json"))
    shutil.rmtree("copy")
    with simulator("wrong-index", "disconnect-crash") as url:
        caps = "--set=hunt={max_concurrency: 3, max_tokens: 48, max_prompt_tokens: 64}"
        cli("run", "hunt", *small[1:], "--url", url, "--duration=30s", caps, "--out=runs/hunt")


def write_runs_of_format2():
    """The kinds of run that format 1 did not have."""
    small = ["--seed=1", "--workers=1", "--quiet"]
    workloads = "workloads=" + json.dumps([{"kind": "custom", "body": TWO_CHOICES}])
    short = ["run", "smoke", *small, "--set", workloads, "--set=chaos.cancel=0", "--set=probes=false"]
    Path("team_checks.py").write_text(OWN_CHECK)
    with simulator() as old, simulator("wrong-index") as new:
        briefly = "--set=load={requests: null, concurrency: 1, duration: 3s}"
        cli(*short, briefly, "--url", new, "--against", old, "--out=runs/against")
        # The check is named as a module, because a file's path would be stored with its folder.
        importable = os.environ | {"PYTHONPATH": "."}
        cli(*short, "--requests=6", "--url", old, "--set=checks=team_checks", "--out=runs/own-checks", env=importable)
    cli("judge", "runs/passed", "--set=slo={ttft: {p50: 0.01ms}}", "--out=runs/judged")
    launch = "--set=target.launch=loadchaos sim --port 20831 --step-ms 1"
    cli(*short, "--requests=6", "--url=127.0.0.1:20831", launch, "--out=runs/launched")
    with simulator(options=["--slots=1", "--step-ms=10"]) as url:
        chat = "--set=workloads=[{kind: chat, stream: true, max_tokens: 12}]"
        cli("run", "capacity", *small, chat, "--url", url, "--duration=13s", "--out=runs/capacity")


def write_profiles():
    shutil.copytree(Path(loadchaos.__file__).parent / "profile/bundled", "profiles")
    cli("init", "profiles/init.yaml", "--url=http://127.0.0.1:8000")
    cli("init", "profiles/init-from-curl.yaml", "--from-curl=-", input=CURL)


def write_interface():
    commands = typer.main.get_command(loadchaos.cli.app).commands
    flags = {
        name: [flag for parameter in command.params for flag in parameter.opts if flag.startswith("-")]
        for name, command in commands.items()
    }
    Path("flags.json").write_text(json.dumps(flags, indent=1) + "\n")
    Path("schema.json").write_text(json.dumps(json.loads(cli("schema"))) + "\n")
    Path("validate").mkdir()
    for seed in SEEDS:
        Path(f"validate/mixed-{seed}.txt").write_text(cli("validate", "mixed", "--seed", seed))


if __name__ == "__main__":
    write_runs()
    if json.loads(Path("runs/passed/summary.json").read_text())["format"] >= 2:
        write_runs_of_format2()
    for page in Path("runs").rglob("report.html"):
        page.unlink()
    # These two reports quote the folder's full path, which says nothing about the release.
    for report in (*Path("runs").rglob("summary.md"), *Path("runs").rglob("junit.xml")):
        report.write_text(report.read_text().replace(f"{Path.cwd()}/", ""))
    write_profiles()
    write_interface()
