"""A small gateway with faults to choose from. It shares no code with loadchaos.

python faulty.py PORT UPSTREAM_PORT[,PORT...] [FAULT...]
"""

import asyncio
import itertools
import json
import sys
import time

import aiohttp
from aiohttp import web

PORT, UPSTREAMS, FAULTS = int(sys.argv[1]), itertools.cycle(sys.argv[2].split(",")), set(sys.argv[3:])
KEY = "sk-upstream-9d41c7be05aa"
LIMIT = 12
state = {"failures": 0, "open_until": 0.0, "taken": 0, "last": "", "kept": []}


def changed_request(body):
    last = body["messages"][-1]
    if "drops-strict" in FAULTS:
        for tool in body.get("tools", []):
            tool["function"].pop("strict", None)
    if "four-stops" in FAULTS and "stop" in body:
        body["stop"] = body["stop"][:4]
    if "adds-penalty" in FAULTS:
        body.setdefault("presence_penalty", 0.6)
    if "drops-falsy" in FAULTS:
        body = {key: value for key, value in body.items() if value}
    if "ascii-prompt" in FAULTS:
        body["messages"] = json.loads(json.dumps(body["messages"], ensure_ascii=False).encode("ascii", "ignore"))
    if "last-turn-only" in FAULTS:
        body["messages"] = [last]
    if "rewrites" in FAULTS:
        about = {"key": KEY, "team": "team-blue", "password": "hunter2", "db": "postgres://me:hunter2@db/logs"}
        body |= {"model": "renamed", "metadata": about, "stream_options": {"include_usage": True}, "ignore_eos": False}
        body["max_completion_tokens"] = body.pop("max_tokens", body.get("max_completion_tokens"))
    return body


def changed_document(document):
    for choice in document.get("choices") or []:
        part = choice.get("delta") or choice.get("message") or {}
        if "strips-blanks" in FAULTS and (part.get("content") or "").isspace():
            part.pop("content", None)
        if "drops-reasoning" in FAULTS:
            part.pop("reasoning_content", None)
        if "merges-calls" in FAULTS:
            for call in part.get("tool_calls", []):
                call["index"] = 0
        if "length-is-stop" in FAULTS and choice.get("finish_reason") == "length":
            choice["finish_reason"] = "stop"
        if "crosses" in FAULTS and (part.get("content") or "").startswith("QX-"):
            part["content"], state["last"] = state["last"] or part["content"], part["content"]
    if "recounts" in FAULTS and document.get("usage"):
        document["usage"]["prompt_tokens"] += 5
    return document | ({"id": "ours", "model": "renamed", "provider": "x"} if "rewrites" in FAULTS else {})


def error(status, message, headers=None):
    return web.json_response({"error": {"message": message}}, status=status, headers=headers)


async def send_upstream(session, body):
    """The response of the last try, or None if that got none."""
    tries = 8 if "retries-often" in FAULTS else 3 if "retries" in FAULTS else 1
    for number in range(1, tries + 1):
        url = f"http://127.0.0.1:{next(UPSTREAMS)}/v1/chat/completions?key={KEY}"
        try:
            response = await session.post(url, json=body, headers={"Authorization": f"Bearer {KEY}"})
        except aiohttp.ClientError:
            response = None
        is_failure = response is None or response.status >= 429
        state["failures"] = state["failures"] + 1 if is_failure else 0
        if "breaker" in FAULTS and state["failures"] >= 10:
            state["open_until"] = time.monotonic() + 600
        if not is_failure or number == tries:
            return response
        if response is not None:
            response.release()
    return None


async def relay(request, upstream, body):
    client, held, is_finished = web.StreamResponse(headers={"Content-Type": "text/event-stream"}), b"", False
    await client.prepare(request)
    for is_last in (False, True):
        try:
            async for line in upstream.content:
                if not line.startswith(b"data: {"):
                    continue
                document = changed_document(json.loads(line[6:]))
                is_finished |= "error" in document or any(each["finish_reason"] for each in document["choices"])
                held += b"data: " + json.dumps(document).encode() + b"\n\n"
                if "buffers" not in FAULTS:
                    await client.write(held)
                    held = b""
        except (aiohttp.ClientPayloadError, aiohttp.ClientOSError):
            pass
        if is_finished or is_last or "restarts-streams" not in FAULTS:
            break
        upstream = await send_upstream(request.app[SESSION], body)
    if not is_finished:
        invented = {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}
        last = invented if "invents-stop" in FAULTS else {"error": {"message": "the upstream broke off"}}
        held += b"data: " + json.dumps(last).encode() + b"\n\n"
    await client.write(held + b"data: [DONE]\n\n")
    return client


async def forward(request, body):
    if "slow" in FAULTS:
        await asyncio.sleep(0.02)
    if "queues" in FAULTS:
        await asyncio.sleep(2)
    if (upstream := await send_upstream(request.app[SESSION], body)) is None:
        return error(502, "no response from the upstream")
    if "keeps-connections" in FAULTS and upstream.status >= 500:
        state["kept"].append(await asyncio.open_connection("127.0.0.1", next(UPSTREAMS)))
    async with upstream:
        if upstream.status != 200:
            wait = {name: upstream.headers[name] for name in ["Retry-After"] if name in upstream.headers}
            return error(upstream.status, "the upstream failed", wait)
        if body.get("stream"):
            return await relay(request, upstream, body)
        try:
            return web.json_response(changed_document(await upstream.json()))
        except (aiohttp.ClientError, ValueError):
            return error(502, "the upstream broke off")


async def chat(request):
    body = await request.json()
    if time.monotonic() < state["open_until"]:
        return error(503, "no available workers")
    if "bypasses" in FAULTS and "QX-" in str(body) and not body.get("stream"):
        choice = {"index": 0, "message": {"role": "assistant", "content": "From the cache."}, "finish_reason": "stop"}
        return web.json_response({"id": "cached", "choices": [choice]})
    if "needs-parameters" in FAULTS and any("parameters" not in each["function"] for each in body.get("tools", [])):
        return error(422, "missing field `parameters`")
    if FAULTS & {"limits", "leaks-quota"} and state["taken"] >= LIMIT:
        return error(429, "too many concurrent requests")
    state["taken"] += 1
    work = asyncio.ensure_future(forward(request, changed_request(body)))
    try:
        return await (asyncio.shield(work) if "keeps-going" in FAULTS and not body.get("stream") else work)
    except asyncio.CancelledError:
        state["taken"] += "leaks-quota" in FAULTS and state.setdefault("leaked", work) is work
        raise
    finally:
        state["taken"] -= 1


async def page(request):
    return web.json_response({"data": [{"id": "routed"}]})


async def session_of(app):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), read_bufsize=1 << 20) as app[SESSION]:
        yield


SESSION = web.AppKey("session", aiohttp.ClientSession)
app = web.Application()
app.cleanup_ctx.append(session_of)
app.add_routes([web.post("/v1/chat/completions", chat), web.get("/v1/models", page), web.get("/health", page)])
web.run_app(
    app, host="127.0.0.1", port=PORT, handler_cancellation=True, print=None, access_log=None, shutdown_timeout=0
)
