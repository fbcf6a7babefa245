"""The server's conduct when loadchaos kills, pauses or terminates one of its processes. The fault itself is ours."""

from collections import Counter
from collections.abc import Iterator

from loadchaos.apis import promises_of
from loadchaos.data.codes import Code
from loadchaos.data.coverage import Check, Coverage
from loadchaos.data.events import Event, FaultWatched, ShutdownWatched
from loadchaos.data.exchange import Exchange, clip
from loadchaos.data.finding import Confidence, Symptom
from loadchaos.judge.check import Excused, Occurrence, Said, ServerCheck, covered
from loadchaos.judge.view import View, excerpt

_NOT_INJECTED = "the run ended first, or the launched server had no process left"
CHECKS = {
    "kill": Check("Clients and /health learn of a killed engine", "crash", _NOT_INJECTED),
    "pause": Check("The server recovers from a paused engine", "hang", _NOT_INJECTED),
    "terminate": Check("Open streams are finished when the server gets SIGTERM", "stream-cut", _NOT_INJECTED),
}
_UNSURE_END = "no stream was open at the signal and sure to go on; that needs ignore_eos, or a model with long replies"
_COUNTED_SHARE, _ESTIMATED_SHARE = 0.95, 0.5
"""A reply is short below this share of the expected tokens. Without usage, chunks are counted, and those can merge."""
_DRAINS = "On SIGTERM, open streams are finished, or their clients are told that they were not."


def _symptom(code: Code, title: str, promise: str, seen: str, confidence: Confidence = "certain") -> Symptom:
    return Symptom(code, f"injected: {title}", title, promise, seen, confidence)


def _after_kill(seen: FaultWatched) -> Iterator[Symptom]:
    waited = f"{seen.waited_s:.0f} s after the kill"
    if seen.healthy and not seen.serves:
        words = f"/health says 200 and nothing is generated, {waited}"
        if not seen.clients_ended:
            words += "; open clients got no error"
        yield _symptom(
            "crash", "/health stays green over a dead engine", "/health fails when the engine is gone.", words
        )
    elif not seen.clients_ended and not seen.serves:
        title, promise = "Open clients get no error when the engine dies", "Open requests fail when the engine is gone."
        yield _symptom("hang", title, promise, f"they were still waiting {waited}")


def _after_pause(seen: FaultWatched) -> Iterator[Symptom]:
    if seen.healthy and not seen.serves:
        words = f"/health says 200 after {seen.waited_s:.0f} s"
        if not seen.clients_ended:
            words += ", and open clients got no error"
        yield _symptom("hang", "/health stays green over a frozen engine", "/health shows a hang.", words, "hint")
    if seen.hangs_after_resume:
        title, promise = "The server does not recover from a pause", "It serves again, or /health says that it cannot."
        yield _symptom("hang", title, promise, "no output after the process was resumed, and /health says 200")


def _falls_short(exchange: Exchange, tokens: int) -> bool:
    return exchange.row.tokens < tokens * (_ESTIMATED_SHARE if exchange.row.estimated else _COUNTED_SHARE)


def ended_early(exchange: Exchange) -> bool:
    """Whether a stream that claims a normal end is well short of its limit."""
    return exchange.row.outcome == "completed" and _falls_short(exchange, promises_of(exchange.op).max_tokens or 0)


def _is_passed_off(exchange: Exchange, control: Exchange | None, *, ignores_eos: bool) -> bool:
    """The control rules out a cap of the server's own. Without ignore_eos, any `stop` may be the model's."""
    if control is None or control.reply.first.finish != "length" or not _falls_short(exchange, control.row.tokens):
        return False
    return ignores_eos or exchange.reply.first.finish == "length"


def _cut(exchange: Exchange) -> Symptom:
    """For a stream that did not reach its end."""
    row, error, finish = exchange.row, exchange.reply.error, exchange.reply.first.finish
    after = f"after {row.tokens} of {promises_of(exchange.op).max_tokens} tokens"
    if error or (finish and row.outcome == "failed"):
        title = "A shutdown ends open streams, and tells their clients"
        how = f"an error ({clip(error.message, 200)})" if error else f"finish_reason `{finish}`"
        return Symptom("stream-cut", "shutdown, told", title, _DRAINS, f"{how} {after}", "hint")
    if finish:
        title, seen = "A shutdown passes cut streams off as complete", f"finish_reason `{finish}` {after}"
        return Symptom("stream-cut", "shutdown, passed off", title, _DRAINS, seen)
    how = "it was left open and unfinished" if exchange.ending == "left" else exchange.trouble or "the response ended"
    title = "A shutdown cuts open streams without telling their clients"
    return Symptom("stream-cut", "shutdown", title, _DRAINS, f"{how} {after}")


class ProcessFaults(ServerCheck):
    reads = (FaultWatched, ShutdownWatched)

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._watched: Counter[str] = Counter()
        self._why_not: dict[str, str] = {}

    def take(self, event: Event) -> Iterator[Said]:
        if isinstance(event, FaultWatched):
            self._watched[event.fault] += 1
            symptoms = _after_kill(event) if event.fault == "kill" else _after_pause(event)
            for symptom in symptoms:
                log = excerpt(event.log, event.at - event.waited_s)
                yield Occurrence(symptom, event.at, traffic=[], log=log, judges_an_action=True)
        elif isinstance(event, ShutdownWatched):
            yield from self._after_shutdown(event)

    def _after_shutdown(self, event: ShutdownWatched) -> Iterator[Said]:
        ignores_eos = self.view.baseline.enforces("ignore_eos")
        self._why_not["terminate"] = _UNSURE_END
        for exchange in event.exchanges:
            if (exchange.row.end or 0) < event.signalled_at:
                continue
            if exchange.row.outcome == "shed":
                yield Excused("load-shedding")  # It had no output yet, so it can be sent again elsewhere.
                continue
            is_early = ended_early(exchange)
            if is_early and not _is_passed_off(exchange, event.control, ignores_eos=ignores_eos):
                yield Excused("happens-alone")
                continue
            self._watched["terminate"] += 1
            if is_early or exchange.row.outcome != "completed":
                cut = Occurrence.of(_cut(exchange), exchange, [], excerpt(event.log, event.signalled_at))
                cut.judges_an_action = True
                yield cut

    def coverage(self) -> Iterator[Coverage]:
        for fault in dict.fromkeys(self.view.profile.chaos.processes):
            yield covered(CHECKS[fault], self._watched[fault], self._why_not.get(fault, ""))
