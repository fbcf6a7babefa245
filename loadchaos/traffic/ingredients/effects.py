"""The usual signs that an ingredient acted. They read only the row and the op's numeric settings."""

from loadchaos import apis
from loadchaos.data.exchange import Row
from loadchaos.data.op import Op


def began(op: Op, row: Row) -> bool:
    """The server read the prompt and generated something."""
    return row.status == 200 and row.outcome != "shed" and (row.tokens > 0 or row.chunks > 0 or row.judged)


def finished(op: Op, row: Row) -> bool:
    return row.outcome == "completed" and began(op, row)


def judged(op: Op, row: Row) -> bool:
    """The reply got to the value or the call that was asked for."""
    return row.judged and began(op, row)


def reached_limit(op: Op, row: Row) -> bool:
    # A server may leave the last token uncounted. Without usage, the count is too low to tell.
    return finished(op, row) and (row.estimated or row.tokens + 1 >= (apis.promises_of(op).max_tokens or 0))


def ended_before_limit(op: Op, row: Row) -> bool:
    promises = apis.promises_of(op)
    return finished(op, row) and not (promises.max_tokens and row.tokens >= promises.max_tokens * promises.choices)


def answered(op: Op, row: Row) -> bool:
    """The server took the request or turned it down on its merits, and not for our key, our credit or its load."""
    return row.outcome == "completed" or (row.outcome == "failed" and (row.status == 200 or row.status >= 500))


def left(op: Op, row: Row) -> bool:
    return row.outcome == "cancelled" and row.left != "" and row.status in (0, 200)
