"""What loadchaos 0.1.0 offered to scripts is still there and means the same. Additions are allowed."""

import inspect
import json
import re
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from harness import cli, read_summary, simulator

import loadchaos

COLUMNS = [
    "key", "round", "workload", "planned", "sent", "probe", "first", "end", "outcome", "status", "left", "chunks",
    "tokens", "estimated", "prompt_tokens", "judged", "flagged", "replica", "request_id",
]  # fmt: skip
MANY_COMMANDS = """
import contextlib, io, json, runpy, sys

results = []
for arguments in json.load(sys.stdin):
    sys.argv, status = ["loadchaos", *arguments], 0
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            runpy.run_module("loadchaos", run_name="__main__")
        except SystemExit as stop:
            status = stop.code or 0
    results.append([status, output.getvalue()])
json.dump(results, sys.stdout)
"""


def outputs(commands):
    """What each command prints. They share one interpreter, because starting it costs more than they do."""
    commands = [[str(argument) for argument in command] for command in commands]
    done = subprocess.run(
        [sys.executable, "-c", MANY_COMMANDS], input=json.dumps(commands), capture_output=True, text=True, check=True
    )
    results = json.loads(done.stdout)
    assert [command for command, (status, _) in zip(commands, results, strict=True) if status] == [], done.stderr
    return [output for _, output in results]


def test_commands_and_flags(stored):
    flags = json.loads((stored / "flags.json").read_text())
    version, *helps = outputs([["--version"], *([command, "--help"] for command in flags)])
    assert version.split() == ["loadchaos", loadchaos.__version__]
    for (command, old), text in zip(flags.items(), helps, strict=True):
        assert set(old) <= set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", text.partition("Options:")[2])), command


def schema_facts(schema):
    """Every key's path, with its default and its named values, however the schema's definitions are arranged."""

    def walk(node, path):
        if "default" in node:
            # A number may be written as 5 or as 5.0.
            yield path, "default", repr(json.loads(json.dumps(node["default"]), parse_int=float))
        yield from ((path, "value", value) for value in node.get("enum", [node["const"]] if "const" in node else []))
        if "$ref" in node:
            yield from walk(schema["$defs"][node["$ref"].rpartition("/")[2]], path)
        for child in (*node.get("anyOf", ()), *node.get("oneOf", ()), node.get("items"), node.get("propertyNames")):
            if isinstance(child, dict):
                yield from walk(child, path)
        if isinstance(node.get("additionalProperties"), dict):
            yield from walk(node["additionalProperties"], f"{path}.*")
        for key, child in node.get("properties", {}).items():
            yield f"{path}.{key}", "key", ""
            yield from walk(child, f"{path}.{key}")

    return set(walk(schema, ""))


def test_profile_keys_with_their_defaults_and_values(stored):
    old = schema_facts(json.loads((stored / "schema.json").read_text()))
    assert {(".mode", "default", "'load'"), (".mode", "value", "hunt"), (".target.url", "key", "")} <= old
    assert old - schema_facts(json.loads(cli("schema").stdout)) == set()


def planned(text):
    return [json.loads(line[2:]) for line in text.splitlines() if line.startswith("# {")]


def test_stored_profiles_are_valid_and_bundled_names_stay(stored):
    paths = [*stored.glob("profiles/*.yaml"), *stored.glob("runs/*/*.yaml")]
    listing, *texts = outputs([["profiles"], *(["validate", path] for path in paths)])
    assert [path for path, text in zip(paths, texts, strict=True) if not planned(text)] == []
    bundled = {path.stem for path in stored.glob("profiles/*.yaml")} - {"init", "init-from-curl"}
    assert len(bundled) == 10
    assert bundled <= {line.split()[0] for line in listing.splitlines()}


@pytest.mark.parametrize("seed", [1, 7, 20260301])
def test_a_seed_plans_the_same_mixed_load(stored, lost, seed):
    old = planned((stored / f"validate/mixed-{seed}.txt").read_text())
    assert len(old) >= 5
    profiles = ["mixed", stored / "profiles/mixed.yaml", stored / "profiles/init.yaml"]
    for text in outputs(["validate", profile, "--seed", seed] for profile in profiles):
        new = planned(text)
        assert lost(old, new) == []
        assert [op["body"] for op in new] == [op["body"] for op in old]


def key_paths(document, path=""):
    if isinstance(document, list):
        return {each for item in document for each in key_paths(item, path)}
    if isinstance(document, dict):
        children = {f"{path}.{key}": value for key, value in document.items()}
        return set(children).union(*(key_paths(value, child) for child, value in children.items()))
    return set()


def test_a_stored_profile_gives_the_same_summary_keys_and_columns(stored, tmp_path):
    old, out = read_summary(stored / "runs/failed"), tmp_path / "run"
    with simulator(tmp_path, "--step-ms", "1", "--fault", "wrong-index") as sim:
        summary = loadchaos.run(stored / "runs/failed/profile.yaml", url=sim.url, out=out)

    new = read_summary(out)
    assert key_paths(old) - key_paths(new) == set()
    for key in ("verdict", "state", "cut_short", "seed", "model", "requests", "prompt_tokens", "output_tokens"):
        assert new[key] == old[key], key
    assert isinstance(summary, loadchaos.Summary)
    assert [key for key in old if not hasattr(summary, key)] == []
    assert [key for key in old["findings"][0] if not hasattr(summary.findings[0], key)] == []
    assert [(error.id, error.code, error.severity) for error in summary.errors] == [("F1", "protocol", "error")]
    assert {"report.html", "summary.md", "junit.xml", "profile.yaml"} <= {path.name for path in out.iterdir()}

    def load_rows(folder):
        query = """
            SELECT key, round, workload, outcome, status, "left", tokens, estimated, prompt_tokens, flagged,
                   sent <= first AND first <= "end"
            FROM requests WHERE NOT probe ORDER BY key"""
        with closing(sqlite3.connect(folder / "run.db")) as database:
            columns = [column for column, *_ in database.execute("SELECT * FROM requests").description]
            assert columns[: len(COLUMNS)] == COLUMNS
            return database.execute(query).fetchall()

    assert load_rows(out) == load_rows(stored / "runs/failed")


def test_exit_codes(stored, tmp_path):
    shrunk = stored / "runs/shrunk/F1.yaml"

    def status(url, name, *flags):
        return cli("run", shrunk, "--url", url, "--out", tmp_path / name, "--quiet", *flags).returncode

    with simulator(tmp_path, "--step-ms", "1") as healthy:
        assert status(healthy.url, "pass") == 0
        assert status(healthy.url, "usage", "--set", "load.no_such_key=1") == 2
        assert status(healthy.url, "inconclusive", "--model", "not-served") == 3
    with simulator(tmp_path, "--step-ms", "1", "--fault", "wrong-index") as faulty:
        assert status(faulty.url, "fail") == 1
    (stored / "runs/passed/summary.json").unlink()
    (stored / "runs/passed/summary.json").mkdir()
    assert cli("report", stored / "runs/passed").returncode == 4


def test_python_api():
    assert {"LoadchaosError", "Summary", "UsageError", "__version__", "run"} <= set(loadchaos.__all__)
    profile, *options = inspect.signature(loadchaos.run).parameters.values()
    assert (profile.name, profile.default, profile.kind) == ("profile", "mixed", profile.POSITIONAL_OR_KEYWORD)
    names = ["url", "model", "duration", "requests", "concurrency", "rate", "seed", "workers", "out"]
    defaults = {option.name: option.default for option in options}
    assert [defaults[name] for name in names] == [None] * len(names)
    assert not defaults["sets"]
    assert issubclass(loadchaos.UsageError, loadchaos.LoadchaosError)
    with pytest.raises(loadchaos.UsageError, match="no_such_key"):
        loadchaos.run({"no_such_key": 1})
