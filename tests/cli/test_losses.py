"""No command replaces a file of the user's, stops at a damaged run, or loses its exit status."""

import json
import os
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from cli.in_process import invoke
from drive.servers import CHAT, profile_for
from harness import COMMAND, read_summary
from report import records

import loadchaos
from loadchaos.data.redact import Redactor
from loadchaos.store.database import Database, read_history, read_record

RELEASED = Path(__file__).parents[1] / "compat/format1/runs"
REPORTS = ["summary.json", "summary.md", "junit.xml", "report.html"]
MINE = "# My notes on loadchaos\n"


@pytest.fixture
def server(serve, tmp_path, monkeypatch):
    """It fails every request of the load."""
    monkeypatch.chdir(tmp_path)
    return serve(lambda request: request.refuse(500, "out of order"))


def assert_refused(done, path):
    assert (done.returncode, path.name in done.stderr, path.read_text()) == (2, True, MINE), done.stderr


@pytest.mark.parametrize("name", [*REPORTS, "profile.yaml", "server.log", "run.db", "run.db-wal", "F2.md"])
def test_a_run_leaves_the_users_files_alone(name, server, tmp_path):
    (mine := tmp_path / name).write_text(MINE)
    logged = ["--set", "target.logs.a=true", "--requests", 1]
    assert_refused(invoke("run", "throughput", "--url", server.url, *logged, "--shrink", "--out", "."), mine)
    assert (server.requests, list(tmp_path.iterdir())) == ([], [mine])


def test_so_do_judge_the_demo_and_the_api(server, tmp_path):
    (mine := tmp_path / "summary.md").write_text(MINE)
    assert_refused(invoke("judge", RELEASED / "passed", "--out", "."), mine)
    assert_refused(invoke("demo", "--out", "."), mine)
    with pytest.raises(loadchaos.UsageError, match=r"summary\.md"):
        loadchaos.run(profile_for(server.url), out=".")
    assert (server.requests, list(tmp_path.iterdir())) == ([], [mine])


@pytest.mark.parametrize("name", REPORTS)
def test_report_replaces_only_reports(name, tmp_path):
    run = shutil.copytree(RELEASED / "failed", tmp_path / "run")
    assert [invoke("report", run).returncode for _ in range(2)] == [0, 0]
    (run / name).write_text(MINE)
    assert_refused(invoke("report", run), run / name)


def test_history_replaces_only_its_own_page(tmp_path):
    records.save(records.passing(3), tmp_path / "monday")
    assert [invoke("history", tmp_path).returncode for _ in range(2)] == [0, 0]
    (tmp_path / "index.html").write_text(MINE)
    assert_refused(invoke("history", tmp_path), tmp_path / "index.html")


@pytest.mark.parametrize("name", ["run/F1.yaml", "run/F1.py", "run/F1.md", "mine.yaml", "run/summary.md"])
def test_shrink_leaves_the_users_files_alone(name, server, tmp_path):
    shutil.copytree(RELEASED / "failed", "run")
    (mine := tmp_path / name).write_text(MINE)
    out = ["--out", name] if name == "mine.yaml" else []
    assert_refused(invoke("shrink", "run", "--finding", "F1", "--url", server.url, *out), mine)
    assert server.requests == []


@pytest.mark.parametrize("value", ["'text'", "NULL", "7", "x'00'", "CAST(x'ff' AS TEXT)"])
def test_history_skips_a_damaged_run(value, tmp_path):
    for name in ("good", "bad"):
        records.save(records.passing(3), tmp_path / name)
    with closing(sqlite3.connect(tmp_path / "bad/run.db")) as database, database:
        database.execute(f"UPDATE documents SET json = {value} WHERE kind = 'window'")
    done = invoke("history", tmp_path)
    assert (done.returncode, "bad/run.db is damaged" in done.stderr) == (0, True)


@pytest.mark.parametrize("row", ["1, NULL", "1, 'text'", "2, x'789c8b8e0500011500b9'"])
def test_a_damaged_history_is_named(row, tmp_path):
    """The last is a sound chunk that comes after a lost one."""
    Database(tmp_path, Redactor({})).close()
    with closing(sqlite3.connect(tmp_path / "run.db")) as database, database:
        database.execute(f"INSERT INTO history VALUES ({row})")
    with pytest.raises(loadchaos.UsageError, match="damaged"):
        list(read_history(tmp_path))


@pytest.mark.parametrize(
    ("words", "status"),
    [
        (["run", "quick.yaml"], 0),
        (["judge", RELEASED / "passed"], 0),
        (["compare", RELEASED / "passed", RELEASED / "failed", "--json"], 1),
        (["validate", "absent.yaml"], 2),
        (["--help"], 0),
    ],
)
def test_the_exit_status_outlives_the_reader_of_the_output(words, status, serve, tmp_path):
    (tmp_path / "quick.yaml").write_text(json.dumps(profile_for(serve().url)))
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        done = subprocess.run([*COMMAND, *words], stdout=pipe, stderr=pipe if status else None, cwd=tmp_path)
    assert done.returncode == status


def test_the_api_calls_the_webhook_and_outlives_its_failure(server, serve):
    hook = serve(gate=lambda request: request.refuse(503, "away"))
    profile = profile_for(server.url, scripts=[{"steps": [{"body": CHAT}]}], notify={"webhook": f"{hook.url}/hook"})
    with pytest.warns(RuntimeWarning, match="HTTP 503"):
        assert loadchaos.run(profile).verdict == "fail"
    assert [request.body["verdict"] for request in hook.requests] == ["fail"]


def test_compare_exits_3_when_it_cannot_tell(tmp_path):
    good, killed = (records.save(make(), tmp_path / make.__name__) for make in (records.passing, records.cut_short))
    assert [invoke("compare", *pair).returncode for pair in ((good, good), (killed, good))] == [0, 3]


def test_a_regression_is_in_every_report_and_judge_says_what_became_of_it(server, tmp_path):
    old = records.save(records.passing(3), tmp_path / "old")
    Path("p.yaml").write_text(json.dumps(profile_for(server.url)))
    assert invoke("run", "p.yaml", "--baseline", old, "--out", "new").returncode == 1
    (regression,) = read_record(tmp_path / "new").run.regressions
    assert [name for name in REPORTS if "regression" not in (tmp_path / "new" / name).read_text().lower()] == []

    invoke("judge", "new", "--out", "same")
    assert read_record(tmp_path / "same").run.regressions == [regression]
    assert "--baseline" in read_summary(tmp_path / "same")["not_judged_again"][-1]
    invoke("judge", "new", "--set", "findings=[{code: server-error, mute: known}]", "--out", "muted")
    assert read_record(tmp_path / "muted").run.regressions == []
    assert "left out" in read_summary(tmp_path / "muted")["not_judged_again"][-1]
