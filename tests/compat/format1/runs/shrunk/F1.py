#!/usr/bin/env python3
"""Reproduces a fault of an OpenAI-compatible server. It needs only Python 3.9 and its standard library.

    python3 THIS_FILE [URL]

It sends the steps in CASE, prints what comes back, and then looks at the server. It exits 1 if it sees a fault by
itself (a dead server, an error, work for clients that left, a broken promise); read the replies for the rest.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import re
import socket
import ssl
import struct
import sys
import time
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import urlsplit

CASE: dict[str, Any] = {'story': ['protocol: A choice never ended',
           'Expected: Each choice ends with a finish reason.',
           'Seen: of choices [0, 1], only [0] got one'],
 'url': 'http://127.0.0.1:45805',
 'model': 'sim',
 'steps': [{'body': {'messages': [{'role': 'user', 'content': 'Grüße, 世界'}],
                     'n': 2,
                     'stream': True,
                     'max_tokens': 8},
            'name': 'A',
            'start': {'delay': 0.0},
            'expect': {}}],
 'repeat': 1,
 'headers': {},
 'key_variable': 'OPENAI_API_KEY',
 'insecure': False,
 'mark': '',
 'silence_s': 30,
 'code': 'protocol',
 'variables': []}

PATIENCE_S = 30
BEGAN = time.monotonic()
faults: list[str] = []


def say(text: str) -> None:
    print(f"{time.monotonic() - BEGAN:6.2f} s  " + re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text), flush=True)


def filled(text: str) -> str:
    for name in CASE["variables"]:
        text = text.replace("${" + name + "}", os.environ.get(name, ""))
    return text


class Request:
    def __init__(self, step: dict[str, Any]) -> None:
        self.step, self.name = step, step.get("name", "")
        self.seen = {"sent": 0, "headers": 0, "token": 0, "tool": 0, "end": 0}
        self.status, self.raw, self.text, self.tokens = 0, b"", "", 0
        self.finishes: dict[int, str] = {}
        self.calls: dict[int, dict[str, str]] = {}
        self.writer: asyncio.StreamWriter | None = None

    async def send(self, method: str, path: str) -> None:
        url = urlsplit(filled(CASE["url"]))
        tls = ssl.create_default_context() if url.scheme == "https" else None
        if tls and CASE["insecure"]:
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        reader, self.writer = await asyncio.open_connection(url.hostname, url.port or (443 if tls else 80), ssl=tls)
        body = filled(json.dumps({"model": CASE["model"], **self.step["body"]})).encode() if method == "POST" else b""
        key = os.environ.get(CASE["key_variable"])
        headers = {"Host": url.netloc, "Content-Type": "application/json", "Content-Length": str(len(body))}
        headers |= {"Authorization": f"Bearer {key}"} if key else {}
        headers |= {"Connection": "close", **CASE["headers"], **self.step.get("headers", {})}
        head = f"{method} {url.path}{path}{url.query and '?' + url.query} HTTP/1.1\r\n"
        head += "".join(f"{name}: {filled(value)}\r\n" for name, value in headers.items())
        half = self.step.get("leave", {}).get("event") == "upload"
        self.writer.write(head.encode() + b"\r\n" + body[: len(body) // 2 if half else None])
        self.seen["sent"] = 1
        response = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").lower()
        self.status, self.seen["headers"], pending = int(response.split()[1]), 1, b""
        if self.step.get("read") == "never":
            await asyncio.Event().wait()
        async for piece in pieces(reader, response):
            self.raw += piece
            *lines, pending = (pending + piece).split(b"\n")
            for line in lines:
                if line.startswith(b"data:"):
                    self.take(line[5:])
        self.take(self.raw)

    @property
    def finish(self) -> str:
        return next(iter(self.finishes.values()), "")

    def take(self, data: bytes) -> None:
        with contextlib.suppress(ValueError, AttributeError, TypeError):
            frame = json.loads(data)
            self.tokens = (frame.get("usage") or {}).get("completion_tokens") or self.tokens
            for choice in frame.get("choices") or []:
                delta = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
                for position, part in enumerate(delta.get("tool_calls") or []):
                    call = self.calls.setdefault(part.get("index", position), {"name": "", "arguments": ""})
                    for key in call:
                        call[key] += (part.get("function") or {}).get(key) or ""
                self.text += delta.get("content") or ""
                if choice.get("finish_reason"):
                    self.finishes[choice.get("index", 0)] = choice["finish_reason"]
                self.seen["token"] += any(map(delta.get, ("reasoning", "reasoning_content", "content", "tool_calls")))
                self.seen["tool"] += bool(delta.get("tool_calls"))

    def hang_up(self) -> None:
        if self.writer:
            with contextlib.suppress(OSError, RuntimeError):
                if self.step.get("how") == "rst":
                    linger = struct.pack("ii", 1, 0)
                    self.writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
                    self.writer.transport.abort()
                self.writer.close()


async def pieces(reader: asyncio.StreamReader, head: str) -> AsyncIterator[bytes]:
    if length := re.search(r"content-length: *(\d+)", head):
        yield await reader.readexactly(int(length[1]))
    elif "chunked" in head:
        while size := int((await reader.readuntil(b"\r\n")).split(b";")[0], 16):
            yield (await reader.readexactly(size + 2))[:-2]
    else:
        while piece := await reader.read(65536):
            yield piece


async def cue(when: dict[str, Any], own: Request, requests: dict[str, Request], began: float) -> None:
    event, subject = when.get("event", "start"), requests.get(when.get("of", ""), own)
    if event == "start":
        return await asyncio.sleep(began + when.get("delay", 0) - time.monotonic())
    while subject.seen.get(event, subject.seen["sent"]) < when.get("count", 1) and not subject.seen["end"]:
        await asyncio.sleep(0.001)
    return await asyncio.sleep(when.get("delay", 0.02 if event == "upload" else 0))


async def play(request: Request, requests: dict[str, Request], began: float) -> None:
    step = request.step
    await cue(step.get("start", {}), request, requests, began)
    say(f"{request.name}: sent")
    path = "/v1/completions" if step.get("api") == "completions" else "/v1/chat/completions"
    sending = asyncio.ensure_future(request.send("POST", path))
    leaving = asyncio.ensure_future(
        cue(step["leave"], request, requests, began) if "leave" in step else asyncio.Event().wait()
    )
    progress = None
    while not (sending.done() or leaving.done()) and progress != (progress := len(request.raw)):
        await asyncio.wait([sending, leaving], timeout=CASE["silence_s"], return_when=asyncio.FIRST_COMPLETED)
    if sending.done():
        report(request, sending.exception())
    elif leaving.done():
        say(f"{request.name}: the client leaves after {request.seen['token']} chunks")
        if step.get("how") == "half-close" and request.writer and request.writer.can_write_eof():
            request.writer.write_eof()
            await asyncio.sleep(2)
    else:
        faults.append(f"{request.name} was silent for {CASE['silence_s']} s")
    request.hang_up()
    request.seen["end"] = 1
    for task in (sending, leaving):
        task.cancel()
    await asyncio.gather(sending, leaving, return_exceptions=True)


def report(request: Request, error: BaseException | None) -> None:
    raw = request.raw.decode(errors="replace")
    failure = re.search(r'\{ ?"(error|object": ?"error)".*', raw) or (request.status != 200 and re.match(".*", raw))
    reply = repr(request.text[:1000]) + "".join(f", call {call}" for call in request.calls.values())
    say(f"{request.name}: HTTP {request.status}, {request.tokens} tokens, finish {request.finish!r}, reply {reply}")
    if error or failure:
        say(f"{request.name}: {failure[0][:600] if failure else 'the connection broke'}")
    if request.step.get("expect", {}).get("invalid"):
        return
    if error or failure or not request.finish:
        faults.append(f"{request.name} failed")
    elif promise := broken_promise(request, request.step["body"]):
        faults.append(f"{request.name} {promise}")


def broken_promise(request: Request, body: dict[str, Any]) -> str:
    """Only the kind of promise that the finding is about is checked."""
    code, mark, text, calls = CASE["code"], CASE["mark"], request.text, list(request.calls.values())
    whole, stops, wanted = request.finish != "length", body.get("stop") or [], body.get("response_format")
    if mark and mark in text + str(calls) and mark not in json.dumps(body, ensure_ascii=False):
        return f"holds {mark!r}"
    if code == "bad-json" and whole and wanted and not fits(text, wanted.get("json_schema", {}).get("schema", {})):
        return "is not the JSON that was asked for"
    if code == "bad-tool-call" and whole:
        schemas = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in body.get("tools", [])}
        if not calls and body.get("tool_choice", "auto") not in ("auto", "none"):
            return "has no call"
        if not all(call["name"] in schemas and fits(call["arguments"], schemas[call["name"]]) for call in calls):
            return f"has a broken call, with finish_reason {request.finish!r}"
    if code == "runaway" and any(stop in text for stop in ([stops] if isinstance(stops, str) else stops)):
        return "holds its stop string"
    if code == "runaway" and request.tokens > body.get("max_tokens", request.tokens) * body.get("n", 1) + 1:
        return "is longer than max_tokens"
    if code == "lost-output" and request.tokens > 8 and not (request.seen["token"] or calls):
        return f"counts {request.tokens} tokens and delivers none"
    if code == "protocol" and sorted(request.finishes) != list(range(body.get("n", 1))):
        return f"finishes the choices {sorted(request.finishes)}"
    return ""


def fits(text: str, schema: dict[str, Any]) -> bool:
    """Whether it is JSON, with the required keys and the constants of the schema's top level."""
    try:
        value = json.loads(text, strict=False)
    except ValueError:
        return False
    given = value if isinstance(value, dict) else {}
    constants = {key: rule["const"] for key, rule in schema.get("properties", {}).items() if "const" in rule}
    return all(key in given for key in schema.get("required", [])) and all(
        given.get(key, constant) == constant for key, constant in constants.items()
    )


async def fetch(method: str, path: str, body: dict[str, Any]) -> Request:
    request = Request({"body": body})
    with contextlib.suppress(OSError, EOFError, ValueError, asyncio.TimeoutError):
        await asyncio.wait_for(request.send(method, path), PATIENCE_S)
    request.hang_up()
    return request


async def watch(requests: dict[str, Request]) -> None:
    """Hold the server's count of running requests against the clients that are still there."""
    gauge, since = rb"(?m)^\S*(?:num_requests_running|num_running_reqs|requests_processing)(?:\{.*\})? (\S+)", 0.0
    while counts := re.findall(gauge, (await fetch("GET", "/metrics", {})).raw):
        running, clients = sum(map(float, counts)), sum(r.seen["sent"] - r.seen["end"] for r in requests.values())
        since = (since or time.monotonic()) if running > clients else 0
        if since and time.monotonic() - since > 6:
            faults.append(f"the server has had {running:.0f} running for {clients} clients, for 6 s")
            return
        if not since and all(request.seen["end"] for request in requests.values()):
            return
        await asyncio.sleep(0.5)


async def main() -> int:
    CASE["url"] = re.sub(r"(/v1(/chat/completions)?)?/*$", "", sys.argv[1]) if sys.argv[1:] else CASE["url"]
    CASE["url"] = CASE["url"] if "://" in CASE["url"] else "http://" + CASE["url"]
    hello = {"messages": [{"role": "user", "content": "Count from 1 to 10."}], "max_tokens": 12, "temperature": 0}
    if not (before := await fetch("POST", "/v1/chat/completions", hello)).status:
        say(f"{CASE['url']} does not answer; start the server first")
        return 2
    for line in CASE["story"]:
        say(line)
    for _ in range(CASE["repeat"]):
        requests, began = {step["name"]: Request(step) for step in CASE["steps"]}, time.monotonic()
        watching = [watch(requests)] if CASE["code"] in ("orphan", "leak") else []
        await asyncio.gather(*(play(request, requests, began) for request in requests.values()), *watching)
        if faults:
            break
    await asyncio.sleep(1)
    after = await fetch("POST", "/v1/chat/completions", hello)
    say(
        f"a small request: {before.text!r} before; now "
        + (f"HTTP {after.status}, {after.text!r}" if after.status else "no answer")
    )
    if before.finish and not after.finish:
        faults.append("the server no longer answers a small request")
    say("REPRODUCED: " + "; ".join(faults) if faults else "No fault that this script can see by itself.")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
