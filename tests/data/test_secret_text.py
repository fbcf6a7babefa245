"""Each form in which a known secret may come back, and the ordinary text that must stay as it is."""

import html
import json
import textwrap
from base64 import b64encode
from urllib.parse import quote

import pytest

from loadchaos.data.op import Op
from loadchaos.data.redact import Redactor

SECRET = "Zq81<vé'Lm&04/XkT7pW3nRb+Yd"
FORMS = {
    "html": html.escape(SECRET),
    "go's json": json.dumps(SECRET)[1:-1].replace("<", "\\u003c").replace("&", "\\u0026"),
    "json in json": json.dumps(json.dumps(SECRET)[1:-1])[1:-1],
    "bytes": repr(SECRET.encode())[2:-1],
    "lower-case percents": quote(SECRET, safe="")
    .replace("%3C", "%3c")
    .replace("%C3%A9", "%c3%a9")
    .replace("%2F", "%2f")
    .replace("%2B", "%2b"),
}


@pytest.mark.parametrize("form", FORMS)
def test_an_escaped_secret(form):
    assert Redactor({SECRET: "${KEY}"}).text(f"bad key {FORMS[form]}, sorry") == "bad key ${KEY}, sorry"


@pytest.mark.parametrize("user", ["a", "me", "you"])
def test_a_password_inside_basic_credentials_of_any_user(user):
    basic = b64encode(f"{user}:{SECRET}".encode()).decode()
    before, after = Redactor({SECRET: "${KEY}"}).text(basic).split("${KEY}")
    assert len(before) <= 6 and len(after) <= 3


@pytest.mark.parametrize("secret", ["sk-Kq7vWx2nJhtrPl9dYcfgRs4aUeoi0123", "made-up-value-for-a-test"])
def test_a_secret_that_a_terminal_wrapped(secret):
    redactor = Redactor({secret: "${KEY}"})
    for margin in "", "    ", "│ ":
        lines = [margin + line for line in textwrap.wrap(secret, 12, break_on_hyphens=False)]
        for shown in redactor.text("\n".join(lines)), "\n".join(map(redactor.text, lines)):
            assert shown == "\n".join(margin + "${KEY}" for _ in lines)


def test_a_secret_that_the_server_cut_with_no_ellipsis():
    redactor = Redactor({"sk-Kq7vWx2nJhtrPl9dYcfg": "${KEY}"})
    assert redactor.text('{"message": "bad key sk-Kq7vWx2nJh"}') == '{"message": "bad key ${KEY}"}'


def test_a_name_that_starts_like_a_key_stays():
    assert (
        Redactor({"llama-3-8b-Kq7vWx2n": "${KEY}"}).text("no llama-3-8b-instruct here") == "no llama-3-8b-instruct here"
    )


@pytest.mark.parametrize("secret", ["x", "test", "EMPTY", "1234"])
@pytest.mark.parametrize(
    "place",
    [
        "Authorization: Bearer @@",
        "{'x-api-key': '@@', 'host': 'h'}",
        '{\\"api_key\\": \\"@@\\"}',
        "[(b'x-api-key', b'@@')]",
        "non-default args: api_key=['@@'], port=1",
        "serve --api-key key-1 @@ --port 1",
        "sshpass -p@@ ssh h",
        "curl -u me:@@ h",
        "GET http://me:@@@h/v1",
        "GET /v1/models?a=b&key=@@&c=d",
        "Incorrect API key provided: @@.",
    ],
)
def test_a_short_key_goes_where_it_stands_as_a_credential(place, secret):
    redactor, prose = Redactor({secret: "${KEY}"}), f"A line with {secret} in it.\n"
    text, hidden = (prose + place.replace("@@", word, 1) for word in (secret, "${KEY}"))
    assert redactor.text(text) == hidden
    assert json.loads(redactor.encode([text])) == [hidden]


@pytest.mark.parametrize("key", ["test", 12345678])
def test_a_field_that_is_named_like_a_secret(key):
    op = Op({"api_key": key, "user": key}, headers={"Authorization": f"Bearer {key}"})
    stored = json.loads(Redactor({str(key): "${KEY}"}).encode(op))
    assert (stored["body"], stored["headers"]) == (
        {"api_key": "${KEY}", "user": key},
        {"Authorization": "Bearer ${KEY}"},
    )


def test_thousands_of_keys_that_look_alike():
    keys = {
        f"tenant-{group:04}-{number:04}": f"${{KEY_{group}_{number}}}" for group in range(50) for number in range(50)
    }
    redactor, op = Redactor(keys), Op({"api_key": "tenant-0031-0047", "user": "was tenant-0049-0049."})
    assert json.loads(redactor.encode(op))["body"] == {"api_key": "${KEY_31_47}", "user": "was ${KEY_49_49}."}
    assert redactor.restore(redactor.data(op)) == op


@pytest.mark.parametrize("key", ["completed", "123456"])
def test_finished_output_keeps_its_syntax(key):
    document = json.dumps({"completed": 123456, "launch": f"serve --api-key {key}"})
    assert json.loads(Redactor({key: "${KEY}"}).output(document)) == {
        "completed": 123456,
        "launch": "serve --api-key ${KEY}",
    }


@pytest.mark.parametrize("width", [14, 17, 24, 28])
def test_a_wrapped_secret_leaves_no_letter(width):
    secret = "Abcdefg8Kq7vWx2nJhtrPlainword"
    for start in range(width):
        lines = textwrap.wrap("." * start + secret + ".", width)
        stored = json.loads(Redactor({secret: "${K}"}).encode("\n  ".join(lines)))
        assert not stored.replace("${K}", "").strip(". \n"), stored


@pytest.mark.parametrize("piece", ["KqvWxnJ", "dYcfgAb"])
def test_a_few_random_letters_of_a_secret(piece):
    assert Redactor({"KqvWxnJhtrPldYcfgAb": "${KEY}"}).text(f"bad key {piece} today") == "bad key ${KEY} today"
