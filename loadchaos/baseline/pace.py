"""How fast is the idle server, and how does it count tokens? Each request goes alone."""

import random
from statistics import median

from msgspec.structs import replace

from loadchaos import apis
from loadchaos.baseline.learner import Learner
from loadchaos.baseline.reasoning import gap_of
from loadchaos.data.baseline import Baseline, Feature, Habit
from loadchaos.data.events import Probed
from loadchaos.data.exchange import Exchange
from loadchaos.traffic import probes
from loadchaos.traffic.known import COUNTED

_COUNTING_SHARE = 0.05
"""The share of the remaining time that may go to one timed request."""
_SHORT_PROMPT_TOKENS = 32
"""Until a long prompt is timed, the wait for a first token is taken to be the prefill of this many tokens."""
_MORE_PAIRS, _AGREEING_PAIRS = 8, 2
"""How many more prompts are sent both ways, and how many must be counted alike for that to be the server's habit."""


async def learn_pace(learner: Learner, first: Exchange, deadline: float) -> None:
    """`first` is the model's first reply. Without probes, it is all that there is to go by."""
    if not learner.target.profile.probes:
        _learn_from_replies(learner, first, [])
        return
    baseline, history = learner.baseline, learner.history
    if baseline.reasoning_tokens > _COUNTING_SHARE * learner.tokens_until(deadline):
        baseline = replace(baseline, reasoning_tokens=0)  # The first thoughts show the speed as well as an answer.
    replies = []
    for streamed in (True, False, True):
        replies.append(await learner.ask(probes.counting(baseline, streamed=streamed)))
        history.append(Probed(history.now(), replies[-1]))
    is_healthy = not any(map(history.view.objects_to, replies))
    _learn_from_replies(learner, first, replies)
    if is_healthy:
        # A sampled answer may be worded in any way.
        has_answer = not baseline.why_not_greedy and all(COUNTED in reply.reply.first.content for reply in replies)
        learner.add_canary(probes.counting(baseline), COUNTED if has_answer else "")
    counts = learner.baseline.prompt_tokens
    if "chat, not streamed" in counts and counts["chat, not streamed"] != counts.get("chat"):
        await _compare_more_prompt_counts(learner)
    await _learn_prefill(learner, baseline)


def _wait_s(exchange: Exchange) -> float:
    """Until the first token, or the whole reply if that came at once."""
    row = exchange.row
    return (row.first or row.end or 0) - row.sent


def _learn_from_replies(learner: Learner, first: Exchange, replies: list[Exchange]) -> None:
    completed = [reply for reply in replies if reply.row.outcome == "completed"] or [first]
    streams = [reply for reply in completed if reply.row.first] or [first]
    ttft_s = max(1e-3, min(map(_wait_s, streams)))
    gap_s = max(1e-4, median(gap_of(stream) or learner.baseline.gap_s for stream in streams))
    learner.learn(ttft_s=ttft_s, gap_s=gap_s, prefill_s=ttft_s / _SHORT_PROMPT_TOKENS)
    if not learner.baseline.refuses("usage"):
        learner.learn_feature("usage", _usage(first, completed, streams))

    habits: list[Habit] = []
    if _any_is_counted([first, *completed]):
        habits.append("counts-right")
    if any(stream.reply.done for stream in streams):
        habits.append("sends-done")
    prompt_tokens = {"chat": first.row.prompt_tokens}
    if whole_replies := _not_streamed(completed):
        prompt_tokens["chat, not streamed"] = whole_replies[0].row.prompt_tokens
    learner.learn(*habits, prompt_tokens={way: tokens for way, tokens in prompt_tokens.items() if tokens})


def _not_streamed(replies: list[Exchange]) -> list[Exchange]:
    return [reply for reply in replies if not apis.promises_of(reply.op).streamed]


def _any_is_counted(replies: list[Exchange]) -> bool:
    return any(not reply.row.estimated for reply in replies)


def _usage(first: Exchange, completed: list[Exchange], streams: list[Exchange]) -> Feature:
    """Counts must come with most replies, and both ways. A request that failed says nothing of them."""
    counted = [reply for reply in (first, *completed) if not reply.row.estimated]
    whole_replies = _not_streamed([first, *completed])
    in_most = len(counted) > len(completed) / 2
    in_whole_replies = not whole_replies or _any_is_counted(whole_replies)
    if in_most and in_whole_replies and _any_is_counted([first, *streams]):
        return Feature("enforced")
    return Feature("accepted", "no token counts came")


async def _compare_more_prompt_counts(learner: Learner) -> None:
    """A server that always counts a stream's prompt differently has a habit. One that does so at times has a fault."""
    agreed = 0
    for number in range(_MORE_PAIRS):
        streamed = await learner.ask(probes.small(learner.baseline, f"Say {number}.", 1, streamed=True))
        whole = await learner.ask(probes.small(learner.baseline, f"Say {number}.", 1, streamed=False))
        if 0 < streamed.row.prompt_tokens == whole.row.prompt_tokens:
            agreed += 1
        if agreed == _AGREEING_PAIRS:
            learner.learn("counts-prompts-alike")
            return


async def _learn_prefill(learner: Learner, baseline: Baseline) -> None:
    # The words are new in each run, since a cached prompt would make prefill look free.
    waited_s = _wait_s(await learner.ask(probes.prefill(baseline, random.getrandbits(32))))
    prefill_s = max(waited_s - learner.baseline.ttft_s, waited_s / 4, 1e-3)
    learner.learn(prefill_s=prefill_s / probes.PREFILL_TOKENS)
