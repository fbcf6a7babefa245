"""Sessions, played against a server that is a function."""

import itertools
from contextlib import suppress

import msgspec
import pytest
from msgspec.structs import replace

from loadchaos import apis
from loadchaos.checks.reply.verdict import judge
from loadchaos.data.baseline import Baseline, Feature
from loadchaos.data.events import Sent
from loadchaos.data.exchange import Call, Choice, Exchange, Refusal, Reply, Row
from loadchaos.data.finding import SentOp
from loadchaos.data.profile import Chaos, Load, Workload
from loadchaos.drive.deltas import Bodies, Delta
from loadchaos.judge.traffic import Traffic
from loadchaos.traffic.groups import allotment, session
from loadchaos.traffic.recipe import Recipe
from loadchaos.traffic.sizes import Sizes

SMALL = Baseline("m", context=2048, prefill_s=0.01)
LARGE = Baseline("m", context=1_000_000, prefill_s=0.0002)
TALK = Choice("Let me see.", finish="stop")


def counted(op):
    messages = op.body.get("messages") or [{"content": op.body["prompt"]}]
    words = sum(each["content"].count(" ") + 6 + 21 * ("tool_calls" in each) for each in messages)
    return 3 + 83 * len(op.body.get("tools", ())) + words


def recipe_of(baseline, cancel=0, **keys):
    return Recipe(7, 1, workloads=[Workload("session", **keys)], chaos=Chaos(cancel), baseline=baseline)


def played(recipe, index=0, choice=TALK, truncates=False):
    def answer(op):
        row, tokens, context = Row(f"1.{index}.{op.name}", 1, "", 0, 0), counted(op), recipe.baseline.context
        if op.leave:
            return Exchange(op, replace(row, outcome="cancelled"), Reply(), "left")
        if tokens > context and not truncates:
            return Exchange(op, replace(row, outcome="completed", status=400), Reply(error=Refusal("no", 400)))
        row = replace(row, outcome="completed", status=200, prompt_tokens=min(tokens, context - 8))
        return Exchange(op, row, Reply(choices={0: choice}))

    steps, exchanges, last = session(recipe, index), [], None
    with suppress(StopIteration):
        while True:
            exchanges += (last := [answer(op) for op in steps.send(last)])
    return exchanges


@pytest.mark.parametrize("truncates", [False, True])
@pytest.mark.parametrize("baseline", [SMALL, LARGE], ids=["small", "large"])
def test_sessions_pass_the_limit_and_go_on(baseline, truncates):
    sessions = [played(recipe_of(baseline, turns=(24, 24)), index, truncates=truncates) for index in range(8)]
    past = [each for exchanges in sessions for each in exchanges if counted(each.op) > baseline.context]
    assert 0 < len(past) < sum(map(len, sessions)) / 5
    assert all(judge(each, baseline).outcome == "completed" for each in past)
    assert len({id(each.op.body["messages"][0]["content"]) for exchanges in sessions for each in exchanges}) == 1
    for each in past:
        failed = replace(each, row=replace(each.row, status=500), reply=Reply(error=Refusal("too long", 500)))
        assert [(one.code, one.confidence) for one in judge(failed, baseline).symptoms] == [("server-error", "certain")]


def test_a_step_extends_only_a_prompt_that_it_starts_with():
    exchanges = played(recipe_of(SMALL, cancel=0.2, edit=0.2, branch=0.2))
    ops = {each.op.name: each.op for each in exchanges}
    assert len(ops) == len(exchanges)
    extending = [op for op in ops.values() if op.extends]
    assert len(ops) / 2 < len(extending) < len(ops) - 3
    for op in extending:
        earlier = ops[op.extends].body["messages"]
        assert op.body["messages"][: len(earlier)] == earlier
    retried = [(op, ops[name.partition("-")[0]]) for name, op in ops.items() if op.leave]
    assert retried and all(left.body["messages"] == again.body["messages"] for left, again in retried)


@pytest.mark.parametrize("block", [0, 64])
def test_prompts_end_around_the_edges_of_blocks(block):
    baseline, size = replace(LARGE, block_tokens=block), block or 16
    exchanges = played(recipe_of(baseline, turns=(40, 40), result_tokens=(20, 200), edit=0, branch=0))
    offsets = [counted(each.op) % size for each in exchanges]
    assert {size - 1, 0, 1} <= set(offsets)
    assert sum(offset in (size - 1, 0, 1) for offset in offsets) >= 34


def test_the_models_own_call_is_answered():
    call = Call("abc123xyz", "get_time_1", "{}")
    *_, said, result = played(recipe_of(LARGE, turns=(2, 2), branch=0), choice=Choice(calls=[call]))[1].op.body[
        "messages"
    ]
    assert (said["tool_calls"][0]["id"], result["role"], result["tool_call_id"]) == (call.id, "tool", call.id)


@pytest.mark.parametrize("api", ["chat", "completions"])
def test_a_session_goes_on_without_tools(api):
    baseline = replace(LARGE, features={"tools": Feature("refused")})
    ops = [each.op for each in played(recipe_of(baseline, api=api, turns=(9, 9), result_tokens=(9, 9), branch=0))]
    assert not any(apis.promises_of(op).tools or "tool_calls" in str(op.body) for op in ops)
    assert [counted(op) for op in ops] == sorted({counted(op) for op in ops})


def test_a_hunts_cap_on_prompts_holds():
    recipe = replace(recipe_of(LARGE), sizes=Sizes(max_prompt_tokens=3000))
    assert 2000 < max(counted(each.op) for index in range(4) for each in played(recipe, index)) < 3100


def test_a_sessions_requests_are_counted_before_any_reply():
    recipe = replace(recipe_of(SMALL, cancel=0.3), load=Load(requests=10_000))
    for index, size in itertools.islice(allotment(recipe), 3):
        assert len(played(recipe, index)) == size


def test_each_message_crosses_the_pipe_once():
    worker, supervisor, crossed, bodies = Bodies(), Bodies(), 0, []
    recipe = recipe_of(LARGE, cancel=0.2, turns=(12, 12), result_tokens=(9, 9), edit=0.3, branch=0.3)
    for each in (*played(recipe, 0), *played(recipe, 1)):
        line = msgspec.json.encode(worker.pack(Sent(0, each.op, each.row)))
        sent = supervisor.unpack(msgspec.json.decode(line, type=Delta))
        assert sent.op == each.op
        crossed += len(line)
        bodies.append(sent.op.body)
    assert crossed < 1.5 * len(msgspec.json.encode(bodies[0]))
    assert len({id(body["messages"][0]) for body in bodies}) == 1


def test_the_evidence_holds_the_culprits_whole_session():
    traffic, own = Traffic(), played(recipe_of(LARGE, turns=(40, 40), result_tokens=(9, 9), branch=0))
    for at, each in enumerate(own):
        other = SentOp(replace(each.op, prefix=""), Row(f"1.{at + 1}.a", 1, "", at, at), 300_000)
        for request in (other, SentOp(each.op, replace(each.row, sent=at), 300_000)):
            traffic.start(request)
            traffic.end(replace(request.row, end=at + 0.5))
    kept = traffic.leading_to(40, since=30, culprit="1.0.t40")
    assert [each.op.name for each in kept if each.op.prefix] == [each.op.name for each in own]
