"""The requests that are open, and those that ended lately."""

from collections import Counter, deque
from collections.abc import Iterable

from loadchaos.apis import share_a_cache
from loadchaos.data.exchange import Reply, Row
from loadchaos.data.finding import RECENT_CANCEL_S, SentOp

KEPT_REQUESTS, _KEPT_BYTES = 1000, 8 << 20
"""These bound the memory that ended requests take, whatever the length of the run."""
_EVIDENCE_REQUESTS, _EVIDENCE_BYTES = 300, 2 << 20
"""These bound the traffic that is stored with one finding."""
_KEPT_REPLIES = 500
"""A server logs a reply as it ends, so only the last moments' are needed."""
_MOST_CACHE_FILLERS = 24
_CONVERSATION_BYTES = 16 << 20
"""This bounds the earlier turns of its session that are stored with a finding, beside the rest of the traffic."""
_SESSION_REQUESTS, _SESSION_BYTES = 10_000, 64 << 20
"""These bound the memory of sessions' earlier turns, which share their messages and so count by what each adds."""


class Traffic:
    def __init__(self) -> None:
        self.open: dict[str, SentOp] = {}
        self.ended: deque[SentOp] = deque()
        self.replies: deque[Reply] = deque(maxlen=_KEPT_REPLIES)
        """The latest replies, for telling a server's log from the text that it quotes. No finding rests on them."""
        self.in_flight = 0
        """The open requests of the load, without probes."""
        self.newest_served = 0.0
        """When the latest request that has been answered was sent. Any older one that still waits was overtaken."""
        self._bytes = 0
        self._sessions = _Sessions()

    def start(self, request: SentOp) -> None:
        self.open[request.row.key] = request
        self.in_flight += not request.row.probe
        if request.op.prefix and not request.row.probe:
            self._sessions.add(request)

    def end(self, row: Row) -> None:
        # The request is updated in place, so that a finding which holds it learns how it ended.
        request = self.open.pop(row.key)
        request.row = row
        self.in_flight -= not row.probe
        if row.outcome == "completed" and row.status == 200:
            self.newest_served = max(self.newest_served, row.sent)
        self.ended.append(request)
        self._bytes += request.size
        while len(self.ended) > KEPT_REQUESTS or (self._bytes > _KEPT_BYTES and len(self.ended) > 1):
            self._bytes -= self.ended.popleft().size

    def begin_round(self) -> None:
        """No session outlives its round."""
        self._sessions = _Sessions()

    def since(self, moment: float) -> list[SentOp]:
        """The requests that were open at any time after this."""
        return [*(request for request in self.ended if (request.row.end or 0) >= moment), *self.open.values()]

    def leading_to(
        self, moment: float, *, since: float, culprit: str = "", with_cache_fillers: bool = False
    ) -> list[SentOp]:
        """The evidence for something seen at this moment. When there is too much, the likeliest causes are kept."""

        def remoteness(request: SentOp) -> tuple[int, float]:
            ago = moment - min(moment, request.row.end or moment)
            if request.row.key == culprit or request.row.key in fillers:
                return 0, 0
            if request.row.left and ago <= RECENT_CANCEL_S / 5:
                return 1, ago
            return 2, ago or (request.row.sent - moment)

        fillers = _by_key(self._cache_fillers_of(culprit) if with_cache_fillers else ())
        recent = _by_key(request for request in self.since(since) if request.row.sent <= moment)
        nearest = sorted((recent | fillers).values(), key=remoteness)[:_EVIDENCE_REQUESTS]
        kept = _by_key(_within(nearest, _EVIDENCE_BYTES))
        if nearest and nearest[0].row.key == culprit:
            turns = [turn for turn in self._sessions.turns(nearest[0].row.group) if turn.row.sent <= moment]
            kept |= _by_key(_within(turns[::-1], _CONVERSATION_BYTES))
        return sorted(kept.values(), key=lambda request: request.row.sent)

    def _cache_fillers_of(self, key: str) -> list[SentOp]:
        """The earlier probes that filled the cache for this one. They count however old they are."""
        culprit = next((request for request in reversed(self.ended) if request.row.key == key), None)
        if culprit is None or not culprit.row.probe:
            return []
        earlier = (request for request in self.ended if request.row.probe and request.row.sent < culprit.row.sent)
        return [probe for probe in earlier if share_a_cache(probe.op, culprit.op)][-_MOST_CACHE_FILLERS:]


class _Sessions:
    """Every request of the sessions that sent one most lately, however long ago their first was."""

    def __init__(self) -> None:
        self._turns: dict[str, list[SentOp]] = {}
        self._added: Counter[str] = Counter()
        self._requests = self._bytes = 0

    def turns(self, group: str) -> list[SentOp]:
        return self._turns.get(group, [])

    def add(self, request: SentOp) -> None:
        group = request.row.group
        self._turns[group] = turns = self._turns.pop(group, [])
        added = max(0, request.size - turns[-1].size) if turns else 0
        turns.append(request)
        self._added[group] += added
        self._requests, self._bytes = self._requests + 1, self._bytes + added
        while self._requests > _SESSION_REQUESTS or self._bytes > _SESSION_BYTES:
            oldest = next(iter(self._turns))
            self._requests -= len(self._turns.pop(oldest))
            self._bytes -= self._added.pop(oldest)


def _by_key(requests: Iterable[SentOp]) -> dict[str, SentOp]:
    return {request.row.key: request for request in requests}


def _within(requests: list[SentOp], most_bytes: int) -> Iterable[SentOp]:
    size = 0
    for request in requests:
        yield request
        size += request.size
        if size > most_bytes:
            return
