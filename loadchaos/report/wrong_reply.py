"""A wrongly computed reply in brief, for summary.json and the reports that have no room for whole examples."""

from dataclasses import replace

from msgspec import Struct

from loadchaos.data.finding import Finding
from loadchaos.report import evidence, tokens
from loadchaos.report.evidence import Excerpt

_BEFORE_CHARS, _AFTER_CHARS, _ROWS = 80, 40, 7
_ROOM = 1000


class WrongReply(Struct):
    request: str
    position: int | None
    """Of its first wrong token, counted from 1. None where the fault is not of one token."""
    marked: list[Excerpt]
    """The text around that token, or else the reference and the reply where they differ."""
    scores: tokens.Scores | None
    met: list[str]


def of(finding: Finding) -> WrongReply | None:
    """The first example that was held against another computation."""
    example = next((example for example in finding.examples if example.reference or example.wrong_token), None)
    if example is None:
        return None
    token = example.wrong_token
    marked = [evidence.wrong_token(example, token, _ROOM)] if token else tokens.differences(example, _ROOM)
    return WrongReply(
        request=example.exchange.row.key,
        position=token.position + 1 if token else None,
        marked=[_near_its_mark(excerpt) for excerpt in marked],
        scores=tokens.scores(example, _ROWS),
        met=list(example.met),
    )


def _near_its_mark(excerpt: Excerpt) -> Excerpt:
    before, after = excerpt.before, excerpt.after
    if len(before) > _BEFORE_CHARS:
        before = "…" + before[-_BEFORE_CHARS:]
    if len(after) > _AFTER_CHARS:
        after = after[:_AFTER_CHARS] + "…"
    return replace(excerpt, before=before, after=after)


def facts(reply: WrongReply | None) -> list[tuple[str, str]]:
    if reply is None:
        return []
    found = []
    for excerpt in reply.marked:
        text = f"{excerpt.before}»{excerpt.mark}«{excerpt.after}".replace("\n", "↵")
        if reply.position is None:
            found.append(("Differs", f"{excerpt.label}: {text}"))
        else:
            which = f"number {reply.position:,} of request {reply.request}"
            found.append(("Wrong token", f"{which}. {excerpt.label}: {text}"))
    return [*found, ("It had met", ", ".join(reply.met))]


def table(reply: WrongReply | None) -> str:
    return tokens.as_text(reply.scores) if reply and reply.scores else ""
