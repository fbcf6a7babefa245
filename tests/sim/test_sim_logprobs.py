"""The model's distributions, their healthy noise, and the faults that corrupt them."""

import math
from collections import Counter

import pytest

from loadchaos.sim.request import Refusal

LONG = {"ignore_eos": True, "max_tokens": 30_000}
FILLER = " river" * 100
FACTS = f"The harbor code is 4821.{FILLER} The mill code is 1377.{FILLER}\nWhat is the harbor code?"
PROBE = {"temperature": 0, "logprobs": True, "top_logprobs": 20, "max_tokens": 24}


def entries(reply):
    return reply["choices"][0]["logprobs"]["content"]


def probe(server, prompt=FACTS, **body):
    return entries(server.finish(server.send(prompt, **PROBE | body)))


def said(server, prompt="Tell me a story.", **body):
    return server.finish(server.send(prompt, **body))["choices"][0]["message"]["content"]


def text(tokens):
    return "".join(entry["token"] for entry in tokens)


def shift(reference, tokens):
    """The largest change among the likely tokens, up to the first position at which the texts differ."""
    largest = 0
    for before, after in zip(reference, tokens, strict=False):
        now = {each["token"]: each["logprob"] for each in after["top_logprobs"]}
        likely = [each for each in before["top_logprobs"] if each["logprob"] > math.log(0.05)]
        largest = max(largest, *(abs(each["logprob"] - now[each["token"]]) for each in likely))
        if before["token"] != after["token"]:
            break
    return largest


def test_facts_are_recalled_and_texts_repeated(bench):
    server = bench()
    assert said(server, FACTS, temperature=0) == "The harbor code is 4821."
    assert said(server, FACTS + " And the mill code?").endswith("4821. The mill code is 1377.")
    assert all(entry["logprob"] > -0.01 for entry in probe(server) if entry["token"].strip().isdigit())
    assert said(server, "Repeat exactly this: 河流  café 🌊") == "河流  café 🌊"


def test_every_token_has_a_distribution_and_greedy_takes_its_top(bench):
    server = bench(variants=("reasoning",))
    reply = server.finish(server.send(**PROBE | {"max_tokens": 1000}))
    message = reply["choices"][0]["message"]
    assert text(entries(reply)) == f"<think>{message['reasoning']}</think>{message['content']}<|im_end|>"
    assert len(entries(reply)) == reply["usage"]["completion_tokens"]
    for entry in entries(reply):
        top = {each["token"]: each["logprob"] for each in entry["top_logprobs"]}
        assert (len(top), top[entry["token"]]) == (20, max(top.values()))
        assert sum(map(math.exp, top.values())) == pytest.approx(1)


def test_sampling_follows_the_distribution(bench):
    server = bench()
    (first,) = probe(server, "Go on.", max_tokens=1)
    drawn = Counter(said(server, "Go on.", seed=seed, max_tokens=1) for seed in range(600))
    for each in first["top_logprobs"][:3]:
        assert drawn[each["token"]] / 600 == pytest.approx(math.exp(each["logprob"]), abs=0.05)


def test_a_word_anywhere_in_the_prompt_changes_the_logprobs(bench):
    server = bench()
    reference, edited = probe(server), probe(server, FACTS.replace("1377", "1378"))
    assert text(reference) == text(edited)
    assert reference[0]["logprob"] != edited[0]["logprob"]


def test_logprobs_are_exact_alone_and_move_a_little_on_a_hit_or_in_a_batch(bench):
    server = bench()
    reference = probe(server)
    assert probe(server, cache_salt="a") == reference
    assert 0 < shift(reference, probe(server)) < 0.002
    seeded = said(server, seed=7)
    server.send(**LONG)
    assert 0 < shift(reference, probe(server, cache_salt="b")) < 0.002
    assert said(server, seed=7) == said(server, seed=7, logprobs=True) == seeded != said(server, seed=8)


def test_bf16_noise_is_larger_and_flips_near_ties(bench):
    alone, busy = bench(variants=("bf16-noise",)), bench(variants=("bf16-noise",))
    busy.send(**LONG)
    pairs = [(probe(alone, f"Story {n}."), probe(busy, f"Story {n}.")) for n in range(60)]
    shifts = sorted(shift(*pair) for pair in pairs)
    assert 0.1 < shifts[6] < shifts[54] < 0.35
    assert 0 < sum(text(one) != text(other) for one, other in pairs) < 20


def test_drafted_tokens_have_no_logprobs(bench):
    tokens = probe(bench(variants=("speculation",)), "Go on.", max_tokens=8)
    assert [(entry["logprob"], entry["top_logprobs"]) == (0, []) for entry in tokens] == [False, True, True, True] * 2


def test_unlike_replicas_give_two_answers(bench):
    server = bench(variants=("unlike-replicas",))
    assert len({said(server, temperature=0) for _ in range(12)}) == 2


def cancel_in_prefill(server):
    job = server.send(FACTS)
    server.engine.plan()
    server.engine.close(job)
    return probe(server)


def share_later_blocks(server):
    probe(server, FACTS.replace("4821", "9999"))
    probe(server)
    return probe(server)


def follow_the_adapter(server):
    probe(server, model="sim-lora")
    return probe(server)


def be_preempted(server):
    server.send(" a" * 7800, ignore_eos=True, max_tokens=300)
    server.step(20)
    return probe(server, ignore_eos=True, max_tokens=300)


@pytest.mark.parametrize(
    ("fault", "trigger"),
    [
        ("poisoned-prefix", cancel_in_prefill),
        ("hash-ignores-parent", share_later_blocks),
        ("adapter-cache-mixup", follow_the_adapter),
        ("stale-after-preemption", be_preempted),
    ],
)
def test_a_wrong_block_shifts_logprobs_until_the_prompt_is_sent_cold(bench, fault, trigger):
    faulty, healthy = bench(fault), bench(variants=("two-models", "small-cache"))
    got, expected = trigger(faulty), trigger(healthy)
    assert text(got).startswith("The harbor code is 4821.")
    assert shift(expected, got) > 1
    assert probe(faulty, cache_salt="cold") == probe(healthy, cache_salt="cold")


def test_one_batched_request_in_twenty_reads_a_wrong_block(bench):
    server = bench("wrong-block")
    reference = probe(server)
    server.send(**LONG)
    assert 3 <= sum(shift(reference, probe(server)) > 1 for _ in range(200)) <= 20


def test_without_logprobs_a_wrong_block_sometimes_changes_a_fact(bench):
    server = bench("wrong-block", variants=("no-logprobs",))
    with pytest.raises(Refusal, match="logprobs"):
        probe(server)
    server.send(**LONG)
    assert 0 < sum("4821" not in said(server, FACTS, temperature=0) for _ in range(500)) < 25


@pytest.mark.parametrize(
    ("fault", "body"), [("neighbour-temperature", {"temperature": 0}), ("shared-seed", {"seed": 7})]
)
def test_a_sampler_fault_needs_a_sampled_neighbour(bench, fault, body):
    server = bench(fault)
    alone = said(server, **body)
    assert said(server, **body) == alone
    server.send(**LONG)
    assert said(server, **body) != alone


def test_a_stream_drops_reasoning_and_keeps_the_answer(bench):
    server = bench("stream-drops-reasoning")
    streamed, whole = (
        server.finish(server.send(temperature=0, stream=stream))["choices"][0]["message"] for stream in (True, False)
    )
    assert streamed["content"] == whole["content"]
    assert len(streamed["reasoning"]) < len(whole["reasoning"])
