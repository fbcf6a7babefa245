"""Tokens counted against the text delivered."""

import pytest

from loadchaos.check.reply import usage
from loadchaos.data.baseline import Baseline
from loadchaos.data.exchange import Choice, Exchange, Reply, Row, Usage
from loadchaos.data.op import Op


def codes(text, tokens, chunks=0):
    reply = Reply("1", {0: Choice(text, finish="length")}, Usage(9, tokens, 9 + tokens))
    row = Row("1.0.a", 1, "chat", 0, 0, status=200, chunks=chunks)
    exchange = Exchange(Op({"messages": [], "max_tokens": tokens}), row, reply)
    return [symptom.code for symptom in usage.check(exchange, Baseline())]


@pytest.mark.parametrize("unit", [" \t", " \n", "  ", " 7", " é", "YU", "yu"])
def test_text_that_may_take_a_token_for_every_byte_has_lost_nothing(unit):
    assert codes(unit * 60, len(unit.encode()) * 60) == []


def test_running_text_cannot_take_so_many():
    assert codes(" word" * 40, 40) == []
    assert codes(" word" * 40, 120) == ["lost-output"]


def test_unless_each_token_came_in_a_chunk():
    assert codes(" word" * 40, 120, chunks=120) == []
