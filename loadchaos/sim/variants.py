"""The healthy variants that need code. Those that differ only in settings are in traits.py."""

import math
import re
import time
from itertools import cycle, islice, pairwise
from random import Random

from loadchaos.sim import edits, log, model, words
from loadchaos.sim.behaviour import Behaviour
from loadchaos.sim.engine import Engine
from loadchaos.sim.jobs import Job, Sequence
from loadchaos.sim.metrics import Stats
from loadchaos.sim.request import Json, Refusal
from loadchaos.sim.thinking import THINKING_HOOKS
from loadchaos.sim.words import HIDDEN, Token


class BatchDrift(Behaviour):
    def on_prefill_done(self, sequence: Sequence) -> None:
        if sequence.params.plain and sequence.params.forced is None and self.when_batched(sequence, 0.5):
            sequence.completion.tokens[8:] = model.text(sequence.params, Random(self.engine.rng.random())).tokens[8:]


class LoopyModel(Behaviour):
    """It uses the sequence's own random generator, so a greedy request misbehaves the same alone as under load."""

    def on_prefill_done(self, sequence: Sequence) -> None:
        params, completion, rng = sequence.params, sequence.completion, sequence.rng
        if params.grammar or params.forced is not None or rng.random() >= 0.08:
            return
        if completion.calls:
            completion.tokens[completion.calls[-1] + 1 :] = words.split('{"input": "unknown"}', "arguments")
            return
        match rng.choice(("loop", "blanks", "empty")):
            case "loop":
                loop = [token._replace(certainty="sure") for token in completion.tokens[3 : rng.choice((4, 7, 12))]]
                completion.tokens[12:] = islice(cycle(loop), 400)
            case "blanks":
                completion.tokens[8:8] = [Token(rng.choice(" \n"))] * rng.randint(20, 40)
            case "empty":
                completion.tokens.clear()


class AbortOnShutdown(Behaviour):
    def on_shutdown(self) -> None:
        self.engine.fail_all(Refusal(503, "The request was aborted because the server is shutting down."))


class WholeCalls(Behaviour):
    """Ollama holds a call back until it parses."""

    def on_prefill_done(self, sequence: Sequence) -> None:
        edits.drop_cut_call(sequence)
        tokens = sequence.completion.tokens
        for start, end in pairwise([*sequence.completion.calls, len(tokens)]):
            arguments = [token.text for token in tokens[start:end] if token.kind == "arguments"]
            whole = tokens[start]._replace(text="".join(arguments))
            tokens[start : start + len(arguments) + 1] = [HIDDEN] * len(arguments) + [whole]


class CopiesCallIds(Behaviour):
    """Kimi K2 writes a call's id itself, in the form of the ids before it. vLLM's parser drops a call with another."""

    def on_prefill_done(self, sequence: Sequence) -> None:
        calls, tokens = sequence.completion.calls, sequence.completion.tokens
        if calls and not all(re.fullmatch(r".+:\d+", call_id) for call_id in sequence.params.past_call_ids):
            tokens[calls[0] :] = [HIDDEN] * (len(tokens) - calls[0])


class NoisyLog(Behaviour):
    def on_prefill_done(self, sequence: Sequence) -> None:
        if sequence.params.stream or (at := edits.cut_call(sequence)) is None:
            return
        log.traceback(
            "hermes_tool_parser.py:117",
            "Error in extracting tool call from response.",
            "json.decoder.JSONDecodeError: Unterminated string starting at: "
            f"line 2 column {sequence.params.max_tokens}",
            ("tool_parsers/hermes_tool_parser.py", 92, "extract_tool_calls", "json.loads(match[0])"),
        )
        if sequence.params.tool_choice == "auto":  # A call that cannot be parsed is returned as text.
            tokens = sequence.completion.tokens
            tokens[at:] = [Token(edits.raw_call(token.name, "") if token.name else token.text) for token in tokens[at:]]

    def on_refusal(self, refusal: Refusal) -> None:
        if refusal.cause == "grammar":
            frame = ("v1/structured_output/backend_xgrammar.py", 271, "validate_xgrammar_grammar", "compile(schema)")
            log.traceback("serving.py:246", "Error in preprocessing prompt inputs", f"ValueError: {refusal}", frame)


class ExtraEvents(Behaviour):
    """Both specifications let a server add events of its own, and Messages allows more than one `message_delta`."""

    def on_event(self, job: Job, event: Json) -> list[Json]:
        if event["type"] == "message_delta":
            return [event | {"delta": {}, "usage": {"output_tokens": job.generated // 2}}, event]
        if event["type"] in ("content_block_start", "response.output_item.added"):
            return [event, {"type": "sim:trace", "delta": {"step": self.engine.stats.steps}, "index": "none"}]
        return [event]


class OtherTenants(Behaviour):
    def on_stats(self, stats: Stats) -> None:
        age_s = time.time() - stats.started
        others = Random(int(age_s * 2)).randint(1, 4)
        stats.running += others
        stats.kv += 0.01 * others
        stats.generated += int(400 * age_s)
        stats.released += 100 * int(4 * age_s)
        stats.prompt_tokens += 150 * int(4 * age_s)
        stats.prompts_released += 150 * int(4 * age_s)
        stats.steps += int(160 * age_s)


class CachedKv(Behaviour):
    cached = 0.0

    def on_slot_freed(self, sequence: Sequence) -> None:
        self.cached = min(0.9, self.cached + (sequence.prefilled + sequence.generated) / 100_000)

    def on_stats(self, stats: Stats) -> None:
        stats.kv += self.cached


class Noisy(Behaviour):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._phase = engine.rng.uniform(0, 100) - time.monotonic()

    def _drift(self) -> float:
        now = time.monotonic() + self._phase
        return (math.sin(now / 0.7) + math.sin(now / 2.3) + math.sin(now / 5.9)) / 3

    def step_time_factor(self) -> float:
        return 1 + 0.15 * self._drift() + self.engine.rng.uniform(-0.2, 0.2)

    def on_stats(self, stats: Stats) -> None:
        stats.memory += 200e6 * (1 - math.exp(-stats.finishes.total() / 100)) + 15e6 * self._drift()


# The hooks run in this order, so each sees the changes that those above it made to a completion.
VARIANT_HOOKS: dict[str, type[Behaviour]] = {
    "batch-drift": BatchDrift,
    "loopy-model": LoopyModel,
    **THINKING_HOOKS,
    "abort-on-shutdown": AbortOnShutdown,
    "copies-call-ids": CopiesCallIds,
    "noisy-log": NoisyLog,
    "ollama": WholeCalls,
    "extra-events": ExtraEvents,
    "other-tenants": OtherTenants,
    "cached-kv": CachedKv,
    "noisy": Noisy,
}
