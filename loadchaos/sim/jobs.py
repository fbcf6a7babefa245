"""A request inside the engine: its sequences, when each ends, and the output that waits for the client."""

import asyncio
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple

from loadchaos.sim.model import Script
from loadchaos.sim.request import Ask, Refusal
from loadchaos.sim.words import HIDDEN, Kind, Token


class Piece(NamedTuple):
    """What one step gives the client, for one choice."""

    choice: int
    kind: Kind
    text: str
    name: str = ""
    call: int = 0
    sampled: tuple[str, ...] = ()  # the tokens behind the text, where logprobs were asked for
    finish: str | None = None
    stop_reason: str | int | None = None


@dataclass(eq=False)
class Job:
    ask: Ask
    batch: int = 1  # wake a streaming client once this many pieces wait
    comment_s: float | None = None
    sequences: list["Sequence"] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)
    ready: asyncio.Event = field(default_factory=asyncio.Event)
    error: Refusal | None = None
    cut: bool = False  # close the connection without a word
    miscount: int = 0  # added to total_tokens

    @property
    def over(self) -> bool:
        return self.cut or self.error is not None or all(sequence.finish for sequence in self.sequences)

    @property
    def generated(self) -> int:
        return sum(sequence.generated for sequence in self.sequences)

    def deliver(self, piece: Piece) -> None:
        self.pieces.append(piece)
        if piece.finish or (self.ask.stream and len(self.pieces) >= self.batch):
            self.ready.set()


@dataclass(eq=False)
class Sequence:
    """One choice of a job. It takes one slot."""

    job: Job
    ask: Ask
    index: int
    rng: Random
    script: Script
    call_finish: str
    prefilled: int = 0
    generated: int = 0
    calls: int = 0
    finish: str | None = None
    abandoned: bool = False  # to be aborted once its prefill is over
    _held: str = ""  # text that may turn out to be the start of a stop string

    def advance(self) -> Piece:
        """Generate one token."""
        ask, token = self.ask, self._next()
        self.generated += 1
        may_stop = self.generated > ask.min_tokens
        reason: str | int | None = None
        if token is None:
            token, self.finish = HIDDEN, self.call_finish if self.calls else "stop"
        elif may_stop and token.id in ask.stop_ids:
            token, self.finish, reason = HIDDEN, "stop", token.id
        self.calls += token.kind == "call"
        kind, text = token.kind, token.text
        if ask.stop and kind == "content":
            text, reason = self._watch(text, may_stop)
            self.finish = "stop" if reason else None
        if not self.finish and self.generated >= ask.max_tokens:
            self.finish = "length"
        if self._held and (self.finish or kind == "call"):
            if kind in ("content", "hidden"):
                kind, text = "content", text + self._held
            else:
                self.job.deliver(Piece(self.index, "content", self._held))
            self._held = ""
        sampled = () if ask.logprobs is None else (token.text or token.name,)
        return Piece(self.index, kind, text, token.name, self.calls - 1, sampled, self.finish, reason)

    def _next(self) -> Token | None:
        script = self.script
        if self.generated < len(script.tokens):
            return script.tokens[self.generated]
        if script.tail and (script.endless or self.ask.ignore_eos or self.generated < self.ask.min_tokens):
            return next(script.tail)
        return None

    def _watch(self, text: str, may_stop: bool) -> tuple[str, str | None]:
        """Return the text that is safe to send, and the stop string if one has now appeared."""
        text, self._held = self._held + text, ""
        if may_stop and (hits := [(text.find(stop), stop) for stop in self.ask.stop if stop in text]):
            at, stop = min(hits)
            return text[:at] + (stop if self.ask.include_stop else ""), stop
        for at in range(len(text)):
            if any(stop.startswith(text[at:]) for stop in self.ask.stop):
                self._held = text[at:]
                return text[:at], None
        return text, None
