"""A log that grows very quickly."""

import io

import trio
import trio.testing
from judge.histories import judge_of

from loadchaos.data.redact import Redactor
from loadchaos.judge.history import History
from loadchaos.target import log

NOISE = "INFO: 127.0.0.1 - POST /v1/chat/completions 200 OK\n"
TRACEBACK = 'Traceback (most recent call last):\n  File "core.py", line 9, in step\n' + NOISE * 150 + "KeyError: 1\n"


def server_log(file=None):
    history = History(judge_of(), lambda: 1.0)
    return log.ServerLog(history, Redactor({}), file), history


def test_a_flood_is_read_to_its_end(tmp_path):
    path, (followed, history) = tmp_path / "log", server_log()
    path.touch()

    async def flood():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(followed.follow_file, str(path))
            await trio.testing.wait_all_tasks_blocked()
            path.write_text((NOISE * 1200 + TRACEBACK) * 3 + NOISE * 200_000 + "CUDA error: no\n" + NOISE * 50_000)
            await followed.catch_up()
            nursery.cancel_scope.cancel()

    trio.run(flood)
    assert [each.entry.signature for each in history.view.log] == ["KeyError in step"] * 3 + ["CUDA error"]
    assert followed.lines == path.read_text().count("\n")


def test_the_kept_log_has_a_cap_and_keeps_its_start_and_its_end(monkeypatch):
    monkeypatch.setattr(log, "KEPT_CHARS", 10_000, raising=False)
    followed, _ = server_log(file := io.StringIO())
    for number in range(5000):
        followed.add("", f"line {number}")
    kept = file.getvalue()
    assert len(kept) <= 10_000
    assert kept.startswith("line 0\n") and kept.endswith("line 4998\nline 4999\n") and "left out" in kept
