"""Four bugs for vLLM 0.28.0, written from its source with no knowledge of loadchaos's checks.

The CPU build has no Triton, so it runs the V1 model runner, whose `InputBatch` holds one row for
each request. When a request leaves, `condense` moves the last row into the gap. Worker modules must
be imported after `cpu.shm`, which replaces the GPU functions that they use.
"""

import re
from collections.abc import Callable
from typing import Any

from loadchaos_mutants.patching import around


def moved_row_loses_last_block(fired: Callable[[], None]) -> None:
    """Block tables: when the batch is condensed, a moved row is copied one block short."""
    import vllm.v1.worker.cpu.shm  # noqa: F401
    from vllm.v1.worker.block_table import BlockTable

    original = BlockTable.move_row

    def move_row(self: Any, src: int, tgt: int) -> None:
        last = self.num_blocks_per_row[src] - 1
        stale = self.block_table.np[tgt, last]
        original(self, src, tgt)
        if self.block_table.np[tgt, last] != stale:
            self.block_table.np[tgt, last] = stale
            fired()

    BlockTable.move_row = move_row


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
    moved_row_loses_last_block,
    stale_mask,
    shifted_rows,
    one_flush,
)
