"""What older formats stored is read as today's data. The folders that releases really wrote are in tests/compat."""

import json
import lzma
import re
import shutil
import sqlite3
import zlib
from contextlib import closing
from pathlib import Path
from typing import Union

import msgspec
import pytest
from checks.computation import computed
from judge.histories import alive, coverage, feed, found, judge_of, probe, request, requests, sent
from judge.test_free_text import outputs
from judge.test_long_messages import read, traceback
from judge.test_same_fault import CUDA, LONG, WORDS, comparison, crashed, failing

from loadchaos.campaigns.rejudge import judge_folder
from loadchaos.data import events
from loadchaos.data.errors import UsageError
from loadchaos.data.exchange import clip
from loadchaos.data.finding import Finding, Reproduction, Symptom
from loadchaos.data.redact import Redactor
from loadchaos.data.wording import failure_cause
from loadchaos.store import upgrades
from loadchaos.store.database import read_history, read_record, store_reproduction

COMPAT = Path(__file__).parents[1] / "compat"
CUT_CAUSE = f"{LONG[:59]}…"


def as_format_2(value):
    return msgspec.json.encode(value).replace(b'"confidence"', b'"grounds"').replace(b',"is_cut":false', b"")


def upgraded(findings, cause=None, version=2):
    """The findings as they are read from an older record, which gave them this cause."""
    results = []
    for finding in findings:
        stored = json.loads(as_format_2(finding)) | {"cause": cause or finding.cause}
        for newer_field in ("checked", "traits", "others", "partial_cause"):
            del stored[newer_field]
        document = upgrades.document("finding", json.dumps(stored).encode(), version)
        results.append(msgspec.json.decode(document, type=Finding))
    return results


def test_a_cause_that_was_cut_short_is_compared_by_its_messages():
    old = upgraded(failing(LONG + "no free block", status=502), CUT_CAUSE)
    assert old[0].cause == CUT_CAUSE
    assert comparison(old, failing(LONG + "no free block", status=502)).verdict == "pass"
    assert comparison(old, failing(LONG + "a bad pointer", status=502)).verdict == "fail"
    assert comparison(old, upgraded(failing(LONG + "a bad pointer", status=502), CUT_CAUSE)).verdict == "fail"


def test_a_logged_cause_without_its_message_stands_for_any_message():
    crash = crashed(line="RuntimeError: out of memory")
    assert comparison(upgraded(crash, "RuntimeError in step"), crash).verdict == "pass"
    assert comparison(upgraded(crash, "KeyError in step"), crash).verdict == "fail"


def test_other_causes_that_are_not_listed_may_hold_any():
    old = upgraded(failing("failed"), "other causes")
    assert comparison(old, failing(CUDA)).verdict == "inconclusive"
    assert comparison(old, failing("failed")).verdict == "pass"


def test_a_message_that_lost_its_end_is_compared_by_its_start():
    message = traceback("KeyError: 'tools'")
    old = upgraded(failing(clip(message, 600)))
    assert comparison(old, failing(read(message))).verdict == "pass"
    assert comparison(old, failing(read(traceback("KeyError: 'tools'", WORDS[20:32])))).verdict == "inconclusive"
    assert comparison(old, failing(CUDA)).verdict == "fail"


def test_a_cause_that_was_cut_before_its_free_text():
    form = "The parser of tool calls could not make sense of what the model had written: {}"
    old, new = (failing(*outputs(30, form, seed), times=1) for seed in (1, 2))
    assert [change.status for change in comparison(upgraded(old, f"{form[:59]}…"), new).findings] == ["persisting"]


def test_the_events_of_format_2_get_todays_fields():
    def cause(number):
        failed = probe(1, 2, clip(f"Request {number} failed: {' '.join(WORDS[:150])}", 600), status=500)
        hint = Symptom("server-error", "", "", "", "", "hint")
        stored = as_format_2([events.Ended(2, failed.row, events.Response.of(failed, raw=False), (hint,))])
        (ended,) = msgspec.json.decode(upgrades.chunk(stored, 2), type=list[events.Ended])
        assert ended.symptoms == (hint,)
        return failure_cause(ended.response.exchange(failed.op, failed.row))

    assert cause(1) == cause(10**20)


def test_controls_that_name_a_cause_as_format_2_did_still_count():
    judge = judge_of(requests(10), request(1, 2, LONG, status=422), alive(2.9), events.LoadEnded(3))
    assert found(judge)[0][0] == "warning"
    stored = upgraded(judge.findings(), f"refused {CUT_CAUSE}")
    controls = [events.ControlsBegan(4, "server-error", f"refused {CUT_CAUSE}", 1, 11)]
    controls += [events.SentAlone(5, probe(4, 5)), events.SentAlone(6, probe(5, 6)), events.ControlsEnded(6)]
    feed(judge, list(upgrades.history(controls, 2, lambda: stored)))
    assert found(judge)[0][0] == "error"


@pytest.mark.parametrize(("judged", "doubts"), [(5, ["was not run again; it gave a result on only 5 of 30"]), (28, [])])
def test_the_replies_that_a_dropped_check_missed_are_counted(judged, doubts):
    judge = judge_of()
    ran = events.OwnChecksRan(2, {"mine": judged}, broken=[("mine", "it hung, and was not run again")])
    load = [event for _ in range(30) for event in request(1, 2)]
    feed(judge, list(upgrades.history([*load, ran, events.Finished(3)], 2, list)))
    assert re.findall(r"was not run again.* of \d+", str(judge.doubts())) == doubts


@pytest.mark.parametrize(("tag", "refusal"), [("context-edge", "too-long"), ("same-id", "any"), ("seed", "")])
def test_the_tags_of_format_1_tell_which_refusals_are_allowed(tag, refusal):
    (finding,) = failing("failed")
    finding.traffic[0].op = msgspec.structs.replace(finding.traffic[0].op, tags=(tag,))
    assert upgraded([finding], version=1)[0].traffic[0].op.expect.may_refuse == refusal


def stored_finding(folder):
    with closing(sqlite3.connect(folder / "run.db")) as database:
        (blob,) = database.execute("SELECT json FROM documents WHERE kind = 'finding'").fetchone()
    return json.loads(zlib.decompress(blob))


@pytest.mark.parametrize("release", ["format1", "format2"])
def test_a_reproduction_changes_nothing_else_in_an_older_record(release, tmp_path):
    run = shutil.copytree(COMPAT / release / "runs/failed", tmp_path / "run")
    before, made = stored_finding(run), Reproduction(1, 0, 5, 5, "", "", "")
    store_reproduction(run, "F1", made, Redactor({}))
    assert stored_finding(run) == before | {"reproduction": msgspec.to_builtins(made)}


def test_judging_again_keeps_the_whole_history_and_the_reproductions(tmp_path):
    run = shutil.copytree(COMPAT / "format2/runs/shrunk", tmp_path / "run")
    judged = judge_folder(run, tmp_path / "judged", [])
    assert list(read_history(judged)) == list(read_history(run)) != []
    assert read_record(judged).findings[0].reproduction == read_record(run).findings[0].reproduction is not None


def test_an_older_document_of_the_wrong_shape_is_damage(tmp_path):
    run = shutil.copytree(COMPAT / "format1/runs/failed", tmp_path / "run")
    with closing(sqlite3.connect(run / "run.db")) as database, database:
        database.execute("UPDATE documents SET json = ? WHERE kind = 'finding'", (zlib.compress(b"[]"),))
    with pytest.raises(UsageError, match="is damaged"):
        read_record(run)


def test_no_code_outside_the_store_names_an_older_format():
    source = Path(upgrades.__file__).parents[2]
    outside = [path for path in source.rglob("*.py") if path.relative_to(source).parts[0] != "store"]
    names_one = re.compile(r"(?i)\bformats? [12]\b|\b(earlier|older) release|\brelease \d")
    assert len(outside) > 100
    assert [str(path) for path in outside if names_one.search(path.read_text())] == []


def test_a_reproduction_follows_its_fault_when_judging_gives_it_todays_cause(tmp_path):
    recorded = Path(__file__).parents[1] / "judge/recorded/sim-engine-dead.db.xz"
    (tmp_path / "run.db").write_bytes(lzma.decompress(recorded.read_bytes()))
    made = Reproduction(1, 0, 5, 5, "", "", "")
    (was,) = (finding for finding in read_record(tmp_path).findings if finding.code == "crash")
    store_reproduction(tmp_path, was.id, made, Redactor({}))
    judged = read_record(judge_folder(tmp_path, tmp_path / "judged", []))
    (now,) = (finding for finding in judged.findings if finding.reproduction == made)
    assert now.code == was.code and now.cause != was.cause


def judged_from_format_2(history):
    """Today's judge on these events, which are written as format 2 stored them."""
    decode = msgspec.json.Decoder(list[Union[*events.Event.__subclasses__()]]).decode
    stored = decode(upgrades.chunk(msgspec.json.encode(history), 2))
    read = list(upgrades.history(stored, 2, list))
    assert {type(event).__module__ for event in read} == {events.__name__}
    return judge_of(read)


def witness_events(replies, kind="facts", **options):
    """The references, the gentle load and then these replies, which go to the prompts in turn."""
    prompts = range(computed.PROMPTS)
    history = [events.Referenced(0, computed.witness(number, kind), computed.reply(**options)) for number in prompts]
    for number in prompts:
        history += computed.witnessed(number, computed.reply(0.1, **options), "gentle", kind=kind)
    for number, made in enumerate(replies):
        history += computed.witnessed(number % computed.PROMPTS, made, kind=kind)
    return [*history, events.LoadEnded(2)]


def repeats_alone(numbers, shifts):
    history = [{"type": "FollowUpEnded", "at": 2}]
    for shift in shifts:
        for number in numbers:
            history += computed.witnessed(number, computed.reply(shift), "alone")
    return [*history, {"type": "RepeatsEnded", "at": 3}]


@pytest.mark.parametrize("first_shift", [1.5, 20], ids=["the heaviest", "not the heaviest"])
def test_the_three_witnesses_that_format_2_repeated_prove_a_corruption(first_shift):
    load = witness_events([*map(computed.reply, [first_shift, 0.1, 3, 3, 3]), *computed.healthy(100)])
    assert found(judged_from_format_2(load)) == [("warning", "corruption", "logprobs")]
    judge = judged_from_format_2(load + repeats_alone([2, 3, 4], [3, 0, 0, 0, 0]))
    assert found(judge) == [("error", "corruption", "logprobs")]
    assert "the cache holds a wrong entry" in repr(judge.findings()[0])


def test_format_2s_repeats_still_excuse_unlike_replicas():
    load = witness_events([*computed.healthy(3, 3), *computed.healthy(100)])
    assert found(judged_from_format_2(load + repeats_alone([0, 1, 2], [0, 0, 3, 0, 3]))) == []


@pytest.mark.parametrize("kind", ["seeded", "script"])
def test_witnesses_of_kinds_that_are_gone_are_still_compared(kind):
    judge = judged_from_format_2(witness_events(computed.healthy(9), kind))
    assert (found(judge), coverage(judge, "match a second computation").judged) == ([], 9)


def test_counts_that_format_2_could_not_hold_a_server_to_are_not_compared():
    after_a_hit = [computed.reply(prompt_tokens=4) for _ in range(9)]
    assert found(judged_from_format_2(witness_events(after_a_hit))) == []

    history = witness_events([computed.plain(tokens=40) for _ in range(9)], logprobs=False, ids=False)
    history[0].exchange.reply.usage.reasoning_tokens = 3
    assert found(judged_from_format_2(history)) == []


def both_ways(*streamed_texts):
    whole = [computed.plain("one two", body=computed.GREEDY | {"stream": False}, probe=True) for _ in range(2)]
    streamed = [computed.plain(text, probe=True) for text in streamed_texts]
    ends = [event for made in (*whole, *streamed) for event in (sent(made), events.Ended(made.row.end, made.row))]
    return [*ends, {"type": "SentBothWays", "at": 2, "whole": whole, "streamed": streamed}]


@pytest.mark.parametrize(
    ("prompts", "expected", "compared"),
    [
        ([("one", "one")] * 2, [("error", "corruption", "stream")], 2),
        ([(" one\ntwo",) * 2], [], 1),
        ([("one", "two")], [], 0),
        ([("one", "one"), ("one two", "one two")], [], 1),
    ],
    ids=["always differs", "only blanks differ", "not repeatable", "differs once"],
)
def test_format_2s_trial_of_streaming_keeps_its_verdict(prompts, expected, compared):
    judge = judged_from_format_2([event for texts in prompts for event in both_ways(*texts)])
    assert (found(judge), coverage(judge, "same as the whole one").judged) == (expected, compared)
