"""How a server's limits and stops treat the reasoning: whether they cover it, and how to get past it."""

import re

from loadchaos import apis
from loadchaos.apis.think_block import with_reasoning_split
from loadchaos.baseline.learner import Learner
from loadchaos.data.baseline import AnswerStop, Baseline, Habit
from loadchaos.data.exchange import Exchange, answer_text
from loadchaos.judge.tolerances import LIMIT_SLACK, MARKUP_TOKENS, STOP_OVERHANG, is_too_little
from loadchaos.traffic.known import encoded, question

_LONG_TASK = "Write a long story about the sea."
_LIMIT = 4
"""Any answer to the task is longer, so a server that ignores the limit shows that in its text."""
_TWO_WORDS = re.compile(r"(?=( [!-~]{1,16} [!-~]{2,16}))")


async def learn_limit_habits(learner: Learner, first: Exchange) -> None:
    """`first` is the server's first reply. A habit must show in a stream and in a whole reply, or it is a fault."""
    baseline = learner.baseline
    if not learner.target.profile.probes:
        learner.learn(*limit_habits(first, baseline))
        return
    is_past_limit = first.row.tokens > (apis.promises_of(first.op).max_tokens or 0) + LIMIT_SLACK
    if not (baseline.enforces("reasoning") or is_past_limit):
        return
    habits: list[set[Habit]] = []
    for streamed in (True, False):
        trial = encoded(question(baseline, _LONG_TASK, 0, streamed=streamed), max_tokens=_LIMIT)
        exchange = await learner.ask(trial)
        habits.append(limit_habits(exchange, baseline) | sum_habits(exchange))
        if not habits[-1]:
            return
    learner.learn(*habits[0] & habits[1])


def sum_habits(exchange: Exchange) -> set[Habit]:
    """Whether reasoning that is not shown is in `completion_tokens`. A larger total cannot then be put down to it."""
    usage, choice = exchange.reply.usage, exchange.reply.first
    if usage is None or not usage.completion_tokens or usage.generated_tokens != usage.completion_tokens:
        return set()
    limit = apis.promises_of(exchange.op).max_tokens or 0
    has_thought = not choice.reached_answer or usage.completion_tokens > limit + LIMIT_SLACK
    return {"totals-add-up"} if has_thought and not choice.reasoning else set()


def limit_habits(exchange: Exchange, baseline: Baseline) -> set[Habit]:
    """What a reply shows, if it took more tokens than its limit and yet its answer kept to that limit."""
    reply, limit = with_reasoning_split(exchange, baseline).reply, apis.promises_of(exchange.op).max_tokens
    choice, usage = reply.first, reply.usage
    if not (limit and usage and choice.finish and choice.reached_answer):
        return set()
    tokens, allowed, answer = usage.generated_tokens or 0, limit + LIMIT_SLACK, answer_text(choice)
    if tokens <= allowed or len(answer.split()) > allowed:
        return set()
    stated = usage.reasoning_tokens or tokens - (usage.completion_tokens or 0)
    if stated or choice.reasoning:
        most_reasoning = stated or len(choice.reasoning.encode())
        return {"limits-answer-only"} if tokens - most_reasoning <= allowed + MARKUP_TOKENS else set()
    # Nothing but the count shows this reasoning, so the text must be too short to have taken that many tokens.
    if is_too_little(choice.content, exchange.row.chunks, tokens):
        return {"limits-answer-only", "thinks-unseen"}
    return set()


def answer_stop(replies: list[Exchange], baseline: Baseline) -> AnswerStop | None:
    """Two words that one of these greedy replies has early in its answer, and not in its reasoning."""
    splits = [with_reasoning_split(exchange, baseline) for exchange in replies]
    for exchange in sorted(splits, key=lambda split: -len(split.reply.first.content)):
        choice = exchange.reply.first
        for words in _TWO_WORDS.findall(choice.content):
            # A stop that is ignored shows only in the text that follows it.
            if words not in choice.reasoning and len(choice.content.partition(words)[2]) > STOP_OVERHANG:
                return AnswerStop(apis.texts_of(exchange.op)[-1], words)
    return None
