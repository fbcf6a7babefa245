"""Writes format1/ with loadchaos 0.1.0 (db186a7). Run it with the Python that has that release installed.

The stored files stand for what users already have, so they are never written again with a later release.
"""

import json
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


def cli(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], stdout=subprocess.PIPE, text=True, **options).stdout


@contextmanager
def simulator(*faults):
    flags = [f"--fault={fault}" for fault in faults]
    with subprocess.Popen([*COMMAND, "sim", "--port=0", "--step-ms=1", *flags], stdout=subprocess.PIPE) as process:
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
    for page in Path("runs").glob("*/report.html"):
        page.unlink()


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
    write_profiles()
    write_interface()
