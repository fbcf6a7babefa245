"""What a request costs to prefill, and the patience that follows from it."""

import sqlite3

import msgspec
import pytest
from judge.histories import BASELINE, asked, ended, exchange, judge_of, request, sent
from msgspec.structs import replace

from loadchaos import apis
from loadchaos.apis.cost import MEDIA_TOKENS, cost_of
from loadchaos.apis.promises import Tool
from loadchaos.apis.request import Part, Request, Turn, user
from loadchaos.data import events, questions
from loadchaos.data.exchange import Row
from loadchaos.data.op import Op
from loadchaos.data.profile import Patience
from loadchaos.data.record import FORMAT
from loadchaos.data.redact import Redactor
from loadchaos.drive.meter import Meter
from loadchaos.judge.patience import Allowance
from loadchaos.store import event_log
from loadchaos.store.upgrades import format2

MEGABYTE = Part("image", "data:image/png;base64," + "A" * 1_000_000)
PICTURES = apis.encode(Request(turns=[user("Compare them.", *[MEGABYTE] * 4)], streamed=True, max_tokens=16))
BOOK = apis.encode(Request(turns=[user("word " * 80_000)], streamed=True, max_tokens=16))
SERVER = replace(BASELINE, prefill_s=0.001)


@pytest.mark.parametrize("api", apis.CONVERSING)
@pytest.mark.parametrize("kind", MEDIA_TOKENS)
@pytest.mark.parametrize("url", ["https://example.com/a", "data:audio/wav;base64," + "A" * 99_999], ids=["url", "data"])
def test_media_costs_the_same_whatever_its_bytes_and_wherever_it_is(api, kind, url):
    media = Part(kind, url)
    op = apis.encode(Request(turns=[user("Look.", media), Turn("tool", (media,), result_of="a")]), api)
    assert 0 < cost_of(op) - 2 * MEDIA_TOKENS[kind] < 100


@pytest.mark.parametrize("api", apis.CONVERSING)
def test_text_and_tools_cost_by_their_size(api):
    op = apis.encode(Request(turns=[user("a" * 4000, MEGABYTE)], tools=[Tool("f", description="b" * 4000)]), api)
    assert 2000 < cost_of(op) - MEDIA_TOKENS["image"] < 2100


def test_a_document_that_is_written_out_costs_as_text():
    document = {"type": "document", "source": {"type": "text", "data": "a" * 400_000}}
    assert cost_of(Op({"messages": [{"role": "user", "content": [document]}]}, api="messages")) > 100_000


@pytest.mark.parametrize("messages", ["x", [7, None, {"content": 5}, {"content": [[], {"type": {}}]}]])
def test_a_malformed_body_costs_by_its_size(messages):
    assert cost_of(Op({"messages": messages}), 400) == 100


def test_half_a_prompt_costs_about_half():
    for op in PICTURES, BOOK:
        assert cost_of(apis.halved(op)) == pytest.approx(cost_of(op) / 2, rel=0.02)


def as_a_worker_sends(made):
    meter = Meter(0)
    meter.start(
        made.op, replace(made.row, end=None, first=None, outcome="open"), len(msgspec.json.encode(made.op.body))
    )
    return meter.batch.events


def is_asked_about_a_stream_beside(op, at):
    """The stream stands still from 1.2 s on, while the other request waits for its first token."""
    stream = exchange(1, 9999)
    snapshot = events.Snapshot(at, "w", [events.Headway(stream.row.key, 1.1, 1.2, 5)])
    served = [*request(at - 0.5, at), events.Flowed(at, at)]
    judge = judge_of(sent(stream), as_a_worker_sends(exchange(1, 9999, op=op)), snapshot, served, baseline=SERVER)
    return any(silence.key == stream.row.key for question in asked(judge, at) for silence in question.silences)


def test_a_stream_that_stalls_beside_four_large_images_is_found_in_the_usual_time():
    assert is_asked_about_a_stream_beside(PICTURES, 25)


def test_a_long_text_still_gets_its_time():
    assert not is_asked_about_a_stream_beside(BOOK, 290)
    assert is_asked_about_a_stream_beside(BOOK, 320)


def test_a_probe_is_waited_for_by_its_tokens():
    allowance = Allowance(Patience(), SERVER)
    assert allowance.whole_reply_s(PICTURES) < 60 < 300 < allowance.whole_reply_s(BOOK)


@pytest.mark.parametrize(("counted", "suspects"), [(0, 1), (30_000, 0)])
def test_a_standstill_after_large_images_is_explained_only_by_their_tokens(counted, suspects):
    stream, pictures = exchange(0.1, 29), exchange(1, 20, op=PICTURES, first=20)
    history = [sent(stream), events.Flowed(1, 1), *as_a_worker_sends(pictures)]
    pictures.row.prompt_tokens = counted
    history += [events.Flowed(20, 20), ended(pictures), ended(stream)]
    judge = judge_of(history, events.LoadEnded(29), baseline=SERVER)
    found = [question for question in asked(judge, 30) if isinstance(question, questions.DoesItFreezeOthers)]
    assert [question.suspect.op for question in found] == [PICTURES] * suspects


@pytest.mark.parametrize(("room_bytes", "expected"), [(10**8, 4 * MEDIA_TOKENS["image"]), (0, 1_000_000)])
def test_a_history_without_costs_gets_them_as_it_is_read(room_bytes, expected):
    connection = sqlite3.connect(":memory:")
    connection.executescript(event_log.SCHEMA + "CREATE TABLE history_size (chunks, parts);")
    stored = events.Sent(0, PICTURES, Row("1.0.a", 1, "chat", 0, 0), len(msgspec.json.encode(PICTURES.body)))
    event_log.EventWriter(connection, Redactor({}), room_bytes).write([stored])
    (read,) = format2.with_costs(event_log.read_events(connection, FORMAT))
    connection.close()
    assert read.cost == pytest.approx(expected, abs=200)
