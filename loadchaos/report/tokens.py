"""A reply beside another computation of it: the scores of its tokens, and the parts in which the two differ."""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import zip_longest

from loadchaos.apis.sampling import sampling_of
from loadchaos.data.exchange import Exchange, Logprob, clip
from loadchaos.data.finding import Example, Reference
from loadchaos.data.text import plain
from loadchaos.data.verification import TokenScores, WrongToken
from loadchaos.judge.deviation import deviation, output_of
from loadchaos.judge.pair import common_length
from loadchaos.report.evidence import BLANKS, Excerpt, marked_at

_ROWS_AFTER = 6
"""Once the two replies differ, a few more rows show where each went."""
_BAR_REACH = 4
"""A full bar is this many times the limit."""
LIMIT_AT = 100 / _BAR_REACH
_MARKED_CHARS = 12
_REFERENCE, _REPLY = "The reference", "This reply"


@dataclass(frozen=True)
class TokenRow:
    position: int
    """It counts from 1."""
    token: str | None
    """None past the end of the reply."""
    logprob: float | None
    again: float | None
    """The same token's logprob in the other computation."""
    other: str | None
    """The other computation's token there."""
    other_logprob: float | None
    shift: float | None
    """None where the two cannot be compared."""
    is_past_limit: bool
    is_marked: bool


@dataclass(frozen=True)
class Scores:
    rows: list[TokenRow]
    other_is_best: bool
    """The other token of a row is the likeliest one. Or else it is the one that the reference has."""
    limit: float
    """The largest shift that noise explains; 0 where none applies."""
    is_constrained: bool = False

    @property
    def headings(self) -> list[str]:
        return ["#", "Token", "Replied", "Again", "Best there" if self.other_is_best else "Reference", "Shift"]

    @property
    def legend(self) -> str:
        if self.other_is_best:
            legend = (
                "Each token's logprob in the reply, and as it was computed again. A shift is the difference, or for a "
                "reply without logprobs, how far the token lies under the best."
            )
            if self.is_constrained:
                legend += " This reply was constrained and its scoring was not, which explains a higher logprob."
            return legend
        return (
            "Each token's logprob in the reply, and in the reference. A shift is the largest change among a "
            "position's likely tokens. After a token that differs, the replies continue different texts."
        )

    def bar(self, row: TokenRow) -> float:
        """In percent of its width."""
        return round(min(100, LIMIT_AT * (row.shift or 0) / self.limit), 1)


def scores(example: Example, most: int) -> Scores | None:
    """None without logprobs. Of a long reply, the rows around the wrong token or the largest shift are kept."""
    if example.wrong_token:
        return _around_the_wrong_token(example, example.wrong_token, most)
    if example.reference and not _has_scoring(example.reference, example.exchange):
        return _beside_the_reference(example.reference, example.exchange, most)
    return None


def _has_scoring(reference: Reference, exchange: Exchange) -> bool:
    return bool(reference.exchange.op.scores_from or exchange.op.scores_from)


def _around_the_wrong_token(example: Example, wrong: WrongToken, most: int) -> Scores:
    reference = example.reference
    limit = reference.limit if reference else 0.0
    is_scored = reference is not None and reference.exchange.op.scores_from > 0
    is_constrained = is_scored and sampling_of(example.exchange.op).is_masked
    if is_constrained:
        limit = 0.0  # A grammar may raise the reply's logprobs by any amount, and a prompt is scored without it.
    rows = []
    for position, entry in enumerate(wrong.scores, wrong.position - wrong.index):
        shift, best = _shift(entry), None if entry.best_logprob is None else entry.best
        is_past = bool(limit and shift and shift > limit) and position >= wrong.position
        is_wrong = position == wrong.position
        figures = entry.logprob, entry.again, best, entry.best_logprob, shift
        rows.append(TokenRow(position + 1, entry.text, *figures, is_past, is_wrong))
    return Scores(_window(rows, wrong.index, most), True, limit, is_constrained)


def _shift(entry: TokenScores) -> float | None:
    expected = entry.best_logprob if entry.logprob is None else entry.logprob
    if expected is None or entry.again is None:
        return None
    return abs(expected - entry.again)


def _beside_the_reference(reference: Reference, exchange: Exchange, most: int) -> Scores | None:
    pair, limit, rows = deviation(reference.exchange, exchange), reference.limit, []
    if not pair.shifts:
        return None
    both = zip_longest(reference.exchange.reply.first.logprobs, exchange.reply.first.logprobs)
    for position, (old, new) in enumerate(list(both)[: max(pair.shifts) + 1 + _ROWS_AFTER]):
        shift, again = pair.shifts.get(position), None
        if shift is not None:
            again = next((entry.logprob for entry in (old, *old.top) if entry.token == new.token), None)
        is_past = bool(limit and shift and shift > limit)
        differs = shift is not None and old.token != new.token
        rows.append(TokenRow(position + 1, *_scored(new), again, *_scored(old), shift, is_past, differs))
    centre = pair.position if any(row.is_past_limit for row in rows) else max(pair.shifts)
    return Scores(_window(rows, centre, most), False, limit)


def _scored(entry: Logprob | None) -> tuple[str | None, float | None]:
    return (entry.token, entry.logprob) if entry else (None, None)


def _window(rows: list[TokenRow], centre: int, most: int) -> list[TokenRow]:
    start = max(0, min(centre - most // 2, len(rows) - most))
    return rows[start : start + most]


def visible(token: str | None) -> str:
    if token is None:
        return ""
    return plain(clip(token, 40).translate(BLANKS)) or "∅"


def figure(value: float | None) -> str:
    return "–" if value is None else f"{value:z.3f}"


def as_text(found: Scores) -> str:
    """The rows in columns of fixed width."""
    lines = [found.headings]
    for row in found.rows:
        token = f"»{visible(row.token)}«" if row.is_marked else visible(row.token)
        other = "" if row.other is None else f"{visible(row.other)} {figure(row.other_logprob)}"
        shift = figure(row.shift) + ("  past the limit" if row.is_past_limit else "")
        lines.append([str(row.position), token, figure(row.logprob), figure(row.again), other, shift])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in lines)


def differences(example: Example, room: int) -> list[Excerpt]:
    """The reference and the reply, each marked where the two first differ: in the text, or else the ending or usage."""
    reference, exchange = example.reference, example.exchange
    if reference is None or exchange.op.scores_from:
        return []
    if reference.exchange.op.scores_from:
        return [] if example.wrong_token else _beside_its_tokens(reference.exchange, exchange, room)
    pair = reference.exchange, exchange
    old, new = ("\n".join(filter(None, output_of(side).parts)) for side in pair)
    if old != new:
        at = common_length(old, new)
        return [_marked(_REFERENCE, old, at, room), _marked(_REPLY, new, at, room)]
    if example.wrong_token:
        return []
    old_facts, new_facts = map(_ending_and_usage, pair)
    names = [name for name in old_facts if old_facts[name] != new_facts[name]]
    return [
        Excerpt(label, "", ", ".join(f"{name}: {facts[name]}" for name in names))
        for label, facts in ((_REFERENCE, old_facts), (_REPLY, new_facts))
        if names
    ]


def _ending_and_usage(exchange: Exchange) -> dict[str, object]:
    output = output_of(exchange)
    return {
        "finish reason": clip(output.finish, 30) or "none",
        "prompt tokens": output.prompt_tokens,
        "output tokens": output.tokens,
        "reasoning tokens": output.reasoning_tokens,
    }


def _beside_its_tokens(scoring: Exchange, exchange: Exchange, room: int) -> list[Excerpt]:
    """The scores name the reply's tokens, so they show a text that was lost or changed on its way."""
    spelled = "".join(entry.token for entry in scoring.reply.prompt_scores)
    parts = [part for part in output_of(exchange).texts if part]
    if not spelled or not parts:
        return []
    # Where each part is whole as far as it goes, the last one has lost its end.
    part = next((part for part in parts if part not in spelled), parts[-1])
    kept = bisect_left(range(1, len(part) + 1), True, key=lambda length: part[:length] not in spelled)
    start = spelled.find(part[:kept])
    if kept == len(part) and not spelled[start + kept :].strip():
        if len(parts) > 1 or not spelled[:start].strip():
            return []
        start = kept = 0  # It has lost its start.
    return [_marked("What its tokens spell", spelled, start + kept, room), _marked(_REPLY, part, kept, room)]


def _marked(label: str, text: str, at: int, room: int) -> Excerpt:
    mark = text[at : at + _MARKED_CHARS].translate(BLANKS) or "(it ends here)"
    return marked_at(label, text[:at], mark, text[at + _MARKED_CHARS :], room)
