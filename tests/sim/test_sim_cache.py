"""The prefix cache, preemption and the faults of deep traffic, on an engine that is stepped by hand."""

import asyncio

import pytest

from loadchaos.sim import metrics
from loadchaos.sim.request import Refusal

LONG = {"ignore_eos": True, "max_tokens": 30_000}
TEMPLATE_TOKENS = 6


def prompt(tokens, word="river"):
    return f" {word}" * (tokens - TEMPLATE_TOKENS)


def cached(server, *text, **body):
    return server.finish(server.send(*text, max_tokens=1, **body))["usage"]["prompt_tokens_details"]["cached_tokens"]


def conversation(turns, size=20):
    turn = [{"role": "user", "content": " river" * size}, {"role": "assistant", "content": "Yes."}]
    return (turn * turns)[:-1]


def content(reply):
    return reply["choices"][0]["message"]["content"]


@pytest.mark.parametrize(("tokens", "hit"), [(63, 48), (64, 48), (65, 64)])
def test_a_repeated_prompt_hits_all_but_the_block_of_its_last_token(bench, tokens, hit):
    server = bench()
    assert [cached(server, prompt(tokens)) for _ in range(2)] == [0, hit]
    page = metrics.render(server.engine.observe(), ("unified",), server.engine.traits, server.engine.settings)
    assert f'vllm:prefix_cache_hits_total{{engine="0",model_name="sim"}} {hit}.0' in page
    assert f'vllm:prefix_cache_queries_total{{engine="0",model_name="sim"}} {2 * tokens}.0' in page


def test_a_hit_ends_at_an_edit_and_never_crosses_a_salt_or_an_adapter(bench):
    server = bench(variants=("two-models",))
    cached(server, " a" * 200)
    assert cached(server, " a" * 70 + " b" + " a" * 129) == 64
    assert [cached(server, " a" * 200, **body) for body in ({"cache_salt": "x"}, {"model": "sim-lora"})] == [0, 0]


def test_a_turn_hits_the_prompt_of_the_turn_before(bench):
    server = bench(block_tokens=1)
    before = server.finish(server.send(messages=conversation(3)))["usage"]["prompt_tokens"]
    assert cached(server, messages=conversation(4)) == before


def test_a_hit_skips_prefill_time_even_when_it_is_not_reported(bench):
    server, seconds = bench(variants=("cache-unreported",)), []
    for _ in range(2):
        job = server.send(prompt(500), max_tokens=1)
        seconds.append(server.engine.plan()[1])
        assert "prompt_tokens_details" not in server.finish(job)["usage"]
    assert seconds[1] < seconds[0] / 5


def test_the_least_recently_used_prefix_is_evicted(bench):
    server = bench(kv_tokens=16 * 22)
    hits = [cached(server, prompt(161, word)) for word in ("a", "b", "a", "c", "a")]
    assert hits == [0, 0, 160, 0, 160]
    assert cached(server, prompt(161, "b")) < 32


def test_coarse_checkpoints_hit_on_the_third_use(bench):
    server = bench(variants=("coarse-checkpoints",))
    assert [cached(server, prompt(2500)) for _ in range(3)] == [0, 0, 2048]


def test_each_replica_misses_once(bench):
    server = bench(variants=("replicas-without-affinity",))
    assert [cached(server, prompt(100)) for _ in range(40)].count(0) == 4


def overfill(server):
    body = {"ignore_eos": True, "max_tokens": 300, "temperature": 0}
    jobs = [server.send(prompt(2600, word), **body) for word in "abc"]
    return [server.finish(job) for job in jobs]


def test_preempted_requests_give_the_same_text_and_free_their_blocks(bench):
    small = bench(variants=("small-cache",))
    assert list(map(content, overfill(small))) == list(map(content, overfill(bench())))
    stats = small.engine.observe()
    assert (stats.preemptions, stats.kv) == (1, 0)


async def in_a_loop(work):
    return work()


def test_preemption_crash(bench):
    replies = asyncio.run(in_a_loop(lambda: overfill(bench("preemption-crash"))))
    assert [reply.status for reply in replies] == [500] * 3


def test_an_overlong_prompt_is_cut(bench):
    server = bench(variants=("truncates",), context=1000)
    assert server.finish(server.send(prompt(5000)))["usage"]["prompt_tokens"] == 500


def test_the_cache_is_lost_after_cancels(bench):
    server, hits = bench("cache-lost-after-cancel"), []
    for _ in range(12):
        hits.append(cached(server, prompt(40)))
        server.engine.close(server.send())
    assert hits == [0] + [32] * 9 + [0, 0]


def test_the_cache_is_lost_in_long_sessions(bench):
    server = bench("cache-lost-in-long-sessions")
    assert [cached(server, messages=conversation(turns)) > 0 for turns in (10, 11, 12)] == [False, True, False]


def test_turn_40_fails(bench):
    server = bench("turn-40-error")
    server.send(messages=conversation(39))
    with pytest.raises(Refusal, match="recursion"):
        server.send(messages=conversation(40))


@pytest.mark.parametrize(("turns", "status"), [(1, 400), (3, 500)])
def test_only_an_overlong_session_gets_a_500(bench, turns, status):
    server = bench("overlong-session-500", context=100)
    with pytest.raises(Refusal) as refused:
        server.send(messages=conversation(turns, size=200))
    server.engine.hooks[-1].on_refusal(refused.value)
    assert refused.value.status == status


def test_multibyte_text_breaks_only_late_in_a_batched_reply(bench):
    server = bench("long-reply-utf8")

    def is_broken(length):
        return "\ufffd" in content(server.finish(server.send("你好", ignore_eos=True, max_tokens=length)))

    assert not is_broken(2400)
    server.send(**LONG)
    assert [is_broken(2000), is_broken(2400)] == [False, True]


def test_a_run_of_cancelled_long_prefills_leaks(bench):
    server, leaked = bench("cancelled-prefills-leak"), []
    for word in "abc":
        job = server.send(prompt(3000, word))
        server.step()
        server.engine.close(job)
        leaked.append(server.engine.observe().kv > 0)
    assert leaked == [False, False, True]


def test_a_start_token_leaks_only_from_a_deep_batched_request(bench):
    server = bench("control-token-leak")

    def leaks(tokens):
        return any("<" in content(server.finish(server.send(prompt(tokens), max_tokens=8))) for _ in range(10))

    assert not leaks(3000)
    server.send(**LONG)
    assert [leaks(100), leaks(3000)] == [False, True]
