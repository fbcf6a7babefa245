"""Four bugs for vLLM 0.28.0, written from its source with no knowledge of loadchaos's checks.

The CPU build has no Triton, so it runs the V1 model runner, whose `InputBatch` holds one row for
each request. When a request leaves, `condense` moves the last row into the gap. Worker modules must
be imported after `cpu.shm`, which replaces the GPU functions that they use.
"""

from collections.abc import Callable
from typing import Any


def abort_caches_unfinished_block(fired: Callable[[], None]) -> None:
    """Prefix cache: an abort caches blocks by tokens known, not by tokens computed."""
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.request import RequestStatus

    original = KVCacheManager.free

    def free(self: Any, request: Any) -> None:
        if self.enable_caching and request.status == RequestStatus.FINISHED_ABORTED:
            size = self.kv_cache_config.kv_cache_groups[0].kv_cache_spec.block_size
            allocated = len(self.get_block_ids(request.request_id)[0])
            full = min(request.num_tokens // size, allocated)
            if full > request.num_computed_tokens // size:
                self.coordinator.cache_blocks(request, full * size)
                fired()
        original(self, request)

    KVCacheManager.free = free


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


MUTANTS = (
    abort_caches_unfinished_block,
    moved_row_loses_last_block,
    moved_row_inherits_penalties,
    stale_mask,
)
