import pytest
from traffic.test_groups import firsts, recipe_of

from loadchaos.data.baseline import Baseline
from loadchaos.data.exchange import Call, Choice, Exchange, Reply, Row
from loadchaos.data.op import Cue, Op
from loadchaos.traffic.groups import continued, group
from loadchaos.traffic.hunt import Coverage
from loadchaos.traffic.ingredients import INGREDIENTS, took_effect


def row(outcome="completed", status=200, tokens=10, sent=0, end=1, **fields):
    return Row("k", 1, "w", sent, sent, end=end, outcome=outcome, status=status, tokens=tokens, **fields)


def tagged(*tags, **fields):
    return Op({"max_tokens": 10}, tags=tags, **fields)


EARLY = row("cancelled", 0, 0, left="waiting")
MIDWAY = row("cancelled", tokens=3, chunks=3, left="stream")


@pytest.mark.parametrize(
    ("tags", "ended", "acted"),
    [
        ("plain seed leave-early", EARLY, "leave-early"),
        ("plain cut-short leave-decoding", MIDWAY, "plain leave-decoding"),
        ("plain leave-decoding", EARLY, ""),
        ("plain leave-decoding", row(), "plain"),
        ("cut-short stop-string", row(), "cut-short"),
        ("cut-short stop-string", row(tokens=4), "stop-string"),
        ("plain overlong", row(status=400, tokens=0), "overlong"),
        ("plain overlong leave-uploading", row("cancelled", 0, 0, left="upload"), "leave-uploading"),
        ("plain context-edge", row(status=400, tokens=0), ""),
        ("plain context-edge", row(tokens=0), ""),
        ("plain twin mine", row(), "plain"),
    ],
)
def test_what_took_effect(tags, ended, acted):
    assert took_effect(tagged(*tags.split()), ended) == tuple(acted.split())


@pytest.mark.parametrize(
    "ended", [row("shed", 429, 0), row("shed", 200, 0), row("failed", 401, 0), row("failed", 0, 0)]
)
def test_nothing_acts_in_a_request_that_was_turned_away(ended):
    assert took_effect(tagged(*INGREDIENTS, twin="a", start=Cue("end", of="a"), leave=Cue("sent")), ended) == ()


def test_pairs_are_of_what_took_effect():
    coverage = Coverage()
    coverage.end_of(tagged("plain", "seed"), row(end=2))
    coverage.end_of(tagged("regex", "n", "leave-early"), EARLY)
    coverage.end_of(tagged("choice"), row(sent=3, end=4))
    assert set(coverage.joined) == {("plain", "seed")}
    assert coverage.overlapped == {("plain", "seed"), ("leave-early", "plain"), ("leave-early", "seed")}


def test_an_ingredient_that_did_not_fit_or_was_undone_is_no_tag():
    parts = {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]}
    names = dict.fromkeys(("long-prompt", "multibyte", "overlong", "image", "long-output", "one-token"), 1)
    (op,) = firsts({"kind": "custom", "body": parts, "ingredients": names}, count=1, chaos={"cancel": 0})
    assert (op.tags, op.expect.invalid) == (("one-token", "not-streamed"), False)
    for op in firsts({"ingredients": {"shared-prefix": 1, "stop-string": 1}}, count=20):
        assert ("shared-prefix" in op.tags) == (op.body["messages"][0]["role"] == "system")


@pytest.mark.parametrize("calls", [[], [Call("c", "f", "{}")]])
def test_a_result_is_returned_only_if_a_call_was_made(calls):
    first, second = group(recipe_of({"kind": "tools", "second_turn": 1}), 0)
    turn = continued(second, Exchange(first, row(), Reply(choices={0: Choice(calls=calls)})), Baseline())
    assert "tool-result" not in took_effect(first, row())
    assert ("tool-result" in took_effect(turn, row())) == bool(calls)
