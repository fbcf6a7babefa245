"""The user's own expectations of a reply."""

import re
from collections.abc import Iterator

from loadchaos.check.reply.structure import leading_value, misfit
from loadchaos.data.exchange import Choice, Exchange, clip
from loadchaos.data.finding import Symptom
from loadchaos.data.op import Expect


def _missed(key: str, promise: str, seen: str) -> Symptom:
    return Symptom("slo", f"expect.{key}", f"A reply missed the profile's `expect.{key}`", promise, seen)


def wrong_status(exchange: Exchange) -> Symptom:
    return _missed("status", f"HTTP {exchange.op.expect.status}.", f"HTTP {exchange.row.status}")


def check(expect: Expect, choice: Choice) -> Iterator[Symptom]:
    text = choice.content or (choice.calls[0].arguments if choice.calls else "")
    if expect.finish_reason is not None and choice.finish != expect.finish_reason:
        yield _missed("finish_reason", f"`{expect.finish_reason}`.", clip(f"`{choice.finish}`", 80))
    if expect.contains is not None and expect.contains not in text:
        yield _missed("contains", f"The text contains {expect.contains!r}.", clip(text, 200))
    if expect.regex is not None and not re.search(expect.regex, text):
        yield _missed("regex", f"The text matches {expect.regex}", clip(text, 200))
    if expect.schema is not None:
        found = leading_value(text)
        if found is None or found[1].strip():
            yield _missed("schema", "The text is JSON.", clip(text, 200))
        elif wrong := misfit(found[0], expect.schema):
            yield _missed("schema", "The text fits the schema.", wrong.message)
