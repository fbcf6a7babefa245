"""What does a gateway cost its upstream? It must not repeat work, or keep it going for a client that has left."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from loadchaos.apis.promises import Promises
from loadchaos.data.exchange import STAGE_WORDS, Exchange
from loadchaos.data.finding import Symptom
from loadchaos.data.upstream import Answer, Attempt

AFTER_OUTPUT = "after output"
MOST_TRIES = 5
"""A few retries before any output are a gateway's job. More than this multiply the load on a failing upstream."""
_BUFFERED_SHARE = 0.25
"""A buffered reply reaches the client in a burst, which takes less than this share of the upstream's time."""
_EARLY_S = 0.1
"""A retry that comes this much before Retry-After is over still honours it, since timers round."""
_STREAMS_FOR_S = 0.75
"""A stream must last this long for its first token to be owed before its end."""


def waited(attempts: Sequence[Attempt], answer: Answer) -> bool | None:
    """Whether each retry on a replica came after its Retry-After. None if there was no such retry."""
    wait_s = answer.failure.retry_after if answer.failure else 0
    on_one = ([each for each in attempts if each.replica == replica] for replica in {a.replica for a in attempts})
    pauses = [after.at - before.end for tries in on_one for before, after in pairwise(tries) if before.fails]
    return min(pauses) > wait_s - _EARLY_S if wait_s and pauses else None


def _is_mirrored(attempts: Sequence[Attempt]) -> bool:
    """Whether each copy went to another replica, and none was a retry after a failure."""
    is_spread = len({attempt.replica for attempt in attempts}) == len(attempts) > 1
    return is_spread and not any(before.fails and after.at >= before.end for before, after in pairwise(attempts))


def duplicates(attempts: Sequence[Attempt], answer: Answer, promises: Promises) -> Iterator[Symptom]:
    count, honoured = len(attempts), waited(attempts, answer)
    seen = f"the upstream got one request {count} times in {attempts[-1].at - attempts[0].at:.1f} s"
    if _is_mirrored(attempts):
        title = "The gateway sends one request to several replicas, as a mirror does"
        promise = "A request is computed once, unless the gateway is set up to mirror or hedge."
        yield Symptom("duplicated", "mirrored", title, promise, seen, "hint")
    # A client that does not stream has had no output from a try that failed, so another try costs it nothing.
    elif spent := next((each for each in attempts[:-1] if each.deltas and (promises.streamed or not each.fails)), None):
        when = "its output has begun" if promises.streamed else "the upstream has answered it"
        title = f"The gateway sends a request again after {when}"
        promise = "A request whose output has begun is not sent again."
        yield Symptom("duplicated", AFTER_OUTPUT, title, promise, f"{seen}; an earlier try had {spent.deltas} deltas")
    elif count > MOST_TRIES:
        cause, title = "retries", f"The gateway sends a failing request upstream {count} times"
        if honoured is not None:
            cause, title = "retries after 429", f"{title}, after a 429"
            seen += f"; Retry-After was {'honoured' if honoured else 'not honoured'}"
        yield Symptom("duplicated", cause, title, f"A request is tried at most {MOST_TRIES} times.", seen)


def orphans(exchange: Exchange, patience_s: float) -> list[Symptom] | None:
    """None if the upstream ended each try by itself, so that there was nothing to cancel."""
    row, ended = exchange.row, exchange.row.end or 0
    held = [each for each in exchange.attempts if each.ending == "open" and each.end - ended >= patience_s]
    # A mirror's copy belongs to no client.
    if not held or (_is_mirrored(exchange.attempts) and len(held) < len(exchange.attempts)):
        return [] if row.left and any(each.ending == "left" for each in exchange.attempts) else None
    when = f"left {STAGE_WORDS[row.left]}" if row.left else "has had its response"
    title = f"The gateway keeps a request open upstream after its client {when}"
    seen = f"it was still open {held[0].end - ended:.1f} s later, and the upstream had written {held[0].deltas} deltas"
    promise = "When a client's request ends, the gateway ends it upstream too."
    return [Symptom("orphan", f"upstream {row.left or 'answered'}", title, promise, seen)]


def buffering(exchange: Exchange, attempt: Attempt) -> list[Symptom] | None:
    """The client's stream is compared by its length, so that a gateway that is merely slow is not taken to buffer."""
    row = exchange.row
    if attempt.first is None or row.first is None or (took_s := attempt.end - attempt.first) < _STREAMS_FOR_S:
        return None
    if row.first < attempt.end or (row.end or 0) - row.first > _BUFFERED_SHARE * took_s:
        return []
    seen = f"the upstream streamed for {took_s:.1f} s, and the client's first token came after its end"
    promise = "Tokens reach the client as they are generated."
    return [Symptom("slowdown", "buffered", "The gateway holds a stream back until it is whole", promise, seen, "hint")]
