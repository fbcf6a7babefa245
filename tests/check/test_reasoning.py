"""Replies of models that think: where the reasoning is, whether the answer came, and how the tokens are counted."""

import pytest
from msgspec.structs import replace

from loadchaos.apis.think_block import inline_habit, with_reasoning_split
from loadchaos.check.reply.verdict import judge
from loadchaos.data.exchange import Choice
from tests.check.test_replies import BASELINE, FORCED, FORMAT, RIGHT, said


def having(*habits, **fields):
    return replace(BASELINE, habits=BASELINE.habits | set(habits), **fields)


ALOUD, FROM_PROMPT = having("thinks-aloud"), having("thinks-from-prompt")


def found(exchange, baseline=BASELINE):
    return [f"{each.code} {each.cause} {each.confidence}" for each in judge(exchange, baseline).symptoms]


@pytest.mark.parametrize(
    ("baseline", "exchange", "reasoning", "answer"),
    [
        (ALOUD, said("<think>Hm.</think>\n\nYes."), "Hm.", "Yes."),
        (ALOUD, said("\n[THINK]Hm.[/THINK]Yes."), "Hm.", "Yes."),
        (ALOUD, said("<seed:think>Hm.</seed:think>Yes."), "Hm.", "Yes."),
        (ALOUD, said("<think></think>Yes."), "", "Yes."),
        (ALOUD, said("<think>Hm, so", "length"), "Hm, so", ""),
        (ALOUD, said("<th", "length"), "", ""),
        (ALOUD, said("[", "length", body=FORMAT), "", "["),
        (ALOUD, said("Yes. <think>Hm.</think>"), "", "Yes. <think>Hm.</think>"),
        (FROM_PROMPT, said("Hm.</think>Yes."), "Hm.", "Yes."),
        (FROM_PROMPT, said("Hm, so", "length"), "Hm, so", ""),
        (FROM_PROMPT, said("Hm, so", body={"stop": ["."]}), "Hm, so", ""),
        (FROM_PROMPT, said("Yes."), "", "Yes."),
        (FROM_PROMPT, said('{"co', "length", body=FORMAT), "", '{"co'),
        (BASELINE, said("<think>Hm.</think>Yes."), "", "<think>Hm.</think>Yes."),
    ],
)
def test_a_leading_think_block_is_reasoning_where_the_server_always_leaves_it(baseline, exchange, reasoning, answer):
    split = with_reasoning_split(exchange, baseline)
    choice = split.reply.first
    assert (choice.reasoning, choice.content, choice.reached_answer) == (reasoning, answer, answer != "")
    assert choice.content_as_sent == exchange.reply.first.content
    assert with_reasoning_split(split, baseline) == split


def test_the_habit_needs_a_server_with_no_parser():
    assert inline_habit([Choice("<think>Hm")]) == "thinks-aloud"
    assert inline_habit([Choice("Hm, so"), Choice("Hm.</think>Yes.")]) == "thinks-from-prompt"
    assert inline_habit([Choice("<think>Hm.</think>Yes."), Choice("Yes.", "Hm.")]) is None
    assert inline_habit([Choice("Yes.")]) is None


def test_the_answer_after_a_think_block_is_what_is_checked():
    assert found(said(f"<think>Hm.</think>{RIGHT}", body=FORMAT), ALOUD) == []
    assert found(said(f"Hm.</think>\n{RIGHT}", body=FORMAT), FROM_PROMPT) == []
    assert found(said("<think>Hm.</think>{}", body=FORMAT), ALOUD) == ["bad-json schema certain"]
    assert found(said("<think> cat cat", "length", body=FORCED | {"max_tokens": 2}), ALOUD) == []


def test_a_block_that_a_parser_lets_through_is_a_leak():
    assert found(said("<think>Hm.</think>Yes.")) == ["markup-leak content control"]
    assert found(said("<think>So.</think>Yes.", reasoning="Hm."), ALOUD) == ["markup-leak content control"]
