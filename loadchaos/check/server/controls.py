"""Where the model may explain a symptom, the same requests are sent alone. It is a fault if it needs the load."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from math import ceil, log

from loadchaos.apis import promises_of
from loadchaos.check.server.ledger import Case
from loadchaos.check.server.state import ServerCheck, State
from loadchaos.data import events
from loadchaos.data.events import Event
from loadchaos.data.exchange import Exchange
from loadchaos.data.op import Op
from loadchaos.data.questions import DoesItHappenAlone, Question
from loadchaos.data.stats import wilson

_CHANCE = 0.001
"""The accepted chance of blaming the server for something that the model also does alone."""
_LEAST_COUNT = 3
"""Fewer cases under load give no rate to hold the controls against."""
_TELLING_COUNT = 8
"""With fewer cases, the ingredients that they share may be shared by chance."""
_MOST_CONTROLS = 300


@dataclass
class _Trial:
    """The controls of one case."""

    case: Case
    count: int
    peers: int
    """The case showed in `count` of these recent requests like it."""
    ops: list[Op]
    needed: int | None
    """The clean controls that prove the server at fault; None if no number that we can send would."""
    clean: int = 0
    recurred: bool = False


class Controls(ServerCheck):
    reads = (events.ControlsBegan, events.SentAlone, events.ControlsEnded)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._trial: _Trial | None = None

    def waiting(self) -> list[Case]:
        """Controls run again only when the evidence has doubled, so that a model's habit costs a night little."""
        cases = (case for case in self.state.ledger.cases.values() if case.needs_control and case.severity == "warning")
        return [case for case in cases if case.finding.count >= 2 * case.controlled_at]

    def questions(self, now: float) -> Iterator[Question]:
        for case in self.waiting() if self.state.round.load_ended else ():
            finding = case.finding
            yield DoesItHappenAlone(finding.code, finding.cause, self._plan(case).ops, len(finding.examples))

    def recurs(self, exchange: Exchange) -> bool:
        finding = self._trial.case.finding if self._trial else None
        symptoms = self.state.symptoms_of(exchange)
        return finding is not None and any(
            (each.code, each.cause) == (finding.code, finding.cause) for each in symptoms
        )

    def take(self, event: Event) -> None:
        match event:
            case events.ControlsBegan():
                case = self.state.ledger.cases.get((event.code, event.cause))
                self._trial = self._plan(case) if case and case.severity == "warning" else None
            case events.SentAlone() if self._trial:
                self._trial.recurred |= self.recurs(event.exchange)
                self._trial.clean += event.exchange.row.outcome == "completed" and not self._trial.recurred
            case events.ControlsEnded() if self._trial:
                self._rule(self._trial)
                self._trial = None

    def _plan(self, case: Case) -> _Trial:
        finding, keys = case.finding, set(case.keys)
        common = set(finding.ingredients if finding.count >= _TELLING_COUNT else ())
        peers = [
            request
            for request in self.state.traffic.ended
            if request.row.workload in case.workloads
            and (request.row.outcome == "completed" or request.row.flagged)
            and common.issubset(request.op.tags)
            and not request.op.expect.invalid
        ]
        count = sum(request.row.key in keys for request in peers)
        examples = [example.exchange.op for example in finding.examples] if case.in_load else []
        if finding.code == "server-error":
            # Whether a request is valid is not a matter of chance.
            return _Trial(case, count, len(peers), 2 * examples, 2 * len(examples) or None)
        needed = ceil(log(_CHANCE) / log(1 - min(max(wilson(count, len(peers))[0], 1e-6), 0.5)))
        if count < _LEAST_COUNT or needed > _MOST_CONTROLS or not examples:
            return _Trial(case, count, len(peers), examples, None)
        # The failing requests would be a biased sample: at temperature 0, other prompts fail alone in their stead.
        ops = [*examples, *(request.op for request in peers if promises_of(request.op).max_tokens)]
        return _Trial(case, count, len(peers), list(islice(cycle(ops), needed)), needed)

    def _rule(self, trial: _Trial) -> None:
        case, ledger = trial.case, self.state.ledger
        counts = f"{trial.count} of {trial.peers} such requests under load, 0 of {trial.clean} alone"
        if not case.in_load:
            ledger.rule(case, "warning", "It happened to a request that was sent alone.")
        elif trial.recurred:
            words = f"It happens alone too (control {trial.clean + 1}), so the model or a setting may explain it."
            ledger.rule(case, "warning", words)
        elif trial.needed is not None and trial.clean >= trial.needed:
            ledger.rule(case, "error", f"{counts}: it takes the load.")
        else:
            ledger.rule(case, "warning", f"{counts}: too few to tell the server from the model.")
        case.needs_control = bool(case.in_load) and not trial.recurred
