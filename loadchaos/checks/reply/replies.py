"""The symptoms of single replies enter the ledger here."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from loadchaos.apis import APIS, DEFAULT
from loadchaos.checks.reply import verdict
from loadchaos.data import events
from loadchaos.data.coverage import Coverage
from loadchaos.data.events import Event
from loadchaos.data.exchange import Row
from loadchaos.data.finding import Reference, Symptom
from loadchaos.data.op import Api
from loadchaos.gateway import verdict as gateway
from loadchaos.judge.ledger import FAILURE_CODES, Occurrence
from loadchaos.judge.view import ServerCheck, View, covered
from loadchaos.traffic.per_api import qualified


class Replies(ServerCheck):
    reads = (events.Ended, events.Probed, events.RoundEnded)

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._checked: Counter[tuple[str, ...]] = Counter()
        self._errors = 0

    def take(self, event: Event) -> None:
        ledger = self.view.ledger
        match event:
            case events.Ended() if not event.row.probe:
                self._end(event)
            case events.Probed():
                for symptom in self.view.symptoms_of(event.exchange):
                    ledger.add(Occurrence.of(self._allowing_for_us(symptom, event.exchange.row), event.exchange))
            case events.RoundEnded():
                errors = sum(case.finding.count for case in ledger.cases.values() if case.severity == "error")
                if errors == self._errors and self.view.round.began.kind == "script":
                    ledger.healthy_since = event.at
                self._errors = errors

    def _end(self, event: events.Ended) -> None:
        row, ledger, request = event.row, self.view.ledger, self.view.traffic.ended[-1]
        self._checked[event.checked] += 1
        ledger.denominators.count(request, event.symptoms, event.checked)
        for symptom in event.symptoms:
            exchange = event.response.exchange(request.op, row) if event.response else None
            symptom = self._on_its_api(symptom, request.op.api) if event.transit else symptom
            occurrence = Occurrence(self._allowing_for_us(symptom, row), event.at, request, exchange)
            occurrence.neighbours = ledger.denominators.neighbours(symptom.check)
            if event.twin and symptom.code == "corruption":
                occurrence.reference = Reference(event.twin, request.op.expect.within)
            ledger.add(occurrence)

    def _on_its_api(self, symptom: Symptom, api: Api) -> Symptom:
        """A gateway has other code for each API that it translates. What it does not do on chat is another defect."""
        if api == DEFAULT or (symptom.code, symptom.cause) in self.view.ledger.cases:
            return symptom
        return replace(symptom, cause=qualified(symptom.cause, api), title=f"On {APIS[api].title}: {symptom.title}")

    def _allowing_for_us(self, symptom: Symptom, row: Row) -> Symptom:
        """A server or a proxy may give up on a client that has stopped reading."""
        if symptom.code in FAILURE_CODES and row.sent < self.view.resumed_at <= (row.end or 0) + events.PAUSE_S:
            return replace(
                symptom, seen=f"{symptom.seen}; but loadchaos itself was paused meanwhile", confidence="hint"
            )
        return symptom

    def coverage(self) -> Iterator[Coverage]:
        judged: Counter[str] = Counter()
        for names, count in self._checked.items():
            judged.update(dict.fromkeys(names, count))
        for check in gateway.CHECKS if self.view.profile.upstream.port else verdict.CHECKS:
            yield covered(check, judged[check.name])
