"""Standard output and error that outlive their reader, so that `| head` never changes the exit status."""

import errno
import io
import sys
from typing import Any, TextIO

_READER_GONE = (errno.EPIPE, errno.EIO)
"""A closed pipe, and a terminal that has hung up."""


class _Descriptor(io.FileIO):
    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in _READER_GONE:
                raise
            return len(data)


def reopen_streams() -> None:
    sys.stdout, sys.stderr = (stream and _reopened(stream) for stream in (sys.stdout, sys.stderr))


def _reopened(stream: TextIO) -> TextIO:
    buffer = io.BufferedWriter(_Descriptor(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(buffer, stream.encoding, "backslashreplace", line_buffering=True)
