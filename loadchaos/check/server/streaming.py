"""Where a server repeats itself exactly, a streamed reply must be the same as the whole one."""

from collections.abc import Iterator

from loadchaos.check.reply.deviation import text_of
from loadchaos.check.reply.sameness import essence
from loadchaos.check.server.ledger import Occurrence
from loadchaos.check.server.state import ServerCheck, State, covered
from loadchaos.data.coverage import Check, Coverage
from loadchaos.data.events import Event, SentBothWays
from loadchaos.data.exchange import clip
from loadchaos.data.finding import Reference, SentOp, Symptom

SAME_BOTH_WAYS = Check(
    "A streamed reply is the same as the whole one, reasoning included",
    "corruption",
    "the server does not repeat its replies exactly, or no load ran for long enough",
)
PROMPTS = 2
"""So many prompts must differ. With two unlike replicas, four replies to one prompt pair up by chance once in eight."""


def differs(sent: SentBothWays) -> bool | None:
    """None if the server does not repeat itself, so that nothing can be told."""
    exchanges = [*sent.whole, *sent.streamed]
    whole, streamed = ({essence(each) for each in some} for some in (sent.whole, sent.streamed))
    if any(each.row.outcome != "completed" for each in exchanges) or len(whole) > 1 or len(streamed) > 1:
        return None
    return whole != streamed


class Streaming(ServerCheck):
    reads = (SentBothWays,)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._compared = self._differing = 0

    def take(self, event: Event) -> None:
        if not isinstance(event, SentBothWays) or (verdict := differs(event)) is None:
            return
        self._compared, self._differing = self._compared + 1, self._differing + verdict
        if verdict and self._differing == self._compared == PROMPTS:
            whole, streamed = event.whole[0], event.streamed[0]
            texts = [clip(repr(text_of(each.reply.first)), 200) for each in (streamed, whole)]
            title, promise = (
                "A streamed reply differs from the whole one",
                "Streaming changes only how a reply is sent.",
            )
            seen = f"reasoning and content are {texts[0]} streamed, and {texts[1]} whole, each time"
            occurrence = Occurrence.of(Symptom("corruption", "stream", title, promise, seen, where="content"), streamed)
            occurrence.traffic, occurrence.reference = [SentOp(streamed.op, streamed.row)], Reference(whole, 0)
            self.state.ledger.add(occurrence)

    def coverage(self) -> Iterator[Coverage]:
        yield covered(
            SAME_BOTH_WAYS, self._compared, "" if self.state.profile.probes else "the profile has probes: false"
        )
