"""A model that thinks only when a request of the user's asks it to."""

import pytest
from baseline.test_learning import generate, limit_of
from harness import errors

THOUGHTS = {None: 0, "none": 0, "low": 20, "high": 200}


def answer(request):
    return generate(request, thinks=THOUGHTS[request.body.get("reasoning_effort")])


def workload(effort):
    return {"name": effort or "plain", "max_tokens": 40, "extra": {"reasoning_effort": effort} if effort else {}}


def limits(server):
    """The highest limit that the requests of each effort had."""
    bodies = sorted((request.body for request in server.loads), key=limit_of)
    return {body.get("reasoning_effort"): limit_of(body) for body in bodies}


def test_only_the_workloads_that_ask_for_thinking_get_room_for_the_longest(learn):
    _, _, server = learn(answer, workloads=[*map(workload, ("high", "low", None))], load={"requests": 24})
    assert limits(server) == {"high": 552, "low": 552, None: 40}


def test_a_workloads_switch_overrules_the_targets(learn):
    _, _, server = learn(answer, workloads=[workload("high")], target={"extra": {"reasoning_effort": "none"}})
    assert limits(server) == {"high": 552}


@pytest.mark.slow
def test_what_a_model_refuses_only_while_it_thinks_is_learnt(learn):
    def strict(request):
        body = request.body
        if "reasoning_effort" in body and ("temperature" in body or limit_of(body) <= 200):
            return request.refuse(400, "No.")
        return answer(request)

    paired = workload("high") | {"ingredients": {"twin": 1}}
    summary, learnt, _ = learn(strict, workloads=[paired])
    assert (summary.requests.failed, errors(summary), learnt.enforces("reasoning")) == (0, [], True)


def test_some_replies_of_a_model_that_thinks_reach_their_limit_in_the_answer(learn):
    summary, _, server = learn(lambda request: generate(request, thinks=48), workloads=[{"max_tokens": 10}])
    assert sorted(limit_of(request.body) for request in server.loads) == [58, 266, 266, 266]
    assert not [line for line in summary.untested if "Replies end at" in line]
