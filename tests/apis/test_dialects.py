import json

import pytest
from apis.replies import WHOLE, chunk, read

from loadchaos.apis import errors

NOW = 1_700_000_000  # Tue, 14 Nov 2023 22:13:20 GMT
PARTS = [
    {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
    {"type": "text", "text": "One, "},
    {"type": "image_url", "image_url": {"url": "data:"}},
    {"type": "text", "text": "two"},
]


def test_content_may_be_a_list_of_parts():
    whole = json.dumps({"choices": [{"message": {"content": PARTS}, "finish_reason": "stop"}]}).encode()
    for reply in (read([whole], WHOLE).reply, read([chunk(content=[part]) for part in PARTS]).reply):
        assert (reply.first.content, reply.first.reasoning, reply.flaws) == ("One, two", "Hm.", [])


def test_a_part_whose_text_is_no_string_is_a_flaw():
    assert read([chunk(content=[{"type": "text", "text": 1}])]).reply.flaws[0].kind == "wrong-type"


def test_a_refusal_is_output():
    exchange = read([chunk(refusal="I will "), chunk(content=[{"type": "refusal", "refusal": "not."}]), chunk("stop")])
    assert (exchange.reply.first.refusal, exchange.reply.first.content, exchange.row.chunks) == ("I will not.", "", 2)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({}, 0),
        ({"Retry-After": " 1.5"}, 1.5),
        ({"retry-after": "Tue, 14 Nov 2023 22:13:50 GMT"}, 30),
        ({"Retry-After": "Tue Nov 14 22:13:50 2023"}, 30),
        ({"Retry-After": "Tue, 14 Nov 2023 22:00:00 GMT"}, 0),
        ({"Retry-After": "Tue, 14 Nov 2023 22:00:05 GMT", "Date": "Tue, 14 Nov 2023 22:00:00 GMT"}, 5),
        ({"Retry-After": "1", "retry-after-ms": "250"}, 0.25),
        ({"Retry-After": "2", "retry-after-ms": "soon"}, 2),
        *(({"Retry-After": text}, 0) for text in ("-1", "nan", "inf", "soon", "", "9" * 400)),
    ],
)
def test_retry_after(headers, seconds):
    assert errors.retry_after_s(headers, NOW) == seconds
