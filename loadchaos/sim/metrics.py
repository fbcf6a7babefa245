"""The engine's figures, as each server family shows them in Prometheus text and in its log."""

import os
import time
from collections import Counter
from dataclasses import dataclass, field

from loadchaos.sim import log
from loadchaos.sim.settings import MODEL, Settings
from loadchaos.sim.traits import Traits

Sample = tuple[str, str, float]


@dataclass
class Stats:
    running: int = 0
    waiting: int = 0
    kv: float = 0.0
    prompt_tokens: int = 0
    generated: int = 0
    released: int = 0  # This counts the generated tokens of the sequences that have ended.
    prompts_released: int = 0  # This counts their prompt tokens.
    running_by_rank: Counter[int] = field(default_factory=Counter)
    generated_by_rank: Counter[int] = field(default_factory=Counter)
    steps: int = 0
    cache_queries: int = 0  # This and the hits are counted in tokens.
    cache_hits: int = 0
    preemptions: int = 0
    finishes: Counter[str] = field(default_factory=Counter)
    started: float = field(default_factory=time.time)
    memory: float = 800e6  # The figure is made up, so that only a fault or a variant changes it.


def pages(traits: Traits) -> dict[str, tuple[str, ...]]:
    """The paths of the metrics pages, each with the workers that it covers."""
    if not traits.metrics:
        return {}
    if traits.split:
        workers = ("prefill", "decode")
        return {"/engine_metrics": workers} | {f"/{worker}/metrics": (worker,) for worker in workers}
    if traits.front == "router":
        return {"/engine_metrics": ("unified",)}
    return {"/prometheus/metrics" if traits.family == "trtllm" else "/metrics": ("unified",)}


def render(stats: Stats, workers: tuple[str, ...], traits: Traits, settings: Settings) -> str:
    if traits.family == "sglang":
        samples = [sample for worker in workers for sample in _sglang_samples(stats, worker, traits, settings)]
    else:
        samples = _samples(stats, traits, settings)
    lines: list[str] = []
    for name, labels, value in sorted(samples, key=lambda sample: sample[0]):
        # A router that merges its workers' pages writes the colon as an underscore.
        name = name.replace(":", "_") if traits.front == "router" and len(workers) == 1 + traits.split else name
        header = f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}"
        if header not in lines:
            lines.append(header)
        lines.append(f"{name}{{{labels}}} {float(value)}" if labels else f"{name} {float(value)}")
    return "\n".join(lines) + "\n"


def _named(prefix: str, labels: str, **values: float) -> list[Sample]:
    return [(prefix + name, labels, value) for name, value in values.items()]


def _sglang_samples(stats: Stats, worker: str, traits: Traits, settings: Settings) -> list[Sample]:
    """Each worker of a split pair counts every prompt, when its request ends. Only the decode worker stays busy."""
    common, decodes = f'engine_type="{worker}",model_name="{MODEL}"', worker != "prefill"
    # fmt: off
    samples = _named(
        "sglang:", common, prompt_tokens_total=stats.prompts_released, generation_tokens_total=stats.released * decodes,
    )
    if traits.reports_cache:
        samples += _named("sglang:", common, cached_tokens_total=stats.cache_hits)
    samples += _named("sglang:", common, num_retracted_requests_total=stats.preemptions * decodes)
    for rank in range(traits.ranks):
        labels = f'{common},moe_ep_rank="{rank}",pp_rank="0",tp_rank="{rank}"'
        labels += f',dp_rank="{rank}"' if traits.ranks > 1 else ""
        running, generated = stats.running_by_rank[rank], stats.generated_by_rank[rank]
        is_last = rank == traits.ranks - 1
        if is_last:  # It takes the queue, and whatever a hook has added to the totals.
            running += stats.running - stats.running_by_rank.total()
            generated += stats.generated - stats.generated_by_rank.total()
        samples += _named(
            "sglang:", labels, num_running_reqs=running * decodes, num_queue_reqs=stats.waiting * is_last * decodes,
            token_usage=round(stats.kv, 2) * decodes, full_token_usage=stats.kv * decodes,
            page_size=traits.block_tokens, context_len=settings.context,
            max_total_num_tokens=(settings.kv_tokens or 0) // traits.ranks,
        )
        samples += _named("sglang:", f'{labels},mode="decode"', realtime_tokens_total=generated * decodes)
    # fmt: on
    return samples


def _samples(stats: Stats, traits: Traits, settings: Settings) -> list[Sample]:
    family = traits.family
    running, waiting, model = stats.running, stats.waiting, f'model_name="{MODEL}"'
    # fmt: off
    match family:
        case "llama.cpp":
            return _named(
                "llamacpp:", "", requests_processing=running, requests_deferred=waiting, n_decode_total=stats.steps,
                prompt_tokens_total=stats.prompt_tokens, tokens_predicted_total=stats.released,
            )
        case "dynamo":
            return _named(
                "dynamo_frontend_", f'model="{MODEL}"', inflight_requests=running + waiting, queued_requests=waiting,
                output_tokens_total=stats.generated,
            )
        case "trtllm":
            return _named(
                "trtllm_", f'engine_type="pytorch",{model}', num_requests_running=running,
                num_requests_waiting=waiting, kv_cache_utilization=stats.kv, generation_tokens_total=stats.released,
            )
        case "tgi":
            return _named(
                "tgi_", "", batch_current_size=running, queue_size=waiting, request_generated_tokens_sum=stats.released,
            )
    labels = f'engine="0",{model}'
    kv_name = "gpu_cache_usage_perc" if family == "vllm-old" else "kv_cache_usage_perc"
    blocks = (settings.kv_tokens or 0) // traits.block_tokens
    config = (
        f'block_size="{traits.block_tokens}",enable_prefix_caching="True",engine="0",'
        f'kv_cache_size_tokens="{settings.kv_tokens}",num_gpu_blocks="{blocks}"'
    )
    cache = [
        ("vllm:cache_config_info", config, 1),
        *_named("vllm:prefix_cache_", labels, queries_total=stats.cache_queries, hits_total=stats.cache_hits),
    ]
    return [
        *(cache if traits.reports_cache else []),
        *_named(
            "process_", "", start_time_seconds=round(stats.started, 2), resident_memory_bytes=int(stats.memory),
            open_fds=len(os.listdir("/dev/fd")),
        ),
        *_named(
            "vllm:", labels, num_requests_running=running, num_requests_waiting=waiting, **{kv_name: stats.kv},
            prompt_tokens_total=stats.prompt_tokens, generation_tokens_total=stats.generated,
            num_preemptions_total=stats.preemptions,
        ),
        *(
            ("vllm:request_success_total", f'{labels},finished_reason="{reason}"', stats.finishes[reason])
            for reason in ("stop", "length", "abort")  # As in vLLM, a disconnect is not counted as an abort.
        ),
    ]
    # fmt: on


def log_progress(now: Stats, before: Stats, seconds: float, traits: Traits) -> None:
    prompt_rate = max(0, now.prompt_tokens - before.prompt_tokens) / seconds
    rate = max(0, now.generated - before.generated) / seconds
    hit_rate = f", Prefix cache hit rate: {now.cache_hits / max(1, now.cache_queries):.1%}"
    if traits.family == "sglang":
        log.line(
            f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] Decode batch, #running-req: {now.running}, "
            f"token usage: {now.kv:.2f}, gen throughput (token/s): {rate:.2f}, #queue-req: {now.waiting}"
        )
        return
    log.write(
        "INFO",
        "loggers.py:310",
        f"Engine 000: Avg prompt throughput: {prompt_rate:.1f} tokens/s, Avg generation throughput: {rate:.1f} "
        f"tokens/s, Running: {now.running} reqs, Waiting: {now.waiting} reqs, GPU KV cache usage: {now.kv:.1%}"
        + (hit_rate if traits.reports_cache else ""),
    )
