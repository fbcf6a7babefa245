"""A large text file, of which only the places of its entries are kept in memory."""

import json
import mmap
import os
import shutil
import tempfile
import weakref
import zlib
from array import array
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from loadchaos.data.errors import UsageError

Span = tuple[int, bytes]
"""An offset in the file, and the UTF-8 text that stands there."""

_BOM = "\ufeff".encode()


class Fingerprint(NamedTuple):
    entries: int
    checksum: int


class SpanFile:
    """It holds the file open, so the file may be deleted, replaced or appended to while it is in use.

    Each entry has a checksum, so a file that is rewritten in place is noticed and never misread.
    """

    def __init__(self, path: Path) -> None:
        """Raises OSError and UnicodeError. msgspec reads only UTF-8, so another encoding is read through a copy."""
        self._path, files = path, ExitStack()
        weakref.finalize(self, files.close)
        self._descriptor = files.enter_context(path.open("rb")).fileno()
        head = os.pread(self._descriptor, 4, 0)
        self._origin = len(_BOM) if head.startswith(_BOM) else 0
        encoding = json.detect_encoding(head)
        if not encoding.startswith("utf-8"):
            copy = files.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8"))  # noqa: SIM115
            with path.open(encoding=encoding) as text:
                shutil.copyfileobj(text, copy)
            copy.flush()
            self._descriptor = copy.fileno()
        self._starts, self._sizes, self._checksums = array("Q"), array("I"), array("I")

    def head(self, size: int) -> str:
        return os.pread(self._descriptor, size, self._origin).decode(errors="replace")

    def whole(self) -> tuple[int, memoryview]:
        """The text's offset, and the text, mapped into memory."""
        return self._origin, memoryview(mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ))[self._origin :]

    def lines(self) -> Iterator[Span]:
        """Each line with its ending, whichever that is."""
        start = os.lseek(self._descriptor, self._origin, os.SEEK_SET)
        # Latin-1 has one character for each byte, so the offsets are exact.
        with open(self._descriptor, encoding="latin-1", newline="", closefd=False) as file:
            for line in file:
                yield start, line.encode("latin-1")
                start += len(line)

    def index(self, entries: Iterable[Span]) -> None:
        for start, data in entries:
            self._starts.append(start)
            self._sizes.append(len(data))
            self._checksums.append(zlib.crc32(data))

    def __len__(self) -> int:
        return len(self._starts)

    def read(self, index: int) -> bytes:
        data = os.pread(self._descriptor, self._sizes[index], self._starts[index])
        if zlib.crc32(data) != self._checksums[index]:
            raise self._changed()
        return data

    def fingerprint(self) -> Fingerprint:
        return Fingerprint(len(self), zlib.crc32(self._checksums))

    def keep_to(self, earlier: Fingerprint) -> None:
        """Forget the entries that have been appended since then. Any other change raises UsageError."""
        for column in self._starts, self._sizes, self._checksums:
            del column[earlier.entries :]
        if self.fingerprint() != earlier:
            raise self._changed()

    def _changed(self) -> UsageError:
        return UsageError(f"{self._path} was changed while it was in use; write new requests to another file")

    def line_at(self, offset: int) -> int:
        number = 0
        for start, _ in self.lines():
            if start > offset:
                break
            number += 1
        return number

    def line_of(self, index: int) -> int:
        return self.line_at(self._starts[index])
