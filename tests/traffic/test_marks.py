"""Which requests are marked to be verified, and what they get for that."""

import json

import msgspec
import pytest
from checks.computation.computed import SCORES
from msgspec.structs import replace
from traffic.test_groups import KINDS, recipe_of

from loadchaos.apis import promises_of
from loadchaos.apis.sampling import sampling_of
from loadchaos.data.op import Expect, Op
from loadchaos.data.verification import Marks, Means
from loadchaos.traffic.groups import group
from loadchaos.traffic.marks import marked
from loadchaos.traffic.recipe import Recipe

BODY = {"messages": [{"role": "user", "content": "Hi."}], "max_tokens": 9}
DRAWS = [number / 20 for number in range(20)]


def planned(*workloads, share=1.0, means=SCORES, indexes=range(200), **profile):
    recipe = replace(recipe_of(*workloads, **profile), marks=Marks(share, means))
    return [op for index in indexes for op in group(recipe, index)]


def each_way(*bodies, means=SCORES):
    return [marked([Op(BODY | body) for body in bodies], Marks(1, means), draw, is_users=False) for draw in DRAWS]


def test_the_share_is_marked_and_the_rest_go_out_as_they_were():
    some, none = planned(*KINDS, share=0.3), planned(*KINDS, share=0)
    assert 40 < sum(op.verify for op in some) < 80
    assert all(op == unmarked for op, unmarked in zip(some, none, strict=True) if not op.verify)


def test_a_mark_depends_on_the_index_and_not_on_the_worker_that_builds_it():
    recipe = replace(recipe_of(*KINDS), marks=Marks(0.5, SCORES))
    alone = [group(recipe, index) for index in range(90)]
    for worker in reversed(range(3)):
        its_own = msgspec.json.decode(msgspec.json.encode(recipe), type=Recipe)
        assert [group(its_own, index) for index in range(worker, 90, 3)] == alone[worker::3]
        assert {ops[0].verify for ops in alone[worker::3]} == {True, False}


def test_every_marked_request_can_be_checked_and_some_have_no_logprobs():
    kinds = {(sampling_of(op).is_greedy, bool(promises_of(op).logprobs)) for op in planned({"kind": "chat"})}
    assert kinds == {(True, True), (True, False), (False, True)}


def test_a_users_body_is_marked_and_not_changed(tmp_path):
    (tmp_path / "requests.jsonl").write_text(json.dumps(BODY) + "\n")
    workload = {"kind": "custom", "file": str(tmp_path / "requests.jsonl")}
    ops = planned(workload, indexes=range(20))
    assert all(op.verify for op in ops)
    assert [op.body for op in ops] == [op.body for op in planned(workload, share=0, indexes=range(20))]


def test_what_the_profile_sets_is_kept():
    extra = {"temperature": 0.7, "repetition_penalty": 1.2}
    assert all(extra.items() <= op.body.items() for op in planned({"kind": "chat", "extra": extra}))


def test_without_logprobs_a_marked_request_is_only_made_greedy():
    assert all(op.body == BODY | {"temperature": 0} for (op,) in each_way({}, means=Means()))


@pytest.mark.parametrize("body", [{"seed": 3}, {"n": 2}, {"max_tokens": None}])
def test_a_request_that_greedy_decoding_would_spoil_is_sampled(body):
    assert {op.body["temperature"] for (op,) in each_way(body)} == {1}


def test_a_request_with_a_grammar_is_greedy():
    assert {op.body["temperature"] for (op,) in each_way({"response_format": {"type": "json_object"}})} == {0}


@pytest.mark.parametrize("streams_ids", [True, False])
def test_twins_are_changed_alike(streams_ids):
    for streamed, whole in each_way({"stream": True}, {}, means=replace(SCORES, streams_ids=streams_ids)):
        assert streamed.body == whole.body | {"stream": True}


def test_invalid_requests_and_embeddings_are_left_alone():
    ops = [Op(BODY, expect=Expect(invalid=True)), Op({"input": "a"}, api="embeddings")]
    assert marked(ops, Marks(1, SCORES), 0.5, is_users=False) == ops
