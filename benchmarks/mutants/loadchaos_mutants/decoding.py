"""Bugs between the logits and the text, in the sampler that the V1 model runner uses and around it.

The CPU build has no Triton, so it runs the V1 model runner, whose `InputBatch` holds one row for each request. When a
request leaves, `condense` moves the last row into the gap. Worker modules must be imported after `cpu.shm`, which
replaces the GPU functions that they use.
"""

import dataclasses
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

from loadchaos_mutants.patching import around


def greedy_inherits_temperature(fired: Callable[[], None]) -> None:
    """Sampler takes a temperature of 0 for unset when it moves a request to a freed row, and keeps the row's own."""
    from vllm.v1.sample.sampler import Sampler
    from vllm.v1.worker.gpu_input_batch import InputBatch

    wrong_rows: list[int] = []

    @around(InputBatch, "condense")
    def _(condense, self):
        before = self.temperature_cpu.copy()
        condense(self)
        greedy_rows = [self.req_id_to_index[req_id] for req_id in self.greedy_reqs]
        for row in greedy_rows:
            self.temperature_cpu[row] = self.temperature_cpu[row] or before[row]
        wrong_rows[:] = [row for row in greedy_rows if self.temperature_cpu[row]]

    @around(Sampler, "sample")
    def _(sample, self, logits, *args, **kwargs):
        best = {row: int(logits[row].argmax()) for row in wrong_rows}
        sampled, logprobs = sample(self, logits, *args, **kwargs)
        for row, token in best.items():
            if sampled[row] != token:
                fired()
        return sampled, logprobs


def row_keeps_logit_bias(fired: Callable[[], None]) -> None:
    """Sampler keeps a row's logit bias when a request without one takes the row in the step in which it was freed."""
    from vllm.v1.sample.logits_processor.builtin import LogitBiasLogitsProcessor

    @around(LogitBiasLogitsProcessor, "update_state")
    def _(update_state, self, update):
        if update is None or update.batch_size < 2:
            return update_state(self, update)
        added = []
        for row, params, *tokens in update.added:
            if row in self.biases and not params.logit_bias:
                params = SimpleNamespace(logit_bias=self.biases[row])
                fired()
            added.append((row, params, *tokens))
        return update_state(self, dataclasses.replace(update, added=added))


def finish_resets_other_grammar(fired: Callable[[], None]) -> None:
    """Grammar cleanup after a structured request resets a neighbour's matcher, which starts its value again."""
    from vllm.v1.core.sched.scheduler import Scheduler

    cleanup_due = False

    @around(Scheduler, "_free_request")
    def _(free, self, request, *args, **kwargs):
        nonlocal cleanup_due
        cleanup_due |= request.use_structured_output
        return free(self, request, *args, **kwargs)

    # A reset in the middle of a step would reject a token that was already sampled, and fail the request loudly.
    @around(Scheduler, "schedule")
    def _(schedule, self, *args, **kwargs):
        nonlocal cleanup_due
        if cleanup_due:
            cleanup_due = False
            begun = (each for each in self.running if each.use_structured_output and each.num_output_tokens)
            grammars = (each.structured_output_request.grammar for each in begun)
            if grammar := next((each for each in grammars if not each.is_terminated()), None):
                grammar.reset()
                fired()
        return schedule(self, *args, **kwargs)


def neighbour_flushes_partial_character(fired: Callable[[], None]) -> None:
    """Detokenizer has one buffer for unfinished characters, so a neighbour's token flushes a request's as U+FFFD."""
    from tokenizers.decoders import DecodeStream
    from vllm.v1.engine.detokenizer import FastIncrementalDetokenizer

    held_tokens = WeakKeyDictionary()
    last_request = None

    @around(FastIncrementalDetokenizer, "_protected_step")
    def _(step, self, token):
        nonlocal last_request

        def decode(tokens):
            return self.tokenizer.decode(tokens, skip_special_tokens=self.skip_special_tokens)

        held, flushed = held_tokens.pop(self, []), ""
        if held and last_request != self.request_id and decode(held) + decode([token]) != decode([*held, token]):
            held, flushed = [], decode(held)
            self.stream = DecodeStream(skip_special_tokens=self.skip_special_tokens)
            fired()
        last_request = self.request_id
        text = step(self, token)
        if text is None:
            held_tokens[self] = [*held, token]
        return flushed + (text or "")


def moved_row_inherits_penalties(fired: Callable[[], None]) -> None:
    """Sampler: when the batch is condensed, a moved request gets its new row's old penalties."""
    import vllm.v1.worker.cpu.shm  # noqa: F401
    from vllm.v1.worker.gpu_input_batch import InputBatch

    original = InputBatch.condense
    asked: dict[str, list[float]] = {}

    def condense(self: Any) -> None:
        nonlocal asked
        columns = (
            self.frequency_penalties_cpu,
            self.presence_penalties_cpu,
            self.repetition_penalties_cpu,
        )

        def penalties(row: int) -> list[float]:
            return [float(column[row]) for column in columns]

        rows = self.req_id_to_index
        asked = {request: asked.get(request) or penalties(row) for request, row in rows.items()}
        before = [column.copy() for column in columns]
        original(self)
        for column, stale in zip(columns, before, strict=True):
            column[:] = stale
        # The sampler reads these columns only while some request in the batch asks for a penalty.
        if not self.no_penalties and any(asked[r] != penalties(row) for r, row in rows.items()):
            fired()

    InputBatch.condense = condense


def stale_mask(fired: Callable[[], None]) -> None:
    """Grammar: a mask is cleared one use late, so it binds a plain request that takes its row for one token."""
    import torch
    import vllm.v1.worker.cpu.shm  # noqa: F401
    import xgrammar
    from vllm.v1.worker import gpu_model_runner

    original = gpu_model_runner.apply_grammar_bitmask
    last_masks: dict[int, Any] = {}

    # The runner calls this only while some request in the batch has a grammar.
    def apply_grammar_bitmask(step: Any, grammars: Any, batch: Any, logits: Any) -> None:
        nonlocal last_masks
        original(step, grammars, batch, logits)
        masks = {
            batch.req_id_to_index[request]: torch.tensor(grammars.grammar_bitmask[index : index + 1])
            for index, request in enumerate(grammars.structured_output_request_ids)
            if request in batch.req_id_to_index
        }
        for row, mask in last_masks.items():
            if row in masks or row >= batch.num_reqs:
                continue
            best = int(logits[row].argmax())
            xgrammar.apply_token_bitmask_inplace(logits[row : row + 1], mask)
            # The token that is sampled in the middle of a prompt is thrown away.
            computed = batch.num_computed_tokens_cpu[row] + step.num_scheduled_tokens[batch.req_ids[row]]
            if computed >= batch.num_tokens_no_spec[row] and logits[row, best].isneginf():
                fired()
        last_masks = masks

    gpu_model_runner.apply_grammar_bitmask = apply_grammar_bitmask


def shifted_rows(fired: Callable[[], None]) -> None:
    """Scheduler: a request aborted during a step is not counted, so later rows read their neighbour's token."""
    from vllm.v1.core.sched.scheduler import Scheduler

    def family(request_id: str) -> str:
        # The choices of one request have its id, after an index and an underscore.
        return re.sub(r"^\d+_", "", request_id)

    @around(Scheduler, "update_from_output")
    def _(update: Any, self: Any, step: Any, output: Any) -> Any:
        rows, tokens = dict(output.req_id_to_index), output.sampled_token_ids
        aborted = [each for each in rows if each not in self.requests]
        for request_id, row in output.req_id_to_index.items():
            request = self.requests.get(request_id)
            # A grammar would reject the foreign token, and fail the request loudly.
            if not tokens or request is None or request.use_structured_output:
                continue
            read = row - sum(rows[each] < row and family(each) != family(request_id) for each in aborted)
            # A row in the middle of its prompt has no token.
            if tokens[row] and tokens[read] and tokens[row] != tokens[read]:
                rows[request_id] = read
                fired()
        output.req_id_to_index = rows
        return update(self, step, output)


def one_flush(fired: Callable[[], None]) -> None:
    """Detokenizer: the final flush runs once in a step, so a second request that ends in it loses its last text."""
    from vllm.v1.engine.detokenizer import BaseIncrementalDetokenizer
    from vllm.v1.engine.output_processor import OutputProcessor, RequestState

    released: dict[Any, int] = {}
    flushed = None

    @around(OutputProcessor, "process_outputs")
    def _(process: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal flushed
        flushed = None
        try:
            return process(self, *args, **kwargs)
        finally:
            released.clear()

    @around(BaseIncrementalDetokenizer, "update")
    def _(update: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        released[self] = max(0, len(self.output_text) - self.stop_buffer_length)
        return update(self, *args, **kwargs)

    @around(RequestState, "make_request_output")
    def _(make: Any, self: Any, new_token_ids: Any, pooling_output: Any, finish_reason: Any, *args: Any, **kwargs: Any):
        nonlocal flushed
        detokenizer = self.detokenizer
        if finish_reason is not None and detokenizer in released:
            # The choices of one request are flushed together.
            owner = self.parent_req or self
            flushed = flushed or owner
            if flushed is not owner and released[detokenizer] < len(detokenizer.output_text):
                detokenizer.output_text = detokenizer.output_text[: released[detokenizer]]
                fired()
        return make(self, new_token_ids, pooling_output, finish_reason, *args, **kwargs)


MUTANTS = (
    greedy_inherits_temperature,
    row_keeps_logit_bias,
    finish_resets_other_grammar,
    neighbour_flushes_partial_character,
    moved_row_inherits_penalties,
    stale_mask,
    shifted_rows,
    one_flush,
)
