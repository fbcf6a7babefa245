"""Reasoning that a server leaves in `content`.

A server with no reasoning parser, or with MiniMax's, returns `<think>…</think>` before the answer. If the chat template
puts the opening tag in the prompt, only the closing one comes. Where the baseline saw either, the block is moved to
`Choice.reasoning`, so that every reader finds the answer in `content`. On any other server it stays, and is a leak.
"""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from loadchaos.apis import promises_of
from loadchaos.apis.promises import Promises
from loadchaos.data.baseline import Baseline, Habit
from loadchaos.data.exchange import Choice, Exchange

INLINE_HABITS: frozenset[Habit] = frozenset({"thinks-aloud", "thinks-from-prompt"})

_TAG_NAME = r"(?:\w+[:|])?(?:think\w{0,7}|thought)"
OPENER = re.compile(rf"\s*(?:<{_TAG_NAME}>|\[THINK\]|◁think▷|<\|START_THINKING\|>|<\|channel>thought)")
CLOSER = re.compile(rf"(?:</{_TAG_NAME}>|\[/THINK\]|◁/think▷|<\|END_THINKING\|>|<channel\|>)\s*")
CUT_OPENER = re.compile(r"\s*[<\[◁][\w:|]{0,16}")
"""In some vocabularies the opening tag is several tokens, so a limit may cut it."""


def inline_habit(choices: Iterable[Choice]) -> Habit | None:
    """The habit that these replies of the idle server show. One with parsed reasoning proves that there is a parser."""
    habit: Habit | None = None
    for choice in choices:
        if choice.reasoning and choice.think_tags is None:
            return None
        text = choice.content_as_sent
        if OPENER.match(text):
            habit = habit or "thinks-aloud"
        elif CLOSER.search(text):
            habit = "thinks-from-prompt"
    return habit


def with_reasoning_split(exchange: Exchange, baseline: Baseline) -> Exchange:
    """The exchange with each leading think block as its choice's reasoning. A second call changes nothing."""
    if exchange.op.upstream or (INLINE_HABITS.isdisjoint(baseline.habits) and not baseline.others):
        return exchange
    promises = promises_of(exchange.op)
    own = baseline.of(promises.model)
    habits = own.habits if promises.switches_reasoning else own.unasked().habits
    if INLINE_HABITS.isdisjoint(habits) or not promises.templated or promises.echo:
        return exchange
    starts_inside = "thinks-from-prompt" in habits
    choices = {index: _split(choice, promises, starts_inside) for index, choice in exchange.reply.choices.items()}
    return replace(exchange, reply=replace(exchange.reply, choices=choices))


def _split(choice: Choice, promises: Promises, starts_inside: bool) -> Choice:
    text = choice.content
    if not text or choice.reasoning or choice.think_tags is not None:
        return choice
    opener = OPENER.match(text)
    if opener is None and choice.finish in (None, "length") and not starts_inside:
        opener = CUT_OPENER.fullmatch(text) if text.strip() != "[" or not promises.json else None
    if opener is None and not starts_inside:
        return choice
    start = opener.end() if opener else 0
    if closer := CLOSER.search(text, start):
        reasoning, answer = text[start : closer.start()], text[closer.end() :]
        return replace(choice, reasoning=reasoning, content=answer, think_tags=(text[:start], closer[0]))
    if opener or _may_be_cut_reasoning(choice, promises):
        return replace(choice, reasoning=text[start:], content="", think_tags=(text[:start], ""))
    return choice


def _may_be_cut_reasoning(choice: Choice, promises: Promises) -> bool:
    """For a text with no tag at all, from a model whose prompt opens the block."""
    # With no parser to tell it where the reasoning ends, an engine applies a grammar from the first token.
    if choice.calls or (promises.json and choice.content.lstrip().startswith(("{", "["))):
        return False
    return choice.finish in (None, "length") or bool(promises.stops or promises.stop_token_ids)
