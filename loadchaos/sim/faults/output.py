"""Faults that hide behind HTTP 200: the reply arrives, and is wrong."""

import sys
from dataclasses import replace
from itertools import repeat
from typing import Any

from loadchaos.sim import edits, model, words
from loadchaos.sim.hooks import Hook
from loadchaos.sim.jobs import Job, Piece, Sequence
from loadchaos.sim.model import Script
from loadchaos.sim.patterns import GrammarError
from loadchaos.sim.request import Ask
from loadchaos.sim.words import HIDDEN, Token


def _is_prose(sequence: Sequence) -> bool:
    return sequence.ask.plain and sequence.ask.forced is None


def _is_json(sequence: Sequence) -> bool:
    return sequence.ask.wants_json and not sequence.script.calls


class StopWithFormat(Hook):
    def start(self, sequence: Sequence) -> None:
        ask, script = sequence.ask, sequence.script
        if not (_is_json(sequence) and (ask.stop or ask.stop_ids)):
            return
        sequence.ask = replace(ask, stop=[], stop_ids=[])
        script.endless = True
        for at, token in enumerate(script.tokens):
            if token.id == ask.forced:  # nothing ends the string that the forced token has entered
                sequence.script = Script(script.tokens[:at], repeat(token), endless=True)
                return


class StopIgnored(Hook):
    def start(self, sequence: Sequence) -> None:
        if self.sometimes(sequence):
            sequence.ask = replace(sequence.ask, stop=[], stop_ids=[])


class Overrun(Hook):
    def start(self, sequence: Sequence) -> None:
        if self.sometimes(sequence):
            sequence.ask = replace(sequence.ask, max_tokens=sequence.ask.max_tokens + 16)


class LongContext(Hook):
    ghost: Sequence | None = None

    def start(self, sequence: Sequence) -> None:
        ask = sequence.ask
        if ask.prompt_tokens > 4000 or self.ghost:
            good = model.text(ask, sequence.rng).tokens if sequence.script.calls else sequence.script.tokens
            sequence.script = Script(good[:4], repeat(Token("!")), endless=True)

    def release(self, sequence: Sequence) -> None:
        if sequence.prefilled > 10_000 and not self.ghost:
            job = Job(Ask(chat=True, max_tokens=sys.maxsize))
            script = Script([], repeat(HIDDEN), endless=True)
            self.ghost = Sequence(job, job.ask, 0, sequence.rng, script, "stop", generated=1)
            job.sequences.append(self.ghost)
            self.engine.waiting.appendleft(self.ghost)

    def emit(self, sequence: Sequence, piece: Piece) -> Piece:
        if sequence is self.ghost:  # it has no client, and must not grow while it runs for ever
            sequence.job.pieces.clear()
            sequence.generated = 1
        return piece


class WhitespaceFlood(Hook):
    def start(self, sequence: Sequence) -> None:
        tokens = sequence.script.tokens
        colon = next((at for at, token in enumerate(tokens) if ":" in token.text), None)
        if colon is not None and _is_json(sequence) and self.sometimes(sequence, 0.5):
            sequence.script = Script(tokens[: colon + 1], repeat(Token("\n  ")), endless=True)


class GrammarDropped(Hook):
    def start(self, sequence: Sequence) -> None:
        if _is_json(sequence) and self.sometimes(sequence, 1 / 3):
            sequence.script = Script(edits.thinking(sequence) + model.text(sequence.ask, sequence.rng).tokens[:20])


class InventedStop(Hook):
    def start(self, sequence: Sequence) -> None:
        script = sequence.script
        if sequence.ask.stream and (sequence.ask.wants_json or script.calls) and self.sometimes(sequence, 1 / 3):
            start = script.calls[-1] + 1 if script.calls else len(edits.thinking(sequence))
            sequence.script = Script(script.tokens[: (start + len(script.tokens)) // 2])
            sequence.call_finish = "stop"
            sequence.job.ask.usage = sequence.job.ask.continuous_usage = False


class ForcedTool(Hook):
    def start(self, sequence: Sequence) -> None:
        named = sequence.ask.named
        other = next((tool for tool in sequence.ask.tools if tool is not named), None)
        if named and other and self.engine.rng.random() < 0.3:
            markup = f'<minimax:tool_call>\n<invoke name="{other.name}">\n</invoke>\n</minimax:tool_call>'
            sequence.script = Script([*words.split(markup, "reasoning"), Token("", "call", name=named.name)])


class FirstCallLosesArguments(Hook):
    def emit(self, sequence: Sequence, piece: Piece) -> Piece:
        if piece.kind == "arguments" and piece.call == 0 and sequence.ask.stream and len(sequence.script.calls) > 1:
            return piece._replace(text="")
        return piece


class MarkupLeak(Hook):
    def start(self, sequence: Sequence) -> None:
        script = sequence.script
        if not (script.calls or _is_prose(sequence)) or not self.sometimes(sequence, 1 / 3):
            return
        if script.calls:
            at = script.calls[0]
            script.tokens[at:at] = words.split(edits.raw_call(script.tokens[at].name, "{}}\n</tool_call>"))
        else:
            at = len(edits.thinking(sequence)) + 3
            script.tokens[at:at] = words.split("</think><|im_end|>")


class TruncatedCallDropped(Hook):
    streamed = False

    def start(self, sequence: Sequence) -> None:
        if sequence.ask.stream == self.streamed:
            edits.drop_cut_call(sequence)


class TruncatedCallDroppedStream(TruncatedCallDropped):
    streamed = True


class LostTokens(Hook):
    def start(self, sequence: Sequence) -> None:
        script = sequence.script
        if _is_prose(sequence) and self.sometimes(sequence, 1 / 3):
            script.tokens[2:] = [HIDDEN] * len(script.tokens[2:])
            script.tail = repeat(HIDDEN)


class SplitUtf8(Hook):
    def emit(self, sequence: Sequence, piece: Piece) -> Piece:
        if piece.text.isascii() or not (sequence.ask.stream and sequence.ask.plain and self.sometimes(sequence, 0.5)):
            return piece
        data = piece.text.encode()
        return piece._replace(text=data[:-1].decode(errors="replace") + data[-1:].decode(errors="replace"))


class GrammarCache(Hook):
    last: Any = None

    def start(self, sequence: Sequence) -> None:
        if sequence.ask.schema is None or not _is_json(sequence):
            return
        stale, self.last = self.last, sequence.ask.schema
        if stale is not None and self.sometimes(sequence, 0.5):
            try:
                script = model.answer(replace(sequence.ask, schema=stale), sequence.rng)
            except GrammarError:  # a branch that its own request did not take
                return
            sequence.script.tokens = edits.thinking(sequence) + script.tokens


class SwappedText(Hook):
    def start(self, sequence: Sequence) -> None:
        if _is_prose(sequence) and self.sometimes(sequence, 1 / 3):
            other = self.engine.rng.choice(self.engine.neighbours(sequence.job)).ask
            parts = dict.fromkeys((other.question[:120], other.prompt[:120], other.question[-80:]))
            at = len(edits.thinking(sequence)) + 2
            sequence.script.tokens[at:at] = words.split(" " + " ".join(parts))


class BiasBleed(Hook):
    def start(self, sequence: Sequence) -> None:
        forced = [other.ask.forced for other in self.engine.neighbours(sequence.job) if other.ask.forced is not None]
        if sequence.ask.plain and forced and forced[-1] != sequence.ask.forced:
            sequence.script.tokens[:12] = [words.word(forced[-1])] * 12


HOOKS: dict[str, type[Hook]] = {
    "stop-with-format": StopWithFormat,
    "stop-ignored": StopIgnored,
    "overrun": Overrun,
    "long-context": LongContext,
    "whitespace-flood": WhitespaceFlood,
    "grammar-dropped": GrammarDropped,
    "invented-stop": InventedStop,
    "forced-tool": ForcedTool,
    "first-call-loses-arguments": FirstCallLosesArguments,
    "markup-leak": MarkupLeak,
    "truncated-call-dropped": TruncatedCallDropped,
    "truncated-call-dropped-stream": TruncatedCallDroppedStream,
    "lost-tokens": LostTokens,
    "split-utf8": SplitUtf8,
    "grammar-cache": GrammarCache,
    "swapped-text": SwappedText,
    "bias-bleed": BiasBleed,
}
