"""Nothing that a team's check starts outlives loadchaos, and no check keeps loadchaos from ending."""

import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress

import psutil
import pytest
import trio
from harness import COMMAND, wait_until
from judge.histories import exchange, judge_of

from loadchaos.checks.own.feed import OwnChecks
from loadchaos.checks.own.process import CheckProcess
from loadchaos.judge.history import History
from loadchaos.keeper import is_alive

STARTS_PROCESSES = """
import os, subprocess, time

pids = [
    os.getpid(),
    subprocess.Popen(["sleep", "600"], env={}).pid,
    subprocess.Popen(["sleep", "600"], start_new_session=True).pid,
    subprocess.Popen(["sleep", "600"], start_new_session=True, env={}).pid,
    int(subprocess.check_output("sleep 600 >/dev/null & echo $!", shell=True, start_new_session=True)),
]
with open(__file__ + ".part", "w") as file:
    print(*pids, file=file)
os.rename(__file__ + ".part", __file__ + ".pids")

def check_nothing(request, reply): pass
"""
HANGS = "sum(range(10**15))"
"""No other thread of its process runs meanwhile."""


@contextmanager
def all_must_end(source):
    pids = source.with_suffix(".py.pids")
    wait_until(pids.exists)
    processes = [psutil.Process(int(pid)) for pid in pids.read_text().split()]
    try:
        yield
        wait_until(lambda: not any(map(is_alive, processes)), 20)
    finally:
        for process in processes:
            with suppress(psutil.Error):
                process.kill()


def test_at_a_normal_end(tmp_path):
    (source := tmp_path / "mine.py").write_text(STARTS_PROCESSES)
    process = CheckProcess([str(source)])
    process.load()
    with all_must_end(source):
        process.close()


def test_after_a_kill(tmp_path):
    (source := tmp_path / "mine.py").write_text(STARTS_PROCESSES + HANGS)
    code = f"from loadchaos.checks.own.process import CheckProcess; CheckProcess([{str(source)!r}]).load()"
    with subprocess.Popen([sys.executable, "-c", code]) as owner, all_must_end(source):
        owner.kill()


@pytest.mark.slow
def test_ctrl_c_ends_a_run_whose_check_hangs_at_import(tmp_path):
    (source := tmp_path / "mine.py").write_text(STARTS_PROCESSES + HANGS)
    command = [*COMMAND, "run", "smoke", "--url", "127.0.0.1:1", "--set", f"checks={source}", "--out", tmp_path / "run"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run, all_must_end(source):
        run.send_signal(signal.SIGINT)
        _, said = run.communicate()
    assert (run.returncode, "interrupted" in said) == (3, True)


def test_a_check_that_is_behind_at_the_end_keeps_its_results_and_counts_the_rest(tmp_path):
    (source := tmp_path / "mine.py").write_text(
        "import time\ndef check_slow(request, reply):\n"
        f"    if reply.text == 'slow': open({str(tmp_path / 'busy')!r}, 'w'); time.sleep(600)\n"
        "    return 'wrong'"
    )
    history = History(judge_of(), time.monotonic)

    async def play(checks):
        for text in ["quick", "slow", *["later"] * 148]:
            checks.offer(exchange(1, 2, text))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(checks.keep_up)
            await trio.to_thread.run_sync(wait_until, (tmp_path / "busy").exists)
            await checks.finish(interrupted=trio.lowlevel.checkpoint)
            nursery.cancel_scope.cancel()

    with closing(CheckProcess([str(source)])) as process:
        process.load()
        trio.run(play, OwnChecks(process, history))
    assert [finding.count for finding in history.judge.findings()] == [1]
    assert "only 1 of 150 replies" in history.judge.doubts()[0]


def test_no_check_replaces_another_of_its_name(tmp_path):
    sources = [tmp_path / team / "checks.py" for team in "abc"]
    for source in sources:
        source.parent.mkdir()
        source.write_text("def check_it(request, reply): pass\n")
    with closing(CheckProcess(list(map(str, sources)))) as process:
        process.load()
    assert process.names == ["check_it", "checks.check_it", "checks-2.check_it"]
