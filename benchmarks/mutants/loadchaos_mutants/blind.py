"""Six bugs for vLLM 0.28.0, written from its source with no knowledge of loadchaos's checks.

Their names say nothing, so that a table of results keeps its reader blind.

Three fire whenever their condition is met, and three only when a race is lost. They assume one KV cache group and the
V1 model runner. Worker modules must be imported after `cpu.shm`, which replaces the GPU functions that they use.
"""

import random
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from loadchaos_mutants.patching import around

RACE_LOST = 1 / 200
"""The chance for each request, drawn once however many steps it takes."""
CACHE_LINE_TOKENS = 16

_chance = random.Random()


def _race_is_lost() -> bool:
    return _chance.random() < RACE_LOST


def alder(fired: Callable[[], None]) -> None:
    """Prefix cache wipes a leaving request's private blocks and one more, which a running request still shares."""
    import vllm.v1.worker.cpu.shm  # noqa: F401
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    due: list[Any] = []

    # Wiping the private blocks would change no reply, so only the block too many is wiped.
    @around(KVCacheManager, "free")
    def _(free, self, request):
        if shared := [each for each in self.get_blocks(request.request_id).blocks[0] if each.ref_cnt > 1]:
            self.block_pool.evict_blocks({shared[-1].block_id})
            due.append(shared[-1])
        return free(self, request)

    @around(Scheduler, "schedule")
    def _(schedule, self, *args, **kwargs):
        step = schedule(self, *args, **kwargs)
        # A block that lost its other users too may by now be another request's, with a hash of its own.
        step.blocks_to_wipe = [each.block_id for each in due if each.ref_cnt and each.block_hash is None]
        due.clear()
        return step

    @around(GPUModelRunner, "_update_states")
    def _(update, self, step):
        result = update(self, step)
        batch = self.input_batch
        table = batch.block_table[0]
        for block in getattr(step, "blocks_to_wipe", ()):
            filled = batch.num_computed_tokens_cpu[: batch.num_reqs] // table.block_size
            is_read = any(block in table.get_numpy_array()[row, :count] for row, count in enumerate(filled))
            if is_read and self.kv_caches[0][block].any():
                for layer in self.kv_caches:
                    layer[block].zero_()
                fired()
        return result


def birch(fired: Callable[[], None]) -> None:
    """Block tables grow too late in a step that admits a request, so a token that opens a block is stored nowhere."""
    import vllm.v1.worker.cpu.shm  # noqa: F401
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    @around(GPUModelRunner, "_prepare_inputs")
    def _(prepare, self, step, *args, **kwargs):
        prepared = prepare(self, step, *args, **kwargs)
        if step.scheduled_new_reqs:
            batch = self.input_batch
            table = batch.block_table[0]
            for row in range(batch.num_reqs):
                position = batch.num_computed_tokens_cpu[row]
                decodes = position >= batch.num_prompt_tokens[row] and position + 1 == batch.num_tokens_no_spec[row]
                if decodes and position % table.block_size == 0:
                    # An entry that is not yet written names the null block, which no request reads.
                    table.slot_mapping.gpu[self.query_start_loc.np[row]] = 0
                    fired()
        return prepared


def cedar(fired: Callable[[], None]) -> None:
    """Sampler reads the logits one position early for a prompt that shares its step with an earlier prompt."""
    import vllm.v1.worker.cpu.shm  # noqa: F401
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    @around(GPUModelRunner, "_prepare_inputs")
    def _(prepare, self, step, *args, **kwargs):
        indices, *rest = prepare(self, step, *args, **kwargs)
        batch = self.input_batch
        prompts = [row for row, request in enumerate(batch.req_ids) if step.num_scheduled_tokens[request] > 1]
        for row in prompts[1:]:
            # The token that is sampled in the middle of a prompt is thrown away.
            if not self.discard_request_mask.np[row]:
                indices[row] -= 1
                fired()
        return indices, *rest


def hazel(fired: Callable[[], None]) -> None:
    """Scheduler: a request's end races with the next one's stop check, which then ends for the same reason."""
    from vllm.v1.core.sched.scheduler import Scheduler

    ended = None

    @around(Scheduler, "update_from_output")
    def _(update, self, *args, **kwargs):
        nonlocal ended
        ended = None
        return update(self, *args, **kwargs)

    @around(Scheduler, "_update_request_with_output")
    def _(update, self, request, *args, **kwargs):
        nonlocal ended
        tokens, stopped = update(self, request, *args, **kwargs)
        before, ended = ended, request.status if stopped else None
        if before is not None and not stopped and _race_is_lost():
            request.status, stopped = before, True
            fired()
        return tokens, stopped


def larch(fired: Callable[[], None]) -> None:
    """Scheduler starts a busy step before a new prompt is all copied, so it ends in tokens of its row's last user."""
    import vllm.v1.worker.cpu.shm  # noqa: F401
    from vllm.v1.worker.gpu_input_batch import InputBatch

    @around(InputBatch, "add_request")
    def _(add, self, request):
        if not self.num_reqs or request.output_token_ids or not _race_is_lost():
            return add(self, request)
        end = request.num_prompt_tokens
        tail = slice(max(request.num_computed_tokens, end - CACHE_LINE_TOKENS), end)
        stale = self.token_ids_cpu[:, tail].copy()
        row = add(self, request)
        if (self.token_ids_cpu[row, tail] != stale[row]).any():
            self.token_ids_cpu[row, tail] = stale[row]
            fired()
        return row


def rowan(fired: Callable[[], None]) -> None:
    """Detokenizer: while it serves several requests, one's token is overtaken by its next, and they change places."""
    from vllm.v1.engine.output_processor import OutputProcessor

    late_from = WeakKeyDictionary()
    held = WeakKeyDictionary()

    def reorder(state: Any, output: Any, busy: bool) -> list[Any]:
        if state not in late_from:
            length = min(state.max_tokens_param or 64, 64)
            late_from[state] = _chance.randint(1, max(1, length - 3)) if _race_is_lost() else None
        if earlier := held.pop(state, None):
            # Nothing is read after a request's last output, and equal tokens would change nothing.
            if output.finished or output.new_token_ids == earlier.new_token_ids:
                return [earlier, output]
            late_from[state] = None
            fired()
            return [output, earlier]
        is_late = late_from[state] is not None and state.detokenizer.num_output_tokens() >= late_from[state]
        if is_late and busy and not output.finished:
            held[state] = output
            return []
        return [output]

    @around(OutputProcessor, "process_outputs")
    def _(process, self, outputs, *args, **kwargs):
        ordered = []
        for output in outputs:
            state = self.request_states.get(output.request_id)
            ordered += reorder(state, output, len(outputs) > 1) if state and state.detokenizer else [output]
        return process(self, ordered, *args, **kwargs)


MUTANTS = (
    alder,
    birch,
    cedar,
    hazel,
    larch,
    rowan,
)
