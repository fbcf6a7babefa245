"""From format 2 to format 3.

Most of this file is about error messages. Format 2 kept the first 600 characters of a message, and made a cause from
the first 60 characters of its first line. Several faults could therefore share a finding. The stored cause stays,
since the run's reports name it, and `Finding.partial_cause` gets all that the finding's examples tell of today's cause.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from loadchaos.apis.cost import cost_of
from loadchaos.data import events
from loadchaos.data.events import Event
from loadchaos.data.exchange import Exchange
from loadchaos.data.finding import OTHER_CAUSES, Finding, PartialCause
from loadchaos.data.units import Json
from loadchaos.data.wording import GAP, failure_cause, failure_skeleton, gist
from loadchaos.store.upgrades import format2_witnesses

_MESSAGE_CHARS, _CAUSE_CHARS = 600, 60
"""How much format 2 kept of an error's message, and of a cause."""
_TELLING_CHARS = 300
"""Messages that agree for this long are one fault. The rest is left out, since the cut moves with their numbers."""
_FIXED_CAUSES = ("504", "too-long", "invalid", "invalid, cut")
"""These causes of an error response were not made from its message."""
_DROPPED = "was not run again"
"""The words for a team's check that was dropped end with this."""
_CHANGED = (b'"grounds"', b'"error":{', b'"seeded"', b'"script"', b'"alone"')
_NOT_OURS = ("op", "choices")
"""Under these keys lies what users and servers wrote, where any key may occur."""


def upgrade_document(kind: str, document: Json) -> None:
    if kind == "run":
        document["launch_is_filled_in"] = False
    elif kind == "finding":
        _upgrade_parts(document)
        finding = msgspec.json.decode(msgspec.json.encode(document), type=Finding)
        document["partial_cause"] = _partial_cause(finding)


def upgrade_chunk(stored: bytes) -> bytes:
    # Most chunks hold nothing that has changed, and need not be decoded twice.
    if not any(mark in stored for mark in _CHANGED):
        return stored
    chunk = msgspec.json.decode(stored)
    for event in chunk:
        format2_witnesses.upgrade_event(event)
    _upgrade_parts(chunk)
    return msgspec.json.encode(chunk)


def _upgrade_parts(value: Any) -> None:
    """Upgrade the symptoms and the replies, wherever they lie in this JSON."""
    if isinstance(value, list):
        for item in value:
            _upgrade_parts(item)
    elif isinstance(value, dict):
        if "grounds" in value and "promised" in value:
            value["confidence"] = value.pop("grounds")
        if isinstance(value.get("reply"), dict) and value["reply"].get("error"):
            error = value["reply"]["error"]
            error["is_cut"] = error["message"].endswith(GAP) and len(error["message"]) <= _MESSAGE_CHARS
        for key, member in value.items():
            if key not in _NOT_OURS:
                _upgrade_parts(member)


def _partial_cause(finding: Finding) -> PartialCause | None:
    """None if the finding would have the same cause today."""
    partial = PartialCause()
    if finding.code == "server-error" and finding.cause not in _FIXED_CAUSES:
        partial = _from_error_responses(finding)
    elif finding.code == "poisoned" and finding.seen.startswith("HTTP "):
        partial.known = [gist(finding.seen)]
    elif finding.code == "server-log" or finding.cause_is_logged:
        # The cause was the signature of a log entry. Today the entry's message follows it.
        partial.sure_starts = [f"{finding.cause}: "]
    if finding.cause == OTHER_CAUSES:
        # It does not list the causes that it holds, so any cause may be among them.
        partial.possible_starts = [""]
    if partial == PartialCause():
        return None
    return partial


def _from_error_responses(finding: Finding) -> PartialCause:
    partial, starts, has_cut_message = PartialCause(), [], False
    for example in finding.examples:
        error = example.exchange.reply.error
        if error is None:
            continue
        cause = failure_cause(example.exchange)
        if example.symptom.cause.startswith("refused "):
            cause = f"refused {cause}"
        elif example.symptom.cause.startswith("declined "):
            cause = f"declined {cause}"
        if cause not in partial.known:
            partial.known.append(cause)
        starts.append(_start_in_the_cause(example.exchange))
        if error.is_cut:
            has_cut_message = True
            kept = failure_skeleton(example.exchange).removesuffix(GAP)
            if kept:
                partial.sure_starts.append(_start_of(kept, _TELLING_CHARS))
    # Only three examples were kept. If they differ, or lack their ends, other messages may have had this cause too.
    if has_cut_message or len(partial.known) > 1:
        partial.possible_starts = list(dict.fromkeys(starts))
    return partial


def _start_in_the_cause(failed: Exchange) -> str:
    """As much of a message as told two findings apart."""
    first_line = failure_skeleton(failed).partition("\n")[0]
    return _start_of(first_line, _CAUSE_CHARS - len(GAP))


def _start_of(text: str, chars: int) -> str:
    """No word is split, since a few letters of a key could not be recognised and hidden."""
    if len(text) <= chars:
        return text
    return re.sub(r"(?<=[^!-~])[!-~]+\Z", "", text[:chars])


def with_costs(history: Iterable[Event]) -> Iterator[Event]:
    """Where a prompt was not kept, its body shows no media, and so its size alone counts."""
    for event in history:
        if isinstance(event, events.Sent):
            event.cost = cost_of(event.op, event.size)
        yield event


def with_todays_causes(history: Iterable[Event], findings: list[Finding]) -> Iterator[Event]:
    """Controls name their finding by its cause. They repeat its first example, so they get that example's cause."""
    todays_causes = {}
    for finding in findings:
        if finding.partial_cause and finding.partial_cause.known:
            todays_causes[finding.code, finding.cause] = finding.partial_cause.known[0]
    for event in history:
        if isinstance(event, events.ControlsBegan):
            event.cause = todays_causes.get((event.code, event.cause), event.cause)
        yield event


def with_missed_replies(history: Iterable[Event]) -> Iterator[Event]:
    """Format 2 did not count the replies that a dropped check missed. They are those that it has no result for."""
    completed = unchecked = 0
    results: Counter[str] = Counter()
    dropped: list[str] = []
    for event in history:
        if isinstance(event, events.Ended) and event.row.outcome == "completed" and not event.row.probe:
            completed += 1
        elif isinstance(event, events.OwnChecksRan):
            unchecked += event.unchecked
            results.update(event.judged)
            for name, words in event.broken:
                results[name] += 1
                if words.endswith(_DROPPED) and name not in event.missed:
                    dropped.append(name)
                    event.missed[name] = 0
        elif isinstance(event, events.Finished) and dropped:
            missed = {name: max(0, completed - unchecked - results[name]) for name in dropped}
            yield events.OwnChecksRan(event.at, {}, missed=missed)
        yield event
