"""The standalone script's upstream for a gateway. The script holds a copy of this, so only Python 3.9 may be used."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import socket
import struct
import time
from typing import Any


def without_ids(value: Any) -> Any:
    """A gateway may give calls new ids."""
    if isinstance(value, dict):
        return {key: without_ids(item) for key, item in value.items() if key not in ("id", "tool_call_id")}
    return [without_ids(item) for item in value] if isinstance(value, list) else value


class Upstream:
    """It knows a request by the marker in its prompt, and plays the bytes that its step has under "wire"."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        self.steps: dict[str, dict[str, Any]] = {}
        self.tries: dict[str, list[dict[str, Any]]] = {}

    async def listen(self) -> None:
        for port in self.settings["ports"]:
            await asyncio.start_server(self.serve, self.settings["host"], port, backlog=1024)

    def expect(self, step: dict[str, Any]) -> dict[str, Any]:
        """The step with a new word after its marker, so that no cache answers it."""
        word = f"{step['marker']}-{os.urandom(4).hex()}"
        self.steps[word], self.tries[word] = step, []
        return step | {"word": word, "body": json.loads(json.dumps(step["body"]).replace(step["marker"], word))}

    async def facts(self, step: dict[str, Any]) -> dict[str, Any]:
        """Call it when the client's side has ended. It waits for the gateway to let go of this side."""
        tries, deadline = self.tries[step["word"]], time.monotonic() + step["patience_s"]
        await asyncio.sleep(0.5)
        while any(each["open"] for each in tries) and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        return {
            "tries": len(tries),
            "tries with output": sum(each["has_output"] for each in tries[:-1]),
            "open upstream": sum(each["open"] for each in tries),
            "last try failed": bool(tries) and tries[-1]["fails"],
            "forwarded": without_ids(tries[-1]["body"]) if tries else None,
        }

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, ValueError, asyncio.CancelledError):
            start, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").lower().splitlines()
            headers = {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
            data = await reader.readexactly(int(headers.get("content-length", 0)))
            while "transfer-encoding" in headers and (size := int(await reader.readline(), 16)):
                data += (await reader.readexactly(size + 2))[:-2]
            path, is_chunked = start.split()[1].partition("?")[0], start.endswith("1.1")
            if not path.endswith("/chat/completions"):
                wire = self.settings["pages"].get(path.rpartition("/")[2], self.settings["no_page"])
                return await play_wire(wire, writer, {}, is_chunked)
            word = next((each for each in self.steps if each.encode() in data), "")
            step, tries = self.steps.get(word, self.settings["unscripted"]), self.tries.get(word, [])
            body = json.loads(data.replace(word.encode(), step["marker"].encode()))
            this = {"body": body, "open": True, "has_output": False, "fails": len(tries) < step["failing_tries"]}
            tries.append(this)
            wire = step["wire"]["streamed" if body.get("stream") else "whole"]["fails" if this["fails"] else "answers"]
            tasks = [asyncio.ensure_future(each) for each in (play_wire(wire, writer, this, is_chunked), gone(reader))]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            this["open"] = False
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        return None


async def gone(reader: asyncio.StreamReader) -> None:
    while await reader.read(4096):
        pass


async def play_wire(wire: dict[str, Any], writer: asyncio.StreamWriter, this: dict[str, Any], is_chunked: bool) -> None:
    headers = wire["headers"] | {"Connection": "close"} | ({"Transfer-Encoding": "chunked"} if is_chunked else {})
    head = f"HTTP/1.1 {wire['status']} Scripted\r\n" + "".join(f"{name}: {text}\r\n" for name, text in headers.items())
    pending, wants_usage = (
        head.encode() + b"\r\n",
        (this.get("body", {}).get("stream_options") or {}).get("include_usage"),
    )
    for wait_s, text, is_output in wire["writes"]:
        await asyncio.sleep(wait_s)
        data = b"" if '"choices":[]' in text and not wants_usage else text.encode("utf-8", "surrogateescape")
        writer.write(pending + (b"%x\r\n%s\r\n" % (len(data), data) if is_chunked and data else data))
        pending, this["has_output"] = b"", this.get("has_output") or is_output
        await writer.drain()
    if wire["ending"] == "end" and is_chunked:
        writer.write(b"0\r\n\r\n")
    elif wire["ending"] == "silence":
        await asyncio.sleep(60)
    elif wire["ending"] == "reset":
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        writer.transport.abort()
