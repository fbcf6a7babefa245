"""For each request: how much of its prompt the server had computed before, and how much of that it reused."""

from collections import OrderedDict
from dataclasses import dataclass
from math import gcd
from typing import TypeVar

from loadchaos.apis import promises_of
from loadchaos.checks.cache.hits import TAIL_TOKENS, owed
from loadchaos.data.events import Sent
from loadchaos.data.exchange import Row
from loadchaos.data.finding import SentOp
from loadchaos.data.op import Op
from loadchaos.judge.view import View

SHARED_PREFIX = "shared-prefix"
_REMEMBERED = 20_000
"""This many prompts and prefixes are remembered, by their sizes alone."""
_COST_MARGIN = 4 / 3
"""A prompt whose usage has not come may have this many times the tokens that it is estimated to have."""
_NEAR_CONTEXT = 0.9
"""A server may cut a prompt that comes this near to its context, and the start is then a different one."""

_Value = TypeVar("_Value")


@dataclass(frozen=True, slots=True)
class _Prompt:
    tokens: int
    traffic_before: int
    """The tokens of all the requests that had ended when it was sent."""


@dataclass(frozen=True, slots=True)
class _Open:
    most_tokens: int
    traffic_before: int
    extended: _Prompt | None
    prefix_tokens: int | None
    """What a hit on its shared prefix gives: 0 before the first, and None if no earlier request had the prefix."""


@dataclass(frozen=True, slots=True)
class Reuse:
    """One request that starts like an earlier one."""

    request: SentOp
    reusable: int
    """The tokens that it shares with earlier prompts, as far as that is known."""
    owed: int
    """The least of them that a cache which still holds them returns."""
    is_hit: bool | None
    """None when neither a count nor its first token tells."""
    rivals: int | None
    """The most tokens that can have competed with its last turn for the cache; None if it extends no turn."""


def prefix_of(op: Op) -> str:
    if not op.prefix and SHARED_PREFIX in op.tags:
        return SHARED_PREFIX
    return op.prefix


def _remember(table: OrderedDict[str, _Value], key: str, value: _Value) -> None:
    table[key] = value
    table.move_to_end(key)
    if len(table) > _REMEMBERED:
        table.popitem(last=False)


class Reuses:
    """It reads no text of a request, since a stored run may have none."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._prompts: OrderedDict[str, _Prompt] = OrderedDict()
        self._prefixes: OrderedDict[str, int] = OrderedDict()
        self._open: dict[str, _Open] = {}
        self._ended_tokens = self._open_tokens = self._divisor = 0
        self._counted: set[tuple[str, bool]] = set()
        """The APIs, streamed or not, on which a usage has told of cached tokens."""

    @property
    def slack(self) -> int:
        """How far a healthy hit may fall short: one step, and the whole steps that hits lacked at the start."""
        baseline, cache = self._view.baseline, self._view.baseline.cache
        step = max(baseline.block_tokens, gcd(self._divisor, cache.step if cache else 0))
        if not (cache and step):
            return step
        return step * (1 + cache.shortfall // step)

    def forget(self) -> None:
        """The server starts with an empty cache."""
        self._prompts.clear()
        self._prefixes.clear()

    def begin_round(self) -> None:
        """A request extends only a prompt of its own round. Shared prefixes last longer."""
        self._prompts.clear()

    def start(self, sent: Sent) -> None:
        op, baseline, most_tokens = sent.op, self._view.baseline, 0
        if baseline.cache:
            promises = promises_of(op)
            output = (promises.max_tokens or baseline.context or baseline.kv_tokens) + baseline.block_tokens
            most_tokens = int(sent.cost * _COST_MARGIN) + output * promises.choices
        elif not (op.extends or op.prefix):
            return
        extended = self._prompts.get(f"{sent.row.group}.{op.extends}") if op.extends else None
        prefix_tokens = self._prefixes.get(f"{op.workload} {prefix_of(op)}")
        self._open[sent.row.key] = _Open(most_tokens, self._ended_tokens, extended, prefix_tokens)
        self._open_tokens += most_tokens

    def end(self, request: SentOp) -> Reuse | None:
        op, row = request.op, request.row
        if row.cached_tokens:
            self._counted.add((op.api, row.first is not None))
            self._divisor = gcd(self._divisor, row.cached_tokens)
        began = self._open.pop(row.key, None)
        if began is None:
            return None
        self._open_tokens -= began.most_tokens
        if row.status < 400:
            used = row.prompt_tokens + row.tokens + self._view.baseline.block_tokens
            self._ended_tokens += used if row.prompt_tokens else began.most_tokens
        if row.probe:
            return None
        if row.outcome == "completed" and row.prompt_tokens:
            _remember(self._prompts, row.key, _Prompt(row.prompt_tokens, began.traffic_before))
            self._note_prefix(request, began)
        elif began.extended:
            # Its own prompt may never have been computed, so the next turn is owed only what this one was.
            _remember(self._prompts, row.key, began.extended)
        if row.status >= 400:
            return None
        return self._reuse(request, began)

    def _note_prefix(self, request: SentOp, began: _Open) -> None:
        """A shared prefix is as long as the least hit on it, leaving aside those on the template's first words."""
        prefix = prefix_of(request.op)
        if not prefix:
            return
        key, hit = f"{request.op.workload} {prefix}", request.row.cached_tokens or 0
        tokens = self._prefixes.get(key, 0)
        if hit >= TAIL_TOKENS and not request.op.extends and began.prefix_tokens is not None:
            tokens = min(tokens or hit, hit)
        _remember(self._prefixes, key, tokens)

    def _reuse(self, request: SentOp, began: _Open) -> Reuse | None:
        row, context, rivals = request.row, self._view.baseline.context, None
        earlier = began.extended
        if earlier:
            if 0 < row.prompt_tokens < earlier.tokens or 0 < _NEAR_CONTEXT * context < row.prompt_tokens:
                return None
            reusable, least = earlier.tokens, owed(earlier.tokens, self.slack)
            rivals = self._ended_tokens - earlier.traffic_before + self._open_tokens
            if not least:
                return Reuse(request, reusable, 0, True if row.cached_tokens else None, rivals)
        elif began.prefix_tokens is not None:
            reusable, least = began.prefix_tokens, max(1, began.prefix_tokens // 2)
        else:
            return None
        return Reuse(request, reusable, least, self._is_hit(request, reusable, least), rivals)

    def _is_hit(self, request: SentOp, reusable: int, least: int) -> bool | None:
        row, cache = request.row, self._view.baseline.cache
        way = request.op.api, row.first is not None
        as_at_baseline = self._view.baseline.api, True
        is_counted = way in self._counted or (way == as_at_baseline and cache and cache.source == "usage")
        if row.prompt_tokens and is_counted:
            return (row.cached_tokens or 0) >= least
        return self._came_early(row, reusable)

    def _came_early(self, row: Row, reusable: int) -> bool | None:
        """A first token that comes before half of the prefix could be computed is a hit. A queued hit looks a miss."""
        baseline = self._view.baseline
        if not baseline.cache or baseline.cache.source == "usage" or row.first is None:
            return None
        token_s, new = baseline.cache.saved_s, max(0, row.prompt_tokens - reusable)
        if reusable * token_s < 2 * baseline.ttft_s:
            return None
        return row.first - row.sent < baseline.ttft_s + (new + reusable / 2) * token_s
