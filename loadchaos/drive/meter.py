"""What a worker has seen since its last batch."""

import time
from collections import Counter, defaultdict

from loadchaos.check.server.silence import Headway
from loadchaos.data import histogram
from loadchaos.data.exchange import Exchange, clip
from loadchaos.data.finding import Symptom
from loadchaos.data.tally import Tally
from loadchaos.drive.messages import Batch, Flag

_EXAMPLES, _SAMPLES, _KEPT_CHARS = 4, 3, 12_000


class Lane:
    """One workload's share. The read loop touches only these two fields."""

    __slots__ = ("gaps", "tally")

    def __init__(self) -> None:
        self.gaps: list[float] = []
        self.tally = Tally()


class Meter:
    def __init__(self, origin: float) -> None:
        self.origin = origin
        self.batch = Batch(0)
        self.lanes: defaultdict[str, Lane] = defaultdict(Lane)
        self.last_output = 0.0
        """By the monotonic clock."""
        self.examples: Counter[tuple[str, str]] = Counter()
        self._samples = 0
        self._cpu_s = time.process_time()

    def now(self) -> float:
        return time.monotonic() - self.origin

    def end(self, exchange: Exchange, symptoms: list[Symptom]) -> None:
        row = exchange.row
        self.batch.ended.append(row)
        tally = self.lanes[row.workload].tally
        tally.tokens += row.tokens - row.chunks
        tally.count(row)
        if exchange.ending == "local":
            self.batch.troubles[exchange.trouble] = self.batch.troubles.get(exchange.trouble, 0) + 1
        if row.probe:
            return
        for symptom in symptoms:
            self.examples[kind := (symptom.code, symptom.confidence + symptom.cause)] += 1
            self.batch.flags.append(
                Flag(row.key, symptom, trimmed(exchange) if self.examples[kind] <= _EXAMPLES else None)
            )
        if row.judged and not symptoms and self._samples < _SAMPLES:
            self._samples += 1
            self.batch.samples.append(trimmed(exchange))

    def take(self, moving: list[Headway] | None) -> Batch:
        batch, self.batch = self.batch, Batch(0)
        for name, lane in self.lanes.items():
            if lane.tally.tokens or lane.tally.sent:
                histogram.record(lane.tally.itl, lane.gaps)
                lane.gaps.clear()
                batch.tallies[name], lane.tally = lane.tally, Tally()
        cpu_s = time.process_time()
        batch.at, batch.moving, batch.last_output = self.now(), moving, self.last_output - self.origin
        batch.cpu_s, self._cpu_s = cpu_s - self._cpu_s, cpu_s
        return batch


def trimmed(exchange: Exchange) -> Exchange:
    """The exchange, cut down in place to what is worth storing."""
    exchange.reply.choices = dict(list(exchange.reply.choices.items())[:8])
    for choice in exchange.reply.choices.values():
        choice.content, choice.reasoning = _ends(choice.content), _ends(choice.reasoning)
        choice.calls = choice.calls[:16]
        for call in choice.calls:
            call.arguments = _ends(call.arguments)
    exchange.reply.id = clip(exchange.reply.id, 200)
    return exchange


def _ends(text: str) -> str:
    return text if len(text) <= _KEPT_CHARS else f"{text[: _KEPT_CHARS // 2]}…{text[-_KEPT_CHARS // 2 + 1 :]}"
