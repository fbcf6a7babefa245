"""A team's own checks, and `expect` on any workload."""

import pytest
from harness import cli, read_summary, run_on, simulator

import loadchaos
from loadchaos.campaigns.rejudge import judge_folder
from loadchaos.checks.own import process
from loadchaos.store.database import read_record

CHECKS = """
import loadchaos

def check_passes(request: loadchaos.Request, reply: loadchaos.Reply):
    print("this is lost")
    return None if request.messages[-1].role == "user" and reply.output_tokens else "the view is wrong"

def check_streams(request, reply):
    return f"{len(reply.text)} characters" if request.streamed else loadchaos.SKIP

def check_raises(request, reply):
    return 1 / request.streamed and None
"""
QUICK = ["workloads={kind: chat, max_tokens: 8}", "probes=false", "chaos.cancel=0"]


def by_name(summary):
    return {each["check"].removeprefix("Your check "): each for each in summary["coverage"]}


def test_checks_give_findings_and_coverage_also_under_judge(tmp_path):
    (tmp_path / "mine.py").write_text(CHECKS)
    run_on(tmp_path, ["--step-ms", "0.3"], "mixed", *QUICK, f"checks={tmp_path}/mine.py", requests=30)
    live = read_summary(tmp_path / "run")
    (finding,) = live["findings"]
    assert (finding["code"], finding["cause"], live["verdict"]) == ("slo", "check check_streams", "fail")
    assert by_name(live)["check_passes"]["judged"] == 30 > by_name(live)["check_streams"]["judged"] == finding["count"]
    assert "check_raises is at fault, and not the server: it raised ZeroDivisionError" in live["caveats"][0]

    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\ndef check_new(request, reply): pass")
    assert cli("judge", tmp_path / "run", "--out", tmp_path / "kept").returncode == 1
    assert not (tmp_path / "ran").exists()
    assert cli("judge", tmp_path / "run", "--out", tmp_path / "anew", "--allow-commands").returncode == 0
    assert by_name(read_summary(tmp_path / "anew"))["check_new"]["judged"] == 30


SEES_TOKENS = """
def check_tokens(request, reply):
    first = reply.logprobs[0]
    if "".join(entry.token for entry in reply.logprobs) != reply.text or (first.token, first.logprob) != first.top[0]:
        return "logprobs"
    if len(reply.token_ids) != reply.output_tokens:
        return "ids"
    return None if '"choices"' in reply.raw else "raw"
"""


def test_a_check_sees_logprobs_ids_and_the_raw_response(tmp_path):
    (tmp_path / "mine.py").write_text(SEES_TOKENS)
    extra = "{logprobs: true, top_logprobs: 2, temperature: 0, return_token_ids: true, ignore_eos: true}"
    sets = [*QUICK[1:], f"workloads={{max_tokens: 4, extra: {extra}}}", f"checks={tmp_path}/mine.py"]
    summary = run_on(tmp_path, ["--step-ms", "0.3"], "mixed", *sets, requests=10)
    assert ([finding.seen for finding in summary.findings], summary.reasons) == ([], [])
    assert by_name(read_summary(tmp_path / "run"))["check_tokens"]["judged"] == 10


def test_a_check_that_hangs_or_exits_is_its_own_fault(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "HANG_S", 2.0)
    bodies = {"hangs": "while True: pass", "exits": "__import__('os')._exit(1)", "passes": "pass"}
    (tmp_path / "mine.py").write_text("".join(f"def check_{n}(a, b):\n    {body}\n" for n, body in bodies.items()))
    summary = run_on(tmp_path, ["--step-ms", "0.3"], "mixed", *QUICK, f"checks={tmp_path}/mine.py", requests=10)
    assert (summary.verdict, summary.findings, summary.requests.completed) == ("inconclusive", [], 10)
    assert [each.split()[2] for each in summary.reasons] == ["check_hangs", "check_exits"]
    assert by_name(read_summary(tmp_path / "run"))["check_passes"]["judged"] == 10


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("def check(:", "SyntaxError"),
        ("x = 1", "no function whose name"),
        ("def check_a(reply): pass", "two arguments"),
    ],
)
def test_checks_that_cannot_load_stop_the_run_before_it_sends(text, told, tmp_path):
    (tmp_path / "mine.py").write_text(text)
    with pytest.raises(loadchaos.UsageError, match=told):
        loadchaos.run("smoke", url="127.0.0.1:1", sets=[f"checks={tmp_path}/mine.py"], out=tmp_path / "run")


def test_expect_on_every_kind(tmp_path):
    tools = {"kind": "tools", "tool_choice": "named", "second_turn": 0, "no_parameters": 0}
    workloads = [
        {"name": "clean", "expect": {"not_contains": "no such words"}},
        {"name": "braces", "kind": "structured", "expect": {"not_contains": "{"}},
        {"name": "other", "expect": {"tool": "no_such_tool"}, **tools},
        {"name": "fits", "expect": {"arguments": {"type": "object"}}, **tools},
        {"name": "lacks", "expect": {"arguments": {"required": ["no_such_key"]}}, **tools},
    ]
    profile = {"workloads": workloads, "chaos": {"cancel": 0}, "probes": False, "seed": 1}
    with simulator(tmp_path, "--step-ms", "0.3") as sim:
        summary = loadchaos.run(profile, url=sim.url, requests=50, out=tmp_path / "run")
    causes = {"expect.not_contains (braces)", "expect.tool (other)", "expect.arguments (lacks)"}
    assert {each.cause for each in summary.findings} == causes


def test_judge_keeps_a_failure_on_a_reply_that_the_record_lacks(tmp_path):
    (tmp_path / "mine.py").write_text("from subprocess import check_output\ndef check_no(a, b): return 'wrong'")
    sets = [*QUICK, f"checks={tmp_path}/mine.py", "record.exchanges=0"]
    assert run_on(tmp_path, ["--step-ms", "0.3"], "mixed", *sets, requests=10).reasons == []
    again = read_record(judge_folder(tmp_path / "run", tmp_path / "again", [], allow_commands=True))
    assert [(each.cause, each.count) for each in again.findings] == [("check check_no", 10)]

    (tmp_path / "other.py").write_text("def check_yes(a, b): pass")
    other = read_record(judge_folder(tmp_path / "run", tmp_path / "other", [f"checks={tmp_path}/other.py"]))
    assert (other.verdict, other.findings, "only 0 of 10 replies" in other.run.doubts[0]) == ("inconclusive", [], True)
