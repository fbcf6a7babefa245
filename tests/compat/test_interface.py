"""What earlier releases offered to scripts is still there and means the same. Additions are allowed."""

import inspect
import json
import re
import sqlite3
from contextlib import closing

import pytest
from harness import read_summary, simulator

import loadchaos

COLUMNS = [
    "key", "round", "workload", "planned", "sent", "probe", "first", "end", "outcome", "status", "left", "chunks",
    "tokens", "estimated", "prompt_tokens", "judged", "flagged", "replica", "request_id",
]  # fmt: skip
# A schema need not state a default that is a list, so these are tested by their effect, on a workload of this kind.
LIST_DEFAULTS = {".workloads.languages": "chat", ".workloads.formats": "structured", ".workloads.tool_choice": "tools"}


def outputs(cli, commands):
    """What each command prints. All of them must succeed."""
    results = [cli(*command) for command in commands]
    assert [done for done in results if done.returncode] == []
    return [done.stdout for done in results]


def test_commands_and_flags(cli, stored):
    flags = json.loads((stored / "flags.json").read_text())
    version, *helps = outputs(cli, [["--version"], *([command, "--help"] for command in flags)])
    assert version.split() == ["loadchaos", loadchaos.__version__]
    for (command, old), text in zip(flags.items(), helps, strict=True):
        assert set(old) <= set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", text.partition("Options:")[2])), command


def normalized(default):
    """The same default may be written as 600, 600.0 or 10m."""
    if isinstance(default, str) and (duration := re.fullmatch(r"(\d+)([sm])", default)):
        return float(duration[1]) * {"s": 1, "m": 60}[duration[2]]
    return json.loads(json.dumps(default), parse_int=float)


def schema_facts(schema):
    """Every key's path, with its default and its named values, however the schema's definitions are arranged."""

    def walk(node, path):
        if "default" in node and path not in LIST_DEFAULTS:
            yield path, "default", repr(normalized(node["default"]))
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


def test_profile_keys_with_their_defaults_and_values(cli, stored):
    old = schema_facts(json.loads((stored / "schema.json").read_text()))
    assert {(".mode", "default", "'load'"), (".mode", "value", "hunt"), (".target.url", "key", "")} <= old
    # A session has other defaults for these two, so the schema gives none. The next test pins the old ones.
    by_kind = {(".workloads.turns", "default", "[1.0, 1.0]"), (".workloads.prefix_tokens", "default", "64.0")}
    assert old - schema_facts(json.loads(cli("schema").stdout)) == old & by_kind


@pytest.mark.parametrize(("key", "default", "another"), [("turns", [1, 1], [2, 2]), ("prefix_tokens", 64, 200)])
def test_a_chat_workload_keeps_its_old_sizes(cli, key, default, another):
    chat = {"kind": "chat", "ingredients": {"shared-prefix": 1}}
    workloads = [chat, chat | {key: default}, chat | {key: another}]
    left_out, given, other = outputs(
        cli, [["validate", "mixed", "--seed=1", f"--set=workloads={json.dumps([each])}"] for each in workloads]
    )
    assert planned(left_out) == planned(given) != planned(other)


@pytest.mark.parametrize("stored", ["format1"], indirect=True)
@pytest.mark.parametrize(("path", "kind"), LIST_DEFAULTS.items())
def test_a_key_that_is_left_out_has_its_old_list(cli, stored, path, kind):
    key = path.rpartition(".")[2]
    default = json.loads((stored / "schema.json").read_text())["$defs"]["Workload"]["properties"][key]["default"]
    workloads = [{"kind": kind}, {"kind": kind, key: default}, {"kind": kind, key: [*default, default[0]]}]
    left_out, given, other = outputs(
        cli, [["validate", "mixed", "--seed=1", f"--set=workloads={json.dumps([each])}"] for each in workloads]
    )
    assert left_out == given != other


def planned(text):
    return [json.loads(line[2:]) for line in text.splitlines() if line.startswith("# {")]


def test_stored_profiles_are_valid_and_bundled_names_stay(cli, stored, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(stored))
    paths = [*stored.glob("profiles/*.yaml"), *stored.glob("runs/*/*.yaml")]
    listing, *texts = outputs(cli, [["profiles"], *(["validate", path] for path in paths)])
    assert [path for path, text in zip(paths, texts, strict=True) if not planned(text)] == []
    bundled = {path.stem for path in stored.glob("profiles/*.yaml")} - {"init", "init-from-curl"}
    assert len(bundled) >= 10
    assert bundled <= {line.split()[0] for line in listing.splitlines()}


@pytest.mark.parametrize("seed", [1, 7, 20260301])
def test_a_seed_plans_the_same_mixed_load(cli, stored, lost, seed):
    old = planned((stored / f"validate/mixed-{seed}.txt").read_text())
    assert len(old) >= 5
    profiles = ["mixed", stored / "profiles/mixed.yaml", stored / "profiles/init.yaml"]
    for text in outputs(cli, [["validate", profile, "--seed", seed] for profile in profiles]):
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


def test_exit_codes(cli, stored, tmp_path):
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
