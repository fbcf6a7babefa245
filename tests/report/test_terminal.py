import errno
import re
from io import StringIO
from pathlib import Path

import pytest
from report import records
from rich.console import Console

from loadchaos.data.progress import Progress
from loadchaos.data.record import Record
from loadchaos.report.live import display
from loadchaos.report.summary import summarize
from loadchaos.report.terminal import print_summary


def console_on(output: StringIO, terminal: bool = False) -> Console:
    return Console(file=output, width=80, force_terminal=terminal, color_system=None, _environ={"TERM": "xterm"})


def printed(record: Record, folder: str = "run", terminal: bool = False) -> str:
    output = StringIO()
    print_summary(console_on(output, terminal), summarize(record), Path(folder))
    return output.getvalue()


def shown(states: list[Progress], *, terminal: bool = False, quiet: bool = False) -> str:
    output = StringIO()
    with display(console_on(output, terminal), quiet=quiet) as show:
        for progress in states:
            show(progress)
    return output.getvalue()


def test_the_summary_leads_with_the_verdict_and_a_bug_report() -> None:
    assert printed(records.failing(), "/my run").startswith("""
FAIL  1 error and 1 warning in 1,200 requests over 1 min 4 s
tiny-chat on vLLM 0.28.0 at http://127.0.0.1:8000; profile mixed, seed 1
The run had 840 replies checked, 2 of 3 checks tested, and 360 requests cancelled on purpose.

F2 error crash  The engine died
  Expected    The server stays up.
  Seen        Exit 1.
  When        at 0:40, in round 1, with 6 requests in flight
  Just before the client of 1.1.a (structured) left mid-stream after 9 chunks (RST), 12 ms earlier; \
2 other clients left in the seconds before
  Impact      6 requests failed because of it
  Log         ERROR [core.py:712] KeyError: 'chatcmpl-41'
  Reduced to  2 requests and 1 cancel; reproduced 9 of 10
  Replay      loadchaos replay '/my run' --finding F2 --allow-commands
  Shrink      loadchaos shrink '/my run' --finding F2 --allow-commands
""")


def test_a_pass_says_what_was_not_tested_and_never_wraps_the_path() -> None:
    output = printed(records.passing(3), "/long" * 30 + "/run", terminal=True)
    assert "images: the server refuses them" in output and f"Report: {'/long' * 30}/run/report.html\n" in output


def test_no_commands_where_there_is_nothing_to_send_again() -> None:
    record = records.failing()
    record.findings[0].traffic = record.findings[1].traffic = []
    assert "loadchaos replay" not in printed(record)


@pytest.mark.parametrize("terminal", [False, True])
def test_hostile_text_stays_text(terminal: bool) -> None:
    record = records.hostile()
    progress = Progress(records.HOSTILE, 1, findings=record.findings, messages=[records.HOSTILE])
    summary, live = printed(record, terminal=terminal), shown([progress], terminal=terminal)
    for output in (summary, live):
        assert "[bold red]rich[/nope]" in output and ":smile:" in output
        assert not re.search(r"\x1b\[2J|\x1b\]|[\x00\x07\u202e]", output)


def test_a_log_gets_a_line_every_ten_seconds_and_each_finding_once() -> None:
    states = [Progress("load", tick / 4, findings=[records.crash()] * (tick > 8)) for tick in range(100)]
    expected = ["[0:00] load", "[0:02] F2 error crash  The engine died", "[0:10] load", "[0:20] load"]
    assert shown(states).splitlines() == expected


def test_phases_get_at_most_a_line_a_second() -> None:
    assert shown([Progress(f"phase {tick}", tick / 4) for tick in range(8)]) == "[0:00] phase 0\n[0:01] phase 4\n"


@pytest.mark.parametrize("terminal", [False, True])
def test_quiet_prints_only_messages(terminal: bool) -> None:
    progress = Progress("load", 1, findings=[records.crash()], messages=["restarting"])
    assert shown([progress], terminal=terminal, quiet=True) == "restarting\n"


def test_a_terminal_gets_the_dashboard() -> None:
    window = records.passing(1, noise=0).slices[0]
    tally = window.tallies["chat"]
    output = shown([Progress("load", 3, 0.25, 9, 5, tally, tally, 2, window.gauges)], terminal=True)
    for part in ("25% done, 0:09 left", "5 in flight, 7 completed", "250 tokens/s", "first token", "KV cache"):
        assert part in output


def test_a_closed_terminal_does_not_end_the_run() -> None:
    class Closed(StringIO):
        attempts = 0

        def write(self, text: str) -> int:
            self.attempts += 1
            raise OSError(errno.EIO, "Input/output error")

    output = Closed()
    with display(console_on(output)) as show:
        show(Progress("load", 1))
    assert output.attempts
