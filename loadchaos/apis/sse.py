"""Server-sent events, framed from bytes that arrive in any pieces."""

import re

UNNAMED, STRAY = "message", ""
"""The names given to an event that has none, and to a line that is no part of the format."""

_BOM = b"\xef\xbb\xbf"
_NAMED_EVENT = re.compile(rb"event: ([\w.]+)\ndata: (.*)\n\n").fullmatch
_IGNORED_FIELDS = (b"", b"id", b"retry")


class Framer:
    """Gives the name and the data of each event. A field `error:`, which llama.cpp sends, makes an `error` event."""

    __slots__ = ("_after_cr", "_data", "_line", "_name", "held")

    def __init__(self) -> None:
        self._line = bytearray()
        self._data: list[bytes] = []
        self._name, self._after_cr = UNNAMED, False
        self.held = 0
        """Bytes taken since the last whole event."""

    def feed(self, piece: bytes) -> list[tuple[str, bytes]]:
        # Nearly every piece is one whole event.
        if not self.held and piece.find(b"\n") == len(piece) - 2 and piece[:6] == b"data: ":
            data = piece[6:-2]
            if piece[-1] == 10 and b"\r" not in data:
                self._after_cr = False
                return [(UNNAMED, data)]
        if not self.held and (named := _NAMED_EVENT(piece)) and b"\r" not in piece:
            self._after_cr = False
            return [(named[1].decode(), named[2])]
        if not piece:
            return []
        skip, self._after_cr = self._after_cr and piece[:1] == b"\n", piece[-1:] == b"\r"
        *lines, rest = piece[skip:].replace(b"\r\n", b"\n").replace(b"\r", b"\n").split(b"\n")
        events: list[tuple[str, bytes]] = []
        for line in lines:
            self.held += len(line) + 1
            if self._line:
                line = bytes(self._line) + line
                self._line.clear()
            self._take(line, events)
        self._line += rest
        self.held += len(rest)
        return events

    def close(self) -> list[tuple[str, bytes]]:
        """The last event, if the stream ended without its blank line."""
        return self.feed(b"\r\r")

    def _take(self, line: bytes, events: list[tuple[str, bytes]]) -> None:
        if not line:
            if self._data:
                events.append((self._name, b"\n".join(self._data)))
            self._data, self._name, self.held = [], UNNAMED, 0
            return
        field, _, value = line.removeprefix(_BOM).partition(b":")
        if field in (b"data", b"error"):
            self._data.append(value.removeprefix(b" "))
            if field == b"error":
                self._name = "error"
        elif field == b"event":
            self._name = value.strip().decode(errors="replace") or UNNAMED
        elif field.strip() not in _IGNORED_FIELDS:
            events.append((STRAY, line))
