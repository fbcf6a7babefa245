import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from report import records

from loadchaos.data.errors import LoadchaosError, UsageError
from loadchaos.report import html
from loadchaos.report.files import write_reports
from loadchaos.report.summary import summarize
from loadchaos.store.folder import occupied


def test_summary_json_has_the_fixed_keys(tmp_path: Path) -> None:
    write_reports(records.save(records.failing(), tmp_path))
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["format"], summary["verdict"], summary["seed"]) == (3, "fail", 1)
    assert summary["requests"] == {"sent": 1200, "completed": 840, "cancelled": 360, "shed": 0, "failed": 0}
    assert summary["output_tokens"] > summary["output_tokens_per_s"] > 0
    assert summary["ttft_ms"]["p99"] > summary["ttft_ms"]["p50"] > summary["itl_ms"]["p99"]
    first = {"id": "F2", "code": "crash", "severity": "error", "count": 1, "title": "The engine died"}
    assert summary["findings"][0].items() >= first.items()
    assert not list(tmp_path.glob(".*"))


def test_a_run_that_measured_nothing(tmp_path: Path) -> None:
    write_reports(records.save(records.empty(), tmp_path))
    assert json.loads((tmp_path / "summary.json").read_text())["ttft_ms"]["p50"] is None
    assert "No load was recorded" in (tmp_path / "report.html").read_text()
    assert ElementTree.parse(tmp_path / "junit.xml").getroot().get("errors") == "1"


def test_tells_a_running_run_from_a_killed_one(tmp_path: Path) -> None:
    records.save(records.cut_short(), tmp_path)
    with occupied(tmp_path):
        assert write_reports(tmp_path).state == "still running"
    assert write_reports(tmp_path).state == "cut short"


def test_a_write_error_names_the_file_and_keeps_the_others(tmp_path: Path) -> None:
    (records.save(records.passing(3), tmp_path) / "report.html").mkdir()
    with pytest.raises(LoadchaosError, match=r"cannot write .*report\.html"):
        write_reports(tmp_path)
    assert (tmp_path / "summary.json").exists() and not list(tmp_path.glob(".*"))


def test_a_missing_folder_is_a_usage_error(tmp_path: Path) -> None:
    with pytest.raises(UsageError, match="not a run folder"):
        write_reports(tmp_path / "missing")


def test_junit_fails_errors_but_not_warnings(tmp_path: Path) -> None:
    write_reports(records.save(records.failing(), tmp_path))
    (suite,) = ElementTree.parse(tmp_path / "junit.xml").getroot()
    assert [suite.get(key) for key in ("tests", "failures", "errors", "skipped")] == ["6", "1", "0", "1"]
    assert "loadchaos replay" in suite.findtext("testcase[@name='crash: KeyError']/failure", "")


def test_hostile_text_stays_text_in_xml_and_markdown(tmp_path: Path) -> None:
    write_reports(records.save(records.hostile(), tmp_path))
    failure = ElementTree.parse(tmp_path / "junit.xml").find(".//failure")
    assert failure is not None and failure.attrib["message"].startswith("</script><script>")
    markdown = (tmp_path / "summary.md").read_text()
    page = MarkdownIt("commonmark").enable("table").render(markdown)
    assert "&lt;/script&gt;" in page and "[link](http://127.0.0.1:1/)" in page and page.count("<h1>") == 1
    assert not [part for part in ("<script", "<img", "<a ", "<!--", "\x1b", "\x00", "\u202e") if part in page]


@pytest.mark.parametrize(
    ("findings", "text"), [(100, "word " * 10_000), (12, "<\x00" * 25_000)], ids=["many", "escaped"]
)
def test_the_page_stays_under_5_mb_and_shows_every_finding(findings: int, text: str) -> None:
    record = records.huge(findings, text)
    page = "".join(html.render(record, summarize(record), Path("run")))
    assert len(page.encode()) < 5_000_000
    assert page.count('class="card finding') == page.count('class="lanes"') == findings


def test_writing_reports_imports_nothing_heavy(tmp_path: Path) -> None:
    code = (
        "import pathlib, sys; from loadchaos.report.files import write_reports;"
        "write_reports(pathlib.Path(sys.argv[1])); print({'bokeh', 'numpy'} & set(sys.modules))"
    )
    folder = records.save(records.passing(3), tmp_path)
    assert subprocess.check_output([sys.executable, "-c", code, folder], text=True) == "set()\n"
