"""Clients that leave, and scripts, as the server sees them."""

import asyncio
import errno
import threading

import pytest
from apis.replies import DONE, chunk
from drive.servers import CHAT, STREAM, WAIT_S, assert_clean, group_of, in_process, rows, run, send

from loadchaos.data.op import Cue, Op
from loadchaos.drive.http import is_local


def test_the_server_sees_each_stage_and_each_way_of_leaving(serve, tmp_path):
    def load(request):
        stage = request.name.split("-")[0]
        if stage == "witness":
            # Its end is the cue for a client that has had no output, so that client cannot leave too early.
            server.seen(request.name.removeprefix("witness-")).holding.wait(WAIT_S)
            return request.answer()
        if stage != "reply":
            request.start()
            request.send(chunk(role="assistant"))
        if stage in ("stream", "tool"):
            request.send(chunk(content="one ") + chunk(content="two "))
        if stage == "tool":
            request.send(chunk(tool_calls=[{"index": 0, "function": {"name": "f", "arguments": '{"a'}}]))
        return request.hold()

    cues = {"upload": {"event": "upload"}, "stream": {"event": "token", "count": 2}, "tool": {"event": "tool"}}
    chunks = {"upload": 0, "waiting": 0, "reply": 0, "stream": 2, "tool": 3}
    cases, steps = {f"{stage}-{how}": (stage, how) for stage in chunks for how in ("fin", "rst")}, []
    for name, (stage, how) in cases.items():
        leave = cues.get(stage, {"event": "end", "of": f"witness-{name}"})
        steps.append({"name": name, "how": how, "leave": leave, "body": CHAT if stage == "reply" else STREAM})
        steps += [] if stage in cues else [{"name": f"witness-{name}", "body": CHAT}]
    server = serve(load)
    summary = run(server.url, tmp_path, scripts=[{"steps": steps}])
    recorded = rows(tmp_path)
    for name, (stage, how) in cases.items():
        row = recorded[name]
        assert (row["outcome"], row["left"], row["chunks"]) == ("cancelled", stage, chunks[stage]), name
        assert (server.departure(name), server.seen(name).body is None) == (how, stage == "upload"), name
    assert summary.cancels == dict.fromkeys(chunks, 2)
    assert_clean(summary)


def test_random_cancels_reach_the_server_and_are_never_failures(serve, tmp_path):
    def load(request):
        if request.body.get("stream"):
            request.start()
            request.send(b"".join(chunk(content=f"{n} ") for n in range(8)))
        request.hold()

    server = serve(load)
    workloads = [{"kind": "chat", "max_tokens": 8, "stream": 0.7}]
    keys = {"load": {"requests": 30, "concurrency": 10}, "chaos": {"cancel": 1}, "workloads": workloads}
    summary = run(server.url, tmp_path, **keys)
    assert (summary.requests.sent, summary.requests.cancelled) == (30, 30)
    assert {"reply", "stream"} <= set(summary.cancels)
    assert all(request.gone.wait(WAIT_S) for request in server.loads)
    assert {request.left for request in server.loads} >= {"fin", "rst"}
    assert_clean(summary)


def test_a_half_closed_client_still_reads(serve, monkeypatch):
    def load(request):
        request.start()
        request.send(chunk(content="before "))
        request.hold()
        request.send(chunk("stop", content="after") + DONE)

    monkeypatch.setattr("loadchaos.drive.request._HALF_CLOSED_S", WAIT_S)
    server = serve(load)
    exchange = send(server.url, Op(STREAM, name="a", leave=Cue("token"), how="half-close"))
    assert (server.departure("a"), exchange.row.outcome) == ("fin", "cancelled")
    assert exchange.reply.first.content == "before after"


def test_a_client_that_does_not_read_blocks_the_server(serve):
    blocked = threading.Event()

    def load(request):
        if request.name == "witness":
            blocked.wait(WAIT_S)
            return request.answer()
        request.start()
        request.connection.settimeout(0.2)
        try:
            for _ in range(1024):
                request.send(b":" + b" " * 65536 + b"\n\n")
        except TimeoutError:
            blocked.set()
        request.connection.settimeout(WAIT_S)
        return request.hold()

    server = serve(load)
    ops = Op(STREAM, name="deaf", read="never", leave=Cue("end", of="witness"), how="rst"), Op(CHAT, name="witness")
    deaf, _ = in_process(server.url, lambda open_requests: group_of(open_requests, *ops).run())
    assert (blocked.is_set(), server.departure("deaf"), deaf.row.outcome, deaf.raw) == (True, "rst", "cancelled", "")


def test_a_slow_reader_gets_the_whole_reply(serve):
    def load(request):
        request.start()
        request.send(request.healthy_body())

    exchange = send(serve(load).url, Op(STREAM, read="slowly"))
    assert (exchange.row.outcome, exchange.reply.first.content) == ("completed", "one two three")


def test_steps_start_on_their_cues(serve, tmp_path):
    def load(request):
        if request.name != "lead":
            return request.answer()
        # It goes on only when the step that waits for it has come, so a cue that is missed stops the script.
        for name, piece in [("at-start", None), ("at-headers", b""), ("at-first", "a "), ("at-third", "b c ")]:
            if piece == b"":
                order.append("headers")
                request.start()
            elif piece:
                order.append(piece)
                request.send(b"".join(chunk(content=f"{word} ") for word in piece.split()))
            server.seen(name)
            order.append(sorted(each.name for each in server.loads if each.name not in ("lead", "at-time")))
        return request.send(chunk("stop") + DONE)

    order, server = [], serve(load)
    starts = {
        "at-start": {"event": "sent", "of": "lead"},
        "at-headers": {"event": "headers", "of": "lead"},
        "at-first": {"event": "token", "of": "lead"},
        "at-third": {"event": "token", "of": "lead", "count": 3},
        "at-end": {"event": "end", "of": "lead", "delay": "100ms"},
        "at-never": {"event": "token", "of": "lead", "count": 99},
        "at-time": "200ms",
    }
    steps = [{"name": "lead", "body": STREAM}, *({"name": n, "start": cue, "body": CHAT} for n, cue in starts.items())]
    assert_clean(run(server.url, tmp_path, scripts=[{"steps": steps}]))
    assert order[::2] == [sorted(list(starts)[:count]) for count in (1, 2, 3, 4)]
    recorded = rows(tmp_path)
    lead = recorded["lead"]
    # Only "not before" can be promised on a busy machine. The event loop's clock is a millisecond coarse.
    assert recorded["at-time"]["sent"] > lead["planned"] + 0.19
    assert recorded["at-end"]["sent"] > lead["end"] + 0.05
    assert recorded["at-never"]["sent"] >= lead["end"]


def test_a_second_turn_returns_the_result_of_the_real_call(serve):
    def load(request):
        call = {"index": 0, "id": "call-9", "function": {"name": "f", "arguments": "{}"}}
        return request.reply(chunk("tool_calls", tool_calls=[call])) if request.name == "a" else request.answer()

    server, ops = serve(load), (Op(STREAM, name="a"), Op(STREAM, name="b", follows="a"))
    in_process(server.url, lambda open_requests: group_of(open_requests, *ops).run())
    _, called, result = server.seen("b").body["messages"]
    assert (called["tool_calls"][0]["id"], result["role"], result["tool_call_id"]) == ("call-9", "tool", "call-9")


def test_a_group_that_is_called_off_as_it_begins_sends_nothing(serve):
    async def work(open_requests):
        ops = Op(CHAT, name="a"), Op(CHAT, name="b", start=Cue("end", of="a"))
        running = asyncio.ensure_future(group_of(open_requests, *ops).run())
        await asyncio.sleep(0)
        open_requests.abort(None, blame=False)
        return await running

    server = serve()
    assert (in_process(server.url, work), server.requests) == ([], [])


@pytest.mark.parametrize(("blame", "sent"), [(False, ["a"]), (True, ["a", "b"])], ids=["sent away", "lost"])
def test_only_a_client_whose_request_was_lost_goes_on_to_its_next_turn(blame, sent, serve):
    async def work(open_requests):
        group = group_of(open_requests, Op(CHAT, name="a"), Op(CHAT, name="b", start=Cue("end", of="a")))
        running = asyncio.ensure_future(group.run())
        await asyncio.to_thread(server.seen, "a")
        open_requests.abort([group.requests["a"].row.key], blame=blame)
        return await running

    server = serve(lambda request: request.hold() if request.name == "a" else request.answer())
    assert [exchange.op.name for exchange in in_process(server.url, work)] == sent


@pytest.mark.parametrize(("number", "is_ours"), [(errno.ENETUNREACH, True), (errno.ECONNREFUSED, False)])
def test_a_machine_without_a_network_does_not_blame_the_server(number, is_ours):
    assert is_local(OSError(number, "")) == is_ours
