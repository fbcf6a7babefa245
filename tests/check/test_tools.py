"""Forced calls that max_tokens cuts, in the shapes that real parsers give them."""

import pytest

from loadchaos.check.reply.verdict import judge
from loadchaos.data.baseline import Baseline, Feature
from loadchaos.data.exchange import Call, Choice, Exchange, Reply, Row, Usage
from loadchaos.data.op import Op
from loadchaos.plan import schemas

BASELINE = Baseline(features={name: Feature("enforced") for name in ("tools", "tool_required", "strict")})
TOOL = schemas.tool("save", schemas.record({"code": schemas.constant("7")}), strict=True)
OP = Op({"messages": [], "tools": [TOOL], "tool_choice": "required", "max_tokens": 15})


def causes(arguments, finish, tokens):
    reply = Reply("1", {0: Choice(calls=[Call("c", "save", arguments)], finish=finish)}, Usage(9, tokens, 9 + tokens))
    exchange = Exchange(OP, Row("1.0.a", 1, "tools", 0, 0, status=200), reply)
    return [symptom.cause for symptom in judge(exchange, BASELINE).symptoms]


@pytest.mark.parametrize(("arguments", "cause"), [("", "empty"), ("{}", "schema"), ('{"code": "', "not-json")])
def test_a_cut_call_is_one_fault_whatever_is_left_of_it(arguments, cause):
    assert causes(arguments, "tool_calls", 15) == ["cut"]
    assert causes(arguments, "length", 15) == []
    assert causes(arguments, "tool_calls", 9) == [cause]


def test_a_whole_call_may_take_the_last_token():
    assert causes('{"code": "7"}', "tool_calls", 15) == []
