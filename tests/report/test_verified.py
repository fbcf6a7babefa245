"""What the reports say of the replies that were computed a second time."""

import io

import msgspec
from report import records
from rich.console import Console

from loadchaos.data.verification import Verified
from loadchaos.report import html, markdown, terminal
from loadchaos.report.summary import summarize


def reports(record, folder):
    summary, printed = summarize(record), io.StringIO()
    terminal.print_summary(Console(file=printed), summary, folder)
    return printed.getvalue(), markdown.render(summary, folder), "".join(html.render(record, summary, folder))


def test_every_report_has_the_figures(tmp_path):
    record = records.passing(3)
    record.run.verified = Verified(900, 45_000, 0.62, 0.3, 300, {"score": 900}, 0.0123, 0.00045, 0, 7, 2)
    figures = ["62% of the finished output (900 replies, 45,000 tokens)", "more than 0.3 in", "1 reply in 300"]
    figures += ["7 cleared, 2 open", "difference 0.0123, KL (K3) 0.00045"]
    for text in reports(record, tmp_path):
        assert [figure for figure in figures if figure not in text] == []
    assert msgspec.to_builtins(summarize(record))["verified"]["share"] == 0.62


def test_only_a_run_that_recorded_it_says_that_none_was_verified(tmp_path):
    record = records.passing(3)
    assert summarize(record).verified is None
    assert not any("Verified" in text for text in reports(record, tmp_path))
    record.run.verified = Verified()
    assert all("none of the load" in text for text in reports(record, tmp_path))


def test_an_open_suspicion_stands_with_the_verdict_however_many_errors_there_are(tmp_path):
    record, doubt = records.huge(12, "word"), "some replies differ, and that was neither proven nor cleared"
    record.run.doubts = [doubt]
    printed, written, page = reports(record, tmp_path)
    assert doubt in printed.strip().split("\n\n")[0] and doubt in written.split("\n## ")[0]
    assert page.index('class="card verdict') < page.index(doubt) < page.index('class="overview"')
