"""`loadchaos judge`, and the record that it reads."""

import json
import shutil
import sqlite3
import zlib
from contextlib import closing
from pathlib import Path

import pytest
from cli.in_process import invoke
from harness import assert_judged_alike, read_summary, run_on
from msgspec.structs import replace

from loadchaos.campaigns.rejudge import judge_folder
from loadchaos.data import events
from loadchaos.data.record import Regression
from loadchaos.data.redact import Redactor
from loadchaos.data.upgrade import Upgrade
from loadchaos.store.database import Database, read_history, read_record, store_regressions

KEY = "sk-live-0123456789abcdef"
SHARED = "Background that every request repeats. " * 50
BODY = {"messages": [{"role": "system", "content": SHARED}, {"role": "user", "content": f"Say {KEY}"}], "stream": True}
PROFILE = {
    "workloads": [{"kind": "custom", "body": BODY | {"max_tokens": 32}}],
    "chaos": {"cancel": 0},
    "probes": False,
}
CUTS = ["--fault", "stream-cut", "--step-ms", "1"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_API_KEY", KEY)
        run_on(folder := tmp_path_factory.mktemp("judge"), CUTS, PROFILE, requests=60)
    return folder / "run"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_other_rules_and_thresholds_give_another_verdict_and_leave_the_run_as_it_is(run, tmp_path):
    before, mute = contents(run), "findings=[{code: stream-cut, mute: known}]"
    assert invoke("judge", run, "--set", mute, "--out", tmp_path / "muted").returncode == 0
    assert read_summary(tmp_path / "muted")["findings"][0]["muted"] == "known"
    done = invoke("judge", tmp_path / "muted", "--set", "slo={e2e: {p50: 1ms}}", "--out", tmp_path / "slo", "--json")
    assert (done.returncode, [each["code"] for each in json.loads(done.stdout)["findings"]]) == (
        1,
        ["slo", "stream-cut"],
    )
    assert "1ms" in (tmp_path / "slo" / "profile.yaml").read_text()
    assert contents(run) == before


@pytest.mark.parametrize(("setting", "words"), [("chaos.cancel=1", "slo, findings"), ("slo={tft: 1}", "ttft")])
def test_a_setting_that_cannot_apply_is_refused(run, setting, words, tmp_path):
    done = invoke("judge", run, "--set", setting, "--out", tmp_path / "out")
    assert (done.returncode, words in done.stderr, (tmp_path / "out").exists()) == (2, True, False)


def test_a_shared_message_is_stored_once_and_no_secret_is_stored(run):
    database = sqlite3.connect(run / "run.db")
    blobs = database.execute("SELECT events FROM history UNION ALL SELECT json FROM parts").fetchall()
    database.close()
    stored = b"".join(zlib.decompress(blob) for (blob,) in blobs).decode()
    assert (stored.count(SHARED), KEY in stored) == (1, False)
    sent = [each for each in read_history(run) if isinstance(each, events.Sent) and not each.row.probe]
    assert [[turn["content"] for turn in each.op.body["messages"]] for each in sent] == [
        [SHARED, "Say ${OPENAI_API_KEY}"]
    ] * 60


def test_without_room_for_exchanges_the_evidence_is_kept_and_the_judge_says_what_it_took_over(tmp_path):
    run_on(tmp_path, CUTS, PROFILE, "record.exchanges=0", requests=60)
    assert not any(isinstance(each, events.Ended) and each.response for each in read_history(tmp_path / "run"))
    assert_judged_alike(tmp_path / "run")
    again = read_record(tmp_path / "judged")
    assert again.findings[0].examples[0].exchange.raw
    assert "60 replies are not in the record" in again.run.not_judged_again[0]


@pytest.mark.parametrize(("name", "status"), [("failed", 1), ("passed", 0)])
def test_a_format_1_run_keeps_its_findings_and_says_so(name, status, tmp_path):
    (stored,) = Path(__file__).parents[1].glob(f"compat/format1/**/{name}")
    done = invoke("judge", shutil.copytree(stored, tmp_path / "old"), "--out", tmp_path / "new")
    assert (done.returncode, "no history" in done.stdout) == (status, True)
    for new, old in zip(read_summary(tmp_path / "new")["findings"], read_summary(stored)["findings"], strict=True):
        assert {key: new[key] for key in old} == old


def test_a_secret_in_a_new_rule_is_not_stored(run, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    invoke("judge", run, "--set", f"findings=[{{code: stream-cut, mute: only with {KEY}}}]", "--out", tmp_path)
    record = read_record(tmp_path)
    assert record.run.judged_by.findings[0].mute == record.findings[0].muted == "only with ${OPENAI_API_KEY}"


@pytest.mark.parametrize("setting", ["slo={ttft: {p99: 1ms}}", "slo=nonsense", "require=[regex]", "checks=team.mine"])
def test_a_format_1_run_refuses_every_setting(setting, tmp_path):
    stored = Path(__file__).parents[1] / "compat/format1/runs/passed"
    done = invoke("judge", stored, "--set", setting, "--out", tmp_path / "new")
    assert (done.returncode, "no history" in done.stderr, (tmp_path / "new").exists()) == (2, True, False)


@pytest.mark.parametrize("old_side", ["missing", "damaged", "of another run"])
def test_a_comparison_is_not_judged_without_its_old_side(run, old_side, tmp_path):
    paired = shutil.copytree(run, tmp_path / "paired")
    store_regressions(paired, [Regression("finding", "stream-cut", "F1 is new")], Upgrade("http://old", doubts=[]))
    if old_side == "damaged":
        (paired / "against").mkdir()
        (paired / "against/run.db").write_text("not a database")
    elif old_side == "of another run":
        shutil.copytree(run, paired / "against")
        with closing(Database(paired / "against", Redactor({}), create=False)) as database:
            database.put(0, replace(read_record(run).run, seed=2))
            database.commit()
    done = invoke("judge", paired, "--out", tmp_path / "new")
    assert (done.returncode, "paired/against" in done.stderr, (tmp_path / "new").exists()) == (2, True, False)


def test_new_checks_are_not_forgotten_when_their_result_is_judged_again(run, tmp_path):
    (tmp_path / "mine.py").write_text("def check_no(request, reply): return 'wrong'")
    sets = ["findings=[{code: stream-cut, mute: known}]", f" checks = {tmp_path}/mine.py"]
    checked = judge_folder(run, tmp_path / "checked", sets)
    assert read_record(checked).verdict == "fail"
    again = read_record(judge_folder(checked, tmp_path / "again", []))
    assert (again.verdict, "--allow-commands" in again.run.doubts[0]) == ("inconclusive", True)
