"""The comparison and the judge on a long load whose noise has the tail of an FP8 cache.

On an H100, most replies of such a server matched their scores exactly. 22 of 2,580 were off by more than 1, and the
worst by 2.44. Here a few positions are unstable. Each has a size, and jumps by about that much in half of all batches.
"""

import os
from functools import cache
from random import Random

import pytest
from checks.computation.computed import SCORES, ends, entry, finish, recompute, reply_of, scores_of
from judge.histories import BASELINE, feed, found

from loadchaos.campaigns.exchanges import judge_reply
from loadchaos.checks.computation.comparison import compare
from loadchaos.checks.computation.corruption import Corruption
from loadchaos.data import events
from loadchaos.data.profile import Profile
from loadchaos.data.questions import WhichIsRight
from loadchaos.judge.judge import Judge

pytestmark = pytest.mark.slow

REPLIES = int(os.environ.get("LOADCHAOS_NOISE_REPLIES", 30_000))
"""Those of the one long run. The short runs share a fifth as many, since a run's start sets its limit."""
SHORT_RUN = ROUND = 1000
UNSTABLE_ONE_IN, JUMP_DECAY, AFTERSHOCKS = 350, 2.3, 3
EXACT = [entry(f" w{position}", -0.4) for position in range(96)]


@cache
def exact(tokens):
    """Most replies are these, so their comparison is worked out once."""
    made = reply_of(EXACT[:tokens])
    again = scores_of(made, EXACT[:tokens])
    return again, compare(made, again, SCORES, 0)


class Prompt:
    """A request, with the positions of its reply that are unstable."""

    def __init__(self, rng, tokens):
        self.rng, self.tokens, self.unstable = rng, tokens, {}
        position = rng.expovariate(1 / UNSTABLE_ONE_IN)
        while position < tokens:
            # The other half are steady on the idle server, which then cannot show that they are noise.
            scatters_alone = rng.random() < 0.5
            self.unstable[int(position)] = rng.expovariate(JUMP_DECAY), scatters_alone
            position += rng.expovariate(1 / UNSTABLE_ONE_IN)

    def shifts(self, *, is_idle):
        rng, shifts = self.rng, {}
        for position, (size, scatters_alone) in self.unstable.items():
            if (scatters_alone or not is_idle) and rng.random() < 0.5:
                shifts |= {position + 1 + after: size * rng.uniform(0.02, 0.15) for after in range(AFTERSHOCKS)}
                shifts[position] = size * rng.uniform(0.9, 1.1)
        return shifts

    def wrong_block(self):
        """From some token on, the model is far less sure at two positions in three."""
        rng = self.rng
        drop, start = rng.uniform(1.25, 2.75), rng.randrange(self.tokens // 2)
        return {at: drop + rng.uniform(-0.25, 0.25) for at in range(start, self.tokens) if rng.random() < 2 / 3}

    def listed(self, shifts):
        listed = EXACT[: self.tokens]
        for position in shifts.keys() & range(self.tokens):
            listed[position] = entry(listed[position].token, -0.4 - shifts[position])
        return listed


def verify(judge, prompt, *, is_idle=False, is_wrong=False):
    decoded = {} if is_idle else prompt.shifts(is_idle=False)
    scored = prompt.shifts(is_idle=is_idle)
    if is_wrong:
        decoded |= prompt.wrong_block()
    made = reply_of(prompt.listed(decoded), probe=is_idle, sent_at=judge.view.now)
    again, comparison = exact(prompt.tokens)
    if decoded or scored:
        again, comparison = scores_of(made, prompt.listed(scored)), None
    recompute(finish(judge, made), made, again, comparison, is_idle=is_idle)
    return made.row.key


def settle(judge, prompts):
    feed(judge, events.LoadEnded(judge.view.now))
    for question in judge.questions(lambda: judge.view.now):
        if isinstance(question, WhichIsRight):
            prompt, made = prompts[question.subject], question.exchange
            repeats = [scores_of(made, prompt.listed(prompt.shifts(is_idle=True))) for _ in range(question.repeats)]
            resent = reply_of(prompt.listed({}))
            feed(judge, events.RepeatedAlone(judge.view.now, question.subject, [*repeats, resent], resent))


def run(seed, replies, wrong_one_in=0):
    """The judge at the end of the run, and the keys of the replies that read a wrong block."""
    rng, judge, prompts, wrong = Random(seed), Judge(Profile(), [Corruption], judge_reply), {}, set()
    feed(judge, events.Learned(0, BASELINE), events.Serving(0), events.BaselineEnded(0), events.MeansLearned(0, SCORES))
    for _ in range(rng.randint(3, 10)):
        verify(judge, Prompt(rng, 32), is_idle=True)
    for number in range(replies // ROUND):
        feed(judge, events.RoundBegan(judge.view.now, number + 1))
        for place in range(1, ROUND + 1):
            prompt, is_wrong = Prompt(rng, rng.randint(24, 96)), wrong_one_in and place % wrong_one_in == 0
            key = verify(judge, prompt, is_wrong=is_wrong)
            if prompt.unstable or is_wrong:
                prompts[key] = prompt
            if is_wrong:
                wrong.add(key)
        settle(judge, prompts)
    found(judge)
    assert not [doubt for doubt in judge.doubts() if "own check" in doubt]
    return judge, wrong


def test_the_noise_has_the_tail_that_was_measured():
    rng, largest = Random(0), []
    for _ in range(10 * 2580):
        prompt = Prompt(rng, rng.randint(24, 96))
        one, other = prompt.shifts(is_idle=False), prompt.shifts(is_idle=False)
        largest.append(max((abs(one.get(at, 0) - other.get(at, 0)) for at in one | other), default=0))
    assert 10 * 18 < sum(shift > 1 for shift in largest) < 10 * 28
    assert sum(shift > 2.44 for shift in largest) >= 5


def test_a_long_healthy_run_has_no_finding():
    judge, _ = run(0, REPLIES)
    assert (found(judge), judge.doubts(), judge.measurements().verified.replies) == ([], [], REPLIES)
    assert ends(judge)[1] > REPLIES / 200


def test_no_short_healthy_run_has_one():
    findings = {seed: found(run(seed, SHORT_RUN)[0]) for seed in range(1, 1 + REPLIES // 5 // SHORT_RUN)}
    assert {seed: each for seed, each in findings.items() if each} == {}


@pytest.mark.parametrize("seed", range(3))
def test_a_wrong_block_in_one_reply_of_500_is_named(seed):
    judge, wrong = run(seed, 2 * ROUND, wrong_one_in=500)
    assert found(judge) == [("error", "corruption", "logprobs")]
    (finding,) = judge.findings()
    assert finding.examples[0].exchange.row.key in wrong
    assert finding.count >= len(wrong)
