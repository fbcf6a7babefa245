"""Requests files that are logs: a line may hold a request as JSON, with any text before and after it."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from loadchaos import apis
from loadchaos.traffic.inputs.entries import Entry, read_entry
from loadchaos.traffic.inputs.spans import Span
from loadchaos.traffic.inputs.times import time_of

_FIELDS = "|".join(sorted({"conversations", *(spec.input_field for spec in apis.FOR_WORKLOADS.values())}))
_PROMPT_FIELD = re.compile(rf"""(?:["']|\\x22)(?:{_FIELDS})(?:\\*["']|\\x22)\s*:""")
"""It also fits a request that cannot be read, such as Python's spelling of one, so that this is not passed over."""
_OPENING = re.compile(r'"(?=\{\s*\\")|\{(?=\s*")')
"""An object, or a string that holds one."""
_STAMP = re.compile(r".{0,40}?(?:\d\d:\d\d:\d\d|\b1\d{9}\b)")
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?")
_SENTENCE = re.compile(r"((?:[^\W\d_]+[,.:?'’ ]+)+)\{")
"""Plain words before a line's JSON. A log's time, level or source has digits, brackets or other signs."""
_UNREADABLE = (
    "the request on this line is not whole JSON: it is cut off, escaped, in Python's spelling or on several lines"
)
_decode_prefix = json.JSONDecoder().raw_decode


def mentions_a_request(line: str) -> bool:
    return _PROMPT_FIELD.search(line) is not None


def are_mostly_requests(lines: list[str]) -> bool:
    """Whether half of these lines hold a request. A prompt that asks about some JSON does not count.

    A log may put plain words before a request too, but they are the same on each line, and no question.
    """
    requests, sentences = 0, Counter[str]()
    for line in filter(mentions_a_request, lines):
        sentence = _SENTENCE.match(line)
        if sentence:
            sentences[sentence[1]] += 1
        else:
            requests += 1
    requests += sum(count for words, count in sentences.items() if count > 1 and "?" not in words)
    return requests > 0 and 2 * requests >= len(lines)


def has_time_stamps(lines: list[str]) -> bool:
    """Whether most of these lines have a time near their start."""
    return 2 * sum(1 for line in lines if _STAMP.match(line)) > len(lines)


class Log:
    def __init__(self) -> None:
        self.warnings: list[str] = []

    def spans(self, lines: Iterator[Span]) -> Iterator[Span]:
        first_request = first_skipped = skipped = 0
        for number, (start, data) in enumerate(lines, 1):
            if mentions_a_request(data.decode("latin-1")):
                first_request = first_request or number
                yield start, data
            elif data.strip():
                first_skipped, skipped = first_skipped or number, skipped + 1
        self.warnings.append(f"{first_request}: it is read as a log, and only the JSON request of each line is sent")
        if skipped:
            self.warnings.append(f"{first_skipped}: lines that hold no request are skipped ({skipped})")

    def read(self, data: bytes) -> Entry | None:
        line = data.decode()
        objects = [(start, text) for start, text in _objects(line) if mentions_a_request(text)]
        if not objects:
            raise ValueError(_UNREADABLE)
        requests = [entry for _, text in objects if (entry := _request(text))]
        if len(requests) > 1:
            raise ValueError("this line holds several requests; give each a line of its own")
        if not requests:
            return None
        stamp = _ISO_TIME.search(line, 0, objects[0][0])
        if stamp and requests[0].at is None:
            with suppress(ValueError):
                requests[0].at = time_of({"timestamp": stamp[0].replace(",", ".")})
        return requests[0]


def _objects(line: str) -> Iterator[tuple[int, str]]:
    """The place and the text of each JSON object that is not inside another."""
    end = 0
    while opening := _OPENING.search(line, end):
        try:
            value, end = _decode_prefix(line, opening.start())
        except ValueError:
            # What is whole inside a broken object, such as a tool's input, must not be taken for the request.
            if mentions_a_request(line[opening.start() :]):
                raise ValueError(_UNREADABLE) from None
            return
        yield opening.start(), value if isinstance(value, str) else line[opening.start() : end]


def _request(text: str) -> Entry | None:
    """None for another object that has such a field deep inside, as a reply with a tool's input does."""
    value = msgspec.json.decode(text)
    try:
        return read_entry(value)
    except ValueError:
        if apis.api_of(value):
            raise
        return None
