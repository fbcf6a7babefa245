"""A record that lost a write, or part of its history, is never a crash or a pass."""

import lzma
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from cli.in_process import invoke
from msgspec.structs import replace

from loadchaos.campaigns.rejudge import judge_folder
from loadchaos.data import events
from loadchaos.data.errors import LoadchaosError
from loadchaos.data.record import Run
from loadchaos.data.redact import Redactor
from loadchaos.store.database import Database, read_history, read_record

FORMAT_2 = Path(__file__).parents[1] / "judge/recorded/llama.cpp-9222-no-cancels.db.xz"


def change(folder, *statements):
    with closing(sqlite3.connect(folder / "run.db")) as database, database:
        return [database.execute(statement).fetchall() for statement in statements][-1]


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A run that passed, in each format."""
    old = tmp_path_factory.mktemp("format2")
    (old / "run.db").write_bytes(lzma.decompress(FORMAT_2.read_bytes()))
    return {2: old, 3: judge_folder(old, tmp_path_factory.mktemp("format3"), [])}


def test_judge_makes_a_format_3_run_and_leaves_the_old_one_as_it_is(sound):
    assert [change(sound[number], "PRAGMA user_version") for number in (2, 3)] == [[(2,)], [(3,)]]
    assert [read_record(sound[number]).verdict for number in (2, 3)] == ["pass", "pass"]


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("share", [0, 0.1, 0.5, 0.8, 1])
def test_a_lost_chunk_is_named_though_the_numbers_hide_it(sound, version, share, tmp_path):
    run = shutil.copytree(sound[version], tmp_path / "run")
    ((count,),) = change(run, "SELECT count(*) FROM history")
    lost = max(1, round(share * count))
    change(
        run,
        f"DELETE FROM history WHERE number = {lost}",
        f"UPDATE history SET number = number - 1 WHERE number > {lost}",
    )
    done = invoke("judge", run, "--out", tmp_path / "out")
    assert (done.returncode, "run/run.db is damaged" in done.stderr, (tmp_path / "out").exists()) == (2, True, False)


@pytest.mark.parametrize("command", ["judge", "report"])
@pytest.mark.parametrize("loss", ["DELETE FROM history", "DELETE FROM parts WHERE rowid = 1", "DROP TABLE history"])
def test_every_command_sees_a_lost_row(sound, command, loss, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    change(run := shutil.copytree(sound[3], tmp_path / "run"), loss)
    done = invoke(command, run)
    assert (done.returncode, "is damaged" in done.stderr) == (2, True)


def test_nothing_is_kept_after_a_lost_write_and_the_record_says_why(tmp_path):
    with closing(Database(tmp_path, Redactor({}))) as database:
        database.put(0, Run("0", "p", "", 1, "", ""))
        database.add_events([events.Began(0, 0)])
        database.commit()
        database._connection.execute("PRAGMA max_page_count = 1")
        with pytest.raises(LoadchaosError, match="disk is full") as raised:
            database.add_events([events.Serving(number / 7) for number in range(5000)])
        database._connection.execute("PRAGMA max_page_count = 10000")
        with pytest.raises(LoadchaosError):
            database.add_events([events.Finished(9)])
        with pytest.raises(LoadchaosError):
            database.commit()

    assert raised.value.status == 3
    assert list(read_history(tmp_path)) == [events.Began(0, 0)]
    assert "disk is full" in read_record(tmp_path).run.doubts[0]


def test_a_format_2_run_that_went_on_after_a_lost_write_is_not_called_killed(sound, tmp_path):
    run = shutil.copytree(sound[2], tmp_path / "run")
    with closing(Database(run, Redactor({}), create=False)) as database:
        database.put(0, replace(read_record(run).run, state="running"))
        database.commit()
    assert read_record(run).run.state == "running"
    change(run, "DELETE FROM history WHERE number = 1", "UPDATE history SET number = number - 1")
    stored = read_record(run).run
    assert (stored.state, "disk is full" in stored.doubts[0]) == ("interrupted", True)
    assert invoke("report", run).returncode == 3
