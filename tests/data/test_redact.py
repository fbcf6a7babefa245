import json
from contextlib import closing
from urllib.parse import quote, quote_plus

import pytest

from loadchaos.data import events
from loadchaos.data.exchange import Row, clip
from loadchaos.data.finding import SentOp
from loadchaos.data.op import Op
from loadchaos.data.redact import Redactor
from loadchaos.store.database import Database, read_history

SECRET = 'sk-Zq81/vé"Lm+04 XkT7'
REDACTOR = Redactor({SECRET: "${KEY}", "EMPTY": "${SHORT}"})


@pytest.mark.parametrize(
    "spelling",
    [
        SECRET,
        quote(SECRET),
        quote(SECRET, safe=""),
        quote_plus(SECRET),
        json.dumps(SECRET)[1:-1],
        json.dumps(SECRET, ensure_ascii=False)[1:-1],
        json.dumps(SECRET)[1:-1].replace("/", "\\/"),
    ],
)
def test_each_spelling_is_replaced(spelling):
    assert REDACTOR.text(f"bad key {spelling}, twice: {spelling}") == "bad key ${KEY}, twice: ${KEY}"


def test_an_excerpt_that_ends_or_starts_inside_a_secret():
    for kept in range(6, len(SECRET)):
        assert REDACTOR.text(clip(f"{SECRET} and more", kept + 1)) == "${KEY}…"
        assert REDACTOR.text(f"…{SECRET[-kept:]} and more") == "…${KEY} and more"


def test_a_short_key_is_an_ordinary_word():
    assert REDACTOR.text("EMPTY") == "EMPTY"


def test_a_secret_that_holds_another_goes_whole():
    assert Redactor({"abcdef": "${A}", "abcdef-ghi": "${B}"}).text("abcdef-ghi abcdef") == "${B} ${A}"


def test_a_stored_request_can_be_sent_again():
    op = Op({"user": [{"id": SECRET}], "n": 2}, headers={"X-Key": f"Bearer {SECRET}"}, tags=("plain",))
    stored = REDACTOR.data(op)
    assert (stored.body["user"], stored.headers) == ([{"id": "${KEY}"}], {"X-Key": "Bearer ${KEY}"})
    assert REDACTOR.restore(stored) == op


TOOL = {"name": "save", "parameters": {"type": "object", "required": ["a"]}}
ORDINARY = Op(
    {"messages": [{"content": "A name is required"}], "tools": [TOOL], "tool_choice": "required", "stream": True},
    tags=("tool-required",),
)


@pytest.mark.parametrize(
    "secret",
    ["sk-no-key-required", "required-0123", "not-completed", "completed", "stream", "Finished", "messages", "quired"],
)
def test_a_secret_that_shares_a_piece_with_ordinary_words_changes_none_of_them(secret, tmp_path):
    redactor, row = Redactor({secret: "${KEY}"}), Row("1.0.a", 1, "chat", 0, 0, outcome="completed")
    history = [events.Sent(0, ORDINARY, row), events.Ended(1, row), events.Finished(2, reason=f"bad key {secret}")]
    with closing(Database(tmp_path, redactor, exchange_bytes=10**6)) as database:
        database.add_events(history)
        database.commit()
    assert list(read_history(tmp_path)) == [*history[:2], events.Finished(2, reason="bad key ${KEY}")]
    assert redactor.data(SentOp(ORDINARY, row)) == SentOp(ORDINARY, row)


def test_a_plain_word_is_hidden_where_it_is_named_as_a_secret():
    op = Op({"api_key": "sesame"}, headers={"X-Api-Key": "sesame"})
    assert "sesame" not in repr(Redactor({"sesame": "${KEY}"}).data(op))


def test_a_text_that_breaks_off_inside_a_secret():
    assert REDACTOR.text(f"{SECRET[-9:]} and {SECRET[:9]}") == "${KEY} and ${KEY}"


def test_a_secret_as_a_key_is_hidden_in_the_history_and_its_parts(tmp_path):
    op = Op({SECRET: 1, "tools": [{SECRET: "long " * 200}]}, headers={SECRET: "1"})
    with closing(Database(tmp_path, REDACTOR, exchange_bytes=10**6)) as database:
        database.add_events([events.Sent(0, op, Row("1.0.a", 1, "chat", 0, 0), size=2000)])
        database.commit()
    (stored,) = read_history(tmp_path)
    assert "Zq81" not in repr([stored, REDACTOR.data(op)])
    assert REDACTOR.restore(stored.op) == op
