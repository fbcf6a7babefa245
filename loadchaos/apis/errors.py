"""Reading what a server sends when something is wrong. The shapes of errors cross APIs, so they share this."""

import re

import msgspec

from loadchaos.data.exchange import Refusal, clip

DECODE_ERRORS = (ValueError, RecursionError, msgspec.MsgspecError)
_MESSAGE_CHARS = 600


def excerpt(data: bytes, limit: int = 200) -> str:
    return clip(data[: limit * 4].decode(errors="backslashreplace"), limit)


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
