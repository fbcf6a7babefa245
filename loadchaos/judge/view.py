"""What all server checks need to know of the run so far, and the form that each of them has."""

from collections import Counter, deque
from collections.abc import Iterable
from typing import ClassVar

from loadchaos.checks.reply.verdict import judge
from loadchaos.data import events
from loadchaos.data.baseline import Habit
from loadchaos.data.coverage import Check, Coverage
from loadchaos.data.events import Event
from loadchaos.data.exchange import Exchange, Row
from loadchaos.data.finding import SentOp, Symptom
from loadchaos.data.profile import Profile
from loadchaos.data.questions import Question
from loadchaos.data.record import TesterHealth
from loadchaos.judge.gauges import GaugeState
from loadchaos.judge.learned import Knowledge
from loadchaos.judge.ledger import Ledger, Occurrence
from loadchaos.judge.patience import Allowance, prefill_s
from loadchaos.judge.traffic import Traffic

_BACKLOG_WINDOW_S = 60.0
_MOST_CROWDING = 3
"""A machine that has grown crowded stretches the allowance for prefill by at most this factor."""
_TOKENS_TO_TIME = 16
"""The time of a shorter reply is mostly that of its prompt, and says little of what a token costs."""


class RoundState:
    def __init__(self, began: events.RoundBegan) -> None:
        self.began = began
        self.outcomes: Counter[str] = Counter()
        self.last_output = began.at
        self.sending_ended: float | None = None
        self.load_ended = began.number == 0
        self.unanswered_since: float | None = None
        """The first failure or refusal after which no request has been served."""
        self.moving: dict[str, dict[str, events.Headway]] = {}
        """The open streams that have had output, by worker and key."""
        self.reported_at: dict[str, float] = {}
        """When each worker that still has load last told of its streams."""
        self.gap_s = self.token_cost_s = 0.0

    def headway(self, key: str) -> events.Headway | None:
        return next((streams[key] for streams in self.moving.values() if key in streams), None)


class View:
    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self._knowledge = Knowledge()
        self.baseline = self._knowledge.baseline
        self.now = 0.0
        self.traffic = Traffic()
        self.ledger = Ledger(self.traffic, profile.findings)
        self.gauges = GaugeState(profile.target)
        self.round = RoundState(events.RoundBegan(0, 0))
        self.is_serving = False
        """False while loadchaos starts, stops or signals the server."""
        self.log: deque[events.Logged] = deque(maxlen=200)
        """The entries since the server was last known to be healthy."""
        self.outage: Occurrence | None = None
        """Set when the server can no longer be tested as it is. It is filed once every client has left."""
        self.tester = TesterHealth()
        self.paused_s = self.resumed_at = 0.0
        """How long the tester has been paused in all, and when its last pause ended."""
        self.finished: events.Finished | None = None
        self.is_replay = False
        """The requests are those of a known finding, sent again."""
        self.crowding = self._crowding_at_baseline = 1.0

    def take(self, event: Event) -> None:
        if event.at > self.now:
            self.now = event.at
        if type(event) in self._knowledge.reads:
            self._knowledge.take(event)
            self.baseline = self._knowledge.baseline
        match event:
            case events.Sent():
                self.traffic.start(SentOp(event.op, event.row, event.size))
            case events.Ended():
                self._end(event.row)
            case events.Flowed():
                self.round.last_output = max(self.round.last_output, event.last_output)
                self.traffic.newest_served = max(self.traffic.newest_served, event.newest_served)
                if self.traffic.newest_served > (self.round.unanswered_since or 0):
                    self.round.unanswered_since = None
            case events.Snapshot():
                self.round.moving[event.worker] = {headway.key: headway for headway in event.moving}
                self.round.gap_s, self.round.reported_at[event.worker] = event.gap_s, event.at
                if event.is_last:
                    del self.round.reported_at[event.worker]
            case events.Paused():
                self.paused_s += event.at - max(event.since, min(self.resumed_at, event.at))
                self.resumed_at = max(self.resumed_at, event.at)
                self.round.last_output = max(self.round.last_output, event.at)
            case events.Scraped():
                self.crowding = event.crowding
                self.gauges.take(event, in_flight=self.traffic.in_flight, failing=bool(self.ledger.held))
            case events.Began():
                self.gauges.began_unix = event.unix_time
            case events.BaselineEnded():
                self.ledger.healthy_since, self._crowding_at_baseline = event.at, event.crowding
                self.gauges.end_baseline()
            case events.RoundBegan():
                self.is_replay = self.is_replay and event.kind == "script"
                self.round, self.ledger.round = RoundState(event), event.number
                self.traffic.begin_round()
            case events.SendingEnded():
                self.round.sending_ended = event.at
            case events.LoadEnded() | events.LoadCleared():
                self.round.load_ended = True
            case events.LoadResumed():
                self.round.last_output = event.at
            case events.Disturbed():
                self.is_serving = False
            case events.Serving():
                self.is_serving, self.outage, self.ledger.healthy_since = True, None, event.at
                self.gauges.reset(event.at)
                self.ledger.drop_held()
                self.log.clear()
            case events.TrialBegan():
                self.ledger.healthy_since, self.is_replay = event.at, True
                self.ledger.clear()
                self.log.clear()
            case events.Finished():
                self.finished, self.is_serving = event, False

    def _end(self, row: Row) -> None:
        self.traffic.end(row)
        if row.probe:
            return
        round, end = self.round, row.end or row.sent
        round.outcomes[row.outcome] += 1
        if row.outcome in ("failed", "shed") and round.unanswered_since is None:
            round.unanswered_since = end
        elif row.outcome == "completed" and row.tokens >= _TOKENS_TO_TIME:
            round.token_cost_s = max(0.99 * round.token_cost_s, (end - row.sent) / row.tokens)

    def gauges_show(self, habit: Habit) -> bool:
        return self.gauges.shows(habit, self.baseline)

    def symptoms_of(self, exchange: Exchange) -> list[Symptom]:
        return judge(exchange, self.baseline).symptoms

    def objects_to(self, exchange: Exchange) -> bool:
        """Whether it has a symptom that is more than a hint."""
        return any(each.confidence != "hint" for each in self.symptoms_of(exchange))

    def allowance(self, now: float) -> Allowance:
        """How patient to be at this moment, given what the server has been asked to do."""
        recent = self.traffic.since(now - _BACKLOG_WINDOW_S)
        sizes = [request.size for request in recent if self._may_be_in_prefill(request, now)]
        slowed = min(_MOST_CROWDING, max(1, self.crowding / self._crowding_at_baseline))
        return Allowance(
            self.profile.patience,
            self.baseline,
            backlog_s=prefill_s(sizes, self.baseline) * slowed,
            gap_s=self.round.gap_s,
            token_cost_s=self.round.token_cost_s or self.baseline.gap_s * min(8, len(self.traffic.open)),
            idle_s=self.gauges.idle_s(self.baseline),
        )

    def _may_be_in_prefill(self, request: SentOp, now: float) -> bool:
        row = request.row
        if row.first is not None or request.op.expect.invalid:
            return False
        if row.end is None:
            return self.round.headway(row.key) is None
        # A prompt is prefilled to its end even when its client has left.
        return bool(row.left) and now - row.end < prefill_s([request.size] * 4, self.baseline)


class ServerCheck:
    """A fold over some kinds of event. It files symptoms in the ledger, asks questions and tells its coverage."""

    reads: ClassVar[tuple[type[Event], ...]] = ()

    def __init__(self, view: View) -> None:
        self.view = view

    def take(self, event: Event) -> None:
        """Called for each event of a kind in `reads`, after the state has taken it."""

    def questions(self, now: float) -> Iterable[Question]:
        """Called often during a load, and once after it. It must change nothing that a finding depends on."""
        return ()

    def coverage(self) -> Iterable[Coverage]:
        return ()

    def doubts(self) -> Iterable[str]:
        """The reasons why the run cannot pass, even with no error."""
        return ()

    def caveats(self) -> Iterable[str]:
        """What limits the worth of a pass, without standing in its way."""
        return ()


def covered(check: Check, judged: int, why_not: str = "") -> Coverage:
    """`why_not` takes the place of the check's usual reason."""
    return Coverage(check.name, check.code, judged, "" if judged else why_not or check.why_not)


def excerpt(lines: events.LogLines, since: float) -> str:
    """The lines that were logged while something went wrong. Earlier ones belong to other things."""
    return "\n".join(line for at, line in lines if at >= since)
