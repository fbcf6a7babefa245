"""The reply of the Messages API, and the grammar of its stream."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import msgspec
from msgspec import Struct

from loadchaos.apis.typed_events import Piece, TypedEventsDecoder
from loadchaos.data.exchange import EARLY_FINISHES, Call, Usage, clip
from loadchaos.data.units import Json

_FINISHES = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "pause_turn": "stop",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "tool_use": "tool_calls",
    "refusal": "content_filter",
    "abort": "abort",
    "error": "error",
}
_BLOCKS = {"text": "content", "thinking": "reasoning", "tool_use": "call"}
_DELTAS = {"text_delta": "content", "thinking_delta": "reasoning", "input_json_delta": "call"}


class Block(Struct, gc=False):
    type: str = ""
    text: str | None = None
    thinking: str | None = None
    signature: Any = None
    data: Any = None
    id: str | None = None
    name: str | None = None
    input: Any = None


class Counts(Struct, gc=False):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None


class Message(Struct, gc=False):
    id: str | None = None
    content: list[Block] | None = None
    stop_reason: str | None = None
    usage: Counts | None = None


class Delta(Struct, gc=False):
    type: str | None = None
    text: str | None = None
    thinking: str | None = None
    signature: Any = None
    partial_json: str | None = None
    stop_reason: str | None = None


class Event(Struct, gc=False):
    type: str = ""
    index: int | None = None
    delta: Delta | None = None
    content_block: Block | None = None
    message: Message | None = None
    usage: Counts | None = None


def _add_seal(piece: Piece, seal: Any) -> None:
    if isinstance(seal, str):
        piece.seal += seal


def _sealed_block(piece: Piece) -> Json:
    if piece.kind == "reasoning":
        return {"type": "thinking", "thinking": piece.text.decode(), "signature": piece.seal}
    return {"type": "redacted_thinking", "data": piece.seal}


class MessagesDecoder(TypedEventsDecoder):
    EVENT, DECODER = Event, msgspec.json.Decoder(Event)

    def __init__(self, *, streamed: bool, token_limit: int, status: int = 200) -> None:
        super().__init__(streamed=streamed, token_limit=token_limit, status=status)
        self._blocks: dict[int | None, Piece] = {}
        self._inputs: dict[Piece, bytes] = {}
        """The input with which each call's block started. Its deltas take the place of that, if there are any."""
        self._counts = Counts()
        self._is_closing = False

    def _read_whole(self, data: bytes) -> None:
        if (message := self._document(data, Message)) is None or message.content is None:
            return
        self._begin(message)
        self._finish(message.stop_reason)
        self._has_ended = True

    def _see(self, event: Event) -> None:
        if self._has_begun == (event.type == "message_start"):
            self._object("order", f"`{event.type}` came {'again' if self._has_begun else 'before `message_start`'}")
            self._has_begun = True
        elif self._is_closing and event.type.startswith("content_block"):
            self._object("order", f"`{event.type}` came after `message_delta`")

    def _begin(self, message: Message) -> None:
        self._has_begun, self._reply.id = True, self._reply.id or clip(message.id or "", 200)
        self._count(message.usage)
        for block in message.content or ():
            self._open_block(block).is_open = False

    def _open_block(self, block: Block) -> Piece:
        kind = _BLOCKS.get(block.type, "")
        call = Call(clip(block.id or "", 200), clip(block.name or "", 1000)) if kind == "call" else None
        piece = self._open(Piece(kind, call))
        if block.type == "thinking":
            _add_seal(piece, block.signature)
        elif block.type == "redacted_thinking":
            _add_seal(piece, block.data)
        if call and not self.flooded:
            if not isinstance(block.input, dict | None):
                self._object("wrong-type", "the `input` of a call is not an object")
            given = block.input.encode() if isinstance(block.input, str) else msgspec.json.encode(block.input or {})
            self._inputs[piece] = given
        elif kind:
            self._add(piece, block.text or block.thinking)
        return piece

    def _finish(self, reason: str | None) -> None:
        if reason:
            unmapped = reason if reason in EARLY_FINISHES else f"stop_reason {clip(reason, 60)}"
            finish = _FINISHES.get(reason, unmapped)
            if self._choice.finish not in (None, finish):
                self._flaw("two-finishes", f"{self._choice.finish}, then {finish}")
            self._choice.finish = finish

    def _count(self, given: Counts | None) -> None:
        """Counts are cumulative, so a later one replaces an earlier one. The first of the prompt may be a guess."""
        if given is None:
            return
        counts = self._counts
        if given.output_tokens is not None:
            if self._is_closing and given.output_tokens < (counts.output_tokens or 0):
                self._object("usage-fell", f"`output_tokens` fell from {counts.output_tokens}")
            counts.output_tokens = given.output_tokens
        if given.input_tokens or given.cache_read_input_tokens or given.cache_creation_input_tokens:
            for field in "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens":
                if (count := getattr(given, field)) is not None:
                    setattr(counts, field, count)
        # Unlike the other APIs, this one leaves cached tokens out of `input_tokens`.
        cached = counts.cache_read_input_tokens
        prompt = (counts.input_tokens or 0) + (cached or 0) + (counts.cache_creation_input_tokens or 0)
        self._reply.usage = Usage(prompt or None, counts.output_tokens, cached_tokens=cached)

    def _message_start(self, event: Event) -> None:
        self._begin(event.message or Message())

    def _block_start(self, event: Event) -> None:
        if event.index in self._blocks:
            self._object("block-index", f"block {event.index} started twice")
        elif event.index != len(self._pieces):
            self._object("block-index", f"the block at place {len(self._pieces)} has the index {event.index}")
        piece = self._open_block(event.content_block or Block())
        if not self.flooded:
            self._blocks[event.index] = piece

    def _open_at(self, event: Event) -> Piece | None:
        """Blocks may overlap: llama.cpp sends all their stops last."""
        piece = self._blocks.get(event.index)
        if piece is None or not piece.is_open:
            self._object("order", f"block {event.index} {'has stopped' if piece else 'never started'}")
        return piece

    def _block_delta(self, event: Event) -> None:
        piece, delta = self._open_at(event), event.delta
        if piece and delta and piece.kind == "reasoning":
            _add_seal(piece, delta.signature)
        if delta is None or (kind := _DELTAS.get(delta.type or "")) is None or (piece and not piece.kind):
            return
        if piece and piece.kind != kind:
            self._object("delta-type", f"a `{delta.type}` is in a block of another type")
        if piece is None or piece.kind != kind:
            if kind == "call":
                return
            piece = self._stray(kind)
        self._add(piece, delta.text or delta.partial_json or delta.thinking)

    def _block_stop(self, event: Event) -> None:
        if piece := self._open_at(event):
            piece.is_open = False

    def _message_delta(self, event: Event) -> None:
        if any(piece.is_open for piece in self._pieces):
            self._object("order", "a block had not stopped before `message_delta`")
        self._finish(event.delta.stop_reason if event.delta else None)
        self._count(event.usage)
        self._is_closing = True

    def _message_stop(self, event: Event) -> None:
        self._has_ended = True

    def _end(self, *, intact: bool) -> None:
        if self._choice.finish and not self._has_ended:
            if intact:
                self._object("no-terminal", "no `message_stop` came after")
            else:
                self._choice.finish = None
        for piece, given in self._inputs.items():
            if not piece.text and not piece.is_open:
                piece.text += given
        self._choice.sealed = [_sealed_block(piece) for piece in self._pieces if piece.seal]
        super()._end(intact=intact)

    HANDLERS: ClassVar[Mapping[str, Callable[[Any, Any], None]]] = {
        "message_start": _message_start,
        "content_block_start": _block_start,
        "content_block_delta": _block_delta,
        "content_block_stop": _block_stop,
        "message_delta": _message_delta,
        "message_stop": _message_stop,
    }
