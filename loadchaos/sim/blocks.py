"""What Messages and Responses share: a reply is a list of blocks, and its stream opens, fills and closes each."""

import uuid
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from msgspec.json import encode

from loadchaos.sim import replies
from loadchaos.sim.decoding import Ranked
from loadchaos.sim.engine import Engine
from loadchaos.sim.jobs import Job, Piece
from loadchaos.sim.request import Json
from loadchaos.sim.words import Kind


@dataclass
class Block:
    """An unbroken stretch of text, reasoning or refusal, or one tool call."""

    index: int
    kind: Kind
    name: str
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:16])
    call_id: str = ""  # This is set where the model writes the id itself.
    text: str = ""
    sampled: list[Ranked] = field(default_factory=list)


class BlockReply(ABC):
    """Renders one job, either whole or as a stream of named events."""

    def __init__(self, job: Job, engine: Engine) -> None:
        self._job, self._traits, self._hooks = job, engine.traits, engine.hooks
        self._blocks: list[Block] = []
        self._closed = 0  # This many of the blocks have been closed.
        self._last = Piece(0, "hidden", "")

    @abstractmethod
    def _open(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _fill(self, block: Block, piece: Piece) -> list[Json]: ...

    @abstractmethod
    def _close(self, block: Block) -> list[Json]: ...

    def keep_alive(self) -> bytes:
        return replies.comment(self._traits)

    def _take(self, pieces: list[Piece]) -> list[Json]:
        """Add pieces to the blocks, and return the events that say so."""
        events: list[Json] = []
        merging = self._traits.merge > 1 or not self._job.params.stream
        for piece in replies.merge(pieces) if merging else pieces:
            kind = "call" if piece.kind == "arguments" else piece.kind
            continues = piece.kind != "call" and bool(self._blocks) and self._blocks[-1].kind == kind
            if piece.kind == "call" or (piece.text and not continues and piece.kind != "arguments"):
                if not self._traits.blocks_overlap:
                    events += self._close_all()
                self._blocks.append(Block(len(self._blocks), kind, piece.name))
                if kind == "call" and self._traits.numbered_call_ids:
                    self._blocks[-1].call_id = replies.numbered_call_id(self._job.params, piece)
                events += self._open(self._blocks[-1])
                continues = True
            if continues and piece.text:
                self._blocks[-1].text += piece.text
                self._blocks[-1].sampled += piece.sampled
                events += self._fill(self._blocks[-1], piece)
            self._last = piece
        return events

    def _close_all(self) -> list[Json]:
        still_open, self._closed = self._blocks[self._closed :], len(self._blocks)
        return [event for block in still_open for event in self._close(block)]

    def _hooked(self, events: list[Json]) -> list[Json]:
        for hook in self._hooks:
            events = [changed for event in events for changed in hook.on_event(self._job, event)]
        return events

    def _frame(self, name: str, data: Json) -> bytes:
        return b"event: " + name.encode() + self._traits.newline + replies.event(encode(data), self._traits)
