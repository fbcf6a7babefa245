import json
from pathlib import Path

import pytest
import typer
from report import records
from typer.testing import CliRunner

from loadchaos.cli import reports
from loadchaos.data.errors import UsageError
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
