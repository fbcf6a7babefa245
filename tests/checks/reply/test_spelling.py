"""A choice against the texts of its tokens, in the markup of each family of models."""

import json
import time

import pytest

from loadchaos.apis.promises import Promises, Tool
from loadchaos.checks.reply.spelling import misspelling
from loadchaos.data.exchange import Call, Choice

THOUGHT, ANSWER, VALUE = "We need a short story, so plan it.", "Boats came home, and it's late.", "red fox, don't run"
PLAIN, TOOLS = Promises(), Promises(tools=(Tool("save_note"),))
ARGUMENTS = json.dumps({"text": VALUE, "count": 12, "done": True})
XML = f"<parameter=count>\n12\n</parameter>\n<parameter=done>True</parameter><parameter=text>\n{VALUE}\n</parameter>"
HARMONY = f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant<|channel|>"

THINKING = [
    f"<think>\n{THOUGHT}\n</think>\n\n{ANSWER}<|im_end|>",
    f"{THOUGHT}</think>{ANSWER}<\uff5cend▁of▁sentence\uff5c>",
    f"[THINK]{THOUGHT}[/THINK]{ANSWER}</s>",
    f"◁think▷{THOUGHT}◁/think▷{ANSWER}[EOS]",
    f"{THOUGHT}</think>{ANSWER}[e~[",
    f"<|channel>thought\n{THOUGHT}<channel|>{ANSWER}<turn|>",
    f"{HARMONY}final<|message|>{ANSWER}<|return|>",
    f"analysis{THOUGHT}assistantfinal{ANSWER}",
    f"Here is my thought process: {THOUGHT} Here is my response: {ANSWER}",
    f"<think>{THOUGHT}</think>{ANSWER}".replace(" ", "Ġ"),
    f"<think>{THOUGHT}</think><0x0A>{ANSWER}".replace(" ", ""),
]
CALLS = [
    f'<tool_call>\n{{"name": "save_note", "arguments": {ARGUMENTS}}}\n</tool_call><|im_end|>',
    f"<tool_call>\n<function=save_note>\n{XML}\n</function>\n</tool_call>",
    f"[TOOL_CALLS]save_note[ARGS]{ARGUMENTS}</s>",
    f"<|tool_calls_section_begin|><|tool_call_begin|>functions.save_note:0<|tool_call_argument_begin|>{ARGUMENTS}",
    f'[save_note(text="{VALUE}", count=12.0, done=True)]<|eot_id|>',
    f'{{"name": "save_note", "parameters": {ARGUMENTS}}}',
    f'<|tool_call>call:save_note{{count:12,done:true,text:<|"|>{VALUE}<|"|>}}<tool_call|>',
    f"<|end|><|start|>assistant<|channel|>commentary to=functions.save_note <|constrain|>json<|message|>{ARGUMENTS}",
]


def damaged(text):
    """The text with each of its words lost, changed, and with another put before or after it."""
    words = text.split()
    for at, word in enumerate(words):
        for others in ([], ["zebra"], ["zebra", word], [word, "zebra"], [word, word]):
            yield " ".join([*words[:at], *others, *words[at + 1 :]])


def calling(arguments, content=ANSWER, finish="tool_calls"):
    return Choice(content, THOUGHT, [Call("1", "save_note", arguments)], finish)


@pytest.mark.parametrize("spelled", THINKING)
def test_every_word_of_reasoning_and_content_is_held_to_the_tokens(spelled):
    assert misspelling(Choice(ANSWER, THOUGHT, finish="stop"), spelled, PLAIN) == ""
    for promises in (PLAIN, TOOLS, Promises(stops=("QX-",))):
        for text in damaged(ANSWER):
            assert misspelling(Choice(text, THOUGHT, finish="stop"), spelled, promises), text
        for text in damaged(THOUGHT):
            assert misspelling(Choice(ANSWER, text, finish="stop"), spelled, promises), text


@pytest.mark.parametrize("spelled", THINKING[:8])
def test_hidden_reasoning_hides_no_word_of_the_answer(spelled):
    assert misspelling(Choice(ANSWER, finish="stop"), spelled, PLAIN) == ""
    assert all(misspelling(Choice(text, finish="stop"), spelled, PLAIN) for text in damaged(ANSWER))


@pytest.mark.parametrize("call", CALLS)
def test_every_word_of_a_call_and_of_the_text_before_it_is_held_to_the_tokens(call):
    spelled = f"<think>{THOUGHT}</think>{ANSWER}{call}"
    assert misspelling(calling(ARGUMENTS), spelled, TOOLS) == ""
    assert misspelling(calling(ARGUMENTS, content=""), spelled, TOOLS) == ""
    for text in damaged(VALUE):
        assert misspelling(calling(ARGUMENTS.replace(VALUE, text)), spelled, TOOLS), text
    for text in damaged(ANSWER):
        assert misspelling(calling(ARGUMENTS, text), spelled, TOOLS), text
    assert misspelling(calling(ARGUMENTS.replace("12", "13")), spelled, TOOLS)
    assert misspelling(calling(ARGUMENTS.replace("true", "false")), spelled, TOOLS)


@pytest.mark.parametrize("call", CALLS[:6])
def test_a_value_that_is_lost_whole_shows(call):
    assert misspelling(calling(ARGUMENTS.replace(VALUE, "")), f"{THOUGHT}</think>{ANSWER}{call}", TOOLS)


@pytest.mark.parametrize("call", CALLS)
def test_a_call_may_be_cut_anywhere(call):
    for end in range(call.index("save_note") + len("save_note"), len(call)):
        spelled = f"{THOUGHT}</think>{ANSWER}{call[:end]}"
        assert misspelling(Choice(ANSWER, THOUGHT, finish="length"), spelled, TOOLS) == "", spelled
    for end in range(len(ARGUMENTS)):
        spelled = f"{THOUGHT}</think>{ANSWER}[TOOL_CALLS]save_note[ARGS]{ARGUMENTS[:end]}"
        assert misspelling(calling(ARGUMENTS[: max(0, end - 3)], finish="length"), spelled, TOOLS) == "", spelled


@pytest.mark.parametrize(
    ("choice", "spelled", "promises"),
    [
        (Choice("It rained"), "It rained. Then", Promises(stops=(". ",))),
        (Choice("On th"), "Onthehill", Promises(stops=("e ",))),
        (Choice("On the"), "On the hill and", Promises(stops=(" the",))),
        (Choice("a <b"), "a <bold> c", Promises(stops=("old",))),
        (Choice("a <"), "a <|endoftext|><", Promises(ignore_eos=True)),
        (Choice("One"), "One.<|endoftext|><|endoftext|> Two", Promises(stops=(".",), ignore_eos=True)),
        (Choice("One"), "One cat", Promises(stop_token_ids=(7,))),
        (Choice("a <b> [c] <d e>"), "a <b> [c] <d<|endoftext|> e>", Promises(ignore_eos=True)),
        (Choice("Hi\nuser\nYes"), "Hi<|im_end|>\n<|im_start|>user\nYes", Promises(ignore_eos=True)),
        (Choice("a 桥 b é"), "a <0xE6><0xA1><0xA5> b bytes:\\xc3bytes:\\xa9", PLAIN),
        (Choice("a 桥 b"), "aĠæ¡¥Ġb", PLAIN),
        (Choice("a 桥", finish="length"), "a \ufffd\ufffd河\ufffd", PLAIN),
        (Choice("Look", finish="length"), "Look <tool", TOOLS),
        (Choice('{"a": 1}'), '```json\n{"a": 1}\n```', Promises(json="json_object")),
        (Choice("<think>Hm</think>Yes"), "Hm</think>Yes", PLAIN),
        (Choice("final answer", THOUGHT), f"{HARMONY}final<|message|>final answer", PLAIN),
        (Choice("", THOUGHT, finish="length"), f"{HARMONY}final", PLAIN),
        (Choice(f"analysis{THOUGHT}assistantfinalHi"), f"{HARMONY}final<|message|>Hi", Promises(templated=False)),
        (Choice("One two", "Hm. So."), "<think>Hm.</think>One<think>So.</think> two", PLAIN),
        (Choice("Yes", "Hm."), "Well <think>Hm.</think>Yes", PLAIN),
        (Choice("", finish="length"), THOUGHT, PLAIN),
        (calling(ARGUMENTS, f"{ANSWER} Done."), f"{THOUGHT}</think>{ANSWER}{CALLS[0]} Done.", TOOLS),
        (calling(ARGUMENTS), f"{THOUGHT}</think>{ANSWER}{CALLS[0]} Dropped.", TOOLS),
        (calling('{"a": "x\\ny \\u00e9 \\"q\\" \\\\n <&"}', ""),
         f'{THOUGHT}</think><a>x\ny é "q" \\n &lt;&amp;</a>', TOOLS),
        (calling('{"a": "5", "b": 1000.0, "c": ""}', ""), f'{THOUGHT}</think>{{"a": 5, "b": 1e3, "c": ""}}', TOOLS),
    ],
)  # fmt: skip
def test_the_ways_of_healthy_servers_pass(choice, spelled, promises):
    assert misspelling(choice, spelled, promises) == ""


def test_a_stop_excuses_only_what_follows_it():
    assert misspelling(Choice("It", finish="stop"), "It rained. Then", Promises(stops=(". ",)))


def test_a_word_of_another_script_shows_when_it_is_lost_or_changed():
    assert "мост" in misspelling(Choice("река  人"), "река мост 人", PLAIN)
    assert misspelling(Choice("河 山"), "河 桥", PLAIN)


def test_the_objection_quotes_both_sides():
    seen = misspelling(Choice("Boats went home."), "Boats came home.", PLAIN)
    assert seen == "the content has 'Boats went home.', where the tokens spell 'Boats came home.'"


@pytest.mark.parametrize("unit", ["word ", "<", "<a>", "\\", " ", "\t", "a", "final", '"a":', "[", "1", "桥"])
def test_long_texts_take_linear_time(unit):
    text = unit * 50_000
    began = time.process_time()
    misspelling(Choice(f"x{text}", text), f"{text}</think>{text}y", TOOLS)
    misspelling(Choice(text, calls=[Call("1", "f", json.dumps({"a": text}))]), f'{text}{{"a": "{text}"}}', TOOLS)
    assert time.process_time() - began < 5
