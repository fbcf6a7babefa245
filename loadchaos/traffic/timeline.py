"""When each step of a finding's script starts, so that the recorded order also holds on a faster or slower server.

Requests start by the clock until the first action. An action waits for the step that had last begun among those that
were open at its start: for the chunk that a stream had reached, or else for a time after that step was sent. A later
request waits for the latest action, since a restart or a command may take longer this time. The cues are worked out
for whichever steps are asked for, so any step can be dropped.

On a faster server, a request that began long before an action may have ended by then. `gathered` is the timeline for
that: the requests that the action met all start at once, and it follows as soon as they are under way.
"""

from collections.abc import Mapping, Sequence
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from loadchaos.data.finding import DoneAction, SentOp
from loadchaos.data.op import Cue, Op

_LONGEST_IDLE_S = 1.0
"""A finding may hold an action from long before its first request. A trial does not sit through that time."""
_UNDER_WAY_S = 0.05
"""A request that is not streamed is taken to have reached the engine after this time."""


class _Span(Struct, frozen=True):
    """When a step was open."""

    name: str
    start: float
    length: float
    """Infinite if it never ended."""
    is_action: bool = False
    recover_within: float = 0.0
    first_after: float | None = None
    """The wait for its first chunk."""
    chunks: int = 0

    @property
    def end(self) -> float:
        return self.start + self.length


class Timeline:
    def __init__(self, spans: list[_Span]) -> None:
        self._spans = sorted(spans, key=lambda span: span.start)

    @classmethod
    def recorded(cls, requests: Mapping[str, SentOp], actions: Mapping[str, DoneAction]) -> "Timeline":
        """Both are by the names of their steps."""
        spans = [_span_of_request(name, request) for name, request in requests.items()]
        return cls(spans + [_span_of_action(name, done) for name, done in actions.items()])

    def gathered(self, moment: float) -> "Timeline":
        """Only the action nearest to this moment, and the requests that it met. It is empty if there are none."""
        actions = [span for span in self._spans if span.is_action]
        if not actions:
            return Timeline([])
        action = min(actions, key=lambda span: abs(span.start - moment))
        met = [span for span in self._spans if not span.is_action and span.start <= action.start < span.end]
        if not met:
            return Timeline([])
        # The action waits for the last of these, which is then the stream that was slowest to begin.
        met.sort(key=lambda span: span.first_after or 0)
        spans = [_Span(span.name, 0, inf, first_after=None if span.first_after is None else 0) for span in met]
        return Timeline([*spans, replace(action, start=_UNDER_WAY_S)])

    def cued(self, steps: Sequence[Op], *, skips_all_idling: bool = False) -> list[Op]:
        """Those of the steps that are on this timeline, in its order, each with a cue that names only them."""
        by_name = {step.name: step for step in steps}
        spans = _without_idling([span for span in self._spans if span.name in by_name], skips_all_idling)
        cued = []
        latest_action = None
        for place, span in enumerate(spans):
            if span.is_action and place:
                cue = _cue_of_action(span.start, spans[:place])
            elif latest_action:
                cue = _cue_on(latest_action, span.start)
            else:
                cue = Cue(delay=round(span.start - spans[0].start, 3))
            if span.is_action:
                latest_action = span
            cued.append(replace(by_name[span.name], start=cue))
        return cued


def _span_of_request(name: str, request: SentOp) -> _Span:
    row = request.row
    length = inf if row.end is None else row.end - row.sent
    first_after = None if row.first is None else row.first - row.sent
    return _Span(name, row.sent, length, first_after=first_after, chunks=row.chunks)


def _span_of_action(name: str, done: DoneAction) -> _Span:
    assert done.op.action
    length = inf if done.end is None else done.end - done.start
    return _Span(name, done.start, length, is_action=True, recover_within=done.op.action.recover_within or 0)


def _without_idling(spans: list[_Span], skips_all: bool) -> list[_Span]:
    """Shortens the stretches in which no step was open: all of them, or only those next to an action."""
    moved = spans[:1]
    skipped_s, busy_until = 0.0, -inf
    for span in spans[1:]:
        before = moved[-1]
        busy_until = max(busy_until, before.end + before.recover_within)
        if skips_all or span.is_action or before.is_action:
            skipped_s += max(0, span.start - skipped_s - busy_until - _LONGEST_IDLE_S)
        moved.append(replace(span, start=span.start - skipped_s))
    return moved


def _cue_of_action(moment: float, earlier: list[_Span]) -> Cue:
    still_open = [span for span in earlier if span.end > moment]
    if still_open:
        return _cue_on(still_open[-1], moment)
    return _cue_on(max(earlier, key=lambda span: span.end), moment)


def _cue_on(span: _Span, moment: float) -> Cue:
    """A moment after the step's start, as one of its events."""
    elapsed_s = moment - span.start
    if span.end <= moment:
        return Cue("end", of=span.name, delay=round(moment - span.end, 3))
    if span.first_after is None or elapsed_s < span.first_after:
        return Cue("sent", of=span.name, delay=round(elapsed_s, 3))
    # The time of each chunk is not recorded, so they are taken to have come evenly.
    share = (elapsed_s - span.first_after) / (span.length - span.first_after)
    return Cue("token", of=span.name, count=max(1, round(share * span.chunks)))
