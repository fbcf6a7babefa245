"""The standalone script reads a server as loadchaos does."""

import asyncio
import json
import ssl
from base64 import b64encode

import pytest
import trustme
from apis.replies import DONE, chunk, event, read
from drive.servers import CHAT, STREAM, serve  # noqa: F401
from msgspec.structs import replace
from shrink.test_standalone import BASELINE, finding, run, seen

from loadchaos.apis.think_block import with_reasoning_split
from loadchaos.checks.reply.verdict import judge
from loadchaos.data.exchange import EARLY_FINISHES, Choice
from loadchaos.data.finding import Example
from loadchaos.data.op import Op
from loadchaos.data.profile import Patience, Profile, Target
from loadchaos.data.redact import Redactor
from loadchaos.shrink import standalone, writeup
from loadchaos.shrink.assertion import assertion_of


def text(words):
    return {"type": "text", "text": words}


def responded(status="completed", content=(), **fields):
    output = [{"type": "message", "id": "m", "content": list(content)}]
    return json.dumps({"id": "r", "status": status, "output": output, **fields}).encode()


CALLS = [{"function": {"name": "a", "arguments": "{"}}, {"function": {"arguments": "}"}}, {"function": {"name": "b"}}]
REPLIES = {
    "parts": ("chat", chunk(content=[text("a"), text("b")]) + chunk("stop", content=[text("c")]) + DONE),
    "thinking parts": ("chat", chunk("stop", content=[{"thinking": [text("hm")]}, {"thinking": "m"}, text("a")])),
    "whole parts": (
        "chat",
        json.dumps({"choices": [{"message": {"content": [text("a")]}, "finish_reason": "stop"}]}).encode(),
    ),
    "refusal": ("chat", chunk(refusal="No") + chunk("stop", content=[{"refusal": "."}]) + DONE),
    "calls with no index": ("chat", b"".join(chunk(tool_calls=[call]) for call in CALLS) + chunk("tool_calls")),
    "carriage returns": ("chat", (chunk(content="a") + chunk("stop")).replace(b"\n", b"\r")),
    "data on two lines": ("chat", b"\xef\xbb\xbf" + chunk("stop", content="a").replace(b"[", b"\r\ndata: [")),
    "no last blank line": ("chat", chunk("stop", content="a").strip()),
    "an error field": ("chat", chunk(content="a") + b'error: {"message": "boom"}\n\n'),
    "an error event": ("chat", chunk(content="a") + b"event: error\ndata: boom\n\n"),
    "a response's refusal": ("responses", responded(content=[{"type": "refusal", "refusal": "No."}])),
    "a failed response": ("responses", responded("failed")),
    **{
        f"incomplete by {reason}": ("responses", responded("incomplete", incomplete_details={"reason": reason}))
        for reason in ("max_output_tokens", "content_filter", *sorted(EARLY_FINISHES))
    },
    **{
        f"stopped by {reason}": (
            "messages",
            json.dumps({"type": "message", "content": [text("a")], "stop_reason": reason}).encode(),
        )
        for reason in ("refusal", "something new", *sorted(EARLY_FINISHES))
    },
}


def as_the_script_reads(api, data, step=None):
    async def pieces():
        for at in range(0, len(data), 7):
            yield data[at : at + 7]

    request = standalone.Request({"api": api, **(step or {})})
    request.reply.status = 200
    asyncio.run(request.receive(pieces()))
    return request.reply


def assert_alike(script, reply):
    ours, theirs = script.choices[0], reply.first
    assert (ours["content"], ours["reasoning"], ours["refusal"]) == (theirs.content, theirs.reasoning, theirs.refusal)
    assert [(call["name"], call["arguments"]) for call in ours["calls"].values()] == [
        (call.name, call.arguments) for call in theirs.calls
    ]
    assert bool(script.error) == bool(reply.error)
    assert reply.error or ours["finish"] == (theirs.finish or "")


@pytest.mark.parametrize("name", REPLIES)
def test_both_read_the_same(name):
    api, data = REPLIES[name]
    assert_alike(as_the_script_reads(api, data), read([data], Op(STREAM, api=api)).reply)


@pytest.mark.parametrize("habit", ["thinks-aloud", "thinks-from-prompt", "counts-right"])
@pytest.mark.parametrize("finish", ["stop", "length"])
@pytest.mark.parametrize(
    "content", ["<think>hm</think>\n{}", "[THINK]hm", "hm</think>a", "hm", "a <think>", "<th", "["]
)
def test_both_find_the_same_reasoning_in_the_content(content, finish, habit):
    baseline, op, data = replace(BASELINE, habits=[habit]), Op(STREAM), chunk(finish, content=content) + DONE
    script = as_the_script_reads("chat", data)
    for think in writeup._think_block(op, baseline).values():
        standalone.split_reasoning(script.choices[0], think)
    assert_alike(script, with_reasoning_split(read([data], op), baseline).reply)


def counted(words, *, shown=0, stated=0, apart=False):
    """A reply of so many words, after reasoning that is shown or only stated."""
    reasoning = shown or stated
    usage = {"prompt_tokens": 5, "completion_tokens": words + reasoning, "total_tokens": 5 + words + reasoning}
    usage["completion_tokens_details"] = {"reasoning_tokens": stated}
    if apart:
        usage["completion_tokens"] = words
    answer = "".join(f"word{number} " for number in range(words))
    thought = "".join(f"hm{number} " for number in range(shown))
    return chunk("length", reasoning=thought, content=answer) + event({"usage": usage}) + DONE


@pytest.mark.parametrize(
    ("habits", "reasoning"),
    [
        ([], {"stated": 50}),
        ([], {"stated": 50, "apart": True}),
        (["limits-answer-only"], {"shown": 50}),
        (["limits-answer-only"], {"shown": 50, "stated": 50}),
    ],
)
def test_reasoning_that_the_limit_does_not_cover_is_no_overrun_for_the_script(habits, reasoning):
    baseline, op = replace(BASELINE, habits=habits), Op(STREAM, "A")
    healthy, faulty = counted(STREAM["max_tokens"], **reasoning), counted(60, **reasoning)
    assert not judge(read([healthy], op), baseline).symptoms
    (symptom,) = judge(read([faulty], op), baseline).symptoms
    found = finding(symptom.code, symptom.cause, [Example(symptom, read([faulty], op))])
    rule = assertion_of(found, [op], baseline, 1)["replies"]["A"]
    assert standalone.shows_fault(as_the_script_reads("chat", healthy), rule) is False
    assert standalone.shows_fault(as_the_script_reads("chat", faulty), rule) is True


def script_for(folder, target, steps, found):
    smallest, profile = (
        writeup.Smallest(steps, found, 1, 1, replace(BASELINE, model="tiny"), is_error=True),
        Profile(target=target, patience=Patience(drain=0.1)),
    )
    (folder / "case.py").write_text(writeup.write_up(smallest, profile, Redactor({}), "case", anonymous=False).script)
    return folder / "case.py"


def test_it_reads_each_replicas_metrics_page_and_keeps_the_key_from_them(serve, tmp_path, monkeypatch):  # noqa: F811
    def page(request):
        is_stuck = request.path == "/b" and any("Hello" in str(sent.body) for sent in server.requests)
        return request.reply(f'vllm:num_requests_running{{engine="0"}} {int(is_stuck)}\n'.encode())

    server, pages = serve(), serve(gate=page)
    monkeypatch.setenv("OPENAI_API_KEY", "Kq7vWx2nJhtr")
    target = Target(server.url, metrics_url=[f"{pages.url}/a", pages.url.replace("://", "://me:pw@") + "/b"])
    assert run(script_for(tmp_path, target, [Op(CHAT, "A")], finding("orphan", "idle")))[0] == 1
    logins = {request.path: request.headers["Authorization"] for request in pages.requests}
    assert logins == {"/a": None, "/b": "Basic " + b64encode(b"me:pw").decode()}


def test_it_uses_a_private_ca_and_a_client_certificate(serve, tmp_path):  # noqa: F811
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.configure_trust(tls)
    tls.verify_mode, client = ssl.CERT_REQUIRED, authority.issue_cert("tester")
    pems = {
        "ca_file": authority.cert_pem,
        "client_cert": client.cert_chain_pems[0],
        "client_key": client.private_key_pem,
    }
    for name, pem in pems.items():
        pem.write_to_path(tmp_path / name)
    server = serve(
        gate=lambda request: request.method == "POST" and request.reply(request.healthy_body(["!" * 30])), tls=tls
    )
    target = Target(server.url, **{name: str(tmp_path / name) for name in pems})
    script = script_for(tmp_path, target, *seen([Op(CHAT, "A")], Choice("!" * 30, finish="stop")))
    assert run(script)[0] == 1
    status, last_line = run(script, "--ca-file", tmp_path / "missing")
    assert (status, "--ca-file" in last_line) == (2, True)
