"""Two bugs with one message are two findings, and one bug that hits several kinds of request is one."""

from random import Random

import pytest
from judge.histories import STREAM, alive, asked, feed, found, judge_of, probe, request
from judge.test_same_fault import comparison, verdicts
from msgspec.structs import replace

from loadchaos.data import events
from loadchaos.data.op import Op
from loadchaos.judge.identity import likeness, may_be_reworded, may_be_same

MESSAGE = "Internal Server Error"
KINDS = ["plain"] * 5 + ["json-schema", "regex", "tool-required"]
GRAMMAR = {"json-schema", "regex", "tool-required"}
MIX = {"image": 0.15, "logprobs": 0.15, "long-prompt": 0.1, "penalties": 0.05, "other-model": 0.1}
SEEDS = range(12)


def drawn(rng, mix=MIX, kinds=KINDS):
    tags = (rng.choice(kinds), *(tag for tag, share in mix.items() if rng.random() < share))
    return Op(STREAM, name="a", workload="chat", tags=tags, api="messages" if rng.random() < 0.2 else "chat")


def history(ops, fails, status=500, start=1, round=1):
    """One request after another. `fails` is asked with each op and its number."""
    made = []
    for number, op in enumerate(ops):
        at = start + number / 100
        answer = (MESSAGE, status) if fails(op, number) else ("1, 2, 3", 200)
        made.append(request(at, at + 0.009, answer[0], status=answer[1], op=op))
        for event in made[-1]:
            event.row.round = round
    return made


def load(fails, seed=0, count=400, **options):
    rng = Random(seed)
    return history([drawn(rng) for _ in range(count)], fails, **options)


def having(*tags):
    return lambda op, _: not set(tags).isdisjoint(op.tags)


def errors(*parts, **profile):
    judge = judge_of(*parts, **profile)
    found(judge)
    return sorted((one for one in judge.findings() if one.code == "server-error"), key=lambda one: one.cause)


def causes(*parts):
    return [finding.cause.removeprefix(MESSAGE) for finding in errors(*parts)]


@pytest.mark.parametrize("seed", SEEDS)
def test_two_bugs_with_one_message_each_get_their_finding(seed):
    made = load(having("image", "logprobs"), seed)
    image, logprobs = errors(*made)
    assert (image.cause, logprobs.cause) == (f"{MESSAGE} [with an image]", f"{MESSAGE} [with logprobs]")
    assert image.title.endswith("[with an image]") and image.id != logprobs.id
    assert image.count + logprobs.count == sum(ended.row.status == 500 for _, ended in made)
    for finding, tag, other in (image, "image", "logprobs"), (logprobs, "logprobs", "image"):
        assert (finding.trigger, finding.out_of) == ([tag], finding.count)
        assert all(tag in example.exchange.op.tags for example in finding.examples)
        assert finding.examples[0].exchange.row.key in [sent.row.key for sent in finding.traffic]
        assert not any(other in sent.op.tags for sent in finding.traffic)


@pytest.mark.parametrize("seed", SEEDS)
def test_tools_on_one_api_are_told_from_a_long_prompt(seed):
    def fails(op, _):
        return "long-prompt" in op.tags or (op.api == "messages" and "tool-required" in op.tags)

    long, tools = causes(*load(fails, seed, count=1000))
    assert long == " [with a long prompt]" and tools in (" [with tools]", " [with the messages API]")


def test_a_third_bug_and_a_stray_failure_are_not_hidden_by_the_first_two():
    assert len(causes(*load(having("image", "logprobs", "other-model"), count=800))) == 3
    stray = history([Op(STREAM, name="a", workload="chat", tags=("plain",))], lambda *_: True, start=9)
    assert causes(*load(having("image", "logprobs")), *stray) == ["", " [with an image]", " [with logprobs]"]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("bug", ["grammar", "logits", "prefill", "sampler", "random", "sick", "likelier"])
def test_one_bug_stays_one_finding(bug, seed):
    rng = Random(-seed - 1)
    fails = {
        "grammar": having(*GRAMMAR),
        "logits": having(*GRAMMAR, "penalties"),
        "prefill": having("image", "long-prompt"),
        "sampler": having("logprobs", "penalties"),
        "random": lambda *_: rng.random() < 0.1,
        "sick": lambda _, number: number % 100 > 70,
        "likelier": lambda op, _: rng.random() < (0.5 if {"image", "logprobs"} & set(op.tags) else 0.1),
    }[bug]
    assert causes(*load(fails, seed)) == [""]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("has_rounds", [True, False])
def test_a_mix_that_changes_while_the_server_is_sick_splits_nothing(has_rounds, seed):
    rng, made = Random(seed), []
    for number, tag in enumerate(["", "image", "", "logprobs"], 1):
        ops = [replace(drawn(rng, {tag: 1} if tag else {}, ["plain"]), api="chat") for _ in range(80)]
        made += history(ops, lambda *_, tag=tag: tag and rng.random() < 0.7, start=number, round=number * has_rounds)
    assert causes(*made) == [""]


def test_a_server_that_later_fails_everything_leaves_the_parts_as_they_are():
    sick = load(lambda *_: True, seed=1, start=9)
    assert causes(*load(having("image", "logprobs")), *sick) == ["", " [with an image]", " [with logprobs]"]


def test_what_all_the_failures_share_explains_them():
    rng = Random(0)
    ops = [drawn(rng) for _ in range(400)]
    ops = [replace(op, workload="big") if having("image", "logprobs")(op, 0) else op for op in ops]
    assert causes(*history(ops, lambda op, _: op.workload == "big")) == [""]


def test_the_length_of_a_prompt_explains_tools_and_long_prompts():
    is_long, rng = having("tool-required", "long-prompt"), Random(0)
    made = history([drawn(rng) for _ in range(600)], is_long)
    assert len(causes(*made)) == 2
    made = history([sent.op for sent, _ in made], is_long)
    assert causes(*([replace(sent, cost=900 if is_long(sent.op, 0) else 30), ended] for sent, ended in made)) == [""]


def logging(lines_of):
    made = []
    for number in range(30):
        at = 1 + 5 * number
        made += [request(at, at + 0.1, MESSAGE, status=500), request(at + 1, at + 1.1)]
        for where, line in lines_of(number):
            made.append(events.Logged(at + 0.2, events.LogEntry("traceback", f"RuntimeError in {where}", line, line)))
        made.append(alive(at + 4))
    return errors(*made)


def test_different_errors_in_the_log_are_different_bugs_unless_they_come_together():
    memory, shape = "RuntimeError: out of memory", "RuntimeError: shape mismatch"
    parts = logging(lambda number: [("step", shape if number % 3 else memory)])
    assert [(part.count, part.log, sum(part.logged.values())) for part in parts] == [(10, memory, 10), (20, shape, 20)]
    assert parts[0].cause == f"{MESSAGE} [logged as out of memory]"
    (only_memory,) = logging(lambda _: [("step", memory)])
    assert [likeness(part, only_memory) for part in parts] == ["same", "different"]
    assert len(logging(lambda _: [("step", memory), ("step", shape)])) == 1
    assert len(logging(lambda number: [("step" if number % 2 else "sample", memory)])) == 1


def test_asking_for_the_findings_changes_none_of_them_and_no_id_is_lost():
    made, live, ids = load(having("image", "logprobs", "other-model"), count=600), judge_of(), set()
    made = [[*pair, alive(pair[1].at)] if number % 20 == 0 else pair for number, pair in enumerate(made)]
    for part in made:
        ids |= {finding.id for finding in feed(live, part).findings()}
    later = judge_of(*made)
    assert found(live) == found(later)
    assert live.findings() == later.findings()
    assert ids == {finding.id for finding in later.findings()}


@pytest.mark.parametrize(("matching", "severities"), [(MESSAGE, ["warning"] * 2), ("image", ["warning", "error"])])
def test_a_rule_for_the_message_fits_both_parts_and_one_for_a_trigger_its_own(matching, severities):
    rules = [{"code": "server-error", "matching": matching, "mute": "known"}]
    assert [part.severity for part in errors(*load(having("image", "logprobs")), findings=rules)] == severities


def test_each_part_has_its_own_controls():
    judge = judge_of(*load(having("image", "logprobs"), status=400), alive(6), events.LoadEnded(7))
    for question in asked(judge, 8):
        if getattr(question, "code", "") == "server-error":
            feed(judge, events.ControlsBegan(8, question.code, question.cause, question.count, question.peers))
            answer = (MESSAGE, 400) if all("image" in op.tags for op in question.ops) else ("1, 2, 3", 200)
            while judge.blame.controls.still_needed()[0]:
                feed(judge, events.SentAlone(9, probe(8, 9, answer[0], status=answer[1])))
            feed(judge, events.ControlsEnded(9))
    outcomes = {cause.partition(" [")[2]: severity for severity, code, cause in found(judge) if code == "server-error"}
    assert outcomes == {"with an image]": "warning", "with logprobs]": "error"}


@pytest.mark.parametrize("has_traits", [True, False])
def test_a_part_is_the_fault_of_an_unsplit_run_and_the_other_part_is_new(has_traits):
    old, new = errors(*load(having("image"), seed=1)), errors(*load(having("image", "logprobs"), seed=2))
    if not has_traits:
        old = [replace(old[0], traits={}, trigger=[], checked=0)]
    assert [likeness(part, old[0]) for part in new] == ["same", "different"]
    (regression,) = comparison(old, new).regressions
    assert "[with logprobs]" in regression
    assert verdicts(new, old) == verdicts(new, new) == ("pass", "pass")


def test_a_run_too_short_to_split_has_the_faults_of_one_that_did():
    fails = having("image", "logprobs")
    short, long = errors(*load(fails, seed=1, count=30)), errors(*load(fails, seed=2))
    assert (len(short), len(long)) == (1, 2)
    assert verdicts(short, long) == verdicts(long, short) == ("pass", "pass")


def test_a_replay_of_a_part_is_recognised_by_its_plain_cause():
    (replayed,) = errors(*history([Op(STREAM, name="a", api="messages")] * 30, lambda *_: True))
    assert all(may_be_same(replayed, part) for part in errors(*load(having("image", "logprobs"))))


def test_a_part_is_recognised_when_its_prompts_were_reworded():
    image, logprobs = errors(*load(having("image", "logprobs")))
    (replayed,) = errors(*history([Op(STREAM, name="a")], lambda *_: True))
    assert may_be_reworded(replayed, image, "Internal …")
    assert not may_be_reworded(logprobs, image, "Internal …")
    assert not may_be_reworded(replayed, image, MESSAGE)


def test_unrelated_triggers_make_two_faults_of_one_cause_in_two_runs_and_related_ones_do_not():
    image, logprobs, long = (errors(*load(having(tag)))[0] for tag in ("image", "logprobs", "long-prompt"))
    assert (likeness(image, logprobs), likeness(image, long)) == ("different", "same")
