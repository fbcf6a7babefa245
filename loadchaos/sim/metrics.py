"""The engine's figures, as each server family shows them in Prometheus text and in its log."""

import os
import time
from collections import Counter
from dataclasses import dataclass, field

from loadchaos.sim import log
from loadchaos.sim.settings import MODEL


@dataclass
class Stats:
    running: int = 0
    waiting: int = 0
    kv: float = 0.0
    prompt_tokens: int = 0
    generated: int = 0
    released: int = 0  # This counts the generated tokens of the sequences that have ended.
    steps: int = 0
    finishes: Counter[str] = field(default_factory=Counter)
    started: float = field(default_factory=time.time)
    memory: float = 800e6  # The figure is made up, so that only a fault or a variant changes it.


def render(stats: Stats, family: str) -> str:
    lines: list[str] = []
    for name, labels, value in _samples(stats, family):
        header = f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}"
        if header not in lines:
            lines.append(header)
        lines.append(f"{name}{{{labels}}} {float(value)}" if labels else f"{name} {float(value)}")
    return "\n".join(lines) + "\n"


def _samples(stats: Stats, family: str) -> list[tuple[str, str, float]]:
    def named(prefix: str, labels: str, **values: float) -> list[tuple[str, str, float]]:
        return [(prefix + name, labels, value) for name, value in values.items()]

    running, waiting, model = stats.running, stats.waiting, f'model_name="{MODEL}"'
    # fmt: off
    match family:
        case "sglang":
            labels = f'engine_type="unified",{model},moe_ep_rank="0",pp_rank="0",tp_rank="0"'
            return named(
                "sglang:", labels, num_running_reqs=running, num_queue_reqs=waiting, token_usage=stats.kv,
                prompt_tokens_total=stats.prompt_tokens, generation_tokens_total=stats.released,
            ) + named("sglang:", f'{labels},mode="decode"', realtime_tokens_total=stats.generated)
        case "llama.cpp":
            return named(
                "llamacpp:", "", requests_processing=running, requests_deferred=waiting, n_decode_total=stats.steps,
                prompt_tokens_total=stats.prompt_tokens, tokens_predicted_total=stats.released,
            )
        case "dynamo":
            return named(
                "dynamo_frontend_", f'model="{MODEL}"', inflight_requests=running + waiting, queued_requests=waiting,
                output_tokens_total=stats.generated,
            )
        case "trtllm":
            return named(
                "trtllm_", f'engine_type="pytorch",{model}', num_requests_running=running,
                num_requests_waiting=waiting, kv_cache_utilization=stats.kv, generation_tokens_total=stats.released,
            )
        case "tgi":
            return named(
                "tgi_", "", batch_current_size=running, queue_size=waiting, request_generated_tokens_sum=stats.released,
            )
    labels = f'engine="0",{model}'
    kv_name = "gpu_cache_usage_perc" if family == "vllm-old" else "kv_cache_usage_perc"
    return [
        *named(
            "process_", "", start_time_seconds=round(stats.started, 2), resident_memory_bytes=int(stats.memory),
            open_fds=len(os.listdir("/dev/fd")),
        ),
        *named(
            "vllm:", labels, num_requests_running=running, num_requests_waiting=waiting, **{kv_name: stats.kv},
            prompt_tokens_total=stats.prompt_tokens, generation_tokens_total=stats.generated, num_preemptions_total=0,
        ),
        *(
            ("vllm:request_success_total", f'{labels},finished_reason="{reason}"', stats.finishes[reason])
            for reason in ("stop", "length", "abort")  # As in vLLM, a disconnect is not counted as an abort.
        ),
    ]
    # fmt: on


def log_progress(now: Stats, before: Stats, seconds: float, family: str) -> None:
    prompt_rate = max(0, now.prompt_tokens - before.prompt_tokens) / seconds
    rate = max(0, now.generated - before.generated) / seconds
    if family == "sglang":
        log.line(
            f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] Decode batch, #running-req: {now.running}, "
            f"token usage: {now.kv:.2f}, gen throughput (token/s): {rate:.2f}, #queue-req: {now.waiting}"
        )
        return
    log.write(
        "INFO",
        "loggers.py:310",
        f"Engine 000: Avg prompt throughput: {prompt_rate:.1f} tokens/s, Avg generation throughput: {rate:.1f} "
        f"tokens/s, Running: {now.running} reqs, Waiting: {now.waiting} reqs, GPU KV cache usage: {now.kv:.1%}, "
        "Prefix cache hit rate: 0.0%",
    )
