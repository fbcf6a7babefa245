"""What the Messages and Responses decoders share: each event names its type, and the reply has one choice."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import msgspec
from msgspec import Struct

from loadchaos.apis.decoder import MAX_PARTS, Decoder, OpenChoice
from loadchaos.apis.errors import DECODE_ERRORS, excerpt, read_refusal
from loadchaos.data.exchange import Call, clip


class Typed(Struct, gc=False):
    """What any event has. An error in the chat shape, or a bare one, has no type of the API's."""

    type: str = ""
    error: Any = None
    message: Any = None


_decode_type = msgspec.json.Decoder(Typed).decode


class Piece:
    """One block or item of the reply so far."""

    __slots__ = ("call", "id", "is_open", "kind", "part_start", "parts", "seal", "text")

    def __init__(self, kind: str, call: Call | None = None) -> None:
        self.kind, self.call = kind, call
        """The kind is `content`, `reasoning`, `refusal` or `call`, and empty for what holds no output of these."""
        self.text, self.is_open = bytearray(), True
        self.id, self.parts, self.part_start = "", 0, 0
        self.seal = ""
        """The signature of a block of reasoning, or the reasoning itself if it is encrypted."""


class TypedEventsDecoder(Decoder):
    EVENT: ClassVar[type[Struct]]
    DECODER: ClassVar[msgspec.json.Decoder[Any]]
    HANDLERS: ClassVar[Mapping[str, Callable[[Any, Any], None]]]
    """By the event's type. An event of any other type is skipped, as both APIs ask of a client."""

    def __init__(self, *, streamed: bool, token_limit: int, status: int = 200) -> None:
        super().__init__(streamed=streamed, token_limit=token_limit, status=status)
        self._pieces: list[Piece] = []
        self._strays: dict[str, Piece] = {}
        """By kind, the output that came outside any piece of that kind."""
        self._choice = OpenChoice()
        self._has_begun = self._has_ended = False
        self._data = b""
        """That of the event being read."""

    @abstractmethod
    def _read_whole(self, data: bytes) -> None:
        """Read a reply that is not streamed."""

    @abstractmethod
    def _see(self, event: Any) -> None:
        """Check what holds for each event of a known type, before it is handled."""

    def _skip(self, data: bytes) -> None:
        """Note an event of an unknown type."""

    def _read(self, name: str, data: bytes) -> None:
        self._data = data
        if self._framer is None:
            return self._read_whole(data)
        try:
            event = self.DECODER.decode(data)
        except DECODE_ERRORS:
            if (event := self._undecoded(data)) is None:
                return None
        if (handle := self.HANDLERS.get(event.type)) is None:
            return self._unknown(data)
        if name != event.type:
            # SSE calls an event `message` if it has no `event:` line.
            named = "with no name" if name == "message" else f"named `{clip(name, 60)}`"
            self._object("event-name", f"an event {named} has the type `{event.type}`")
        if self._has_ended:
            return self._object("after-terminal", f"`{event.type}` came after the terminal event")
        self._see(event)
        return handle(self, event)

    def _undecoded(self, data: bytes) -> Any:
        """An event of an unknown type may give any field any shape."""
        if data.strip() in (b"[DONE]", b""):
            return None
        try:
            if _decode_type(data).type not in self.HANDLERS:
                return self._unknown(data)
        except DECODE_ERRORS:
            pass
        return self._salvage(data, self.EVENT)

    def _unknown(self, data: bytes) -> None:
        self._skip(data)
        self._note_error(data)

    def _note_error(self, data: bytes) -> None:
        try:
            found = _decode_type(data)
        except DECODE_ERRORS:
            return
        is_bare = isinstance(found.message, str) and (not found.type or found.type.endswith("error"))
        if found.type == "error" or is_bare or (found.error and not found.type):
            self._reply.error = self._reply.error or read_refusal(data)

    def _document(self, data: bytes, shape: type[Struct]) -> Any:
        self._note_error(data)
        try:
            return msgspec.json.decode(data, type=shape)
        except DECODE_ERRORS:
            return None if self._reply.error else self._salvage(data, shape)

    def _object(self, kind: str, words: str) -> None:
        """Note a breach of the stream's grammar, with the event at hand. After an error, a stream may end anyhow."""
        if not self._reply.error:
            self._flaw(kind, f"{words}: {excerpt(self._data)}")

    def _open(self, piece: Piece) -> Piece:
        if len(self._pieces) >= MAX_PARTS + self._token_limit:
            self._flood("oversize", "more blocks or items than tokens")
        else:
            self._pieces.append(piece)
        if piece.call and piece.call.name:
            self.chunks += 1
            self.tool_chunks += 1
        return piece

    def _stray(self, kind: str) -> Piece:
        """Output in the wrong place is kept as what it says it is, so that it does not also count as lost."""
        return self._strays.setdefault(kind, Piece(kind))

    def _add(self, piece: Piece, text: str | None) -> None:
        if text:
            piece.text += text.encode()
            self.chunks += 1
            if piece.call:
                self.tool_chunks += 1

    def _texts(self) -> list[bytearray]:
        return [piece.text for piece in (*self._pieces, *self._strays.values())]

    def _reasoning_bytes(self) -> int:
        return sum(len(piece.text) for piece in (*self._pieces, *self._strays.values()) if piece.kind == "reasoning")

    def _end(self, *, intact: bool) -> None:
        choice = self._choice
        if not (self._has_begun or self._pieces or choice.finish):
            return
        self._choices[0] = choice
        for piece in (*self._pieces, *self._strays.values()):
            if piece.call:
                choice.calls[len(choice.calls)] = piece.call, piece.text
            elif piece.kind:
                getattr(choice, piece.kind).extend(piece.text)
