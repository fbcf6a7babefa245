"""A reply, assembled from the bytes of a response within fixed limits."""

from collections import deque

import msgspec

from loadchaos.apis.chunk_template import ChunkTemplate, template_of
from loadchaos.apis.frames import (
    DECODE_ERRORS,
    CallDelta,
    Delta,
    Frame,
    FrameChoice,
    decode_frame,
    excerpt,
    read_refusal,
    salvage,
)
from loadchaos.apis.logprobs import MAX_LOGPROBS, has_logprobs, logprobs_in
from loadchaos.apis.sse import Framer
from loadchaos.data.exchange import Call, Choice, Flaw, Logprob, Reply, clip

MAX_HELD_BYTES = 16 << 20
"""The most that one response may make us keep: a line, a whole body, or the text of a stream."""
_BASE_BYTES, _BYTES_PER_TOKEN = 1 << 20, 4 << 10  # A token with 20 logprobs takes about 2 KB.
_MAX_PARTS, _MAX_COUNT = 256, 2**63
_RAW_HEAD_BYTES, _RAW_TAIL_PIECES = 3000, 8
_SPARE_MOULDS = 8
"""Each event that fits a mould earns one more, so a stream whose events all differ soon stops making them."""


class _Draft:
    """One choice so far. Text is kept as bytes: appending is cheap and ten thousand streams stay small."""

    __slots__ = ("calls", "content", "finish", "logprobs", "reasoning")

    def __init__(self) -> None:
        self.content, self.reasoning = bytearray(), bytearray()
        self.calls: dict[int, tuple[Call, bytearray]] = {}
        self.finish: str | None = None
        self.logprobs: list[Logprob] = []

    def choice(self) -> Choice:
        calls = [Call(call.id, call.name, arguments.decode()) for call, arguments in self.calls.values()]
        return Choice(self.content.decode(), self.reasoning.decode(), calls, self.finish, self.logprobs)


def _is_only_text(frame: Frame, index: int, text: str) -> bool:
    return frame == Frame(frame.id, [FrameChoice(index, Delta(text))])


class Assembler:
    """Feed it the body as it comes. It never raises on what a server sends; it sets `flooded` instead."""

    def __init__(self, *, streamed: bool, token_limit: int, status: int = 200) -> None:
        self.chunks = self.tool_chunks = 0
        """Events that carried content, reasoning or part of a call."""
        self.flooded = False
        self._streamed, self._status, self._token_limit = streamed, status, token_limit
        self._reply = Reply()
        self._drafts: dict[int, _Draft] = {}
        self._framer: Framer | None = None
        self._mould: ChunkTemplate | None = None
        self._moulds_left = _SPARE_MOULDS
        self._logprob_events_left = MAX_LOGPROBS
        self._whole = bytearray()
        self._is_whole = status != 200 or not streamed
        self._head = bytearray()
        self._tail: deque[bytes] = deque(maxlen=_RAW_TAIL_PIECES)
        self._bytes, self._next_audit = 0, _BASE_BYTES
        self._audit_chunks = 2 * token_limit + 64

    def feed(self, piece: bytes) -> int:
        """Take more bytes; return how many chunks of output they completed."""
        self._bytes += len(piece)
        if self._bytes <= _RAW_HEAD_BYTES:
            self._head += piece
        elif len(piece) <= _RAW_HEAD_BYTES and self._tail:
            self._tail.append(piece)
        else:
            self._keep_ends(piece)
        before = self.chunks
        if (mould := self._mould) and (text := mould.text_in(piece)):
            mould.content += text
            self.chunks += 1
            self._moulds_left += 1
        elif self._framer is not None:
            self._frame(self._framer, piece)
        else:
            self._hold(piece)
        if self._bytes > self._next_audit or self.chunks > self._audit_chunks:
            self._audit()
        return self.chunks - before

    def finish(self, *, intact: bool = True) -> Reply:
        """The reply. `intact` is False when the connection broke or we left, which explains a torn last event."""
        reply, body, flaws = self._reply, bytes(self._whole), list(self._reply.flaws)
        if self._status != 200:
            reply.error = read_refusal(body, self._status)
        elif self._framer is not None and not self.flooded:
            for kind, data in self._framer.close():
                self._event(kind, data)
            reply.flaws = flaws
        elif intact and not self.flooded and (body.strip() or not self._streamed):
            chunks = self.chunks
            self._event("data", body)
            self.chunks = chunks
            if self._streamed and self._drafts:
                self._flaw("not-a-stream", excerpt(body))
        if reply.usage and any(abs(count or 0) > _MAX_COUNT for count in msgspec.structs.astuple(reply.usage)):
            reply.usage = None  # It would overflow the checks' arithmetic.
            self._flaw("wrong-type", "a token count that does not fit 64 bits")
        reply.choices = {index: draft.choice() for index, draft in sorted(self._drafts.items())}
        return reply

    @property
    def raw(self) -> str:
        tail = b"".join(self._tail)
        skipped = self._bytes - len(self._head) - len(tail)
        gap = f"…\n[{skipped:,} bytes left out]\n…".encode() if skipped else b""
        return (self._head + gap + tail).decode(errors="backslashreplace")

    def _frame(self, framer: Framer, piece: bytes) -> None:
        is_fresh, self._mould = not framer.held, None
        frames = [self._event(kind, data) for kind, data in framer.feed(piece)]
        if is_fresh and self._moulds_left and len(frames) == 1 and (frame := frames[0]) and not self._reply.flaws:
            part = frame.choices[0] if frame.choices and len(frame.choices) == 1 else None
            if part and part.delta and (text := part.delta.content) and _is_only_text(frame, part.index, text):
                self._mould = template_of(piece, text.encode(), self._drafts[part.index].content)
                self._moulds_left -= 1

    def _keep_ends(self, piece: bytes) -> None:
        """Keep the head and the tail each in one stretch, so that `raw` has one gap and marks it."""
        room = _RAW_HEAD_BYTES - len(self._head)
        self._head += piece[:room]
        self._tail.clear()
        self._tail.append(piece[room:][-_RAW_HEAD_BYTES:])

    def _hold(self, piece: bytes) -> None:
        self._whole += piece
        if self._is_whole or not (start := piece.lstrip()[:1]):
            return
        # The first byte tells a stream from a document more surely than Content-Type does.
        self._is_whole = start in b"{[<"
        if not self._is_whole:
            self._framer = Framer()
            for kind, data in self._framer.feed(bytes(self._whole)):
                self._event(kind, data)
            self._whole.clear()

    def _audit(self) -> None:
        texts = [
            text for d in self._drafts.values() for text in (d.content, d.reasoning, *(a for _, a in d.calls.values()))
        ]
        held = len(self._whole) + sum(map(len, texts)) + (self._framer.held if self._framer else 0)
        if self.chunks > self._audit_chunks:
            self._audit_chunks = 2 * self.chunks
            # A gateway may split tokens into letters, but no token holds two words.
            words = sum(len(text.split()) for text in texts)
            if words > 1.5 * self._token_limit + 16 or self.chunks > 16 * self._token_limit + 1024:
                self._flood("endless", f"{self.chunks:,} chunks and no end")
        if held > MAX_HELD_BYTES or self._bytes > _BASE_BYTES + _BYTES_PER_TOKEN * self._token_limit:
            self._flood("oversize", f"{self._bytes:,} bytes and no end, starting {excerpt(bytes(self._head), 80)}")
        self._next_audit = self._bytes + (_BASE_BYTES >> 2)

    def _flood(self, kind: str, detail: str) -> None:
        self.flooded = True
        self._flaw(kind, detail)

    def _flaw(self, kind: str, detail: str) -> None:
        if all(flaw.kind != kind for flaw in self._reply.flaws):
            self._reply.flaws.append(Flaw(kind, detail))

    def _event(self, kind: str, data: bytes) -> Frame | None:
        reply = self._reply
        if kind != "data":
            if kind == "error":
                reply.error = reply.error or read_refusal(data)
            else:
                self._flaw("stray-line", excerpt(data))
            return None
        try:
            frame = decode_frame(data)
        except DECODE_ERRORS:
            if (mended := self._not_a_frame(data)) is None:
                return None
            frame = mended
        if frame.id != reply.id and frame.id:
            if reply.id and frame.choices:
                self._flaw("id-changed", f"{clip(reply.id, 80)}, then {clip(frame.id, 80)}")
            reply.id = reply.id or frame.id
        if frame.usage is not None:
            reply.usage = frame.usage.neutral()
        if frame.error or (frame.message and not frame.choices):
            reply.error = reply.error or read_refusal(data)
        if frame.choices:
            self._choices(frame, data)
            if self._logprob_events_left and has_logprobs(data):
                self._logprob_events_left -= 1
                for index, entries in logprobs_in(data):
                    if draft := self._drafts.get(index):
                        draft.logprobs += entries[: MAX_LOGPROBS - len(draft.logprobs)]
        return frame

    def _not_a_frame(self, data: bytes) -> Frame | None:
        if self._framer is not None and data.strip() in (b"[DONE]", b""):
            self._reply.done |= bool(data.strip())
            return None
        frame, flaw = salvage(data)
        if flaw:
            self._flaw(flaw.kind, flaw.detail)
        return frame

    def _choices(self, frame: Frame, data: bytes) -> None:
        for part in frame.choices or ():
            if (draft := self._drafts.get(part.index)) is None:
                if len(self._drafts) >= _MAX_PARTS:
                    return self._flood("oversize", f"more than {_MAX_PARTS} choices")
                draft = self._drafts[part.index] = _Draft()
            delta, text, output = part.delta or part.message, part.text, False
            if delta is not None:
                text = delta.content or text
                if thought := delta.reasoning or delta.reasoning_content:
                    draft.reasoning += thought.encode()
                    output = True
                if delta.tool_calls:
                    for position, call in enumerate(delta.tool_calls):
                        output |= self._call(draft, call, position if part.delta is None else call.index)
            if text:
                draft.content += text.encode()
                output = True
            if output:
                self.chunks += 1
                if draft.finish or self._reply.done:
                    self._flaw("after-end", excerpt(data))
            if part.finish_reason:
                finish = clip(part.finish_reason, 80)
                if draft.finish and draft.finish != finish:
                    self._flaw("two-finishes", f"{draft.finish}, then {finish}")
                draft.finish = finish
        return None

    def _call(self, draft: _Draft, delta: CallDelta, index: int | None) -> bool:
        name = delta.function and delta.function.name
        arguments = delta.function and delta.function.arguments
        if index is None:
            index = len(draft.calls) if name or not draft.calls else next(reversed(draft.calls))
        if index not in draft.calls:
            if len(draft.calls) >= _MAX_PARTS + self._token_limit:
                self._flood("oversize", "more tool calls than tokens")
                return False
            draft.calls[index] = Call(), bytearray()
        call, text = draft.calls[index]
        call.id = call.id or clip(delta.id or "", 200)
        if name and name != call.name:
            call.name = clip(call.name + name, 1000)
        if isinstance(arguments, dict):
            self._flaw("arguments-type", "an object")
            text += msgspec.json.encode(arguments)
        elif arguments:
            text += arguments.encode()
        self.tool_chunks += bool(name or arguments)
        return bool(name or arguments)
