"""Reading what a server sends when something is wrong. The shapes of errors cross APIs, so they share this."""

import re
from collections.abc import Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime

import msgspec

from loadchaos.data.exchange import Refusal, clip
from loadchaos.data.wording import ends

DECODE_ERRORS = (ValueError, RecursionError, msgspec.MsgspecError)
_END_CHARS = 2000
"""So much of each end of a message is kept. A traceback tells what went wrong in its last lines."""
_NAMED_STATUSES = {"invalid_request_error": 400, "invalid_prompt": 400, "server_error": 500, "api_error": 500}
"""Inside a stream, the Messages and Responses APIs give one of these names in place of a status."""
_NUMBER = re.compile(r"[0-9]{1,12}(\.[0-9]*)?")


def excerpt(data: bytes, limit: int = 200) -> str:
    return clip(data[: limit * 4].decode(errors="backslashreplace"), limit)


def read_refusal(data: bytes, status: int = 0) -> Refusal:
    """The message and code of an error body: nested, flat, a bare string, `detail`, or not JSON at all."""
    try:
        body = msgspec.json.decode(data)
    except DECODE_ERRORS:
        text = _text(data).strip()
        if text.startswith("<"):
            text = " ".join(text.split())  # The first line of a proxy's HTML page says nothing.
        return Refusal(ends(text, _END_CHARS, _END_CHARS), status)
    error = body.get("error") or body if isinstance(body, dict) else body
    fields = error if isinstance(error, dict) else {"message": error}
    message = fields.get("message") or fields.get("detail")
    stated = fields.get("code") or fields.get("http_status_code")
    code = int(stated) if isinstance(stated, int | str) and re.fullmatch("[1-5][0-9][0-9]", str(stated)) else 0
    code = code or _NAMED_STATUSES.get(str(stated or fields.get("type")), 0)
    text = message if isinstance(message, str) else _text(data)
    return Refusal(ends(text, _END_CHARS, _END_CHARS), status or code)


def _text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def retry_after_s(headers: Mapping[str, str], now: float) -> float:
    """How long a response asks its client to wait; 0 if it does not say. `now` is Unix time."""
    fields = {name.lower(): value.strip() for name, value in headers.items()}
    if _NUMBER.fullmatch(milliseconds := fields.get("retry-after-ms", "")):
        return float(milliseconds) / 1000
    if _NUMBER.fullmatch(value := fields.get("retry-after", "")):
        return float(value)
    # A date is on the server's clock, which may differ from ours.
    return max(0.0, _unix_time(value) - (_unix_time(fields.get("date", "")) or now))


def _unix_time(date: str) -> float:
    """0 for a text that is no HTTP date."""
    try:
        moment = parsedate_to_datetime(date)
    except (ValueError, OverflowError):
        return 0.0
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
