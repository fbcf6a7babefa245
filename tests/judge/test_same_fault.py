"""One identity of a fault: `compare` and `--against` are asked about the same two histories, and must agree."""

from itertools import product
from string import ascii_lowercase

import pytest
from compare.halves import side_by_side
from judge.histories import STREAM, alive, asked, feed, found, judge_of, probe, request, requests
from msgspec.structs import replace
from report import records

from loadchaos.compare.comparison import compare
from loadchaos.data import events
from loadchaos.data.finding import Finding, SentOp
from loadchaos.data.op import Op
from loadchaos.data.upgrade import Recheck
from loadchaos.data.wording import logged_cause

WORDS = ["".join(letters) + "ing" for letters in product(ascii_lowercase[6:], repeat=3)]
CUDA = "CUDA error: an illegal memory access was encountered"
LONG = "The engine could not finish the request because a worker of the scheduler reported this problem: " * 3


def findings_of(*history):
    judge = judge_of(*history)
    found(judge)
    return judge.findings()


def failing(*messages, status=500, times=12):
    return findings_of(requests(100), *(requests(times, message, status=status) for message in messages))


def comparison(old, new):
    runs = records.passing(10), records.passing(10)
    runs[0].findings, runs[1].findings = old, new
    return compare(*runs)


def verdicts(old, new):
    """Of `compare`, and of `--against`."""
    statuses = {sides.status for sides in side_by_side(new, old) if sides.new_id}
    against = "fail" if "new" in statuses else "inconclusive" if "unconfirmed" in statuses else "pass"
    return comparison(old, new).verdict, against


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Internal Server Error", "Internal Server Error (CUDA out of memory)"),
        (LONG + "no free block", LONG + "a bad pointer"),
        ("Internal Server Error\nno free block", "Internal Server Error\na bad pointer"),
        ("KeyError: 'triggers'", "KeyError: 'tools'"),
        ("'NoneType' object has no attribute 'shape'", "'NoneType' object has no attribute 'grammar'"),
        ("CUDA error 2", "CUDA error 700"),
        ("no kernel for fp8", "no kernel for bf16"),
        ("The worker said 'out of memory'", "The worker said 'illegal access'"),
        ('upstream said {"error":"no memory","id":7}', 'upstream said {"error":"bad pointer","id":7}'),
    ],
)
def test_another_message_is_another_fault(old, new):
    assert verdicts(failing(old), failing(new)) == ("fail", "fail")
    assert verdicts(failing(old), failing(old)) == ("pass", "pass")


def test_another_status_is_another_fault():
    assert verdicts(failing("failed"), failing("failed", status=502)) == ("fail", "fail")
    assert len(findings_of(requests(3, "failed", status=500), requests(3, "failed", status=502))) == 2


@pytest.mark.parametrize(
    "wordings",
    [
        ["Request chatcmpl-9a1 failed after 3.5 s", "Request chatcmpl-QwErTyUiOpAsDfGh failed after 20 ms"],
        ["Tried to allocate 20.00 MiB on GPU 0", "Tried to allocate 1.50 GiB on GPU 3"],
        ["shape [1, 2] is invalid", "shape [4, 5, 6] is invalid"],
        ["no route to 127.0.0.1:8001", "no route to 10.0.0.2:9000"],
        ["cannot parse; last read: 'the fox'", "cannot parse; last read: 'it's a dog'"],
    ],
)
def test_what_changes_from_one_request_to_the_next_is_no_other_fault(wordings):
    assert len(failing(*wordings)) == 1


@pytest.mark.parametrize("form", ["cannot handle {}", "bad input {!r} in slot 3", "cannot handle {:.28}, sorry"])
def test_a_message_that_quotes_the_prompt_has_one_cause(form):
    prompts = [
        "Tell me about the old river bank, please.",
        "Write a poem\nof green hills and rain",
        "请写一首关于春天的诗",
    ]
    bodies = [STREAM | {"messages": [{"role": "user", "content": prompt}]} for prompt in prompts]
    history = [
        request(1, 2, form.format(prompt), status=500, body=body) for prompt, body in zip(prompts, bodies, strict=True)
    ]
    assert [finding.count for finding in findings_of(*history)] == [3]


def test_a_message_that_holds_the_models_output_is_one_fault_in_two_runs():
    old, new = (
        failing(*(f"Failed to parse the output: {word}" for word in part), times=1)
        for part in (WORDS[:30], WORDS[30:60])
    )
    assert verdicts(old, new) == ("pass", "pass")
    with_another = failing(*(f"Failed to parse the output: {word}" for word in WORDS[30:60]), CUDA, times=1)
    assert verdicts(old, with_another) == ("fail", "inconclusive")


@pytest.mark.parametrize("causes", [12, 60, 1200])
def test_no_number_of_old_causes_hides_a_new_one(causes):
    old = [request(1, 2, f"The {word} failed", status=500) for word in WORDS[:causes]]
    before, after = findings_of(requests(1500), *old), findings_of(requests(1500), *old, requests(12, CUDA, status=500))
    (new,) = (sides for sides in side_by_side(after, before) if sides.status == "new")
    assert (new.title, new.new_count) == (f"A valid request failed: {CUDA}", 12)
    assert len(comparison(before, after).regressions) == 1
    assert len(after) <= 18 and sum(finding.count for finding in after) == causes + 12
    assert len({finding.id for finding in after}) == len(after)


def test_a_new_cause_that_shows_once_among_many_is_seen():
    known = [f"The {word} failed" for word in WORDS[:40]]
    assert verdicts(failing(*known, times=1), failing(*known[::-1], times=1)) == ("pass", "pass")
    assert verdicts(failing(*known, times=1), failing(*known, CUDA, times=1)) == ("fail", "inconclusive")


def test_a_rule_for_one_rare_cause_mutes_no_other():
    known = [request(1, 2, f"The {word} failed", status=500) for word in WORDS[:40]]
    rules = [{"code": "server-error", "matching": "ing failed", "mute": "known"}]
    assert "error" not in str([each[0] for each in found(judge_of(*known, findings=rules))])
    assert found(judge_of(*known, request(1, 2, CUDA, status=500), findings=rules))[-1][0] == "error"


def test_a_refusal_past_the_eighth_cause_can_recur_alone():
    refusals = [requests(2, f"The {word} is wrong", status=400) for word in WORDS[:20]]
    judge = judge_of(requests(50), *refusals, alive(2.9), events.LoadEnded(3))
    for question, word in zip(asked(judge, 4), WORDS, strict=False):
        feed(judge, events.ControlsBegan(4, question.code, question.cause, question.count, question.peers))
        while judge.blame.controls.still_needed()[0]:
            feed(judge, events.SentAlone(5, probe(4, 5, f"The {word} is wrong", status=400)))
        feed(judge, events.ControlsEnded(6))
    assert [severity for severity, _, _ in found(judge)] == ["warning"] * 20


def mixed(fails):
    """Each fourth request has an image, and each fourth has tools."""
    tags = [("image",), ("plain",), ("tools",), ("plain",)] * 30
    ops = [Op(STREAM, name="a", workload="chat", tags=each) for each in tags]
    return findings_of(*(request(1, 2, "failed", status=500 if op.tags[0] in fails else 200, op=op) for op in ops))


def test_one_message_for_another_kind_of_request_is_another_fault():
    assert verdicts(mixed({"image"}), mixed({"tools"})) == ("fail", "fail")
    assert verdicts(mixed({"image"}), mixed({"image"})) == ("pass", "pass")
    assert verdicts(mixed({"image", "tools"}), mixed({"image"})) == ("pass", "pass")


def logged(line, at=1.0):
    return events.Logged(at, events.LogEntry("traceback", "RuntimeError in step", line, line))


def test_one_message_with_another_error_in_the_log_is_another_fault():
    def run(line):
        return findings_of(requests(100), requests(12, "failed", status=500), [logged(line)] * 12)

    memory = run("RuntimeError: out of memory")
    assert verdicts(memory, run("RuntimeError: shape mismatch")) == ("fail", "fail")
    assert verdicts(memory, memory) == verdicts(failing("failed"), memory) == ("pass", "pass")


def crashed(how="exited with code 1", line=""):
    return findings_of(requests(20), [logged(line, 5)] if line else [], events.Exited(5, how), events.LoadCleared(6))


def test_two_different_crashes_are_not_shared():
    memory, shape = (crashed(line=f"RuntimeError: {words}") for words in ("out of memory", "shape mismatch"))
    assert verdicts(memory, memory) == ("pass", "pass")
    # One crash may be chance, so `--against` needs a recheck to call it new.
    assert verdicts(memory, shape) == ("fail", "inconclusive")
    assert verdicts(crashed("was ended by SIGKILL"), crashed("was ended by SIGSEGV")) == ("fail", "inconclusive")
    assert verdicts(crashed(), shape) == ("inconclusive", "inconclusive")


@pytest.mark.parametrize(
    ("on_new", "on_old", "status"),
    [((1, 1), (1, 1), "shared"), ((3, 3), (0, 3), "new"), ((1, 8), (0, 8), "unconfirmed")],
)
def test_crashes_with_no_log_are_told_apart_by_their_traffic(on_new, on_old, status):
    (crash,) = crashed()
    assert side_by_side([crash], [crash], [Recheck("crash", crash.cause, on_new, on_old)])[0].status == status


def test_two_different_corruptions_are_not_shared():
    old, new = (
        [Finding("F1", "corruption", cause, "error", "", "", "", 1, 1, 20, traffic=[SentOp])]
        for cause in ("seed", "logprobs")
    )
    assert [sides.status for sides in side_by_side(new, old)] == ["new", "gone"]


def test_a_gateways_fault_is_the_same_whichever_api_showed_it_first():
    def orphan(cause, *apis):
        traits = {f"api {api}": 9 for api in apis}
        return Finding(cause, "orphan", cause, "error", "", "", "", 1, 1, 9, traits=traits)

    on_both, on_chat = orphan("upstream reply", "chat", "messages"), orphan("upstream reply", "chat")
    named_apart = [on_chat, orphan("upstream reply on messages", "messages")]
    assert comparison([on_both], named_apart).regressions == []
    assert len(comparison([on_chat], named_apart).regressions) == 1
    assert len(comparison(named_apart[1:], [on_both]).regressions) == 1


def test_a_coarse_rate_is_compared_with_one_that_is_counted_alike():
    (narrowed,) = mixed({"image"})
    all_answered = records.passing(10).by_workload()["chat"].completed
    stored = replace(narrowed, out_of=all_answered, checked=0, trigger=[], traits={})
    assert comparison([stored], [narrowed]).verdict == "pass"
    assert comparison([replace(stored, count=2)], [narrowed]).verdict == "fail"


def test_the_token_that_a_crash_names_is_no_part_of_its_cause():
    phrase = "what():  Unexpected empty grammar stack after accepting piece"
    assert logged_cause(phrase, f"  {phrase}: name (512)") == logged_cause(phrase, f"  {phrase}: city (77)")
