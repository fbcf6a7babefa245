"""Which entries in a server's log are symptoms."""

import re
from collections.abc import Iterator

from loadchaos.check.server.ledger import Occurrence
from loadchaos.check.server.state import ServerCheck, State, covered
from loadchaos.data.coverage import Check, Coverage
from loadchaos.data.events import Ended, Event, LogEntry, Logged, Measured, Serving
from loadchaos.data.exchange import clip
from loadchaos.data.finding import Confidence, Symptom
from loadchaos.data.wording import logged_cause

CLEAN_LOG = Check(
    "The server's log has no fatal line and no new traceback",
    "server-log",
    "loadchaos cannot see the server's log; set target.log, target.logs or target.launch",
)
FATAL_PHRASES = (
    # Engines and their launchers
    "EngineCore encountered a fatal error", "EngineCore encountered an issue", "EngineDeadError",
    "AsyncLLM output_handler failed", "WorkerProc hit an exception", "Scheduler hit an exception",
    "TokenizerManager hit an exception", "tokenizerManager hit an exception", "died unexpectedly",
    "exited unexpectedly", "SIGQUIT received", "Received sigquit", "watchdog timeout", "memory leak detected",
    "GGML_ASSERT", "GGML_ABORT", "CppExecutorError", "Initiating Dynamo Runtime shutdown", "process has terminated",
    "process no longer running", "model runner has unexpectedly stopped", "Shard ", "Webserver Crashed",
    "Failed to advance FSM", "grammar rejected tokens", "Compute error", "Invalid input batch",
    # PyTorch, NCCL and the GPU runtimes
    "CUDA error", "CUDA out of memory", "HIP error", "HIP out of memory", "NCCL error",
    "Watchdog caught collective operation timeout", "Some NCCL operations have failed or timed out",
    "watchdog got stuck for", "Memory access fault by GPU", "HW Exception by GPU",
    # The runtimes of C++, Python, Rust and Go
    "terminate called without", "what():", "Segmentation fault", "Fatal Python error", "panicked at", "panic: ",
)  # fmt: skip
"""Every fatal line holds one of these, so a quick search for them can rule out a large piece of a log."""
_WHOLE_PATTERNS = {
    "watchdog timeout": r"watchdog timeout(?!.*soft=True)",
    "Shard ": r"Shard \d+ crashed",
    "what():": r"what\(\): +[^:(]{1,60}",
    "panic: ": r"^panic: ",
}
FATAL_LINE = re.compile("|".join(_WHOLE_PATTERNS.get(phrase, re.escape(phrase)) for phrase in FATAL_PHRASES))
_SURVIVED = "Failed to advance FSM"
"""vLLM 0.26 and 0.28 log this for a draft token that a grammar rules out, and go on."""
_NO_DEATH = (_SURVIVED, "grammar rejected tokens")
"""These are about one request, so they are never the cause of a crash."""
EXCERPT_CHARS = 12_000
_QUOTES_WITHIN_S = 2.0
_DEAD_ENGINE = re.compile(r"(?i)\b(engine|worker|backend)\b.{0,30}\b(dead|died|crashed)")
_CAUSED_BY_CANCELS = ("CancelledError", "ClientDisconnect", "ConnectionResetError", "BrokenPipeError", "GeneratorExit")
_BUGS = (
    "IndexError", "KeyError", "AssertionError", "AttributeError", "TypeError", "RuntimeError", "ZeroDivisionError",
    "UnboundLocalError", "NameError", "OutOfMemoryError", "MemoryError", "RecursionError",
)  # fmt: skip
"""Servers do not raise these on purpose, as they do a ValueError for a bad request."""


def sounds_fatal(message: str) -> bool:
    """Whether a server's message says that its engine is gone."""
    is_fatal = any(phrase[0] not in _NO_DEATH for phrase in FATAL_LINE.finditer(message))
    return is_fatal or bool(_DEAD_ENGINE.search(message))


def cause_of(logged: Logged, state: State) -> str:
    """The entry may quote the prompt of any request that was open about then."""
    bodies = (request.op.body for request in state.traffic.since(logged.at - _QUOTES_WITHIN_S))
    return logged_cause(logged.entry.signature, logged.entry.line, bodies)


def _confidence(entry: LogEntry, *, provoked: bool) -> Confidence | None:
    """None if it is no symptom. `provoked`: invalid requests are being sent, for which servers log tracebacks."""
    if entry.signature == _SURVIVED:
        return "hint"
    if entry.kind == "fatal":
        return "certain"
    if any(name in entry.signature for name in _CAUSED_BY_CANCELS):
        return None
    if provoked and not entry.signature.startswith(_BUGS) and not sounds_fatal(entry.text):
        return None
    # A parser logs its exception and carries on when a model's call is malformed.
    is_bug = entry.signature.startswith(_BUGS) and not provoked and not any("parser" in file for file in entry.files)
    return "certain" if is_bug or sounds_fatal(entry.text) else "hint"


def _symptom(entry: LogEntry, cause: str, confidence: Confidence) -> Symptom:
    is_phrase = entry.kind == "fatal" or entry.signature == _SURVIVED
    title = f"The log says: {cause}" if is_phrase else f"The log has a traceback: {entry.signature}"
    promise = "The log holds no fatal line and no new traceback."
    return Symptom("server-log", cause, title, promise, clip(entry.line, 300), confidence)


def account_of_death(state: State, since: float) -> tuple[float, Logged] | None:
    """When the log first told of a death, and its most telling entry."""
    recent = [each for each in state.log if each.at >= since and each.entry.signature not in _NO_DEATH]
    for first in recent:
        if _confidence(first.entry, provoked=False) == "certain":
            tracebacks = (each for each in recent if each.at >= first.at and each.entry.kind == "traceback")
            return first.at, next(tracebacks, first)
    return None


class Logs(ServerCheck):
    reads = (Logged, Serving, Measured, Ended)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._from_start_up: set[str] = set()
        self._has_served = False
        self._lines = 0

    def take(self, event: Event) -> None:
        match event:
            case Ended() if event.response:
                self.state.traffic.replies.append(event.response.reply)
            case Serving():
                self._has_served = True
            case Measured():
                self._lines += event.log_lines
            case Logged() if not self._has_served and event.entry.kind == "traceback":
                # The server lived through this traceback before it had any request, so the load does not cause it.
                self._from_start_up.add(event.entry.signature)
            case Logged() if self.state.is_serving and event.entry.signature not in self._from_start_up:
                self._judge(event)

    def _judge(self, logged: Logged) -> None:
        round = self.state.round.began
        self.state.log.append(logged)
        if logged.from_command and round.number == 0:
            return  # A command such as `docker logs -f` begins by printing old lines.
        provoked = round.sends_invalid or bool(self.state.profile.upstream.port)
        if confidence := _confidence(logged.entry, provoked=provoked):
            symptom = _symptom(logged.entry, cause_of(logged, self.state), confidence)
            self.state.ledger.add(Occurrence(symptom, logged.at, log=clip(logged.entry.text, EXCERPT_CHARS)))

    def coverage(self) -> Iterator[Coverage]:
        target = self.state.profile.target
        is_followed = target.log or target.logs or target.launch
        yield covered(CLEAN_LOG, self._lines, f"no line came to {target.log or 'the log'}" if is_followed else "")
