"""Gauges and sizes from Prometheus pages, whatever the server calls them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from loadchaos.data.record import Gauges

# Name endings, best first. The prefix (vllm:, sglang:, trtllm_) is left free, so that forks work too.
_ENDINGS = {
    "running": ("num_requests_running", "num_running_reqs", "requests_processing", "tgi_batch_current_size"),
    "waiting": ("num_requests_waiting", "num_queue_reqs", "requests_deferred", "tgi_queue_size"),
    "awaiting_grammar": ("num_grammar_queue_reqs",),
    "awaiting_decoder": ("num_prefill_bootstrap_queue_reqs",),
    "sending_cache": ("num_prefill_inflight_queue_reqs",),
    "awaiting_memory": ("num_decode_prealloc_queue_reqs",),
    "awaiting_transfer": ("num_decode_transfer_queue_reqs",),
    "kv": (
        "kv_cache_usage_perc", "gpu_cache_usage_perc", "full_token_usage", "sglang_token_usage", "kv_cache_utilization",
    ),
    "window_pools": ("window_token_usage", "swa_token_usage"),
    "mamba_pool": ("mamba_usage",),
    "mooncake": ("mooncake_num_kv_expired_reqs_total",),
    "prompted": ("prompt_tokens_total",),
    "generated": (
        "realtime_tokens_total", "n_decode_total", "generation_tokens_total", "tokens_predicted_total",
        "request_generated_tokens_sum",
    ),
    "preempted": ("num_preemptions_total", "num_retracted_requests_total"),
    "cache_queried": ("prefix_cache_queries_total",),
    "cache_hit": ("prefix_cache_hits_total", "sglang_cached_tokens_total"),
    "routed": ("inflight_requests", "active_requests", "smg_worker_requests_active"),
    "relayed": ("output_tokens_total",),
    "memory": ("process_resident_memory_bytes",),
    "descriptors": ("process_open_fds",),
    "started": ("process_start_time_seconds",),
    "cache_config": ("cache_config_info",),
    "context": ("sglang_context_len", "model_context_length"),
    "slots": ("model_max_num_seqs",),
    "block_tokens": ("sglang_page_size", "kv_cache_tokens_per_block", "model_kv_cache_block_size"),
    "kv_tokens": ("sglang_max_total_num_tokens",),
}  # fmt: skip
_QUEUES = ("waiting", "awaiting_grammar", "awaiting_decoder", "sending_cache", "awaiting_memory", "awaiting_transfer")
_POOLS = ("kv", "window_pools", "mamba_pool")
GAUGE_NAMES = {
    "running": (*_ENDINGS["running"], *_ENDINGS["routed"]),
    "kv": (*_ENDINGS["kv"], ":token_usage"),
    "other_pools": (*_ENDINGS["window_pools"], *_ENDINGS["mamba_pool"]),
}
"""The endings as an engine writes them, for a standalone script that reads the page itself."""
_ALL_ENDINGS = tuple(ending for endings in _ENDINGS.values() for ending in endings)
_LOOKALIKES = re.compile(r"external_prefix_cache|prealloc_\w+_usage")
"""These end like the metrics that we read: vLLM's counters of a KV connector, and parts of SGLang's pools."""
_METRIC_NAME = re.compile(r"[\w:]*")
_SHARD_LABELS = ("tp_rank", "pp_rank", "moe_ep_rank")
"""The shards of one engine repeat its figures. Data-parallel ranks do not: each has requests of its own."""
_SGLANG_LAG_STEPS = 40
"""SGLang refreshes its gauges once in this many decode steps."""
LEASE_S = 30.0
"""A vLLM prefill worker keeps a request's blocks this long for a decode worker that has not fetched them."""
_MOONCAKE_LEASE_S = 480.0
"""With the Mooncake connector it keeps them this long, unless it is given a lease."""


class _Series(NamedTuple):
    page: int
    name: str
    labels: dict[str, str]
    value: float

    @property
    def is_prefill(self) -> bool:
        return self.labels.get("engine_type") == "prefill"


def read_metrics(*pages: str) -> Gauges:
    """The gauges of all the replicas, ranks and workers on these pages, as one."""
    found = _read(pages)
    queues = [series for queue in _QUEUES for series in found[queue]]
    # A decode worker lists a request from its arrival, so the prefill workers' counts are a part of its own.
    stages = zip(_by_stage(found["running"]), _by_stage(queues), strict=True)
    running, waiting = max(stages, key=lambda stage: (_total([*stage[0], *stage[1]]) or 0, len(stage[0])))
    workers = {(each.page, each.labels.get("worker_addr"), each.is_prefill) for each in found["prompted"]}
    pools = _fullest_pools([series for pool in _POOLS for series in found[pool]])
    gauges = Gauges(
        running=_total(running),
        waiting=_total(waiting),
        kv=fmean(pools) if pools else None,
        generated=_total(found["generated"] or found["relayed"]),
        prompted=_total(found["prompted"]),
        memory=_total(found["memory"]),
        descriptors=_total(found["descriptors"]),
        started=_total(found["started"]),
        preempted=_total(found["preempted"]),
        # SGLang has no counter of look-ups. It counts a request's prompt and its cached tokens together.
        cache_queried=_total(found["cache_queried"] or found["prompted"]) if found["cache_hit"] else None,
        cache_hit=_total(found["cache_hit"]),
        caches=max(1, len(pools)),
        prompt_counters=max(1, len(workers)),
        lag_steps=_SGLANG_LAG_STEPS if any(each.name.endswith("num_running_reqs") for each in running) else 0,
    )
    if not found["running"] and found["routed"]:
        gauges.running, gauges.of_router = _total(found["routed"]), True
    return gauges


def read_sizes(*pages: str) -> dict[str, int]:
    """The sizes that these pages state, under the names of the baseline's fields."""
    found = _read(pages)
    for config in found["cache_config"]:  # vLLM states them in labels.
        block, blocks, tokens = (
            int(text) if (text := config.labels.get(label, "")).isdecimal() and len(text) < 16 else 0
            for label in ("block_size", "num_gpu_blocks", "kv_cache_size_tokens")
        )
        found["block_tokens"].append(config._replace(value=block))
        found["kv_tokens"].append(config._replace(value=tokens or block * blocks))
    sizes = {
        "context": min((each.value for each in found["context"]), default=0),
        "block_tokens": max((each.value for each in found["block_tokens"]), default=0),
    }
    for name in ("slots", "kv_tokens"):
        decode, prefill = _by_stage(found[name])
        sizes[name] = _total(decode or prefill) or 0
    return {name: int(size) for name, size in sizes.items() if 1 <= size < 2**40}


def read_lease_s(*pages: str) -> float:
    """How long an idle server may keep blocks. No page says whether its worker only prefills, so any may."""
    return _MOONCAKE_LEASE_S if _read(pages)["mooncake"] else LEASE_S


def _fullest_pools(pools: Sequence[_Series]) -> list[float]:
    """For each engine, the share in use of its fullest pool, since that one stops it from taking requests."""
    fullest: dict[object, float] = {}
    for pool in pools:
        engine = pool.page, frozenset(item for item in pool.labels.items() if item[0] not in (*_SHARD_LABELS, "window"))
        fullest[engine] = max(pool.value, fullest.get(engine, pool.value))
    return list(fullest.values())


def _total(series: Sequence[_Series]) -> float | None:
    return sum(each.value for each in series) if series else None


def _by_stage(series: Sequence[_Series]) -> tuple[list[_Series], list[_Series]]:
    """Those of the workers that decode, and those of the workers that only prefill."""
    return [each for each in series if not each.is_prefill], [each for each in series if each.is_prefill]


def _read(pages: Iterable[str]) -> dict[str, list[_Series]]:
    """For each key of _ENDINGS, the series of each page's best metric."""
    found: dict[str, list[_Series]] = {key: [] for key in _ENDINGS}
    for number, page in enumerate(pages):
        by_name = _series_by_name(number, page)
        for key, endings in _ENDINGS.items():
            found[key] += next((by_name[name] for end in endings for name in by_name if name.endswith(end)), [])
    return found


def _series_by_name(number: int, page: str) -> dict[str, list[_Series]]:
    engines: dict[str, dict[frozenset[tuple[str, str]], _Series]] = defaultdict(dict)
    for line in page.splitlines():
        # A router that merges its workers' pages may write the colon as an underscore.
        name = _METRIC_NAME.findall(line[:200])[0].replace(":", "_")
        if name.endswith(_ALL_ENDINGS) and not _LOOKALIKES.search(name) and (series := _parse(number, name, line)):
            engine = frozenset(item for item in series.labels.items() if item[0] not in _SHARD_LABELS)
            if series.value >= engines[name].get(engine, series).value:
                engines[name][engine] = series
    return {name: list(each.values()) for name, each in engines.items()}


def _parse(page: int, name: str, line: str) -> _Series | None:
    # The package brings an HTTP server with it, which would delay the run's first request. It is loaded before any
    # load, since only pages that were read in the baseline are read again.
    from prometheus_client.parser import text_string_to_metric_families

    try:
        sample = next(iter(text_string_to_metric_families(line))).samples[0]
        value = float(sample.value)
    except (ValueError, IndexError, OverflowError, StopIteration):
        return None
    # A gauge's priorities break down a total that is also given. A counter has each request under one priority only.
    is_breakdown = bool(sample.labels.get("priority")) and not name.endswith("_total")
    counts_prompts = sample.labels.get("mode", "decode") != "decode"
    if is_breakdown or counts_prompts or not math.isfinite(value):
        return None
    return _Series(page, name, sample.labels, value)
