"""Healthy behaviour that looks like a fault, where a trait is not enough to describe it."""

import math
import time
from itertools import cycle, islice, pairwise
from random import Random

from loadchaos.sim import edits, log, model, words
from loadchaos.sim.engine import Engine
from loadchaos.sim.hooks import Hook
from loadchaos.sim.jobs import Sequence
from loadchaos.sim.metrics import Stats
from loadchaos.sim.request import Refusal
from loadchaos.sim.words import HIDDEN, Token


class BatchDrift(Hook):
    def start(self, sequence: Sequence) -> None:
        if sequence.ask.plain and sequence.ask.forced is None and self.sometimes(sequence, 0.5):
            sequence.script.tokens[8:] = model.text(sequence.ask, Random(self.engine.rng.random())).tokens[8:]


class LoopyModel(Hook):
    """It draws on the sequence's own generator, so load has no say, and a greedy request misbehaves alone too."""

    def start(self, sequence: Sequence) -> None:
        ask, script, rng = sequence.ask, sequence.script, sequence.rng
        if ask.grammar or ask.forced is not None or rng.random() >= 0.08:
            return
        if script.calls:
            script.tokens[script.calls[-1] + 1 :] = words.split('{"input": "unknown"}', "arguments")
            return
        match rng.choice(("loop", "blanks", "empty")):
            case "loop":
                script.tokens[12:] = islice(cycle(script.tokens[3 : rng.choice((4, 7, 12))]), 400)
            case "blanks":
                script.tokens[8:8] = [Token(rng.choice(" \n"))] * rng.randint(20, 40)
            case "empty":
                script.tokens.clear()


class Reasoning(Hook):
    def start(self, sequence: Sequence) -> None:
        ask, rng = sequence.ask, sequence.rng
        if ask.chat and ask.thinking and not sequence.script.endless:
            thoughts = islice(words.prose(rng, not ask.prompt.isascii()), rng.randint(100, 300))
            sequence.script.tokens[:0] = [Token(token.text, "reasoning") for token in thoughts]


class WholeCalls(Hook):
    """Ollama holds a call back until it parses."""

    def start(self, sequence: Sequence) -> None:
        edits.drop_cut_call(sequence)
        tokens = sequence.script.tokens
        for start, end in pairwise([*sequence.script.calls, len(tokens)]):
            arguments = [token.text for token in tokens[start:end] if token.kind == "arguments"]
            whole = tokens[start]._replace(text="".join(arguments))
            tokens[start : start + len(arguments) + 1] = [HIDDEN] * len(arguments) + [whole]


class NoisyLog(Hook):
    def start(self, sequence: Sequence) -> None:
        if sequence.ask.stream or (at := edits.cut_call(sequence)) is None:
            return
        log.traceback(
            "hermes_tool_parser.py:117",
            "Error in extracting tool call from response.",
            f"json.decoder.JSONDecodeError: Unterminated string starting at: line 2 column {sequence.ask.max_tokens}",
            ("tool_parsers/hermes_tool_parser.py", 92, "extract_tool_calls", "json.loads(match[0])"),
        )
        if sequence.ask.tool_choice == "auto":  # what the parser gave up on is returned as text
            tokens = sequence.script.tokens
            tokens[at:] = [Token(edits.raw_call(token.name, "") if token.name else token.text) for token in tokens[at:]]

    def refuse(self, refusal: Refusal) -> None:
        if refusal.cause == "grammar":
            frame = ("v1/structured_output/backend_xgrammar.py", 271, "validate_xgrammar_grammar", "compile(schema)")
            log.traceback("serving.py:246", "Error in preprocessing prompt inputs", f"ValueError: {refusal}", frame)


class OtherTenants(Hook):
    def observe(self, stats: Stats) -> None:
        age_s = time.time() - stats.started
        others = Random(int(age_s * 2)).randint(1, 4)
        stats.running += others
        stats.kv += 0.01 * others
        stats.generated += int(400 * age_s)
        stats.released += 100 * int(4 * age_s)
        stats.prompt_tokens += 150 * int(4 * age_s)
        stats.steps += int(160 * age_s)


class CachedKv(Hook):
    cached = 0.0

    def release(self, sequence: Sequence) -> None:
        self.cached = min(0.9, self.cached + (sequence.prefilled + sequence.generated) / 100_000)

    def observe(self, stats: Stats) -> None:
        stats.kv += self.cached


class Noisy(Hook):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._phase = engine.rng.uniform(0, 100) - time.monotonic()

    def _wander(self) -> float:
        now = time.monotonic() + self._phase
        return (math.sin(now / 0.7) + math.sin(now / 2.3) + math.sin(now / 5.9)) / 3

    def pace(self) -> float:
        return 1 + 0.15 * self._wander() + self.engine.rng.uniform(-0.2, 0.2)

    def observe(self, stats: Stats) -> None:
        stats.memory += 200e6 * (1 - math.exp(-stats.finishes.total() / 100)) + 15e6 * self._wander()


# In the order in which they rewrite a script.
ODDITY_HOOKS: dict[str, type[Hook]] = {
    "batch-drift": BatchDrift,
    "loopy-model": LoopyModel,
    "reasoning": Reasoning,
    "noisy-log": NoisyLog,
    "ollama": WholeCalls,
    "other-tenants": OtherTenants,
    "cached-kv": CachedKv,
    "noisy": Noisy,
}
