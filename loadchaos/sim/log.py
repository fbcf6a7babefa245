"""Log lines on stdout, in vLLM's format."""

import contextlib
import select
import sys
import time


def line(text: str) -> None:
    # A pipe that nobody reads must not stop the engine: that would be a hang that no fault planted.
    with contextlib.suppress(OSError, ValueError):
        if not select.select([], [sys.stdout], [], 0)[1]:
            return
    with contextlib.suppress(OSError):
        print(text, flush=True)


def write(level: str, source: str, *texts: str) -> None:
    prefix = f"{level} {time.strftime('%m-%d %H:%M:%S')} [{source}] "
    line("\n".join(prefix + text for text in texts))


def traceback(source: str, headline: str, error: str, *frames: tuple[str, int, str, str]) -> None:
    """Each frame is a file, a line number, a function and its code."""
    texts = [headline, "Traceback (most recent call last):"]
    for path, number, function, code in frames:
        texts += [f'  File "/opt/sim/vllm/{path}", line {number}, in {function}', f"    {code}"]
    write("ERROR", source, *texts, error)
