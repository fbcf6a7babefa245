"""`--against` needs two servers, and `--baseline` says why it exits as it does."""

from io import StringIO

import pytest
from harness import cli, read_summary, simulator
from report import records
from rich.console import Console

from loadchaos.compare.comparison import compare
from loadchaos.data.errors import UsageError
from loadchaos.profile.load import load_profile
from loadchaos.report.compare import print_outcome
from loadchaos.report.summary import summarize


def loaded(new, old, **against):
    return load_profile({"target": {"url": new}, "against": {"url": old, **against}, "workloads": [{"kind": "chat"}]})


@pytest.mark.parametrize(
    ("new", "old"),
    [
        ("127.0.0.1:8000", "127.0.0.1:8000"),
        ("localhost:8000", "http://127.0.0.1:8000/v1/"),
        ("http://[::1]:8000/v1/chat/completions", "0.0.0.0:8000"),
        ("https://LLM.example.:443/v1", "https://llm.example"),
        ("http://llm.example/team", "llm.example:80/team/v1"),
    ],
)
def test_one_address_on_both_sides_is_refused(new, old):
    with pytest.raises(UsageError, match="the target's own address"):
        loaded(new, old)


@pytest.mark.parametrize(
    ("old", "keys"),
    [
        ("127.0.0.1:8001", {}),
        ("127.0.0.2:8000", {}),
        ("127.0.0.1:8000/old", {}),
        ("127.0.0.1:8000", {"model": "old"}),
        ("127.0.0.1:8000", {"headers": {"X-Version": "old"}}),
    ],
)
def test_one_host_may_serve_two_versions(old, keys):
    assert loaded("127.0.0.1:8000", old, **keys).old


@pytest.mark.slow
def test_a_server_that_counts_for_both_sides_is_one_server(tmp_path):
    with simulator(tmp_path) as sim:
        sides = ["--url", sim.url, "--against", sim.url, "--set", "against.headers={X-Version: old}"]
        done = cli("run", "smoke", *sides, "--duration", "5s", "--out", tmp_path / "run")
    assert done.returncode == 3
    assert "token counter of the old one" in read_summary(tmp_path / "run")["reasons"][0]


def test_the_last_lines_say_that_a_known_error_fails_the_run():
    run, output = records.failing(), StringIO()
    print_outcome(Console(file=output), compare(run, run), summarize(run), 1)
    assert (
        "FAIL  Exit status 1: no regression, but this run has 1 error that the baseline run has too"
        in output.getvalue()
    )
    assert "`loadchaos compare`" in output.getvalue()
