"""A message that holds the model's output, or a prompt, is one fault in one run and across two."""

import random

import pytest
from drive.servers import run
from judge.histories import STREAM, found, judge_of, request, requests
from judge.test_same_fault import CUDA, WORDS, comparison, failing, findings_of, logged, verdicts

from loadchaos.data.op import Op
from loadchaos.judge.identity import may_be_same
from loadchaos.store.database import read_record

PARSE = "Failed to parse the output: {}"


def outputs(count, form=PARSE, seed=0):
    draw = random.Random(seed)
    return [form.format(" ".join(draw.sample(WORDS, draw.randint(2, 6)))) for _ in range(count)]


def once_each(messages, status=500):
    return [request(1, 2, message, status=status) for message in messages]


@pytest.mark.parametrize("count", [5, 40, 1100])
@pytest.mark.parametrize("form", [PARSE, "Could not read {} as a call", "{} is not valid JSON", "无法解析输出：{}"])
def test_free_text_gives_one_finding_with_the_whole_rate(form, count):
    (finding,) = findings_of(requests(100), *once_each(outputs(count, form)))
    assert (finding.id, finding.cause) == ("F1", form.format("…"))
    assert (finding.count, finding.out_of) == (count, 100 + count)
    assert len(finding.examples) == 3 and finding.traffic


def test_other_faults_stay_apart_from_it():
    fixed, others = PARSE.format("no memory"), outputs(9, "Failed to compile the grammar: {}")
    findings = findings_of(requests(100), *once_each([*outputs(30), *others, CUDA]), requests(3, fixed, status=500))
    counts = {finding.cause: finding.count for finding in findings if finding.cause != "other causes"}
    assert counts[PARSE.format("…")] == 30 and counts[fixed] == 3
    assert sum(finding.count for finding in findings) == 43


def test_a_few_messages_that_name_different_parts_are_not_free_text():
    assert len(failing(*(f"The {word} failed" for word in WORDS[:8]), times=1)) == 8
    assert len(failing(*outputs(8), times=2)) == 8
    assert len(failing(*outputs(8, "Error: {}"), times=1, status=502)) == 8


def test_its_rate_is_over_the_requests_that_have_its_trigger():
    ops = [Op(STREAM, name="a", workload="chat", tags=tags) for tags in [("tools",), (), (), ()] * 20]
    history = [
        request(1, 2, message, status=500 if op.tags else 200, op=op)
        for op, message in zip(ops, outputs(80), strict=True)
    ]
    (finding,) = findings_of(*history)
    assert (finding.trigger, finding.count, finding.out_of) == (["tools"], 20, 20)


def test_two_runs_are_compared_by_the_whole_rate():
    rare, also_rare, frequent = (failing(*outputs(count, seed=count), times=1) for count in (6, 7, 90))
    assert verdicts(rare, also_rare) == verdicts(frequent, rare) == ("pass", "pass")
    assert verdicts(rare, frequent) == verdicts(failing(), frequent) == ("fail", "fail")
    assert [change.cause for change in comparison(rare, also_rare).findings] == [PARSE.format("…")]


def test_it_is_no_cover_for_a_fixed_message_that_starts_alike():
    old, new = failing(*outputs(30), times=1), outputs(30, seed=1)
    assert verdicts(old, failing(*new, *[PARSE.format(CUDA)] * 12, times=1)) == ("fail", "fail")
    assert verdicts(old, failing(PARSE.format(CUDA), times=1)) == ("inconclusive", "inconclusive")


def test_a_replay_that_gets_other_free_text_has_shown_it_again():
    (wanted,), (again,) = failing(*outputs(30), times=1), failing(*outputs(1, seed=1), times=1)
    assert may_be_same(again, wanted)
    assert not may_be_same(failing(CUDA, times=1)[0], wanted)


@pytest.mark.parametrize("messages", [outputs(40), [f"{word} failed" for word in WORDS[:60]]])
def test_a_tolerated_rate_is_that_of_the_whole_finding(messages):
    def severities(tolerate):
        rules = [{"code": "server-error", "tolerate": tolerate}]
        return {severity for severity, _, _ in found(judge_of(requests(200), *once_each(messages), findings=rules))}

    assert "error" in severities(0.05)
    assert severities(0.3) == {"warning"}


def test_a_prompt_in_a_logged_exception_is_no_part_of_its_cause():
    prompts = ["Tell me about the old river bank. Be brief.", "Write a poem of green hills and rain"] * 4
    history = []
    for prompt in prompts:
        history += request(1, 2, body=STREAM | {"messages": [{"role": "user", "content": prompt}]})
        history.append(logged(f"RuntimeError: cannot tokenize {prompt} in this batch", 2))
    (finding,) = findings_of(*history)
    assert (finding.cause, finding.count) == ("RuntimeError in step: cannot tokenize … in this batch", 8)


@pytest.mark.slow
def test_the_record_keeps_none_of_the_findings_that_were_joined(serve, tmp_path):
    messages = iter(outputs(12))

    def load(request):
        return request.refuse(500, message) if (message := next(messages, None)) else request.answer()

    # The failures are spread out, so that the first are written as findings of their own.
    run(serve(load).url, tmp_path, load={"rate": 3, "requests": 16})
    assert [(each.cause, each.count) for each in read_record(tmp_path).findings] == [(PARSE.format("…"), 12)]
