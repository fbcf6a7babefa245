"""Most events of a stream differ from the one before only in their text, and need not be decoded."""

import re

_CONTENT = re.compile(rb'(?s)(data: [^\n\r\\]*"content": ?")([^"]+)("[^\n\r\\]*\n\n)')
_needs_no_decoding = re.compile(rb"[ !#-\[\]-~]+").fullmatch
"""Printable ASCII without quotes and backslashes."""


class ChunkTemplate:
    """An event with its content left out."""

    __slots__ = ("_after", "_before", "content")

    def __init__(self, before: bytes, after: bytes, content: bytearray) -> None:
        self._before, self._after = before, after
        self.content = content
        """That of the choice which the event belongs to."""

    def text_in(self, piece: bytes) -> bytes | None:
        """The content of an event that is otherwise the same."""
        before, after = self._before, self._after
        if piece.startswith(before) and piece.endswith(after):
            text = piece[len(before) : -len(after)]
            return text if _needs_no_decoding(text) else None
        return None


def template_of(piece: bytes, text: bytes, content: bytearray) -> ChunkTemplate | None:
    """`piece` is one whole event, whose only effect was to add `text` to `content`."""
    found = piece.count(b'"content"') == 1 and _CONTENT.fullmatch(piece)
    return ChunkTemplate(found[1], found[3], content) if found and found[2] == text else None
