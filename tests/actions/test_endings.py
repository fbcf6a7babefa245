"""However a run ends, each undo is done."""

import json
import signal
import subprocess
from contextlib import contextmanager, suppress

import psutil
import pytest
from actions.runs import admin, admin_calls, history, on_launched, paced, run, steady
from harness import COMMAND, wait_until

from loadchaos.checks import during_load
from loadchaos.data.events import ActionBegan, ActionEnded, ActionUndone
from loadchaos.keeper import is_alive


@contextmanager
def under_way(profile, folder):
    (folder / "profile.json").write_text(json.dumps(profile))
    command = [*COMMAND, "run", folder / "profile.json", "--out", folder / "run"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as supervisor:
        try:
            yield supervisor
        finally:
            supervisor.kill()


def owing(server, folder):
    """Three undos: of a command that is still running, of an open window, and of one that has closed."""
    actions = [
        {"run": f"touch {folder}/done; exec sleep 600", "undo": f"echo undone >>{folder}/undone", "at": 0},
        {"post": "/admin/open", "undo": "/admin/undo-open", "at": 0, "for": 600},
        {"post": "/admin/closed", "undo": "/admin/undo-closed", "at": 0},
        {"post": "/admin/over", "undo": "/admin/undo-over", "at": 0, "for": 0.01},
        {"post": "/admin/ready", "at": 1},
    ]
    return steady(server.url, actions, seconds=240)


def is_owing(server, folder):
    return (folder / "done").exists() and {"/admin/undo-over", "/admin/ready"} <= set(admin_calls(server))


def assert_each_undone_once(server, folder):
    undos = sorted(path for path in admin_calls(server) if "undo" in path)
    assert undos == ["/admin/undo-closed", "/admin/undo-open", "/admin/undo-over"]
    assert (folder / "undone").read_text() == "undone\n"


def keys(folder, kind):
    return sorted(event.key for event in history(folder / "run", kind))


@pytest.mark.parametrize("ending", ["SIGINT", "SIGTERM", "SIGKILL", "a dead worker"])
def test_calls_and_commands_are_undone(ending, serve, tmp_path):
    server = serve(paced, admin)
    with under_way(owing(server, tmp_path), tmp_path) as supervisor:
        wait_until(lambda: is_owing(server, tmp_path))
        children = psutil.Process(supervisor.pid).children(recursive=True)
        if ending == "a dead worker":
            next(child for child in children if "loadchaos.campaigns.worker" in child.cmdline()).kill()
        else:
            supervisor.send_signal(signal.Signals[ending])
        output, _ = supervisor.communicate()
    wait_until(lambda: not any(map(is_alive, children)))
    assert_each_undone_once(server, tmp_path)
    assert "This profile runs a command (undo)" in output and "Traceback" not in output
    owed = sorted(began.key for began in history(tmp_path / "run", ActionBegan) if began.undo_owed)
    assert len(owed) == 4
    if ending != "SIGKILL":
        assert keys(tmp_path, ActionUndone) == owed
        assert keys(tmp_path, ActionEnded) == keys(tmp_path, ActionBegan)


def test_they_are_undone_after_an_error_of_ours(serve, tmp_path, monkeypatch):
    server = serve(paced, admin)

    async def fail(*arguments):
        if is_owing(server, tmp_path):
            raise ZeroDivisionError

    monkeypatch.setattr(during_load, "answer_questions", fail)
    with pytest.raises(ExceptionGroup) as caught:
        run(owing(server, tmp_path), tmp_path / "run")
    assert caught.group_contains(ZeroDivisionError)
    assert_each_undone_once(server, tmp_path)
    assert len(keys(tmp_path, ActionUndone)) == 4


def test_the_undo_is_on_disk_and_with_the_guard_before_the_action_is_done(serve, tmp_path):
    action = {"run": f"kill -9 $(cat {tmp_path}/pid)", "undo": f"touch {tmp_path}/undone", "at": 0.2}
    with under_way(steady(serve(paced).url, [action], seconds=240), tmp_path) as supervisor:
        (tmp_path / "pid").write_text(str(supervisor.pid))
        assert supervisor.wait() == -signal.SIGKILL
    assert [began.undo_owed for began in history(tmp_path / "run", ActionBegan)] == [f"run `touch {tmp_path}/undone`"]
    wait_until((tmp_path / "undone").exists)


def stopped_children(supervisor):
    stopped = []
    for child in psutil.Process(supervisor.pid).children(recursive=True):
        with suppress(psutil.Error):
            if child.status() == psutil.STATUS_STOPPED:
                stopped.append(child)
    return stopped


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_frozen_server_is_not_left_behind(number, tmp_path):
    profile = on_launched([{"do": "freeze", "at": 0.2, "for": 200}], "--variant", "engine-process", seconds=240)
    with under_way(profile, tmp_path) as supervisor:
        wait_until(lambda: len(stopped_children(supervisor)) >= 2)
        children = psutil.Process(supervisor.pid).children(recursive=True)
        supervisor.send_signal(number)
        supervisor.communicate()
    wait_until(lambda: not any(map(is_alive, children)))
    (began,) = history(tmp_path / "run", ActionBegan)
    assert "SIGCONT" in began.undo_owed
    assert keys(tmp_path, ActionUndone) == ([began.key] if number == signal.SIGINT else [])
