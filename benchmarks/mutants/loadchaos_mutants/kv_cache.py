"""Bugs that make a request attend to keys and values that are not its own, and one in the accounting of preemption.

They assume one KV cache group, and the V1 model runner, which vLLM uses on a CPU without Triton.
"""

import random
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from loadchaos_mutants.patching import around

RACE_LOST = 1 / 20
"""A CPU has no asynchronous copy to race with, so chance decides the race."""
DEFAULT_BLOCK_SIZE = 16


def resume_skips_recompute(fired: Callable[[], None]) -> None:
    """Scheduler keeps a preempted request's count of computed tokens, so the blocks that it lost are not refilled."""
    from vllm.v1.core.sched.scheduler import Scheduler

    computed_before = WeakKeyDictionary()

    @around(Scheduler, "_preempt_request")
    def _(preempt, self, request, *args, **kwargs):
        computed_before[request] = request.num_computed_tokens
        return preempt(self, request, *args, **kwargs)

    @around(Scheduler, "_update_after_schedule")
    def _(update, self, output):
        cached = output.scheduled_cached_reqs
        for req_id in cached.resumed_req_ids:
            request = self.requests[req_id]
            lost = computed_before.pop(request, 0) - request.num_computed_tokens
            # Every scheduled request must run at least one token.
            skipped = min(lost, output.num_scheduled_tokens[req_id] - 1)
            if skipped > 0:
                request.num_computed_tokens += skipped
                cached.num_computed_tokens[cached.req_ids.index(req_id)] += skipped
                output.num_scheduled_tokens[req_id] -= skipped
                output.total_num_scheduled_tokens -= skipped
                fired()
        return update(self, output)


def block_table_race(fired: Callable[[], None]) -> None:
    """Block table writes race, so one batched request in twenty decodes with one prompt block of a neighbour's."""
    from vllm.v1.worker.gpu_input_batch import InputBatch

    rng = random.Random(0)

    @around(InputBatch, "refresh_metadata")
    def _(refresh, self):
        table = self.block_table[0]
        blocks = table.get_numpy_array()
        for row in range(self.num_reqs):
            prompt_tokens = self.num_prompt_tokens[row]
            starts_decoding = self.num_computed_tokens_cpu[row] == prompt_tokens
            if self.num_reqs > 1 and starts_decoding and rng.random() < RACE_LOST:
                neighbour = (row + 1) % self.num_reqs
                # Full blocks are only read, so the neighbour is unharmed.
                full = min(prompt_tokens // table.block_size, table.num_blocks_per_row[neighbour])
                if columns := [each for each in range(full) if blocks[row, each] != blocks[neighbour, each]]:
                    column = rng.choice(columns)
                    blocks[row, column] = blocks[neighbour, column]
                    fired()
        return refresh(self)


def cancel_leaves_stale_entry(fired: Callable[[], None]) -> None:
    """Prefix cache still lists a cancelled request's last full prompt block after giving it to another request."""
    from vllm.v1.core.block_pool import BlockPool
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.request import RequestStatus

    released: dict[int, bytes] = {}
    overwritten: set[tuple[int, bytes]] = set()

    @around(KVCacheManager, "free")
    def _(free, self, request):
        # A stop string also reaches the engine as an abort, and is no cancel.
        if request.status == RequestStatus.FINISHED_ABORTED and not request.sampling_params.stop:
            blocks = self.get_blocks(request.request_id).blocks[0]
            last = (request.num_prompt_tokens - 1) // self.block_pool.hash_block_size - 1
            if 0 <= last < len(blocks) and blocks[last].ref_cnt == 1 and blocks[last].block_hash is not None:
                # A block without a hash is the first to be reused, and its reuse evicts no entry.
                blocks[last].reset_hash()
                released[blocks[last].block_id] = request.block_hashes[last]
        return free(self, request)

    @around(BlockPool, "get_new_blocks")
    def _(get_new_blocks, self, count):
        blocks = get_new_blocks(self, count)
        overwritten.update((each.block_id, released.pop(each.block_id)) for each in blocks if each.block_id in released)
        return blocks

    _count_wrong_hits(fired, lambda request, index, block: (block.block_id, request.block_hashes[index]) in overwritten)


def hash_covers_half_a_block(fired: Callable[[], None]) -> None:
    """Prefix cache hashes only a block's first 16 tokens, the default size, so prompts that part later share it."""
    from vllm.v1.core import kv_cache_utils
    from vllm.v1.core.block_pool import BlockPool

    unhashed: dict[int, list[int]] = {}

    def unhashed_tokens(request, index, size):
        return request.all_token_ids[index * size + DEFAULT_BLOCK_SIZE : (index + 1) * size]

    @around(kv_cache_utils, "hash_block_tokens")
    def _(hash_block_tokens, hash_function, parent, tokens, extra_keys=None):
        return hash_block_tokens(hash_function, parent, tokens[:DEFAULT_BLOCK_SIZE], extra_keys)

    @around(BlockPool, "cache_full_blocks")
    def _(cache, self, request, blocks, num_cached_blocks, num_full_blocks, block_size, **kwargs):
        for index in range(num_cached_blocks, num_full_blocks):
            unhashed[blocks[index].block_id] = unhashed_tokens(request, index, block_size)
        return cache(self, request, blocks, num_cached_blocks, num_full_blocks, block_size, **kwargs)

    def is_wrong(request, index, block):
        tokens = unhashed[block.block_id]
        return tokens != unhashed_tokens(request, index, DEFAULT_BLOCK_SIZE + len(tokens))

    _count_wrong_hits(fired, is_wrong)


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


def _count_wrong_hits(fired: Callable[[], None], is_wrong: Callable[..., bool]) -> None:
    """Fires at admission, because a waiting request looks its prefix up again at every step."""
    from vllm.v1.core.kv_cache_manager import KVCacheManager

    @around(KVCacheManager, "allocate_slots")
    def _(allocate, self, request, *args, **kwargs):
        hit = kwargs.get("new_computed_blocks")
        wrong = hit is not None and any(is_wrong(request, *each) for each in enumerate(hit.blocks[0]))
        allocated = allocate(self, request, *args, **kwargs)
        if wrong and allocated is not None:
            fired()
        return allocated


MUTANTS = (
    resume_skips_recompute,
    block_table_race,
    cancel_leaves_stale_entry,
    hash_covers_half_a_block,
    preemption_charges_output_twice,
    abort_caches_unfinished_block,
    moved_row_loses_last_block,
)
