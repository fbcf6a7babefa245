"""From format 2 to format 3: the controls of witnesses.

Format 2 stored each repeat of a witness on the idle server as an event of its own, and then one that closed them all.
Today one event holds all the repeats of a witness. It also stored the trial of streaming as a whole, which today is a
comparison and its repeats. A chunk is too short to join these, so they are decoded as the types here, and `converted`
then replaces them.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from loadchaos.data import events
from loadchaos.data.events import Event
from loadchaos.data.exchange import Exchange
from loadchaos.data.op import Op
from loadchaos.data.units import Json
from loadchaos.data.verification import Comparison, Deviation, Means
from loadchaos.judge.deviation import deviation
from loadchaos.judge.relations import same_spelling, same_text

_KEPT_PROBES = 200
"""A witness's event follows its end at once."""
_DIFFERING_PROMPTS, _PAIRED_BY_CHANCE = 2, 1 / 8
"""With two unlike replicas, four replies pair up by their streaming this often. So a second prompt was then tried."""


class WitnessedAlone(Event):
    """Format 2 stored this as a `Witnessed` whose company was `alone`."""

    witness: events.Witness
    key: str
    response: events.Response


class RepeatsEnded(Event):
    """The witnesses that deviated have been repeated alone."""


class FollowUpEnded(Event):
    """More witnesses were sent, because one had deviated."""


class SentBothWays(Event):
    """One greedy request was sent alone several times, streamed and not."""

    whole: list[Exchange]
    streamed: list[Exchange]


def upgrade_event(event: Json) -> None:
    if event["type"] not in ("Referenced", "Witnessed"):
        return
    # Like a long witness, these say nothing of whether the model recalls facts. A seed shows in the request itself.
    if event["witness"]["kind"] in ("seeded", "script"):
        event["witness"]["kind"] = "long"
    if event.get("company") == "alone":
        event["type"] = WitnessedAlone.__name__


def converted(history: Iterable[Event]) -> Iterator[Event]:
    return _with_means(_with_streams_compared(_with_repeats_joined(history)))


def _with_repeats_joined(history: Iterable[Event]) -> Iterator[Event]:
    ops: dict[str, Op] = {}
    ends: dict[str, events.Ended] = {}
    repeats: defaultdict[int, list[Exchange]] = defaultdict(list)
    for event in history:
        match event:
            case events.Sent(row=row) if row.probe:
                ops[row.key] = event.op
            case events.Ended(row=row) if row.probe:
                ends[row.key] = event
                if len(ends) > _KEPT_PROBES:
                    ops.pop(ends.pop(next(iter(ends))).row.key, None)
            case WitnessedAlone(key=key) if key in ends and key in ops:
                repeats[event.witness.id].append(event.response.exchange(ops[key], ends[key].row))
            case RepeatsEnded():
                for number, sent in repeats.items():
                    yield _repeated(event.at, number, sent)
                repeats.clear()
        if not isinstance(event, WitnessedAlone | RepeatsEnded | FollowUpEnded):
            yield event


def _repeated(at: float, witness_id: int, sent: list[Exchange]) -> events.RepeatedAlone:
    """A witness was first sent as it had been, and so could read the cache."""
    warm, *repeats = sent
    served = [repeat for repeat in repeats if _is_served(repeat)]
    return events.RepeatedAlone(at, f"witness {witness_id}", served, warm if _is_served(warm) else None)


def _is_served(exchange: Exchange) -> bool:
    return exchange.row.outcome == "completed" and not exchange.reply.error


def _with_streams_compared(history: Iterable[Event]) -> Iterator[Event]:
    differing: list[SentBothWays] = []
    for event in history:
        if not isinstance(event, SentBothWays):
            yield event
        elif not _repeats_itself(event):
            continue
        elif not _difference(event.whole[0], event.streamed[0]):
            yield _compared(event.at, event)
        else:
            differing.append(event)
            if len(differing) == _DIFFERING_PROMPTS:
                yield from (_compared(event.at, sent) for sent in differing)
                for sent in differing:
                    yield events.RepeatedAlone(event.at, sent.streamed[0].row.key, [*sent.whole, *sent.streamed])


def _repeats_itself(sent: SentBothWays) -> bool:
    if not (sent.whole and sent.streamed and all(map(_is_served, [*sent.whole, *sent.streamed]))):
        return False
    return not any(_difference(way[0], repeat) for way in (sent.whole, sent.streamed) for repeat in way[1:])


def _difference(whole: Exchange, streamed: Exchange) -> str:
    """The relation says nothing of an empty reference, so both get that role."""
    return same_text.compare(deviation(whole, streamed)) or same_text.compare(deviation(streamed, whole)) or ""


def _compared(at: float, sent: SentBothWays) -> events.Recomputed:
    whole, streamed = sent.whole[0], sent.streamed[0]
    tested = same_spelling.cause, same_text.cause
    comparison = Comparison(streamed.row.tokens, tested, reached_answer=whole.reply.first.reached_answer)
    event = events.Recomputed(at, streamed.row.key, "resend", comparison, is_idle=True, is_other_way=True)
    seen = _difference(whole, streamed)
    if seen:
        comparison.deviations.append(Deviation(same_text.cause, seen, chance=_PAIRED_BY_CHANCE))
        event.exchange, event.again = streamed, whole
    return event


def _with_means(history: Iterable[Event]) -> Iterator[Event]:
    """Format 2 did not try how a cache hit is counted, so its counts of a prompt's tokens are not compared."""
    known = None
    for event in history:
        if isinstance(event, events.Referenced):
            means, reply = known or Means(counts_cached=False), event.exchange.reply
            if reply.first.logprobs:
                means = replace(means, logprobs=True)
            if reply.usage and reply.usage.reasoning_tokens and not reply.first.reasoning:
                means = replace(means, hides_tokens=True)
            if means != known:
                known = means
                yield events.MeansLearned(event.at, means)
        yield event
