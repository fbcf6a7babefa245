"""Responses that no server should send."""

import gc
import gzip
import threading
import weakref

import pytest
from apis.replies import chunk, event
from drive.servers import CHAT, STREAM, WAIT_S, group_of, in_process, rows, run, send

from loadchaos.data.op import Cue, Op

OK = b"HTTP/1.1 200 OK\r\nConnection: close\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"


def framed(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def endless(start, piece):
    def respond(request):
        request.send(start)
        for _ in range(100_000):
            request.send(piece)

    return respond


def raw(data):
    return lambda request: request.send(data)


HOSTILE = {
    "nothing": raw(b""),
    "not-http": raw(b"\x00\xffSSH-2.0\r\n\r\n"),
    "odd-status": raw(b"HTTP/1.1 999 \xff\r\nConnection: close\r\nRetry-After: nan\r\nX-Request-Id: \xff\r\n\r\n\xff"),
    "no-content": raw(b"HTTP/1.1 204 OK\r\nConnection: close\r\n\r\n"),
    "upgrade": raw(b"HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\nhello"),
    "bad-length": raw(OK + b"Content-Length: -5\r\n\r\n"),
    "short-body": raw(OK + b"Content-Length: 999\r\n\r\n{"),
    "bad-chunk": raw(CHUNKED + framed(chunk(content="a")) + b"zz\r\n"),
    "bad-gzip": raw(OK + b"Content-Encoding: gzip\r\n\r\nplain"),
    "bad-brotli": raw(OK + b"Content-Encoding: br\r\n\r\nplain"),
    "gzip-bomb": raw(OK + b"Content-Encoding: gzip\r\n\r\n" + gzip.compress(b"x" * (8 << 20))),
    "page": raw(OK + b"\r\n<html>Sign in</html>"),
    "deep": raw(OK + b"\r\ndata: " + b"[" * 100_000 + b"\n\n"),
    "wrong-types": raw(OK + b"\r\n" + event({"choices": {"delta": 1}})),
    "endless-header": endless(OK + b"X: ", b"x" * 4096),
    "endless-line": endless(OK + b"\r\ndata: ", b"x" * 4096),
    "endless-stream": endless(OK + b"\r\n", chunk(content="more ")),
    "endless-error": endless(b"HTTP/1.1 500 X\r\n\r\n", b"x" * 4096),
}


def test_each_is_a_failure_with_a_finding_and_the_worker_lives(serve, tmp_path):
    server = serve(lambda request: HOSTILE[request.name.partition("_")[0]](request))
    bodies = {"stream": STREAM, "whole": CHAT}
    steps = [{"name": f"{name}_{how}", "body": body} for name in HOSTILE for how, body in bodies.items()]
    summary = run(server.url, tmp_path, scripts=[{"steps": steps}])
    assert (summary.state, summary.verdict) == ("finished", "fail")
    seen = {name: (row["outcome"], row["flagged"]) for name, row in rows(tmp_path).items()}
    assert seen == {step["name"]: ("failed", 1) for step in steps}
    assert {finding.code for finding in summary.findings} == {"protocol", "runaway", "server-error", "stream-cut"}


def after_first_token(serve, last_words, **op):
    """The exchange with a server that says this once its first token has been read, and closes."""
    read = threading.Event()

    def load(request):
        request.send(CHUNKED + framed(chunk(content="one ")))
        read.wait(WAIT_S)
        request.send(last_words)

    async def work(open_requests):
        group = group_of(open_requests, Op(STREAM, **op))
        group.requests[""].when("token", 1, read.set)
        return (await group.run())[0]

    return in_process(serve(load).url, work)


LAST_ERROR = framed(event({"error": {"message": "the engine died", "code": 500}}))


@pytest.mark.parametrize("read", ["promptly", "slowly"])
def test_the_last_error_frame_before_a_cut_is_kept(serve, read):
    exchange = after_first_token(serve, LAST_ERROR, read=read)
    assert (exchange.ending, exchange.reply.error.message) == ("cut", "the engine died")


def test_it_is_kept_when_it_comes_with_the_headers(serve):
    exchange = send(serve(raw(CHUNKED + framed(chunk(content="one ")) + LAST_ERROR)).url, Op(STREAM))
    assert (exchange.ending, exchange.row.chunks, exchange.reply.error.message) == ("cut", 1, "the engine died")


def test_broken_framing_in_mid_stream_ends_the_request(serve):
    exchange = after_first_token(serve, b"zz\r\n")
    assert (exchange.ending, exchange.row.outcome, exchange.reply.first.content) == ("cut", "failed", "one ")


@pytest.mark.parametrize("read", ["promptly", "slowly"])
@pytest.mark.parametrize("encoding", ["gzip", "identity"])
def test_a_reply_larger_than_the_readers_buffer_comes_whole(serve, encoding, read, monkeypatch):
    monkeypatch.setattr("loadchaos.drive.request._SLOW_READ_S", 0.001)
    body = chunk(content="x" * 999 + " ") * 3000 + chunk("stop")
    body = gzip.compress(body) if encoding == "gzip" else body
    server = serve(lambda request: request.reply(body, headers={"Content-Encoding": encoding}))
    exchange = send(server.url, Op(STREAM | {"max_tokens": 3000}, read=read))
    assert (exchange.row.outcome, exchange.row.chunks) == ("completed", 3000)


@pytest.mark.parametrize("ending", ["whole", "cut", "flood", "left"])
def test_a_request_that_has_ended_is_not_kept(serve, ending):
    read = threading.Event()

    def load(request):
        request.send(CHUNKED + framed(chunk(content="one ")))
        read.wait(WAIT_S)
        if ending == "flood":
            endless(b"", framed(chunk(content="more ")))(request)
        elif ending == "left":
            request.hold()
        elif ending == "whole":
            request.send(framed(chunk("stop")) + framed(b""))

    async def work(open_requests):
        group = group_of(open_requests, Op(STREAM, leave=Cue("token") if ending == "left" else None))
        group.requests[""].when("token", 1, read.set)
        return weakref.ref(group.requests[""]), (await group.run())[0].ending

    kept, ended = in_process(serve(load).url, work)
    gc.collect()
    assert (ended, kept()) == (ending, None)
