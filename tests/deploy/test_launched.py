"""What is recorded of a launch command, and that nothing it starts outlives loadchaos."""

import json
import shlex
import subprocess
import sys

import psutil
import pytest
from drive.servers import profile_for
from harness import COMMAND, wait_until

import loadchaos
from loadchaos.shrink.recorded import open_finding

DAEMON = "import os, sys, time; {before}; open(sys.argv[1], 'w').write(f'{{os.getpid()}}\\n'); time.sleep(300)"
FORMS = {
    "setsid": ("setsid {} &", "pass"),
    "no environment and no output": ("env -i setsid {} >/dev/null 2>&1 &", "pass"),
    "two forks": ("{}", "os.fork() and os._exit(0); os.setsid(); os.fork() and os._exit(0)"),
    "job control": ("bash -mc {quoted}", "pass"),
}


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")
def test_no_daemon_outlives_a_sigkill(tmp_path):
    files, lines = [tmp_path / f"{number}.pid" for number in range(len(FORMS))], []
    for file, (form, before) in zip(files, FORMS.values(), strict=True):
        command = shlex.join([sys.executable, "-c", DAEMON.format(before=before), str(file)])
        lines.append(form.format(command, quoted=shlex.quote(command + " &")))
    (tmp_path / "profile.yaml").write_text(json.dumps(profile_for("127.0.0.1:1", {"launch": "\n".join(lines)})))
    with subprocess.Popen([*COMMAND, "run", "profile.yaml"], cwd=tmp_path, stderr=subprocess.DEVNULL) as tester:
        try:
            wait_until(lambda: all(file.exists() and file.read_text().endswith("\n") for file in files))
            daemons = [psutil.Process(int(file.read_text())) for file in files]
        finally:
            tester.kill()
    try:
        wait_until(lambda: all(map(is_gone, daemons)), 30)
    finally:
        for daemon in daemons:
            if not is_gone(daemon):
                daemon.kill()


def test_the_launch_is_recorded_as_it_ran_and_a_replay_says_when_it_differs(serve, tmp_path, monkeypatch):
    started = tmp_path / "started"
    server = serve(lambda request: request.refuse(500, "boom"), lambda request: not started.exists())
    launch = f"touch {started}; true ${{FLAGS:-}}; exec sleep 300"
    monkeypatch.setenv("FLAGS", "--speculate 3 --api-key Kq7vWx2nJhtr")
    summary = loadchaos.run(profile_for(server.url, {"launch": launch}), out=tmp_path / "run")
    assert "true --speculate 3 --api-key ${LOADCHAOS_SECRET_IN_FLAGS};" in summary.server.launch

    def warnings():
        return " ".join(open_finding(tmp_path / "run", "F1", None, [], allow_commands=True).loaded.warnings)

    assert warnings() == ""
    monkeypatch.delenv("FLAGS")
    assert "differs" in warnings() and "--speculate 3" in warnings()
