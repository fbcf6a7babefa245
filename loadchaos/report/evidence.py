"""A finding's evidence laid out for the page: the lanes of its timeline, its requests and its marked replies."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

from loadchaos import apis
from loadchaos.data.exchange import STAGE_WORDS, Exchange, Row, clip
from loadchaos.data.finding import Example, Finding, SentOp, Symptom
from loadchaos.data.redact import map_strings
from loadchaos.data.text import closing, counted, milliseconds
from loadchaos.data.verification import WrongToken
from loadchaos.report import token_place
from loadchaos.report.actions import ActionSummary, relative_to

_SHORTEST_SPAN_S = 0.05
_CANCELS = 5
_WIDEST_FOR_AN_ACTION = 4
"""A timeline is widened by up to this factor to take in the last action. More would squeeze the requests."""
_EMPTY = "(empty)"
_MOST_IDS, _MOST_PARTS = 16, 6
BLANKS = str.maketrans({" ": "␣", "\n": "↵", "\t": "⇥", "\r": "␍"})


@dataclass(frozen=True)
class Lane:
    """Positions are in percent of the timeline's width."""

    row: Row
    start: float
    first: float
    end: float
    streamed: bool
    culprit: bool
    story: str


@dataclass(frozen=True)
class ActionLane:
    """The actions of one kind."""

    label: str
    spans: list[tuple[float, float, float]]
    """The start, the end, and the end of the time to recover, in percent of the timeline's width."""
    has_earlier: bool
    """Some were over before the timeline begins."""
    story: str


@dataclass(frozen=True)
class Lanes:
    lanes: list[Lane]
    moment: float
    ticks: tuple[str, str]
    omitted: int
    actions: list[ActionLane]


@dataclass(frozen=True)
class Excerpt:
    label: str
    before: str
    mark: str = ""
    after: str = ""


@dataclass(frozen=True)
class _Part:
    """One piece of a reply."""

    label: str
    text: str
    where: str = ""
    """The name that a symptom's `where` has for it. A symptom that names nothing is about an error, which has none."""


@dataclass(frozen=True)
class Shown:
    about: str
    request: str
    reply: list[Excerpt]
    raw: Excerpt


_ABSENT = {
    "tool_calls": _Part("Tool call", "(the reply holds no tool call)"),
    "content": _Part("Content", _EMPTY),
    "reasoning": _Part("Reasoning", _EMPTY),
}
"""What is shown, and marked, in place of a part that a symptom names and the reply lacks."""


def lanes(finding: Finding, most: int, actions: Sequence[ActionSummary] = ()) -> Lanes | None:
    """With too many, those that showed the finding stay first, then the cancels before it, then the nearest."""
    culprits = {e.exchange.row.key: SentOp(e.exchange.op, e.exchange.row) for e in finding.examples[:1]}
    requests = list(({request.row.key: request for request in finding.traffic} | culprits).values())
    if not requests:
        return None
    at, cancels = finding.at, {request.row.key for request in finding.cancels_before[:_CANCELS]}

    def distance(row: Row) -> float:
        return max(row.sent - at, 0 if row.end is None else at - row.end, 0)

    def remoteness(request: SentOp) -> tuple[bool, bool, float, float]:
        row = request.row
        return row.key not in culprits, row.key not in cancels, distance(row), abs(at - row.sent)

    ranked = sorted(requests, key=remoteness)
    # Requests that ended long before would squeeze the ones that matter into a sliver.
    near = [v for v in ranked[:most] if v.row.key in cancels or distance(v.row) == 0] + ranked[:8]
    left = min(at - _SHORTEST_SPAN_S, *(request.row.sent for request in near))
    if actions and at - actions[-1].start <= _WIDEST_FOR_AN_ACTION * (at - left):
        left = min(left, actions[-1].start - 0.03 * (at - left))
    reach = max(at, *(request.row.end or at for request in near))
    right = at + min(max(reach - at, (at - left) * 0.06), at - left)
    kept = [v for v in ranked if v.row.key in culprits or (v.row.sent <= right and (v.row.end or at) >= left)][:most]

    def place(time: float) -> float:
        return round(100 * min(max((time - left) / (right - left), 0), 1), 1)

    def lane(request: SentOp) -> Lane:
        row = request.row
        end = right if row.end is None else row.end
        first = end if row.first is None else row.first
        return Lane(
            row,
            place(row.sent),
            place(first),
            place(end),
            apis.promises_of(request.op).streamed,
            row.key in culprits,
            _story(request),
        )

    def action_lane(label: str) -> ActionLane:
        alike = [action for action in actions if action.label == label]
        spans = []
        for action in alike:
            end = right if action.end is None else action.end
            recovery_end = end + action.recover_within if action.allows else end
            if recovery_end >= left:
                spans.append((place(action.start), place(end), place(recovery_end)))
        has_earlier = any(action.end is not None and action.end < left for action in alike)
        story = relative_to(alike[-1], at)
        if len(alike) > 1:
            story = f"the last of {len(alike)} {story}"
        return ActionLane(label, spans, has_earlier, story)

    request_lanes = [lane(request) for request in sorted(kept, key=lambda request: request.row.sent)]
    action_lanes = [action_lane(label) for label in dict.fromkeys(action.label for action in actions)]
    ticks = (f"−{milliseconds((at - left) * 1000)}", f"+{milliseconds((right - at) * 1000)}")
    return Lanes(request_lanes, place(at), ticks, len(requests) - len(kept), action_lanes)


def _story(request: SentOp) -> str:
    row = request.row
    if row.left:
        return f"left {STAGE_WORDS[row.left]} ({closing(request.op.how)})"
    if row.outcome == "open":
        return "still open"
    outcome = "refused as overloaded" if row.outcome == "shed" else row.outcome
    return outcome + (f", HTTP {row.status}" if row.status not in (0, 200) else "")


def shown(example: Example, room: int) -> Shown:
    """About `room` characters for each of the request, the reply and the raw bytes."""
    exchange, symptom = example.exchange, example.symptom
    body = map_strings(exchange.op.body, lambda text: without_middle(text, room // 4))
    body = {field: _without_ids(value) for field, value in body.items()}
    # Another check may have named a wrongly computed reply, and then knows best what to mark.
    token = example.wrong_token if symptom.code == "corruption" else None
    if token:
        place = _place_of(example, token)
        parts = [(part, "") for part in _generated_parts(exchange)]
    elif symptom.code == "corruption" and example.reference and not symptom.mark:
        parts = [(part, "") for part in _reply_parts(exchange)]  # What differs is marked beside the reference.
    else:
        parts = _marked_parts(exchange, symptom)
    part_room = room // max(1, min(len(parts), _MOST_PARTS))
    reply = [excerpt(part.label, part.text, marked, part_room) for part, marked in parts]
    if token and place:
        reply[place.part] = wrong_token(example, token, part_room)
    elif token:
        reply.append(wrong_token(example, token, part_room))
    # With many choices or calls, the one that holds the mark must stay.
    kept = sorted(sorted(range(len(reply)), key=lambda index: not reply[index].mark)[:_MOST_PARTS])
    return Shown(
        _about(exchange),
        without_middle(json.dumps(body, indent=2, ensure_ascii=False), room),
        [reply[index] for index in kept],
        excerpt("Raw response", exchange.raw, "" if token else symptom.mark, room),
    )


def _without_ids(value: object) -> object:
    if isinstance(value, list) and len(value) > _MOST_IDS and all(type(item) is int for item in value):
        return [*value[:2], f"… {len(value) - 4:,} more ids …", *value[-2:]]
    return value


def wrong_token(example: Example, token: WrongToken, room: int) -> Excerpt:
    """The part of the reply that holds the token. Where none does, what the tokens around it spell."""
    place = _place_of(example, token)
    if place:
        part = _generated_parts(example.exchange)[place.part]
        label, before, after = part.label, part.text[: place.start], part.text[place.end :]
        text = part.text[place.start : place.end]
    else:
        label = "Scored tokens" if example.exchange.op.scores_from else "Generated tokens"
        before, text, after = token_place.around(example, token)
    return marked_at(label, before, text if text.strip() else text.translate(BLANKS) or "∅", after, room)


def _place_of(example: Example, token: WrongToken) -> token_place.Place | None:
    texts = [part.text if part.where else "" for part in _generated_parts(example.exchange)]
    return token_place.find(texts, *token_place.around(example, token))


def _generated_parts(exchange: Exchange) -> list[_Part]:
    """What a scoring request generates is thrown away."""
    return [] if exchange.op.scores_from else _reply_parts(exchange)


def excerpt(label: str, text: str, mark: str, room: int) -> Excerpt:
    """The text around the first occurrence of the mark."""
    if not mark or mark not in text:
        return Excerpt(label, without_middle(text, room))
    return marked_at(label, *text.partition(mark), room)


def marked_at(label: str, before: str, mark: str, after: str, room: int) -> Excerpt:
    third = max(room // 3, 20)
    return Excerpt(label, without_middle(before, third), without_middle(mark, third), without_middle(after, third))


def _marked_parts(exchange: Exchange, symptom: Symptom) -> list[tuple[_Part, str]]:
    """Each part with the text to mark in it: the symptom's own mark, or else all of the part that it names."""
    parts, mark = _reply_parts(exchange), symptom.mark
    named = [part for part in parts if part.where == symptom.where]
    holders = (
        [part for part in parts if mark and part.where == "name" and part.text == mark]
        or [part for part in named if mark and mark in part.text]
        or [part for part in parts if mark and mark in part.text]
    )
    if holders:
        return [(part, mark if part in holders else "") for part in parts]
    if not named and symptom.where in _ABSENT:
        named = [_ABSENT[symptom.where]]
        parts += named
    # Of several calls, one without arguments is the likeliest offender.
    named = [part for part in named if part.text == _EMPTY] or named
    return [(part, part.text if part in named else "") for part in parts]


def _reply_parts(exchange: Exchange) -> list[_Part]:
    reply = exchange.reply
    parts = [_Part("Error", reply.error.message)] if reply.error else []
    for index, choice in reply.choices.items():
        of = f" of choice {index}" if len(reply.choices) > 1 else ""
        parts += [
            _Part(f"Reasoning{of}", choice.reasoning, "reasoning"),
            _Part(f"Content{of}", choice.content, "content"),
        ]
        for call in choice.calls:
            parts.append(_Part(f"Tool called{of}", call.name or _EMPTY, "name"))
            parts.append(_Part("Its arguments", call.arguments if call.arguments.strip() else _EMPTY, "tool_calls"))
    if reply.vectors:
        lines = (
            f"{each.index}: {each.size} values, length {math.nan if each.norm is None else each.norm:.4g}"
            for each in reply.vectors
        )
        parts.append(_Part("Vectors", "\n".join(lines)))
    parts += [_Part("On the wire", f"{flaw.kind}: {flaw.detail}") for flaw in reply.flaws]
    return [part for part in [*parts, _Part("Connection", exchange.trouble)] if part.text]


def _about(exchange: Exchange) -> str:
    row, reply = exchange.row, exchange.reply
    finishes = ", ".join(sorted({clip(choice.finish or "none", 30) for choice in reply.choices.values()}))
    parts = [
        f"HTTP {row.status}" if row.status else "no response",
        f"finish reason {finishes}" if finishes else "",
        counted(row.tokens, "chunk" if row.estimated else "token") if row.tokens else "",
        "" if row.end is None else milliseconds((row.end - row.sent) * 1000),
        f"replica {row.replica}" if row.replica else "",
        f"id {row.request_id or reply.id}" if row.request_id or reply.id else "",
    ]
    return " · ".join(filter(None, parts))


def without_middle(text: str, room: int) -> str:
    if len(text) <= room:
        return text
    half = max(room // 2 - 20, 1)
    return f"{text[:half]} [… {len(text) - 2 * half:,} characters …] {text[-half:]}"
