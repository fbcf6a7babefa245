"""Which entries in a server's log are symptoms."""

from loadchaos.data.exchange import clip
from loadchaos.data.finding import Confidence, Symptom
from loadchaos.target.log_reader import Entry, sounds_fatal

_OUR_DOING = ("CancelledError", "ClientDisconnect", "ConnectionResetError", "BrokenPipeError", "GeneratorExit")
_BUGS = (
    "IndexError", "KeyError", "AssertionError", "AttributeError", "TypeError", "RuntimeError", "ZeroDivisionError",
    "UnboundLocalError", "NameError", "OutOfMemoryError", "MemoryError", "RecursionError",
)  # fmt: skip


def check(entry: Entry, *, provoked: bool) -> Symptom | None:
    """`provoked`: invalid requests are being sent, and servers log tracebacks for those."""
    promise = "The log holds no fatal line and no new traceback."
    if entry.kind == "fatal":
        return Symptom(
            "server-log", entry.signature, f"The log says: {entry.signature}", promise, clip(entry.line, 300)
        )
    if any(name in entry.signature for name in _OUR_DOING):
        return None
    if provoked and not entry.signature.startswith(_BUGS) and not sounds_fatal(entry.text):
        return None
    # Parsers log and carry on when a model's call is malformed.
    is_bug = entry.signature.startswith(_BUGS) and not provoked and not any("parser" in file for file in entry.files)
    confidence: Confidence = "certain" if is_bug or sounds_fatal(entry.text) else "hint"
    title = f"The log has a traceback: {entry.signature}"
    return Symptom("server-log", entry.signature, title, promise, clip(entry.line, 300), confidence)
