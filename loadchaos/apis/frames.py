"""One JSON document from a server, in any dialect: a chunk, a whole reply or an error."""

import json
import re
from typing import Any

import msgspec
from msgspec import Struct

from loadchaos.data.exchange import Flaw, Refusal, Usage, clip
from loadchaos.data.redact import map_strings

_SURROGATE = re.compile("[\ud800-\udfff]")
_MESSAGE_CHARS = 600


class Function(Struct, gc=False):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class CallDelta(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: Function | None = None


class Delta(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[CallDelta] | None = None


class FrameChoice(Struct, gc=False):
    index: int = 0
    delta: Delta | None = None
    message: Delta | None = None
    text: str | None = None
    finish_reason: str | None = None


class FrameUsage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    # These are optional extras, so a value of an odd type is ignored and is no flaw.
    reasoning_tokens: Any = None
    prompt_tokens_details: Any = None
    completion_tokens_details: Any = None

    def neutral(self) -> Usage:
        reasoning = _detail(self.completion_tokens_details, "reasoning_tokens") or self.reasoning_tokens
        cached = _detail(self.prompt_tokens_details, "cached_tokens")
        extras = (count if type(count) is int else None for count in (reasoning, cached))
        return Usage(self.prompt_tokens, self.completion_tokens, self.total_tokens, *extras)


def _detail(details: Any, name: str) -> Any:
    return details.get(name) if isinstance(details, dict) else None


class Frame(Struct, gc=False):
    id: str | None = None
    choices: list[FrameChoice] | None = None
    usage: FrameUsage | None = None
    error: Any = None
    message: Any = None


decode_frame = msgspec.json.Decoder(Frame).decode
DECODE_ERRORS = (ValueError, RecursionError, msgspec.MsgspecError)


def excerpt(data: bytes, limit: int = 200) -> str:
    return clip(data[: limit * 4].decode(errors="backslashreplace"), limit)


def salvage(data: bytes) -> tuple[Frame | None, Flaw | None]:
    """Read what `decode_frame` would not, and say what is wrong with it. NaN and Infinity are let pass."""
    flaw = None
    try:
        text = data.decode()
    except UnicodeDecodeError as error:
        start = max(0, error.start - 40)
        text, flaw = data.decode(errors="replace"), Flaw("encoding", ("…" if start else "") + excerpt(data[start:]))
    try:
        value = json.loads(text)
        mended = map_strings(value, lambda string: _SURROGATE.sub("\ufffd", string))
        if _SURROGATE.search(json.dumps(value, ensure_ascii=False)):
            flaw = Flaw("encoding", excerpt(data))
        frame = msgspec.convert(mended, Frame)
        msgspec.json.encode(frame)  # A lone surrogate in a key would fail later, far from here.
    except msgspec.ValidationError as error:
        return None, Flaw("wrong-type", f"{clip(str(error), 120)}: {excerpt(data)}")
    except RecursionError:
        return None, Flaw("too-deep", excerpt(data))
    except ValueError:
        return None, Flaw("not-json", excerpt(data))
    return frame, flaw


def read_refusal(data: bytes, status: int = 0) -> Refusal:
    """The message and code of an error body: nested, flat, a bare string, `detail`, or not JSON at all."""
    try:
        body = msgspec.json.decode(data)
    except DECODE_ERRORS:
        return Refusal(" ".join(excerpt(data, _MESSAGE_CHARS).split()), status)
    error = body.get("error") or body if isinstance(body, dict) else body
    fields = error if isinstance(error, dict) else {"message": error}
    message = fields.get("message") or fields.get("detail")
    stated = fields.get("code") or fields.get("http_status_code")
    code = int(stated) if isinstance(stated, int | str) and re.fullmatch("[1-5][0-9][0-9]", str(stated)) else 0
    text = clip(message, _MESSAGE_CHARS) if isinstance(message, str) else excerpt(data, _MESSAGE_CHARS)
    return Refusal(text, status or code)
