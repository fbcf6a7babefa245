"""`--redact`: a reproduction without the user's prompts and host names."""

import re
from collections.abc import Callable, Iterable
from random import Random
from typing import Any

from msgspec.structs import replace

from loadchaos import apis
from loadchaos.data.finding import Finding
from loadchaos.data.op import Op
from loadchaos.data.prompt_quotes import quotes_of
from loadchaos.data.redact import map_strings
from loadchaos.data.units import Json
from loadchaos.judge.identity import may_be_reworded
from loadchaos.traffic import text
from loadchaos.traffic.known import image_url
from loadchaos.traffic.marker import markers_in

PLACEHOLDER_URL = "http://127.0.0.1:8000"
_PLAIN_TOKEN_IDS = range(300, 1000)
"""Every vocabulary has these."""
_ADDRESS = re.compile(r"(?<=://)[^/\s'\"]+|\b\d{1,3}(?:\.\d{1,3}){3}\b")


def without_prompts(step: Op) -> Op:
    """An action stays as it is: with another command or body, it would do something else to the server."""
    if step.action:
        return step
    step, field = apis.anonymized(step, _filler_like, image_url(0)), apis.APIS[step.api].input_field
    if field not in step.body:
        return step
    return replace(step, body=step.body | {field: _without_token_ids(step.body[field], Random(0))})


def _without_token_ids(prompt: Any, rng: Random) -> Any:
    """Token ids spell a prompt to anyone who has the model. As many others take their place."""
    if isinstance(prompt, list):
        return [_without_token_ids(item, rng) for item in prompt]
    return rng.choice(_PLAIN_TOKEN_IDS) if type(prompt) is int else prompt


def _filler_like(original: str) -> str:
    """As many words, and multi-byte if the original was: length and encoding are common triggers."""
    rng, words = Random(len(original)), len(original.split())
    wide = sum(not letter.isascii() for letter in original)
    parts = [text.filler(rng, max(1, words)), *([text.filler(rng, 3 * wide, "chinese")] if wide else [])]
    return " ".join([*markers_in(original), *parts, *(["JSON"] if "json" in original.lower() else [])])


def without_quotes(found: Finding, original: Finding, other_bodies: Iterable[Json], steps: list[Op]) -> Finding:
    """The finding without what the server quoted of the original prompts. `steps` are the reworded requests.

    Even a finding of those steps may hold a quote: its log has the lines of earlier trials.
    """
    messages: list[str] = []

    def note(message: str) -> str:
        messages.append(message)
        return message

    _map_messages(found, note)
    quotes = quotes_of([original], messages, other_bodies, public=[step.body for step in steps])
    return _map_messages(found, quotes.removed)


def _map_messages(finding: Finding, change: Callable[[str], str]) -> Finding:
    """A copy with each text changed that a server wrote and a write-up may show."""
    own_words, colon, quoted = finding.title.partition(": ")
    examples = []
    for example in finding.examples:
        exchange, error = example.exchange, example.exchange.reply.error
        reply = replace(exchange.reply, error=error and replace(error, message=change(error.message)))
        examples.append(replace(example, exchange=replace(exchange, raw=change(exchange.raw), reply=reply)))
    title = own_words + colon + change(quoted)
    return replace(finding, title=title, seen=change(finding.seen), log=change(finding.log), examples=examples)


def reworded_twin(original: Finding, findings: list[Finding]) -> Finding | None:
    """Among the findings of the reworded steps, the one whose cause differs only where it quotes its prompt."""
    cause = quotes_of([original], [original.plain_cause], ()).removed(original.plain_cause)
    return next((found for found in findings if may_be_reworded(found, original, cause)), None)


def without_hosts(value: Any, hosts: list[str]) -> Any:
    """JSON-like data with every address, and every mention of these hosts, replaced."""

    def replace_in(text: str) -> str:
        text = _ADDRESS.sub(lambda found: found[0] if found[0].startswith("127.0.0.1") else "HOST", text)
        for host in hosts:
            text = re.sub(rf"(?i)(?<![\w.-]){re.escape(host)}(?![\w-])", "HOST", text) if host != "127.0.0.1" else text
        return text

    return map_strings(value, replace_in)
