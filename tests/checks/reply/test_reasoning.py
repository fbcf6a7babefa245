"""Replies of models that think: where the reasoning is, whether the answer came, and how the tokens are counted."""

import pytest
from apis.replies import chunk
from checks.reply.test_replies import BASELINE, FORCED, FORMAT, PROSE, REGEX, REQUIRED, RIGHT, asking, refused, said
from msgspec.structs import replace

from loadchaos.apis import decoder_for
from loadchaos.apis.think_block import inline_habit, with_reasoning_split
from loadchaos.baseline.reasoning_habits import answer_stop, limit_habits, sum_habits
from loadchaos.checks.reply.verdict import judge
from loadchaos.data.baseline import AnswerStop, Feature
from loadchaos.data.exchange import Choice, Usage
from loadchaos.data.op import Expect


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


THINKER = having(features=BASELINE.features | {"reasoning": Feature("enforced")}, reasoning_tokens=128)
UNSEEN = replace(THINKER, habits=THINKER.habits | {"thinks-unseen"})
STOP_STRINGS, EXPECT = "Generation ends at a stop string", "Replies meet the profile's `expect`"
THOUGHT = " ".join([PROSE] * 3)


def test_a_stop_string_counts_only_where_it_could_fire_in_the_answer():
    def is_tested(exchange, baseline):
        return STOP_STRINGS in judge(exchange, baseline).checked

    stop = {"stop": [" the"]}
    assert not is_tested(said("", body=stop, reasoning="Okay, so", tokens=3), THINKER)
    assert not is_tested(said("", body=stop), UNSEEN)
    assert not is_tested(said("<think>Okay, so", body=stop), ALOUD)
    assert is_tested(said("Once", body=stop, reasoning="Okay."), THINKER)
    assert is_tested(said("", body=stop), BASELINE)
    assert not judge(said("", body=stop, reasoning="Okay, so", tokens=3), THINKER).judged


@pytest.mark.parametrize("expect", [Expect(contains="42"), Expect(not_contains="42"), Expect(schema={})])
def test_an_expectation_of_the_answer_is_not_tested_by_a_reply_that_was_cut_before_it(expect):
    judgement = judge(said("", "length", reasoning=THOUGHT, tokens=40, body={"max_tokens": 40}, expect=expect), THINKER)
    assert (judgement.symptoms, EXPECT in judgement.checked) == ([], False)


def test_a_model_that_ends_its_turn_in_its_reasoning_needs_a_control():
    assert found(said("", body=REGEX, reasoning="Hm."), THINKER) == ["bad-json regex control"]
    assert found(said("", body=FORMAT, tokens=30), UNSEEN) == ["bad-json not-json control"]
    assert found(said("", body=REQUIRED, tokens=30), UNSEEN) == ["bad-tool-call missing control"]
    missed = said("", reasoning="Hm.", expect=Expect(contains="42"))
    assert found(missed, THINKER) == ["slo expect.contains (chat) certain"]


@pytest.mark.parametrize(
    "header",
    ["<|channel|>", "<|start|>assistant<|channel|>final", "<|channel|>commentary to=functions.save <|constrain|>json"],
)
def test_a_cut_header_is_no_answer_and_only_warns(header):
    exchange = said(header, "length", body=FORMAT | {"max_tokens": 6})
    assert not exchange.reply.first.reached_answer and not judge(exchange, THINKER).judged
    assert found(exchange, THINKER) == ["markup-leak cut-header hint"]
    assert found(said(header, body={"stop_token_ids": [7]}), THINKER) == ["markup-leak cut-header hint"]
    assert found(said(header), THINKER) == ["markup-leak content control"]


def test_other_text_before_a_cut_value_warns_only_if_it_may_be_a_header():
    limit = FORMAT | {"max_tokens": 6}
    assert found(said("assistantfinal", "length", body=limit), THINKER) == ["bad-json not-json hint"]
    assert found(said("assistantfinal", "length", body=limit)) == ["bad-json not-json certain"]
    assert found(said("Sure, here is the JSON:", "length", body=limit), THINKER) == ["bad-json not-json certain"]


def counted(usage, text="Yes, it is.", finish="stop", *, reasoning=THOUGHT, limit=100, **body):
    return said(text, finish, reasoning=reasoning, usage=usage, body={"max_tokens": limit} | body)


@pytest.mark.parametrize(
    ("exchange", "expected"),
    [
        (counted(Usage(9, 4, 55, 42)), []),
        (counted(Usage(9, 4, 55)), []),
        (counted(Usage(9, 0, 51, 42), "", "length", limit=42), []),
        (counted(Usage(9, 4, 58, 42)), ["protocol usage-sum certain"]),
        (counted(Usage(9, 46, 56, 42)), ["protocol usage-sum certain"]),
        (counted(Usage(9, 46, 56)), ["protocol usage-sum certain"]),
        (counted(Usage(9, 4, 13, 42)), ["protocol usage-low certain"]),
        (counted(Usage(9, 60, 71, 2), reasoning="Hm."), ["lost-output part certain"]),
    ],
)
def test_reasoning_is_added_where_the_total_has_it(exchange, expected):
    assert found(exchange, THINKER) == expected


def test_a_count_of_the_formatted_pass_alone_warns_if_the_content_fits_it():
    assert found(counted(Usage(51, 6, 57), RIGHT, **FORMAT), THINKER) == ["protocol usage-answer-only hint"]
    cut = counted(Usage(51, 40, 91), '{"code": "' + PROSE * 3, "length", limit=82, **FORMAT)
    assert found(cut, THINKER) == ["protocol usage-answer-only hint"]
    wordy = '{"code": "é7", "note": "' + THOUGHT + '"}'
    assert found(counted(Usage(51, 6, 57), wordy, **FORMAT), THINKER) == ["protocol usage-low certain"]
    assert found(counted(Usage(51, 6, 57)), THINKER) == ["protocol usage-low certain"]


ANSWER_ONLY = replace(THINKER, habits=THINKER.habits | {"limits-answer-only"})
HIDDEN = having("limits-answer-only", "thinks-unseen")


@pytest.mark.parametrize(
    ("baseline", "exchange", "expected"),
    [
        (ANSWER_ONLY, counted(Usage(9, 57, 66, 42), PROSE, "length", limit=14), []),
        (ANSWER_ONLY, counted(Usage(9, 57, 66), PROSE, "length", limit=14), []),
        (THINKER, counted(Usage(9, 57, 66, 42), PROSE, "length", limit=14), ["runaway max-tokens certain"]),
        (ANSWER_ONLY, counted(Usage(9, 71, 80, 42), PROSE * 2, "length", limit=14), ["runaway max-tokens certain"]),
        (ANSWER_ONLY, counted(Usage(9, 85, 94), THOUGHT, "length", limit=14), ["runaway max-tokens certain"]),
        (HIDDEN, counted(Usage(9, 214, 223), PROSE, "length", reasoning="", limit=14), []),
        (HIDDEN, counted(Usage(9, 204, 213), reasoning=""), []),
        (HIDDEN, counted(Usage(9, 242, 251), THOUGHT, reasoning="", limit=14), ["runaway max-tokens certain"]),
        (HIDDEN, counted(Usage(9, 300, 309), PROSE, "length", reasoning=""), ["lost-output part certain"]),
    ],
)
def test_a_limit_on_the_answer_alone_is_held_to_the_answer(baseline, exchange, expected):
    assert found(exchange, baseline) == expected


@pytest.mark.parametrize(
    ("exchange", "habits"),
    [
        (counted(Usage(9, 57, 66, 42), PROSE, "length", limit=14), {"limits-answer-only"}),
        (counted(Usage(9, 15, 66), PROSE, "length", limit=14), {"limits-answer-only"}),
        (counted(Usage(9, 214, 223), PROSE, "length", reasoning="", limit=14), {"limits-answer-only", "thinks-unseen"}),
        # The limit covers the reasoning; it is passed inside the reasoning; it is ignored; output is lost within it.
        (counted(Usage(9, 42, 51, 42), "", "length", limit=42), set()),
        (counted(Usage(9, 42, 51, 42), "", "length", limit=26), set()),
        (counted(Usage(9, 85, 94, 42), THOUGHT, limit=14), set()),
        (counted(Usage(9, 20, 29), PROSE, "length", reasoning="", limit=14), set()),
        (counted(Usage(9, 100, 109), "Yes.", "length", reasoning=""), set()),
    ],
)
def test_the_habit_takes_an_answer_that_kept_to_its_limit(exchange, habits):
    assert limit_habits(exchange, BASELINE) == habits


def test_a_stop_for_the_answer_is_one_that_the_reasoning_lacks():
    story = said(PROSE, reasoning="Perhaps a quick brown fox.", body=asking("Tell a story."))
    assert answer_stop([said("Blue.", reasoning="Hm."), story], THINKER) == AnswerStop("Tell a story.", " fox jumps")
    assert answer_stop([said(PROSE, reasoning=PROSE)], THINKER) is None
    assert answer_stop([said(f"<think>{PROSE}</think>{PROSE}")], ALOUD) is None


def test_hidden_reasoning_excuses_a_larger_total_only_if_the_baseline_did_not_see_it_inside():
    assert sum_habits(counted(Usage(9, 4, 13), "", "length", reasoning="", limit=4)) == {"totals-add-up"}
    assert sum_habits(counted(Usage(9, 0, 13), "", "length", reasoning="", limit=4)) == set()
    assert sum_habits(counted(Usage(9, 4, 13), "Once upon a time", "length", reasoning="", limit=4)) == set()
    larger = counted(Usage(9, 50, 62), reasoning="")
    assert found(larger, UNSEEN) == []
    assert found(larger, replace(UNSEEN, habits={"thinks-unseen", "totals-add-up"})) == ["protocol usage-sum certain"]


def test_hidden_reasoning_may_be_counted_on_completions_too():
    exchange = counted(Usage(9, 214, 223), PROSE, "length", reasoning="", limit=14)
    exchange.op = replace(exchange.op, api="completions", body={"prompt": "Hi.", "max_tokens": 14})
    assert found(exchange, HIDDEN) == []


def test_a_reply_that_ends_by_itself_with_only_reasoning_needs_a_control():
    assert found(said("", reasoning=PROSE, tokens=15), THINKER) == ["degenerate no-answer control"]
    assert found(said("", reasoning=PROSE, tokens=15, body={"stop": ["."]}), THINKER) == []


def test_a_5xx_that_declines_what_a_server_may_decline_only_warns():
    may_refuse = Expect(may_refuse="any")
    declined = "logprobs is not supported with tools + stream"
    assert [each.split()[-1] for each in found(refused(500, declined, expect=may_refuse))] == ["hint"]
    assert [each.split()[-1] for each in found(refused(501, expect=may_refuse))] == ["hint"]
    assert [each.split()[-1] for each in found(refused(500, expect=may_refuse))] == ["certain"]
    assert [each.split()[-1] for each in found(refused(500, declined))] == ["certain"]


@pytest.mark.parametrize(
    ("deltas", "is_probe", "is_given_up"),
    [
        ([{"reasoning": " so"}] * 3000, True, False),
        ([{"content": "<think>"}] + [{"content": " so"}] * 3000, True, False),
        ([{"content": " so"}] * 3000, True, True),
        ([{"reasoning": " so"}] * 3000, False, True),
    ],
)
def test_only_a_probe_is_let_think_far_past_its_limit(deltas, is_probe, is_given_up):
    decoder = decoder_for("chat", streamed=True, token_limit=16)
    decoder.may_think_past_limit = is_probe
    for delta in deltas:
        decoder.feed(chunk(**delta))
    assert decoder.flooded == is_given_up
