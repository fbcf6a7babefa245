"""The tester's own health. Its faults make a run inconclusive, and never the server guilty."""

from collections import Counter
from collections.abc import Iterable, Iterator

from loadchaos.data import histogram
from loadchaos.data.events import Event, Measured
from loadchaos.data.histogram import Histogram
from loadchaos.data.record import TesterHealth
from loadchaos.judge.check import Measurements, Said, ServerCheck, Standing
from loadchaos.judge.view import View

BUSY_CORE = 0.9
"""A worker that uses more of its core than this may be what limits the load."""
LAG_WARNS_S = 0.05
"""Timers this late at p99 show in the figures of a fast server."""
_LAG_SPOILS_S = 0.25
"""With timers this late at p90, no latency can be trusted."""
_MOST_PAUSED = 0.1
"""A tester that was paused for more than this share of the run did not send the load that was asked for."""
_LOCAL_ERROR_SHARE = 0.01
"""Past this share, requests that failed on our side have changed the load."""
_ADVICE = "add --workers, or run it on a less busy machine"


def is_overloaded(tester: TesterHealth) -> bool:
    return (histogram.percentile_s(tester.loop_lag, 90) or 0) > _LAG_SPOILS_S


class Tester(ServerCheck):
    reads = (Measured,)

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._troubles: Counter[str] = Counter()
        self._lateness: Histogram = {}
        self._resent, self._held_s = 0, 0.0

    def take(self, event: Event) -> Iterable[Said]:
        assert isinstance(event, Measured)
        for tally in event.time_slice.tallies.values():
            histogram.merge(self._lateness, tally.lateness)
        self._troubles.update(event.troubles)
        self._resent += event.resent
        self._held_s += event.held_s
        return ()

    def measure(self, into: Measurements) -> None:
        into.tester_warnings = list(self._warnings())

    def _warnings(self) -> Iterator[str]:
        tester, paused_s = self.view.tester, self.view.windows.paused_s
        lag_s = histogram.percentile_s(tester.loop_lag, 99) or 0
        if tester.cpu > BUSY_CORE or lag_s > LAG_WARNS_S:
            figures = f"a worker used {tester.cpu:.0%} of a core; its timers were {lag_s * 1e3:.0f} ms late at p99"
            yield f"The tester may be the bottleneck ({figures}): {_ADVICE}."
        if (late_s := histogram.percentile_s(self._lateness, 90) or 0) > _LAG_SPOILS_S:
            yield f"One request in ten went out over {late_s:.2f} s late; add that to its latency."
        if paused_s:
            yield f"loadchaos itself was paused for {paused_s:.0f} s, and the slowest latencies include it."
        if (held_s := self._held_s / max(1, tester.workers)) >= 1:
            words = f"loadchaos could not record requests as fast as they ended, and started none for {held_s:.0f} s"
            yield f"{words}, so the server may be faster than it looks here. Give loadchaos a free core."
        if self._resent:
            words = f"The server closed kept-alive sockets early, so {self._resent} of the requests went out twice"
            yield f"{words}; later ones had a connection each."
        if self._troubles and not self._too_many_troubles():
            yield self._trouble_words()

    def doubts(self, standing: Standing) -> Iterator[str]:
        if self._too_many_troubles():
            yield self._trouble_words()
        if self.view.windows.paused_s > _MOST_PAUSED * self.view.now:
            yield f"loadchaos itself was paused for {self.view.windows.paused_s:.0f} s of {self.view.now:.0f} s"
        if is_overloaded(self.view.tester):
            lag_s = histogram.percentile_s(self.view.tester.loop_lag, 90)
            yield f"the tester was overloaded (its timers were {lag_s:.2f} s late at p90): {_ADVICE}"

    def _too_many_troubles(self) -> bool:
        return self._troubles.total() > _LOCAL_ERROR_SHARE * sum(self._lateness.values())

    def _trouble_words(self) -> str:
        return f"{self._troubles.total()} requests failed on the tester's side: {self._troubles.most_common(1)[0][0]}"
