"""An earlier release left some secrets in its run folders. No command writes them again."""

import json
import sqlite3
from contextlib import closing

import pytest
from cli.in_process import invoke
from deploy.test_one_way_out import assert_no_leak, written_under
from drive.servers import CHAT, run

from loadchaos.profile import load

SECRETS = {"file": "KqvWxnJhtrPldYcfgAb", "variable": "ZmxTwqRbnHsdLkvGpe"}


@pytest.fixture
def older(serve, tmp_path, monkeypatch):
    """A folder of format 2 from a run that knew no secrets. Its requests file is gone."""

    def fail(request):
        return request.refuse(500, f"no such key in {request.body}")

    folder, file = tmp_path / "runs" / "older", tmp_path / "requests.jsonl"
    file.write_text(f'{{"prompt": "{CHAT} {"word " * 200}", "api_key": "{SECRETS["file"]}"}}'.replace("'", ""))
    monkeypatch.setenv("DATABASE", f"postgres://app:{SECRETS['variable']}@db/app")
    with monkeypatch.context() as patched:
        patched.setattr(load, "find_secrets", lambda *arguments: {})
        target = {"logs": {"engine": "echo $DATABASE; exec sleep 60"}}
        run(serve(fail).url, folder, target, workloads=[{"kind": "custom", "file": str(file)}])
    file.unlink()
    with closing(sqlite3.connect(folder / "run.db")) as database:
        database.executescript("DROP TABLE history_size; PRAGMA user_version = 2")
    for secret in SECRETS.values():
        assert any(secret.encode() in data for _, data in written_under(folder))
    return folder


def test_no_command_writes_them_again(older, tmp_path):
    judged = tmp_path / "judged"
    assert invoke("judge", older, "--out", judged).returncode == 1
    assert "postgres://app:${" in (judged / "server.log").read_text()
    commands = ("report", older, "--json"), ("compare", older, judged, "--json"), ("history", older.parent)
    results = [invoke(*command) for command in commands]
    assert [change["status"] for change in json.loads(results[1].stdout)["findings"]] == ["persisting"]
    reports = [(path, data) for path, data in written_under(older.parent) if "run.db" not in path]
    reports = [(path, data) for path, data in reports if not path.endswith("server.log")]
    printed = [("the terminal", (result.stdout + result.stderr).encode()) for result in results]
    assert_no_leak(SECRETS, [*written_under(judged), *reports, *printed])
