"""The figures of each stage of a load, and whether the server held at that level."""

from collections.abc import Iterable, Iterator

from loadchaos.checks.performance.slo import Threshold, thresholds
from loadchaos.data import events, histogram
from loadchaos.data.events import Event
from loadchaos.data.exchange import Row
from loadchaos.data.profile import Limits, Slo
from loadchaos.data.record import StageUse
from loadchaos.data.tally import total
from loadchaos.judge.check import Measurements, Said, ServerCheck
from loadchaos.judge.view import View


def is_good(row: Row, slos: list[Slo]) -> bool:
    """Whether a reply counts towards goodput: it is sound, and within the loosest percentile of each limit."""
    if row.outcome != "completed" or row.flagged or row.status != 200:
        return False
    end = row.end or row.sent
    times = {"e2e": end - row.sent}
    if row.first is not None:
        times |= {"ttft": row.first - row.sent, "tpot": (end - row.first) / max(1, row.tokens - 1)}
    for slo in (candidate for candidate in slos if candidate.workload in ("", row.workload)):
        for name, seconds in times.items():
            limits = [limit for rank in Limits.__struct_fields__ if (limit := getattr(getattr(slo, name), rank))]
            if limits and seconds > max(limits):
                return False
    return True


class Stages(ServerCheck):
    reads = (events.RoundBegan, events.Ended, events.Measured, events.RoundEnded, events.Finished)

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self.stages: list[StageUse] = []
        self.slos = view.profile.slo
        self._open: list[StageUse] = []
        """Those of the round under way."""

    def measure(self, into: Measurements) -> None:
        into.stages = self.stages

    def take(self, event: Event) -> Iterable[Said]:
        match event:
            case events.RoundBegan():
                self._open, start = [], event.at
                for seconds, level in event.stages:
                    rate, clients = (level, None) if event.is_open else (None, round(level))
                    self._open.append(StageUse(event.label, start, seconds, rate, clients))
                    start += seconds
                self.stages += self._open
            case events.Ended() if self._open and not event.row.probe:
                self._count(event)
            case events.Measured() if self._open:
                stage, time_slice = self._at((event.time_slice.start + event.time_slice.end) / 2), event.time_slice
                histogram.merge(stage.tally.itl, total(time_slice.tallies.values()).itl)
                for name, tally in time_slice.tallies.items():
                    histogram.merge(stage.by_workload.setdefault(name, total(())).itl, tally.itl)
            case events.RoundEnded() if self._open:
                self._conclude(event.at)
        return ()

    def _at(self, moment: float) -> StageUse:
        return next((stage for stage in reversed(self._open) if stage.start <= moment), self._open[0])

    def _count(self, event: events.Ended) -> None:
        """Latency belongs to the stage that sent a request, and throughput to the stage in which it ended."""
        row, end = event.row, event.row.end or event.row.sent
        stage, ended_in = self._at(row.planned), self._at(end)
        for tally in stage.tally, stage.by_workload.setdefault(row.workload, total(())):
            tally.count(row)
            tally.tokens += row.tokens
        if end <= ended_in.start + ended_in.seconds:
            ended_in.served += row.outcome == "completed"
            ended_in.served_tokens += row.tokens
            ended_in.good += is_good(row, self.slos)

    def _conclude(self, at: float) -> None:
        for stage in self._open:
            stage.seconds = max(0, min(stage.seconds, at - stage.start))
            stage.missed = self._verdict(stage)
            stage.by_workload = {}
        self.stages = [stage for stage in self.stages if stage.seconds]
        self._open = []

    def _thresholds(self, stage: StageUse) -> Iterator[Threshold]:
        for slo in self.slos:
            tally = stage.by_workload.get(slo.workload, total(())) if slo.workload else stage.tally
            yield from thresholds(slo, tally, stage.seconds or 1)

    def _verdict(self, stage: StageUse) -> list[str] | None:
        """What the stage missed. It has no verdict if it measured no threshold."""
        measured = [threshold for threshold in self._thresholds(stage) if threshold.value is not None]
        if not measured:
            return None
        return [threshold.words for threshold in measured if threshold.is_missed]
