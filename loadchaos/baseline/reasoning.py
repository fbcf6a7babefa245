"""Does the model think before it answers, and how much room does that take?

Without that room every reply would end inside the reasoning, and `length` would excuse it from the checks.
"""

from math import ceil
from statistics import median

from loadchaos.apis.think_block import inline_habit, with_reasoning_split
from loadchaos.baseline.learner import Learner
from loadchaos.baseline.reasoning_habits import answer_stop
from loadchaos.data.baseline import Baseline, Feature
from loadchaos.data.exchange import Exchange
from loadchaos.traffic import probes
from loadchaos.traffic.known import COUNTING_TASK
from loadchaos.traffic.sizes import context_of

PUZZLE = (
    "A ticket costs 17 coins, and each further ticket 2 coins less than the one before. "
    "How many tickets can 70 coins buy, and what is left? Give only the two numbers."
)
_TASKS = (
    "Describe a ticket as a short JSON object with two fields.",
    "Name a colour.",
    "The mill code is 4821 and the pier code is 7305. Which code is larger?",
    "Begin a story about a lighthouse. Write only its first sentence.",
    "You have the tools get_time and get_weather. Which one tells whether to take a coat?",
    "A ticket says that the printer is mended. Is the ticket open or closed?",
    "Sum up in five words: the train left late, and still came on time.",
    "Put these words in order by length: river, sea, harbour, lake.",
    "Name a river in Asia.",
    "Which day comes three days after Friday?",
    "Say good morning in French.",
    "What is 12 times 13?",
)
"""They are of the sorts that the load asks, and each has a short answer."""
_GLANCE_TOKENS = 64
"""Enough to see that a reply starts with reasoning."""
_SEARCH_TOKENS, _SEARCH_S = 2048, 10.0
"""A reply is read for a closing tag no further than this, since a model without chat training never ends."""
_LEAST_ROOM, _MOST_ROOM = 128, 8192
_TIME_SHARE = 0.2
"""The share of the remaining time that may go to one reply."""
_LEAST_SAMPLES, _SAMPLING_S = 2, 3.0
"""Further tasks are asked only for this long."""
_BATCHING_GAP_S = 0.025
"""A server that is faster than this has an accelerator, on which replies side by side take little longer than one."""
_USUAL_STEP = 16
"""The usual length is rounded up to this, so that it mostly stays the same from one run to the next."""
_UNEVEN = 4
"""If one reply is this many times as long as another, a still longer one is likely, and the room is doubled."""


async def learn_reasoning(learner: Learner, first: Exchange, deadline: float) -> None:
    replies, has_probes = [first], learner.target.profile.probes
    if has_probes and not has_thought(first) and _may_be_untagged_reasoning(first):
        limit = affordable_limit(learner, deadline)
        replies.append(await learner.ask(probes.small(learner.baseline, COUNTING_TASK, limit)))
    needs_a_puzzle = has_probes and not any(map(has_thought, replies))
    if needs_a_puzzle:
        replies.append(await learner.ask(probes.small(learner.baseline, PUZZLE, _GLANCE_TOKENS)))
    if not any(map(has_thought, replies)):
        learner.learn_feature("reasoning", Feature("absent", "the model does not think before it answers"))
        return
    learner.learn_feature("reasoning", Feature("enforced"))
    if has_probes:
        learner.target.status.phase = "baseline: reasoning"
        replies += await _learn_room(learner, [PUZZLE, *_TASKS] if needs_a_puzzle else [*_TASKS], deadline)
    if habit := inline_habit(exchange.reply.first for exchange in replies):
        learner.learn(habit)
    elif any(map(_thinks_unseen, replies)):
        learner.learn("thinks-unseen")
    baseline = learner.baseline
    learner.learn(answer_stop=answer_stop(replies, baseline), usual_reasoning=_usual_reasoning(replies, baseline))


def _usual_reasoning(replies: list[Exchange], baseline: Baseline) -> int:
    """A word of the answer is at least a token, so the rest of a reply is the most that its reasoning took."""
    lengths = []
    for exchange in replies:
        choice = with_reasoning_split(exchange, baseline).reply.first
        if has_thought(exchange) and choice.reached_answer:
            lengths.append(_stated_reasoning(exchange) or reply_tokens(exchange) - len(choice.content.split()))
    if not lengths:
        return 0
    return min(baseline.reasoning_tokens, _USUAL_STEP * ceil(max(0, median(lengths)) / _USUAL_STEP))


def affordable_limit(learner: Learner, deadline: float) -> int:
    """For a reply that is to show the end of its reasoning, if there is time for that."""
    affordable = min(_TIME_SHARE * learner.tokens_until(deadline), _SEARCH_S / learner.baseline.gap_s, _SEARCH_TOKENS)
    return min(context_of(learner.baseline) // 2, max(_GLANCE_TOKENS, int(affordable)))


def has_thought(exchange: Exchange) -> bool:
    choice = exchange.reply.first
    return bool(choice.reasoning.strip() or inline_habit([choice])) or _thinks_unseen(exchange)


def _thinks_unseen(exchange: Exchange) -> bool:
    choice = exchange.reply.first
    is_cut_before_any_text = choice.finish == "length" and not (choice.content or choice.refusal)
    return not choice.reasoning and (is_cut_before_any_text or _stated_reasoning(exchange) > 0)


def _stated_reasoning(exchange: Exchange) -> int:
    usage = exchange.reply.usage
    return (usage.reasoning_tokens or 0) if usage else 0


def _may_be_untagged_reasoning(counting: Exchange) -> bool:
    """Where the prompt holds the opening tag, only the closing one tells reasoning from a wordy answer."""
    choice = counting.reply.first
    return choice.finish == "length" and not choice.content.lstrip().startswith("1")


async def _learn_room(learner: Learner, tasks: list[str], deadline: float) -> list[Exchange]:
    """Learns the room from as many tasks as there is time for, and returns their replies."""
    most = min(_MOST_ROOM, context_of(learner.baseline) // 2)
    limit = int(min(most, max(_LEAST_ROOM, _TIME_SHARE * learner.tokens_until(deadline))))
    learner.learn(reasoning_tokens=limit)  # It decides how many replies fit the context together.
    at_once = learner.at_once if learner.baseline.gap_s < _BATCHING_GAP_S else 1
    until, replies, is_cut = learner.history.now() + _SAMPLING_S, list[Exchange](), False
    while tasks and not is_cut and (len(replies) < _LEAST_SAMPLES or learner.history.now() < until):
        batch, tasks = tasks[:at_once], tasks[at_once:]
        replies += await learner.ask_together([probes.small(learner.baseline, task, 0) for task in batch])
        is_cut = any(_is_cut_while_thinking(exchange) for exchange in replies)
    # A reply that ran to its limit in the answer says nothing of the reasoning's length.
    ended = [exchange for exchange in replies if exchange.reply.first.finish not in (None, "length")]
    lengths = [reply_tokens(exchange) for exchange in ended or replies]
    # With no time to see the end of the reasoning, its length is a guess.
    longest = 2 * limit if is_cut else max(lengths)
    if not is_cut and longest > _UNEVEN * min(lengths):
        longest *= 2
    # It is a power of two, so that one seed plans the same requests from one run to the next.
    learner.learn(reasoning_tokens=min(most, max(_LEAST_ROOM, 1 << (2 * longest).bit_length())))
    return replies


def _is_cut_while_thinking(exchange: Exchange) -> bool:
    """Reasoning that stands in the content cannot be told from the answer yet, so any cut of it counts."""
    choice = exchange.reply.first
    return choice.finish == "length" and not (choice.reasoning and choice.reached_answer)


def reply_tokens(exchange: Exchange) -> int:
    """Some servers leave the reasoning out of their count of the reply."""
    return max(exchange.row.tokens, exchange.row.chunks, _stated_reasoning(exchange))


def gap_of(exchange: Exchange) -> float | None:
    """A reply that ends inside hidden reasoning has no first output, and is timed from its start."""
    row = exchange.row
    if row.tokens <= 3:
        return None
    return max(1e-4, ((row.end or 0) - (row.first or row.sent)) / (row.tokens - 1))
