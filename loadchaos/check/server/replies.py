"""The symptoms of single replies enter the ledger here, and here it is counted how much a pass would rest on."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from loadchaos.check.reply import verdict
from loadchaos.check.reply.envelope import KEY_STATUSES
from loadchaos.check.server.ledger import Occurrence
from loadchaos.check.server.state import ServerCheck, State, covered
from loadchaos.data import events
from loadchaos.data.coverage import Check, Coverage
from loadchaos.data.events import Event
from loadchaos.data.exchange import STAGE_WORDS

_ENOUGH_FOR_A_WORKLOAD = 5
"""A workload that had this many chances and no judged reply is not merely unlucky."""


@dataclass(slots=True)
class _Counts:
    uncancelled: int = 0
    completed: int = 0
    judged: int = 0

    @property
    def why_unjudged(self) -> str:
        return "all ended too soon; raise its max_tokens" if self.completed else "all were refused or failed"


class Replies(ServerCheck):
    reads = (events.Ended, events.Probed, events.Planned, events.RoundEnded)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._checked: Counter[tuple[str, ...]] = Counter()
        self._workloads: defaultdict[str, _Counts] = defaultdict(_Counts)
        self._left: Counter[str] = Counter()
        self._omitted: dict[str, None] = {}
        self._key_refusals = self._sent = self._with_output = self._errors = 0

    def take(self, event: Event) -> None:
        ledger = self.state.ledger
        match event:
            case events.Ended() if not event.row.probe:
                self._end(event)
            case events.Probed():
                for symptom in self.state.symptoms_of(event.exchange):
                    ledger.add(Occurrence.of(symptom, event.exchange))
            case events.Planned():
                self._omitted |= dict.fromkeys(event.omitted)
            case events.RoundEnded():
                errors = sum(case.finding.count for case in ledger.cases.values() if case.severity == "error")
                if errors == self._errors and self.state.round.began.kind == "script":
                    ledger.healthy_since = event.at
                self._errors = errors

    def _end(self, event: events.Ended) -> None:
        row, ledger, request = event.row, self.state.ledger, self.state.traffic.ended[-1]
        self._checked[event.checked] += 1
        self._sent += 1
        self._with_output += row.outcome == "completed" or row.tokens > 0
        self._key_refusals += row.status in KEY_STATUSES
        counts = self._workloads[row.workload]
        counts.judged += row.judged
        counts.completed += row.outcome == "completed"
        if row.outcome == "cancelled":
            self._left[row.left] += 1
        else:
            counts.uncancelled += 1
        if row.outcome == "completed" or event.symptoms:
            ledger.denominators.count(request, event.symptoms)
        for symptom in event.symptoms:
            exchange = event.response.exchange(request.op, row) if event.response else None
            ledger.add(Occurrence(symptom, event.at, request, exchange))

    def coverage(self) -> Iterator[Coverage]:
        judged: Counter[str] = Counter()
        for names, count in self._checked.items():
            judged.update(dict.fromkeys(names, count))
        for check in verdict.CHECKS:
            yield covered(check, judged[check.name])
        for name, counts in sorted(self._workloads.items()):
            why = counts.why_unjudged if counts.uncancelled else "all were cancelled"
            yield covered(Check(f"Replies of the workload {name}", "server-error", why), counts.judged)
        for stage, words in STAGE_WORDS.items():
            why = "no client left there" if self.state.profile.chaos.cancel else "the profile has chaos.cancel: 0"
            yield covered(Check(f"The server survives clients that leave {words}", "crash", why), self._left[stage])
        for line in self._omitted:
            name, _, why = line.partition(": ")
            yield covered(Check(f"Requests with {name}", "server-error", why), 0)

    def doubts(self) -> Iterator[str]:
        profile, finished = self.state.profile, self.state.finished
        if not (finished and finished.complete):
            return
        chosen = [each.name for each in profile.workloads] if profile.mode != "hunt" and profile.probes else []
        for name in chosen:
            counts = self._workloads.get(name, _Counts())
            if counts.uncancelled >= _ENOUGH_FOR_A_WORKLOAD and not counts.judged:
                yield f"no reply of {name} could be judged: {counts.why_unjudged}"
        if self._key_refusals:
            yield f"{self._key_refusals} requests were refused for their key (401 or 403)"
        if not self._with_output and not 0 < self._left.total() == self._sent:
            yield "nothing was exercised: no request of the load was answered"
