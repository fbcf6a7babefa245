"""Text as editors and shells save it: UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""

import codecs
from pathlib import Path

from loadchaos.data.errors import UsageError

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
HEAD_BYTES = 4096
MAX_BYTES = 32 * 2**20


def detect_encoding(head: bytes) -> tuple[str, int]:
    """The encoding of a file that starts so, and the length of its byte order mark."""
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding, len(mark)
    if head[1:4] == b"\0\0\0":
        return "utf-32-le", 0
    if head[:3] == b"\0\0\0":
        return "utf-32-be", 0
    even, odd = head[0:HEAD_BYTES:2].count(0), head[1:HEAD_BYTES:2].count(0)
    if max(even, odd) * 8 > len(head[:HEAD_BYTES]):
        return ("utf-16-le" if odd > even else "utf-16-be"), 0
    return "utf-8", 0


def decode_text(data: bytes, label: str) -> str:
    """The text, with every line ending in a plain line feed."""
    encoding, mark = detect_encoding(data[:HEAD_BYTES])
    try:
        text = data[mark:].decode(encoding)
    except UnicodeDecodeError as error:
        line = data[mark : mark + error.start].decode(encoding).count("\n") + 1
        raise UsageError(f"{label}:{line}: this is not {encoding.upper()} text; save the file as UTF-8") from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, label: str) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{label}: cannot be read: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{label}: larger than the limit of {MAX_BYTES >> 20} MiB; keep requests in a requests file")
    return decode_text(data, label)
