"""Gauges from a Prometheus page, whatever the server calls them."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

from loadchaos.data.record import Gauges

# Name endings, best first. The prefix (vllm:, sglang:, trtllm_) is left free, so that forks work too.
GAUGE_NAMES = {
    "running": (
        "num_requests_running", "num_running_reqs", "requests_processing", "tgi_batch_current_size",
        "inflight_requests", "active_requests",
    ),
    "waiting": ("num_requests_waiting", "num_queue_reqs", "requests_deferred", "tgi_queue_size"),
    "kv": ("kv_cache_usage_perc", "gpu_cache_usage_perc", ":token_usage", "kv_cache_utilization"),
    "prompted": ("prompt_tokens_total",),
    "generated": (
        "realtime_tokens_total", "n_decode_total", "generation_tokens_total", "output_tokens_total",
        "tokens_predicted_total", "request_generated_tokens_sum",
    ),
    "memory": ("process_resident_memory_bytes",),
    "descriptors": ("process_open_fds",),
    "started": ("process_start_time_seconds",),
}  # fmt: skip
_ENDINGS = tuple(ending for endings in GAUGE_NAMES.values() for ending in endings)
_METRIC_NAME = re.compile(r"[\w:]*")
# Ranks of one engine repeat its figures, and priorities break down a total that is also given.
_ONLY = {"tp_rank": "0", "pp_rank": "0", "moe_ep_rank": "0", "priority": "", "mode": "decode"}


def read_metrics(page: str) -> Gauges:
    found: dict[str, list[float]] = defaultdict(list)
    for line in page.splitlines():
        name = _METRIC_NAME.findall(line[:200])[0]
        if name.endswith(_ENDINGS) and (value := _value(line)) is not None:
            found[name].append(value)
    gauges = Gauges()
    for field, endings in GAUGE_NAMES.items():
        if values := next((found[name] for ending in endings for name in found if name.endswith(ending)), None):
            setattr(gauges, field, sum(values) / len(values) if field == "kv" else sum(values))
    return gauges


def _value(line: str) -> float | None:
    from prometheus_client.parser import text_string_to_metric_families

    try:
        sample = next(iter(text_string_to_metric_families(line))).samples[0]
        value = float(sample.value)
    except (ValueError, IndexError, OverflowError, StopIteration):
        return None
    wanted = all(sample.labels.get(label, only) == only for label, only in _ONLY.items())
    return value if wanted and math.isfinite(value) else None


def combine(replicas: Sequence[Gauges]) -> Gauges:
    """The gauges of several replicas as one."""
    gauges = Gauges()
    for field in GAUGE_NAMES:
        if values := [value for replica in replicas if (value := getattr(replica, field)) is not None]:
            setattr(gauges, field, sum(values) / len(values) if field == "kv" else sum(values))
    return gauges
