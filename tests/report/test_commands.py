import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import typer
from report import records
from typer.testing import CliRunner

from loadchaos.cli import reports
from loadchaos.data.errors import UsageError
from loadchaos.data.text import number
from loadchaos.report.files import write_reports
from loadchaos.report.history import write_history

app = typer.Typer()
for command in (reports.report, reports.compare, reports.history):
    app.command()(command)


def test_report_exits_0_even_for_a_failed_run(tmp_path: Path) -> None:
    folder = str(records.save(records.failing(), tmp_path))
    result = CliRunner().invoke(app, ["report", folder])
    assert result.exit_code == 0 and "FAIL" in result.stdout
    assert CliRunner().invoke(app, ["report", folder, "--json"]).stdout == (tmp_path / "summary.json").read_text()


def test_compare_exits_1_on_a_regression(tmp_path: Path) -> None:
    good, bad = (str(records.save(make(), tmp_path / make.__name__)) for make in (records.passing, records.failing))
    assert CliRunner().invoke(app, ["compare", bad, good]).exit_code == 0
    result = CliRunner().invoke(app, ["compare", good, bad, "--json"])
    assert result.exit_code == 1 and json.loads(result.stdout)["regressed"] is True


def test_history_counts_each_run_once_and_names_what_it_skips(tmp_path: Path) -> None:
    records.save(records.passing(3), tmp_path / "monday")
    records.save(records.cut_short(), tmp_path / "tuesday")
    (tmp_path / "latest").symlink_to("tuesday")
    (tmp_path / "damaged").mkdir()
    (tmp_path / "damaged" / "run.db").write_text("not a database")
    result = CliRunner().invoke(app, ["history", str(tmp_path)])
    page = (tmp_path / "index.html").read_text()
    assert result.exit_code == 0 and "Skipped damaged" in result.stderr
    assert "2 runs in all" in page and "tuesday" in page and "damaged/run.db is damaged" in page


def test_history_needs_a_folder_of_runs(tmp_path: Path) -> None:
    with pytest.raises(UsageError, match="cannot list"):
        write_history(tmp_path / "missing")
    with pytest.raises(UsageError, match="name the folder above it"):
        write_history(records.save(records.passing(1), tmp_path))


def test_history_has_a_line_for_each_server_with_the_figures_of_its_reports(tmp_path: Path) -> None:
    speeds = []
    for night in range(4):
        record = records.passing(20, seed=night, noise=0.5)
        record.run.url, record.rounds[0].kind = f"http://127.0.0.1:800{night % 2}", "reference"
        speeds.append(number(write_reports(records.save(record, tmp_path / str(night))).output_tokens_per_s))
    page = write_history(tmp_path).read_text()
    assert page.count("<b>Output tokens/s</b>") == 2
    assert all(
        f"<td>{speed}</td>" in page and f'title="{night}: {speed},' in page for night, speed in enumerate(speeds)
    )


@pytest.mark.parametrize("value", ["text", None, b"not zlib"])
def test_history_skips_a_run_with_a_damaged_document(tmp_path: Path, value) -> None:
    records.save(records.passing(3), tmp_path / "whole")
    with (
        closing(sqlite3.connect(records.save(records.passing(3), tmp_path / "damaged") / "run.db")) as database,
        database,
    ):
        database.execute("UPDATE documents SET json = ?", (value,))
    skipped = []
    assert "1 run in all" in write_history(tmp_path, on_skip=skipped.append).read_text()
    assert len(skipped) == 1 and skipped[0].startswith("damaged: ")
