"""A reply beside its reference: token by token where there are logprobs, and otherwise as two texts."""

from dataclasses import dataclass
from itertools import zip_longest

from loadchaos.data.exchange import Exchange, Logprob, clip
from loadchaos.data.finding import Reference
from loadchaos.data.text import plain
from loadchaos.judge.deviation import deviation, text_of
from loadchaos.report.evidence import Excerpt, without_middle

_ROWS_AFTER = 6
"""Once the two replies differ, a few more rows show where each went."""
_BAR_REACH = 4
"""A full bar is this many times the limit."""
LIMIT_AT = 100 / _BAR_REACH
_MARKED_CHARS = 12
_BLANKS = str.maketrans({" ": "␣", "\n": "↵", "\t": "⇥", "\r": "␍"})


@dataclass(frozen=True)
class TokenRow:
    position: int
    """It counts from 1."""
    reference: tuple[str, str]
    """The token and its logprob, as they are shown."""
    reply: tuple[str, str]
    shift: float | None
    """None where the two cannot be compared."""
    is_past_limit: bool
    differs: bool
    bar: float
    """In percent of its width."""


def rows(reference: Reference, exchange: Exchange, most: int) -> list[TokenRow]:
    """Empty without logprobs. Of a long reply, those around the largest shift are kept."""
    old, new = reference.exchange.reply.first.logprobs, exchange.reply.first.logprobs
    if not (moved := deviation(reference.exchange, exchange).shifts):
        return []
    limit, found = reference.limit, []
    for at, (before, after) in enumerate(list(zip_longest(old, new))[: max(moved) + 1 + _ROWS_AFTER]):
        shift = moved.get(at)
        differs = shift is not None and before.token != after.token
        is_past = bool(limit and shift and shift > limit)
        bar = round(min(100, LIMIT_AT * (shift or 0) / limit), 1) if limit else 0
        found.append(TokenRow(at + 1, _cells(before), _cells(after), shift, is_past, differs, bar))
    is_shifted = any(row.is_past_limit for row in found)
    centre = deviation(reference.exchange, exchange).position if is_shifted else max(moved)
    start = max(0, min(centre - most // 2, len(found) - most))
    return found[start : start + most]


def _cells(entry: Logprob | None) -> tuple[str, str]:
    if entry is None:
        return "", ""
    token = plain(clip(entry.token, 40).translate(_BLANKS)) or "∅"
    return token, "none" if entry.logprob is None else f"{entry.logprob:.3f}"


def texts(reference: Reference, exchange: Exchange, room: int) -> list[Excerpt]:
    """The two texts, each marked where they first differ. Empty if they are the same."""
    both = ["\n".join(filter(None, text_of(each.reply.first))) for each in (reference.exchange, exchange)]
    if both[0] == both[1]:
        return []
    at = next(at for at, (old, new) in enumerate(zip_longest(*both)) if old != new)
    third = max(room // 3, 20)
    return [
        Excerpt(
            label,
            without_middle(text[:at], third),
            text[at : at + _MARKED_CHARS].translate(_BLANKS) or "(it ends here)",
            without_middle(text[at + _MARKED_CHARS :], third),
        )
        for label, text in zip(("The reference", "This reply"), both, strict=True)
    ]


def as_text(found: list[TokenRow]) -> str:
    """The rows in columns of fixed width."""
    lines = [("#", "reference", "logprob", "this reply", "logprob", "shift")]
    for row in found:
        shift = "not comparable" if row.shift is None else f"{row.shift:.3f}" + "  past the limit" * row.is_past_limit
        lines.append((str(row.position), *row.reference, *row.reply, shift))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in lines)
