"""An error that quotes a key is one fault with one cause, whatever the key, in a run and when it is judged again."""

import sys
from subprocess import DEVNULL
from threading import Event

import pytest
from drive.servers import CHAT, run

from loadchaos.campaigns.rejudge import judge_folder
from loadchaos.data import outlet
from loadchaos.drive.ray import cluster
from loadchaos.drive.ray.bridge import BridgeSettings
from loadchaos.judge.identity import likeness
from loadchaos.store.database import read_record


@pytest.mark.parametrize("key", ["sk-Kq7vWx2nJhtrPl9dYcfg", "KqvWxnJhtrPldYcfgAb"])
def test_the_cause_has_a_gap_for_the_key(key, serve, tmp_path, monkeypatch):
    def load(request):
        return request.refuse(500, f"upstream rejected {key} today")

    monkeypatch.setenv("OPENAI_API_KEY", key)
    run(serve(load).url, tmp_path / "run", workloads=[{"kind": "custom", "body": CHAT}])
    judge_folder(tmp_path / "run", tmp_path / "judged", [])
    (first,), (again,) = (read_record(tmp_path / name).findings for name in ("run", "judged"))
    assert (again.cause, likeness(first, again)) == ("upstream rejected … today", "same")


def test_what_the_ray_bridge_prints_is_redacted(tmp_path, monkeypatch, capfd):
    bridge, relayed = tmp_path / "bridge", Event()
    bridge.write_text("#!/bin/sh\necho 'lost: Kq7vWx2nJhtr'\n")
    bridge.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(bridge))
    monkeypatch.setattr(outlet, "redacted", lambda line: relayed.set() or "")
    with cluster._bridge(BridgeSettings("auto", 1, [], True), DEVNULL):
        assert relayed.wait(10)
    assert "Kq7" not in capfd.readouterr().err
