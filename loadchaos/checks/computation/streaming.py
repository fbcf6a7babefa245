"""Where a server repeats itself exactly, a streamed reply must be the same as the whole one."""

from collections.abc import Iterator
from itertools import repeat

from msgspec.structs import replace

from loadchaos.checks.computation.witness_named import first_new
from loadchaos.data.coverage import Check, Coverage
from loadchaos.data.events import Event, Finished, SentBothWays
from loadchaos.data.exchange import Exchange, clip
from loadchaos.data.finding import Reference, SentOp, Symptom
from loadchaos.judge.check import Excused, Occurrence, Said, ServerCheck, covered
from loadchaos.judge.deviation import deviation, text_of
from loadchaos.judge.relations import same_text
from loadchaos.judge.view import View

SAME_BOTH_WAYS = Check(
    "A streamed reply is the same as the whole one, reasoning included",
    "corruption",
    "the server does not repeat its replies exactly, or no load ran for long enough",
)
PROMPTS = 2
"""So many prompts must differ. With two unlike replicas, four replies to one prompt pair up by chance once in eight."""


def differs(sent: SentBothWays) -> bool | None:
    """None if the server does not repeat itself, so that nothing can be told."""
    if any(exchange.row.outcome != "completed" for exchange in [*sent.whole, *sent.streamed]):
        return None
    for first, *repeats in sent.whole, sent.streamed:
        if any(_texts_differ(first, repeat) for repeat in repeats):
            return None
    return _texts_differ(sent.whole[0], sent.streamed[0])


def _texts_differ(one: Exchange, other: Exchange) -> bool:
    """Neither is the reference here, and the relation says nothing of an empty reference. So both get that role."""
    return bool(same_text.compare(deviation(one, other)) or same_text.compare(deviation(other, one)))


class Streaming(ServerCheck):
    reads = (SentBothWays, Finished)

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._compared = self._differing = self._answered = 0
        self._has_reported = False

    def take(self, event: Event) -> Iterator[Said]:
        if isinstance(event, SentBothWays):
            yield from self._compare(event)
        elif not self._has_reported:
            # Not every prompt differed, so unlike replicas may explain those that did.
            yield from repeat(Excused("not-lasting"), self._differing)

    def _compare(self, sent: SentBothWays) -> Iterator[Said]:
        is_different = differs(sent)
        if is_different is None:
            return
        self._compared += 1
        if is_different:
            self._differing += 1
        if is_different or sent.whole[0].reply.first.reached_answer:
            self._answered += 1
        if self._differing == self._compared == PROMPTS:
            self._has_reported = True
            yield self._difference(sent.whole[0], sent.streamed[0])

    def _difference(self, whole: Exchange, streamed: Exchange) -> Occurrence:
        # Where a check of single replies has a name for the difference, the other way is the control that proves it.
        for right, wrong in (whole, streamed), (streamed, whole):
            named = first_new(self.view.symptoms_of(right), self.view.symptoms_of(wrong))
            if named and named.confidence != "hint":
                return Occurrence.of(replace(named, confidence="certain"), wrong)
        texts = [clip(repr(text_of(exchange.reply.first)), 200) for exchange in (streamed, whole)]
        title, promise = "A streamed reply differs from the whole one", "Streaming changes only how a reply is sent."
        seen = f"reasoning and content are {texts[0]} streamed, and {texts[1]} whole, each time"
        occurrence = Occurrence.of(Symptom("corruption", "stream", title, promise, seen, where="content"), streamed)
        occurrence.traffic, occurrence.reference = [SentOp(streamed.op, streamed.row)], Reference(whole, 0)
        return occurrence

    def coverage(self) -> Iterator[Coverage]:
        why_not = ""
        if not self.view.profile.probes:
            why_not = "the profile has probes: false"
        elif self.view.baseline.why_not_greedy:
            why_not = f"replies can be compared only under greedy decoding, and {self.view.baseline.why_not_greedy}"
        elif self._compared:
            why_not = "the two agreed in their reasoning, but there was no time to reach an answer"
        yield covered(SAME_BOTH_WAYS, self._answered, why_not)
