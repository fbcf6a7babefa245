"""Reads a small text file, such as a profile."""

import json
from pathlib import Path

from loadchaos.data.errors import UsageError

MAX_BYTES = 32 * 2**20


def decode_text(data: bytes, label: str) -> str:
    """The text, with every line ending in a plain line feed."""
    try:
        return data.decode(json.detect_encoding(data)).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        raise UsageError(f"{label}:{line}: this is not {error.encoding.upper()} text; save the file as UTF-8") from None


def read_text(path: Path, label: str) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{label}: cannot be read: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{label}: larger than the limit of {MAX_BYTES >> 20} MiB; keep requests in a requests file")
    return decode_text(data, label)
