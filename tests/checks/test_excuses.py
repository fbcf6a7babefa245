"""Each rule of excuse is in the docs, and is counted where a check lets its symptom go."""

import re
from pathlib import Path
from typing import get_args

import pytest
from checks.cache.test_cache import ALL_WELL, MISSES, PAGED, session
from checks.computation import computed
from checks.liveness.test_liveness import BUSY, DEATH, examined, failing_pings
from checks.liveness.test_silence import standstill
from checks.performance.test_soak import night
from checks.reply import test_replies as replies
from checks.reply.test_replies import FORMAT, LONG_JSON, REQUIRED, RIGHT, asking, called, refused, said
from judge.histories import (
    alive,
    began,
    closed,
    cut,
    ended,
    exchange,
    feed,
    found,
    judge_of,
    probe,
    request,
    requests,
    sent,
)
from judge.test_independence import START, Broken
from judge.test_recorded import judged
from msgspec.structs import replace

from loadchaos.apis import chat_upstream
from loadchaos.campaigns.exchanges import judge_reply
from loadchaos.campaigns.judging import checks_for
from loadchaos.data import events
from loadchaos.data.exchange import Choice, Exchange, Flaw, Reply, Row, Usage
from loadchaos.data.excuses import Excuse
from loadchaos.data.op import Expect, Op
from loadchaos.data.profile import Profile
from loadchaos.data.upstream import Answer, Attempt, Delta
from loadchaos.judge.judge import Judge

ALL, NONE = replies.BASELINE, replies.NOTHING_ENFORCED
THOUGHT = Answer([Delta(reasoning="Hm."), Delta("One")])
TWO_CHOICES = {index: Choice("Hello.", finish="stop") for index in range(2)}


def through_gateway(api, body, reply, answer):
    attempt = Attempt(0.5, end=0.6, ending="ended", deltas=1, body=asking("Hi.") | {"max_tokens": 9})
    row = Row("1.1.a", 1, "w", 0, 0, end=1, status=200)
    return Exchange(Op(body, api=api, upstream=answer), row, reply, "whole", attempts=(attempt,))


REPLIES = [
    ("in-the-prompt", said("It is <think> here.", body=asking("Say <think>.")), ALL),
    ("in-the-prompt", said("!" * 30, body=asking("Go on: !!!!"), tokens=30), ALL),
    ("in-the-prompt", said("So cat cat cat cat.", body=asking("A cat?")), ALL),
    ("cut-short", said("Half a \ufffd"), ALL),
    ("cut-short", said(LONG_JSON, "length", body=FORMAT), ALL),
    ("cut-short", called('{"code": "', "length", tokens=100), ALL),
    ("cut-short", said("", "length", reasoning=replies.PROSE * 7), ALL),
    ("request-settings", called(RIGHT + RIGHT, body=REQUIRED | {"ignore_eos": True}), ALL),
    ("request-settings", said("", "length", body={"ignore_eos": True}), ALL),
    ("hidden-tokens", said(usage=Usage(9, 203, 212, 200)), ALL),
    ("seen-at-baseline", said(body={"n": 2}), NONE),
    ("seen-at-baseline", said(usage=None), NONE),
    ("seen-at-baseline", said(body=REQUIRED), NONE),
    ("seen-at-baseline", said(body={"stream": True}, done=False), NONE),
    ("allowed-by-api", said(body={"n": 2}, choices=TWO_CHOICES, flaws=[Flaw("id-changed", "2")]), ALL),
    (
        "allowed-by-api",
        through_gateway(
            "messages",
            asking("Hi.") | {"max_tokens": 9},
            Reply(choices={0: Choice("One", finish="stop")}, usage=chat_upstream.said(THOUGHT).usage),
            THOUGHT,
        ),
        NONE,
    ),
    ("may-be-refused", refused(400, expect=Expect(may_refuse="any")), ALL),
    ("load-shedding", refused(429), ALL),
    ("key-refused", refused(401), ALL),
    ("tester-overloaded", said(status=0, ending="local", choices={}, usage=None), ALL),
]


@pytest.mark.parametrize(("rule", "made", "baseline"), REPLIES, ids=[rule for rule, _, _ in REPLIES])
def test_a_reply_that_is_let_go_says_by_which_rule(rule, made, baseline):
    judgement = judge_reply(made, baseline)
    assert judgement.excused == (rule,)
    assert judgement.symptoms == []


@pytest.mark.parametrize(
    "made",
    [
        said(),
        said(replies.MARKER, body=asking(f"Repeat {replies.MARKER}")),
        said(replies.PROSE * 7, "length"),
        said(RIGHT, body=FORMAT),
        called(RIGHT),
        replies.left("Hello"),
        refused(400, expect=Expect(invalid=True)),
        refused(429, expect=Expect(status=429)),
    ],
)
def test_a_healthy_reply_needs_no_excuse(made):
    judgement = judge_reply(made, ALL)
    assert (judgement.symptoms, judgement.excused) == ([], ())


def canary_after_new_weights():
    asked = events.CanaryAsked(at=9, exchange=probe(8, 9, "Blue."), answer="2, 3")
    return judge_of(began(1, changes=("weights",)), closed(2), asked)


def paused_tester():
    made = exchange(1, 9, ending="cut")
    return judge_of(sent(made), events.Paused(8, 2), ended(made), alive(20))


def unlike_replicas():
    judge = computed.verified(computed.scoring_server(baseline=computed.REPLICAS), computed.healthy(10, 12))
    return computed.settled(judge, computed.scores, lambda: computed.scores(12))


def one_odd_reply():
    return computed.verified(computed.scoring_server(), [computed.reply(0.9), *computed.healthy(60)])


def broken_check():
    judge = Judge(Profile(), [Broken, *checks_for(Profile())], judge_reply)
    return feed(judge, START, request(1, 2), request(3, 4, "boom", status=500), request(5, 6), alive(7))


def timeouts():
    return judge_of([event for at in (1, 5) for event in request(at, at + 3, "timeout", status=504)], alive(12))


CANCELLED = events.LogEntry("traceback", "CancelledError in f", "CancelledError", "Traceback…")
HISTORIES = [
    ("action-window", 1, lambda: judge_of(began(10, "cut"), cut(9, 10.1), closed(12), alive(20))),
    ("tester-paused", 1, paused_tester),
    ("weights-changed", 1, canary_after_new_weights),
    ("varies-alone", 10, unlike_replicas),
    ("batching-noise", 1, one_odd_reply),
    ("load-shedding", 3, lambda: judge_of(requests(3, "busy", status=429))),
    ("load-shedding", 1, lambda: judge_of(examined(*failing_pings("Rate limit reached", status=429)))),
    ("key-refused", 1, lambda: judge_of(examined(*failing_pings("the daily budget is spent", status=429)))),
    ("other-clients", 1, lambda: judge_of(examined(*failing_pings("no free slot", status=429), **BUSY))),
    ("load-changed", 1, lambda: night(lambda share: (1000 - 500 * share, 2e9), prompt=lambda share: 800 + 900 * share)),
    ("not-lasting", 1, lambda: night(lambda share: (1000, 2e9 * (1 + min(share, 0.45))))),
    ("long-prefill", 1, lambda: standstill(50_000)),
    (
        "logged-at-start",
        1,
        lambda: feed(Judge(Profile(), checks_for(Profile()), judge_reply), events.Logged(0, DEATH, True)),
    ),
    ("logged-for-our-doing", 1, lambda: judge_of(events.Logged(2, CANCELLED))),
    ("gateway-timer", 2, timeouts),
    ("cache-eviction", 3, lambda: judge_of(session(MISSES), ALL_WELL, baseline=replace(PAGED, kv_tokens=2000))),
    ("check-failed", 2, broken_check),
    (
        "profile-rule",
        3,
        lambda: judge_of(
            requests(3, "boom", status=500), alive(9), findings=[{"code": "server-error", "mute": "known"}]
        ),
    ),
]


@pytest.mark.parametrize(("rule", "count", "history"), HISTORIES, ids=[rule for rule, _, _ in HISTORIES])
def test_a_run_counts_what_it_lets_go(rule, count, history):
    judge = history()
    found(judge)
    assert judge.blame.excused()[rule] == count


def test_what_is_reported_is_not_counted_as_excused_too():
    cache = judge_of(session(MISSES), ALL_WELL, baseline=PAGED)
    race = computed.settled(computed.verified(computed.scoring_server(), computed.race(2.8)))
    for judge, rule in (cache, "cache-eviction"), (race, "batching-noise"):
        assert found(judge)
        assert rule not in judge.blame.excused()


RECORDED = {
    "llama.cpp-9222-hunt": {"crash-casualty", "happens-alone", "waited-in-queue"},
    "llama.cpp-9222-no-cancels": {"awaits-control"},
    "sim-killed-engine": {"restart-window"},
    "vllm-0.26.0-gpu-hunt": {"effect-of-another", "feature-refused"},
    "vllm-0.28.0-schema-with-ignore-eos": {"logged-with-failure"},
}


@pytest.mark.parametrize("name", RECORDED)
def test_a_recorded_run_counts_its_excuses(name, tmp_path):
    assert RECORDED[name] <= judged(name, tmp_path).run.excused.keys()


def test_every_rule_is_counted_by_a_test_above():
    counted = {rule for rule, _, _ in [*REPLIES, *HISTORIES]}.union(*RECORDED.values())
    assert counted == set(get_args(Excuse))


def test_the_docs_have_every_rule():
    page = (Path(__file__).parents[2] / "docs" / "findings.md").read_text(encoding="utf-8")
    section = page.partition("## What is excused")[2].partition("\n## ")[0]
    assert re.findall(r"(?m)^\| `([a-z-]+)` \|", section) == list(get_args(Excuse))
