"""Metrics pages, logs, and what a server says about itself."""

import json

import pytest
from apis.replies import captured_log, captures
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from loadchaos.data.fatal_lines import sounds_fatal
from loadchaos.data.record import Gauges
from loadchaos.target import identity
from loadchaos.target.log_reader import LogReader, read_cache_bytes, read_counts
from loadchaos.target.metrics import read_metrics


@pytest.mark.parametrize(
    ("server", "running", "waiting", "generated"),
    [("llama.cpp-7700", 4, 1, 1169), ("llama.cpp-9222", 4, 2, 40), ("vllm-0.28.0", 4, 2, 1347)],
)
def test_recorded_metrics(server, running, waiting, generated):
    busy, idle = (read_metrics(captures(server)[f"metrics.{name}"]["body"]) for name in ("busy", "idle"))
    assert (busy.running, busy.waiting, busy.generated, idle.busy) == (running, waiting, generated, 0)
    assert [bool(each) for each in (busy.kv, busy.memory, busy.started)] == [server.startswith("vllm")] * 3


def test_ranks_and_priorities_are_not_counted_twice():
    page = """
sglang:num_running_reqs{tp_rank="0",dp_rank="0",priority=""} 3
sglang:num_running_reqs{tp_rank="1",dp_rank="0",priority=""} 3
sglang:num_running_reqs{tp_rank="0",dp_rank="0",priority="5"} 2
sglang:num_running_reqs{tp_rank="0",dp_rank="1",priority=""} 4
sglang:token_usage{dp_rank="0"} 0.25
sglang:token_usage{dp_rank="1"} 0.75
sglang:generation_tokens_total 10
sglang:realtime_tokens_total{mode="prefill_compute"} 900
sglang:realtime_tokens_total{mode="decode"} 50
"""
    assert read_metrics(page) == Gauges(running=7, kv=0.5, generated=50, lag_steps=40, caches=2)


@pytest.mark.parametrize("page", ["", '[{"iter": 1}]', "<html>", "x_inflight_requests NaN", 'tgi_queue_size{a="} 1'])
def test_a_page_without_a_usable_gauge(page):
    assert read_metrics(page) == Gauges()


def test_replicas_add_up_but_for_the_cache_share():
    pages = [f"vllm:num_requests_running {n}\nvllm:kv_cache_usage_perc {kv}" for n, kv in ((1, 0.25), (2, 0.75))]
    assert read_metrics(*pages, "") == Gauges(running=3, kv=0.5, caches=2)


@settings(deadline=None, database=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.lists(st.text('{}=",\\ 1e.-#a_\t\n') | st.sampled_from(["\ntgi_queue_size", "__name__", "Running: "])))
def test_arbitrary_text_never_raises(parts):
    text = "".join(parts)
    assert read_metrics(text).running is None
    assert LogReader().feed(text) is None
    assert read_counts(text) is None or "Running: " in text
    assert identity.read_models(text) == {}


def entries(lines):
    return list(filter(None, map(LogReader().feed, lines)))


def test_the_recorded_vllm_log():
    assert list(dict.fromkeys(entry.signature for entry in entries(captured_log("vllm-0.28.0")))) == [
        "JSONDecodeError in raw_decode",
        "grammar rejected tokens",
        "RuntimeError in tvm_ffi.core.Function.__call__",
        "VLLMValidationError in validate_xgrammar_grammar",
        "VLLMValidationError in validate_guidance_grammar",
        "ValueError in compile_grammar",
        "exited unexpectedly",
        "AsyncLLM output_handler failed",
        "EngineDeadError in get_output_async",
    ]


def test_the_llama_cpp_abort_is_the_only_entry_of_its_log():
    (abort,) = entries(captured_log("llama.cpp-9222"))
    assert (abort.kind, abort.signature) == ("fatal", "what():  Unexpected empty grammar stack after accepting piece")


@pytest.mark.parametrize("server", ["llama.cpp-7700", "transformers-5.27.1"])
def test_harmless_logs(server):
    assert entries(captured_log(server)) == []


TRACEBACK = ["Traceback (most recent call last):", '  File "/srv/core.py", line 9, in step', "    except KeyError:"]


@pytest.mark.parametrize("prefix", ["", "\x1b[1;36m(EngineCore pid=7)\x1b[0m ERROR 12-25 03:53:13 [core.py:1] "])
@pytest.mark.parametrize("last", ["IndexError: 3", "torch.OutOfMemoryError: no", "Exception: no", "queue.Empty"])
def test_a_traceback_ends_at_its_exception(prefix, last):
    lines = [prefix + line for line in (*TRACEBACK, last)]
    lines.insert(2, 'INFO:     127.0.0.1:1 - "GET /health HTTP/1.1" 200 OK')
    (entry,) = entries(lines)
    assert (entry.signature, entry.files) == (f"{last.split(':')[0].split('.')[-1]} in step", ("core.py",))


def test_an_unfinished_traceback_does_not_hide_a_fatal_line():
    lines = [*TRACEBACK, "    raise EngineDeadError()", "Fatal Python error: Segmentation fault"]
    assert [entry.signature for entry in entries(lines)] == ["Fatal Python error"]


def test_counts_in_status_lines():
    assert Gauges(running=1, waiting=0) in map(read_counts, captured_log("vllm-0.28.0"))
    assert read_counts("Decode batch, #running-req: 5, #queue-req: 2") == Gauges(running=5, waiting=2)
    assert 4.223 * 2**20 in map(read_cache_bytes, captured_log("llama.cpp-9222"))


def test_only_a_dead_engine_sounds_fatal():
    bodies = captures("vllm-0.28.0")
    assert sounds_fatal(bodies["kill.open_nonstream"]["body"])
    assert not sounds_fatal(bodies["json_object_ignore_eos.nonstream"]["body"])
    assert not sounds_fatal("watchdog timeout (soft=True)")


@pytest.mark.parametrize(
    ("server", "software"),
    [("llama.cpp-7700", "llamacpp b170"), ("llama.cpp-9222", "llamacpp b1"), ("vllm-0.28.0", "vllm 0.28.0")],
)
def test_recorded_identities(server, software):
    model = identity.read_models(captures(server)["models"]["body"])["smol"]
    info = {path: json.loads(captures(server)[path[1:]]["body"]) for path in identity.info_paths(model)}
    assert identity.software(model, info).startswith(software)
    assert identity.sizes(model, info)["context"] == 2048


def test_cache_and_preemption_counters():
    vllm = read_metrics(
        "vllm:external_prefix_cache_hits_total 1\nvllm:external_prefix_cache_queries_total 2\n"
        "vllm:prefix_cache_hits_total 30\nvllm:prefix_cache_queries_total 40\nvllm:num_preemptions_total 5\n"
    )
    sglang = read_metrics(
        'sglang:cached_tokens_total{cache_source="device"} 20\nsglang:cached_tokens_total{cache_source="host"} 10\n'
        "sglang:prompt_tokens_total 40\nsglang:num_retracted_requests_total 5\n"
    )
    for gauges in (vllm, sglang):
        assert (gauges.cache_hit, gauges.cache_queried, gauges.preempted) == (30, 40, 5)
