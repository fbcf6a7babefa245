"""The last filter before the terminal, for text that has no redactor at hand: usage errors and tracebacks.

Whatever learns secrets registers its redaction here, and the command line's streams apply it to all that they write.
"""

from collections import deque
from collections.abc import Callable

_MOST_KEPT = 32
"""A command loads a few profiles, but a program that uses the Python API may load any number."""
_redactions: deque[Callable[[str], str]] = deque(maxlen=_MOST_KEPT)


def register(redaction: Callable[[str], str]) -> None:
    """The latest is applied first, as it has the best names for its secrets."""
    _redactions.appendleft(redaction)


def redacted(text: str) -> str:
    for redaction in tuple(_redactions):
        text = redaction(text)
    return text
