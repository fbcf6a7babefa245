import json
from urllib.parse import quote, quote_plus

import pytest

from loadchaos.data.exchange import clip
from loadchaos.data.op import Op
from loadchaos.data.redact import Redactor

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
