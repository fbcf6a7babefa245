"""The ingredients that aim at a state of the server: a queue, a full KV cache, a cache hit, a prefill under way.

Sending such a request tests nothing unless the server got into that state. So each counts only where the gauges, the
replies or their timing showed it. The evidence is weighed at the end of each round.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from itertools import accumulate
from math import inf

from loadchaos.apis import APIS
from loadchaos.data import events
from loadchaos.data.events import Event
from loadchaos.data.exchange import Row
from loadchaos.data.op import Op
from loadchaos.data.record import Gauges
from loadchaos.judge.view import View
from loadchaos.traffic.ingredients import took_effect

_SATURATE, _OVERFILL, _SHARED, _DURING = "saturate", "overfill-cache", "shared-prefix", "during-prefill"
WHY_UNSEEN = {
    _SATURATE: "no request was seen to wait or be shed; raise hunt.max_concurrency, or give the server fewer slots",
    _OVERFILL: "the server's gauges showed neither a full KV cache nor a preemption",
    _SHARED: "neither `usage` nor the server's counters showed a hit of the prefix cache",
    _DURING: "no short request was seen to arrive before the first token of its long one",
}

_LEAST_QUEUE, _QUEUE_SHARE = 2, 1 / 8
"""A few requests always wait for the engine's next step. A queue is at least this long, and this share of the batch."""
_OPENING_S = 0.5
"""All clients of a round start at once, so for this long even a roomy server may show a queue."""
_IDLE_WAITS, _STEPS, _LEAST_WAIT_S = 3, 10, 0.05
"""Without gauges, a request has queued if it waited this many times as long as on the idle server. The prefills in that
time do not count, nor do this many decode steps: a large batch delays first tokens too, but only by a few steps."""
_WAITING_SHARE, _LEAST_WAITERS = 0.5, 4
"""A standing queue delays most requests. A hiccup or a grammar's compilation delays a few."""
_FULL_KV = 0.9
_LEAST_HIT_TOKENS = 32
"""Half of the shortest prefix that a hunt shares. A smaller hit may be the chat template's."""
_MOST_KEPT = 20_000
"""A long round is weighed in parts of this many requests, which bounds the memory."""


class Reached:
    def __init__(self, view: View) -> None:
        self.view = view
        self.counts: Counter[str] = Counter()
        """For each ingredient, the requests that met its state."""
        self._gauges: Gauges | None = None
        self._start_afresh()

    @property
    def unseen(self) -> set[str]:
        return {name for name in WHY_UNSEEN if not self.counts[name]}

    def _start_afresh(self) -> None:
        self._requests: defaultdict[str, list[tuple[Op, Row]]] = defaultdict(list)
        self._queued_at: list[float] = []
        self._last_queue_at: float | None = None
        self._has_hint = False
        self._full_at: list[float] = []
        self._hit_tokens = 0.0

    def take(self, event: Event) -> None:
        match event:
            case events.Ended() if not event.row.probe:
                self._note(self.view.traffic.ended[-1].op, event.row)
            case events.Scraped() if event.gauges:
                self._read(event.at, event.gauges)
            case events.RoundEnded():
                self._weigh()

    def _note(self, op: Op, row: Row) -> None:
        if row.outcome == "shed" and _SATURATE in op.tags:
            self._queued_at.append(row.end or row.sent)
        names = WHY_UNSEEN.keys() & op.tags
        for name in names:
            self._requests[name].append((op, row))
        if any(len(self._requests[name]) >= _MOST_KEPT for name in names):
            self._weigh()

    def _read(self, at: float, gauges: Gauges) -> None:
        before, self._gauges, view = self._gauges, gauges, self.view
        if view.round.load_ended:
            return
        is_queue = (gauges.waiting or 0) >= max(_LEAST_QUEUE, _QUEUE_SHARE * (gauges.running or 0))
        is_queue = is_queue and at > view.round.began.at + _OPENING_S
        # Requests that arrived together may all wait for one step, so one reading alone is only a hint.
        if is_queue and self._last_queue_at is not None:
            self._queued_at += [self._last_queue_at, at]
        self._last_queue_at = at if is_queue else None
        self._has_hint = self._has_hint or is_queue
        has_preempted = False
        # Where several processes answer the metrics page in turn, the rise of a counter proves nothing.
        if before and view.gauges.sees_all:
            has_preempted = (gauges.preempted or 0) > (before.preempted or 0)
            self._hit_tokens += max(0, (gauges.cache_hit or 0) - (before.cache_hit or 0))
        if has_preempted or (gauges.kv or 0) >= _FULL_KV:
            self._full_at.append(at)

    def _weigh(self) -> None:
        for name, requests in self._requests.items():
            rows = [row for op, row in requests if name in took_effect(op, row)]
            if name == _SATURATE:
                count = _open_at(rows, self._queued_at) or self._waiters(rows)
            elif name == _OVERFILL:
                count = _open_at(rows, self._full_at)
            elif name == _SHARED:
                count = self._hits(rows)
            else:
                count = _during_prefills(rows, [row for op, row in requests if not op.start.of])
            self.counts[name] += count
        self._start_afresh()

    def _waiters(self, rows: list[Row]) -> int:
        """The requests whose timing shows that they queued, unless a gauge of the queue denies it."""
        gauges, baseline = self._gauges, self.view.baseline
        if gauges and gauges.waiting is not None and self.view.gauges_show("live-gauge") and not self._has_hint:
            return 0
        served = [row for row in rows if row.outcome == "completed"]
        if APIS[baseline.api].generates:
            waits = _unexplained_waits(served, baseline.prefill_s)
        else:
            waits = [(row.end or 0) - row.sent - row.prompt_tokens * baseline.prefill_s for row in served]
        count = sum(waited_s > max(_LEAST_WAIT_S, _IDLE_WAITS * baseline.ttft_s) for waited_s in waits)
        return count if count >= max(_LEAST_WAITERS, _WAITING_SHARE * len(waits)) else 0

    def _hits(self, rows: list[Row]) -> int:
        if any(row.cached_tokens is not None for row in rows):
            return sum((row.cached_tokens or 0) >= _LEAST_HIT_TOKENS for row in rows)
        return min(len(rows), int(self._hit_tokens // _LEAST_HIT_TOKENS))


def _open_at(rows: list[Row], moments: list[float]) -> int:
    """How many of the requests were open at one of these moments."""
    moments = sorted(moments)
    return sum(bisect_left(moments, row.sent) < bisect_left(moments, row.end or row.sent) for row in rows)


def _unexplained_waits(rows: list[Row], prefill_s: float) -> list[float]:
    """Each stream's wait for its first token, less the prefills in that time and what a batch may add.

    Neither explains a wait in which a neighbour got a whole reply, from its first token to its last.
    """
    streams = sorted((row for row in rows if row.first is not None), key=lambda row: row.first or 0)
    firsts = [row.first or 0 for row in streams]
    prefilled = [0, *accumulate(row.prompt_tokens for row in streams)]
    gaps = sum(max(0, row.tokens - 1) for row in streams)
    step_s = sum((row.end or 0) - first for row, first in zip(streams, firsts, strict=True)) / max(1, gaps)
    ends = [row.end or inf if row.chunks > _STEPS else inf for row in streams]
    earliest_end_from = list(accumulate(reversed(ends), min))[::-1]
    waits = []
    for index, row in enumerate(streams):
        waited_s, since = firsts[index] - row.sent, bisect_left(firsts, row.sent)
        if earliest_end_from[since] > firsts[index]:
            waited_s -= (prefilled[index + 1] - prefilled[since]) * prefill_s + _STEPS * step_s
        waits.append(waited_s)
    return waits


def _during_prefills(short: list[Row], long: list[Row]) -> int:
    by_group = {row.group: row for row in long}
    count = 0
    for row in short:
        partner = by_group.get(row.group)
        if partner and partner.first is not None and partner.sent <= row.sent < partner.first:
            count += 1
    return count
