"""Run folders written by earlier releases open whole in every command that reads one."""

import json
import sqlite3
from contextlib import closing
from xml.etree import ElementTree

import pytest
from harness import read_summary, simulator

RUNS = ["passed", "failed", "hunt", "killed", "shrunk"]
RUNS_SINCE_FORMAT2 = ["against", "capacity", "judged", "launched", "own-checks"]
ONLY_FORMAT2 = pytest.mark.parametrize("stored", ["format2"], indirect=True)


def errors_of(summary):
    return [(each["id"], each["code"], each["count"]) for each in summary["findings"] if each["severity"] == "error"]


def request_rows(folder):
    with closing(sqlite3.connect(folder / "run.db")) as database:
        database.row_factory = sqlite3.Row
        return [dict(row) for row in database.execute("SELECT * FROM requests")]


@pytest.mark.parametrize(
    ("stored", "name"),
    [*(("format1", name) for name in RUNS), *(("format2", name) for name in RUNS + RUNS_SINCE_FORMAT2)],
    indirect=["stored"],
)
def test_report_gives_every_stored_value_again(cli, stored, lost, name):
    run = stored / "runs" / name
    old = json.loads((stored / "runs/killed.summary.json").read_text()) if name == "killed" else read_summary(run)
    for report in ("summary.json", "summary.md", "junit.xml"):
        (run / report).unlink(missing_ok=True)

    done = cli("report", run, "--json")

    assert done.returncode == 0, done.stderr
    new = read_summary(run)
    assert json.loads(done.stdout) == new
    assert new["format"] >= old.pop("format")
    assert lost(old, new) == []
    assert len(request_rows(run)) >= old["requests"]["sent"] > 0
    for finding in old["findings"]:
        assert finding["title"] in (run / "summary.md").read_text()
        assert finding["title"] in (run / "report.html").read_text()
    assert bool(ElementTree.parse(run / "junit.xml").findall(".//failure")) == (old["verdict"] == "fail")


@ONLY_FORMAT2
@pytest.mark.parametrize("name", sorted({*RUNS, *RUNS_SINCE_FORMAT2} - {"killed"}))
def test_judge_finds_the_same_errors_again(cli, stored, tmp_path, name):
    run, out = stored / "runs" / name, tmp_path / "judged"
    done = cli("judge", run, "--out", out)

    old, new = read_summary(run), read_summary(out)
    # That search had under ten requests in a stage, which is too few to show a queue.
    status = 3 if name == "capacity" else {"pass": 0, "fail": 1}[old["verdict"]]
    assert done.returncode == status, done.stderr
    assert errors_of(new) == errors_of(old)
    assert new["requests"] == old["requests"]
    assert new["verified"] is None


@pytest.mark.parametrize(
    ("old", "new", "status", "changes"),
    [
        ("passed", "failed", 1, {"protocol": "new"}),
        ("killed", "shrunk", 0, {"protocol": "persisting"}),
        ("hunt", "hunt", 0, {"crash": "persisting"}),
    ],
)
def test_compare(cli, stored, old, new, status, changes):
    done = cli("compare", stored / "runs" / old, stored / "runs" / new, "--json")
    assert done.returncode == status, done.stderr
    comparison = json.loads(done.stdout)
    assert comparison["regressed"] == bool(status)
    assert {finding["code"]: finding["status"] for finding in comparison["findings"]} == changes
    assert set(comparison) >= {
        "regressions", "old", "new", "warnings", "lost", "gained", "prompt_tokens", "basis", "performance",
    }  # fmt: skip


def test_a_new_run_compares_with_a_stored_one(cli, stored, tmp_path):
    old, new = stored / "runs/failed", tmp_path / "new"
    with simulator(tmp_path, "--step-ms", "1", "--fault", "wrong-index") as sim:
        assert cli("run", old / "profile.yaml", "--url", sim.url, "--out", new, "--quiet").returncode == 1
    comparison = json.loads(cli("compare", old, new, "--json").stdout)
    assert [(finding["code"], finding["status"]) for finding in comparison["findings"]] == [("protocol", "persisting")]


def test_history_lists_every_run(cli, stored):
    done = cli("history", stored / "runs")
    assert (done.returncode, done.stderr) == (0, "")
    page = (stored / "runs/index.html").read_text()
    assert [name for name in RUNS if f">{name}<" not in page] == []


@pytest.mark.parametrize(
    ("name", "faults", "status"),
    [("killed", ["--fault", "wrong-index"], 1), ("shrunk", ["--fault", "wrong-index"], 1), ("hunt", [], 0)],
)
def test_replay_sends_the_stored_traffic(cli, stored, tmp_path, name, faults, status):
    with simulator(tmp_path, "--step-ms", "1", *faults) as sim:
        done = cli("replay", stored / "runs" / name, "--finding", "F1", "--url", sim.url, "--times", 1)
    assert done.returncode == status, done.stderr
    assert f"recurred {status} of 1" in done.stdout


def test_shrink_adds_its_result_and_keeps_the_rest(cli, stored, lost, tmp_path):
    run = stored / "runs/failed"
    old, rows = read_summary(run), request_rows(run)
    with simulator(tmp_path, "--step-ms", "1", "--fault", "wrong-index") as sim:
        done = cli("shrink", run, "--finding", "F1", "--url", sim.url)

    assert done.returncode == 0, done.stderr
    for name in ("F1.yaml", "F1.py", "F1.md"):
        assert "messages" in (run / name).read_text()
    new = read_summary(run)
    assert new["findings"][0]["shrunk"]["requests"] == 1
    del old["format"], old["findings"][0]["shrunk"]
    assert lost(old, new) == []
    assert lost(rows, request_rows(run)) == []
