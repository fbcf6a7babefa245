"""A reply beside its reference."""

import io

import pytest
from msgspec.structs import replace
from report import records
from rich.console import Console

from loadchaos.data.exchange import Call, Choice, Logprob, Reply
from loadchaos.data.finding import Reference, Symptom
from loadchaos.data.op import Op
from loadchaos.data.redact import Redactor
from loadchaos.data.verification import TokenScores, WrongToken
from loadchaos.judge.check import Occurrence
from loadchaos.judge.entry import Entry
from loadchaos.report import evidence, html, markdown, terminal, tokens
from loadchaos.report.summary import summarize


def reply(*entries):
    """Each entry is a token, or a token and its logprob."""
    pairs = [(each, -0.1) if isinstance(each, str) else each for each in entries]
    logprobs = [Logprob(*pair, (Logprob(*pair), Logprob("other", -5))) for pair in pairs]
    made = records.bad_json().examples[0].exchange
    choice = Choice("".join(token for token, _ in pairs), finish="length", logprobs=logprobs)
    return replace(
        made, raw="", row=replace(made.row, tokens=len(pairs)), reply=replace(made.reply, choices={0: choice})
    )


def scoring(*texts):
    op = Op({"prompt": list(range(70_000, 75_000))}, api="completions", scores_from=4000)
    scores = [Logprob(text, -0.1) for text in texts]
    return replace(reply(), op=op, reply=Reply(choices={0: Choice("discarded")}, prompt_scores=scores))


def wrong_at(position, texts):
    start = max(0, position - 4)
    scores = [TokenScores(text, -0.1, -0.1, text, -0.1) for text in texts[start : position + 8]]
    scores[position - start] = TokenScores(texts[position], -0.25, -7.5, " better", -0.125)
    return WrongToken(position, "".join(texts[:position])[-240:], scores, position - start)


def example(reference, wrong, token=None):
    """As the judge keeps it."""
    mark = token.scores[token.index].text if token else ""
    symptom = Symptom("corruption", "logprobs", "Wrong", "Right.", "It moved.", where="content", mark=mark)
    occurrence = Occurrence.of(symptom, wrong, [])
    occurrence.reference, occurrence.wrong_token = Reference(reference, 0.5), token
    occurrence.met = ("a preemption",)
    entry = Entry.described_by(occurrence, 1)
    entry.add_example(occurrence)
    return entry.finding.examples[0]


def corrupted(reference, wrong, token=None):
    record, finding = records.passing(3), records.bad_json(at=1)
    finding.examples = [example(reference, wrong, token)]
    record.findings = [replace(finding, code="corruption")]
    return record


def page(record, folder):
    return "".join(html.render(record, summarize(record), folder))


def test_rows_are_marked_past_the_limit_and_not_compared_after_a_token_that_differs():
    reference, wrong = reply("The", " code", "\n", "48", "21"), reply("The", (" code", -0.4), ("\n", -1.1), "77", "21")
    scores = tokens.scores(example(reference, wrong), 40)
    rows = scores.rows
    assert [row.other for row in rows] == ["The", " code", "\n", "48", "21"]
    assert [tokens.visible(row.token) for row in rows] == ["The", "␣code", "↵", "77", "21"]
    assert [(row.is_past_limit, row.is_marked) for row in rows[1:4]] == [(False, False), (True, False), (True, True)]
    assert (scores.bar(rows[2]), rows[4].shift) == (2 * tokens.LIMIT_AT, None)


def test_the_largest_shift_of_a_long_reply_stays_in_view():
    wrong = reply(*["a"] * 90, ("a", -2), *["a"] * 20)
    rows = tokens.scores(example(reply(*["a"] * 111), wrong), 10).rows
    assert (len(rows), [row.position for row in rows if row.is_past_limit]) == (10, [91])


def test_without_logprobs_the_first_difference_is_marked(tmp_path):
    reference, wrong = reply("It is 4821"), reply("It is 4899")
    wrong.reply.first.logprobs = []
    text = page(corrupted(reference, wrong), tmp_path)
    assert "It is 48<mark>21</mark>" in text and "It is 48<mark>99</mark>" in text and 'class="tokens"' not in text


def test_a_token_stays_text(tmp_path):
    text = page(corrupted(reply("<img/src=x>", "a"), reply(("<img/src=x>", -2), "\x1b[31m")), tmp_path)
    assert "<code>&lt;img/src=x&gt;</code>" in text and "<img/src" not in text and "\x1b" not in text


def test_a_secret_that_is_spelled_out_in_tokens_is_redacted():
    redactor, pieces = Redactor({"sk-abcd-0123-wxyz": "${KEY}"}), ("sk-", "abcd", "-01", "23-", "wxyz")
    (finding,) = corrupted(reply("Key ", *pieces), reply("No key")).findings
    assert not any(piece in redactor.encode(finding.examples[0].reference).decode() for piece in pieces)
    assert redactor.data(finding).examples[0].exchange.reply.first.logprobs


def test_a_secret_is_not_spelled_by_the_scores_around_a_wrong_token():
    texts = ["Key ", "sk-", "abcd", "-01", "23-", "wxyz"]
    (finding,) = corrupted(scoring(*texts), reply(*texts), wrong_at(3, texts)).findings
    stored = Redactor({"sk-abcd-0123-wxyz": "${KEY}"}).encode(finding).decode()
    assert "abcd" not in stored and "wxyz" not in stored


THINKS = ["<think>", "The", " sum", "\n\n", "The", " end", "</think>", "\n\n", "The", " sum"]
THOUGHT = Choice("The sum", "The sum\n\nThe end")
CALLS = ["4", "<tool_call>", '{"name": "', "add", '", "arguments": ', '{"a": ', "4", ', "b": ', "4", "}", "}"]
CALLED = Choice("4", calls=[Call("id", "add", '{"a": 4, "b": 4}')])


@pytest.mark.parametrize(
    ("texts", "choice", "position", "expected"),
    [
        (["a", " cat", " a", " cat"], Choice("a cat a cat"), 3, ("Content", "a cat a", " cat")),
        ([" Hi", " Hi"], Choice("Hi Hi"), 0, ("Content", "", "Hi")),
        (THINKS, THOUGHT, 1, ("Reasoning", "", "The")),
        (THINKS, THOUGHT, 4, ("Reasoning", "The sum\n\n", "The")),
        (THINKS, THOUGHT, 8, ("Content", "", "The")),
        (THINKS, THOUGHT, 6, ("Generated tokens", "<think>The sum\n\nThe end", "</think>")),
        (CALLS, CALLED, 3, ("Tool called", "", "add")),
        (CALLS, CALLED, 8, ("Its arguments", '{"a": 4, "b": ', "4")),
        ([" again"] * 4000, Choice(" again" * 4000), 2000, ("Content", " again" * 2000, " again")),
    ],
    ids=["repeated", "trimmed", "reasoning", "later", "after reasoning", "tag", "name", "arguments", "long loop"],
)
def test_the_wrong_token_is_marked_at_its_own_place(texts, choice, position, expected):
    wrong = replace(reply(), reply=Reply(choices={0: choice}))
    shown = evidence.shown(example(scoring(*texts), wrong, wrong_at(position, texts)), 10**6)
    assert [(part.label, part.before, part.mark) for part in shown.reply if part.mark] == [expected]


def test_every_report_shows_the_token_its_scores_and_what_it_met(tmp_path):
    texts = ["a", " cat", " a", " cat", "."]
    record = corrupted(scoring(*texts), reply(*texts), wrong_at(3, texts))
    summary, printed, shown = summarize(record), io.StringIO(), page(record, tmp_path)
    terminal.print_summary(Console(file=printed), summary, tmp_path)
    for text in (printed.getvalue(), markdown.render(summary, tmp_path)):
        assert "a cat a» cat«." in text and "a preemption" in text
        assert "»␣cat« -0.250 -7.500 ␣better -0.125 7.250 past the limit" in " ".join(text.split())
    assert "a cat a<mark> cat</mark>." in shown and "-7.500" in shown and "had met a preemption" in shown
    assert "discarded" not in shown and shown.count('class="tokens"') == 1


def test_a_wrong_scoring_request_shows_its_scores_and_not_its_ids(tmp_path):
    texts = ["a", " cat", "."]
    shown = page(corrupted(scoring(*texts), scoring(*texts), wrong_at(1, texts)), tmp_path)
    assert "a<mark> cat</mark>." in shown and "4,996 more ids" in shown
    assert "discarded" not in shown and "70010" not in shown


def test_a_constrained_reply_is_not_held_to_the_limit_beside_its_scoring():
    wrong = reply("a", "b")
    wrong.op = Op({"messages": [], "response_format": {"type": "json_object"}})
    scores = tokens.scores(example(scoring("a", "b"), wrong, wrong_at(1, ["a", "b"])), 40)
    assert not any(row.is_past_limit for row in scores.rows) and "constrained" in scores.legend


def marks(reference, wrong):
    return [(text.before, text.mark) for text in tokens.differences(example(reference, wrong), 1000)]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("one three", [("one t", "wo␣three"), ("one t", "hree")]),
        ("one two", [("one two", "␣three"), ("one two", "(it ends here)")]),
        ("two three", [("", "one␣two␣thre"), ("", "two␣three")]),
        ("one two three", []),
    ],
)
def test_lost_text_is_marked_beside_what_the_tokens_spell(content, expected):
    assert marks(scoring("one", " two", " three"), reply(content)) == expected


def test_a_call_an_ending_or_a_count_that_differs_is_marked():
    reference, called, ended = reply("a"), reply("a"), reply("a")
    called.reply.first.calls = [Call("id", "add", "{}")]
    assert marks(reference, called) == [("a", "(it ends here)"), ("a", "↵add↵{}")]
    ended.reply.first.finish, ended.row.tokens = "stop", 2
    assert [mark for _, mark in marks(reference, ended)] == [
        "finish reason: length, output tokens: 1",
        "finish reason: stop, output tokens: 2",
    ]
