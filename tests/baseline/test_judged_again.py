"""The history holds a feature's trials and no verdict on them, so `judge` applies today's rule to a stored run."""

import dataclasses
import json

import pytest
from baseline.test_learning import generate
from baseline.test_reasoning import asked, respond
from drive.servers import run
from harness import assert_judged_alike, run_on

from loadchaos.campaigns.rejudge import judge_folder
from loadchaos.checks import budget
from loadchaos.data import events
from loadchaos.store.database import read_history, read_record
from loadchaos.traffic.features import FEATURES
from loadchaos.traffic.known import KNOWN

KEYS = {
    "workloads": [{"kind": "structured", "formats": ["json_schema"]}],
    "require": ["json_schema"],
    "chaos": {"cancel": 0},
}


def schema_server(*, can_be_talked_out):
    """It keeps to the schema of a trial, and answers the load in prose."""

    def answer(request):
        if request.is_load or "response_format" not in request.body:
            return generate(request)
        is_talked_out = can_be_talked_out and "schema" in asked(request)
        return respond(request, 12, content="River." if is_talked_out else json.dumps({"code": KNOWN}))

    return answer


def run_with_wrong_rule(learn, answer, rule, **keys):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(FEATURES, "json_schema", dataclasses.replace(FEATURES["json_schema"], **rule))
        learn(answer, **KEYS | keys)


def judged(folder):
    return read_record(judge_folder(folder, folder / "judged", []))


def outcome(record):
    """The verdict on the feature, whether coverage counts it as tested, and the codes of the errors."""
    (entry,) = (entry for entry in record.run.coverage if "feature json_schema works (" in entry.check)
    codes = {finding.code for finding in record.findings if finding.severity == "error"}
    return record.run.baseline.features["json_schema"].support, entry.judged > 0, codes


def test_a_wrong_enforced_is_mended_and_its_false_bad_json_goes(learn, tmp_path):
    run_with_wrong_rule(learn, schema_server(can_be_talked_out=True), {"is_defied": lambda exchange: False})
    assert outcome(read_record(tmp_path)) == ("enforced", True, {"bad-json"})
    assert outcome(judged(tmp_path)) == ("accepted", False, {"slo"})


def test_a_wrong_accepted_is_mended_and_the_load_is_held_to_the_feature(learn, tmp_path):
    run_with_wrong_rule(learn, schema_server(can_be_talked_out=False), {"is_defied": lambda exchange: True})
    assert outcome(read_record(tmp_path)) == ("accepted", False, {"slo"})
    assert outcome(judged(tmp_path)) == ("enforced", True, {"bad-json"})


def test_the_trials_are_kept_when_no_exchanges_are(learn, tmp_path):
    rule = {"is_defied": lambda exchange: False}
    run_with_wrong_rule(learn, schema_server(can_be_talked_out=True), rule, record={"exchanges": 0})
    assert outcome(judged(tmp_path))[:2] == ("accepted", False)


def test_controls_and_refusals_of_each_model_give_the_same_verdicts_again(serve, tmp_path):
    def answer(request):
        if request.body["model"] == "other" and "presence_penalty" in request.body and request.body["max_tokens"] == 16:
            return request.refuse(400, "penalties are not supported")
        return request.answer() if "presence_penalty" in request.body else generate(request)

    server = serve(gate=lambda request: request.method == "POST" and answer(request))
    workload = {"ingredients": {"penalties": 0.5}}
    keys = {"probes": True, "load": {"requests": 4}, "workloads": [workload, workload | {"model": "other"}]}
    run(server.url, tmp_path / "run", **keys)
    tried = {
        event.model: event
        for event in read_history(tmp_path / "run")
        if isinstance(event, events.FeatureTried) and event.name == "penalties"
    }
    assert (len(tried["tiny"].controls), len(tried["other"].refusals)) == (2, 1)
    assert_judged_alike(tmp_path / "run")
    again = read_record(tmp_path / "judged").run.baseline
    assert (again.enforces("penalties"), again.of("other").refuses("penalties")) == (True, True)


@pytest.mark.slow
def test_features_that_a_hunt_tried_beside_its_load_get_the_same_verdicts_again(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "LEAST_S", 0)
    monkeypatch.setattr(budget, "BASELINE_SHARE", 0)
    flags = ["--variant", "llama.cpp", "--variant", "ignores-stop", "--step-ms", "0.5"]
    run_on(tmp_path, flags, {"mode": "hunt", "load": {"duration": 15}})
    history = list(read_history(tmp_path / "run"))
    load_began = next(event.at for event in history if isinstance(event, events.RoundBegan))
    late = [event for event in history if isinstance(event, events.FeatureTried) and event.at > load_began]
    assert [event.is_in_doubt for event in late if event.name == "stop"] == [True, False]
    assert any(event.controls for event in late if event.name == "tool_required")
    assert_judged_alike(tmp_path / "run")
    live, again = (read_record(tmp_path / name).run.baseline for name in ("run", "judged"))
    assert again == live
    assert (live.enforces("tool_required"), live.enforces("grammar"), live.enforces("stop")) == (True, True, False)
