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


def preemption_charges_output_twice(fired: Callable[[], None]) -> None:
    """Scheduler: a preemption takes the output so far off `max_tokens`, though it still counts."""
    from vllm.v1.core.sched.scheduler import Scheduler

    original = Scheduler._preempt_request

    def preempt(self: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        original(self, request, *args, **kwargs)
        done = request.num_output_tokens
        # A resumed request samples one token before its limit is checked, whatever the limit is.
        if done and request.max_tokens > done + 1:
            fired()
        request.max_tokens = max(1, request.max_tokens - done)

    Scheduler._preempt_request = preempt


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


MUTANTS = (
    abort_caches_unfinished_block,
    moved_row_loses_last_block,
    preemption_charges_output_twice,
    moved_row_inherits_penalties,
)
