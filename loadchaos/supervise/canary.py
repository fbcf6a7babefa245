"""Small known-good requests, during the load and after it, to tell whether and when a server was poisoned."""

import itertools
from collections import Counter

import trio

from loadchaos.check.server.ledger import Hit
from loadchaos.data.exchange import clip
from loadchaos.data.finding import SentOp, Symptom
from loadchaos.data.op import Op
from loadchaos.supervise import vitals
from loadchaos.supervise.prober import Result
from loadchaos.supervise.session import Session

_EVERY_S = 5.0
_CONFIRMATIONS = 6


class Canaries:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.last_good = session.now()
        self.first_bad: Hit | None = None
        self.wrong_in_a_row = 0

    async def sing(self) -> None:
        """One now and then, for as long as the load goes on. They take at most a tenth of one client's time."""
        session, took = self._session, 0.0
        for op, _ in itertools.cycle(session.canaries):
            await trio.sleep(max(_EVERY_S, 10 * took))
            began = session.now()
            # Under load a near tie may go the other way, so only what no model can excuse counts here.
            wrong = self._note(await session.ask(op), "")
            self.wrong_in_a_row = self.wrong_in_a_row + 1 if wrong else 0
            took = session.now() - began

    async def examine(self) -> None:
        """In the calm. One bad reply is that reply's fault; a replica that gives only bad ones is poisoned."""
        session, tries = self._session, vitals.tries_to_reach_all(self._session)
        for op, answer in session.canaries:
            for _ in range(tries):
                if self._note(await session.ask(op), answer):
                    await self._confirm(op, answer)
                    break
        if self.first_bad and self.first_bad.exchange and self.first_bad.exchange.row.flagged:
            session.ledger.add(self.first_bad)
        self.first_bad, self.wrong_in_a_row = None, 0

    async def _confirm(self, op: Op, answer: str) -> None:
        session, replicas = self._session, self._session.profile.target.replicas
        results: list[Result] = []
        while len(results) < _CONFIRMATIONS * replicas:
            results.append(await session.ask(op))
            if replicas == 1 and not _objection(results[-1], answer):
                break
        bad = [result for result in results if _objection(result, answer)]
        if not any(result.answered for result in results):
            await vitals.confirm_alive(session)
        if self.first_bad is None or not _is_lasting(results, bad, replicas):
            return
        first, where = self.first_bad, {result.exchange.row.replica for result in bad} - {""}
        seen = (
            f"{first.symptom.seen}. Last right at {self.last_good:.1f} s, first wrong at {first.at:.1f} s, "
            f"and wrong {len(bad)} of {len(results)} times alone"
            + (f" (on {', '.join(sorted(where))})" if where else "")
        )
        title = f"Small requests that were right at the start now come out wrong ({first.symptom.code})"
        promise = "A request that worked at the start still works."
        first.symptom = Symptom("poisoned", first.symptom.code, title, promise, seen, mark=first.symptom.mark)
        raise vitals.Down(first)

    def _note(self, result: Result, answer: str) -> bool:
        row = result.exchange.row
        if symptom := _objection(result, answer):
            if self.first_bad is None:
                traffic = self._session.ledger.evidence(row.end or 0)
                self.first_bad = Hit(symptom, row.end or 0, SentOp(result.exchange.op, row), result.exchange, traffic)
        elif row.outcome == "completed" and self.first_bad is None:
            self.last_good = row.sent
        return symptom is not None


def _is_lasting(results: list[Result], bad: list[Result], replicas: int) -> bool:
    """Whether some replica is wrong every time, as against all of them now and then."""
    if replicas == 1 or len(bad) == len(results):
        return len(bad) >= _CONFIRMATIONS
    asked, wrong = (Counter(each.exchange.row.replica for each in some) for some in (results, bad))
    return any(name and count == asked[name] >= _CONFIRMATIONS - 1 for name, count in wrong.items())


def _objection(result: Result, answer: str) -> Symptom | None:
    if result.symptom and result.symptom.confidence != "hint":
        return result.symptom
    choice = result.exchange.reply.first
    if (
        result.exchange.row.outcome == "completed"
        and choice.content
        and answer not in choice.reasoning + choice.content
    ):
        return Symptom("degenerate", "answer", "", "", f"{clip(choice.content, 120)!r} lacks {answer!r}", "hint")
    return None
