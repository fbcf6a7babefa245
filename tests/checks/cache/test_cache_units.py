"""Caches whose hits are coarser or shorter than their stated block suggests."""

from checks.cache.test_cache import CACHE, PAGED, answer, misses, new, questions, send, session
from judge.histories import judge_of
from msgspec.structs import replace

from loadchaos.checks.cache.hits import learned
from loadchaos.data import events
from loadchaos.data.events import PrefixTrial

BLOCK = 256


def dropping_a_block(tokens):
    """What vLLM 0.26 returns of a prompt that it holds, with EAGLE or MTP."""
    return (tokens // BLOCK - 1) * BLOCK


def judge_with(cached, *history):
    trials = [new(0, dropping_a_block(tokens), tokens=tokens + 10) for tokens in (1520, 2280)]
    baseline = replace(PAGED, block_tokens=BLOCK, cache=learned(trials))
    return judge_of(session(cached), *history, baseline=baseline)


def test_a_block_that_every_hit_lacks_is_not_owed():
    cached = [0, *(dropping_a_block(tokens) for tokens in range(1000, 3000, 200))]
    assert questions(judge_with(cached, events.LoadEnded(40)), 40) == []


def test_such_a_cache_is_not_blamed_for_a_repeat_but_is_for_real_misses():
    repeats = PrefixTrial([send(1600, 0), *[send(1780, dropping_a_block(1780))] * 4], 0.01)
    assert misses(judge_with([0, 512, 0, 0, 0], answer([new(0, 96)], repeats))) == []
    never_again = PrefixTrial([send(1600, 0), *[send(1780, 0)] * 4], 0.01)
    assert misses(judge_with([0, 512, 0, 0, 0], answer([new(0, 96)], never_again))) == [("warning", "repeat")]


def test_a_new_prefix_that_hits_by_less_than_half_shows_a_working_cache():
    judge = judge_of(session([0, 992, 0, 0, 0]), answer([new(0, 512, 512, 512, tokens=1030)]), baseline=PAGED)
    assert misses(judge) == []


def test_prefixes_are_planned_by_the_measured_step_where_the_stated_block_was_too_short_for_a_hit():
    assert replace(PAGED, cache=replace(CACHE, step=48)).hit_tokens == 16
    assert replace(PAGED, cache=replace(CACHE, step=1024, is_coarse=True)).hit_tokens == 1024
