"""The options and the body of a curl command."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from loadchaos.apis import api_of
from loadchaos.data.errors import UsageError
from loadchaos.data.units import Json
from loadchaos.traffic.inputs.pasted import CURLY_ADVICE, CURLY_QUOTES
from loadchaos.traffic.inputs.text import read_text
from loadchaos.traffic.inputs.timeline import FROM_FILE, Command

_SHORT = {"H": "header", "d": "data", "u": "user", "k": "insecure", "b": "cookie", "A": "user-agent", "m": "max-time"}
_SHORT_WITH_VALUE = "HdubAXoemwxEFTcCDKrUYyz"
_LONG_WITH_VALUE = re.compile(
    r"header|url|user|cookie|user-agent|oauth2-bearer|json|data.*|request|output|write-out|max-time|.*-timeout|retry"
    r"|retry-delay|referer|proxy|proxy-user|noproxy|resolve|cacert|capath|cert|key|form|dump-header|limit-rate|config"
)


def options_of(words: list[str]) -> Iterator[tuple[str, str]]:
    """Each option by its long name, with its value; a bare word is a `url`."""
    rest = iter(words)
    for word in rest:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            yield name, next(rest, "") if not equals and _LONG_WITH_VALUE.fullmatch(name) else value
        elif word.startswith("-"):
            for position, letter in enumerate(word[1:], 2):
                if letter in _SHORT_WITH_VALUE:
                    yield _SHORT.get(letter, letter), word[position:] or next(rest, "")
                    break
                yield _SHORT.get(letter, letter), ""
        else:
            yield "url", word


def body_of(command: Command, option: str, text: str, folder: Path, warnings: list[str]) -> Json:
    """The body that a data option gives. `@file` is looked for in `folder`, then in the working directory."""

    def last_wins(pairs: list[tuple[str, Any]]) -> Json:
        for name, times in Counter(name for name, _ in pairs).items():
            if times > 1:
                warnings.append(f'{command.where}: "{name}" is repeated in the JSON; the last one is kept')
        return dict(pairs)

    if text == "@-":
        if command.stdin is None:
            raise UsageError(f"{command.where}: the body comes from a pipe; save it in a file and write -d @FILE")
        text = command.stdin
    elif text.startswith("@") and option != "data-raw":
        text = command.files.get(text[1:].removeprefix("./"), FROM_FILE + text[1:])
    if text.startswith(FROM_FILE):
        name = text.removeprefix(FROM_FILE)
        text = read_text(folder / name if os.path.exists(folder / name) else Path(name), f"{command.where}: {name}")
    if re.match(r'\s*\{\s*\\"', text):
        # Windows PowerShell needs a backslash before each quote that curl is to get, even inside single quotes.
        text = re.sub(r'(\\+)"', lambda found: "\\" * (len(found[1]) // 2) + '"', text)
    try:
        body = json.loads(text, object_pairs_hook=last_wins, strict=False, parse_float=_finite, parse_constant=_finite)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{command.where}: the body is not valid JSON: {error}{_hint(text)}") from None
    if not isinstance(body, dict) or not api_of(body):
        raise UsageError(f"{command.where}: the body must be a JSON object with messages or prompt, or input")
    return body


def _hint(text: str) -> str:
    """The likely reason why a body is not JSON."""
    if re.search(
        rf"^\s*[{CURLY_QUOTES}]|[{{\[,:]\s*[{CURLY_QUOTES}]\w*[{CURLY_QUOTES}\"]|[{CURLY_QUOTES}]\s*[:}}\]]", text
    ):
        return f"; {CURLY_ADVICE}"
    if not re.match(r'\s*\{\s*"', text):
        return "; it has Python's quotes, or the shell has removed its own"
    return ""


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number
