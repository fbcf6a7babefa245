"""The simulator as a process, read by the official client."""

import json
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request

import jsonschema_rs
import openai
import psutil
import pytest

ENDLESS = {"stream": True, "extra_body": {"ignore_eos": True}}
FILES = {
    "type": "object",
    "properties": {"files": {"type": "array", "items": {"properties": {"path": {"type": "string"}}}, "minItems": 2}},
    "required": ["files"],
}
TOOLS = [
    {"type": "function", "function": {"name": "write-files", "parameters": FILES}},
    {"type": "function", "function": {"name": "ping"}},
]


def fetch(url, body=None):
    try:
        with urllib.request.urlopen(url, body, timeout=30) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


def test_streamed_and_whole_answers_agree(sim):
    whole = sim.chat("写一个故事", temperature=0, logprobs=True, top_logprobs=2)
    *chunks, last = sim.chat("写一个故事", temperature=0, stream=True, stream_options={"include_usage": True})
    text = whole.choices[0].message.content
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert not text.isascii()
    assert last.usage == whole.usage
    assert len(whole.choices[0].logprobs.content) == whole.usage.completion_tokens


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client frowns on /v1/completions
def test_a_stop_string_may_span_tokens(sim):
    reply = sim.client.completions.create(model="sim", prompt="Count from 1 to 10", stop=[", 5"], n=2)
    assert [(choice.text, choice.finish_reason) for choice in reply.choices] == [("1, 2, 3, 4", "stop")] * 2


def test_a_bias_forces_a_token_which_can_be_a_stop(sim):
    forced = sim.chat(logit_bias={"4242": 100}, max_tokens=5).choices[0]
    assert forced.message.content.split() == forced.message.content.split()[:1] * 5
    stopped = sim.chat(logit_bias={"4242": 100}, extra_body={"stop_token_ids": [4242]}).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == ("", "stop")


def test_parallel_calls_assemble_from_deltas(sim):
    messages = [{"role": "user", "content": "Use write-files and ping."}]
    with sim.client.chat.completions.stream(model="sim", messages=messages, tools=TOOLS, tool_choice="required") as s:
        choice = s.until_done().current_completion_snapshot.choices[0]
    calls = {call.function.name: json.loads(call.function.arguments) for call in choice.message.tool_calls}
    assert choice.finish_reason == "tool_calls"
    assert calls["ping"] == {}
    assert jsonschema_rs.is_valid(FILES, calls["write-files"])


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({"model": "other"}, 404),
        ({"messages": "hi"}, 400),
        ({"messages": [{"role": "user", "content": "word " * 40_000}]}, 400),
        ({"temperature": -1}, 400),
        ({"max_tokens": "5"}, 400),
        ({"logit_bias": {"x": 1}}, 400),
        ({"structured_outputs": {"json": {"type": "nonsense"}}}, 400),
        ({"structured_outputs": {"json": {"$ref": "#"}}}, 400),
        ({"structured_outputs": {"regex": "(a"}}, 400),
    ],
)
def test_invalid_requests_are_refused(sim, change, status):
    body = {"messages": [{"role": "user", "content": "hi"}]} | change
    got, text = fetch(f"{sim.url}/v1/chat/completions", json.dumps(body).encode())
    assert (got, json.loads(text)["error"]["code"]) == (status, status)


def test_rude_clients_harm_nobody_and_log_nothing(launch):
    sim = launch("--step-ms", "0", "--slots", "1")
    assert fetch(f"{sim.url}/v1/chat/completions", b'{"model":')[0] == 400
    for sent in (b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{", b"nonsense\r\n\r\n"):
        with socket.create_connection(("127.0.0.1", sim.port)) as client:
            client.sendall(sent)
    with sim.chat(**ENDLESS) as unread:
        next(unread)
        assert sim.chat().choices[0].finish_reason == "stop"
    sim.process.send_signal(signal.SIGINT)
    assert "Traceback" not in sim.log.read()
    assert sim.process.wait() == 0


def test_a_disconnect_frees_the_slot(launch):
    sim = launch("--slots", "1")
    with sim.chat(**ENDLESS) as stream:
        next(stream)
        assert 'num_requests_running{engine="0",model_name="sim"} 1.0' in fetch(f"{sim.url}/metrics")[1]
    assert sim.chat(max_tokens=1).usage.completion_tokens == 1
    assert 'num_requests_running{engine="0",model_name="sim"} 0.0' in fetch(f"{sim.url}/metrics")[1]


def test_bitmask_takes_the_process_down(launch):
    sim = launch("--fault", "bitmask")
    with sim.chat(**ENDLESS) as plain:
        next(plain)
        grammar = sim.chat(response_format={"type": "json_object"}, **ENDLESS)
        next(grammar)
    with pytest.raises(openai.APIError, match="EngineCore"):
        list(grammar)
    assert "in apply_grammar_bitmask" in sim.log.read()
    assert sim.process.wait() == 1


def test_killing_the_engine_process_fails_open_clients(launch):
    sim = launch("--variant", "engine-process")
    stream = sim.chat(**ENDLESS)
    next(stream)
    (child,) = psutil.Process(sim.process.pid).children()
    child.kill()
    with pytest.raises(openai.APIError, match="EngineCore"):
        list(stream)
    assert sim.process.wait() == 1


def test_the_key_guards_only_v1(launch):
    sim = launch("--api-key", "key")
    assert [model.id for model in sim.client.models.list()] == ["sim"]
    assert (fetch(f"{sim.url}/v1/models")[0], fetch(f"{sim.url}/health")[0]) == (401, 200)


def test_usage_mistakes_get_one_line(sim):
    for arguments, hint in ((["--fault", "bitmsk"], "did you mean bitmask"), (["--port", str(sim.port)], "in use")):
        done = subprocess.run([sys.executable, "-m", "loadchaos.sim", *arguments], capture_output=True, text=True)
        assert (done.returncode, done.stderr.count("\n")) == (2, 1)
        assert hint in done.stderr


@pytest.mark.parametrize(
    ("flags", "ending"),
    [
        ((), b'"finish_reason":"length"'),
        (("--variant", "abort-on-shutdown"), b"shutting down"),
        (("--fault", "shutdown-cuts-streams"), None),
    ],
)
def test_how_a_stream_ends_on_sigterm(launch, flags, ending):
    server = launch("--step-ms", "1", *flags)
    body = json.dumps({"prompt": "Go on.", "stream": True, "ignore_eos": True, "max_tokens": 9999 if flags else 400})
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as client:
        client.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: sim\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        client.recv(1)
        server.process.terminate()
        received = b"".join(iter(lambda: client.recv(65536), b""))
    assert (ending in received and b"[DONE]" in received) if ending else b"[DONE]" not in received
    assert server.process.wait(30) == 0
