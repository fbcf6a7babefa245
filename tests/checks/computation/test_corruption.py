"""corruption, on witnesses whose logprobs are given outright."""

import os
from random import Random

import pytest
from judge.histories import BASELINE, STREAM, asked, coverage, feed, found, judge_of, probe, sent
from msgspec.structs import replace

from loadchaos.checks.computation.corruption import Corruption
from loadchaos.data import events, questions
from loadchaos.data.events import Witness
from loadchaos.data.exchange import Logprob, Usage
from loadchaos.data.op import Op
from loadchaos.judge.deviation import deviation

PROMPTS = 12
SEEDS = int(os.environ.get("LOADCHAOS_NOISE_SEEDS", 3))
"""Each takes about 10 s, and three cover each kind of noise."""
ERROR = [("error", "corruption", "logprobs")]


def reply(shift=0.0, tokens=("48", "21"), text=None, at=1.0, cached=0, logprobs=True):
    """Its first token's logprob is `shift` below the reference's."""
    made = probe(at, at + 0.01, text or "".join(tokens), prompt_tokens=100, tokens=len(tokens), cached_tokens=cached)
    made.reply.usage = Usage(100, len(tokens), 100 + len(tokens), cached_tokens=cached)
    for token, logprob in zip(tokens, (-0.1 - shift, -0.1, -0.1), strict=False) if logprobs else ():
        made.reply.first.logprobs.append(Logprob(token, logprob, (Logprob(token, logprob), Logprob("x", -900))))
    return made


def witness(number, kind="facts"):
    return Witness(number, kind, Op(STREAM), ("4821",) if kind == "facts" else ())


def witnessed(number, made, company="load", manner="cold", kind="facts"):
    response = events.Response.of(made, raw=False)
    end = events.Ended(made.row.end, made.row)
    return [sent(made), end, events.Witnessed(end.at, witness(number, kind), manner, company, made.row.key, response)]


def prepared(noise=lambda: 0.2, kind="facts", baseline=BASELINE, **options):
    references = [events.Referenced(0, witness(n, kind), reply(**options)) for n in range(PROMPTS)]
    gentle = [witnessed(n % PROMPTS, reply(noise(), **options), "gentle", kind=kind) for n in range(24)]
    return judge_of(references, *gentle, baseline=baseline)


def under_load(judge, replies, **options):
    for number, made in enumerate(replies):
        feed(judge, witnessed(number % PROMPTS, made, **options))
    return judge


def confirmed(judge, alone=reply, kind="facts"):
    """Answers the judge's question with replies from `alone`, if it has one."""
    for question in asked(feed(judge, events.LoadEnded(2)), 2):
        if isinstance(question, questions.IsItRepeatable):
            for number in range(question.repeats + 3):
                feed(judge, witnessed(question.sent[number % 3][0].id, alone(), "alone", kind=kind))
            feed(judge, events.RepeatsEnded(3))
    return judge


def race(shift, noise, count=200, every=20):
    return [reply(shift if number % every == 7 + number // every % 5 else noise()) for number in range(count)]


@pytest.mark.parametrize(
    ("noise", "shift"), [(0.35, 2.8), (0.001, 0.1), (0, 2.8)], ids=["bfloat16", "float32", "exact"]
)
def test_a_race_in_one_request_of_twenty_is_an_error_though_the_text_is_the_same(noise, shift):
    rng = Random(1)
    judge = under_load(prepared(lambda: noise * rng.uniform(0.3, 1)), race(shift, lambda: noise * rng.uniform(0.3, 1)))
    assert found(confirmed(judge)) == ERROR
    (finding,) = judge.findings()
    assert finding.title.endswith("it needs load")
    assert finding.examples[0].reference.limit < shift


def test_it_stays_a_warning_until_the_server_has_proved_repeatable():
    assert found(under_load(prepared(), race(2.8, lambda: 0.2))) == [("warning", "corruption", "logprobs")]


def test_replicas_that_answer_differently_are_not_blamed():
    rng = Random(1)
    judge = under_load(prepared(baseline=replace(BASELINE, habits=set())), race(2.8, lambda: 0.2, every=12))
    assert found(confirmed(judge, alone=lambda: reply(2.8 * (rng.random() < 1 / 12)))) == []
    assert "vary even with no other load" in judge.caveats()[0]


def test_one_prompt_that_is_always_noisy_proves_nothing():
    judge = under_load(prepared(), [reply(3 if number % PROMPTS == 0 else 0.2) for number in range(120)])
    assert found(confirmed(judge)) == []


@pytest.mark.parametrize(("tokens", "expected"), [(48, []), (47, []), (21, [("error", "corruption", "length")])])
def test_a_reply_that_is_cut_sooner_than_its_reference(tokens, expected):
    def cut(count=48):
        made = reply()
        made.reply.first.finish, made.row.tokens = "length", count
        return made

    judge = judge_of([events.Referenced(0, witness(n), cut()) for n in range(PROMPTS)])
    under_load(judge, [cut(tokens if number % 5 == 0 else 48) for number in range(30)])
    assert found(confirmed(judge, alone=cut)) == expected


@pytest.mark.parametrize(("gap", "expected"), [(0.02, []), (4.01, []), (3.1, [("error", "corruption", "penalties")])])
def test_a_penalized_reply_may_change_only_at_a_tie(gap, expected):
    def choosing(token="b"):
        made, top = reply(text=token, tokens=("x",)), (Logprob("a", -0.1), Logprob("b", -0.1 - gap))
        made.reply.first.logprobs = [Logprob(token, top[token == "b"].logprob, top)]
        return made

    judge = judge_of([events.Referenced(0, witness(n, "penalized"), choosing()) for n in range(PROMPTS)])
    under_load(judge, [choosing("a" if number % 5 == 0 else "b") for number in range(30)], kind="penalized")
    assert found(confirmed(judge, alone=choosing, kind="penalized")) == expected


def test_the_finding_names_the_condition_that_it_needs():
    judge = under_load(prepared(), [reply(0.2, at=1 + number / 100) for number in range(100)])
    under_load(judge, [reply(3, at=5, cached=90) for _ in range(4)], manner="retry")
    assert found(confirmed(judge)) == ERROR
    assert judge.findings()[0].title.endswith("it needs a cache hit and a cancel and retry")


@pytest.mark.parametrize(
    ("prepare", "wrong", "cause"),
    [
        ({}, {"text": "48 21"}, "detokenizer"),
        ({"logprobs": False}, {"logprobs": False, "tokens": ("48", "99")}, "facts"),
        ({"kind": "seeded", "noise": lambda: 1e-4, "tokens": ("a",)}, {"tokens": ("x",)}, None),
    ],
)
def test_other_signs(prepare, wrong, cause):
    kind, right = prepare.get("kind", "facts"), {key: prepare[key] for key in ("logprobs", "tokens") if key in prepare}
    replies = [reply(**wrong) for _ in range(8)]
    for made in replies if cause is None else ():
        # The token is another, from the very same distribution.
        made.reply.first.logprobs = [replace(reply(**right).reply.first.logprobs[0], token="x", logprob=-900)]
    judge = under_load(prepared(**prepare), replies, kind=kind)
    assert found(confirmed(judge, lambda: reply(**right), kind)) == [("error", "corruption", cause or "seed")]


def test_a_greedy_request_that_is_sampled():
    replies = [reply() for _ in range(6)]
    for made in replies:
        made.reply.first.logprobs[1] = replace(made.reply.first.logprobs[1], token="x", logprob=-900)
    assert found(confirmed(under_load(prepared(), replies))) == [("error", "corruption", "sampling")]


def test_without_logprobs_text_that_also_drifts_under_gentle_load_is_no_fault():
    references = [events.Referenced(0, witness(n, "long"), reply(logprobs=False)) for n in range(PROMPTS)]
    drifting = [reply(text="other" if n % 2 else "4821", logprobs=False) for n in range(24)]
    judge = judge_of(
        references, *(witnessed(n % PROMPTS, each, "gentle", kind="long") for n, each in enumerate(drifting))
    )
    under_load(judge, [reply(text="other", logprobs=False) for _ in range(20)], kind="long")
    assert found(confirmed(judge, lambda: reply(logprobs=False), "long")) == []
    assert coverage(judge, "match those computed").judged == 0


def test_nothing_is_compared_past_the_first_token_that_differs_or_with_a_token_left_out():
    reference, other, gappy = reply(tokens=("a", "b")), reply(tokens=("a", "b")), reply(5, tokens=("a",))
    other.reply.first.logprobs[0] = replace(other.reply.first.logprobs[0], token="x")
    other.reply.first.logprobs[1] = Logprob("z", -0.1, (Logprob("z", -0.1), Logprob("b", -9)))
    gappy.row.tokens = 3
    assert (deviation(reference, other).shift, deviation(reference, gappy).shift) == (0, None)


NOISES = {
    "lognormal": lambda rng: rng.lognormvariate(0, 1.2),
    "pareto": lambda rng: rng.paretovariate(1.5),
    "rare jumps": lambda rng: rng.uniform(0.5, 1.5) * (rng.uniform(3, 6) if rng.random() < 0.01 else 1),
}


@pytest.mark.parametrize(
    ("seed", "rounds"),
    [*((seed, 3) for seed in range(3)), *(pytest.param(seed, 200, marks=pytest.mark.slow) for seed in range(SEEDS))],
)
def test_heavy_tailed_noise_is_no_error(seed, rounds):
    """A load of 1,000,000 requests has about 20,000 witnesses. Each prompt has a noise level of its own."""
    rng, draw = Random(seed), NOISES[sorted(NOISES)[seed % 3]]
    scale, levels = rng.choice((0.003, 0.02, 0.15)), {}
    judge, made = prepared(lambda: scale * draw(rng)), PROMPTS
    for _ in range(rounds):
        feed(judge, events.RoundBegan(1, 2))
        for _ in range(100):
            number = rng.choice(judge.find_check(Corruption).usable() or [witness(0)]).id
            level = levels.setdefault(number, rng.lognormvariate(0, 0.3))
            feed(judge, witnessed(number, reply(min(50, scale * level * draw(rng)), cached=rng.choice((0, 90)))))
        confirmed(judge)
        while len(judge.find_check(Corruption).usable()) < 6:
            feed(judge, events.Referenced(1, witness(made := made + 1), reply()))
    assert [each for each in found(judge) if each[0] == "error"] == []


def both_ways(streamed, whole=("one", "one")):
    return events.SentBothWays(1, *([reply(text=text) for text in texts] for texts in (whole, streamed)))


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ([both_ways(("on", "on"))] * 2, [("error", "corruption", "stream")]),
        ([both_ways((" one\n", " one\n"))] * 2, []),
        ([both_ways(("on", "two"))] * 2, []),
        ([both_ways(("on", "on")), both_ways(("one", "one"))], []),
    ],
    ids=["always differs", "only blanks differ", "not repeatable", "differs once"],
)
def test_a_stream_must_match_the_whole_reply(history, expected):
    assert found(judge_of(history)) == expected
