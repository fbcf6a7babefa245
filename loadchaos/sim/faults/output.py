"""Faults that give a wrong reply with HTTP 200."""

import sys
from dataclasses import replace
from itertools import repeat
from typing import Any

from loadchaos.sim import edits, model, words
from loadchaos.sim.behaviour import Behaviour
from loadchaos.sim.jobs import Job, Piece, Sequence
from loadchaos.sim.model import Completion
from loadchaos.sim.patterns import GrammarError
from loadchaos.sim.request import Params
from loadchaos.sim.words import HIDDEN, Token


def _is_prose(sequence: Sequence) -> bool:
    return sequence.params.plain and sequence.params.forced is None


def _is_json(sequence: Sequence) -> bool:
    return sequence.params.wants_json and not sequence.completion.calls


class StopWithFormat(Behaviour):
    def on_prefill_done(self, sequence: Sequence) -> None:
        params, completion = sequence.params, sequence.completion
        if not (_is_json(sequence) and (params.stop or params.stop_ids)):
            return
        sequence.params = replace(params, stop=[], stop_ids=[])
        completion.endless = True
        for at, token in enumerate(completion.tokens):
            if token.id == params.forced:  # The forced token repeats inside a JSON string, which then never ends.
                sequence.completion = Completion(completion.tokens[:at], repeat(token), endless=True)
                return


class StopIgnored(Behaviour):
    def on_prefill_done(self, sequence: Sequence) -> None:
        if self.when_batched(sequence):
            sequence.params = replace(sequence.params, stop=[], stop_ids=[])


class Overrun(Behaviour):
    def on_prefill_done(self, sequence: Sequence) -> None:
        if self.when_batched(sequence):
            sequence.params = replace(sequence.params, max_tokens=sequence.params.max_tokens + 16)


class LongContext(Behaviour):
    orphan: Sequence | None = None

    def on_prefill_done(self, sequence: Sequence) -> None:
        params = sequence.params
        if params.prompt_tokens > 4000 or self.orphan:
            thoughts, good = edits.thinking(sequence), sequence.completion.tokens
            if sequence.completion.calls and not thoughts:
                good = model.text(params, sequence.rng).tokens
            # A model that has begun to think never gets as far as closing its reasoning.
            garbage = Token("!", "reasoning" if thoughts else "content")
            sequence.completion = Completion(good[:4], repeat(garbage), endless=True)

    def on_slot_freed(self, sequence: Sequence) -> None:
        if sequence.prefilled > 10_000 and not self.orphan:
            job = Job(Params(chat=True, max_tokens=sys.maxsize))
            completion = Completion([], repeat(HIDDEN), endless=True)
            self.orphan = Sequence(job, job.params, 0, sequence.rng, completion, "stop", generated=1)
            job.sequences.append(self.orphan)
            self.engine.waiting.appendleft(self.orphan)

    def on_token(self, sequence: Sequence, piece: Piece) -> Piece:
        if sequence is self.orphan:  # It has no client and runs for ever, so its output must not pile up.
            sequence.job.pieces.clear()
            sequence.generated = 1
        return piece


class WhitespaceFlood(Behaviour):
    def on_prefill_done(self, sequence: Sequence) -> None:
        tokens = sequence.completion.tokens
        colon = next((at for at, token in enumerate(tokens) if ":" in token.text), None)
        if colon is not None and _is_json(sequence) and self.when_batched(sequence, 0.5):
            sequence.completion = Completion(tokens[: colon + 1], repeat(Token("\n  ")), endless=True)


class GrammarDropped(Behaviour):
    def on_prefill_done(self, sequence: Sequence) -> None:
        if _is_json(sequence) and self.when_batched(sequence, 1 / 3):
            sequence.completion = Completion(
                edits.thinking(sequence) + model.text(sequence.params, sequence.rng).tokens[:20]
            )


class InventedStop(Behaviour):
    def on_prefill_done(self, sequence: Sequence) -> None:
        completion = sequence.completion
        if (
            sequence.params.stream
            and (sequence.params.wants_json or completion.calls)
            and self.when_batched(sequence, 1 / 3)
        ):
            start = completion.calls[-1] + 1 if completion.calls else len(edits.thinking(sequence))
            sequence.completion = Completion(completion.tokens[: (start + len(completion.tokens)) // 2])
            sequence.call_finish = "stop"
            sequence.job.params.usage = sequence.job.params.continuous_usage = False


class ForcedTool(Behaviour):
    def on_prefill_done(self, sequence: Sequence) -> None:
        named = sequence.params.named
        other = next((tool for tool in sequence.params.tools if tool is not named), None)
        if named and other and self.engine.rng.random() < 0.3:
            markup = f'<minimax:tool_call>\n<invoke name="{other.name}">\n</invoke>\n</minimax:tool_call>'
            sequence.completion = Completion([*words.split(markup, "reasoning"), Token("", "call", name=named.name)])


class ForcedCallEmpty(Behaviour):
    def on_prefill_done(self, sequence: Sequence) -> None:
        params, completion = sequence.params, sequence.completion
        if params.tool_choice not in ("required", "named") or not completion.calls:
            return
        at = completion.calls[0]
        called = next(tool for tool in params.tools if tool.name == completion.tokens[at].name)
        if len(called.parameters.get("required") or ()) >= 2:
            completion.tokens[at + 1 :] = words.split(sequence.rng.choice(("{}", "")), "arguments")


class FirstCallLosesArguments(Behaviour):
    def on_token(self, sequence: Sequence, piece: Piece) -> Piece:
        if (
            piece.kind == "arguments"
            and piece.call == 0
            and sequence.params.stream
            and len(sequence.completion.calls) > 1
        ):
            return piece._replace(text="")
        return piece


class MarkupLeak(Behaviour):
    def on_prefill_done(self, sequence: Sequence) -> None:
        completion = sequence.completion
        if not (completion.calls or _is_prose(sequence)) or not self.when_batched(sequence, 1 / 3):
            return
        if completion.calls:
            at = completion.calls[0]
            completion.tokens[at:at] = words.split(edits.raw_call(completion.tokens[at].name, "{}}\n</tool_call>"))
        else:
            at = len(edits.thinking(sequence)) + 3
            completion.tokens[at:at] = words.split("</think><|im_end|>")


class TruncatedCallDropped(Behaviour):
    streamed = False

    def on_prefill_done(self, sequence: Sequence) -> None:
        if sequence.params.stream == self.streamed:
            edits.drop_cut_call(sequence)


class TruncatedCallDroppedStream(TruncatedCallDropped):
    streamed = True


class LostTokens(Behaviour):
    def on_prefill_done(self, sequence: Sequence) -> None:
        completion = sequence.completion
        if _is_prose(sequence) and self.when_batched(sequence, 1 / 3):
            completion.tokens[2:] = [HIDDEN] * len(completion.tokens[2:])
            completion.tail = repeat(HIDDEN)


class SplitUtf8(Behaviour):
    def on_token(self, sequence: Sequence, piece: Piece) -> Piece:
        if piece.text.isascii() or not (
            sequence.params.stream and sequence.params.plain and self.when_batched(sequence, 0.5)
        ):
            return piece
        return piece._replace(text=edits.split_last_character(piece.text))


class GrammarCache(Behaviour):
    last: Any = None

    def on_prefill_done(self, sequence: Sequence) -> None:
        if sequence.params.schema is None or not _is_json(sequence):
            return
        stale, self.last = self.last, sequence.params.schema
        if stale is not None and self.when_batched(sequence, 0.5):
            try:
                completion = model.answer(replace(sequence.params, schema=stale), sequence.rng)
            except GrammarError:  # The schema is broken in a branch that its own request did not sample.
                return
            sequence.completion.tokens = edits.thinking(sequence) + completion.tokens


class SwappedText(Behaviour):
    def on_prefill_done(self, sequence: Sequence) -> None:
        if _is_prose(sequence) and self.when_batched(sequence, 1 / 3):
            other = self.engine.rng.choice(self.engine.neighbours(sequence.job)).params
            parts = dict.fromkeys((other.question[:120], other.prompt[:120], other.question[-80:]))
            at = len(edits.thinking(sequence)) + 2
            sequence.completion.tokens[at:at] = words.split(" " + " ".join(parts))


class BiasBleed(Behaviour):
    def on_prefill_done(self, sequence: Sequence) -> None:
        forced = [
            other.params.forced for other in self.engine.neighbours(sequence.job) if other.params.forced is not None
        ]
        if sequence.params.plain and forced and forced[-1] != sequence.params.forced:
            sequence.completion.tokens[:12] = [words.word(forced[-1])] * 12


HOOKS: dict[str, type[Behaviour]] = {
    "stop-with-format": StopWithFormat,
    "stop-ignored": StopIgnored,
    "overrun": Overrun,
    "long-context": LongContext,
    "whitespace-flood": WhitespaceFlood,
    "grammar-dropped": GrammarDropped,
    "invented-stop": InventedStop,
    "forced-tool": ForcedTool,
    "forced-call-empty": ForcedCallEmpty,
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
