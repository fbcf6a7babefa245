"""A reply beside its reference."""

from msgspec.structs import replace
from report import records

from loadchaos.data.exchange import Choice, Logprob
from loadchaos.data.finding import Reference
from loadchaos.data.redact import Redactor
from loadchaos.report import html, tokens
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


def corrupted(reference, wrong):
    record, finding = records.passing(3), records.bad_json(at=1)
    finding.examples = [replace(finding.examples[0], exchange=wrong, reference=Reference(reference, 0.5))]
    record.findings = [replace(finding, code="corruption")]
    return record


def page(record, folder):
    return "".join(html.render(record, summarize(record), folder))


def test_rows_are_marked_past_the_limit_and_not_compared_after_a_token_that_differs():
    reference, wrong = reply("The", " code", "\n", "48", "21"), reply("The", (" code", -0.4), ("\n", -1.1), "77", "21")
    rows = tokens.rows(Reference(reference, 0.5), wrong, 40)
    assert [row.reply[0] for row in rows] == ["The", "␣code", "↵", "77", "21"]
    assert [(row.is_past_limit, row.differs) for row in rows[1:4]] == [(False, False), (True, False), (True, True)]
    assert (rows[2].bar, rows[4].shift) == (2 * tokens.LIMIT_AT, None)


def test_the_largest_shift_of_a_long_reply_stays_in_view():
    wrong = reply(*["a"] * 90, ("a", -2), *["a"] * 20)
    rows = tokens.rows(Reference(reply(*["a"] * 111), 0.5), wrong, 10)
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
