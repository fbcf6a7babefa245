"""A run does not pass on the strength of an action that never happened."""

from judge.histories import coverage, feed, judge_of, request, requests

from loadchaos.data import events
from loadchaos.data.action import Action
from loadchaos.data.op import Op


def run_with(*history, actions=({"post": "/x", "at": 5},)):
    judge = judge_of(requests(30), *history, chaos={"actions": list(actions)})
    return feed(judge, events.Finished(20))


def began(key="1.a0.post", path="/x", **fields):
    return events.ActionBegan(5, key, Op({}, "post", action=Action(post=path, at=5)), **fields)


def test_an_action_counts_only_beside_the_load():
    beside = run_with(began(), request(4, 5.1), events.ActionEnded(5.2, "1.a0.post"))
    assert (coverage(beside, "chaos.actions.0").judged, beside.doubts()) == (1, [])
    alone = run_with(began(), events.ActionEnded(5.2, "1.a0.post"))
    assert "no request" in coverage(alone, "chaos.actions.0").why


def test_one_that_never_came_due_or_always_failed_is_a_doubt():
    assert run_with().doubts() == ["the action post (chaos.actions.0) was not tested: the load ended before it was due"]
    (doubt,) = run_with(began(), events.ActionEnded(6, "1.a0.post", took_effect=False, trouble="HTTP 404")).doubts()
    assert doubt.endswith("it failed: HTTP 404")


def test_two_that_differ_only_in_their_paths_are_counted_apart():
    both = [began(), began("1.a1.post", "/y"), events.ActionEnded(6, "1.a0.post"), events.ActionEnded(6, "1.a1.post")]
    assert run_with(both, actions=[{"post": "/x", "at": 5}, {"post": "/y", "at": 5}]).doubts() == []


def test_an_undo_that_is_still_owed_is_a_doubt():
    judge = run_with(began(undo_owed="POST /resume"), events.ActionEnded(6, "1.a0.post"))
    assert judge.doubts() == ["an action could not be undone; POST /resume"]
